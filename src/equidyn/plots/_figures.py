"""Figures of metrics over training, and of test scores."""

import re
import textwrap
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from equidyn.plots._comparison import FORMS, Comparison, Runs, centred_or_relative, compare
from equidyn.plots._curves import mean_of
from equidyn.plots._grid import PanelGrid
from equidyn.plots._meanings import is_detail, is_score, value_range
from equidyn.plots._panels import BASELINES, Line, draw, draw_lines
from equidyn.plots._strokes import FEWEST_FOR_BAND, Panel
from equidyn.plots._style import NEUTRAL, escape_math, ordered_colour
from equidyn.plots._tables import own_metrics, tested_splits
from equidyn.plots._tracked import UPDATE, edge_panels, main_tracked_panels, tracked_areas, tracked_panels

_TRAIN_LOSS = Panel("train/loss", "Training loss", "Loss")
_VAL_LOSS = Panel("val/loss", "Validation loss", "Loss")
_TOP_EIGENVALUE = Panel("hessian/eig_1", "Top Hessian eigenvalue", r"$\lambda_1$")
_WORST_SHARPNESS = Panel("sharpness/worst", "Worst-case sharpness", "Rise in loss")
_NOISE_SCALE = Panel("noise/scale", "Gradient noise scale", r"$\mathrm{tr}\,\Sigma\;/\;\|G\|^2$")
_SYMMETRY = re.compile(r"(.*/)?(equivariance|split\w*)/")


def _error_panels(
    runs: Comparison,
    name: str = "error",
    title: str = "Equivariance error",
    axis_label: str = "Error / output {}",
) -> list[Panel]:
    """The centred form, the relative one, or both. `axis_label` has a place for the denominator."""
    panels = []
    for metric in centred_or_relative(runs, f"equivariance/{name}_centred"):
        form = metric.rpartition("_")[2]
        denominator, floor = FORMS[form]
        reference = (f"equivariance/{name}_floor_{form}", floor)
        panels.append(Panel(metric, title, axis_label.format(denominator), reference=reference))
    return panels


def _equivariance_panels(runs: Comparison) -> list[Panel]:
    return [
        *_error_panels(runs),
        *_error_panels(runs, "error_on_grid", "Equivariance on the grid"),
        *_error_panels(runs, "rotation_error", "Error at any angle"),
        *_error_panels(runs, "lie", "Lie derivative, rotation", "Norm / output {}"),
        *_error_panels(runs, "lie_translation", "Lie derivative, translation", "Norm / output {}"),
        *_error_panels(runs, "lie_scale", "Lie derivative, scale", "Norm / output {}"),
        *_error_panels(runs, "loss", "Non-equivariant loss", "Share of the loss"),
        Panel("equivariance/error", "Absolute error", r"Mean $\|f(gx) - gf(x)\|$"),
    ]


def _symmetry_panels(runs: Comparison) -> list[Panel]:
    """The fewest panels, by preference, that show something of each run whose symmetry was measured."""
    others = [name for name in runs.metrics if _SYMMETRY.match(name) and not is_detail(name, runs.metrics)]
    others = others or [name for name in runs.metrics if re.fullmatch(r"irreps\w*/[^/]+/weight_share", name)]
    others.sort(key=lambda name: ("_floor" in name, not name.endswith(("_centred", "weight_share"))))
    shown, covered = list[Panel](), set[str]()
    for panel in (*_equivariance_panels(runs), *map(plain_panel, others)):
        if (having := runs.with_values(panel.metric)) - covered:
            shown.append(panel)
            covered |= having
    return shown


def plain_panel(metric: str) -> Panel:
    """A panel for a metric of which only the name is known."""
    return Panel(metric, escape_math(metric), "Value", log=not is_score(metric), is_plain=True)


def panel_of(runs: Comparison, metric: str) -> Panel:
    """How to draw `metric`: with its audits or its threshold, if it has any."""
    tracking = [panel for area in tracked_areas(runs.metrics) for panel in tracked_panels(area)]
    known = *tracking, *UPDATE, _EIGENVALUE, _RATIO
    return next((panel for panel in known if panel.metric == metric), plain_panel(metric))


