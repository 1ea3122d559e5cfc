"""The equivariance error ||f(g x) - g f(x)||: for each example, and as a mean with its standard error."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from equidyn.errors import InputError, MeasurementError
from equidyn.precision import full_float32, in_float64, widened
from equidyn.symmetry._declared import Declared, FieldMap, declared_types
from equidyn.symmetry._fields import Undefined, ball, box, fade_corners
from equidyn.symmetry._groups import exact_tensor, rotation, signed_permutation

_MAX_ROUNDING = 100  # what a deep network can accumulate, in units of the output's own rounding error

_BATCH_NORM = signature(functional.batch_norm)


@dataclass(frozen=True)
class EquivarianceGap:
    """The mean equivariance error over a set of inputs, with three normalisations.

    The relative forms are None where f is zero, the centred ones where f is constant, and the standard
    errors where there is a single input.

    Attributes:
        absolute: The mean of `||f(g x) - g f(x)||`.
        relative: That divided by the mean of `||f(x)||`. A constant offset in the output shrinks it.
        stderr: The standard error of `absolute`, over inputs.
        relative_stderr: The standard error of `relative`.
        floor: The part of `absolute` that interpolation on the grid alone would cause.
        floor_relative: The floor of `relative`.
        centred: `absolute` divided by the mean of `||f(x) - m||`, where m is each channel's mean over all
            inputs and pixels. An offset does not change it.
        centred_stderr: The standard error of `centred`.
        floor_centred: The floor of `centred`, with the output's rounding error included.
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


def equivariance_error(
    f: Callable[[Tensor], Tensor],
    inputs: Tensor | Iterable[Tensor],
    in_type: Declared = None,
    out_type: Declared = None,
) -> EquivarianceGap:
    """The mean of `||f(g x) - g f(x)||` over inputs x and all group elements g, the identity included.

    The norm is Euclidean, over one example's channels and pixels. If the group has elements that do not map
    the grid to itself, the corners are masked. TF32 is off meanwhile, since its rounding alone would look
    like broken symmetry. Rows that interact, such as the points of one cloud, count as one input in the
    standard errors.

    Args:
        f: A function or module. It is called as it is, so put a model in eval mode.
        inputs: One batch or several, each `[batch, channels]` or `[batch, channels, (z,) y, x]`.
        in_type: How the input transforms: a `FieldType`, ours or escnn's; a list of kinds of field; or one
            kind for all channels, such as `"vector"`. The default is `f.in_type`. If neither type names a
            group, it is the rotations of the grid.
        out_type: The same for the output, which may also be `"invariant"`. The default is `f.out_type`.

    Returns:
        The error. To compare data sets use its `centred`, since an offset in the output shrinks `relative`.

    Examples:
        Adding the vector (1, 0) breaks the symmetry: the four rotations are off by 0, √2, 2 and √2.

        >>> shift = torch.tensor([1.0, 0.0]).view(2, 1, 1)
        >>> gap = equivariance_error(lambda v: v + shift, torch.randn(3, 2, 1, 1), "vector", "vector")
        >>> round(gap.absolute, 3)
        1.207
    """
    types = declared_types(f, in_type, out_type)

    def measure(x: Tensor) -> Gaps:
        mapped = FieldMap(f, types, None, x)
        mapped.refuse_trivial_action(x)
        return replace(group_gaps(mapped, x), is_one_example=is_one_example(mapped, x))

    with torch.no_grad(), full_float32():
        return mean_gap([measure(x) for x in _batches(inputs)])


def assert_equivariant(
    f: Callable[[Tensor], Tensor],
    inputs: Tensor | Iterable[Tensor],
    in_type: Declared = None,
    out_type: Declared = None,
    tol: float = 1e-5,
) -> None:
    """Raise AssertionError unless the relative and the centred `equivariance_error` are at most `tol`.

    The centred error may exceed `tol` by twice its floor. Where rounding within `f` could explain more, as
    with a large offset, `f` is run again in float64 to tell.

    Args:
        f: A function or module, in eval mode.
        inputs: One batch or several.
        in_type: How the input transforms, as in `equivariance_error`.
        out_type: How the output transforms.
        tol: The largest error that passes.

    Examples:
        >>> assert_equivariant(lambda v: 2 * v, torch.randn(3, 2, 8, 8), "vector", "vector")
    """
    batches = _batches(inputs)
    gap = equivariance_error(f, batches, in_type, out_type)
    if gap.relative is None:
        raise AssertionError("The output is zero, which shows nothing. Check with other weights or inputs.")
    if gap.relative > tol:
        raise AssertionError(f"Not equivariant: the relative error is {gap.relative:.3g}, above {tol:g}.")
    if gap.centred is None or gap.floor_centred is None:
        return
    centred, allowed, advice = gap.centred, tol + 2 * gap.floor_centred, ""
    if allowed < centred < tol + _MAX_ROUNDING * gap.floor_centred:
        advice = " That may be rounding: check in float64."
        # A function that cannot run in float64 says so in one of these ways.
        with (
            suppress(RuntimeError, TypeError, ValueError),
            in_float64(f if isinstance(f, nn.Module) else nn.Module(), ()),
        ):
            precise = equivariance_error(f, map(widened, batches), in_type, out_type)
            centred, advice = precise.centred or 0.0, ""
    if centred > allowed:
        raise AssertionError(
            f"Not equivariant: the error is {centred:.3g} of the output's spread about its mean, "
            f"above {tol:g}.{advice}"
        )


