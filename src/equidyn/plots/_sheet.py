"""A page-wide figure of lettered panels, with one legend below them."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from string import ascii_lowercase
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from equidyn.plots._comparison import Runs, compare
from equidyn.plots._style import MARKS, RC, line_styles

_PAGE_WIDTH = 7.0  # inches: the text width of a two-column paper
_MOST_ROWS = 12  # of a figure with panels for each group


class Sheet:
    """Knows each group's style. `key` collects what the legend explains, and `seeds` each line's count."""

    def __init__(self, runs: Runs) -> None:
        self.runs = compare(runs)
        self.styles = line_styles(self.runs.described)
        self.key: dict[str, dict[str, Any]] = {}
        self.seeds: dict[str, set[int]] = defaultdict(set)
        self.figure = Figure(layout="constrained", dpi=RC["figure.dpi"])
        self._marks: set[str] = set()

    def having(self, metric: str, most: int | None = None) -> dict[str, pd.DataFrame]:
        """For the runs of each group that count, up to `most`, their values where `metric` was measured.

        A group without a finished run shows its others, and `style_of` and `title_of` then say so.
        """
        groups = (self.runs.counted(name, metric) or self.runs.having(name, metric) for name in self.styles)
        return {run: self.runs.records[run].table(metric) for group in groups for run in group[:most]}

    def style_of(self, run: str) -> dict[str, Any]:
        label = self.runs.described["label"][run]
        return self.key.setdefault(label + self._status_of(run), self.styles[label])

    def title_of(self, run: str) -> str:
        return as_title(self.runs.described["title"][run] + self._status_of(run))

    def fitting(self, entries: list[Any], columns: int = 1) -> list[Any]:
        """As many of `entries` as fill a page or two. The figure says if there are more."""
        if len(entries) > (most := _MOST_ROWS * columns):
            note = f"The first {most} of {len(entries)}. Select fewer runs to see the others."
            self.figure.suptitle(note, fontsize=RC["font.size"])
        return entries[:most]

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
        names = sorted(self.key, key=lambda name: order.get(name, len(order)))
        key = {textwrap.fill(self.with_count(name), 110): self.key[name] for name in names}
        key |= {name: {"color": "#555555", **MARKS[name]} for name in sorted(self._marks)}
        if not key:
            return 0
        columns = max(1, min(6, int(105 / (8 + max(map(len, key))))))
        handles = [Line2D([], [], **style) for style in key.values()]
        self.figure.legend(
            handles, list(map(as_text, key)), loc="outside lower center", ncols=columns, columnspacing=1.4
        )
        return math.ceil(len(key) / columns) + sum(name.count("\n") for name in key)


def as_title(name: str) -> str:
    return as_text(textwrap.fill(name, 34))


def as_text(name: str) -> str:
    """Matplotlib reads what lies between two dollar signs as a formula."""
    return name.replace("$", r"\$")
