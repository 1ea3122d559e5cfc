"""A figure in the making: its lettered panels, and the legend that gathers what they show."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from string import ascii_lowercase
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D

from equidyn.plots._comparison import Runs, compare
from equidyn.plots._layout import PANEL_WIDTH, TITLE, PanelFigure
from equidyn.plots._strokes import MANY_GROUPS
from equidyn.plots._style import MARKS, NEUTRAL, RC, Style, escape_math, line_styles, styled

_MAX_ROWS = 12  # of a figure with panels for each group


class Key:
    """The styles of some runs, and what a legend must explain of what was drawn of them so far.

    Attributes:
        styles: The line style of each group of runs, by its label.
        legend: The entries of the legend so far: a line style for each name.
        seeds: For each label, the numbers of seeds in its lines, which the legend states.
    """

    def __init__(self, runs: Runs) -> None:
        self.runs = compare(runs)
        self.styles = line_styles(self.runs.described)
        self.legend: dict[str, Style] = {}
        self.seeds: dict[str, set[int]] = defaultdict(set)
        self._marks: set[str] = set()

    def mark(self, name: str) -> Style:
        """The style of a special point or line, which the legend then explains."""
        self._marks.add(name)
        return MARKS[name]

    def marks(self) -> dict[str, Line2D]:
        """The legend's entries for the marks."""
        return {escape_math(n): Line2D([], [], color=NEUTRAL, **MARKS[n]) for n in sorted(self._marks)}

    def with_count(self, name: str) -> str:
        """`name`, with the number of seeds in its lines so far."""
        if not (counts := sorted(self.seeds[name])) or not self.runs.has_seeds:
            return name
        return f"{name} (n={counts[0]})" if len(counts) == 1 else f"{name} (n={counts[0]} to {counts[-1]})"


class PanelGrid(Key):
    """A page-wide figure of lettered panels, with one legend below them."""

    def __init__(self, runs: Runs) -> None:
        super().__init__(runs)
        with styled():
            self.figure = PanelFigure()

    def with_metric(self, metric: str, limit: int | None = None) -> dict[str, pd.DataFrame]:
        """For the runs of each group that count, up to `limit`, their values where `metric` was measured.

        A group without a finished run shows its others, and `style_of` and `title_of` then say so.
        """
        groups = (
            self.runs.counted(name, metric) or self.runs.with_metric(name, metric) for name in self.styles
        )
        return {run: self.runs.records[run].table(metric) for group in groups for run in group[:limit]}

    def style_of(self, run: str) -> Style:
        label = self.runs.described["label"][run]
        return self.legend.setdefault(label + self._status_of(run), self.styles[label])

    def title_of(self, run: str) -> str:
        return escape_math(self.runs.described["title"][run] + self._status_of(run))

    def truncate(self, entries: list[Any], columns: int = 1) -> list[Any]:
        """As many of `entries` as fill a page or two. The figure says if there are more."""
        if len(entries) > (limit := _MAX_ROWS * columns):
            with styled():
                note = f"The first {limit} of {len(entries)}. Select fewer runs to see the others."
                self.figure.suptitle(note, fontsize="medium")
        return entries[:limit]

    @contextmanager
    def panels(
        self, count: int, columns: int | None = None, height: float = 2.0, labels: float = 0
    ) -> Iterator[list[Axes]]:
        """At least one panel, in the user's style. On leaving, titles get letters and all is laid out.

        Args:
            columns: If given, a narrow figure has a divisor of this number, so that a row stays together.
            height: Of a panel, in inches at 8 points.
            labels: The room that long tick labels need beside a panel, in ems.
        """
        count = max(count, 1)
        most = columns or (2 if count == 4 else min(count, 3))
        with styled():
            panels = [self.figure.add_subplot(count, 1, i + 1) for i in range(count)]
            for axes, name in product(panels, "xy"):  # how many ticks fit is decided outside this style
                size = FontProperties(size=mpl.rcParams[f"{name}tick.labelsize"]).get_size_in_points()  # type: ignore[index]
                axes.tick_params(name, labelsize=size)  # type: ignore[arg-type]
            yield panels
            for i, axes in enumerate(panels):
                letter = ascii_lowercase[i] if count <= 26 else i + 1
                title = axes.get_title(mpl.rcParams["axes.titlelocation"])
                axes.set_title(f"({letter}) {title}", gid=TITLE)
                if not axes.has_data():
                    axes.text(0.5, 0.5, "not measured", transform=axes.transAxes, ha="center", color=NEUTRAL)
            choices = [n for n in range(most, 0, -1) if not columns or columns % n == 0]
            least = PANEL_WIDTH + labels, height * 72 / RC["font.size"]
            self.figure.arrange(panels, self._entries(), choices, *least)

    def _status_of(self, run: str) -> str:
        return "" if self.runs.is_finished(run) else f" ({self.runs.reason(run)})"

    def _entries(self) -> dict[str, Line2D]:
        order = {label: i for i, label in enumerate(self.styles)}
        names = sorted(self.legend, key=lambda name: order.get(name, len(order)))
        shown = {
            escape_math(self.with_count(n)): Line2D([], [], **self.legend[n]) for n in names[:MANY_GROUPS]
        }
        if len(names) > MANY_GROUPS:
            shown[f"and {len(names) - MANY_GROUPS:,} more"] = Line2D([], [], linestyle="none")
        return shown | self.marks()
