"""Tables of the metrics' last values: run by run, as means over seeds, and exported as CSV and LaTeX.

Text from a config, a folder's name or a metric's name stays text in every format.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from equidyn.plots._comparison import (
    REASONS,
    Comparison,
    Runs,
    centred_or_relative,
    compare,
    differing_settings,
    format_setting,
)
from equidyn.plots._curves import Curve, RunMetrics, mean_of, sample_std
from equidyn.plots._meanings import is_detail, is_own

_SCORES = ("loss", "accuracy", "rmse", "persistence_rmse", "interpolation_rmse", "mae", "interpolation_mae")
_MEASUREMENTS = (
    "tracked/eig_1",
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
    "irreps/subgroup_order",
)
_MAX_OWN = 12  # of the user's own metrics among the headlines
_MAX_STEPS = 6
_MAX_NAMED = 4  # metrics in one note
NULL_TITLE = "Null at the last measurement"
_MAX_TITLE = 50  # characters; two such columns fit on a line


def final_metrics(runs: Runs) -> pd.DataFrame:
    """The last value of each headline metric, run by run.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows.

    Returns:
        A table of text, with a column for each run and a row for each metric. A cell reads
        "value ± `_stderr`" where the metric has one, and "> bound" for a lower bound. It says so if the
        solver did not converge, or if the value is from before the run's last step.

    Examples:
        >>> import pandas as pd
        >>> from equidyn import plots
        >>> runs = pd.DataFrame({"run": ["a", "b"], "model": "cnn", "seed": [0, 1], "value": [1.0, 3.0]})
        >>> runs = runs.assign(step=100, metric="val/loss")
        >>> plots.final_metrics(runs).loc["val/loss"].to_dict()
        {'cnn, seed=0': '1', 'cnn, seed=1': '3'}
    """
    runs = compare(runs)
    names, failed = headlines(runs), _failures(runs)
    columns = {}
    for run, title in runs.described["title"].items():
        record = runs.records[run]
        columns[title] = [
            runs.status[run],
            str(record.steps[-1]),
            *(_run_cell(record, name) for name in names),
            *(_failure_count(name, [record]) for name in failed),
        ]
    return pd.DataFrame(columns, index=["status", "step", *names, *failed])


def measured_values(rows: pd.DataFrame) -> pd.DataFrame:
    """A table of text for one run: a row for each single-valued metric, a column for each late step."""
    runs = compare(rows)
    (record,), names = runs.records.values(), single_valued(runs)
    curves = {name: record.curve(name) for name in names}
    columns = {
        f"step {step}": [_as_cell(curve[curve.steps == step]) for curve in curves.values()]
        for step in record.steps[-_MAX_STEPS:]
    }
    return pd.DataFrame(columns, names)


def null_notes(runs: Comparison, names: Iterable[str], every_step: bool = False) -> list[str]:
    """A line for each reason why the last value of one of `names`, or its `_stderr`, is null in some run."""
    wanted = list(dict.fromkeys(name + suffix for name in names for suffix in ("", "_stderr")))
    nulls = runs.nulls[runs.nulls["metric"].isin(wanted)].sort_values("step", kind="stable")
    nulls = nulls.drop_duplicates(["run", "metric", *["step"] * every_step], keep="last")
    found: dict[str, dict[str, set[str]]] = {}  # the runs, by reason and metric
    for row in nulls.itertuples():
        curve = runs.records[row.run].curve(row.metric)
        if (every_step or curve.steps[-1] == row.step) and np.isnan(curve.values[curve.steps == row.step][0]):
            found.setdefault(row.null_reason, {}).setdefault(row.metric, set()).add(row.run)
    notes = []
    for reason, metrics in found.items():
        shown = [
            n for n in wanted if n in metrics and (n.removesuffix("_stderr") not in metrics.keys() - {n})
        ]
        more = f" and {len(shown) - _MAX_NAMED} more" * (len(shown) > _MAX_NAMED)
        count, total = len(set().union(*metrics.values())), len(runs.records)
        where = f" ({count} of {total} runs)" * (total > 1)
        notes.append(f"{', '.join(shown[:_MAX_NAMED])}{more}{where}: {reason}")
    return notes


def with_null_notes(text: str, notes: list[str], title: str = NULL_TITLE) -> str:
    """A table for a terminal, followed by its `null_notes`."""
    return "\n  ".join([f"{text}\n\n{title}:", *notes]) if notes else text


def measured_text(rows: pd.DataFrame) -> str:
    """`measured_values` for a terminal, and why any are null."""
    table, runs = (
        measured_values(rows),
        compare(rows[rows["step"].isin(np.unique(rows["step"])[-_MAX_STEPS:])]),
    )
    return with_null_notes(text_table(table), null_notes(runs, table.index, every_step=True), "Null values")


def text_table(table: pd.DataFrame) -> str:
    """Format a table for a terminal, in blocks of columns that fit 120 characters.

    Args:
        table: Such as `final_metrics` returns. If its columns have long titles, they are numbered, and the
            titles are listed below.
    """
    key = []
    if len(table.columns) > 1 and max(len(str(title)) for title in table.columns) > _MAX_TITLE:
        numbers = [f"[{i + 1}]" for i in range(len(table.columns))]
        key = ["", *(f"{number} {title}" for number, title in zip(numbers, table.columns, strict=True))]
        table = table.set_axis(numbers, axis=1)
    return "\n".join([table.to_string(line_width=120), *key])


def tested_splits(runs: Comparison) -> list[str]:
    """`test`, and any further ones such as `test_domain`."""
    return sorted({name.partition("/")[0] for name in runs.metrics if re.match(r"test(_[^/]+)?/", name)})


def headlines(runs: Comparison) -> list[str]:
    """The names of the main scores and measurements that the runs have, in the order of the tables."""
    scores = [f"{split}/{score}" for split in tested_splits(runs) for score in _SCORES]
    names = ("early_stopping/best_step", "train/loss", "val/loss", *scores)
    names += (*own_metrics(runs)[:_MAX_OWN], *_MEASUREMENTS)
    names += tuple(f"best/{name}" for name in _MEASUREMENTS)
    return [shown for name in names for shown in centred_or_relative(runs, name) if shown in runs.metrics]


def single_valued(runs: Comparison) -> list[str]:
    """The metrics that stand alone: not the uncertainties, the layers' or the entries of arrays."""
    present = set(runs.metrics)
    return [name for name in runs.metrics if not is_detail(name, present)]


