"""The layers' terms in the Lie derivative of the output, over depth."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from equidyn.errors import InputError, check_choice
from equidyn.plots._comparison import Runs
from equidyn.plots._grid import PanelGrid
from equidyn.plots._style import Style, escape_math

_MOTIONS = ("rotation", "translation", "scale")
_MAX_NAMED = 3  # lines whose largest layer is named
_NAME_LENGTH = 30
_NAME_ROOM = 5  # ems by which a panel is wider than others, to hold such a name


def attribution(runs: "Runs | Mapping[str, Any]", *motions: str) -> Figure:
    """Where in depth the output's Lie derivative arises, at the last measured step, one line a run.

    For each motion, one panel has the running sum of the layers' signed shares, which ends at 100%. It names
    the layer with the largest share. The other has the norm of each layer's term over that of their sum.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows. Or the metrics that
            `probes.LieAttribution` gives, or a dict of those by the models' names.
        *motions: Which of `"rotation"`, `"translation"` and `"scale"`. By default, all that were measured.
    """
    for motion in motions:
        check_choice("motion", motion, _MOTIONS)
    grid = PanelGrid(_as_table(runs) if isinstance(runs, Mapping) else runs)
    motions = motions or tuple(m for m in _MOTIONS if f"attribution/{m}/total" in grid.runs.metrics)
    motions = motions or _MOTIONS[:1]
    with grid.panels(2 * len(motions), columns=2, height=1.7, labels=_NAME_ROOM) as panels:
        for motion, shares, norms in zip(motions, panels[::2], panels[1::2], strict=True):
            tables = grid.with_metric(f"attribution/{motion}/total")
            for place, (run, table) in enumerate(tables.items()):
                layers, style = _layers(table.iloc[-1], motion), grid.style_of(run)
                _draw(shares, norms, layers, style)
                if len(tables) <= _MAX_NAMED:
                    _name_largest(shares, layers["share"], style["color"], len(tables) - 1 - place)
            depth = {"xlabel": "Depth, as a fraction of the layers", "xlim": (-0.03, 1.03)}
            shares.set(title=f"{motion.capitalize()}: shares", ylabel="Share up to this layer", **depth)
            shares.yaxis.set_major_formatter(PercentFormatter(1))
            norms.set(title=f"{motion.capitalize()}: norms", ylabel="Norm / total", **depth)
            norms.set_ylim(bottom=0)
    return grid.figure


def _as_table(given: Mapping[str, Any]) -> pd.DataFrame:
    are_named = [isinstance(value, Mapping) for value in given.values()]
    if not are_named or any(are_named) != all(are_named):
        raise InputError("Pass the metrics of LieAttribution, or a dict of them by name: {'ViT': metrics}.")
    named = given if all(are_named) else {"model": given}
    rows = [(run, 0, *item) for run, metrics in named.items() for item in metrics.items()]
    return pd.DataFrame(rows, columns=["run", "step", "metric", "value"]).astype({"value": float})


def _layers(values: pd.Series, motion: str) -> pd.DataFrame:
    """A row for each layer in the order of the calls, with its `share` and its relative `norm`."""
    area, values = f"attribution/{motion}", values.dropna()
    depths = {m[1]: values[m[0]] for name in values.index if (m := re.fullmatch(f"{area}/(.*)/depth", name))}
    names = sorted(depths, key=depths.__getitem__)
    layers = pd.DataFrame(
        {
            part: values.reindex([f"{area}/{name}/{part}" for name in names]).to_numpy()
            for part in ("share", "norm")
        },
        index=names,
    )
    # Without shares the total is rounding, and so is a ratio to it.
    return layers.assign(norm=layers["norm"].where(layers["share"].notna()) / values.get(f"{area}/total"))


def _draw(shares: Axes, norms: Axes, layers: pd.DataFrame, style: Style) -> None:
    depth = np.linspace(0, 1, len(layers) + 1)
    steps: Style = style | {"marker": "none", "drawstyle": "steps-post"}
    points: Style = style | {"linestyle": "none", "markersize": 2}
    if layers["share"].notna().any():
        running = np.r_[0, layers["share"].cumsum()]
        shares.plot(depth, running, **steps)
    if layers["norm"].notna().any():
        norms.vlines(depth[1:], 0, layers["norm"], color=style["color"], alpha=0.4, linewidth=0.6)
        norms.plot(depth[1:], layers["norm"], **points)


def _name_largest(axes: Axes, shares: pd.Series, colour: Any, line: int) -> None:
    """In the lower right corner, which a running sum that ends at 100% leaves free."""
    if shares.notna().any():
        name = shares.abs().idxmax()
        tail = name[-_NAME_LENGTH:]
        shown = name if name == tail else "..." + (tail.partition(".")[2] or tail)
        axes.annotate(
            escape_math(f"{shown}: {shares[name]:.0%}"),
            (1, 0),
            (-0.3, 0.6 + 1.3 * line),
            xycoords="axes fraction",
            textcoords="offset fontsize",
            ha="right",
            color=colour,
            fontsize="small",
            in_layout=False,
        )
