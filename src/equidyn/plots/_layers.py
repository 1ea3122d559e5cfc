"""Metrics layer by layer."""

import re
from collections.abc import Iterable

from matplotlib.figure import Figure

from equidyn.plots._comparison import Runs
from equidyn.plots._panels import Line, Panel, draw_lines
from equidyn.plots._sheet import Sheet, as_text, as_title
from equidyn.plots._style import ordered_colour

_MOST_IN_THE_LEGEND = 12


def layers(runs: Runs, *metrics: str) -> Figure:
    """One line a layer, with a row for each group of runs and a column for each metric.

    `metrics` are named as for the whole model, such as `"split/weight_share"`; by default, the norms.
    """
    metrics = metrics or ("norms/weight", "norms/gradient", "norms/update_relative")
    sheet = Sheet(runs)
    curves: dict[tuple[str, str], dict[str, str]] = {}
    for metric in metrics:
        for layer, name in layers_of(metric, sheet.runs.metrics).items():
            for label in sheet.styles:
                if sheet.runs.having(label, name):
                    curves.setdefault((label, metric), {})[layer] = name
    shown = sheet.fitting([label for label in sheet.styles if any((label, m) in curves for m in metrics)])
    names = sorted({layer for found in curves.values() for layer in found}, key=_naturally)
    colours = {layer: ordered_colour(i, len(names)) for i, layer in enumerate(names)}
    for layer in names[:: -(-len(names) // _MOST_IN_THE_LEGEND) or 1]:
        sheet.key[layer] = {"color": colours[layer]}

    with sheet.panels(
        len(shown) * len(metrics), len(metrics) if len(metrics) > 1 and shown else None
    ) as grid:
        for axes, (label, metric) in zip(grid, [(g, m) for g in shown for m in metrics], strict=False):
            lines = [
                Line(label, name, {"color": colours[layer], "marker": "."})
                for layer, name in curves.get((label, metric), {}).items()
            ]
            draw_lines(sheet, axes, Panel(metric, "", as_text(metric), "share" not in metric), lines)
            axes.set_title(as_title(sheet.with_count(label)))
            sheet.seeds.clear()
    return sheet.figure


def layers_of(metric: str, present: Iterable[str]) -> dict[str, str]:
    """Each layer that has `metric` of its own, with the name of that."""
    area, _, quantity = metric.rpartition("/")
    pattern = re.compile(f"{re.escape(area)}/(.*)/{re.escape(quantity)}")
    return {match[1]: name for name in present if (match := pattern.fullmatch(name))}


def _naturally(layer: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(8), layer)