def own_metrics(runs: Comparison) -> list[str]:
    """The scalars that the user logged, or a probe of theirs."""
    present = set(runs.metrics)
    return [name for name in runs.metrics if is_own(name, present)]


def _failures(runs: Comparison) -> list[str]:
    return sorted(name for name in runs.metrics if name.startswith("failed/"))


def _failure_count(failure: str, records: list[RunMetrics]) -> str:
    return f"{sum(len(record.steps_of(failure)) for record in records if failure in record.metrics)} times"


def _as_cell(point: Curve) -> str:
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
    return f"{text} (not converged)" if point.unconverged[0] else text


def _run_cell(record: RunMetrics, metric: str) -> str:
    if metric not in record.metrics:
        return "-"
    point = record.final(metric)
    text = _as_cell(point) + (_survivor(record) if metric == "irreps/subgroup_order" else "")
    return text + (f" (step {point.steps[0]})" if point.steps[0] < record.steps[-1] else "")


def _survivor(record: RunMetrics) -> str:
    """The name of the subgroup that the filters kept at the last measurement, after a comma."""
    last = record.table("irreps/subgroup_order").iloc[-1]
    names = (re.fullmatch("irreps/subgroup/([^/]+)", name) for name in last.index[last == 1])
    return "".join(f", {match[1]}" for match in names if match)


EXPLANATION = (
    "Means over the seeds of finished runs, each at its last measurement, "
    "± half the width of a 95% interval (Student's t)."
)
_ESTIMATES = ("mean", "low", "high", "std", "lower_bound", "min_step", "max_step")


