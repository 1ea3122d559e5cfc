"""The check that a function commutes with a group."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from equidyn.precision import full_float32, in_float64, widened
from equidyn.symmetry._declared import Declared, FieldMap, declared_types
from equidyn.symmetry._gaps import EquivarianceGap, Gaps, group_gaps, is_one_example, mean_gap

_MOST_ROUNDING = 100  # times that of the output alone: what a deep network can gather


def equivariance_error(
    f: Callable[[Tensor], Tensor],
    inputs: Tensor | Iterable[Tensor],
    in_type: Declared = None,
    out_type: Declared = None,
) -> EquivarianceGap:
    """The mean over inputs x and all group elements g (the identity too) of ||f(g x) - g f(x)||.

    The norm is Euclidean, over one example's channels and pixels. `inputs` is a batch or several.
    The types default to `f.in_type` and `f.out_type`. `f` is called as it is: put a model in eval mode.
    If the group has elements that do not map the grid to itself, the corners are masked.
    TF32 is off meanwhile, since its rounding alone would look like broken symmetry.

    Compare the result's `centred` across data sets: its `relative` shrinks with any offset in the output.
    Rows that interact, such as the points of one cloud, count as one input in the standard errors.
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

    The centred error may exceed that by twice its floor. Where rounding within `f` could explain more, as
    with a large offset, `f` is run again in float64 to tell.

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
    if allowed < centred < tol + _MOST_ROUNDING * gap.floor_centred:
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
