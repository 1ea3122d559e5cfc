"""The torch operator behind both operations: `equidyn::partials`, the partial derivatives of the form.

Going through torch's dispatcher gives tensors without storage and negated views real memory, and lets
`torch.compile` trace the call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from equidyn.ops import _consistency, _cpu, _cuda
from equidyn.ops._build import extension
from equidyn.ops._form import (
    COORDINATES,
    FIRST_DIRECTION,
    INPUT,
    MASK,
    Operands,
    Options,
    Request,
    is_readable,
    partial_dtype,
    partial_shape,
    present,
    working_dtype,
)
from equidyn.ops._widening import widened

Solver = Callable[[Options, Operands, Mapping[int, Tensor]], None]


def in_working_dtype(solve: Solver) -> Solver:
    """Lets a solver that knows no half precision work on copies."""

    def on_copies(options: Options, operands: Operands, results: Mapping[int, Tensor]) -> None:
        with widened(range(len(operands)), options, operands, results) as copies:
            solve(options, *copies)

    return on_copies


SOLVERS: dict[str, Solver] = {"cpu": in_working_dtype(_cpu.solve)}
if extension.cuda and torch.version.hip is None:
    SOLVERS["cuda"] = _cuda.solve

_LIBRARY = torch.library.Library("equidyn", "DEF")
_LIBRARY.define(
    "partials(Tensor? cotangent, Tensor input, Tensor? weight, Tensor? bias, Tensor coordinates, "
    "Tensor? mask, Tensor? directions, Tensor? mask_directions, int[] options, float cubic_a, int[] wanted, "
    "int[] wide) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)


def _allocate(*arguments: Any) -> tuple[Tensor, ...]:
    input, (wanted, wide) = arguments[INPUT], arguments[-2:]
    working = working_dtype(input.dtype)
    return tuple(
        input.new_empty(
            partial_shape(arguments, place),
            dtype=working if place in wide else partial_dtype(arguments, place),
        )
        if place in wanted
        else input.new_empty(0)
        for place in range(FIRST_DIRECTION)
    )


def _compute(*arguments: Any) -> tuple[Tensor, ...]:
    *operands, integers, cubic_a, wanted, _ = arguments
    options = Options(tuple(integers), cubic_a, working_dtype(operands[INPUT].dtype))
    _consistency.check(operands, options.integers)
    results = _allocate(*arguments)
    if operands[INPUT].numel() == 0 or operands[COORDINATES].numel() == 0:
        return tuple(result.zero_() for result in results)
    solve = SOLVERS[operands[INPUT].device.type]
    solve(options, operands, {place: results[place] for place in wanted})
    return results


for _device in SOLVERS:
    _LIBRARY.impl("partials", _compute, _device.upper())
torch.library.register_fake("equidyn::partials", _allocate, lib=_LIBRARY)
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
    results = _PARTIALS(
        *operands[:FIRST_DIRECTION],
        _stack(operands[FIRST_DIRECTION::2], present(operands[COORDINATES])),
        _stack(operands[FIRST_DIRECTION + 1 :: 2], operands[MASK]),
        options.integers,
        options.cubic_a,
        request.wanted,
        request.wide,
    )
    return tuple(results[place] for place in request.wanted)


def register_autograd(function: Callable[[Request, Operands], Sequence[Tensor]]) -> None:
    """Has `function` compute the operator wherever autograd may be recording, as in an exported graph."""

    def unstacked(*arguments: Any) -> tuple[Tensor, ...]:
        *operands, directions, mask_directions, integers, cubic_a, wanted, wide = arguments
        for i in range(0 if directions is None else len(directions)):
            operands += [directions[i], None if mask_directions is None else mask_directions[i]]
        options = Options(tuple(integers), cubic_a, working_dtype(operands[INPUT].dtype))
        request = Request(options, tuple(wanted), tuple(wide))
        results = dict(zip(wanted, function(request, operands), strict=True))
        return tuple(results.get(place, operands[INPUT].new_empty(0)) for place in range(FIRST_DIRECTION))

    _LIBRARY.impl("partials", unstacked, "Autograd")