def summary(runs: Runs) -> pd.DataFrame:
    """The last value of each metric, as a mean with a 95% interval over the seeds of each group of runs.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows.

    Returns:
        A row for each metric and each group of runs that differ only in their seeds. The columns are `group`,
        `model`, the settings that differ, `metric`, and:

        - `n`, `mean`, `std`: of the last values of the finished runs, one for each seed.
        - `low`, `high`: the mean ± t(0.975, n - 1) std / sqrt(n), Student's interval; NaN for one seed.
        - `null`: how many of the n values are null. One makes the mean NaN; it may have a `lower_bound`.
        - `not_converged`: how many are from a solver that did not converge.
        - `min_step`, `max_step`: the range of the steps at which they were measured.
        - `failed`, `diverged`, `unfinished`, `repeated`: how many of the group's runs are left out, and why.

    Examples:
        >>> import pandas as pd
        >>> from equidyn import plots
        >>> runs = pd.DataFrame({"run": ["a", "b"], "model": "cnn", "seed": [0, 1], "value": [1.0, 3.0]})
        >>> runs = runs.assign(step=100, metric="val/loss")
        >>> plots.summary(runs)[["group", "n", "mean", "low", "high"]].round(1)
          group  n  mean   low  high
        0   cnn  2   2.0 -10.7  14.7
    """
    runs = compare(runs)
    keys, names, rows = _setting_columns(runs), _metric_columns(runs), []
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
    names, failed, columns = headlines(runs), _failures(runs), {}
    for label, group in runs.groups.items():
        counted = runs.counted(label)
        columns[label] = [
            str(len(counted)),
            runs.left_out_text(label) or "-",
            _span(runs.records[run].steps[-1] for run in counted),
            *(_mean_cell(runs, label, name, len(counted)) for name in names),
            *(_failure_count(name, [runs.records[run] for run in group]) for name in failed),
        ]
    return pd.DataFrame(columns, index=["seeds", "left out", "step", *names, *failed])


def runs_left_out(runs: Comparison) -> pd.DataFrame:
    """A table of text, with a row for each run that does not count."""
    rows = {
        run: [
            label,
            format_setting(runs.seed[run]),
            "repeated seed" if runs.is_finished(run) else runs.status[run],
        ]
        for label in runs.groups
        for run in runs.left_out(label)
    }
    table = pd.DataFrame(list(rows.values()), list(rows), ["group", "seed", "why"])
    return table.assign(step=[str(runs.records[run].steps[-1]) for run in rows])


def _setting_columns(runs: Comparison) -> list[str]:
    differing = differing_settings(list(runs.settings.values()))
    return ["model", *(key for key in differing if key not in ("model", "model.name", "group"))]


def _metric_columns(runs: Comparison) -> list[str]:
    return [name for name in single_valued(runs) if not name.startswith("failed/")]


def _estimate(runs: Comparison, label: str, metric: str) -> dict[str, Any]:
    points = [runs.records[run].final(metric) for run in runs.counted(label, metric)]
    values, steps = np.array([point.values[0] for point in points]), [point.steps[0] for point in points]
    unconverged = sum(bool(point.unconverged[0]) for point in points)
    counts = {"n": len(points), "null": int(np.isnan(values).sum()), "not_converged": unconverged}
    if not points:
        return counts | dict.fromkeys(_ESTIMATES, np.nan)
    pooled = mean_of(points)
    mean, half, std = pooled.values[0], pooled.spread[0], sample_std(values) if len(points) > 1 else np.nan
    estimates = mean, mean - half, mean + half, std, pooled.bound[0], min(steps), max(steps)
    return counts | dict(zip(_ESTIMATES, estimates, strict=True))


def _mean_cell(runs: Comparison, label: str, metric: str, seeds: int) -> str:
    records = [runs.records[run] for run in runs.counted(label, metric)]
    if not records:
        return "-"
    points = [record.final(metric) for record in records]
    text = _as_cell(mean_of(points))
    if len(points) < seeds:
        text += f" (n={len(points)})"
    if any(point.steps[0] < record.steps[-1] for point, record in zip(points, records, strict=True)):
        text += f" (step {_span(point.steps[0] for point in points)})"
    return text


