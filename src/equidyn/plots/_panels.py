"""What all figures share: their style, a grid of lettered panels, and panels of a metric against the step."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, product
from string import ascii_lowercase
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from equidyn.plots._comparison import FAILED, MODEL_ORDER, Runs, compare
from equidyn.plots._curves import Curve, mean_curve

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart, then Paul Tol's.
_COLOURS = ("#000000", "#0072B2", "#56B4E9", "#D55E00", "#E69F00", "#009E73", "#CC79A7", "#332288", "#882255")
_MARKERS = ("o", "s", "D", "^", "P", "X", "v", "<", ">")
_OTHER_COLOURS = ("#777777", "#999933", "#44AA99", "#AA4499")
_OTHER_MARKERS = ("*", "p", "h", "d", "1")
_DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (1, 3)), (0, (8, 3)))

_THIN_DASHES = {"linestyle": "--", "linewidth": 0.7}
MARKS: dict[str, dict[str, Any]] = {
    "not converged": {"marker": "o", "markerfacecolor": "white", "markersize": 5.5, "linestyle": "none"},
    "lower bound": {"marker": r"$\uparrow$", "markersize": 7, "markeredgewidth": 0.3, "linestyle": "none"},
    "diverged": {"marker": "x", "markersize": 6, "markeredgewidth": 1.3, "linestyle": "none"},
    "failed": {"marker": "+", "markersize": 7.5, "markeredgewidth": 1.3, "linestyle": "none"},
    "unfinished": {"marker": "s", "markerfacecolor": "white", "markersize": 4.5, "linestyle": "none"},
    "repeated": {"marker": "D", "markerfacecolor": "white", "markersize": 4, "linestyle": "none"},
    "one seed": {"marker": ".", "markersize": 3, "alpha": 0.6, "linestyle": "none"},
    "one run, outside the mean": {"marker": "none", "linewidth": 0.5, "alpha": 0.6},
    "95% interval over seeds": {"linewidth": 6, "alpha": 0.2},
    **dict.fromkeys(("repeating the last frame", "interpolation"), _THIN_DASHES),
    **dict.fromkeys(("floor of the grid", "floor of grid and rounding"), _THIN_DASHES),
    **dict.fromkeys(("threshold", "a random vector's share", "held out"), _THIN_DASHES),
}

RC: Any = {
    "text.usetex": False,  # whatever the user's own settings: labels are text, not LaTeX
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.5,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.2,
    "legend.frameon": False,
    "figure.dpi": 150,
    "savefig.dpi": 300,
    "pdf.fonttype": 42,  # TrueType: many venues refuse Type 3 fonts
}


def model_style(model: str) -> dict[str, Any]:
    """The colour and marker of a model, as keyword arguments of `Axes.plot`. A user's own model is grey."""
    if model not in MODEL_ORDER:
        return {"color": _OTHER_COLOURS[0], "marker": _OTHER_MARKERS[0]}
    return {"color": _COLOURS[MODEL_ORDER.index(model)], "marker": _MARKERS[MODEL_ORDER.index(model)]}


