"""Products of a function's Jacobian with directions in its input, whatever ops it is made of."""

import warnings

import torch
from torch import Tensor
from torch.autograd import forward_ad

from equidyn.errors import MeasurementError
from equidyn.symmetry._declared import FieldMap

_JVP_FORWARDS = 3  # the work of one forward-mode pass
_WORST_SPREAD = 0.2  # between differences at two steps; kinks leave a few percent, and jumps over a half


class Jacobian:
    """J_f(x) v by forward-mode autograd, or by central differences where that would be wrong.

    Forward mode fails on some ops, and on others silently gives zero. So the first product that is not zero
    is checked against differences at two steps, whose spread says how far they can be trusted. If autograd
    fails or is further off than that, a warning is given and `finite_difference` becomes true.
    """

    def __init__(self, f: FieldMap, finite_difference: bool) -> None:
        self.f, self.finite_difference = f, finite_difference
        self._is_checked = False

    def product(self, x: Tensor, v: Tensor) -> Tensor:
        exact = None if self.finite_difference else self._forward_mode(x, v)
        if self._is_checked or not v.any():
            return self._difference(x, v) if exact is None else exact
        self._is_checked = True
        fine, coarse = self._difference(x, v), self._difference(x, v, widen=4)
        spread = (fine - coarse).norm()
        y = self.f(x)
        if (y - self.f(x)).norm() > 100 * _eps(x) * y.norm():
            raise MeasurementError(
                "Two passes over one input gave different outputs, so there is no Lie derivative. "
                "Make the model draw no random numbers in eval mode."
            )
        rounding = 10 * _eps(x) * (y / _along_examples(_steps(x, v), y)).norm()
        if spread > _WORST_SPREAD * fine.norm() + rounding:
            if exact is None:
                raise MeasurementError(
                    "Finite differences of the model's output do not settle, so it has no Lie derivative. "
                    "It may round or threshold its values. Use RotationEquivariance."
                )
        elif exact is not None and (exact - fine).norm() > 3 * spread + 1e-3 * fine.norm() + rounding:
            self._give_up("it misses part of the derivative, as after a detach or exactly on a kink")
            return fine
        return fine if exact is None else exact

    def _forward_mode(self, x: Tensor, v: Tensor) -> Tensor | None:
        try:
            with forward_ad.dual_level():
                y, tangent = forward_ad.unpack_dual(self.f(forward_ad.make_dual(x.clone(), v.clone())))
        except RuntimeError as error:  # one that has nothing to do with autograd comes again without it
            self._give_up(str(error).partition("\n")[0].rstrip("."))
            return None
        self.f.examples += (_JVP_FORWARDS - 1) * len(x)
        return torch.zeros_like(y) if tangent is None else tangent

    def _difference(self, x: Tensor, v: Tensor, widen: float = 1) -> Tensor:
        steps = widen * _steps(x, v)
        change = self.f(x + _along_examples(steps, v) * v) - self.f(x - _along_examples(steps, v) * v)
        return change / _along_examples(2 * steps, change)

    def _give_up(self, reason: str) -> None:
        self.finite_difference = True
        warnings.warn(
            f"The Lie derivative uses finite differences, since forward-mode autograd fails ({reason}). "
            "Pass finite_difference=True to choose them.",
            stacklevel=1,
        )


def _steps(x: Tensor, v: Tensor) -> Tensor:
    """For each example, a step along v that changes x by the share at which rounding starts to matter."""
    size, length = x.flatten(1).norm(dim=1), v.flatten(1).norm(dim=1)
    return _eps(x) ** (1 / 3) / 8 * torch.where(length > 0, size / length, 1)


def _eps(x: Tensor) -> float:
    return torch.finfo(x.dtype).eps


def _along_examples(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))
