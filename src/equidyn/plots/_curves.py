"""A metric over training, with its uncertainty: one run's curve, and the mean curve over seeds."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import stdtrit

# The metrics that `<area>/converged` applies to. A trace in the same area comes from no iterative solver.
_ITERATIVE = re.compile(r"eig(_\d+.*)?|gradient_share|ratio|value_\d+")
_ARRAYS = ("values", "spread", "bound", "unconverged", "reference")  # of a Curve, beside its steps
_NULL_AT_REST = ("stability/ratio", "stability_ratio", "update/ratio")  # where the learning rate ends at 0


def convergence_flag(metric: str, present: Container[str]) -> str | None:
    """The name of the metric, among `present`, that is 0 where the solver of `metric` did not converge."""
    area, _, name = metric.rpartition("/")
    flags = [f"{metric}_converged"]
    if _ITERATIVE.fullmatch(name):
        flags.append(f"{area}/converged")
    if area == "landscape":
        flags.append(f"landscape/{name.partition('_')[0]}_converged")
    return next((flag for flag in flags if flag in present), None)


@dataclass(frozen=True)
class Curve:
    """A metric at the steps where it was measured. All arrays have one length, and NaN for null."""

    steps: np.ndarray
    values: np.ndarray
    spread: np.ndarray  # one run's standard error, or half the width of a mean's interval
    bound: np.ndarray  # from below, where the value is null
    unconverged: np.ndarray  # the share of the runs whose solver did not converge
    reference: np.ndarray
    metric: str = ""

    def __getitem__(self, part: slice | np.ndarray) -> Self:
        return replace(self, steps=self.steps[part], **{name: getattr(self, name)[part] for name in _ARRAYS})


class RunMetrics:
    """One run's values, by step and metric. Of two values for one step and metric, the later counts.

    `steps`, `codes` and `values` have one entry for each recorded value; a code is an index into `names`.
    """

    def __init__(self, steps: np.ndarray, codes: np.ndarray, values: np.ndarray, names: list[str]) -> None:
        self.steps, rows = np.unique(steps, return_inverse=True)
        own, columns = np.unique(codes, return_inverse=True)
        self.metrics = {names[code]: i for i, code in enumerate(own.tolist())}
        self._values = np.full((len(self.steps), len(own)), np.nan, order="F")
        self._measured = np.zeros(self._values.shape, bool, order="F")
        self._finals: dict[str, Curve] = {}
        self._measured[rows, columns] = True
        # A checkpoint has no update to measure, and its null must not hide the one that training recorded.
        is_update = np.array([name.startswith("norms/") and "update" in name for name in self.metrics])
        counts = ~(is_update[columns] & np.isnan(values))
        self._values[rows[counts], columns[counts]] = values[counts]

    def curve(self, metric: str, reference: str | None = None) -> Curve:
        """`metric` at the steps where it was measured, with the metric `reference` at the same steps."""
        return self._at(self._measured[:, self.metrics[metric]].nonzero()[0], metric, reference)

    def _at(self, at: np.ndarray, metric: str, reference: str | None = None) -> Curve:
        nulls = np.full(len(at), np.nan)

        def column(name: str | None) -> np.ndarray:
            return self._values[:, self.metrics[name]][at] if name in self.metrics else nulls

        values, stderr, bound = (column(metric + suffix) for suffix in ("", "_stderr", "_lower_bound"))
        unconverged = (column(convergence_flag(metric, self.metrics)) == 0).astype(float)
        return Curve(self.steps[at], values, stderr, bound, unconverged, column(reference), metric)

    def final(self, metric: str) -> Curve:
        """The curve's last point."""
        if metric not in self._finals:
            at = self._measured[:, self.metrics[metric]]
            if metric.endswith(_NULL_AT_REST) and self.has_values(metric):
                at = ~np.isnan(self._values[:, self.metrics[metric]])
            self._finals[metric] = self._at(at.nonzero()[0][-1:], metric)
        return self._finals[metric]

    def has_values(self, metric: str) -> bool:
        return metric in self.metrics and bool(np.isfinite(self._values[:, self.metrics[metric]]).any())

    def steps_of(self, metric: str) -> np.ndarray:
        return self.steps[self._measured[:, self.metrics[metric]]]

    def table(self, metric: str) -> pd.DataFrame:
        """A column for every metric, and a row for each step at which `metric` was measured."""
        at = self._measured[:, self.metrics[metric]]
        return pd.DataFrame(self._values[at], index=self.steps[at], columns=list(self.metrics))


def mean_of(curves: Sequence[Curve]) -> Curve:
    """The mean of n curves of one length, point by point, at the first one's steps.

    Its `spread` is half the width of the 95% interval.
    Where any value is null so is the mean, since the others alone would be a biased sample. If each null
    has a lower bound, the mean has one.
    """
    values, bound, unconverged, reference = (
        np.stack([getattr(curve, name) for curve in curves])
        for name in ("values", "bound", "unconverged", "reference")
    )
    mean, spread = values.mean(0), half_interval(values)
    bound = np.where(np.isnan(mean), np.where(np.isnan(values), bound, values).mean(0), np.nan)
    return Curve(
        curves[0].steps, mean, spread, bound, unconverged.mean(0), reference.mean(0), curves[0].metric
    )


def half_interval(values: np.ndarray) -> np.ndarray:
    """Half the width of the mean's 95% interval, along the first axis: t(0.975, n - 1) s / sqrt(n).

    Here s is the sample standard deviation. The result is NaN for fewer than two values.
    """
    if (n := len(values)) < 2:
        return np.full(values.shape[1:], np.nan)
    return stdtrit(n - 1, 0.975) * sample_std(values) / np.sqrt(n)


def sample_std(values: np.ndarray) -> np.ndarray:
    """The sample standard deviation along the first axis. The shift makes that of equal values exactly 0."""
    return (values - values[0]).std(0, ddof=1)


def mean_curve(curves: Sequence[Curve]) -> tuple[Curve, list[Curve]]:
    """The mean over the range of steps that every curve covers, and the curves' parts outside that range.

    A mean of whichever seeds are left would jump as each one stops. It is taken at the steps of the seed with
    the fewest; another seed that was not measured at one of them is interpolated linearly.
    """
    if all(np.array_equal(curve.steps, curves[0].steps) for curve in curves):
        return mean_of(curves), []
    first, last = max(curve.steps[0] for curve in curves), min(curve.steps[-1] for curve in curves)
    inside = [curve.steps[(first <= curve.steps) & (curve.steps <= last)] for curve in curves]
    steps = min(inside, key=len)
    if not len(steps):
        return curves[0][:0], list(curves)
    ends = [(curve, part) for curve in curves for part in (curve.steps <= steps[0], curve.steps >= steps[-1])]
    outside = [curve[part] for curve, part in ends if not np.isin(curve.steps[part], steps).all()]
    return mean_of([_interpolate(curve, steps) for curve in curves]), outside


def _interpolate(curve: Curve, steps: np.ndarray) -> Curve:
    arrays: dict[str, Any] = {name: np.interp(steps, curve.steps, getattr(curve, name)) for name in _ARRAYS}
    return replace(curve, steps=steps, **arrays)
