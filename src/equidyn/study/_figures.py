"""The study's figures of metrics: the page that they share, then the figures question by question."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from equidyn.plots import (
    FEWEST_FOR_BAND,
    NEUTRAL,
    SEEDS,
    Curve,
    PanelGrid,
    escape_math,
    model_styles,
    ordered_colour,
    value_range,
)
from equidyn.study._arms import (
    ERROR,
    LIE,
    RELAXED,
    SMOKE,
    SMOKE_BY_WIDTH,
    TURBULENCE,
    TURBULENCE_BY_WIDTH,
    Arm,
    Estimate,
    Study,
    arms_with_layer_curvature,
    layer_names,
    percent,
    share_growth,
)

Points = Mapping[int, Curve]  # one point a seed
_SHARPNESS = {"sharpness/random": "Random", "sharpness/worst": "Worst-case", "sharpness/adaptive": "Adaptive"}
_DYNAMICS = {
    "filter/eig_1": ("Filter coordinates", "Top eigenvalue"),
    "hessian/eig_1": ("Own parameters", "Top eigenvalue"),
    "sharpness/worst": ("Worst-case sharpness", "Rise of the loss"),
    "sharpness/adaptive": ("Adaptive sharpness", "Rise of the loss"),
    "noise/trace": ("Gradient noise", "Trace of the covariance"),
    "noise/scale": ("Gradient noise scale", "Examples"),
}
_BOTTOM = "whole/split/breaking_min"


class Page:
    """A figure of the study, with a heading and two kinds of panel: points by category, and curves by step.

    On a logarithmic axis a mean is geometric, so that its interval stays positive.
    """

    def __init__(self, study: Study) -> None:
        self.study, self.grid = study, PanelGrid(study.runs)
        self.figure = self.grid.figure
        self._styles = model_styles(study.runs.described["original"])
        self._is_geometric = self._has_null = self.has_interval = False

    @contextmanager
    def panels(self, title: str, count: int, columns: int | None = None) -> Iterator[list[Axes]]:
        """The figure is headed by `title`, and by the scale of the runs that are drawn meanwhile."""
        with self.grid.panels(count, columns, height=2.1) as panels:
            yield panels
            if self.study.has_used_runs():
                self.figure.suptitle(
                    escape_math(f"{title}\n{self._method()}"), x=0.008, ha="left", fontsize="small"
                )

    def _method(self) -> str:
        text = f"{self.study.scale()} Means over seeds"
        text += ", geometric on a logarithmic axis" if self._is_geometric else ""
        text += ", with 95% intervals." if self.has_interval else "."
        if self._has_null:
            text += " A mean is missing where a seed's value is null, or not positive on a logarithmic axis."
        return text

    def style(self, arm: Arm) -> dict[str, Any]:
        dashed = {"linestyle": "--", "marker": "*", "markersize": 5.5} if arm.augment else {"markersize": 3.8}
        dotted = {"linestyle": ":", "marker": "x"} if arm.full_batch else {}
        return self.grid.legend.setdefault(arm.name, self._styles[arm.model] | dashed | dotted)

    def points(
        self, axes: Axes, rows: Mapping[Arm, Sequence[Points]], labels: Sequence[str], log: bool
    ) -> None:
        """For each of the `labels` on the x axis, every arm's seeds, their mean and its interval."""
        for i, (arm, row) in enumerate(rows.items()):
            shift = 0.72 * (i - (len(rows) - 1) / 2) / len(rows)
            for x, points in enumerate(row):
                self.point(axes, x + shift, points, arm, log)
        axes.set_xticks(range(len(labels)), labels)
        axes.set_xlim(-0.5, max(len(labels), 1) - 0.5)
        axes.grid(visible=False, axis="x")
        rc = mpl.rcParams
        for border in range(1, len(labels)):
            axes.axvline(border - 0.5, color=rc["grid.color"], linewidth=rc["grid.linewidth"], zorder=0)
        self._scale(axes, log)

    def point(self, axes: Axes, x: float, points: Points, arm: Arm, log: bool) -> None:
        if not points:
            return
        values = np.concatenate([point.values for point in points.values()])
        colour = self.style(arm)["color"]
        found = self._estimate(next(iter(points.values())).metric, values, log)
        axes.plot(np.full(len(values), x), values, color=colour, **self.grid.mark("one seed"))
        self.estimate(axes, x, found, arm)
        if any(point.unconverged.any() for point in points.values()):
            axes.plot(x, found.value, color=colour, zorder=4, **self.grid.mark("not converged"))

    def estimate(self, axes: Axes, x: float, found: Estimate, arm: Arm) -> None:
        style = self.style(arm)
        if found.n >= FEWEST_FOR_BAND:
            self.has_interval, ends = True, [found.low, found.high]
            axes.plot([x, x], ends, color=style["color"], linewidth=0.9, solid_capstyle="butt")
        axes.plot(x, found.value, **style, zorder=3)

    def curves(
        self,
        axes: Axes,
        lines: Sequence[tuple[Mapping[int, Curve], dict[str, Any]]],
        log: bool,
        early: bool = False,
    ) -> None:
        """Each line's mean at the steps that all its seeds have. `early` stretches the first steps."""
        for curves, style in lines:
            if not curves:
                continue
            steps = np.array(sorted(set.intersection(*(set(curve.steps) for curve in curves.values()))))
            shared = [curve[np.isin(curve.steps, steps)] for curve in curves.values()]
            by_step = np.stack([curve.values for curve in shared], axis=1)
            found = [self._estimate(shared[0].metric, values, log) for values in by_step]
            value, low, high = (
                np.array([getattr(f, end) for f in found]) for end in ("value", "low", "high")
            )
            axes.plot(steps, value, **style, markevery=-(-len(steps) // 12))
            if len(curves) >= FEWEST_FOR_BAND:
                self.has_interval = True
                axes.fill_between(steps, low, high, color=style["color"], alpha=0.13, linewidth=0)
            elif len(curves) > 1:
                for curve in shared:
                    axes.plot(steps, curve.values, **style | self.grid.mark(SEEDS), zorder=1.9)
            if (unconverged := np.any([curve.unconverged for curve in shared], axis=0)).any():
                mark = self.grid.mark("not converged")
                axes.plot(steps[unconverged], value[unconverged], color=style["color"], zorder=4, **mark)
        axes.set_xlabel("Optimiser step")
        if early and axes.has_data():
            axes.set_xscale("symlog", linthresh=1, linscale=0.4)
            axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: f"{step:g}"))
            axes.set_xlim(-0.15, 1.25 * max(axes.dataLim.xmax, 1))
        self._scale(axes, log)

    def training_curves(self, axes: Axes, like: Arm, metric: str, log: bool, early: bool = False) -> None:
        """`metric` over training, for every model that has it."""
        arms = self.study.models(like, metric)
        self.curves(axes, [(self.study.curves(arm, metric), self.style(arm)) for arm in arms], log, early)

    def _estimate(self, metric: str, values: np.ndarray, log: bool) -> Estimate:
        self._is_geometric |= log
        found = Estimate.geometric(values) if log else Estimate.mean(values)
        self._has_null |= bool(np.isnan(found.value))
        least, most = value_range(metric, values)
        return replace(found, low=max(found.low, least), high=min(found.high, most))

    def _scale(self, axes: Axes, log: bool) -> None:
        if not (log and axes.dataLim.ymax > 0):
            return
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.yaxis.set_minor_formatter(NullFormatter())
        if high < 300 * low:
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 5 * low else range(1, 10)))
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def share_y(panels: Sequence[Axes]) -> None:
    limits = [axes.get_ylim() for axes in panels if axes.has_data()]
    for axes in panels if limits else ():
        axes.set_ylim(min(low for low, _ in limits), max(high for _, high in limits))


