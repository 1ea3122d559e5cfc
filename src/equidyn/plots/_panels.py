"""Drawing metrics against the training step, with what is uncertain about them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from equidyn.plots._convergence import convergence_flag
from equidyn.plots._labels import describe_runs
from equidyn.plots._style import RC, line_styles

_PAGE_WIDTH = 7.0  # inches: the text width of a two-column paper
_MOST_MARKERS = 16
_MARKS: dict[str, dict[str, Any]] = {
    "not converged": {"marker": "o", "markerfacecolor": "white", "markersize": 5.5, "linestyle": "none"},
    "lower bound": {"marker": r"$\uparrow$", "markersize": 7, "markeredgewidth": 0.3, "linestyle": "none"},
}


@dataclass(frozen=True)
class Panel:
    metric: str
    title: str
    axis_label: str
    log: bool = True  # where every value is positive


def draw(runs: pd.DataFrame, panels: Sequence[Panel]) -> Figure:
    """A figure of those panels that the runs have metrics for, one line a run."""
    described = describe_runs(runs)
    styles = line_styles(described)
    present = set(runs["metric"])
    shown = [panel for panel in panels if panel.metric in present] or list(panels[:1])
    tables = {
        run: rows.drop_duplicates(["step", "metric"], keep="last").pivot(
            index="step", columns="metric", values="value"
        )
        for run, rows in runs.groupby("run")
    }
    measured = {run: set(zip(rows["metric"], rows["step"], strict=True)) for run, rows in runs.groupby("run")}
    columns = 2 if len(shown) == 4 else min(len(shown), 3)
    rows = math.ceil(len(shown) / columns)
    legend_columns = max(1, min(6, int(105 / (8 + max(map(len, [*styles, *_MARKS]))))))
    with mpl.rc_context(RC):
        height = 2.0 * rows + 0.18 * math.ceil((len(styles) + 1) / legend_columns) + 0.1
        figure = Figure(figsize=(_PAGE_WIDTH, height), layout="constrained")
        marks: set[str] = set()
        for i, panel in enumerate(shown):
            axes = figure.add_subplot(rows, columns, i + 1)
            drawn: list[float] = []
            for run, label in described["label"].items():
                steps = [step for step in tables[run].index if (panel.metric, step) in measured[run]]
                if steps:
                    drawn += _draw_run(axes, tables[run].loc[steps], panel, styles[label], marks)
            _finish(axes, panel, ascii_lowercase[i], drawn, runs["step"].max())
        handles = [Line2D([], [], **style) for style in styles.values()]
        handles += [Line2D([], [], color="#555555", **_MARKS[mark]) for mark in sorted(marks)]
        names = [name.replace("$", r"\$") for name in (*styles, *sorted(marks))]
        figure.legend(handles, names, loc="outside lower center", ncols=legend_columns, columnspacing=1.4)
    return figure


def _draw_run(
    axes: Axes, table: pd.DataFrame, panel: Panel, style: dict[str, Any], marks: set[str]
) -> list[float]:
    """Draw one run's line, broken where a value is null. Returns the values drawn; adds to `marks`."""
    values = table[panel.metric]
    axes.plot(
        values.index,
        values,
        **style,
        markevery=None if values.isna().any() else math.ceil(len(values) / _MOST_MARKERS),
    )
    if (stderr := table.get(f"{panel.metric}_stderr")) is not None:
        axes.fill_between(
            values.index, values - stderr, values + stderr, color=style["color"], alpha=0.13, linewidth=0
        )
    flag = convergence_flag(panel.metric)
    special = {
        "not converged": values[table[flag] == 0] if flag in table else values[:0],
        "lower bound": table.get(f"{panel.metric}_lower_bound", values[:0]).dropna(),
    }
    for mark, points in special.items():
        if len(points):
            axes.plot(points.index, points, color=style["color"], zorder=3, **_MARKS[mark])
            marks.add(mark)
    return [*values.dropna(), *special["lower bound"]]


def _finish(axes: Axes, panel: Panel, letter: str, drawn: list[float], last_step: int) -> None:
    axes.set(title=f"({letter}) {panel.title}", xlabel="Optimiser step", ylabel=panel.axis_label)
    axes.set_xlim(-0.04 * max(last_step, 1), 1.04 * max(last_step, 1))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    if not drawn:
        axes.text(0.5, 0.5, "not measured", transform=axes.transAxes, ha="center", color="#777777")
    elif panel.log and min(drawn) > 0 and max(drawn) > 3 * min(drawn):
        axes.set_yscale("log")
        spread = max(drawn) / min(drawn)
        # Show the bands whole, unless one reaches for zero, which a log axis does not have.
        low, high = max(axes.dataLim.ymin, min(drawn) / 3), axes.dataLim.ymax
        axes.set_ylim(low / spread**0.06, high * spread**0.06)
        axes.yaxis.set_minor_formatter(NullFormatter())
        if spread < 100:
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
