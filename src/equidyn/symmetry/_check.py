"""How far a function is from commuting with a group."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from equidyn.errors import InputError, MeasurementError
from equidyn.symmetry._fields import FieldType


@dataclass(frozen=True)
class EquivarianceGap:
    """`absolute` is the error; `relative` divides it by the mean of ||f(x)||; `stderr` is over inputs.

    `relative` is None where f is zero, and `stderr` where there is a single input.
    """

    absolute: float
    relative: float | None
    stderr: float | None


def equivariance_error(
    f: Callable[[Tensor], Tensor],
    inputs: Tensor | Iterable[Tensor],
    in_type: FieldType | None = None,
    out_type: FieldType | None = None,
) -> EquivarianceGap:
    """The mean over inputs x and all group elements g (the identity too) of ||f(g x) - g f(x)||.

    The norm is Euclidean, over one example's channels and pixels. `inputs` is a batch or several.
    The types default to `f.in_type` and `f.out_type`. `f` is called as it is: put a model in eval mode.
    """
    in_type, out_type = _field_type(f, "in_type", in_type), _field_type(f, "out_type", out_type)
    if in_type.group != out_type.group:
        raise InputError(f"in_type has {in_type.group} and out_type {out_type.group}. Use one group.")
    errors, norms = [], []
    with torch.no_grad():
        for x in [inputs] if isinstance(inputs, Tensor) else inputs:
            y = f(x.clone())  # f may work in place
            gaps = [
                _norms(_gap(f(in_type.transform(x, g)), out_type.transform(y, g)))
                for g in range(len(in_type.group))
            ]
            errors.append(torch.stack(gaps).mean(0))
            norms.append(_norms(y))
    if not sum(map(len, errors)):
        raise InputError("There are no inputs to check equivariance on. Pass at least one example.")
    error, norm = torch.cat(errors), torch.cat(norms).mean().item()
    mean = error.mean().item()
    if not math.isfinite(mean):
        raise MeasurementError("The model's output is not finite, so it has no equivariance error.")
    stderr = error.std().item() / math.sqrt(len(error)) if len(error) > 1 else None
    return EquivarianceGap(mean, mean / norm if norm else None, stderr)


def assert_equivariant(
    f: Callable[[Tensor], Tensor],
    inputs: Tensor | Iterable[Tensor],
    in_type: FieldType | None = None,
    out_type: FieldType | None = None,
    tol: float = 1e-5,
) -> None:
    """Raise AssertionError unless the relative `equivariance_error` of `f` is at most `tol`.

    >>> vectors = FieldType("c4", ["vector"])
    >>> assert_equivariant(lambda v: 2 * v, torch.randn(3, 2, 8, 8), vectors, vectors)
    """
    relative = equivariance_error(f, inputs, in_type, out_type).relative
    if relative is None:
        raise AssertionError("The output is zero, which shows nothing. Check with other weights or inputs.")
    if relative > tol:
        raise AssertionError(f"Not equivariant: the relative error is {relative:.3g}, above {tol:g}.")


def _field_type(f: object, name: str, given: FieldType | None) -> FieldType:
    found = given or getattr(f, name, None)
    if not isinstance(found, FieldType):
        raise InputError(
            f"The model has no equidyn field type as its {name}. "
            f"Pass one, such as {name}=equidyn.FieldType('c4', ['vector'])."
        )
    return found


def _gap(of_moved_input: Tensor, moved_output: Tensor) -> Tensor:
    if of_moved_input.shape != moved_output.shape:
        raise InputError(
            f"f(g x) has shape {tuple(of_moved_input.shape)} but g f(x) has {tuple(moved_output.shape)}. "
            "Use square inputs, or a model that treats both axes alike."
        )
    return of_moved_input - moved_output


def _norms(batch: Tensor) -> Tensor:
    return batch.flatten(1).cpu().double().norm(dim=1)
