"""Panels of a metric against the training step, in Matplotlib."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from equidyn.plots._comparison import REASONS, Runs
from equidyn.plots._grid import Key, PanelGrid
from equidyn.plots._strokes import (
    DENSE,
    LINE,
    MANY_GROUPS,
    POINTS,
    Panel,
    Stroke,
    spread_for,
    strokes,
    thinned,
)
from equidyn.plots._style import (
    MARKS,
    MEDIAN,
    NEUTRAL,
    OUTSIDE,
    SEEDS,
    STEPS,
    Style,
)

BASELINES = {"persistence": "repeating the last frame", "interpolation": "interpolation"}
"""The legend entry of each baseline, by its name in metrics such as `val/persistence_rmse`."""

STEP = "Optimiser step"
_MAX_MARKERS = 16
_CROWDED_POINTS = 25_000  # of all the lines of many groups together
_LEAST_PERCENT = 0.005  # so that a negligible error does not fill its panel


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
    every, groups = list[tuple[Line, Stroke]](), len({line.label for line in lines})
    spread = spread_for(groups, spread)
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
        if stroke.kind in (LINE, MEDIAN):
            artists.setdefault(line.label, artist)

    scaled = [pair for pair in every if pair[1].sets_scale]
    for pair in _plot_crowd(axes, scaled) if groups > MANY_GROUPS else scaled:
        plot(*pair)
    if panel.level is not None and every:
        axes.axhline(panel.level, color=NEUTRAL, zorder=1, **MARKS["threshold"])
    _scale(axes, panel, [stroke for _, stroke in scaled if stroke.high is None])
    if len(scaled) < len(every):
        axes.set_ylim(limits := axes.get_ylim())
        for line, stroke in (pair for pair in every if not pair[1].sets_scale):
            plot(
                line,
                replace(stroke, values=stroke.values.clip(min(limits), max(limits)))
                if stroke.kind in REASONS
                else stroke,
            )
    return artists


def _plot_crowd(axes: Axes, every: Sequence[tuple[Line, Stroke]]) -> list[tuple[Line, Stroke]]:
    """Draw many groups' lines as one artist, thinned, since one each takes minutes for a large sweep.

    Returns what is left to draw, with the points of one kind and colour joined.
    """
    paths, colours, points = [], [], defaultdict(list)
    limit = max(_CROWDED_POINTS // len({line.label for line, _ in every}), 10) if every else 0
    for line, stroke in every:
        is_points = stroke.kind == POINTS or MARKS.get(stroke.kind, {}).get("linestyle") == "none"
        if is_points or len(stroke.steps) == 1:
            points[stroke.kind if is_points else POINTS, str(line.style["color"])].append((line, stroke))
        elif stroke.kind in (LINE, MEDIAN, SEEDS, OUTSIDE):
            few = thinned(stroke, limit)
            paths.append(np.column_stack([few.steps, few.values]))
            colours.append(line.style["color"])
    axes.add_collection(LineCollection(paths, colors=colours, linewidths=0.4, joinstyle="bevel"))
    axes.autoscale_view()
    joined = []
    for (kind, _), pairs in points.items():
        steps, values = np.concatenate([(stroke.steps, stroke.values) for _, stroke in pairs], axis=1)
        joined.append((pairs[0][0], Stroke(kind, steps, values)))
    return joined


def _style_of(key: Key, panel: Panel, stroke: Stroke, style: Style) -> Style:
    if stroke.kind == POINTS:
        return style | {"linestyle": "none"}
    if stroke.kind == MEDIAN:
        return style | key.mark(MEDIAN)
    if stroke.kind == STEPS:
        return {"color": style["color"], "zorder": 1.9, **key.mark(STEPS)}
    if stroke.kind not in (LINE, SEEDS, OUTSIDE):
        on_top = {"zorder": 4, "clip_on": False} if stroke.kind in REASONS else {"zorder": 3}
        return {"color": style["color"], **on_top, **key.mark(stroke.kind)}
    lone, count = _lone(np.isfinite(stroke.values)), len(stroke.values)
    if stroke.kind != LINE:
        dots = {"marker": ".", "markevery": lone.tolist()} if lone.any() else {}
        return style | key.mark(stroke.kind) | dots | {"zorder": 1.9}
    # A value between two nulls has no line, and shows by its marker alone. No other may pass for an audit.
    if not panel.audits and count <= DENSE:
        known = np.flatnonzero(np.isfinite(stroke.values))
        lone[known[:: math.ceil(count / _MAX_MARKERS)]] = True
    thinner = {"linewidth": 0.8 * mpl.rcParams["lines.linewidth"]} if count > DENSE else {}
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


def _scale(axes: Axes, panel: Panel, every: Sequence[Stroke]) -> None:
    drawn = np.concatenate([[], *(stroke.values for stroke in every)])
    if not len(drawn := drawn[np.isfinite(drawn)]):
        return
    if panel.is_percent:
        axes.update_datalim([(0, -_LEAST_PERCENT), (0, _LEAST_PERCENT)], updatex=False)
        axes.autoscale_view()
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=1 if abs(drawn).max() < 0.2 else 0))
    if panel.log and panel.is_noisy and drawn.min() <= 0:
        usual = float(np.median(abs(drawn)))
        if abs(drawn).max() > 10 * usual > 0:
            axes.set_yscale("symlog", linthresh=10.0 ** math.floor(math.log10(usual)))
    if not (panel.log and drawn.min() > 0 and drawn.max() > 3 * drawn.min()):
        return
    axes.set_yscale("log")
    spread = drawn.max() / drawn.min()
    # Show the bands whole, unless one reaches for zero, which a log axis does not have.
    low, high = max(axes.dataLim.ymin, drawn.min() / 3), axes.dataLim.ymax
    if thresholds := [stroke.values.min() for stroke in every if stroke.kind == "threshold"]:
        others = np.concatenate([[low], *(stroke.values for stroke in every if stroke.kind != "threshold")])
        high = min(high, 30 * max(np.nanmax(others), *thresholds))  # it soars as the learning rate falls to 0
    axes.set_ylim(low / spread**0.06, high * spread**0.06, auto=None)
    axes.yaxis.set_minor_formatter(NullFormatter())
    if spread < 100:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
