"""Projected ascent to the highest loss in an ellipsoid: L(w + axes * u) over ||u|| <= 1."""

import math
from typing import NamedTuple

from torch import Tensor

from equidyn.linalg import inner, length
from equidyn.objective import Objective

_SETTLED = 0.005  # the share of the rise that a further step may still promise
_HOPE = 4  # times its promise, an ascent is taken to gain at most


class Peak(NamedTuple):
    """The highest loss that was found, and its u."""

    loss: float
    point: Tensor


def cold_peak(objective: Objective, axes: Tensor, steps: int, gradient: Tensor, nudge: Tensor) -> Peak:
    """From the `gradient`'s direction, and again from the opposite of the point that this finds."""
    # The random part gives a start at a stationary point, and a way out of a symmetric subspace.
    first = _ascend(objective, axes, steps, unit(unit(axes * gradient) + 0.3 * nudge))
    # Near a minimum there is a peak at each end of the steepest axis, and either may be the higher.
    return max(first, _ascend(objective, axes, steps, -first.point), key=lambda peak: peak.loss)


def warm_peak(objective: Objective, axes: Tensor, steps: int, start: Tensor, base: float) -> Peak:
    """The same from `start`, with ascents that stop once they add little to the rise above `base`."""
    first = _ascend(objective, axes, steps, start, base)
    return max(first, _ascend(objective, axes, steps, -first.point, base, first.loss), key=lambda p: p.loss)


def _ascend(
    objective: Objective,
    axes: Tensor,
    steps: int,
    candidate: Tensor,
    base: float | None = None,
    rival: float = -math.inf,
) -> Peak:
    """Given the loss `base` at w, it stops when it has settled, or has no hope of passing `rival`."""
    best, slope = Peak(-math.inf, candidate), candidate
    step = 100.0  # so long that it lands on the gradient's direction: on a quadratic, power iteration
    for _ in range(steps):
        with objective.displaced(axes * candidate):
            loss, gradient = objective.loss_and_gradient()
        if loss > best.loss:
            gradient = axes * gradient
            best, slope = Peak(loss, candidate), unit(gradient)
            if base is not None:
                # The most that the tangent plane gains within the ball, which is 0 at a maximum.
                promise = length(gradient) - inner(gradient[None], candidate).item()
                if promise <= _SETTLED * (loss - base) or loss + _HOPE * promise < rival:
                    break
        else:
            step = min(step, 2.0) / 2
        candidate = best.point + step * slope
        candidate = candidate / max(length(candidate), 1)
    return best


def unit(vector: Tensor) -> Tensor:
    """`vector` with a length of 1, unless it is zero."""
    norm = length(vector)
    return vector / norm if norm > 0 else vector
