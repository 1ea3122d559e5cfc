"""Is the relaxed network flatter, what are the 3D networks' spectra, and how does it all evolve?"""

import re
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from equidyn.study._estimates import Estimate
from equidyn.study._page import Page, Points, share_y
from equidyn.study._study import Arm, Study

SMOKE, TURBULENCE = Arm("smoke", "width"), Arm("turbulence", "width")

_SHARPNESS = {"sharpness/random": "Random", "sharpness/worst": "Worst-case", "sharpness/adaptive": "Adaptive"}
_COURSES = {
    "filter/eig_1": ("Filter coordinates", "Top eigenvalue"),
    "hessian/eig_1": ("Own parameters", "Top eigenvalue"),
    "sharpness/worst": ("Worst-case sharpness", "Rise of the loss"),
    "sharpness/adaptive": ("Adaptive sharpness", "Rise of the loss"),
    "noise/trace": ("Gradient noise", "Trace of the covariance"),
    "noise/scale": ("Gradient noise scale", "Examples"),
}


def coordinates(study: Study) -> Figure:
    page, metrics = Page(study), ("hessian/eig_1", "filter/eig_1")
    title = "Is the relaxed network flatter than the strict one?"
    with page.panels(title, len(metrics)) as panels:
        for axes, metric in zip(panels, metrics, strict=True):
            arms = [arm for arm in study.models(SMOKE, metric) if arm.model.endswith("steerable")]
            page.curves(
                axes, [(study.curves(arm, metric), page.style(arm)) for arm in arms], True, early=True
            )
            axes.set(title=_COURSES[metric][0], ylabel="Top Hessian eigenvalue")
        share_y(panels)
    return page.figure


def smoke_spectra(study: Study, is_best: bool) -> Figure:
    page, early = Page(study), study.first_step(SMOKE, "ends/eig_min")
    prefix, step, when = (
        ("best/", None, "at the best weights") if is_best else ("", early, f"at step {early}")
    )
    arms = study.models(SMOKE, f"{prefix}ends/eig_min")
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
        others[-1].axhline(0, color="#555555", linewidth=0.6)
    return page.figure


def sharpness(study: Study, like: Arm) -> Figure:
    page = Page(study)
    early = study.first_step(like, "ends/eig_min" if like == SMOKE else "sharpness/worst")
    title = (
        f"Sharpness on {'symmetric smoke' if like == SMOKE else like.task}, in each model's own parameters"
    )
    with page.panels(title, len(_SHARPNESS)) as panels:
        for axes, (metric, name) in zip(panels, _SHARPNESS.items(), strict=True):
            _early_and_best(page, axes, like, metric, early, log=True)
            axes.set(title=name, ylabel="Change of the loss")
    return page.figure


def turbulence_spectra(study: Study) -> Figure:
    page, early = Page(study), study.first_step(TURBULENCE, "hessian/eig_min")
    areas = {"hessian": "own parameters", "filter": "filter coordinates"}
    with page.panels("Hessian spectra of the 3D networks", 6) as panels:
        for row, (area, name) in zip((panels[:3], panels[3:]), areas.items(), strict=True):
            arms = study.models(TURBULENCE, f"best/{area}/eig_1")
            found = (re.fullmatch(rf"best/{area}/eig_(\d+)", m) for arm in arms for m in study.metrics(arm))
            ranks = sorted({int(match[1]) for match in found if match})
            rows = {arm: [study.points(arm, f"best/{area}/eig_{rank}") for rank in ranks] for arm in arms}
            page.points(row[0], rows, list(map(str, ranks)), log=True)
            row[0].set(title=f"Top, {name}", xlabel="Rank, at the best weights", ylabel="Eigenvalue")
            _early_and_best(page, row[1], TURBULENCE, f"{area}/eig_min", early, log=False)
            row[1].axhline(0, color="#555555", linewidth=0.6)
            row[1].set(title=f"Bottom, {name}", ylabel="Eigenvalue")
        _densities(page, panels[2])
        _early_and_best(page, panels[5], TURBULENCE, "filter_scaled/eig_1", early, log=True)
        panels[5].set(title="Top, scaled filters", ylabel="Eigenvalue")
    return page.figure


def dynamics(study: Study) -> Figure:
    page, title = Page(study), "Curvature, sharpness and gradient noise on symmetric smoke"
    with page.panels(title, len(_COURSES)) as panels:
        for axes, (metric, (name, label)) in zip(panels, _COURSES.items(), strict=True):
            page.courses(axes, SMOKE, metric, log=True, early=True)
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
            if (doubtful := np.concatenate([point.doubtful for point in points.values()]) > 0).any():
                axes.plot(
                    x[doubtful], values[doubtful], color=style["color"], **page.sheet.mark("not converged")
                )
            by_seed.append(values)
    if by_seed:
        found = Estimate.geometric(np.array([Estimate.geometric(v).value for v in np.transpose(by_seed)]))
        page.estimate(axes, place + 0.27, found, arm)


def _densities(page: Page, axes: Axes) -> None:
    """One line a seed, since each has a grid of its own."""
    study, name, peak = page.study, "best/hessian_density", 0.0
    for arm in study.models(TURBULENCE, f"{name}/low"):
        count = sum(bool(re.fullmatch(rf"{name}/value_\d+", metric)) for metric in study.metrics(arm))
        values = np.transpose([study.values(arm, f"{name}/value_{i}") for i in range(count)])
        ends = (study.values(arm, f"{name}/{end}") for end in ("low", "high", "converged"))
        for density, low, high, converged in zip(values, *ends, strict=True):
            places, colour = np.linspace(low, high, count), page.style(arm)["color"]
            axes.plot(places, density, color=colour, linewidth=0.6)
            if not converged:
                axes.plot(
                    places[density.argmax()], density.max(), color=colour, **page.sheet.mark("not converged")
                )
            peak = max(peak, density.max())
    axes.set(title="Density, one line a seed", xlabel="Eigenvalue, own parameters", ylabel="Density")
    if peak:
        axes.set(yscale="log", ylim=(1e-8 * peak, 3 * peak))