def overview(runs: Runs) -> Figure:
    """Loss, curvature, worst-case sharpness, gradient noise scale, and whatever was measured of symmetry.

    Tracked curvature is shown with its audits and their disagreement. Runs without `train/loss` or `val/loss`
    show their own metrics with "loss" in the name.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows.

    Examples:
        >>> import pandas as pd
        >>> from equidyn import plots
        >>> runs = pd.DataFrame({"run": "mine", "step": [0, 10], "metric": "val/loss", "value": [2.0, 0.5]})
        >>> figure = plots.overview(runs)
        >>> [axes.get_title("left") for axes in figure.axes]
        ['(a) Validation loss']
    """
    runs = compare(runs)
    probes = _TOP_EIGENVALUE, UPDATE[1], _WORST_SHARPNESS, _NOISE_SCALE, *_symmetry_panels(runs)
    tracking = main_tracked_panels(runs.metrics)
    panels = [panel for panel in (*_loss_panels(runs), *tracking, *probes) if panel.metric in runs.metrics]
    return draw(runs, panels or [*map(plain_panel, own_metrics(runs)[:6])] or [_TRAIN_LOSS])


def _loss_panels(runs: Comparison) -> list[Panel]:
    has_ours = runs.with_values("train/loss") | runs.with_values("val/loss")
    own = [name for name in own_metrics(runs) if "loss" in name.lower() and runs.with_values(name) - has_ours]
    return [_TRAIN_LOSS, _VAL_LOSS, *(replace(plain_panel(name), axis_label="Loss") for name in own[:4])]


def loss(runs: Runs) -> Figure:
    """Training and validation loss, and the validation accuracy, RMSE or MAE.

    A dashed line is the task's baseline: repeating the last frame, or interpolation.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows.
    """
    runs = compare(runs)
    panels = [*_loss_panels(runs), Panel("val/accuracy", "Validation accuracy", "Accuracy", log=False)]
    for score in ("rmse", "mae"):
        baselines = ((f"val/{name}_{score}", mark) for name, mark in BASELINES.items())
        reference = next((pair for pair in baselines if pair[0] in runs.metrics), None)
        panels.append(Panel(f"val/{score}", "Validation error", score.upper(), reference=reference))
    return draw(runs, panels)


def curvature(runs: Runs, area: str = "hessian") -> Figure:
    """Eigenvalues and the trace of the Hessian, or of another curvature matrix, over training.

    The panels show the first, second and last of the top eigenvalues, the bottom one, the trace, the share of
    the gradient in the top eigenspace, and the mean and standard deviation of single batches' top eigenvalue.
    A hollow circle marks a value whose solver did not converge.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows.
        area: The first part of the metrics' names, such as `"gauss_newton"` or `"filter"`.
    """
    runs, k, title = compare(runs), 1, f"Top, {escape_math(area)}"
    while f"{area}/eig_{k + 1}" in runs.metrics:
        k += 1
    top = _TOP_EIGENVALUE if area == "hessian" else Panel(f"{area}/eig_1", title, r"$\lambda_1$")
    lower = [Panel(f"{area}/eig_{i}", f"Eigenvalue {i}", rf"$\lambda_{{{i}}}$") for i in sorted({2, k} - {1})]
    others = [
        Panel(f"{area}/eig_min", "Bottom eigenvalue", r"$\lambda_{\min}$"),
        Panel(f"{area}/trace", "Trace", "Sum of eigenvalues"),
        Panel(f"{area}/gradient_share", "Gradient in the top space", "Share of squared norm", log=False),
        Panel(f"{area}_batches/eig_1_mean", "Top eigenvalue of a batch", r"Mean $\lambda_1$"),
        Panel(f"{area}_batches/eig_1_std", "Its spread over batches", "Standard deviation"),
    ]
    return draw(runs, [top, *lower, *others])


def sharpness(runs: Runs) -> Figure:
    """Random, worst-case, adaptive and batch sharpness over training.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows.
    """
    random = Panel("sharpness/random", "Random sharpness", "Mean change in loss")
    adaptive = Panel("sharpness/adaptive", "Adaptive sharpness", "Rise in loss")
    batch = Panel("sharpness/batch", "Batch sharpness", r"Mean $g^\top H g\;/\;\|g\|^2$")
    return draw(runs, [random, _WORST_SHARPNESS, adaptive, batch])