def _span(steps: Iterable[int]) -> str:
    ordered = sorted(set(steps))
    return " to ".join(map(str, ordered[:1] + ordered[1:][-1:])) or "-"


_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")
_LATEX = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # Braces break ligatures such as --, and keep `\\` from taking a [ or * as its argument.
        **{character: f"{{{character}}}" for character in "-[]*!?"},
        **dict.fromkeys(map(chr, [*range(32), 127]), " "),
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\symbol{34}}",
        "'": r"\textquotesingle{}",
        "`": r"\textasciigrave{}",
    }
)
_NUMBER = re.compile(r"(?:> )?-?\d[\d.]*(?:e[+-]\d+)?(?: ± [\d.]+(?:e[+-]\d+)?)?")
_MAX_COLUMNS = 4


def summary_csv(runs: Comparison) -> str:
    return _as_csv(summary(runs))


def runs_csv(runs: Comparison) -> str:
    """One row a run, with the last value of each metric."""
    keys, names, rows = _setting_columns(runs), _metric_columns(runs), []
    for label, group in runs.groups.items():
        left_out = runs.left_out(label)
        for run in group:
            record, settings = runs.records[run], runs.settings[run]
            facts = {"run": run, "group": label, "seed": runs.seed[run], "status": runs.status[run]}
            facts |= {"left_out": left_out.get(run), "step": record.steps[-1]}
            facts |= {key: settings.get(key) for key in keys}
            # A logged `lr` must not take the column of a configured one.
            columns = {name: f"{name} (logged)" if name in facts else name for name in names}
            rows.append(facts | {columns[n]: record.final(n).values[0] for n in names if n in record.metrics})
    return _as_csv(pd.DataFrame(rows))


def summary_latex(runs: Comparison) -> str:
    """A `tabular` for the counts of runs, then one for each area of metrics. They need booktabs."""
    table = summary_table(runs).T
    by_group = {label: dict(zip(table, row, strict=True)) for label, *row in table.itertuples(name=None)}
    parts = [f"% {EXPLANATION.replace('±', '+-')}\n% Needs \\usepackage{{booktabs}}.\n"]
    for area, columns in groupby(table, lambda name: name.rpartition("/")[0]):
        names = list(columns)
        for start in range(0, len(names), _MAX_COLUMNS):
            shown = names[start : start + _MAX_COLUMNS]
            # Each tabular may be printed alone, so each says which runs it lacks.
            lines = [["", "seeds", *map(as_latex, shown)] if area else ["", *shown]]
            for label, row in by_group.items():
                seeds = row["seeds"] + ("" if row["left out"] == "-" else f" ({row['left out']})")
                lines.append(
                    [as_latex(label), *([seeds] if area else []), *(_latex_cell(row[n]) for n in shown)]
                )
            head, *body = (" & ".join(line) + r" \\" for line in lines)
            begin = rf"\begin{{tabular}}{{l{'r' * (len(lines[0]) - 1)}}}"
            rows = begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""
            parts.append("\n".join(rows))
    return "\n".join(parts)


def as_latex(text: str) -> str:
    """Escape `text` so that LaTeX prints it as it is."""
    return text.translate(_LATEX)


def _latex_cell(cell: str) -> str:
    if not (number := _NUMBER.match(cell)) or (number[0].isdigit() and number[0] != cell):
        return "--" if cell == "-" else as_latex(cell)
    formula = re.sub(r"e([+-]\d+)", lambda power: rf"\times 10^{{{int(power[1])}}}", number[0])
    return "$" + formula.replace("±", r"\pm") + "$" + as_latex(cell[number.end() :])


def _as_csv(table: pd.DataFrame) -> str:
    texts = table.select_dtypes(exclude=["number", "bool"]).astype(object).map(_as_field)
    table = table.assign(**{name: texts[name] for name in texts}).rename(columns=_as_field)
    return str(table.to_csv(index=False, lineterminator="\r\n"))


def _as_field(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, tuple):
        return format_setting(value)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
