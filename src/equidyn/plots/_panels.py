"""Drawing metrics against the training step, with what is uncertain about them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from equidyn.plots._comparison import FAILED, Runs
from equidyn.plots._means import mean_curve
from equidyn.plots._record import Curve
from equidyn.plots._sheet import Sheet

BASELINES = {"persistence": "repeating the last frame", "interpolation": "interpolation"}
"""By their names in the metrics, such as `val/persistence_rmse`: their names among the marks."""

_MOST_MARKERS = 16


@dataclass(frozen=True)
class Panel:
    metric: str
    title: str
    axis_label: str
    log: bool = True  # where every value is positive
    reference: tuple[str, str] | None = None  # a metric to compare with, and its name among the marks


@dataclass(frozen=True)
class Line:
    """One metric of one group of runs."""

    label: str
    metric: str
    style: dict[str, Any]


def draw(runs: Runs, panels: Sequence[Panel]) -> Figure:
    """A figure of those panels that the runs have metrics for, one line a group."""
    sheet = Sheet(runs)
    shown = [panel for panel in panels if panel.metric in sheet.runs.metrics] or list(panels[:1])
    with sheet.panels(len(shown)) as all_axes:
        for axes, panel in zip(all_axes, shown, strict=True):
            styles = {name: s for name, s in sheet.styles.items() if sheet.runs.having(name, panel.metric)}
            sheet.key |= styles
            draw_lines(sheet, axes, panel, [Line(name, panel.metric, s) for name, s in styles.items()])
    return sheet.figure


def draw_lines(sheet: Sheet, axes: Axes, panel: Panel, lines: Sequence[Line]) -> None:
    """Each line's mean over its seeds. A run that does not count is drawn alone, and marked at its end."""
    runs, reference = sheet.runs, panel.reference and panel.reference[0]
    drawn, alone = list[float](), []
    for line in lines:
        curves = {
            r: runs.records[r].curve(line.metric, reference) for r in runs.having(line.label, line.metric)
        }
        counted = [curves.pop(run) for run in runs.counted(line.label, line.metric)]
        sheet.seeds[line.label].add(len(counted))
        if counted:
            # A standard error must not pass for an interval over seeds, so no figure has both.
            mean, outside = mean_curve(counted) if runs.has_seeds else (counted[0], [])
            drawn += _draw_curve(sheet, axes, panel, mean, line.style)
            if runs.has_seeds and np.isfinite(mean.spread).any():
                sheet.mark("95% interval over seeds")
            for part in outside:
                drawn += _draw_curve(sheet, axes, panel, part, line.style, thin=True)
        alone += [(runs.reason(run), curve, line.style, bool(counted)) for run, curve in curves.items()]

    # A run that blew up would flatten all others, so it sets the scale only if there are none.
    scales = [reason not in FAILED for reason, *_ in alone]
    scales = scales if drawn or any(scales) else [True] * len(alone)
    for (_, curve, style, thin), is_scaled in zip(alone, scales, strict=True):
        if is_scaled:
            drawn += _draw_curve(sheet, axes, panel, curve, style, thin, band=not runs.has_seeds)
    _finish(sheet, axes, panel, drawn)
    limits = axes.get_ylim()
    if not all(scales):
        axes.set_ylim(limits)
    for (reason, curve, style, thin), is_scaled in zip(alone, scales, strict=True):
        if not is_scaled:
            _draw_curve(sheet, axes, panel, curve, style, thin, band=False)
        if len((known := curve[np.isfinite(curve.values)]).steps):
            end = known.steps[-1:], known.values[-1:].clip(*limits)
            axes.plot(*end, color=style["color"], zorder=4, clip_on=False, **sheet.mark(reason))


def _draw_curve(
    sheet: Sheet,
    axes: Axes,
    panel: Panel,
    curve: Curve,
    style: dict[str, Any],
    thin: bool = False,
    band: bool = True,
) -> list[float]:
    """Draw one line, broken where a value is null. Returns the values drawn."""
    steps, values, colour = curve.steps, curve.values, style["color"]
    if not len(steps):
        return []
    if thin:
        style = style | sheet.mark("one run, outside the mean") | ({"marker": "."} if len(steps) == 1 else {})
    markevery = None if np.isnan(values).any() else math.ceil(len(values) / _MOST_MARKERS)
    axes.plot(steps, values, **style, markevery=markevery)
    if band and not thin and (known := np.isfinite(curve.spread)).any():
        low, high = values - curve.spread, values + curve.spread
        axes.fill_between(steps, low, high, color=colour, alpha=0.13, linewidth=0)
        lone = known & ~np.r_[False, known[:-1]] & ~np.r_[known[1:], False]  # a band there has no width
        axes.vlines(steps[lone], low[lone], high[lone], color=colour, alpha=0.2, linewidth=4)
    special = {"not converged": np.where(curve.doubtful > 0, values, np.nan), "lower bound": curve.bound}
    if panel.reference and not thin and np.nan_to_num(curve.reference).any():
        special[panel.reference[1]] = curve.reference
    for name, points in special.items():
        if (known := ~np.isnan(points)).any():
            axes.plot(steps[known], points[known], color=colour, zorder=3, **sheet.mark(name))
    every = np.concatenate([values, *special.values()])
    return every[np.isfinite(every)].tolist()


def _finish(sheet: Sheet, axes: Axes, panel: Panel, drawn: list[float]) -> None:
    axes.set(title=panel.title, xlabel="Optimiser step", ylabel=panel.axis_label)
    axes.set_xlim(-0.04 * max(sheet.runs.last_step, 1), 1.04 * max(sheet.runs.last_step, 1))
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
