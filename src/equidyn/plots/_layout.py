"""A figure of panels that lays itself out again whenever its width changes."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.cbook import is_math_text
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.text import Text

from equidyn.plots._style import is_set, page_width

TITLE = "title"
"""The `gid` of a panel's title, by which it is found again."""

# Lengths are in ems, which are multiples of the font's size.
PANEL_WIDTH = 14.5  # the least that a panel needs
_MARGIN = 5.0  # beside or below a panel's axes, for its ticks and label
_LINE = 1.25  # of text
_LEGEND_COLUMNS, _COLUMN_SPACING = 6, 1.4
_LEGEND_KEYS = ("legend.", "font.", "text.", "lines.", "axes.")
_DOLLAR = "\ue000"  # stands for an escaped dollar sign, so that no line ends within one


class PanelFigure(Figure):
    """A figure whose panels, titles and legend fit its width.

    `set_figwidth` also adapts the height, and `set_size_inches` keeps the one that it is given.

    Attributes:
        curves: The panels of metrics against the step that it shows, which a report makes interactive.
    """

    def __init__(self) -> None:
        self._panels: Sequence[Axes] = ()
        self._wrapped: dict[Text, tuple[str, str]] = {}  # what each text was before wrapping, and after
        self.curves: Sequence[Any] = ()
        super().__init__(layout=_Layout())

    def arrange(
        self,
        panels: Sequence[Axes],
        legend: Mapping[str, Line2D],
        columns: Sequence[int],
        panel_width: float,
        panel_height: float,
    ) -> None:
        """Lay out the finished `panels` at the page's width, with `legend` below them.

        Args:
            columns: The numbers of columns to try, in order, until each panel is `panel_width` ems wide.
            panel_height: In ems.
        """
        self._panels, self._columns, self._panel_size = panels, columns, (panel_width, panel_height)
        self._em = mpl.rcParams["font.size"] / 72
        # Any later layout is outside the present style's context.
        self._rc: Any = {key: mpl.rcParams[key] for key in mpl.rcParams if key.startswith(_LEGEND_KEYS)}
        self._handles = list(legend.values())
        self._legend = self.legend(self._handles, list(legend)) if legend else None
        self.set_figwidth(page_width())
        if len(panels) == 1 and is_set("figure.figsize"):
            self.set_size_inches(mpl.rcParams["figure.figsize"])

    def set_figwidth(self, val: float, forward: bool = True) -> None:
        super().set_size_inches(val, self._fit(val) if self._panels else self.get_figheight(), forward)

    def set_size_inches(self, w: Any, h: Any = None, forward: bool = True) -> None:
        before = self.get_figwidth()
        super().set_size_inches(w, h, forward)
        if self._panels and self.get_figwidth() != before:
            self._fit(self.get_figwidth())

    def _fit(self, width: float) -> float:
        """Arrange everything for `width` inches. Returns the height that it needs."""
        em, (least, height) = self._em, self._panel_size
        columns = next((n for n in self._columns if n * least * em <= width), 1)
        rows = math.ceil(len(self._panels) / columns)
        if least == PANEL_WIDTH:  # otherwise it has a row for each label
            height = min(height, max(0.95 * width / columns / em, PANEL_WIDTH))
        grid, inside = (
            self.add_gridspec(rows, columns),
            width / columns - (least - PANEL_WIDTH + _MARGIN) * em,
        )
        extra = [0] * rows
        for i, axes in enumerate(self._panels):
            axes.set_subplotspec(grid[i])
            extra[i // columns] = max(extra[i // columns], self._wrap_across(axes, inside))
            self._wrap(axes.yaxis.label, (height - 3) * em)
        headings = [text for text in self.texts if text.get_text()]
        lines = sum(extra) + sum(self._wrap(text, width - 2 * em) for text in headings)
        with mpl.rc_context(self._rc):
            return (rows * height + 1 + _LINE * lines) * em + self._fit_legend(width - 1.5 * em)

    def wrap_to_axes(self) -> bool:
        """Wrap the titles to the room that the layout has left them. Returns whether their lines changed."""
        if not self._panels:
            return False
        places = [axes.get_position(original=True) for axes in self._panels]
        overhang = max(1 - max(place.x1 for place in places) - 0.01, 0)
        before = [text.get_text().count("\n") for text in self._wrapped]
        for axes, place in zip(self._panels, places, strict=True):
            self._wrap_across(axes, (place.width + overhang) * self.get_figwidth())
        return before != [text.get_text().count("\n") for text in self._wrapped]

    def _wrap_across(self, axes: Axes, inches: float) -> int:
        """Wrap the title and the x axis's label. Returns how many lines that adds."""
        titles = [text for text in axes.get_children() if text.get_gid() == TITLE]
        return sum(self._wrap(text, inches) - 1 for text in (*titles, axes.xaxis.label))

    def _wrap(self, text: Any, inches: float) -> int:
        """Returns its number of lines. A text that the user has changed is wrapped as it is now."""
        whole, shown = self._wrapped.get(text, ("", None))
        whole = whole if shown == text.get_text() else text.get_text()
        text.set_text(shown := wrapped(whole, text.get_fontproperties(), inches, text.get_usetex()))
        self._wrapped[text] = whole, shown
        return shown.count("\n") + 1

    def _fit_legend(self, inches: float) -> float:
        """Replace the legend by one with as many columns as fit. Returns its height."""
        if self._legend not in self.legends:
            return 0
        texts, font = self._legend.get_texts(), self._legend.prop
        em, rc = font.get_size_in_points() / 72, mpl.rcParams
        handle = (rc["legend.handlelength"] + rc["legend.handletextpad"]) * em
        inches -= 2 * rc["legend.borderpad"] * em
        lines = [self._wrap(text, inches - handle) for text in texts]
        widths = [handle + _width(text.get_text(), font) + _COLUMN_SPACING * em for text in texts]
        totals = {
            n: sum(map(max, np.array_split(widths, n)))
            for n in range(1, min(len(texts), _LEGEND_COLUMNS) + 1)
        }
        columns = max((n for n, total in totals.items() if total - _COLUMN_SPACING * em <= inches), default=1)
        self._legend.remove()
        names = [text.get_text() for text in texts]
        self._legend = self.legend(
            self._handles, names, loc="outside lower center", ncols=columns, columnspacing=_COLUMN_SPACING
        )
        for old, new in zip(texts, self._legend.get_texts(), strict=True):
            self._wrapped[new] = self._wrapped.pop(old)
        rows = math.ceil(len(texts) / columns)
        return (rows * (1.05 + rc["legend.labelspacing"]) + _LINE * (sum(lines) - len(texts)) + 0.5) * em


class _Layout(ConstrainedLayoutEngine):
    """The constrained layout lets a title run past its axes, whose width is known only afterwards."""

    def execute(self, fig: Any) -> None:
        super().execute(fig)
        if fig.wrap_to_axes():
            super().execute(fig)


def wrapped(text: str, font: FontProperties, inches: float, is_tex: bool) -> str:
    """`text` in lines of at most `inches`. A line with a formula is left whole, as are TeX's words."""
    return "\n".join(_wrapped_line(line, font, inches, is_tex) for line in text.split("\n"))


def _wrapped_line(line: str, font: FontProperties, inches: float, is_tex: bool) -> str:
    if is_math_text(line) or (width := _width(line, font)) <= inches:
        return line
    protected = line.replace(r"\$", _DOLLAR)
    for length in range(max(math.ceil(len(line) * inches / width) + 2, 8), 7, -1):
        line = textwrap.fill(protected, length, break_long_words=not is_tex).replace(_DOLLAR, r"\$")
        if _width(line, font) <= inches:
            break
    return line


def _width(text: str, font: FontProperties) -> float:
    """In inches."""
    return max(_line_width(line, font.copy()) for line in text.split("\n"))


@lru_cache(maxsize=4096)
def _line_width(line: str, font: FontProperties) -> float:
    dpi = 300
    return float(RendererAgg(1, 1, dpi).get_text_width_height_descent(line, font, False)[0] / dpi)