# Does the penalty impose equivariance, or does the data?


def equivariance_error(study: Study) -> Figure:
    form = study.form(ERROR)
    return _by_penalty(
        study, "Equivariance error under rotations by 90°", f"{ERROR}_{form}", f"{form.title()} error"
    )


def lie_derivative(study: Study) -> Figure:
    form, title = study.form(LIE), "Lie derivative per radian of rotation"
    return _by_penalty(study, title, f"{LIE}_{form}", f"{form.title()} norm", f"{LIE}_floor_{form}")


def penalty_cost(study: Study) -> Figure:
    return _by_penalty(study, "Test error", "test/rmse", "Rollout RMSE")


def _by_penalty(study: Study, title: str, metric: str, label: str, floor: str | None = None) -> Figure:
    """A panel for each level: the relaxed net by its weight, and to its right the strict and plain ones."""
    page, levels = Page(study), study.varying(RELAXED, "level", metric)
    with page.panels(f"{title}, by the weight of the penalty, at the best weights", len(levels)) as panels:
        for axes, level in zip(panels, levels, strict=False):
            relaxed = RELAXED.but(level=level)
            weights = [relaxed.but(alpha=alpha) for alpha in study.varying(relaxed, "alpha", metric)]
            others = [arm for arm in study.models(relaxed, metric) if arm.model in ("steerable", "cnn")]
            places = [*range(len(weights)), *(len(weights) + 0.3 + 0.6 * i for i in range(len(others)))]
            arms = [*weights, *reversed(others)]
            for x, arm in zip(places, arms, strict=True):
                page.point(axes, x, study.points(arm, metric), arm, log=False)
                if floor and len(floors := study.values(arm, floor)):
                    ends = x + np.array([-0.3, 0.3]), [floors.mean()] * 2
                    axes.plot(*ends, color=NEUTRAL, **page.grid.mark("floor of the grid"))
            axes.axvline(len(weights) - 0.3, color="#999999", linewidth=0.6)
            ticks = {
                x: f"{arm.alpha:g}".replace("e-0", "e-") for x, arm in zip(places, weights, strict=False)
            }
            ticks |= {np.mean(places[len(weights) :]): "others"} if others else {}
            axes.set_xticks(list(ticks), list(ticks.values()), rotation=45)
            axes.grid(visible=False, axis="x")
            axes.set(title=f"Level {level}", xlabel="Penalty weight", ylabel=label)
        if metric != "test/rmse":  # the levels' velocities have different sizes
            share_y(panels)
    return page.figure


