"""Standard errors as the probes state them: value ± 2 `_stderr` holds the truth about 95% of the time.

A plain standard error does so only if it rests on many batches and the estimate is normal. Here the interval
is Student's, on a scale on which the estimate's scatter does not depend on its size, and `_stderr` is half
the distance to its farther end. With many batches each function tends to the plain error.

The functions take the estimate's `value`, its plain standard `error`, and that error's degrees of `freedom`.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from equidyn.errors import MeasurementError
from equidyn.objective import Objective

_MAX_LOG_WIDTH = 3.0  # a wider interval says only that the size is unknown


def too_few(least: int, of: str = "batches") -> str:
    """The reason for a `_stderr` that is None, for `explained`."""
    return f"A standard error needs at least {least} {of}."


def refuse_infinite(values: Tensor) -> None:
    """Raise `MeasurementError` unless all `values`, which come from gradients, are finite."""
    if not values.isfinite().all():
        raise MeasurementError("A gradient or its curvature is not finite. Has training diverged?")


def degrees_of_freedom(weights: Sequence[float]) -> float:
    """Of a variance over batches whose `weights` add up to 1: 1 / sum(w^2) - 1 (Satterthwaite 1946)."""
    return max(1 / sum(weight**2 for weight in weights) - 1, 1.0)


def student_quantile(freedom: float) -> float:
    """The quantile of Student's t that takes the place of the normal distribution's 2.

    Examples:
        >>> round(student_quantile(3), 2), round(student_quantile(1000), 2)
        (3.31, 2.0)
    """
    from scipy import special  # only now, since it is slow to load

    return float(special.stdtrit(freedom, special.ndtr(2)))


def jackknife(left_out: Tensor) -> float:
    """The plain standard error of an estimate, from its `[m]` values with each of m batches left out.

    That is sqrt((m - 1) / m * sum_i (x_i - mean(x))^2) (Quenouille 1956; Tukey 1958).
    """
    return math.sqrt((len(left_out) - 1) * left_out.var(correction=0).item())


def normal_stderr(error: float | None, freedom: float) -> float | None:
    """The `_stderr` of a normal estimate: `error * student_quantile(freedom) / 2`. None stays None."""
    return None if error is None else error * student_quantile(freedom) / 2


def mean_stderr(objective: Objective, values: Sequence[float]) -> float | None:
    """The `_stderr` of `objective.mean(values)`, for one value a batch. None for a single batch."""
    return normal_stderr(objective.standard_error(values), degrees_of_freedom(objective.weights))


def ratio_stderr(
    objective: Objective, numerators: Sequence[float], denominators: Sequence[float]
) -> float | None:
    """The `_stderr` of one `objective.mean` over another, from Fieller's interval.

    That holds each r for which the mean of numerator - r denominator could be 0. It is None for a single
    batch, and where the denominator could be 0, since the interval then has no ends.
    """
    top, bottom = objective.mean(numerators), objective.mean(denominators)
    if bottom == 0:
        return None
    gaps = [a - top / bottom * b for a, b in zip(numerators, denominators, strict=True)]
    if (gap := mean_stderr(objective, gaps)) is None:
        return None
    own = mean_stderr(objective, denominators) or 0.0
    both = mean_stderr(objective, [a + b for a, b in zip(gaps, denominators, strict=True)]) or 0.0
    # The ends lie at the ratio + x, for the roots x of room x^2 + 2 covariance x - (2 gap)^2.
    room, covariance = bottom**2 - (2 * own) ** 2, 2 * (both**2 - gap**2 - own**2)
    if room <= 0:
        return None
    return (abs(covariance) + math.sqrt(covariance**2 + room * (2 * gap) ** 2)) / room / 2


def loss_stderr(objective: Objective, losses: Sequence[float]) -> float | None:
    """As `mean_stderr`, for losses. If all are positive, a few large ones skew it: see `log_stderr`."""
    error = objective.standard_error(losses)
    if error is None or min(losses) <= 0:
        return mean_stderr(objective, losses)
    return log_stderr(objective.mean(losses), error, degrees_of_freedom(objective.weights))


def log_stderr(value: float, error: float, freedom: float) -> float:
    """The `_stderr` of a variance, norm or ratio, whose scatter is proportional to it, on a log scale.

    The logarithm has the error s = error / value, and is too low by s^2 / 2 if the value is unbiased.
    """
    if value <= 0 or error == 0:
        return error * student_quantile(freedom) / 2
    reach = student_quantile(freedom) + min(error / value, 1) / 2
    growth = min(reach * error / value, _MAX_LOG_WIDTH)
    return reach * error * math.expm1(growth) / growth / 2


def sqrt_stderr(value: float, error: float, freedom: float) -> float:
    """The `_stderr` of a square, on the scale of its root, whose scatter is even away from 0."""
    reach = student_quantile(freedom) * error
    return (reach + reach**2 / (4 * max(value, reach))) / 2 if reach else 0.0


def logit_stderr(value: float, error: float, freedom: float) -> float:
    """The `_stderr` of one variance's share of a sum of two, on the logit scale."""
    if not 0 < value < 1 or not error > 0:
        return error * student_quantile(freedom) / 2
    rest = 1 - value
    odds = math.exp(min(student_quantile(freedom) * error / (value * rest), 100))  # no overflow
    farther = value * rest * (odds - 1) / (min(value, rest) * odds + max(value, rest))
    return max(farther, error * student_quantile(freedom)) / 2