def noise(runs: Runs) -> Figure:
    """The gradient noise scale tr Σ / |G|², its two terms, its Hessian-weighted form and Σ's top eigenvalue.

    G is the mean gradient and Σ the covariance of the examples' gradients. An arrow marks a lower bound,
    where G cannot be told from zero.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows.
    """
    held_out = ("noise/eig_1_held_out", "held out")
    panels = [
        _NOISE_SCALE,
        Panel("noise/trace", "Gradient variance", r"$\mathrm{tr}\,\Sigma$"),
        Panel("noise/grad_sq", "Squared gradient", r"$\|G\|^2$"),
        Panel("noise/hessian_scale", "Hessian-weighted scale", r"$\mathrm{tr}\,H\Sigma\;/\;G^\top HG$"),
        Panel("noise/eig_1", "Top noise eigenvalue", r"$\lambda_1(\Sigma)$", reference=held_out),
    ]
    return draw(runs, panels)


def equivariance(runs: Runs) -> Figure:
    """Equivariance errors, Lie derivatives and the non-equivariant share of the loss, over training.

    A dashed line is a metric's floor: what interpolation on the grid and rounding alone cause.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows.
    """
    runs = compare(runs)
    return draw(runs, _equivariance_panels(runs))


def split(runs: Runs, area: str = "split") -> Figure:
    """The symmetry split over training: the shares that break symmetry, and the curvature in each subspace.

    The equivariance error is shown too, since a network can drift to another hidden representation and stay
    equivariant, which the shares would count as breaking.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows.
        area: The first part of the metrics' names: `"split"` or `"split_scaled"`.
    """
    chance = (f"{area}/dimension_share", "a random vector's share")
    shares = [
        Panel(f"{area}/{name}_share", title, "Breaking share", log=False, reference=chance)
        for name, title in (
            ("gradient", "Gradient"),
            ("noise", "Gradient noise"),
            ("eigenvector", "Top eigenvectors"),
        )
    ]
    ends = [
        Panel(f"{area}/{part}_{end}", f"{title}, {part} part", rf"$\lambda_{{\{end}}}$")
        for end, title in (("max", "Top"), ("min", "Bottom"))
        for part in ("equivariant", "breaking")
    ]
    # Beside a random vector's share, the weights' would lie flat on the axis.
    weights = Panel(f"{area}/weight_share", "Weights", "Breaking share", log=False)
    runs = compare(runs)
    return draw(runs, [*_error_panels(runs), weights, *shares, *ends])


_THRESHOLD = ("stability/threshold", "threshold")
_EIGENVALUE = Panel("stability/eig", "Top eigenvalue", r"$\lambda_1(P^{-1} H)$", reference=_THRESHOLD)
_RATIO = Panel("stability/ratio", "Distance to the edge", "Eigenvalue / threshold", log=False, level=1)


def stability(runs: Runs) -> Figure:
    """The edge of stability: the preconditioned top eigenvalue, the optimiser's threshold, and their ratio.

    At a ratio above 1 the optimiser would diverge on a quadratic loss.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows.
    """
    runs = compare(runs)
    tracking = [panel for area in tracked_areas(runs.metrics) for panel in edge_panels(area)]
    return draw(runs, [_EIGENVALUE, _RATIO, *tracking])


_MAX_LEGEND_ENTRIES = 12


