"""Drawing metrics against the training step, with what is uncertain about them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from equidyn.plots._convergence import convergence_flag
from equidyn.plots._sheet import Sheet

_MOST_MARKERS = 16


@dataclass(frozen=True)
class Panel:
    metric: str
    title: str
    axis_label: str
    log: bool = True  # where every value is positive
    reference: tuple[str, str] | None = None  # a metric to compare with, and its name among the marks


def draw(runs: pd.DataFrame, panels: Sequence[Panel]) -> Figure:
    """A figure of those panels that the runs have metrics for, one line a run."""
    sheet = Sheet(runs)
    shown = [panel for panel in panels if panel.metric in sheet.metrics] or list(panels[:1])
    with sheet.panels(len(shown)) as all_axes:
        for axes, panel in zip(all_axes, shown, strict=True):
            drawn: list[float] = []
            for run, table in sheet.having(panel.metric).items():
                drawn += draw_curve(sheet, axes, table, panel, sheet.style_of(run))
            finish(sheet, axes, panel, drawn)
    return sheet.figure


def draw_curve(
    sheet: Sheet, axes: Axes, table: pd.DataFrame, panel: Panel, style: dict[str, Any]
) -> list[float]:
    """Draw one line, broken where a value is null. Returns the values drawn."""
    values, colour = table[panel.metric], style["color"]
    markevery = None if values.isna().any() else math.ceil(len(values) / _MOST_MARKERS)
    axes.plot(values.index, values, **style, markevery=markevery)
    if (stderr := table.get(f"{panel.metric}_stderr")) is not None:
        axes.fill_between(
            values.index, values - stderr, values + stderr, color=colour, alpha=0.13, linewidth=0
        )
    flag = convergence_flag(panel.metric, table)
    special = {
        "not converged": values[table[flag] == 0] if flag else values[:0],
        "lower bound": table.get(f"{panel.metric}_lower_bound", values[:0]).dropna(),
    }
    if panel.reference and (reference := table.get(panel.reference[0], values[:0]).dropna()).any():
        special[panel.reference[1]] = reference
    for name, points in special.items():
        if len(points):
            axes.plot(points.index, points, color=colour, zorder=3, **sheet.mark(name))
    return [*values.dropna(), *(value for points in special.values() for value in points.dropna())]


def finish(sheet: Sheet, axes: Axes, panel: Panel, drawn: list[float]) -> None:
    axes.set(title=panel.title, xlabel="Optimiser step", ylabel=panel.axis_label)
    axes.set_xlim(-0.04 * max(sheet.last_step, 1), 1.04 * max(sheet.last_step, 1))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    if drawn and panel.log and min(drawn) > 0 and max(drawn) > 3 * min(drawn):
        axes.set_yscale("log")
        spread = max(drawn) / min(drawn)
        # Show the bands whole, unless one reaches for zero, which a log axis does not have.
        low, high = max(axes.dataLim.ymin, min(drawn) / 3), axes.dataLim.ymax
        axes.set_ylim(low / spread**0.06, high * spread**0.06)
        axes.yaxis.set_minor_formatter(NullFormatter())
        if spread < 100:
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
