"""The last value of each metric, as a mean over each group's seeds."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from equidyn.plots._comparison import REASONS, Comparison, Runs, compare
from equidyn.plots._labels import differing_settings, show
from equidyn.plots._means import deviation, mean_of
from equidyn.plots._table import as_cell, failures, headlines, single_valued, times

EXPLANATION = (
    "Means over the seeds of finished runs, each at its last measurement, "
    "± half the width of a 95% interval (Student's t)."
)
_ESTIMATES = ("mean", "low", "high", "std", "lower_bound", "min_step", "max_step")


def summary(runs: Runs) -> pd.DataFrame:
    """One row for each metric and each group of runs that differ only in their seeds.

    The columns are `group`, `model`, the settings that differ, `metric`, and:

    - `n`, `mean`, `std`: of the last values of the finished runs, one a seed.
    - `low`, `high`: the mean ± t(0.975, n - 1) std / sqrt(n), a 95% interval; NaN for one seed.
    - `null`: how many of the n values are null. Any makes the mean NaN, and it may then have a `lower_bound`.
    - `not_converged`: how many are from a solver that did not converge.
    - `min_step`, `max_step`: the range of the steps at which they were measured.
    - `failed`, `diverged`, `unfinished`, `repeated`: how many of the group's runs are left out, and why.
    """
    runs = compare(runs)
    keys, names, rows = setting_columns(runs), metric_columns(runs), []
    for label, group in runs.groups.items():
        settings = {key: value for run in group for key, value in runs.settings[run].items() if key in keys}
        reasons = Counter(runs.left_out(label).values())
        start = {"group": label} | {key: settings.get(key) for key in keys}
        end = {reason: reasons[reason] for reason in REASONS}
        rows += [start | {"metric": name} | _estimate(runs, label, name) | end for name in names]
    columns = ["group", *keys, "metric", "n", *_ESTIMATES, "null", "not_converged", *REASONS]
    return pd.DataFrame(rows, columns=list(dict.fromkeys(columns)))


def summary_table(runs: Comparison) -> pd.DataFrame:
    """A table of text: one column a group, one row a headline metric."""
    names, failed, columns = headlines(runs), failures(runs), {}
    for label, group in runs.groups.items():
        counted = runs.counted(label)
        columns[label] = [
            str(len(counted)),
            runs.losses(label) or "-",
            _span(runs.records[run].steps[-1] for run in counted),
            *(_cell(runs, label, name, len(counted)) for name in names),
            *(times(name, [runs.records[run] for run in group]) for name in failed),
        ]
    return pd.DataFrame(columns, index=["seeds", "left out", "step", *names, *failed])


def runs_left_out(runs: Comparison) -> pd.DataFrame:
    """A table of text, with a row for each run that does not count."""
    rows = {
        run: [label, show(runs.seed[run]), "repeated seed" if runs.is_finished(run) else runs.status[run]]
        for label in runs.groups
        for run in runs.left_out(label)
    }
    table = pd.DataFrame(list(rows.values()), list(rows), ["group", "seed", "why"])
    return table.assign(step=[str(runs.records[run].steps[-1]) for run in rows])


def setting_columns(runs: Comparison) -> list[str]:
    differing = differing_settings(list(runs.settings.values()))
    return ["model", *(key for key in differing if key not in ("model", "model.name", "group"))]


def metric_columns(runs: Comparison) -> list[str]:
    return [name for name in single_valued(runs) if not name.startswith("failed/")]


def _estimate(runs: Comparison, label: str, metric: str) -> dict[str, Any]:
    points = [runs.records[run].final(metric) for run in runs.counted(label, metric)]
    values, steps = np.array([point.values[0] for point in points]), [point.steps[0] for point in points]
    doubtful = sum(bool(point.doubtful[0]) for point in points)
    counts = {"n": len(points), "null": int(np.isnan(values).sum()), "not_converged": doubtful}
    if not points:
        return counts | dict.fromkeys(_ESTIMATES, np.nan)
    pooled = mean_of(points)
    mean, half, std = pooled.values[0], pooled.spread[0], deviation(values) if len(points) > 1 else np.nan
    estimates = mean, mean - half, mean + half, std, pooled.bound[0], min(steps), max(steps)
    return counts | dict(zip(_ESTIMATES, estimates, strict=True))


def _cell(runs: Comparison, label: str, metric: str, seeds: int) -> str:
    records = [runs.records[run] for run in runs.counted(label, metric)]
    if not records:
        return "-"
    points = [record.final(metric) for record in records]
    text = as_cell(mean_of(points))
    if len(points) < seeds:
        text += f" (n={len(points)})"
    if any(point.steps[0] < record.steps[-1] for point, record in zip(points, records, strict=True)):
        text += f" (step {_span(point.steps[0] for point in points)})"
    return text


def _span(steps: Iterable[int]) -> str:
    ordered = sorted(set(steps))
    return " to ".join(map(str, ordered[:1] + ordered[1:][-1:])) or "-"