def _batches(inputs: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [inputs] if isinstance(inputs, Tensor) else list(inputs)


@dataclass(frozen=True)
class Moments:
    """The statistics of one batch of outputs that give their spread about the mean; float64, on the CPU.

    `means` is `[examples, channels]`, over an example's `pixels`. `deviation` is `[examples]`: the norm that
    is left without those means. `roundoff` is the relative rounding error of the outputs' dtype.
    Graphs differ in size, so for them `counts`, shaped like `means`, takes the place of `pixels`.
    """

    means: Tensor
    deviation: Tensor
    pixels: int
    roundoff: float
    counts: Tensor | None = None


@dataclass(frozen=True)
class Gaps:
    """The equivariance errors of one batch. Each tensor is `[rows]`, in float64 on the CPU.

    Attributes:
        error: `||f(g x) - g f(x)||`.
        floor: The error that the grid alone causes.
        norm: `||f(x)||`.
        moments: The statistics of f(x), for the centred error.
        about_mean: Where the corners are masked, the same with the input faded to its mean, not to zero.
        is_one_example: Whether the rows interact, as the points of one cloud do.
        largest: The largest entry of any difference, where that is reported.
    """

    error: Tensor
    floor: Tensor
    norm: Tensor
    moments: Moments | None = None
    about_mean: "Gaps | None" = None
    is_one_example: bool = False
    largest: float | None = None

    @property
    def examples(self) -> int:
        """The number of independent examples."""
        return 1 if self.is_one_example else len(self.error)


def group_gaps(f: FieldMap, x: Tensor, margin: int = 0) -> Gaps:
    """The mean of ||f(g x) - g f(x)|| over all elements of `f.group`, the identity too."""
    matrices = [f.group.matrix(g) for g in range(len(f.group))]
    return averaged(motion_gaps(f, x, matrices, margin, masked=not f.group.keeps_grid))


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


def averaged(parts: Sequence[Gaps]) -> Gaps:
    """Each example's mean error and floor over several transformations of one batch."""
    about_mean = [gaps.about_mean for gaps in parts if gaps.about_mean]
    return replace(
        parts[0],
        error=torch.stack([gaps.error for gaps in parts]).mean(0),
        floor=torch.stack([gaps.floor for gaps in parts]).mean(0),
        about_mean=averaged(about_mean) if about_mean else None,
    )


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
        total *= _nonempty(y, ball(y, 0))
    return y + total / len(group)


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


def _faded(f: FieldMap, x: Tensor, to_mean: bool = False) -> Tensor:
    """`x` with its corners faded to zero, or to its mean so that an offset does not become a steep rim."""
    f.source.check(x)
    check_real(x)
    if not f.source.has_pixels(x):
        return x
    _nonempty(x, ball(x, 0))
    if not to_mean:
        return fade_corners(x)
    mean = x.mean(tuple(range(2, x.ndim)), keepdim=True)
    return mean + fade_corners(x - mean)


def check_real(x: Tensor) -> None:
    """Raise InputError unless `x` is of a floating-point type, as interpolation needs."""
    if not x.is_floating_point():
        raise InputError(f"Inputs in {x.dtype} cannot be rotated by small angles. Convert them in input_fn.")


def norms(batch: Tensor, region: Tensor | None = None) -> Tensor:
    """Each example's Euclidean norm, over all its channels and the pixels that `region` marks."""
    if region is not None:
        batch = batch[:, :, _nonempty(batch, region)]
    return as_reals(batch).unsqueeze(-1).flatten(1).norm(dim=1)


def _nonempty(x: Tensor, region: Tensor) -> Tensor:
    if not region.any():
        raise Undefined(
            f"No pixel of a map of shape {tuple(x.shape[2:])} is far enough from the border to be compared. "
            "Use larger inputs, or a smaller margin."
        )
    return region


def as_reals(batch: Tensor) -> Tensor:
    """A float64 copy on the CPU, in which a complex channel is two real ones."""
    batch = batch.detach().cpu()
    if batch.is_complex():
        batch = batch.reshape(-1, 1) if batch.ndim == 1 else batch
        batch = torch.cat([batch.real, batch.imag], dim=1)
    return batch.double()


def moments(batch: Tensor, has_pixels: bool, region: Tensor | None = None) -> Moments:
    """The moments over the pixels in `region`. Without pixels, each entry of an example is a channel."""
    values = as_reals(batch if region is None else batch[:, :, region])
    values = values.flatten(2) if has_pixels else values.unsqueeze(-1).flatten(1).unsqueeze(-1)
    means = values.mean(2, keepdim=True)
    is_rounded = batch.is_floating_point() or batch.is_complex()
    roundoff = torch.finfo(batch.dtype).eps / 2 if is_rounded else 0.0
    return Moments(means[..., 0], (values - means).flatten(1).norm(dim=1), values.shape[2], roundoff)


def mean_gap(batches: Sequence[Gaps]) -> EquivarianceGap:
    """The mean over the examples of all batches. The standard errors of ratios are by the delta method."""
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


def spreads(batches: Sequence[Moments]) -> tuple[Tensor, Tensor]:
    """For each example, ||y - m||, where m is each channel's mean over all examples; and its influence.

    The influence is the example's term in the delta method for the mean of the first, which allows for m
    being estimated too. Outputs with different numbers of channels have separate means.
    """
    widths = torch.cat([torch.full_like(one.deviation, one.means.shape[1]) for one in batches])
    sizes, influences = torch.zeros_like(widths), torch.zeros_like(widths)
    for width in {one.means.shape[1] for one in batches}:
        alike = [one for one in batches if one.means.shape[1] == width]
        means = torch.cat([one.means for one in alike])
        shifts, deviation = means - means.mean(0), torch.cat([one.deviation for one in alike])
        if given := [one.counts for one in alike if one.counts is not None]:
            counts = torch.cat(given)
            size = deviation.hypot((counts.sqrt() * shifts).norm(dim=1))
        else:
            counts = torch.cat([torch.full_like(one.deviation, one.pixels) for one in alike])[:, None]
            size = deviation.hypot(counts[:, 0].sqrt() * shifts.norm(dim=1))
        slope = (shifts * torch.where(size[:, None] > 0, counts / size[:, None], 0)).mean(0)
        sizes[widths == width], influences[widths == width] = size, size - shifts @ slope
    return sizes, influences


def _joined(batches: Sequence[Gaps]) -> list[Tensor]:
    joined = [torch.cat([getattr(gaps, name) for gaps in batches]) for name in ("error", "floor", "norm")]
    if not all(values.isfinite().all() for values in joined):
        raise MeasurementError("The model's output is not finite, so it has no equivariance error.")
    return joined


def _stderr(values: Tensor, batches: Sequence[Gaps]) -> float | None:
    """The standard error of the mean of one value per row. Rows that interact count as one sample."""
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


def rows_interact(f: FieldMap, x: Tensor) -> bool:
    """Whether rotating some rows of `x` changes the output of others.

    Rows are split by each binary digit of their index, so that for every two rows there is a pass that moves
    one and not the other. Batch statistics and dropout masks are held fixed, and so do not count.
    """
    if len(x) < 2 or (moved := _rotated(f, x)) is None:
        return False
    statistics: list[tuple[Tensor, Tensor]] = []

    def run(inputs: Tensor) -> Tensor:
        devices = [] if x.device.type == "cpu" else [x.device]
        with torch.random.fork_rng(devices, device_type=x.device.type), _FixedBatchStatistics(statistics):
            return f(inputs).detach()

    first = run(x)
    y, eps = as_reals(first), torch.finfo(first.dtype if first.is_floating_point() else torch.float32).eps
    noise = 10 * (as_reals(run(x)) - y).norm() + eps * (100 * (y - y.mean(0)).norm() + 4 * y.norm())
    for digit in range((len(x) - 1).bit_length()):
        ones = (torch.arange(len(x), device="cpu") >> digit & 1).bool()
        for stays in (ones, ~ones):
            mixed = as_reals(run(x.where(stays.to(x.device).view(-1, *[1] * (x.ndim - 1)), moved)))
            if mixed.shape != y.shape or (mixed - y)[stays].norm() > noise:
                return True
    return False


def _rotated(f: FieldMap, x: Tensor) -> Tensor | None:
    """Points by a generic angle if their type allows it; images by 180 degrees, which keeps their shape."""
    dim = f.group.dim
    if f.source.has_pixels(x):
        matrices = [exact_tensor([-1, -1, 1][:dim]).diag()]
    else:
        matrices = [f.group.matrix(min(1, len(f.group) - 1))]
        if x.is_floating_point():
            matrices.insert(0, rotation(exact_tensor([1.0, 0.7, 0.4] if dim == 3 else [1.0])))
    for matrix in matrices:
        with suppress(Undefined):
            return f.source.apply(x, matrix)
    return None


class _FixedBatchStatistics(TorchFunctionMode):
    """Batch norms use `statistics`, one entry a call. The first pass fills it; no running mean is updated."""

    def __init__(self, statistics: list[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.statistics, self.calls = statistics, 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is not functional.batch_norm:
            return func(*args, **kwargs or {})
        given = _BATCH_NORM.bind(*args, **kwargs or {}).arguments
        if given.get("training"):
            if self.calls == len(self.statistics):
                values = given["input"].detach().transpose(0, 1).flatten(1)
                self.statistics.append((values.mean(1), values.var(1, correction=0)))
            mean, variance = self.statistics[self.calls]
            given |= {"running_mean": mean, "running_var": variance, "training": False}
            self.calls += 1
        return func(**given)
