"""The torch operator behind both operations: `equidyn::partials`, the partial derivatives of the form.

Going through torch's dispatcher gives tensors without storage and negated views real memory, and lets
`torch.compile` trace the call. A call that needs none of that goes straight to the kernel.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from equidyn.ops import _cuda
from equidyn.ops._extension import extension, solve_on_cpu
from equidyn.ops._form import (
    COORDINATES,
    FIRST_DIRECTION,
    INPUT,
    MASK,
    Operands,
    Options,
    Request,
    is_readable,
    partial_shape,
    present,
    working_dtype,
)

Solver = Callable[[Options, Operands, Mapping[int, Tensor]], None]

SOLVERS: dict[str, Solver] = {"cpu": solve_on_cpu}
if extension.cuda and torch.version.hip is None:
    SOLVERS["cuda"] = _cuda.solve

_TENSORS = FIRST_DIRECTION + 2  # the directions are stacked
_LIBRARY = torch.library.Library("equidyn", "DEF")
_LIBRARY.define(
    "partials(Tensor? cotangent, Tensor input, Tensor? weight, Tensor? bias, Tensor coordinates, "
    "Tensor? mask, Tensor? directions, Tensor? mask_directions, int[] options, float cubic_a, int[] wanted, "
    "int[] wide=[]) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)


def _parse(arguments: Sequence[Any]) -> tuple[Request, Operands]:
    """The operator's arguments. The dispatcher leaves `wide` out when it is empty."""
    operands, (integers, cubic_a, wanted, *wide) = arguments[:_TENSORS], arguments[_TENSORS:]
    options = Options(tuple(integers), cubic_a, working_dtype(operands[INPUT].dtype))
    return Request(options, tuple(wanted), tuple(*wide)), operands


def _allocate(request: Request, operands: Operands) -> dict[int, Tensor]:
    input = present(operands[INPUT])
    return {
        place: input.new_empty(partial_shape(operands, place), dtype=request.dtype(operands, place))
        for place in request.wanted
    }


def _compute(request: Request, operands: Operands) -> dict[int, Tensor]:
    input = present(operands[INPUT])
    _check_operands(operands, request.options.integers)
    results = _allocate(request, operands)
    if input.numel() == 0 or present(operands[COORDINATES]).numel() == 0:
        return {place: result.zero_() for place, result in results.items()}
    SOLVERS[input.device.type](request.options, operands, results)
    return results


def _as_operator(function: Callable[[Request, Operands], Mapping[int, Tensor]]) -> Callable[..., Any]:
    def operator(*arguments: Any) -> tuple[Tensor, ...]:
        results, input = function(*_parse(arguments)), arguments[INPUT]
        return tuple(
            results[place] if place in results else input.new_empty(0) for place in range(FIRST_DIRECTION)
        )

    return operator


for _device in SOLVERS:
    _LIBRARY.impl("partials", _as_operator(_compute), _device.upper())
torch.library.register_fake("equidyn::partials", _as_operator(_allocate), lib=_LIBRARY)
_PARTIALS = torch.ops.equidyn.partials.default


def _stack(directions: Operands, like: Tensor | None) -> Tensor | None:
    if like is None or not directions:
        return None
    filled = [like.new_zeros(()).expand(like.shape) if one is None else one for one in directions]
    return filled[0].unsqueeze(0) if len(filled) == 1 else torch.stack(filled)


def call(request: Request, operands: Operands) -> tuple[Tensor, ...]:
    """The form's derivatives that `request` wants."""
    options = request.options
    # torch gives a float32 scalar times a Python number a float64 tangent. Casting that in `jvp` instead
    # would drop the tangents of an outer forward mode.
    operands = [
        one if one is None or is_readable(one.dtype, options.dtype) else one.to(options.dtype)
        for one in operands
    ]
    stacked = (
        *operands[:FIRST_DIRECTION],
        _stack(operands[FIRST_DIRECTION::2], present(operands[COORDINATES])),
        _stack(operands[FIRST_DIRECTION + 1 :: 2], operands[MASK]),
    )
    if _can_skip_dispatcher(stacked):
        return tuple(_compute(request, stacked).values())
    results = _PARTIALS(*stacked, options.integers, options.cubic_a, request.wanted, request.wide)
    return tuple(results[place] for place in request.wanted)


def register_autograd(function: Callable[[Request, Operands], Sequence[Tensor]]) -> None:
    """Has `function` compute the operator wherever autograd may be recording, as in an exported graph."""

    def unstacked(request: Request, stacked: Operands) -> dict[int, Tensor]:
        *operands, directions, mask_directions = stacked
        for i, direction in enumerate(() if directions is None else directions):
            operands += [direction, None if mask_directions is None else mask_directions[i]]
        return dict(zip(request.wanted, function(request, operands), strict=True))

    _LIBRARY.impl("partials", _as_operator(unstacked), "Autograd")


Shape = tuple[int, ...]


def _check_operands(operands: Operands, integers: tuple[int, ...]) -> None:
    """The operator's own check, since the kernels trust the addresses that they are given.

    The public functions check first, with better messages, but a graph from `torch.jit.trace` bypasses them.
    `operands` ends with the stacked coordinate directions and the stacked mask directions.
    """
    input = present(operands[INPUT])
    working, device = working_dtype(input.dtype), input.device
    if not all(one is None or (is_readable(one.dtype, working) and one.device == device) for one in operands):
        raise TypeError(
            "equidyn.ops: the tensors need one floating-point dtype and one device. Convert them."
        )
    shapes = tuple(None if one is None else one.shape for one in operands)
    if not _shapes_fit(integers, *shapes):
        found = [tuple(shape) for shape in shapes if shape is not None]
        raise ValueError(
            f"equidyn.ops: tensors of the shapes {found} do not fit together. "
            "Call the model untraced to see which is wrong."
        )


@lru_cache(maxsize=256)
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


# The dispatch keys that do nothing to our operator below autograd. Any other key needs the dispatcher.
_PASSIVE_KEYS = (
    "CPU",
    "CUDA",
    "AutogradCPU",
    "AutogradCUDA",
    "AutocastCPU",
    "AutocastCUDA",
    "ADInplaceOrView",
    "BackendSelect",
)
_ACTIVE_KEYS = ~reduce(or_, (DispatchKeySet(getattr(DispatchKey, name)).raw_repr() for name in _PASSIVE_KEYS))
_PLAIN_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)


def _can_skip_dispatcher(operands: Operands) -> bool:
    """Whether the dispatcher, below autograd, would do nothing but hand these tensors to the kernel.

    Going through it costs as much as sampling some ten thousand points.
    """
    if (
        torch.compiler.is_compiling()
        or torch._C._has_torch_function(operands)
        or torch.autograd._profiler_enabled()
    ):
        return False
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for operand in operands:
        if operand is not None:
            if type(operand) not in _PLAIN_TENSOR_TYPES:
                return False
            keys |= torch._C._dispatch_keys(operand).raw_repr()
    return not keys & _ACTIVE_KEYS
