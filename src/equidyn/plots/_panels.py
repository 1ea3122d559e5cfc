"""Panels of a metric against the training step, in Matplotlib."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from equidyn.plots._comparison import REASONS, Runs
from equidyn.plots._grid import Key, PanelGrid
from equidyn.plots._strokes import LINE, POINTS, Panel, Stroke, strokes
from equidyn.plots._style import MARKS, NEUTRAL, OUTSIDE, SEEDS, Style, escape_math, ordered_colour

__all__ = [
    "MARKS",
    "Line",
    "Panel",
    "PanelGrid",
    "as_title",
    "draw",
    "draw_lines",
    "escape_math",
    "ordered_colour",
]
as_title = escape_math

BASELINES = {"persistence": "repeating the last frame", "interpolation": "interpolation"}
"""The legend entry of each baseline, by its name in metrics such as `val/persistence_rmse`."""

STEP = "Optimiser step"
_MAX_MARKERS = 16
_DENSE = 60  # points, above which a line is thinner and has fewer markers


@dataclass(frozen=True)
class Line:
    """One metric of one group of runs."""

    label: str
    metric: str
    style: Style


def draw(runs: Runs, panels: Sequence[Panel]) -> Figure:
    """A figure of those panels that the runs have metrics for, one line a group."""
    grid = PanelGrid(runs)
    grid.figure.curves = [panel for panel in panels if panel.metric in grid.runs.metrics]
    shown = grid.figure.curves or panels[:1]
    with grid.panels(len(shown)) as all_axes:
        for axes, panel in zip(all_axes, shown, strict=False):
            styles = {name: s for name, s in grid.styles.items() if grid.runs.with_metric(name, panel.metric)}
            grid.legend |= styles
            draw_lines(grid, axes, panel, [Line(name, panel.metric, s) for name, s in styles.items()])
    return grid.figure


def draw_lines(key: Key, axes: Axes, panel: Panel, lines: Sequence[Line]) -> None:
    """A whole panel: the lines, the labels, and the steps of all the runs on the x axis."""
    plot_lines(key, axes, panel, lines)
    axes.set(title=panel.title, xlabel=STEP, ylabel=panel.axis_label)
    axes.set_xlim(-0.04 * max(key.runs.last_step, 1), 1.04 * max(key.runs.last_step, 1))
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def plot_lines(
    key: Key, axes: Axes, panel: Panel, lines: Sequence[Line], spread: str = "band"
) -> dict[str, Line2D]:
    """Draw the lines and scale the y axis to them. Returns, by label, an artist in each line's own style."""
    every: list[tuple[Line, Stroke]] = []
    for line in lines:
        key.seeds[line.label].add(len(key.runs.counted(line.label, line.metric)))
        every += [
            (line, s) for s in strokes(key.runs, line.label, replace(panel, metric=line.metric), spread)
        ]
    if not any(stroke.sets_scale and np.isfinite(stroke.values).any() for _, stroke in every):
        every = [(line, replace(stroke, sets_scale=True)) for line, stroke in every]

    artists: dict[str, Line2D] = {}

    def plot(line: Line, stroke: Stroke) -> None:
        if stroke.high is not None:
            _plot_band(key, axes, stroke, line.style)
            return
        (artist,) = axes.plot(stroke.steps, stroke.values, **_style_of(key, panel, stroke, line.style))
        if stroke.kind == LINE:
            artists.setdefault(line.label, artist)

    scaled = [pair for pair in every if pair[1].sets_scale]
    for pair in scaled:
        plot(*pair)
    if panel.level is not None and every:
        axes.axhline(panel.level, color=NEUTRAL, zorder=1, **MARKS["threshold"])
    _scale(axes, panel, np.concatenate([[], *(s.values for _, s in scaled if s.high is None)]))
    if len(scaled) < len(every):
        axes.set_ylim(limits := axes.get_ylim())
        for line, stroke in (pair for pair in every if not pair[1].sets_scale):
            plot(
                line,
                replace(stroke, values=stroke.values.clip(*sorted(limits)))
                if stroke.kind in REASONS
                else stroke,
            )
    return artists


def _style_of(key: Key, panel: Panel, stroke: Stroke, style: Style) -> Style:
    if stroke.kind == POINTS:
        return style | {"linestyle": "none"}
    if stroke.kind not in (LINE, SEEDS, OUTSIDE):
        on_top = {"zorder": 4, "clip_on": False} if stroke.kind in REASONS else {"zorder": 3}
        return {"color": style["color"], **on_top, **key.mark(stroke.kind)}
    lone, count = _lone(np.isfinite(stroke.values)), len(stroke.values)
    if stroke.kind != LINE:
        dots = {"marker": ".", "markevery": lone.tolist()} if lone.any() else {}
        return style | key.mark(stroke.kind) | dots | {"zorder": 1.9}
    # A value between two nulls has no line, and shows by its marker alone. Audits are a curve's only others.
    if not panel.audits:
        known = np.flatnonzero(np.isfinite(stroke.values))
        lone[known[:: math.ceil(count / (_MAX_MARKERS if count <= _DENSE else 6))]] = True
    thinner = {"linewidth": 0.8 * mpl.rcParams["lines.linewidth"]} if count > _DENSE else {}
    return thinner | {"markevery": lone.tolist()} | style


def _lone(known: np.ndarray) -> np.ndarray:
    return known & ~np.r_[False, known[:-1]] & ~np.r_[known[1:], False]


def _plot_band(key: Key, axes: Axes, band: Stroke, style: Style) -> None:
    assert band.high is not None
    key.mark(band.kind)
    axes.fill_between(band.steps, band.values, band.high, color=style["color"], alpha=0.13, linewidth=0)
    if (lone := _lone(np.isfinite(band.values))).any():  # a band there has no width
        ends = band.values[lone], band.high[lone]
        axes.vlines(band.steps[lone], *ends, color=style["color"], alpha=0.2, linewidth=4)


def _scale(axes: Axes, panel: Panel, drawn: np.ndarray) -> None:
    drawn = drawn[np.isfinite(drawn)]
    if panel.is_percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if not (len(drawn) and panel.log and drawn.min() > 0 and drawn.max() > 3 * drawn.min()):
        return
    axes.set_yscale("log")
    spread = drawn.max() / drawn.min()
    # Show the bands whole, unless one reaches for zero, which a log axis does not have.
    low, high = max(axes.dataLim.ymin, drawn.min() / 3), axes.dataLim.ymax
    axes.set_ylim(low / spread**0.06, high * spread**0.06, auto=None)
    axes.yaxis.set_minor_formatter(NullFormatter())
    if spread < 100:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
