"""How figures look: whose rcParams apply, each model's colour, the special marks, and plain text."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import cycle, product
from typing import Any

import matplotlib as mpl
import pandas as pd

from equidyn.plots._comparison import MODEL_ORDER
from equidyn.plots._tables import as_latex

Style = dict[str, Any]
"""Keyword arguments of `Axes.plot`."""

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
"""The style of a user who has chosen none."""

_LOOKS = ("font.", "text.", "mathtext.", "axes.", "grid.", "xtick.", "ytick.", "lines.", "legend.")


def is_set(key: str) -> bool:
    """Whether the user has set this entry of rcParams."""
    ours, default = (params[key] for params in (mpl.rcParams, mpl.rcParamsDefault))  # type: ignore[index]
    # A paper's 10 points are also the default. Only a size that nobody has set is the default's own object.
    return ours is not default if key == "font.size" else bool(ours != default)


def styled() -> AbstractContextManager[None]:
    """A context with the user's rcParams, which `RC` completes only if they say nothing of how a plot looks.

    Setting by setting, a user's `axes.grid: False` could not be told from Matplotlib's default.
    """
    has_style = any(is_set(key) for key in mpl.rcParams if key.startswith(_LOOKS))
    keys = ("savefig.dpi", "pdf.fonttype") if has_style else RC
    return mpl.rc_context({key: RC[key] for key in keys if not is_set(key)})  # type: ignore[misc]


def page_width() -> float:
    """In inches: that of `figure.figsize` if the user has set it, or else the text width of a paper."""
    return float(mpl.rcParams["figure.figsize"][0]) if is_set("figure.figsize") else 7.0


def escape_math(name: str) -> str:
    """`name`, such that Matplotlib prints it as it is. It would read `$x$` as a formula."""
    if mpl.rcParams["text.usetex"]:
        return "\n".join(map(as_latex, name.split("\n")))
    return name.replace("$", r"\$") if mpl.rcParams["text.parse_math"] else name


# Okabe and Ito's palette, which readers with any common colour blindness can tell apart, then Paul Tol's.
_COLOURS = ("#000000", "#0072B2", "#56B4E9", "#D55E00", "#E69F00", "#009E73", "#CC79A7", "#332288", "#882255")
_MARKERS = ("o", "s", "D", "^", "P", "X", "v", "<", ">")
_OTHER_COLOURS = ("#4477AA", "#EE6677", "#228833", "#AA3377", "#999933", "#44AA99", "#777777")
_OTHER_MARKERS = ("p", "h", "d", "*", "1")
_DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (1, 3)), (0, (8, 3)))


def model_styles(models: Iterable[str]) -> dict[str, Style]:
    """The colour and marker of each model. equidyn's have their own, and others take theirs in turn.

    If the user has set `axes.prop_cycle`, its colours are used, and none twice while another is free.
    """
    models = list(dict.fromkeys(models))
    ours = {model: MODEL_ORDER.index(model) for model in models if model in MODEL_ORDER}
    others = zip(cycle(_OTHER_COLOURS), cycle(_OTHER_MARKERS))
    looks = {m: (_COLOURS[ours[m]], _MARKERS[ours[m]]) if m in ours else next(others) for m in models}
    styles = {model: {"color": colour, "marker": marker} for model, (colour, marker) in looks.items()}
    if is_set("axes.prop_cycle") and (palette := mpl.rcParams["axes.prop_cycle"].by_key().get("color")):
        free = list[int]()
        for model in sorted(models, key=lambda model: ours.get(model, len(MODEL_ORDER))):
            free = free or list(range(len(palette)))
            free.remove(place := ours[model] if ours.get(model) in free else free[0])
            styles[model]["color"] = palette[place]
    return styles


def model_style(model: str) -> Style:
    """The colour and marker of one model, as keyword arguments of `Axes.plot`."""
    return model_styles([model])[model]


def line_styles(described: pd.DataFrame) -> dict[str, Style]:
    """By label. Variants of one model share its colour, and differ in their dashes."""
    looks, styles = model_styles(described["original"]), {}
    for model, variants in described.groupby("original", sort=False):
        marker = looks[model]["marker"]
        markers = [marker, *(other for other in _MARKERS if other != marker)]  # once the dashes run out
        for label, (shape, dashes) in zip(variants["label"].unique(), cycle(product(markers, _DASHES))):
            styles[label] = {"color": looks[model]["color"], "marker": shape, "linestyle": dashes}
    return styles


def ordered_colour(index: int, count: int) -> Any:
    """The colour of layer or step `index` of `count`: the colour map, without its faint end."""
    return mpl.colormaps[mpl.rcParams["image.cmap"]](0.85 * index / max(count - 1, 1))


NEUTRAL = "#666666"
"""The colour of what belongs to no model. It shows on white and on black."""

INTERVAL, STANDARD_ERROR = "95% interval over seeds", "one standard error"
SEEDS, OUTSIDE = "single seeds", "one run, outside the mean"
STEPS, MEDIAN = "single steps", "running median"
AUDIT, LARGE_AUDIT = "audit", "audit on a larger set"

_POINT = {"linestyle": "none"}
_HOLLOW = {"markerfacecolor": "white", "linestyle": "none"}
_THIN = {"marker": "none", "linewidth": 0.5, "alpha": 0.6}
_BAND = {"linewidth": 6, "alpha": 0.2}
_THIN_DASHES = {"linestyle": "--", "linewidth": 0.7}
MARKS: dict[str, Style] = {
    "not converged": {"marker": "o", "markersize": 5.5, **_HOLLOW},
    "lower bound": {"marker": r"$\uparrow$", "markersize": 7, "markeredgewidth": 0.3, **_POINT},
    "diverged": {"marker": "x", "markersize": 6, "markeredgewidth": 1.3, **_POINT},
    "failed": {"marker": "+", "markersize": 7.5, "markeredgewidth": 1.3, **_POINT},
    "unfinished": {"marker": "s", "markersize": 4.5, **_HOLLOW},
    "repeated": {"marker": "D", "markersize": 4, **_HOLLOW},
    "one seed": {"marker": ".", "markersize": 3, "alpha": 0.6, **_POINT},
    STEPS: {"marker": ".", "markersize": 3, "markeredgewidth": 0, "alpha": 0.45, **_POINT},
    MEDIAN: {"marker": "none"},
    AUDIT: {"marker": "o", "markersize": 5, "markeredgecolor": "white", "markeredgewidth": 0.6, **_POINT},
    LARGE_AUDIT: {"marker": "v", "markersize": 4.5, "markeredgewidth": 0.8, **_HOLLOW},
    **dict.fromkeys((SEEDS, OUTSIDE), _THIN),
    **dict.fromkeys((INTERVAL, STANDARD_ERROR), _BAND),
    **dict.fromkeys(("repeating the last frame", "interpolation"), _THIN_DASHES),
    **dict.fromkeys(("floor of the grid", "floor of grid and rounding"), _THIN_DASHES),
    **dict.fromkeys(("threshold", "a random vector's share", "held out"), _THIN_DASHES),
}
"""The style of each special point or line, by its entry in the legend."""
