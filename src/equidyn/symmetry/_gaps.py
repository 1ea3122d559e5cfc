"""Example by example, how far a function is from commuting with a motion; and the mean of that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from equidyn.errors import InputError, MeasurementError
from equidyn.symmetry._action import Undefined
from equidyn.symmetry._declared import FieldMap
from equidyn.symmetry._grid import ball, box, fade_corners
from equidyn.symmetry._groups import signed_permutation


@dataclass(frozen=True)
class Gaps:
    """For each example of a batch: the `error`, the `floor` that the grid causes, and the output's `norm`."""

    error: Tensor
    floor: Tensor
    norm: Tensor


@dataclass(frozen=True)
class EquivarianceGap:
    """`absolute` is the error; `relative` divides it by the mean of ||f(x)||; `stderr` is over inputs.

    `floor` is the size of the error that the grid alone causes. The relative forms are None where f is zero,
    and the standard errors where there is a single input.
    """

    absolute: float
    relative: float | None
    stderr: float | None
    relative_stderr: float | None = None
    floor: float = 0.0
    floor_relative: float | None = None


def mean_gap(batches: Sequence[Gaps]) -> EquivarianceGap:
    if not sum(len(gaps.error) for gaps in batches):
        raise InputError("There are no inputs to check equivariance on. Pass at least one example.")
    errors, floors, norms = (
        torch.cat([getattr(gaps, name) for gaps in batches]) for name in ("error", "floor", "norm")
    )
    error, floor, norm = (values.mean().item() for values in (errors, floors, norms))
    if not math.isfinite(error + floor + norm):
        raise MeasurementError("The model's output is not finite, so it has no equivariance error.")
    if not norm:
        return EquivarianceGap(error, None, _stderr(errors), None, floor, None)
    relative = error / norm
    linearised = (errors - relative * norms) / norm  # the delta method: both means vary, and together
    return EquivarianceGap(error, relative, _stderr(errors), _stderr(linearised), floor, floor / norm)


def _stderr(values: Tensor) -> float | None:
    return values.std().item() / math.sqrt(len(values)) if len(values) > 1 else None


def group_gaps(f: FieldMap, x: Tensor, margin: int = 0) -> Gaps:
    """The mean of ||f(g x) - g f(x)|| over all elements of `f.group`, the identity too."""
    matrices = [f.group.matrix(g) for g in range(len(f.group))]
    return averaged(motion_gaps(f, x, matrices, margin, masked=not f.group.keeps_grid))


def averaged(motions: Sequence[Gaps]) -> Gaps:
    errors, floors = (
        torch.stack([gaps.error for gaps in motions]),
        torch.stack([gaps.floor for gaps in motions]),
    )
    return Gaps(errors.mean(0), floors.mean(0), motions[0].norm)


def motion_gaps(f: FieldMap, x: Tensor, matrices: Sequence[Tensor], margin: int, masked: bool) -> list[Gaps]:
    """||f(M x) - M f(x)|| for each M, which is one matrix or a stack with one for each example.

    With `masked`, the input's corners are faded out and the outputs are compared on a ball. The floor is
    the same error for "M, then M^-1", which only interpolation sets apart from doing nothing.
    """
    x = _faded(f, x) if masked else x
    y = f(x)

    def size(values: Tensor) -> Tensor:
        if not f.target.has_pixels(values) or not (masked or margin):
            return norms(values)
        return norms(values, (ball if masked else box)(values, margin))

    gaps, norm = [], size(y)
    for matrix in matrices:
        is_exact = matrix.ndim == 2 and signed_permutation(matrix)
        floor = torch.zeros_like(norm) if is_exact else size(_round_trip_gap(f, x, y, matrix))
        gaps.append(Gaps(size(_gap(f, x, y, matrix)), floor, norm))
    return gaps


def group_average(f: FieldMap, x: Tensor, floor: bool = False) -> Tensor:
    """The mean of g^-1 f(g x) over `f.group`, as f(x) plus the mean of g^-1 (f(g x) - g f(x)).

    Off the grid the second term is masked as in `motion_gaps`, so the corners keep f(x) and nothing else is
    blurred. With `floor` it is made of the round trips' gaps, to show what interpolation alone does.
    """
    group, y = f.group, f(x)
    faded_x = x if group.keeps_grid else _faded(f, x)
    faded_y = y if group.keeps_grid else f(faded_x)
    total = torch.zeros_like(y)
    for g in range(1, len(group)):
        matrix = group.matrix(g)
        if not floor:
            total += f.target.apply(_gap(f, faded_x, faded_y, matrix), matrix.T, "border")
        elif g not in group.grid_elements:
            total += _round_trip_gap(f, faded_x, faded_y, matrix)
    if not group.keeps_grid and f.target.has_pixels(y):
        total *= _checked(y, ball(y, 0))
    return y + total / len(group)


def _faded(f: FieldMap, x: Tensor) -> Tensor:
    f.source.check(x)
    check_real(x)
    if not f.source.has_pixels(x):
        return x
    _checked(x, ball(x, 0))
    return fade_corners(x)


def check_real(x: Tensor) -> None:
    if not x.is_floating_point():
        raise InputError(f"Inputs in {x.dtype} cannot be turned by small angles. Convert them in input_fn.")


def norms(batch: Tensor, region: Tensor | None = None) -> Tensor:
    """Each example's Euclidean norm, over all its channels and the pixels that `region` marks."""
    if region is not None:
        batch = batch[:, :, _checked(batch, region)]
    return batch.unsqueeze(-1).flatten(1).cpu().double().norm(dim=1)


def _checked(x: Tensor, region: Tensor) -> Tensor:
    if not region.any():
        raise Undefined(
            f"No pixel of a map of shape {tuple(x.shape[2:])} is far enough from the border to be compared. "
            "Use larger inputs, or a smaller margin."
        )
    return region


def _gap(f: FieldMap, x: Tensor, y: Tensor, matrix: Tensor) -> Tensor:
    of_moved_input, moved_output = f(f.source.apply(x, matrix)), f.target.apply(y, matrix, "border")
    if of_moved_input.shape != moved_output.shape:
        raise Undefined(
            f"f(g x) has shape {tuple(of_moved_input.shape)} but g f(x) has {tuple(moved_output.shape)}. "
            "Use square inputs, or a model that treats both axes alike."
        )
    return of_moved_input - moved_output


def _round_trip_gap(f: FieldMap, x: Tensor, y: Tensor, matrix: Tensor) -> Tensor:
    back_x = f.source.apply(f.source.apply(x, matrix), matrix.mT)
    return f(back_x) - f.target.apply(f.target.apply(y, matrix, "border"), matrix.mT, "border")
