"""When, and in which layer, does a network break symmetry, and does curvature predict it?"""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import spearmanr

from equidyn.plots._style import ordered_colour
from equidyn.study._estimates import Estimate
from equidyn.study._page import Page
from equidyn.study._study import Arm, Study

SMOKE = Arm("smoke", "width")

_BOTTOM = "whole/split/breaking_min"
# The sign makes a larger value the one that should break more.
_PREDICTORS = {
    "Most negative breaking curvature": ("blocks/split/{}/breaking_min", -1),
    "Least breaking stiffness": ("blocks/split/{}/breaking_max", -1),
    "Gradient's breaking share": ("split/{}/gradient_share", 1),
    "Filter's breaking share": ("split/{}/weight_share", 1),
}


def _courses(study: Study) -> dict[str, tuple[str, str]]:
    form = study.form("equivariance/error")
    return {
        "split/weight_share": ("Filters", "Breaking share"),
        f"equivariance/error_{form}": ("Equivariance", f"{form.title()} error"),
    }


def breaking(study: Study) -> Figure:
    page, levels = Page(study), study.varying(SMOKE, "level", "split/weight_share")
    with page.panels("Symmetry breaking on smoke", 3 * len(levels), 3) as panels:
        for row, level in enumerate(levels):
            like, (*others, last) = SMOKE.but(level=level), panels[3 * row : 3 * row + 3]
            for axes, (metric, (name, label)) in zip(others, _courses(study).items(), strict=True):
                page.courses(axes, like, metric, log=False, early=True)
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


def noise(study: Study) -> Figure:
    """Symmetric smoke is its own augmentation, so the full batch is the augmented loss without its noise."""
    page, arms = Page(study), (SMOKE.but(augment=True), SMOKE.but(full_batch=True))
    with page.panels("A plain network on symmetric smoke, with and without gradient noise", 2) as panels:
        for axes, (metric, (name, label)) in zip(panels, _courses(study).items(), strict=True):
            lines = [
                ({s: c[c.steps > 0] for s, c in study.curves(arm, metric).items()}, page.style(arm))
                for arm in arms
            ]
            page.curves(axes, lines, log=True, early=True)
            axes.set(title=name, ylabel=label)
    return page.figure


def layers(study: Study) -> Figure:
    page, levels = Page(study), study.varying(SMOKE, "level", "split/weight_share")
    arms = [
        arm
        for level in levels
        for arm in study.models(SMOKE.but(level=level), "split/weight_share")
        if arm.augment or arm.model != "cnn"
    ]
    with page.panels("The share of each layer's filter that breaks symmetry", len(arms)) as panels:
        for axes, arm in zip(panels, arms, strict=False):
            names, lines = _layers_of(study, arm), []
            for i, name in enumerate(names):
                style = page.sheet.key.setdefault(f"layer {i + 1}", {"color": ordered_colour(i, len(names))})
                lines.append((study.curves(arm, f"split/{name}/weight_share"), style))
            page.curves(axes, lines, log=False, early=True)
            axes.set(title=f"{arm.name}, level {arm.level}", ylabel="Breaking share")
    return page.figure


def prediction(study: Study) -> Figure:
    page, arms = Page(study), _with_blocks(study)
    title = "How a layer's breaking share grows after its curvature is measured"
    with page.panels(title, len(arms)) as panels:
        for axes, arm in zip(panels, arms, strict=False):
            step, growth = _growth(study, arm)
            for i, name in enumerate(growth):
                colour = ordered_colour(i, growth.shape[1])
                style = page.sheet.key.setdefault(
                    f"layer {i + 1}", {"color": colour, "marker": "o", "linestyle": ""}
                )
                points = study.points(arm, f"blocks/split/{name}/breaking_min", step)
                seeds = np.array([[point.values[0], growth[name][seed]] for seed, point in points.items()]).T
                x, y = map(Estimate.mean, seeds)
                axes.plot(*seeds, color=colour, **page.sheet.mark("one seed"))
                for ends in (([x.low, x.high], [y.value] * 2), ([x.value] * 2, [y.low, y.high])):
                    axes.plot(*ends, color=colour, linewidth=0.9)
                is_doubtful = any(point.doubtful[0] for point in points.values())
                axes.plot(
                    x.value, y.value, **style | (page.sheet.mark("not converged") if is_doubtful else {})
                )
            axes.set(
                title=f"{arm.name}, level {arm.level}",
                xlabel=f"Bottom breaking eigenvalue of the layer, step {step}",
                ylabel="Later growth of its share",
            )
    return page.figure


def prediction_table(study: Study) -> pd.DataFrame:
    """Within each run, the rank correlation over layers of a predictor with the share's later growth."""
    rows: dict[str, dict[str, str]] = {}
    for arm in _with_blocks(study):
        step, growth = _growth(study, arm)
        row = rows[f"{arm.name}, level {arm.level}"] = {}
        for label, (metric, sign) in _PREDICTORS.items():
            early = pd.DataFrame(
                {name: sign * study.values(arm, metric.format(name), step) for name in growth}
            )
            row[label] = _correlation(early, growth)
            if metric.endswith("breaking_min"):  # the loss is convex in the last layer
                row["The same without the last layer"] = _correlation(early.iloc[:, :-1], growth.iloc[:, :-1])
    return pd.DataFrame.from_dict(rows, orient="index").reset_index(names="Model")


def _correlation(early: pd.DataFrame, growth: pd.DataFrame) -> str:
    by_seed = [spearmanr(early.loc[seed], growth.loc[seed]).statistic for seed in growth.index]
    return str(Estimate.mean(np.array(by_seed)))


def _with_blocks(study: Study) -> list[Arm]:
    levels = study.varying(SMOKE, "level", "blocks/split/matvecs")
    return [arm for level in levels for arm in study.models(SMOKE.but(level=level), "blocks/split/matvecs")]


def _layers_of(study: Study, arm: Arm) -> list[str]:
    return [
        match[1] for name in study.metrics(arm) if (match := re.fullmatch("split/(.+)/weight_share", name))
    ]


def _growth(study: Study, arm: Arm) -> tuple[int | None, pd.DataFrame]:
    """The step of the layers' curvature; and by seed and layer, the share's last value less the one then."""
    step = study.first_step(arm, "blocks/split/matvecs")
    metrics = {name: f"split/{name}/weight_share" for name in _layers_of(study, arm)}
    growth = {name: study.values(arm, m) - study.values(arm, m, step) for name, m in metrics.items()}
    return step, pd.DataFrame(growth)