# Does equivariance help generalisation?


def smoke_curves(study: Study, split: str) -> Figure:
    page, metric = Page(study), f"{split}/rmse"
    title, label = {
        "train": ("Training error on smoke, of one teacher-forced step", "RMSE"),
        "val": ("Validation error on smoke, of free rollouts", "Rollout RMSE"),
    }[split]
    levels = study.varying(SMOKE, "level", metric)
    with page.panels(title, len(levels)) as panels:
        for axes, level in zip(panels, levels, strict=False):
            page.training_curves(axes, SMOKE.but(level=level), metric, log=True)
            _baseline(
                page, axes, SMOKE.but(level=level), f"{split}/persistence_rmse", "repeating the last frame"
            )
            axes.set(title=f"Level {level}", ylabel=label)
    return page.figure


def smoke_test(study: Study) -> Figure:
    page, levels = Page(study), study.varying(SMOKE, "level", "test/rmse")
    with page.panels("Test error on smoke, at the best weights", len(levels)) as panels:
        for axes, level in zip(panels, levels, strict=False):
            like = SMOKE.but(level=level)
            fractions = study.varying(like, "fraction", "test/rmse")[::-1]
            rows = {
                arm: [study.points(arm.but(fraction=fraction), "test/rmse") for fraction in fractions]
                for arm in study.models(like, "test/rmse", "fraction")
            }
            page.points(axes, rows, [escape_math(percent(fraction)) for fraction in fractions], log=False)
            _baseline(page, axes, like, "test/persistence_rmse", "repeating the last frame")
            axes.set(title=f"Level {level}", xlabel="Share of the training set", ylabel="Rollout RMSE")
    return page.figure


def turbulence_curves(study: Study, split: str) -> Figure:
    page, metric = Page(study), f"{split}/mae"
    fractions = study.varying(TURBULENCE, "fraction", metric)[::-1]
    title = f"{'Training' if split == 'train' else 'Validation'} error on turbulence"
    with page.panels(title, len(fractions)) as panels:
        for axes, fraction in zip(panels, fractions, strict=False):
            like = TURBULENCE.but(fraction=fraction)
            page.training_curves(axes, like, metric, log=False)
            _baseline(page, axes, like, f"{split}/interpolation_mae", "interpolation")
            axes.set(title=escape_math(f"{percent(fraction)} of the training set"), ylabel="MAE")
        share_y(panels)
    return page.figure


