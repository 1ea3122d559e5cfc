"""A page-wide figure of lettered panels, with one legend below them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from string import ascii_lowercase
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from equidyn.plots._labels import describe_runs
from equidyn.plots._series import as_series, by_step
from equidyn.plots._style import MARKS, RC, line_styles

_PAGE_WIDTH = 7.0  # inches: the text width of a two-column paper


class Sheet:
    """Knows each run's label, style and values. `key` collects what the legend explains."""

    def __init__(self, runs: pd.DataFrame) -> None:
        runs = as_series(runs)
        self.described = describe_runs(runs)
        self.styles = line_styles(self.described)
        self.metrics, self.last_step = set(runs["metric"]), runs["step"].max()
        self._rows = dict(iter(runs.groupby("run")))
        self._tables = {run: by_step(rows) for run, rows in self._rows.items()}
        self.key: dict[str, dict[str, Any]] = {}
        self.figure = Figure(layout="constrained", dpi=RC["figure.dpi"])
        self._marks: set[str] = set()

    def having(self, metric: str) -> dict[str, pd.DataFrame]:
        """For each run with `metric`, its values at the steps where that was measured."""
        found = {}
        for run in self.described.index:
            rows = self._rows[run]
            if steps := sorted(set(rows["step"][rows["metric"] == metric])):
                found[run] = self._tables[run].loc[steps]
        return found

    def style_of(self, run: str) -> dict[str, Any]:
        label = self.described["label"][run]
        return self.key.setdefault(label, self.styles[label])

    def mark(self, name: str) -> dict[str, Any]:
        """The style of a special point or line, which the legend then explains."""
        self._marks.add(name)
        return MARKS[name]

    @contextmanager
    def panels(self, count: int, columns: int | None = None) -> Iterator[list[Axes]]:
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
            self.figure.set_size_inches(_PAGE_WIDTH, 2.0 * rows + 0.1 + 0.18 * self._add_legend())

    def _add_legend(self) -> int:
        """Returns its number of rows."""
        order = {label: i for i, label in enumerate(self.styles)}
        key = dict(sorted(self.key.items(), key=lambda entry: order.get(entry[0], len(order))))
        key |= {name: {"color": "#555555", **MARKS[name]} for name in sorted(self._marks)}
        if not key:
            return 0
        columns = max(1, min(6, int(105 / (8 + max(map(len, key))))))
        handles = [Line2D([], [], **style) for style in key.values()]
        self.figure.legend(
            handles, list(map(as_text, key)), loc="outside lower center", ncols=columns, columnspacing=1.4
        )
        return math.ceil(len(key) / columns)


def as_text(name: str) -> str:
    return name.replace("$", r"\$")
