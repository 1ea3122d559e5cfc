"""The torch operator behind both operations: `equidyn::partials`, the partial derivatives of the form.

Going through torch's dispatcher gives tensors without storage and negated views real memory, and lets
`torch.compile` trace the call. A call that needs none of that goes straight to the kernel.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _get_deterministic_algorithms

from equidyn.ops import _cuda
from equidyn.ops._extension import Blueprint, empty_on_cpu, extension, solve_on_cpu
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
from equidyn.ops._layout import plain_signature, signature_of
from equidyn.ops._plan import Plan, plan_for

Solver = Callable[[Blueprint, Operands, Mapping[int, Tensor]], None]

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


def execute(plan: Plan, operands: Operands) -> dict[int, Tensor]:
    """Runs the kernel, on operands that have the signature which `plan` was made for."""
    is_quick = plan.device_type == "cpu" and not _get_deterministic_algorithms()  # which fills new memory
    results = {}
    for place, shape, strides, dtype in plan.results:
        if is_quick:
            results[place] = empty_on_cpu(shape, strides, dtype)
        else:
            results[place] = present(operands[INPUT]).new_empty(shape, dtype=dtype)
    blueprint = plan.blueprint
    if blueprint is None:
        return {place: result.zero_() for place, result in results.items()}
    if blueprint.to_copy:
        operands = list(operands)
        for place in blueprint.to_copy:
            operands[place] = present(operands[place]).contiguous()
    SOLVERS[plan.device_type](blueprint, operands, results)
    return results


def _compute(request: Request, operands: Operands) -> dict[int, Tensor]:
    return execute(plan_for(request, signature_of(operands)), operands)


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
    if signature := plain_signature(stacked):
        return tuple(execute(plan_for(request, signature), stacked).values())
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