def _baseline(page: Page, axes: Axes, like: Arm, metric: str, name: str) -> None:
    """It depends on the data alone, so any model's runs have it."""
    for arm in page.study.models(like, metric)[:1]:
        for value in page.study.values(arm, metric)[:1]:
            axes.axhline(value, color=NEUTRAL, **page.grid.mark(name))


# Is the relaxed network flatter, what are the 3D networks' spectra, and how do they evolve?


def coordinates(study: Study) -> Figure:
    page, metrics = Page(study), ("hessian/eig_1", "filter/eig_1")
    title = "Is the relaxed network flatter than the strict one?"
    with page.panels(title, len(metrics)) as panels:
        for axes, metric in zip(panels, metrics, strict=True):
            arms = [arm for arm in study.models(SMOKE_BY_WIDTH, metric) if arm.model.endswith("steerable")]
            page.curves(
                axes, [(study.curves(arm, metric), page.style(arm)) for arm in arms], True, early=True
            )
            axes.set(title=_DYNAMICS[metric][0], ylabel="Top Hessian eigenvalue")
        share_y(panels)
    return page.figure


def smoke_spectra(study: Study, is_best: bool) -> Figure:
    page, early = Page(study), study.first_step(SMOKE_BY_WIDTH, "ends/eig_min")
    prefix, step, when = (
        ("best/", None, "at the best weights") if is_best else ("", early, f"at step {early}")
    )
    arms = study.models(SMOKE_BY_WIDTH, f"{prefix}ends/eig_min")
    with page.panels(f"Hessian spectra on symmetric smoke, {when}", 4) as (pooled, *others):
        for i, arm in enumerate(arms):
            _pooled_spectrum(page, pooled, i, arm, prefix, step)
        pooled.set(
            title="Each batch's top five, own parameters",
            xlabel="Model: ranks 1 to 5, then their mean",
            ylabel="Eigenvalue",
            xticks=[],
        )
        pooled.set_yscale("log")

        tops = {
            "Own parameters": "hessian/eig_1",
            "Filters": "filter/eig_1",
            "Scaled filters": "filter_scaled/eig_1",
        }
        bottoms = {"Own parameters": "ends/eig_min"} | ({"Filters": "filter_ends/eig_min"} if is_best else {})
        for axes, metrics, title in zip(
            others,
            (dict(list(tops.items())[:2]), dict(list(tops.items())[2:]), bottoms),
            ("Top eigenvalue", "Top, each layer in units of its norm", "Bottom eigenvalue"),
            strict=True,
        ):
            rows = {arm: [study.points(arm, prefix + m, step) for m in metrics.values()] for arm in arms}
            page.points(axes, rows, list(metrics), log=metrics is not bottoms)
            axes.set(title=title, xlabel="Coordinates", ylabel="Eigenvalue")
        others[-1].axhline(0, color=NEUTRAL, linewidth=0.6)
    return page.figure


def sharpness(study: Study, like: Arm) -> Figure:
    page = Page(study)
    early = study.first_step(like, "ends/eig_min" if like.task == "smoke" else "sharpness/worst")
    data = "symmetric smoke" if like.task == "smoke" else like.task
    title = f"Sharpness on {data}, in each model's own parameters"
    with page.panels(title, len(_SHARPNESS)) as panels:
        for axes, (metric, name) in zip(panels, _SHARPNESS.items(), strict=True):
            _early_and_best(page, axes, like, metric, early, log=True)
            axes.set(title=name, ylabel="Change of the loss")
    return page.figure


def turbulence_spectra(study: Study) -> Figure:
    page, early = Page(study), study.first_step(TURBULENCE_BY_WIDTH, "hessian/eig_min")
    areas = {"hessian": "own parameters", "filter": "filter coordinates"}
    with page.panels("Hessian spectra of the 3D networks", 6) as panels:
        for row, (area, name) in zip((panels[:3], panels[3:]), areas.items(), strict=True):
            arms = study.models(TURBULENCE_BY_WIDTH, f"best/{area}/eig_1")
            found = (re.fullmatch(rf"best/{area}/eig_(\d+)", m) for arm in arms for m in study.metrics(arm))
            ranks = sorted({int(match[1]) for match in found if match})
            rows = {arm: [study.points(arm, f"best/{area}/eig_{rank}") for rank in ranks] for arm in arms}
            page.points(row[0], rows, list(map(str, ranks)), log=True)
            row[0].set(title=f"Top, {name}", xlabel="Rank, at the best weights", ylabel="Eigenvalue")
            _early_and_best(page, row[1], TURBULENCE_BY_WIDTH, f"{area}/eig_min", early, log=False)
            row[1].axhline(0, color=NEUTRAL, linewidth=0.6)
            row[1].set(title=f"Bottom, {name}", ylabel="Eigenvalue")
        _densities(page, panels[2])
        _early_and_best(page, panels[5], TURBULENCE_BY_WIDTH, "filter_scaled/eig_1", early, log=True)
        panels[5].set(title="Top, scaled filters", ylabel="Eigenvalue")
    return page.figure