def layers(runs: Runs, *metrics: str) -> Figure:
    """Per-layer metrics: a line for each layer, a column for each metric and a row for each group of runs.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows. The first 12 groups are shown.
        *metrics: Named as for the whole model, such as `"split/weight_share"`. By default, the norms of the
            weights, the gradient and the relative update.
    """
    metrics = metrics or ("norms/weight", "norms/gradient", "norms/update_relative")
    grid = PanelGrid(runs)
    curves: dict[tuple[str, str], dict[str, str]] = {}
    for metric in metrics:
        for layer, name in layers_of(metric, grid.runs.metrics).items():
            for label in grid.styles:
                if grid.runs.with_metric(label, name):
                    curves.setdefault((label, metric), {})[layer] = name
    shown = grid.truncate([label for label in grid.styles if any((label, m) in curves for m in metrics)])
    names = sorted({layer for found in curves.values() for layer in found}, key=_natural_sort_key)
    colours = {layer: ordered_colour(i, len(names)) for i, layer in enumerate(names)}
    for layer in names[:: -(-len(names) // _MAX_LEGEND_ENTRIES) or 1]:
        grid.legend[layer] = {"color": colours[layer]}

    with grid.panels(
        len(shown) * len(metrics), len(metrics) if len(metrics) > 1 and shown else None
    ) as all_axes:
        for axes, (label, metric) in zip(all_axes, [(g, m) for g in shown for m in metrics], strict=False):
            lines = [
                Line(label, name, {"color": colours[layer], "marker": "."})
                for layer, name in curves.get((label, metric), {}).items()
            ]
            draw_lines(grid, axes, Panel(metric, "", escape_math(metric), "share" not in metric), lines)
            axes.set_title(escape_math(grid.with_count(label)))
            grid.seeds.clear()
    return grid.figure


def layers_of(metric: str, present: Iterable[str]) -> dict[str, str]:
    """The per-layer forms of `metric` among `present`, by layer: `{"net.0": "hessian/net.0/eig_1"}`."""
    area, _, quantity = metric.rpartition("/")
    pattern = re.compile(f"{re.escape(area)}/(.*)/{re.escape(quantity)}")
    return {match[1]: name for name in present if (match := pattern.fullmatch(name))}


def _natural_sort_key(layer: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(8), layer)


_NAMES = {"rmse": "RMSE", "mae": "MAE", "accuracy": "Accuracy"}


def scores(runs: Runs) -> Figure:
    """A row a group: a dot for each seed, their mean, its 95% interval from four seeds, and the baseline."""
    grid = PanelGrid(runs)
    splits = tested_splits(grid.runs)
    shown = [(split, name) for name in _NAMES for split in splits if f"{split}/{name}" in grid.runs.metrics]
    groups = grid.truncate(list(grid.runs.groups), 4)
    labels = [textwrap.fill(_with_left_out(grid.runs, label), 24) for label in groups]
    height = 0.7 + len(labels) * (0.12 + 0.12 * max(label.count("\n") + 1 for label in labels))
    room = 0.55 * max(len(line) for label in labels for line in label.split("\n")) - 2
    with grid.panels(len(shown), min(len(shown), 2), height, max(room, 1)) as all_axes:
        for axes, (split, name) in zip(all_axes, shown, strict=False):
            metric = f"{split}/{name}"
            for row, label in enumerate(groups):
                records = [grid.runs.records[run] for run in grid.runs.counted(label, metric)]
                if not records:
                    continue
                baseline = next((b for b in BASELINES if f"{split}/{b}_{name}" in records[0].metrics), None)
                points = [record.curve(metric, f"{split}/{baseline}_{name}")[-1:] for record in records]
                mean, style = mean_of(points), grid.styles[label]
                seeds = np.concatenate([point.values for point in points])
                ends = np.clip(mean.values + np.outer([-1, 1], mean.spread), *value_range(metric, seeds))
                errors = abs(ends - mean.values) if len(seeds) >= FEWEST_FOR_BAND else None
                axes.errorbar(mean.values, [row], xerr=errors, capsize=2, markersize=4.5, **style)
                axes.plot(seeds, [row + 0.25] * len(seeds), color=style["color"], **grid.mark("one seed"))
                if baseline:
                    place = mean.reference.repeat(2), [row - 0.5, row + 0.5]
                    axes.plot(*place, color=NEUTRAL, **grid.mark(BASELINES[baseline]))
            axes.set_yticks(range(len(labels)), map(escape_math, labels))
            axes.set(title=escape_math(metric), xlabel=_NAMES[name], ylim=(len(labels) - 0.5, -0.5))
            axes.locator_params("x", nbins=4)
    return grid.figure


def _with_left_out(runs: Comparison, label: str) -> str:
    return f"{label} ({left_out})" if (left_out := runs.left_out_text(label)) else label
