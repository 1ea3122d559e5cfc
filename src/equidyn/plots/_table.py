"""The last value of each headline metric, run by run."""

import math
import re

import pandas as pd

from equidyn.plots._centred import centred_or_relative
from equidyn.plots._comparison import Comparison, Runs, compare
from equidyn.plots._record import Curve, Record

_SCORES = ("loss", "accuracy", "rmse", "persistence_rmse", "interpolation_rmse", "mae", "interpolation_mae")
_MEASUREMENTS = (
    "hessian/eig_1",
    "hessian/eig_min",
    "hessian/trace",
    "filter/eig_1",
    "stability/ratio",
    "sharpness/random",
    "sharpness/worst",
    "sharpness/adaptive",
    "noise/scale",
    "equivariance/error_centred",
    "equivariance/error_on_grid_centred",
    "equivariance/lie_centred",
    "split/weight_share",
)
# Shown as part of another metric's cell, or only in figures: the layers' and the entries of arrays.
_NO_ROW = re.compile(
    r".*(_stderr|_residual|_lower_bound|converged|matvecs)|.*/.*/.*|landscape/.*_\d+|.*/value_\d+|.*/eig_\d+_\d+"
)
_MOST_STEPS = 6
_LONGEST_TITLE = 50  # characters; two such columns fit on a line


def final_metrics(runs: Runs) -> pd.DataFrame:
    """A table of text: one column a run, one row a metric, each at its last measurement.

    A cell reads "value ± standard error" where there is one, and "> bound" for a lower bound. It says so
    if the solver did not converge, or if the value is from before the run's last step.
    """
    runs = compare(runs)
    names, failed = headlines(runs), failures(runs)
    columns = {}
    for run, title in runs.described["title"].items():
        record = runs.records[run]
        columns[title] = [
            runs.status[run],
            str(record.steps[-1]),
            *(_cell(record, name) for name in names),
            *(times(name, [record]) for name in failed),
        ]
    return pd.DataFrame(columns, index=["status", "step", *names, *failed])


def measured_values(rows: pd.DataFrame) -> pd.DataFrame:
    """A table of text for one run: a row for each single-valued metric, a column for each late step."""
    runs = compare(rows)
    (record,), names = runs.records.values(), single_valued(runs)
    curves = {name: record.curve(name) for name in names}
    columns = {
        f"step {step}": [as_cell(curve[curve.steps == step]) for curve in curves.values()]
        for step in record.steps[-_MOST_STEPS:]
    }
    return pd.DataFrame(columns, names)


def text_table(table: pd.DataFrame) -> str:
    """For a terminal: the table, wrapped into blocks of columns that fit. Long titles go in a key below."""
    key = []
    if len(table.columns) > 1 and max(len(str(title)) for title in table.columns) > _LONGEST_TITLE:
        numbers = [f"[{i + 1}]" for i in range(len(table.columns))]
        key = ["", *(f"{number} {title}" for number, title in zip(numbers, table.columns, strict=True))]
        table = table.set_axis(numbers, axis=1)
    return "\n".join([table.to_string(line_width=120), *key])


def tested_splits(runs: Comparison) -> list[str]:
    """`test`, and any further ones such as `test_domain`."""
    return sorted({name.partition("/")[0] for name in runs.metrics if re.match(r"test(_[^/]+)?/", name)})


def headlines(runs: Comparison) -> list[str]:
    scores = [f"{split}/{score}" for split in tested_splits(runs) for score in _SCORES]
    names = ("early_stopping/best_step", "train/loss", "val/loss", *scores, *_MEASUREMENTS)
    names += tuple(f"best/{name}" for name in _MEASUREMENTS)
    return [shown for name in names for shown in centred_or_relative(runs, name) if shown in runs.metrics]


def single_valued(runs: Comparison) -> list[str]:
    return [name for name in runs.metrics if not _NO_ROW.fullmatch(name.removeprefix("best/"))]


def failures(runs: Comparison) -> list[str]:
    return sorted(name for name in runs.metrics if name.startswith("failed/"))


def times(failure: str, records: list[Record]) -> str:
    return f"{sum(len(record.steps_of(failure)) for record in records if failure in record.metrics)} times"


def as_cell(point: Curve) -> str:
    """A curve of one point, or of none, as text."""
    if not len(point.steps):
        return "-"
    value, spread, bound = point.values[0], point.spread[0], point.bound[0]
    if math.isnan(value):
        text = "null" if math.isnan(bound) else f"> {bound:.3g}"
    elif math.isnan(spread):
        text = f"{value:.4g}"
    else:  # with enough digits that rounding moves the value by less than its uncertainty
        digits = math.ceil(math.log10(abs(value) / spread)) + 1 if 0 < spread < abs(value) < math.inf else 0
        text = f"{value:.{min(max(digits, 4), 7)}g} ± {float(f'{spread:.2g}'):g}"
    return f"{text} (not converged)" if point.doubtful[0] else text


def _cell(record: Record, metric: str) -> str:
    if metric not in record.metrics:
        return "-"
    point = record.final(metric)
    return as_cell(point) + (f" (step {point.steps[0]})" if point.steps[0] < record.steps[-1] else "")
