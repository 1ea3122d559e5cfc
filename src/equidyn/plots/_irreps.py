"""Which symmetry breaks: the surviving subgroup, and a line for each irreducible representation."""

import re
from itertools import product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from equidyn.errors import InputError
from equidyn.plots._comparison import Comparison, Runs
from equidyn.plots._grid import PanelGrid
from equidyn.plots._panels import Line, Panel, draw_lines
from equidyn.plots._style import NEUTRAL, Style, escape_math, model_styles

_BY_IRREP = {
    "weight_share": ("Weights", "Share"),
    "gradient_share": ("Gradient", "Share"),
    "eig_1": ("Top eigenvalue", r"$\lambda_1$"),
    "eig_min": ("Bottom eigenvalue", r"$\lambda_{\min}$"),
}


def irreps(runs: Runs, area: str = "irreps", layer: str | None = None) -> Figure:
    """The subgroup that survives, and the weights, gradient and curvature in each irrep, over training.

    Each group of runs has panels of its own. The weights' panel leaves out the trivial irrep, beside which
    the others would lie flat. Where the coupling is not near 0, the eigenvalues are not the whole Hessian's.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows. The first 12 groups are shown.
        area: The first part of the metrics' names: `"irreps"` or `"irreps_scaled"`.
        layer: The name of a convolution, to show in place of the whole model.
    """
    grid, scope = PanelGrid(runs), "" if layer is None else f"{layer}/"
    runs, order = grid.runs, f"{area}/{scope}subgroup_order"
    if layer is not None and order not in runs.metrics:
        known = _found(runs, rf"{re.escape(area)}/(.*)/subgroup_order")
        raise InputError(f"The runs have no {area} for the layer {layer!r}. Choose from: {known}.")
    labels = grid.truncate([label for label in grid.styles if runs.with_metric(label, order)])
    names = _found(runs, rf"{re.escape(area)}/([^/]+)/weight_share")
    styles = _styles(names)
    grid.legend |= styles
    quantities = [q for q in _BY_IRREP if any(f"{area}/{name}/{scope}{q}" in runs.metrics for name in names)]
    coupling = Panel(f"{area}/{scope}coupling", "Coupling", "Relative leakage", log=False)
    kinds = ["subgroup", *quantities, *(["coupling"] if coupling.metric in runs.metrics else [])]
    with grid.panels(len(labels) * len(kinds), len(kinds) if len(labels) > 1 else None) as panels:
        for axes, (label, kind) in zip(panels, product(labels, kinds), strict=False):
            if kind == "subgroup":
                _draw_subgroups(grid, axes, label, order, f"{area}/subgroup/{scope}")
            elif kind == "coupling":
                draw_lines(
                    grid, axes, coupling, [Line(label, coupling.metric, {"color": NEUTRAL, "marker": "."})]
                )
                axes.set_ylim(-0.04, 1.04)
            else:
                lines = [Line(label, f"{area}/{name}/{scope}{kind}", style) for name, style in styles.items()]
                lines = [line for line in lines if runs.with_metric(label, line.metric)]
                panel = Panel("", *_BY_IRREP[kind], log=kind == "eig_1")
                draw_lines(grid, axes, panel, lines[1:] if kind == "weight_share" else lines)
            grid.seeds.clear()
    return grid.figure


def _found(runs: Comparison, pattern: str) -> list[str]:
    return [match[1] for name in runs.metrics if (match := re.fullmatch(pattern, name))]


def _styles(names: list[str]) -> dict[str, Style]:
    """In the order of a character table. An odd irrep has the colour of its even partner, and is dashed."""
    names = sorted(names, key=lambda name: (name.endswith("u"), name))
    looks = model_styles(name.rstrip("gu") for name in names)
    return {
        name: looks[name.rstrip("gu")] | {"linestyle": "--" if name.endswith("u") else "-"} for name in names
    }


def _draw_subgroups(grid: PanelGrid, axes: Axes, label: str, order: str, prefix: str) -> None:
    """A line for each run, since names have no mean. Larger subgroups lie higher."""
    histories = []
    for table in (grid.runs.records[run].table(order) for run in grid.runs.with_metric(label, order)):
        flags = table.filter(regex=f"^{re.escape(prefix)}[^/]+$").eq(1)
        names = (
            flags[flags.any(axis=1)].idxmax(axis=1).str.removeprefix(prefix)
            if flags.size
            else table[:0][order]
        )
        histories.append((names.index, list(zip(table[order][names.index], names, strict=True))))
    rows = sorted({subgroup for _, history in histories for subgroup in history})
    draw_lines(grid, axes, Panel(order, escape_math(label), "Subgroup kept"), [])
    offsets = np.linspace(-0.15, 0.15, len(histories) + 2)[1:-1]  # so that runs that agree stay visible
    for offset, (steps, history) in zip(offsets, histories, strict=True):
        heights = [rows.index(subgroup) + offset for subgroup in history]
        axes.plot(steps, heights, color=NEUTRAL, marker=".")
    axes.set_yticks(range(len(rows)), [escape_math(name) for _, name in rows])
    axes.set_ylim(-0.5, max(len(rows), 1) - 0.5)