def dynamics(study: Study) -> Figure:
    page, title = Page(study), "Curvature, sharpness and gradient noise on symmetric smoke"
    with page.panels(title, len(_DYNAMICS)) as panels:
        for axes, (metric, (name, label)) in zip(panels, _DYNAMICS.items(), strict=True):
            page.training_curves(axes, SMOKE_BY_WIDTH, metric, log=True, early=True)
            axes.set(title=name, ylabel=label)
    return page.figure


def _early_and_best(page: Page, axes: Axes, like: Arm, metric: str, early: int | None, log: bool) -> None:
    study = page.study
    rows: dict[Arm, Sequence[Points]] = {
        arm: [study.points(arm, metric, early), study.points(arm, f"best/{metric}")]
        for arm in study.models(like, f"best/{metric}")
    }
    page.points(axes, rows, [f"Step {early}", "Best"], log)
    axes.set_xlabel("Weights")


def _pooled_spectrum(page: Page, axes: Axes, place: int, arm: Arm, prefix: str, step: int | None) -> None:
    """Every eigenvalue, by its rank from left to right, and the mean over seeds of each seed's own mean."""
    study, style, by_seed = page.study, page.style(arm), []
    for metric in study.metrics(arm):
        if match := re.fullmatch(rf"{prefix}hessian_batches/eig_(\d+)_\d+", metric):
            points = study.points(arm, metric, step)
            values = np.concatenate([point.values for point in points.values()])
            x = np.full(len(values), place - 0.4 + 0.1 * min(int(match[1]), 5))
            axes.plot(x, values, ".", color=style["color"], markersize=1.5, alpha=0.5)
            if (unconverged := np.concatenate([point.unconverged for point in points.values()]) > 0).any():
                axes.plot(
                    x[unconverged],
                    values[unconverged],
                    color=style["color"],
                    **page.grid.mark("not converged"),
                )
            by_seed.append(values)
    if by_seed:
        found = Estimate.geometric(np.array([Estimate.geometric(v).value for v in np.transpose(by_seed)]))
        page.estimate(axes, place + 0.27, found, arm)


def _densities(page: Page, axes: Axes) -> None:
    """One line a seed, since each has a grid of its own."""
    study, name, peak = page.study, "best/hessian_density", 0.0
    for arm in study.models(TURBULENCE_BY_WIDTH, f"{name}/low"):
        count = sum(bool(re.fullmatch(rf"{name}/value_\d+", metric)) for metric in study.metrics(arm))
        values = np.transpose([study.values(arm, f"{name}/value_{i}") for i in range(count)])
        ends = (study.values(arm, f"{name}/{end}") for end in ("low", "high", "converged"))
        for density, low, high, converged in zip(values, *ends, strict=True):
            places, colour = np.linspace(low, high, count), page.style(arm)["color"]
            axes.plot(places, density, color=colour, linewidth=0.6)
            if not converged:
                axes.plot(
                    places[density.argmax()], density.max(), color=colour, **page.grid.mark("not converged")
                )
            peak = max(peak, density.max())
    axes.set(title="Density, one line a seed", xlabel="Eigenvalue, own parameters", ylabel="Density")
    if peak:
        axes.set(yscale="log", ylim=(1e-8 * peak, 3 * peak))


# When, and in which layer, does a network break symmetry, and does curvature predict it?


def _breaking_curves(study: Study) -> dict[str, tuple[str, str]]:
    form = study.form("equivariance/error")
    return {
        "split/weight_share": ("Filters", "Breaking share"),
        f"equivariance/error_{form}": ("Equivariance", f"{form.title()} error"),
    }


