"""The look of every figure: one colour and marker a model, in print sizes."""

from itertools import cycle, product
from typing import Any

import matplotlib as mpl
import pandas as pd

from equidyn.plots._labels import MODEL_ORDER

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
    """A model that is not one of equidyn's is grey."""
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
    """For layers or steps: dark to light, short of the yellow that white paper hides."""
    return mpl.colormaps["viridis"](0.85 * index / max(count - 1, 1))
