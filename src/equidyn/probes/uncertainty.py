"""From a standard error to a `_stderr`, for which value +- 2 stderr holds the truth about 95% of the time.

That is so for a plain standard error only if it rests on many batches and the estimate is normal. Here the
interval is Student's, on a scale on which the estimate's scatter does not depend on its size, and `_stderr`
is half the distance to its farther end. With many batches each function returns the plain error.
"""

import math
from collections.abc import Sequence

from equidyn.objective import Objective

_MOST_GROWTH = 3.0  # of a logarithm; an interval that long says only that the size is unknown


def degrees_of_freedom(weights: Sequence[float]) -> float:
    """Those of a variance over batches with these weights, which add up to 1 (Satterthwaite 1946)."""
    return max(1 / sum(weight**2 for weight in weights) - 1, 1.0)


def student(freedom: float) -> float:
    """What takes the place of 2 standard errors, when these are estimated with so many degrees of freedom.

    >>> round(student(3), 2), round(student(1000), 2)
    (3.31, 2.0)
    """
    from scipy import special  # only now, since it is slow to load

    return float(special.stdtrit(freedom, special.ndtr(2)))


def of_normal(error: float | None, freedom: float) -> float | None:
    return None if error is None else error * student(freedom) / 2


def of_mean(objective: Objective, values: Sequence[float]) -> float | None:
    """For the weighted mean of one value a batch."""
    return of_normal(objective.standard_error(values), degrees_of_freedom(objective.weights))


def of_losses(objective: Objective, losses: Sequence[float]) -> float | None:
    """For the weighted mean of one loss a batch. If all are positive, a few large examples skew it."""
    error = objective.standard_error(losses)
    if error is None or min(losses) <= 0:
        return of_mean(objective, losses)
    mean = sum(weight * loss for weight, loss in zip(objective.weights, losses, strict=True))
    return of_size(mean, error, degrees_of_freedom(objective.weights))


def of_size(value: float, error: float, freedom: float) -> float:
    """For a variance, norm or ratio, whose scatter is proportional to it: a low estimate has a low error too.

    Its logarithm has the error s = error / value, and is too low by s^2 / 2 if the value is unbiased.
    """
    if value <= 0 or error == 0:
        return error * student(freedom) / 2
    reach = student(freedom) + min(error / value, 1) / 2
    growth = min(reach * error / value, _MOST_GROWTH)
    return reach * error * math.expm1(growth) / growth / 2


def of_square(value: float, error: float, freedom: float) -> float:
    """For a square, whose root has an even scatter once it stands out from 0."""
    reach = student(freedom) * error
    return (reach + reach**2 / (4 * max(value, reach))) / 2 if reach else 0.0


def of_share(value: float, error: float, freedom: float) -> float:
    """For one variance's part of a sum of two, on the scale of the logarithm of their ratio."""
    if not 0 < value < 1 or not error > 0:
        return error * student(freedom) / 2
    rest = 1 - value
    odds = math.exp(min(student(freedom) * error / (value * rest), 100))  # no overflow
    farther = value * rest * (odds - 1) / (min(value, rest) * odds + max(value, rest))
    return max(farther, error * student(freedom)) / 2
