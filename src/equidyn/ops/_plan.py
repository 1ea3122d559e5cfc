"""Plans: all of a call that follows from its request and its tensors' layouts, worked out once.

`plan_for` sees nothing but its cache's key, so no plan can serve a call that it does not fit.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from equidyn.ops._extension import Blueprint
from equidyn.ops._form import (
    COORDINATES,
    COTANGENT,
    FIRST_DIRECTION,
    INPUT,
    Request,
    is_readable,
    partial_shape,
    present,
    working_dtype,
)
from equidyn.ops._layout import Layout, Signature, contiguous_strides, layouts_in

CACHED_PLANS = 1024  # in each cache. A plan takes a few kilobytes, and holds no tensor.

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Plan:
    """`results` has each one's place, shape, strides and dtype. Empty tensors get no `blueprint`.

    `sample_on_cpu(input, grid)` is the whole plan unrolled, if that is the sampler's forward pass on the CPU.
    """

    request: Request
    device_type: str
    results: tuple[tuple[int, Shape, Shape, torch.dtype], ...]
    blueprint: Blueprint | None
    sample_on_cpu: Callable[[Tensor, Tensor], Tensor] | None


@lru_cache(maxsize=CACHED_PLANS)
def plan_for(request: Request, signature: Signature) -> Plan:
    """`signature` may end with the stacked coordinate directions and the stacked mask directions."""
    operands = [*layouts_in(signature), None, None][: FIRST_DIRECTION + 2]
    _check_operands(operands, request.options.integers)
    input, results = present(operands[INPUT]), {}
    for place in request.wanted:
        shape = partial_shape(operands, place)
        results[place] = Layout(
            shape, contiguous_strides(shape), request.dtype(operands, place), input.device
        )
    is_empty = 0 in input.shape or 0 in present(operands[COORDINATES]).shape
    blueprint = None if is_empty else Blueprint(request.options, operands, results)
    given = tuple(place for place, one in enumerate(operands) if one is not None)
    is_sampling = (given, request.wanted, input.device.type) == ((INPUT, COORDINATES), (COTANGENT,), "cpu")
    return Plan(
        request,
        input.device.type,
        tuple((place, one.shape, one.strides, one.dtype) for place, one in results.items()),
        blueprint,
        blueprint.unrolled(results[COTANGENT])
        if is_sampling and blueprint and not blueprint.to_copy
        else None,
    )


def _check_operands(operands: Sequence[Layout | None], integers: tuple[int, ...]) -> None:
    """The operator's own check, since the kernels trust the addresses that they are given.

    The public functions check first, with better messages, but a graph from `torch.jit.trace` bypasses them.
    """
    input = present(operands[INPUT])
    working, device = working_dtype(input.dtype), input.device
    if not all(one is None or (is_readable(one.dtype, working) and one.device == device) for one in operands):
        raise TypeError(
            "equidyn.ops: the tensors need one floating-point dtype and one device. Convert them."
        )
    shapes: tuple[Any, ...] = tuple(None if one is None else one.shape for one in operands)
    if not _shapes_fit(integers, *shapes):
        found = [tuple(shape) for shape in shapes if shape is not None]
        raise ValueError(
            f"equidyn.ops: tensors of the shapes {found} do not fit together. "
            "Call the model untraced to see which is wrong."
        )


def _shapes_fit(
    integers: tuple[int, ...],
    cotangent: Shape | None,
    input: Shape,
    weight: Shape | None,
    bias: Shape | None,
    coordinates: Shape,
    mask: Shape | None,
    directions: Shape | None,
    mask_directions: Shape | None,
) -> bool:
    dims = len(input) - 2
    if dims not in (2, 3) or len(coordinates) != len(input) or coordinates[0] != input[0] or 0 in input[2:]:
        return False
    if weight is None:
        output = (*input[:2], *coordinates[1:-1])
        fits = coordinates[-1] == dims
    elif len(weight) != len(input) or len(integers) != 3 * dims or 0 in weight[1:]:
        return False
    else:
        axes = zip(
            input[2:], weight[2:], *(integers[i * dims : (i + 1) * dims] for i in range(3)), strict=True
        )
        size = [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes]
        output = (input[0], weight[0], *size)
        offset_groups, rest = divmod(coordinates[1], dims * math.prod(weight[2:]))
        fits = (
            coordinates[2:] == output[2:]
            and rest == 0
            and _divides(offset_groups, input[1])
            and _divides(weight[1], input[1])
            and _divides(input[1] // weight[1], weight[0])
            and bias in (None, weight[:1])
            and mask in (None, (input[0], coordinates[1] // dims, *size))
        )
    return (
        fits
        and cotangent in (None, output)
        and (directions is None or directions[1:] == coordinates)
        and (mask_directions is None or mask_directions[1:] == mask)
    )


def _divides(part: int, whole: int) -> bool:
    return whole % part == 0 if part else whole == 0
