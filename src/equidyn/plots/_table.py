"""The last value of each headline metric."""

import math
import re

import pandas as pd

from equidyn.plots._convergence import convergence_flag
from equidyn.plots._labels import describe_runs
from equidyn.plots._series import as_series

_HEADLINES = (
    "train/loss",
    "val/loss",
    "test/loss",
    "test/accuracy",
    "test/rmse",
    "test/persistence_rmse",
    "hessian/eig_1",
    "hessian/eig_min",
    "hessian/trace",
    "filter/eig_1",
    "stability/ratio",
    "sharpness/random",
    "sharpness/worst",
    "sharpness/adaptive",
    "noise/scale",
    "equivariance/error_relative",
    "equivariance/lie_relative",
    "split/weight_share",
)
# Shown as part of another metric's cell, or only in figures: the layers' and the entries of arrays.
_NO_ROW = re.compile(
    r".*(_stderr|_residual|_lower_bound|converged|matvecs)|.*/.*/.*|landscape/.*_\d+|.*/value_\d+|.*/eig_\d+_\d+"
)
_MOST_STEPS = 6


def final_metrics(runs: pd.DataFrame) -> pd.DataFrame:
    """A table of text: one column a run, one row a metric, each at its last measurement.

    A cell reads "value ± standard error" where there is one, and "> bound" for a lower bound. It says so
    if the solver did not converge, or if the value is from before the run's last step.
    """
    runs = as_series(runs)
    present = set(runs["metric"])
    names = [name for name in _HEADLINES if name in present]
    failures = sorted(name for name in present if name.startswith("failed/"))
    by_run = dict(iter(runs.groupby("run")))
    columns = {}
    for run, title in describe_runs(runs)["title"].items():
        rows = by_run[run]
        columns[title] = [
            rows["status"].iloc[0],
            str(rows["step"].max()),
            *(_cell(rows, name) for name in names),
            *(f"{rows['metric'].eq(name).sum()} times" for name in failures),
        ]
    return pd.DataFrame(columns, index=["status", "step", *names, *failures])


def measured_values(rows: pd.DataFrame) -> pd.DataFrame:
    """A table of text for one run: a row for each single-valued metric, a column for each late step."""
    names = [name for name in dict.fromkeys(rows["metric"]) if not _NO_ROW.fullmatch(name)]
    steps = list(rows.groupby("step"))[-_MOST_STEPS:]
    return pd.DataFrame({f"step {step}": [_cell(at, name) for name in names] for step, at in steps}, names)


def text_table(table: pd.DataFrame) -> str:
    """For a terminal: the table, wrapped into blocks of columns that fit."""
    return str(table.to_string(line_width=120))


def _cell(rows: pd.DataFrame, metric: str) -> str:
    own = rows[rows["metric"] == metric]
    if metric == "stability/ratio" and own["value"].notna().any():  # null where the learning rate ends at 0
        own = own.dropna(subset="value")
    step = own["step"].max()
    if pd.isna(step):
        return "-"
    at_step = rows[rows["step"] == step]
    values = dict(zip(at_step["metric"], at_step["value"], strict=True))
    value, stderr, bound = (
        values.get(metric + suffix, math.nan) for suffix in ("", "_stderr", "_lower_bound")
    )
    if math.isnan(value):
        text = "null" if math.isnan(bound) else f"> {bound:.3g}"
    else:
        text = f"{value:.4g}" if math.isnan(stderr) else f"{value:.4g} ± {float(f'{stderr:.2g}'):g}"
    if values.get(convergence_flag(metric, values)) == 0:
        text += " (not converged)"
    return text if step == rows["step"].max() else f"{text} (step {step})"