def line_styles(described: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """By label. Variants of one model share its colour, and differ in their dashes."""
    others = zip(cycle(_OTHER_COLOURS), cycle(_OTHER_MARKERS))
    styles = {}
    for model, variants in described.groupby("model", sort=False):
        colour, marker = model_style(model).values() if model in MODEL_ORDER else next(others)
        markers = [marker, *(other for other in _MARKERS if other != marker)]  # once the dashes run out
        for label, (shape, dashes) in zip(variants["label"].unique(), cycle(product(markers, _DASHES))):
            styles[label] = {"color": colour, "marker": shape, "linestyle": dashes}
    return styles


def ordered_colour(index: int, count: int) -> Any:
    """The colour of layer or step `index` of `count`: viridis, without the yellow that is faint on white."""
    return mpl.colormaps["viridis"](0.85 * index / max(count - 1, 1))


_PAGE_WIDTH = 7.0  # inches: the text width of a two-column paper
_MAX_ROWS = 12  # of a figure with panels for each group


class PanelGrid:
    """A page-wide figure of lettered panels, with one legend below them.

    Attributes:
        styles: The line style of each group of runs, by its label.
        legend: The entries of the legend so far: a line style for each name.
        seeds: For each label, the numbers of seeds in its lines, which the legend states.
    """

    def __init__(self, runs: Runs) -> None:
        self.runs = compare(runs)
        self.styles = line_styles(self.runs.described)
        self.legend: dict[str, dict[str, Any]] = {}
        self.seeds: dict[str, set[int]] = defaultdict(set)
        self.figure = Figure(layout="constrained", dpi=RC["figure.dpi"])
        self._marks: set[str] = set()

    def with_metric(self, metric: str, limit: int | None = None) -> dict[str, pd.DataFrame]:
        """For the runs of each group that count, up to `most`, their values where `metric` was measured.

        A group without a finished run shows its others, and `style_of` and `title_of` then say so.
        """
        groups = (
            self.runs.counted(name, metric) or self.runs.with_metric(name, metric) for name in self.styles
        )
        return {run: self.runs.records[run].table(metric) for group in groups for run in group[:limit]}

    def style_of(self, run: str) -> dict[str, Any]:
        label = self.runs.described["label"][run]
        return self.legend.setdefault(label + self._status_of(run), self.styles[label])

    def title_of(self, run: str) -> str:
        return as_title(self.runs.described["title"][run] + self._status_of(run))

    def truncate(self, entries: list[Any], columns: int = 1) -> list[Any]:
        """As many of `entries` as fill a page or two. The figure says if there are more."""
        if len(entries) > (limit := _MAX_ROWS * columns):
            note = f"The first {limit} of {len(entries)}. Select fewer runs to see the others."
            self.figure.suptitle(note, fontsize=RC["font.size"])
        return entries[:limit]

    def mark(self, name: str) -> dict[str, Any]:
        """The style of a special point or line, which the legend then explains."""
        self._marks.add(name)
        return MARKS[name]

    @contextmanager
    def panels(self, count: int, columns: int | None = None, height: float = 2.0) -> Iterator[list[Axes]]:
        """At least one panel, in the common style. Titles get their letters on leaving."""
        count = max(count, 1)
        columns = columns or (2 if count == 4 else min(count, 3))
        rows = math.ceil(count / columns)
        with mpl.rc_context(RC):
            panels = [self.figure.add_subplot(rows, columns, i + 1) for i in range(count)]
            yield panels
            for i, axes in enumerate(panels):
                axes.set_title(f"({ascii_lowercase[i] if count <= 26 else i + 1}) {axes.get_title('left')}")
                if not axes.has_data():
                    axes.text(
                        0.5, 0.5, "not measured", transform=axes.transAxes, ha="center", color="#777777"
                    )
            self.figure.set_size_inches(_PAGE_WIDTH, height * rows + 0.1 + 0.18 * self._add_legend())

    def _status_of(self, run: str) -> str:
        return "" if self.runs.is_finished(run) else f" ({self.runs.reason(run)})"

    def with_count(self, name: str) -> str:
        """`name`, with the number of seeds in its lines so far."""
        if not (counts := sorted(self.seeds[name])) or not self.runs.has_seeds:
            return name
        return f"{name} (n={counts[0]})" if len(counts) == 1 else f"{name} (n={counts[0]} to {counts[-1]})"

    def _add_legend(self) -> int:
        """Returns its number of rows."""
        order = {label: i for i, label in enumerate(self.styles)}
        names = sorted(self.legend, key=lambda name: order.get(name, len(order)))
        key = {textwrap.fill(self.with_count(name), 110): self.legend[name] for name in names}
        key |= {name: {"color": "#555555", **MARKS[name]} for name in sorted(self._marks)}
        if not key:
            return 0
        columns = max(1, min(6, int(105 / (8 + max(map(len, key))))))
        handles = [Line2D([], [], **style) for style in key.values()]
        self.figure.legend(
            handles, list(map(escape_math, key)), loc="outside lower center", ncols=columns, columnspacing=1.4
        )
        return math.ceil(len(key) / columns) + sum(name.count("\n") for name in key)


def as_title(name: str) -> str:
    """A run's label, wrapped to the width of a panel."""
    return escape_math(textwrap.fill(name, 34))


def escape_math(name: str) -> str:
    """Escape dollar signs, since Matplotlib reads the text between two of them as a formula."""
    return name.replace("$", r"\$")


BASELINES = {"persistence": "repeating the last frame", "interpolation": "interpolation"}
"""The legend entry of each baseline, by its name in metrics such as `val/persistence_rmse`."""

_MAX_MARKERS = 16


@dataclass(frozen=True)
class Panel:
    """One metric against the training step, and how to label it."""

    metric: str
    title: str
    axis_label: str
    log: bool = True  # where every value is positive
    reference: tuple[str, str] | None = None  # a metric to compare with, and its key in MARKS


@dataclass(frozen=True)
class Line:
    """One metric of one group of runs."""

    label: str
    metric: str
    style: dict[str, Any]


def draw(runs: Runs, panels: Sequence[Panel]) -> Figure:
    """A figure of those panels that the runs have metrics for, one line a group."""
    grid = PanelGrid(runs)
    shown = [panel for panel in panels if panel.metric in grid.runs.metrics] or list(panels[:1])
    with grid.panels(len(shown)) as all_axes:
        for axes, panel in zip(all_axes, shown, strict=True):
            styles = {name: s for name, s in grid.styles.items() if grid.runs.with_metric(name, panel.metric)}
            grid.legend |= styles
            draw_lines(grid, axes, panel, [Line(name, panel.metric, s) for name, s in styles.items()])
    return grid.figure


def draw_lines(grid: PanelGrid, axes: Axes, panel: Panel, lines: Sequence[Line]) -> None:
    """Each line's mean over its seeds. A run that does not count is drawn alone, and marked at its end."""
    runs, reference = grid.runs, panel.reference and panel.reference[0]
    drawn, alone = list[float](), []
    for line in lines:
        curves = {
            r: runs.records[r].curve(line.metric, reference)
            for r in runs.with_metric(line.label, line.metric)
        }
        counted = [curves.pop(run) for run in runs.counted(line.label, line.metric)]
        grid.seeds[line.label].add(len(counted))
        if counted:
            # No figure mixes standard errors with intervals over seeds, since their bands look alike.
            mean, outside = mean_curve(counted) if runs.has_seeds else (counted[0], [])
            drawn += _draw_curve(grid, axes, panel, mean, line.style)
            if runs.has_seeds and np.isfinite(mean.spread).any():
                grid.mark("95% interval over seeds")
            for part in outside:
                drawn += _draw_curve(grid, axes, panel, part, line.style, thin=True)
        alone += [(runs.reason(run), curve, line.style, bool(counted)) for run, curve in curves.items()]

    # A run that blew up would flatten all others, so it sets the scale only if there are none.
    scales = [reason not in FAILED for reason, *_ in alone]
    scales = scales if drawn or any(scales) else [True] * len(alone)
    for (_, curve, style, thin), is_scaled in zip(alone, scales, strict=True):
        if is_scaled:
            drawn += _draw_curve(grid, axes, panel, curve, style, thin, band=not runs.has_seeds)
    _finish(grid, axes, panel, drawn)
    limits = axes.get_ylim()
    if not all(scales):
        axes.set_ylim(limits)
    for (reason, curve, style, thin), is_scaled in zip(alone, scales, strict=True):
        if not is_scaled:
            _draw_curve(grid, axes, panel, curve, style, thin, band=False)
        if len((known := curve[np.isfinite(curve.values)]).steps):
            end = known.steps[-1:], known.values[-1:].clip(*limits)
            axes.plot(*end, color=style["color"], zorder=4, clip_on=False, **grid.mark(reason))


def _draw_curve(
    grid: PanelGrid,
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
        style = style | grid.mark("one run, outside the mean") | ({"marker": "."} if len(steps) == 1 else {})
    markevery = None if np.isnan(values).any() else math.ceil(len(values) / _MAX_MARKERS)
    axes.plot(steps, values, **style, markevery=markevery)
    if band and not thin and (known := np.isfinite(curve.spread)).any():
        low, high = values - curve.spread, values + curve.spread
        axes.fill_between(steps, low, high, color=colour, alpha=0.13, linewidth=0)
        lone = known & ~np.r_[False, known[:-1]] & ~np.r_[known[1:], False]  # a band there has no width
        axes.vlines(steps[lone], low[lone], high[lone], color=colour, alpha=0.2, linewidth=4)
    special = {"not converged": np.where(curve.unconverged > 0, values, np.nan), "lower bound": curve.bound}
    if panel.reference and not thin and np.nan_to_num(curve.reference).any():
        special[panel.reference[1]] = curve.reference
    for name, points in special.items():
        if (known := ~np.isnan(points)).any():
            axes.plot(steps[known], points[known], color=colour, zorder=3, **grid.mark(name))
    every = np.concatenate([values, *special.values()])
    return every[np.isfinite(every)].tolist()


def _finish(grid: PanelGrid, axes: Axes, panel: Panel, drawn: list[float]) -> None:
    axes.set(title=panel.title, xlabel="Optimiser step", ylabel=panel.axis_label)
    axes.set_xlim(-0.04 * max(grid.runs.last_step, 1), 1.04 * max(grid.runs.last_step, 1))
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
