"""What is drawn of one metric for one group of runs, whichever library then draws it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from equidyn.plots._comparison import FAILED, Comparison
from equidyn.plots._curves import Curve, mean_curve, mean_of
from equidyn.plots._meanings import value_range
from equidyn.plots._style import INTERVAL, MEDIAN, OUTSIDE, SEEDS, STANDARD_ERROR, STEPS

FEWEST_FOR_BAND = 4
"""Seeds. With three, Student's interval is 2.5 standard deviations each way, and says less than they do."""

MANY_GROUPS = 24
"""Of more, neither the bands, the markers nor the entries of a legend can be told apart."""

DENSE = 60
"""Points, above which a line is thinner and has no markers."""

_MEDIAN_OF = 15  # points of each run

LINE, POINTS = "line", "points"


@dataclass(frozen=True)
class Panel:
    """One metric against the training step, and how to label it."""

    metric: str
    title: str
    axis_label: str
    log: bool = True  # where every value is positive
    reference: tuple[str, str] | None = None  # a metric to compare with, and its key in MARKS
    audits: tuple[tuple[str, str], ...] = ()  # likewise, but at a few steps of their own
    level: float | None = None  # a value to draw a line at
    is_scatter: bool = False  # every run's values as points, without a mean
    is_percent: bool = False
    is_noisy: bool = False  # if dense, every value as a dot, under a running median
    audit_unit: str | None = None  # a metric to divide the audits by
    is_plain: bool = False  # whether the title is only the metric's name


@dataclass(frozen=True)
class Stroke:
    """A line, a band or some points. A line is broken where a value is NaN."""

    kind: str  # LINE or POINTS in the group's own style, or else a key of MARKS
    steps: np.ndarray
    values: np.ndarray  # of a band, its lower edge
    high: np.ndarray | None = None  # a band's upper edge
    run: str | None = None  # unless it is of several
    sets_scale: bool = True  # a run that blew up would flatten all others


def spread_for(groups: int, spread: str = "band") -> str:
    """The `spread` that a panel of so many groups has room for."""
    return "none" if spread == "band" and groups > MANY_GROUPS else spread


def strokes(runs: Comparison, label: str, panel: Panel, spread: str = "band") -> list[Stroke]:
    """The group's mean over its seeds, with their `spread`. A run that does not count is drawn alone.

    Args:
        spread: "band", which with too few seeds is "seeds"; "seeds"; or "none".
    """
    reference = panel.reference and panel.reference[0]
    curves = {
        r: runs.records[r].curve(panel.metric, reference) for r in runs.with_metric(label, panel.metric)
    }
    counted = {run: curves.pop(run) for run in runs.counted(label, panel.metric)}
    if spread == "band" and runs.has_seeds and len(counted) < FEWEST_FOR_BAND:
        spread = "seeds"
    found = _counted(runs, counted, panel, spread) if counted else []
    for run, curve in curves.items():
        reason = runs.reason(run)
        own = _line(curve, panel, POINTS if panel.is_scatter else OUTSIDE if counted else LINE, run)
        if not runs.has_seeds and spread == "band" and reason not in FAILED:
            own += _band(STANDARD_ERROR, curve, [curve], panel)
        own += _audits(runs, [run], panel, is_mean=False)
        if len((known := curve[np.isfinite(curve.values)]).steps):
            own.append(Stroke(reason, known.steps[-1:], known.values[-1:], run=run))
        found += [replace(stroke, sets_scale=reason not in FAILED) for stroke in own]
    return [stroke for stroke in found if len(stroke.steps)]


def extremes(runs: Comparison, label: str, metric: str) -> list[Stroke]:
    """The lowest and the highest value among the group's seeds, at every step at which any was measured."""
    curves = [runs.records[run].curve(metric) for run in runs.counted(label, metric)]
    steps, places = np.unique(np.concatenate([curve.steps for curve in curves]), return_inverse=True)
    found = []
    for kind, choose in (("lowest seed", np.fmin), ("highest seed", np.fmax)):
        choose.at(values := np.full(len(steps), np.nan), places, np.concatenate([c.values for c in curves]))
        found.append(Stroke(kind, steps, values))
    return found


