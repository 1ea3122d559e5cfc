"""The test scores of each group, seed by seed."""

import textwrap

from matplotlib.figure import Figure

from equidyn.plots._comparison import Comparison, Runs
from equidyn.plots._means import mean_of
from equidyn.plots._panels import BASELINES
from equidyn.plots._sheet import Sheet, as_text
from equidyn.plots._table import tested_splits

_NAMES = {"rmse": "RMSE", "mae": "MAE", "accuracy": "Accuracy"}


def scores(runs: Runs) -> Figure:
    """A row a group: a dot for each seed, their mean with its 95% interval, and the task's baseline."""
    sheet = Sheet(runs)
    splits = tested_splits(sheet.runs)
    shown = [(split, name) for name in _NAMES for split in splits if f"{split}/{name}" in sheet.runs.metrics]
    labels = [textwrap.fill(_with_losses(sheet.runs, label), 36) for label in sheet.runs.groups]
    height = 0.7 + len(labels) * (0.12 + 0.12 * max(label.count("\n") + 1 for label in labels))
    with sheet.panels(len(shown), min(len(shown), 2), height) as grid:
        for i, (axes, (split, name)) in enumerate(zip(grid, shown, strict=False)):
            metric = f"{split}/{name}"
            for row, label in enumerate(sheet.runs.groups):
                records = [sheet.runs.records[run] for run in sheet.runs.counted(label, metric)]
                if not records:
                    continue
                baseline = next((b for b in BASELINES if f"{split}/{b}_{name}" in records[0].metrics), None)
                points = [record.curve(metric, f"{split}/{baseline}_{name}")[-1:] for record in records]
                mean, style = mean_of(points), sheet.styles[label]
                axes.errorbar(mean.values, [row], xerr=mean.spread, capsize=2, markersize=4.5, **style)
                seeds = [point.values[0] for point in points], [row + 0.25] * len(points)
                axes.plot(*seeds, color=style["color"], **sheet.mark("one seed"))
                if baseline:
                    ends = mean.reference.repeat(2), [row - 0.5, row + 0.5]
                    axes.plot(*ends, color="#555555", **sheet.mark(BASELINES[baseline]))
            axes.set_yticks(range(len(labels)), [as_text(label) if i % 2 == 0 else "" for label in labels])
            axes.set(title=as_text(metric), xlabel=_NAMES[name], ylim=(len(labels) - 0.5, -0.5))
            axes.locator_params("x", nbins=4)
    return sheet.figure


def _with_losses(runs: Comparison, label: str) -> str:
    return f"{label} ({losses})" if (losses := runs.losses(label)) else label
