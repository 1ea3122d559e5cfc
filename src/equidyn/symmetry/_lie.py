"""The Lie derivative of a function (Gruver et al. 2023), and the Jacobian-vector products that it needs."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache

import torch
from torch import Tensor
from torch.autograd import forward_ad

from equidyn.errors import InputError, MeasurementError, check_choice, first_line
from equidyn.seeds import private_generator
from equidyn.symmetry._declared import FieldMap
from equidyn.symmetry._equivariance import Gaps, check_real, moments, norms
from equidyn.symmetry._fields import Action, Undefined, box, positions
from equidyn.symmetry._groups import exact_tensor, rotation_generators

MOTIONS = ("rotation", "translation", "scale")

_MAX_STENCIL_RADIUS = 32  # pixels to each side, of the stencil that stands in for the true slope
_STRIDE_TEST_PIXELS = 96  # by which an input is lengthened; a multiple of all the usual strides
LONG_STRIDE = 12  # from here on, rounding can make one stride look like another

_JVP_FORWARDS = 3  # the work of one forward-mode pass
_MAX_DISAGREEMENT = 0.2  # between differences at two steps; kinks leave a few percent, and jumps over a half
_CHECK_STEP = 1e-8  # so short that it rarely crosses a kink
_CHECK_TOLERANCE = 1e-4
_CHECK_TRIES = 3  # one that crosses a kink is tried again elsewhere; a dropped derivative fails them all
_JITTER = 1e-3  # of the input's spread, which moves it off kinks
_HALVINGS = 10  # twice over; each time a continuous change shrinks a thousandfold


class Jacobian:
    """Jacobian-vector products by forward-mode autograd, or by central differences where that is wrong.

    Forward mode fails on some ops, and on others silently drops part of the derivative. So the first product
    that is not zero is checked against differences: at x itself, and more sharply in float64 near it. If
    autograd fails, a warning is given and `finite_difference` becomes true. A function that jumps is refused.

    `in_float64()` gives a context in which `f` takes float64 inputs. Differences are taken there if they can.
    """

    def __init__(
        self,
        f: FieldMap,
        finite_difference: bool,
        in_float64: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.f, self.finite_difference, self._in_float64 = f, finite_difference, in_float64
        self._is_checked = self._has_float64 = False

    def product(self, x: Tensor, v: Tensor) -> Tensor:
        """J_f(x) v, shaped like f(x), for a direction `v` that is shaped like `x`."""
        exact = None if self.finite_difference else self._forward_mode(x, v)
        if not self._is_checked and v.any():
            self._is_checked = True
            self._check(x, v, exact)
        return self._best_difference(x, v) if exact is None or self.finite_difference else exact

    def _best_difference(self, x: Tensor, v: Tensor) -> Tensor:
        if not self._has_float64:
            return self._difference(x, v, _best_step(x.dtype))
        with self._in_float64():
            return self._difference(x.double(), v.double(), _best_step(torch.float64))

    def _check(self, x: Tensor, v: Tensor, exact: Tensor | None) -> None:
        y = self.f(x).detach()
        if (y - self.f(x)).norm() > 100 * _eps(x) * y.norm():
            raise MeasurementError(
                "Two passes over one input gave different outputs, so there is no Lie derivative. "
                "Make the model draw no random numbers in eval mode."
            )
        examples = self.f.examples
        self._check_in_float64(x, v)
        self.f.examples = examples  # uncounted, as the objective's self-check is

        step = max(_best_step(x.dtype), _best_step(torch.float32))  # long enough to meet jumps
        fine, coarse = self._difference(x, v, step), self._difference(x, v, 4 * step)
        spread, rounding = (fine - coarse).norm(), _rounding(x, v, y, fine, step)
        converges = spread <= _MAX_DISAGREEMENT * fine.norm() + rounding
        if self._has_float64:
            is_flat = not fine.any()  # as between the jumps of a threshold, which may be far apart
            has_jumps = (is_flat or not converges) and self._jumps(x, v, 1 if is_flat else 4 * step)
        else:
            has_jumps = not converges and exact is None
        if has_jumps:
            raise MeasurementError(
                "Finite differences of the model's output do not settle, so it has no Lie derivative. "
                "It may round or threshold its values, as under a straight-through estimator. "
                "Use RotationEquivariance."
            )
        if converges and exact is not None:
            allowed = 3 * spread + 1e-3 * fine.norm() + rounding
            # A kink close to x also sets `fine` apart, but not the shorter step that float64 allows.
            if (exact - fine).norm() > allowed and (exact - self._best_difference(x, v)).norm() > allowed:
                self._fall_back("it misses part of the derivative, as after a detach or exactly on a kink")

    def _check_in_float64(self, x: Tensor, v: Tensor) -> None:
        try:
            with self._in_float64():
                agrees = any(self._agrees(x.double(), v.double(), attempt) for attempt in range(_CHECK_TRIES))
        except (RuntimeError, TypeError, ValueError) as error:
            if not self.finite_difference:
                warnings.warn(
                    "The Lie derivative's check against float64 differences was skipped, since the model "
                    f"does not run in float64 ({first_line(error)}). Compare with finite_difference=True.",
                    stacklevel=1,
                )
            return
        self._has_float64 = True
        if not agrees:
            self._fall_back("it is not the derivative, as after a detach or in a wrong custom function")

    def _agrees(self, x: Tensor, v: Tensor, attempt: int) -> bool:
        """Whether forward mode matches differences near x.

        The direction is a mixture, since a dropped part of the derivative may not show along v alone.
        """
        generator = private_generator(attempt, "jacobian check")
        jitter, noise = torch.randn(2, *x.shape, generator=generator, dtype=x.dtype, device="cpu").to(
            x.device
        )
        x = x + _JITTER * _spread(x) * jitter / jitter.norm()
        v = torch.stack([part / part.norm() for part in (v, noise, x)]).sum(0)
        y = self.f(x).detach()
        if torch.finfo(y.dtype).eps > _eps(x):
            raise TypeError(f"it returns {y.dtype}")
        exact = None if self.finite_difference else self._forward_mode(x, v)
        if exact is None:
            return True
        difference = self._difference(x, v, _CHECK_STEP)
        allowed = _CHECK_TOLERANCE * difference.norm() + _rounding(x, v, y, difference, _CHECK_STEP)
        return bool((exact - difference).norm() <= allowed)

    def _jumps(self, x: Tensor, v: Tensor, step: float) -> bool:
        """Whether f is discontinuous along v: bisect, keeping the half over which f changes more."""
        with self._in_float64():
            x, v = x.double(), v.double()
            radius = step * _step_unit(x, v)
            low, high = -radius, radius
            at_low, at_high = (self.f(x + t * v).detach() for t in (low, high))
            changes = []
            for _ in range(2 * _HALVINGS):
                middle = (low + high) / 2
                at_middle = self.f(x + middle * v).detach()
                if (at_middle - at_low).norm() > (at_high - at_middle).norm():
                    high, at_high = middle, at_middle
                else:
                    low, at_low = middle, at_middle
                changes.append((at_high - at_low).norm())
            return bool(changes[-1] > 0.03 * changes[_HALVINGS - 1] + 1e3 * _eps(x) * at_low.norm())

    def _forward_mode(self, x: Tensor, v: Tensor) -> Tensor | None:
        try:
            with forward_ad.dual_level():
                y, tangent = forward_ad.unpack_dual(self.f(forward_ad.make_dual(x.clone(), v.clone())))
        except RuntimeError as error:  # an error that is not autograd's is raised again by the differences
            self._fall_back(first_line(error))
            return None
        self.f.examples += (_JVP_FORWARDS - 1) * len(x)
        return torch.zeros_like(y) if tangent is None else tangent.detach()

    def _difference(self, x: Tensor, v: Tensor, step: float) -> Tensor:
        """The central difference along v. All rows take the same step, since they may interact."""
        step *= _step_unit(x, v)
        return (self.f(x + step * v).detach() - self.f(x - step * v).detach()) / (2 * step)

    def _fall_back(self, reason: str) -> None:
        if not self.finite_difference:
            warnings.warn(
                f"The Lie derivative uses finite differences, since forward-mode autograd fails ({reason}). "
                "Pass finite_difference=True to choose them.",
                stacklevel=1,
            )
        self.finite_difference = True


def check_motions(motions: object) -> None:
    """Raise InputError unless `motions` lists some of `MOTIONS`."""
    if isinstance(motions, str) or not isinstance(motions, Sequence) or not motions:
        raise InputError(f"motions is {motions!r}. Set it to a list, such as ['rotation'].")
    for motion in motions:
        check_choice("motion", motion, MOTIONS)


def lie_gaps(jacobian: Jacobian, x: Tensor, motion: str, margin: int, stride: float | None) -> Gaps:
    """The norm of `J_f(x)(L x) - L f(x)`, where L x is the rate at which `motion` changes x.

    Several generators (three rotations in 3D; a translation along each axis) add in squares, so the result
    does not depend on the choice of axes. The floor is the same norm with L replaced by the error of its
    central differences. Where the grid resolves x and f(x), that is the whole result for an equivariant f.

    Args:
        jacobian: The Jacobian of the function f.
        x: A batch of inputs.
        motion: `"rotation"`, `"translation"` or `"scale"`.
        margin: The number of further pixels to leave out at the output's border.
        stride: The input's pixels per output pixel, for translations. None infers it.
    """
    check_real(x)
    f = jacobian.f
    y = f(x).detach()
    region = box(y, 1 + margin) if f.target.has_pixels(y) else None
    if motion == "translation" and region is not None:
        stride = stride or output_stride(f, x, y)
    errors, floors = [], []
    for (rate_x, truncation_x), (rate_y, truncation_y) in zip(
        _rates(f.source, x, motion, 1), _rates(f.target, y, motion, stride or 1), strict=True
    ):
        errors.append(norms(jacobian.product(x, rate_x) - rate_y, region))
        floors.append(norms(jacobian.product(x, truncation_x) - truncation_y, region))
    error, floor = torch.stack(errors).norm(dim=0), torch.stack(floors).norm(dim=0)
    return Gaps(error, floor, norms(y, region), moments(y, f.target.has_pixels(y), region))


def rates(action: Action, x: Tensor, motion: str, stride: float) -> Iterator[Tensor]:
    """For each generator, L x = (rate of the channels) - velocity . grad x."""
    for velocity, channel_rate in _flows(action, x, motion, stride):
        yield channel_rate - _along(velocity, _slope, x) if action.has_pixels(x) else channel_rate


def _rates(action: Action, x: Tensor, motion: str, stride: float) -> Iterator[tuple[Tensor, Tensor]]:
    """`rates`, each with its truncation error."""
    flows = _flows(action, x, motion, stride)
    for rate, (velocity, _) in zip(rates(action, x, motion, stride), flows, strict=True):
        yield rate, -_along(velocity, _slope_error, x) if action.has_pixels(x) else torch.zeros_like(x)


def _flows(action: Action, x: Tensor, motion: str, stride: float) -> list[tuple[Tensor, Tensor]]:
    """For each generator, the velocity of the pixels and the rate of the channels."""
    axes = exact_tensor([1] * action.dim).diag()
    moves = action.has_pixels(x)
    if moves and min(x.shape[2:]) < 4:
        raise Undefined(
            f"A map of shape {tuple(x.shape[2:])} is too small for differences. Use 4 pixels a side."
        )
    p = positions(x) if moves else axes[0]
    if motion == "rotation":
        generators = rotation_generators(action.dim)
        pairs = zip(generators, axes[: len(generators), : len(generators)], strict=True)
        return [(p @ generator.T, action.channel_derivative(x, axis)) for generator, axis in pairs]
    velocities = [p] if motion == "scale" else [axis.expand_as(p) / stride for axis in axes]
    return [(velocity, torch.zeros_like(x)) for velocity in velocities]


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
        radius = min(i, n - 1 - i, _MAX_STENCIL_RADIUS)
        for j in range(1, radius + 1):
            widest = (-1) ** (j + 1) * math.comb(2 * radius, radius + j) / math.comb(2 * radius, radius) / j
            excess = (j == 1) / 2 - widest
            rows[i][i + j], rows[i][i - j] = excess, -excess
    return rows


def output_stride(f: FieldMap, x: Tensor, y: Tensor) -> float:
    """The input's pixels to one of the output's.

    The two shapes cannot tell cropping from striding, but the output's growth with the input can.
    """
    if x.shape[2:] == y.shape[2:]:
        return 1

    def growth_by(pixels: int, axis: int) -> int:
        size = x.shape[axis]
        longer = x[:1].index_select(axis, torch.arange(size + pixels, device=x.device) % size)
        return f(longer).shape[axis] - y.shape[axis]

    with suppress(Exception):  # a model of fixed size may object in any way
        (growth,) = {growth_by(_STRIDE_TEST_PIXELS, axis) for axis in range(2, x.ndim)}
        if growth > 0 and (_STRIDE_TEST_PIXELS % growth == 0 or growth % _STRIDE_TEST_PIXELS == 0):
            stride = _STRIDE_TEST_PIXELS / growth
            # Patches of 14 pixels can add as many as those of 16, but not over a longer stretch.
            if stride < LONG_STRIDE or growth_by(3 * _STRIDE_TEST_PIXELS, 2) == 3 * growth:
                return stride
    raise Undefined(
        f"From {tuple(x.shape[2:])} pixels to {tuple(y.shape[2:])}, it is unclear how the output moves "
        "when the input does. Pass stride, the number of input pixels to one output pixel."
    )


def _best_step(dtype: torch.dtype) -> float:
    """The relative step of a central difference, just above where rounding starts to matter."""
    return torch.finfo(dtype).eps ** (1 / 3) / 8


def _step_unit(x: Tensor, v: Tensor) -> float:
    """The multiple of v that relative steps refer to.

    Rounding grows with x's norm, but f bends on the scale of x's spread, which an offset makes far smaller.
    """
    size, length = (x.norm().item() * _spread(x) ** 2) ** (1 / 3), v.norm().item()
    return size / length if size and length else 1.0


def _spread(x: Tensor) -> float:
    """The norm of x without each channel's mean; of x itself, if that leaves nothing."""
    return (x - x.mean((0, *range(2, x.ndim)), keepdim=True)).norm().item() or x.norm().item()


def _rounding(x: Tensor, v: Tensor, y: Tensor, product: Tensor, step: float) -> float:
    """How far a difference can be off by the rounding of the output y, and of the input."""
    of_input = x.norm() * product.norm() / v.norm()
    return _eps(x) * (10 * y.norm() + of_input).item() / (step * _step_unit(x, v))


def _eps(x: Tensor) -> float:
    return torch.finfo(x.dtype).eps
