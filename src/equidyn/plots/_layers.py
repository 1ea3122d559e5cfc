"""Metrics layer by layer."""

import re
from collections.abc import Iterable

import pandas as pd
from matplotlib.figure import Figure

from equidyn.plots._panels import Panel, draw_curve, finish
from equidyn.plots._sheet import Sheet, as_text
from equidyn.plots._style import ordered_colour

_MOST_IN_THE_LEGEND = 12


def layers(runs: pd.DataFrame, *metrics: str) -> Figure:
    """One line a layer, with a row for each run and a column for each metric.

    `metrics` are named as for the whole model, such as `"split/weight_share"`; by default, the norms.
    """
    metrics = metrics or ("norms/weight", "norms/gradient", "norms/update_relative")
    sheet, in_order = Sheet(runs), list(dict.fromkeys(runs["metric"]))
    curves: dict[tuple[str, str], dict[str, tuple[str, pd.DataFrame]]] = {}
    for metric in metrics:
        for layer, name in layers_of(metric, in_order).items():
            for run, table in sheet.having(name).items():
                curves.setdefault((run, metric), {})[layer] = name, table
    shown = [run for run in sheet.described.index if any((run, metric) in curves for metric in metrics)]
    names = sorted({layer for found in curves.values() for layer in found}, key=_naturally)
    colours = {layer: ordered_colour(i, len(names)) for i, layer in enumerate(names)}
    for layer in names[:: -(-len(names) // _MOST_IN_THE_LEGEND) or 1]:
        sheet.key[layer] = {"color": colours[layer]}

    with sheet.panels(
        len(shown) * len(metrics), len(metrics) if len(metrics) > 1 and shown else None
    ) as grid:
        for axes, (run, metric) in zip(grid, [(r, m) for r in shown for m in metrics], strict=False):
            title, drawn = as_text(sheet.described["title"][run]), []
            for layer, (name, table) in curves.get((run, metric), {}).items():
                style = {"color": colours[layer], "marker": "."}
                drawn += draw_curve(sheet, axes, table, Panel(name, title, metric), style)
            finish(sheet, axes, Panel(metric, title, as_text(metric), log="share" not in metric), drawn)
    return sheet.figure


def layers_of(metric: str, present: Iterable[str]) -> dict[str, str]:
    """Each layer that has `metric` of its own, with the name of that."""
    area, _, quantity = metric.rpartition("/")
    pattern = re.compile(f"{re.escape(area)}/(.*)/{re.escape(quantity)}")
    return {match[1]: name for name in present if (match := pattern.fullmatch(name))}


def _naturally(layer: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(8), layer)