def breaking(study: Study) -> Figure:
    page, levels = Page(study), study.varying(SMOKE_BY_WIDTH, "level", "split/weight_share")
    with page.panels("Symmetry breaking on smoke", 3 * len(levels), 3) as panels:
        for row, level in enumerate(levels):
            like, (*others, last) = SMOKE_BY_WIDTH.but(level=level), panels[3 * row : 3 * row + 3]
            for axes, (metric, (name, label)) in zip(others, _breaking_curves(study).items(), strict=True):
                page.training_curves(axes, like, metric, log=False, early=True)
                axes.set(title=f"{name}, level {level}", ylabel=label)
            # It is negative, and shrinks by orders of magnitude.
            lines = [
                (
                    {s: replace(c, values=-c.values) for s, c in study.curves(arm, _BOTTOM).items()},
                    page.style(arm),
                )
                for arm in study.models(like, _BOTTOM)
            ]
            page.curves(last, lines, log=True, early=True)
            last.set(title=f"Curvature, level {level}", ylabel="\N{MINUS SIGN}(bottom breaking eigenvalue)")
    return page.figure


def breaking_noise(study: Study) -> Figure:
    """Symmetric smoke is its own augmentation, so the full batch is the augmented loss without its noise."""
    page, arms = Page(study), (SMOKE_BY_WIDTH.but(augment=True), SMOKE_BY_WIDTH.but(full_batch=True))
    with page.panels("A plain network on symmetric smoke, with and without gradient noise", 2) as panels:
        for axes, (metric, (name, label)) in zip(panels, _breaking_curves(study).items(), strict=True):
            lines = [
                ({s: c[c.steps > 0] for s, c in study.curves(arm, metric).items()}, page.style(arm))
                for arm in arms
            ]
            page.curves(axes, lines, log=True, early=True)
            axes.set(title=name, ylabel=label)
    return page.figure


def breaking_layers(study: Study) -> Figure:
    page, levels = Page(study), study.varying(SMOKE_BY_WIDTH, "level", "split/weight_share")
    arms = [
        arm
        for level in levels
        for arm in study.models(SMOKE_BY_WIDTH.but(level=level), "split/weight_share")
        if arm.augment or arm.model != "cnn"
    ]
    with page.panels("The share of each layer's filter that breaks symmetry", len(arms)) as panels:
        for axes, arm in zip(panels, arms, strict=False):
            names, lines = layer_names(study, arm), []
            for i, name in enumerate(names):
                style = page.grid.legend.setdefault(
                    f"layer {i + 1}", {"color": ordered_colour(i, len(names))}
                )
                lines.append((study.curves(arm, f"split/{name}/weight_share"), style))
            page.curves(axes, lines, log=False, early=True)
            axes.set(title=f"{arm.name}, level {arm.level}", ylabel="Breaking share")
    return page.figure


def breaking_prediction(study: Study) -> Figure:
    page, arms = Page(study), arms_with_layer_curvature(study)
    title = "How a layer's breaking share grows after its curvature is measured"
    with page.panels(title, len(arms)) as panels:
        for axes, arm in zip(panels, arms, strict=False):
            step, growth = share_growth(study, arm)
            for i, name in enumerate(growth):
                colour = ordered_colour(i, growth.shape[1])
                style = page.grid.legend.setdefault(
                    f"layer {i + 1}", {"color": colour, "marker": "o", "linestyle": ""}
                )
                points = study.points(arm, f"blocks/split/{name}/breaking_min", step)
                seeds = np.array([[point.values[0], growth[name][seed]] for seed, point in points.items()]).T
                x, y = map(Estimate.mean, seeds)
                axes.plot(*seeds, color=colour, **page.grid.mark("one seed"))
                bars = ([x.low, x.high], [y.value] * 2), ([x.value] * 2, [y.low, y.high])
                for ends in bars if x.n >= FEWEST_FOR_BAND else ():
                    page.has_interval = True
                    axes.plot(*ends, color=colour, linewidth=0.9)
                is_unconverged = any(point.unconverged[0] for point in points.values())
                axes.plot(
                    x.value, y.value, **style | (page.grid.mark("not converged") if is_unconverged else {})
                )
            axes.set(
                title=f"{arm.name}, level {arm.level}",
                xlabel=f"Bottom breaking eigenvalue of the layer, step {step}",
                ylabel="Later growth of its share",
            )
    return page.figure
