"""The Lie derivative (Gruver et al. 2023), with generators made of central differences."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from equidyn.symmetry._action import Action, Undefined
from equidyn.symmetry._declared import FieldMap
from equidyn.symmetry._gaps import Gaps, check_real, norms
from equidyn.symmetry._grid import box, positions
from equidyn.symmetry._groups import exact_tensor, rotation_generators
from equidyn.symmetry._jacobian import Jacobian
from equidyn.symmetry._spread import moments

_WIDEST_REACH = 32  # pixels to each side, of the stencil that stands in for the true slope
_GROWTH = 96  # pixels: a multiple of all the usual strides


def lie_gaps(jacobian: Jacobian, x: Tensor, motion: str, margin: int, stride: float | None) -> Gaps:
    """The norm of J_f(x)(L x) - L f(x), where L x is the rate at which `motion` changes x.

    Several generators (three rotations in 3D; a translation along each axis) add in squares, so the result
    does not depend on the choice of axes. The floor is the same norm with L replaced by the error of its
    central differences. Where the grid resolves x and f(x), that is the whole result for an equivariant f.
    """
    check_real(x)
    f = jacobian.f
    y = f(x).detach()
    region = box(y, 1 + margin) if f.target.has_pixels(y) else None
    if motion == "translation" and region is not None:
        stride = stride or _stride(f, x, y)
    errors, floors = [], []
    for (rate_x, slip_x), (rate_y, slip_y) in zip(
        _rates(f.source, x, motion, 1), _rates(f.target, y, motion, stride or 1), strict=True
    ):
        errors.append(norms(jacobian.product(x, rate_x) - rate_y, region))
        floors.append(norms(jacobian.product(x, slip_x) - slip_y, region))
    error, floor = torch.stack(errors).norm(dim=0), torch.stack(floors).norm(dim=0)
    return Gaps(error, floor, norms(y, region), moments(y, f.target.has_pixels(y), region))


def _rates(action: Action, x: Tensor, motion: str, stride: float) -> Iterator[tuple[Tensor, Tensor]]:
    """For each generator, L x = (rate of the channels) - velocity . grad x, and its truncation error."""
    axes = exact_tensor([1] * action.dim).diag()
    moves = action.has_pixels(x)
    if moves and min(x.shape[2:]) < 4:
        raise Undefined(
            f"A map of shape {tuple(x.shape[2:])} is too small for differences. Use 4 pixels a side."
        )
    p = positions(x) if moves else axes[0]
    if motion == "rotation":
        generators = rotation_generators(action.dim)
        turns = zip(generators, axes[: len(generators), : len(generators)], strict=True)
        flows = [(p @ generator.T, action.spin(x, axis)) for generator, axis in turns]
    else:
        velocities = [p] if motion == "scale" else [axis.expand_as(p) / stride for axis in axes]
        flows = [(velocity, torch.zeros_like(x)) for velocity in velocities]
    for velocity, spin in flows:
        if moves:
            yield spin - _along(velocity, _slope, x), -_along(velocity, _slope_error, x)
        else:
            yield spin, torch.zeros_like(x)


def _along(velocity: Tensor, derivative: Callable[[Tensor, int], Tensor], x: Tensor) -> Tensor:
    return torch.stack([v * derivative(x, -1 - i) for i, v in enumerate(velocity.to(x).unbind(-1))]).sum(0)


def _slope(x: Tensor, axis: int) -> Tensor:
    """Central differences, and one-sided ones of the same order on the outermost pixels."""
    return torch.gradient(x, dim=axis, edge_order=2)[0]


def _slope_error(x: Tensor, axis: int) -> Tensor:
    """By how much `_slope` exceeds the slope by the widest stencil that fits at each pixel."""
    lines = x.movedim(axis, -1)
    return (lines @ lines.new_tensor(_excess_weights(x.shape[axis])).T).movedim(-1, axis)


@cache
def _excess_weights(n: int) -> list[list[float]]:
    rows = [[0.0] * n for _ in range(n)]
    # Near the ends the error is a sixth of the third derivative, and at them minus a third.
    rows[0][:4], rows[1][:4] = ([share * w for w in (-1, 3, -3, 1)] for share in (-1 / 3, 1 / 6))
    rows[-1][-4:], rows[-2][-4:] = rows[0][:4], rows[1][:4]
    for i in range(2, n - 2):
        reach = min(i, n - 1 - i, _WIDEST_REACH)
        for j in range(1, reach + 1):
            widest = (-1) ** (j + 1) * math.comb(2 * reach, reach + j) / math.comb(2 * reach, reach) / j
            excess = (j == 1) / 2 - widest
            rows[i][i + j], rows[i][i - j] = excess, -excess
    return rows


def _stride(f: FieldMap, x: Tensor, y: Tensor) -> float:
    """The input's pixels to one of the output's.

    The two shapes cannot tell cropping from striding, but the output's growth with the input can.
    """
    if x.shape[2:] == y.shape[2:]:
        return 1
    growths = set()
    with suppress(Exception):  # a model of fixed size may object in any way
        for axis in range(2, x.ndim):
            longer = x[:1].index_select(
                axis, torch.arange(x.shape[axis] + _GROWTH, device=x.device) % x.shape[axis]
            )
            growths.add(f(longer).shape[axis] - y.shape[axis])
        (growth,) = growths
        if growth > 0 and (_GROWTH % growth == 0 or growth % _GROWTH == 0):
            return _GROWTH / growth
    raise Undefined(
        f"From {tuple(x.shape[2:])} pixels to {tuple(y.shape[2:])}, it is unclear how the output moves "
        "when the input does. Pass stride, the number of input pixels to one output pixel."
    )
