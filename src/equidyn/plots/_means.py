"""Means over seeds, with their 95% intervals."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from equidyn.plots._record import Curve


def mean_of(curves: Sequence[Curve]) -> Curve:
    """The mean of n curves of one length, point by point, at the first one's steps.

    Its `spread` is t(0.975, n - 1) s / sqrt(n), with s the sample standard deviation, and NaN for one curve.
    Where any value is null so is the mean, since the others alone would be a biased sample. If each null
    has a lower bound, the mean has one.
    """
    values, bound, doubtful, reference = (
        np.stack([getattr(curve, name) for curve in curves])
        for name in ("values", "bound", "doubtful", "reference")
    )
    n, mean = len(curves), values.mean(0)
    spread = np.full_like(mean, np.nan)
    if n > 1:
        spread = stdtrit(n - 1, 0.975) * deviation(values) / np.sqrt(n)
    bound = np.where(np.isnan(mean), np.where(np.isnan(values), bound, values).mean(0), np.nan)
    return Curve(curves[0].steps, mean, spread, bound, doubtful.mean(0), reference.mean(0))


def deviation(values: np.ndarray) -> np.ndarray:
    """The sample standard deviation along the first axis. The shift makes that of equal values exactly 0."""
    return (values - values[0]).std(0, ddof=1)


def mean_curve(curves: Sequence[Curve]) -> tuple[Curve, list[Curve]]:
    """The mean over the range of steps that every curve covers, and the curves' parts outside that range.

    A mean of whichever seeds are left would jump as each one stops. It is taken at the steps of the seed with
    the fewest; another seed that was not measured at one of them is interpolated linearly.
    """
    first, last = max(curve.steps[0] for curve in curves), min(curve.steps[-1] for curve in curves)
    inside = [curve.steps[(first <= curve.steps) & (curve.steps <= last)] for curve in curves]
    steps = min(inside, key=len)
    if not len(steps):
        return curves[0][:0], list(curves)
    ends = [(curve, part) for curve in curves for part in (curve.steps <= steps[0], curve.steps >= steps[-1])]
    outside = [curve[part] for curve, part in ends if not np.isin(curve.steps[part], steps).all()]
    return mean_of([_at(curve, steps) for curve in curves]), outside


def _at(curve: Curve, steps: np.ndarray) -> Curve:
    arrays = curve.values, curve.spread, curve.bound, curve.doubtful, curve.reference
    return Curve(steps, *(np.interp(steps, curve.steps, array) for array in arrays))
