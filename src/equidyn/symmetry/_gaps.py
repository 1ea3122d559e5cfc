"""Example by example, how far a function is from commuting with a motion; and the mean of that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from equidyn.errors import InputError, MeasurementError
from equidyn.symmetry._action import Undefined
from equidyn.symmetry._declared import FieldMap
from equidyn.symmetry._grid import ball, box, fade_corners
from equidyn.symmetry._groups import signed_permutation
from equidyn.symmetry._rows import rows_interact
from equidyn.symmetry._spread import Moments, as_reals, moments, spreads


@dataclass(frozen=True)
class Gaps:
    """For each row of a batch: the `error`, the `floor` that the grid causes, and the output's `norm`.

    `moments` are those of the output. Where the corners are masked, `about_mean` holds the same gaps with the
    input faded to its mean instead of to zero. `is_one_example` says that the rows interact.
    """

    error: Tensor
    floor: Tensor
    norm: Tensor
    moments: Moments | None = None
    about_mean: "Gaps | None" = None
    is_one_example: bool = False

    @property
    def examples(self) -> int:
        """The number of independent draws."""
        return 1 if self.is_one_example else len(self.error)


@dataclass(frozen=True)
class EquivarianceGap:
    """`absolute` is the error, and `stderr` is over inputs. `floor` is the error that the grid alone causes.

    `centred` divides the error by the mean of ||f(x) - m||, where m is each channel's mean over all inputs
    and pixels, so a constant offset in the data does not change it. Its floor includes the output's rounding.
    `relative` divides by the mean of ||f(x)||, so an offset shrinks it.

    The relative forms are None where f is zero, the centred ones where f is constant, and the standard
    errors where there is a single input.
    """

    absolute: float
    relative: float | None
    stderr: float | None
    relative_stderr: float | None = None
    floor: float = 0.0
    floor_relative: float | None = None
    centred: float | None = None
    centred_stderr: float | None = None
    floor_centred: float | None = None


def mean_gap(batches: Sequence[Gaps]) -> EquivarianceGap:
    if not sum(len(gaps.error) for gaps in batches):
        raise InputError("There are no inputs to check equivariance on. Pass at least one example.")
    errors, floors, norms = _joined(batches)
    error, floor, norm = (values.mean().item() for values in (errors, floors, norms))
    gap = EquivarianceGap(error, None, _stderr(errors, batches), None, floor, None)
    if not norm:
        return gap
    relative = error / norm
    linearised = (errors - relative * norms) / norm  # the delta method: both means vary, and together
    gap = replace(
        gap, relative=relative, relative_stderr=_stderr(linearised, batches), floor_relative=floor / norm
    )
    return _with_centred(gap, batches)


def _with_centred(gap: EquivarianceGap, batches: Sequence[Gaps]) -> EquivarianceGap:
    parts = [gaps.about_mean or gaps for gaps in batches]
    outputs = [part.moments for part in parts if part.moments]
    if len(outputs) < len(parts):
        return gap
    (errors, floors, norms), (sizes, influences) = _joined(parts), spreads(outputs)
    spread, rounding = sizes.mean().item(), max(one.roundoff for one in outputs) * norms.mean().item()
    if spread <= 4 * rounding:
        return gap
    centred = errors.mean().item() / spread
    stderr = _stderr((errors - centred * influences) / spread, batches)
    floor = (floors.mean().item() + rounding) / spread
    return replace(gap, centred=centred, centred_stderr=stderr, floor_centred=floor)


def _joined(batches: Sequence[Gaps]) -> list[Tensor]:
    joined = [torch.cat([getattr(gaps, name) for gaps in batches]) for name in ("error", "floor", "norm")]
    if not all(values.isfinite().all() for values in joined):
        raise MeasurementError("The model's output is not finite, so it has no equivariance error.")
    return joined


def _stderr(values: Tensor, batches: Sequence[Gaps]) -> float | None:
    """Of the mean of one value a row. The rows of one example vary together, and so count as one draw."""
    count = sum(gaps.examples for gaps in batches)
    if count < 2:
        return None
    if count == len(values):
        return values.std().item() / math.sqrt(count)
    parts = zip((values - values.mean()).split([len(gaps.error) for gaps in batches]), batches, strict=True)
    draws = torch.cat([part.sum(0, keepdim=True) if gaps.is_one_example else part for part, gaps in parts])
    return draws.norm().item() * math.sqrt(count / (count - 1)) / len(values)


def is_one_example(f: FieldMap, x: Tensor) -> bool:
    """Whether the rows of `x` are points or nodes that interact. A row with pixels is an example."""
    f.source.check(x)
    return not f.source.has_pixels(x) and rows_interact(f, x)


def group_gaps(f: FieldMap, x: Tensor, margin: int = 0) -> Gaps:
    """The mean of ||f(g x) - g f(x)|| over all elements of `f.group`, the identity too."""
    matrices = [f.group.matrix(g) for g in range(len(f.group))]
    return averaged(motion_gaps(f, x, matrices, margin, masked=not f.group.keeps_grid))


def averaged(motions: Sequence[Gaps]) -> Gaps:
    about_mean = [gaps.about_mean for gaps in motions if gaps.about_mean]
    return replace(
        motions[0],
        error=torch.stack([gaps.error for gaps in motions]).mean(0),
        floor=torch.stack([gaps.floor for gaps in motions]).mean(0),
        about_mean=averaged(about_mean) if about_mean else None,
    )


def motion_gaps(f: FieldMap, x: Tensor, matrices: Sequence[Tensor], margin: int, masked: bool) -> list[Gaps]:
    """||f(M x) - M f(x)|| for each M, which is one matrix or a stack with one for each example.

    With `masked`, the input's corners are faded out and the outputs are compared on a ball. The floor is
    the same error for "M, then M^-1", which only interpolation sets apart from doing nothing.
    """

    def region(values: Tensor) -> Tensor | None:
        if not f.target.has_pixels(values) or not (masked or margin):
            return None
        return (ball if masked else box)(values, margin)

    def size(values: Tensor) -> Tensor:
        return norms(values, region(values))

    def measure(x: Tensor, outside: str) -> list[Gaps]:
        y = f(x).detach()
        gaps, norm, own = [], size(y), moments(y, f.target.has_pixels(y), region(y))
        for matrix in matrices:
            floor = torch.zeros_like(norm)
            if not (matrix.ndim == 2 and signed_permutation(matrix)):
                floor = size(_round_trip_gap(f, x, y, matrix, outside))
            gaps.append(Gaps(size(_gap(f, x, y, matrix, outside)), floor, norm, own))
        return gaps

    gaps = measure(_faded(f, x) if masked else x, "zeros")
    if not masked or not f.source.has_pixels(x):
        return gaps
    about_mean = measure(_faded(f, x, to_mean=True), "border")
    return [replace(one, about_mean=other) for one, other in zip(gaps, about_mean, strict=True)]


def group_average(f: FieldMap, x: Tensor, floor: bool = False, to_mean: bool = False) -> Tensor:
    """The mean of g^-1 f(g x) over `f.group`, as f(x) plus the mean of g^-1 (f(g x) - g f(x)).

    Off the grid the second term is masked as in `motion_gaps`, so the corners keep f(x) and nothing else is
    blurred. With `to_mean` the mask fades the input to its mean. With `floor` the term is made of the round
    trips' gaps, to show what interpolation alone does.
    """
    group, y, outside = f.group, f(x), "border" if to_mean else "zeros"
    faded_x = x if group.keeps_grid else _faded(f, x, to_mean)
    faded_y = y if group.keeps_grid else f(faded_x)
    total = torch.zeros_like(y)
    for g in range(1, len(group)):
        matrix = group.matrix(g)
        if not floor:
            total += f.target.apply(_gap(f, faded_x, faded_y, matrix, outside), matrix.T, "border")
        elif g not in group.grid_elements:
            total += _round_trip_gap(f, faded_x, faded_y, matrix, outside)
    if not group.keeps_grid and f.target.has_pixels(y):
        total *= _checked(y, ball(y, 0))
    return y + total / len(group)


def _faded(f: FieldMap, x: Tensor, to_mean: bool = False) -> Tensor:
    """Fading to zero turns an offset into a steep rim, which the model then responds to."""
    f.source.check(x)
    check_real(x)
    if not f.source.has_pixels(x):
        return x
    _checked(x, ball(x, 0))
    if not to_mean:
        return fade_corners(x)
    mean = x.mean(tuple(range(2, x.ndim)), keepdim=True)
    return mean + fade_corners(x - mean)


def check_real(x: Tensor) -> None:
    if not x.is_floating_point():
        raise InputError(f"Inputs in {x.dtype} cannot be turned by small angles. Convert them in input_fn.")


def norms(batch: Tensor, region: Tensor | None = None) -> Tensor:
    """Each example's Euclidean norm, over all its channels and the pixels that `region` marks."""
    if region is not None:
        batch = batch[:, :, _checked(batch, region)]
    return as_reals(batch).unsqueeze(-1).flatten(1).norm(dim=1)


def _checked(x: Tensor, region: Tensor) -> Tensor:
    if not region.any():
        raise Undefined(
            f"No pixel of a map of shape {tuple(x.shape[2:])} is far enough from the border to be compared. "
            "Use larger inputs, or a smaller margin."
        )
    return region


def _gap(f: FieldMap, x: Tensor, y: Tensor, matrix: Tensor, outside: str) -> Tensor:
    of_moved_input, moved_output = f(f.source.apply(x, matrix, outside)), f.target.apply(y, matrix, "border")
    if of_moved_input.shape != moved_output.shape:
        raise Undefined(
            f"f(g x) has shape {tuple(of_moved_input.shape)} but g f(x) has {tuple(moved_output.shape)}. "
            "Use square inputs, or a model that treats both axes alike."
        )
    return of_moved_input - moved_output


def _round_trip_gap(f: FieldMap, x: Tensor, y: Tensor, matrix: Tensor, outside: str) -> Tensor:
    back_x = f.source.apply(f.source.apply(x, matrix, outside), matrix.mT, outside)
    return f(back_x) - f.target.apply(f.target.apply(y, matrix, "border"), matrix.mT, "border")
