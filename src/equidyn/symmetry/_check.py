"""The check that a function commutes with a group."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from equidyn.precision import full_float32
from equidyn.symmetry._declared import Declared, FieldMap, declared_types
from equidyn.symmetry._gaps import EquivarianceGap, group_gaps, mean_gap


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
    """
    types = declared_types(f, in_type, out_type)
    with torch.no_grad(), full_float32():
        batches = [inputs] if isinstance(inputs, Tensor) else inputs
        return mean_gap([group_gaps(FieldMap(f, types, None, x), x) for x in batches])


def assert_equivariant(
    f: Callable[[Tensor], Tensor],
    inputs: Tensor | Iterable[Tensor],
    in_type: Declared = None,
    out_type: Declared = None,
    tol: float = 1e-5,
) -> None:
    """Raise AssertionError unless the relative `equivariance_error` of `f` is at most `tol`.

    >>> assert_equivariant(lambda v: 2 * v, torch.randn(3, 2, 8, 8), "vector", "vector")
    """
    relative = equivariance_error(f, inputs, in_type, out_type).relative
    if relative is None:
        raise AssertionError("The output is zero, which shows nothing. Check with other weights or inputs.")
    if relative > tol:
        raise AssertionError(f"Not equivariant: the relative error is {relative:.3g}, above {tol:g}.")
