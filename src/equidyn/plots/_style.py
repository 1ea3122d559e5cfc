"""The look of every figure: one colour and marker a model, in print sizes."""

from itertools import cycle
from typing import Any

import matplotlib as mpl
import pandas as pd

from equidyn.plots._labels import MODEL_ORDER

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
_COLOURS = ("#000000", "#0072B2", "#56B4E9", "#D55E00", "#E69F00", "#009E73")
_MARKERS = ("o", "s", "D", "^", "P", "X")
_OTHER_COLOURS = ("#CC79A7", "#777777", "#882255", "#999933")
_DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (1, 3)), (0, (8, 3)))

_THIN_DASHES = {"linestyle": "--", "linewidth": 0.7}
MARKS: dict[str, dict[str, Any]] = {
    "not converged": {"marker": "o", "markerfacecolor": "white", "markersize": 5.5, "linestyle": "none"},
    "lower bound": {"marker": r"$\uparrow$", "markersize": 7, "markeredgewidth": 0.3, "linestyle": "none"},
    **dict.fromkeys(("floor of the grid", "threshold", "a random vector's share", "held out"), _THIN_DASHES),
}

RC: Any = {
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


def line_styles(described: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """By label. Variants of one model share its colour, and differ in their dashes."""
    other_colours = cycle(_OTHER_COLOURS)
    styles = {}
    for model, variants in described.groupby("model", sort=False, dropna=False):
        known = MODEL_ORDER.index(model) if model in MODEL_ORDER else None
        colour, marker = (next(other_colours), "*") if known is None else (_COLOURS[known], _MARKERS[known])
        for label, dashes in zip(variants["label"].unique(), cycle(_DASHES)):
            styles[label] = {"color": colour, "marker": marker, "linestyle": dashes}
    return styles


def ordered_colour(index: int, count: int) -> Any:
    """For layers or steps: dark to light, short of the yellow that white paper hides."""
    return mpl.colormaps["viridis"](0.85 * index / max(count - 1, 1))