def _counted(runs: Comparison, curves: dict[str, Curve], panel: Panel, spread: str) -> list[Stroke]:
    if panel.is_scatter:
        return [stroke for run, curve in curves.items() for stroke in _line(curve, panel, POINTS, run)]
    if panel.is_noisy and min(len(curve.steps) for curve in curves.values()) > DENSE:
        dots = [_known(STEPS, curve.steps, curve.values, run) for run, curve in curves.items()]
        return [_running_median(list(curves.values())), *(dots if spread != "none" else [])]
    each, audits = list(curves.values()), _audits(runs, list(curves), panel, is_mean=spread != "seeds")
    if len(curves) == 1:
        # No figure mixes standard errors with intervals over seeds, since their bands look alike.
        band = _band(STANDARD_ERROR, each[0], each, panel) if spread == "band" else []
        return [*_line(each[0], panel, LINE, next(iter(curves))), *band, *audits]
    mean, outside = mean_curve(each)
    found = _line(mean, panel, LINE)
    if spread == "seeds":
        found += [Stroke(SEEDS, curve.steps, curve.values, run=run) for run, curve in curves.items()]
        found += [stroke for part in outside for stroke in _line(part, panel, OUTSIDE)[1:]]  # their marks
    else:
        found += _band(INTERVAL, mean, each, panel) if spread == "band" else []
        found += [stroke for part in outside for stroke in _line(part, panel, OUTSIDE)]
    return found + audits


def _running_median(curves: Sequence[Curve]) -> Stroke:
    """Of all the seeds' values together. It passes over nulls, unless over two thirds are."""
    steps = np.concatenate([curve.steps for curve in curves])
    pooled = pd.Series(np.concatenate([curve.values for curve in curves]), steps).sort_index(kind="stable")
    width = _MEDIAN_OF * len(curves)
    medians = pooled.rolling(width, min_periods=width // 3, center=True).median().groupby(level=0).median()
    return Stroke(MEDIAN, medians.index.to_numpy(), medians.to_numpy())


def _line(curve: Curve, panel: Panel, kind: str, run: str | None = None) -> list[Stroke]:
    """The curve, then the marks of its doubtful values, and its reference."""
    marks = {
        "not converged": np.where(curve.unconverged > 0, curve.values, np.nan),
        "lower bound": curve.bound,
    }
    if panel.reference and kind == LINE and np.nan_to_num(curve.reference).any():
        marks[panel.reference[1]] = curve.reference
    line = Stroke(kind, curve.steps, curve.values, run=run)
    return [line, *(_known(name, curve.steps, values, run) for name, values in marks.items())]


def _known(kind: str, steps: np.ndarray, values: np.ndarray, run: str | None) -> Stroke:
    known = ~np.isnan(values)
    return Stroke(kind, steps[known], values[known], run=run)


def _band(kind: str, curve: Curve, each: Sequence[Curve], panel: Panel) -> list[Stroke]:
    if not np.isfinite(curve.spread).any():
        return []
    limits = value_range(panel.metric, np.concatenate([one.values for one in each]))
    low, high = (np.clip(curve.values + sign * curve.spread, *limits) for sign in (-1, 1))
    return [Stroke(kind, curve.steps, low, high)]


def _audits(runs: Comparison, names: list[str], panel: Panel, is_mean: bool) -> list[Stroke]:
    """Each run's own, or their mean at the steps where all have one: an audit is never interpolated."""
    found = []
    for metric, mark in panel.audits:
        records = {run: runs.records[run] for run in names}
        curves: dict[str | None, Curve] = {
            run: record.curve(metric, panel.audit_unit)
            for run, record in records.items()
            if metric in record.metrics
        }
        if panel.audit_unit:
            curves = {
                run: replace(curve, values=curve.values / curve.reference) for run, curve in curves.items()
            }
        if is_mean and len(names) > 1 and curves:
            steps, counts = np.unique(np.concatenate([c.steps for c in curves.values()]), return_counts=True)
            shared = steps[counts == len(names)]
            curves = {None: mean_of([curve[np.isin(curve.steps, shared)] for curve in curves.values()])}
        for run, curve in curves.items():
            found += [_known(mark, curve.steps, curve.values, run), _line(curve, panel, mark, run)[1]]
    return found


def thinned(stroke: Stroke, limit: int) -> Stroke:
    """At most `limit` of the stroke's own points: its ends, and each stretch's lowest, highest and a null."""
    count, has_nulls = len(stroke.steps), bool(np.isnan(stroke.values).any())
    if count <= limit:
        return stroke
    width = -(-count // ((limit - 2) // (3 if has_nulls else 2)))
    starts = np.arange(0, count, width)
    stretches = np.minimum(starts[:, None] + np.arange(width), count - 1)
    low, high = stroke.values[stretches], (stroke.values if stroke.high is None else stroke.high)[stretches]
    places = [np.fmin(low, np.inf).argmin(1), np.fmax(high, -np.inf).argmax(1)]  # which pass over NaN
    if has_nulls:
        places.append(np.isnan(low).argmax(1))
    kept = np.unique(np.r_[0, (starts + places).ravel(), count - 1])
    edge = None if stroke.high is None else stroke.high[kept]
    return replace(stroke, steps=stroke.steps[kept], values=stroke.values[kept], high=edge)
