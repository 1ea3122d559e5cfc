"""When, and in which layer, does a network break symmetry, and does curvature predict it?"""

import re

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import spearmanr

from equidyn.plots._style import ordered_colour
from equidyn.plots.study._estimates import Estimate
from equidyn.plots.study._page import Page
from equidyn.plots.study._study import Arm, Study

SMOKE = Arm("smoke", "width")

_COURSES = {
    "split/weight_share": ("Filters", "Share that breaks symmetry"),
    "equivariance/error_relative": ("Equivariance error", "Error / norm of the output"),
    "whole/split/breaking_min": ("Breaking curvature", "Bottom eigenvalue"),
}
# The sign makes a larger value the one that should break more.
_PREDICTORS = {
    "Most negative breaking curvature": ("blocks/split/{}/breaking_min", -1),
    "Least breaking stiffness": ("blocks/split/{}/breaking_max", -1),
    "Gradient's breaking share": ("split/{}/gradient_share", 1),
    "Filter's breaking share": ("split/{}/weight_share", 1),
}


def breaking(study: Study) -> Figure:
    page, levels = Page(study), study.varying(SMOKE, "level", "split/weight_share")
    title = "Symmetry breaking on smoke, from the same equivariant filters"
    with page.panels(title, len(_COURSES) * len(levels), len(_COURSES)) as panels:
        for column, (metric, (name, label)) in enumerate(_COURSES.items()):
            for axes, level in zip(panels[column :: len(_COURSES)], levels, strict=False):
                page.courses(axes, SMOKE.but(level=level), metric, log=False, early=True)
                axes.set(title=f"{name}, level {level}", ylabel=label)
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
            axes.set(title=f"{arm.name}, level {arm.level}", ylabel="Share that breaks symmetry")
    return page.figure


def prediction(study: Study) -> Figure:
    page, arms = Page(study), _with_blocks(study)
    title = (
        "How a layer's breaking share grows after its curvature is measured. A point is one layer of one seed"
    )
    with page.panels(title, len(arms)) as panels:
        for axes, arm in zip(panels, arms, strict=False):
            step, growth = _growth(study, arm)
            for i, name in enumerate(growth):
                colour = ordered_colour(i, growth.shape[1])
                style = page.sheet.key.setdefault(
                    f"layer {i + 1}", {"color": colour, "marker": "o", "linestyle": ""}
                )
                for seed, point in study.points(arm, f"blocks/split/{name}/breaking_min", step).items():
                    mark = page.sheet.mark("not converged") if point.doubtful[0] else {}
                    axes.plot(point.values, [growth[name][seed]], **style | mark)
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
            correlations = [spearmanr(early.loc[seed], growth.loc[seed]).statistic for seed in growth.index]
            row[label] = str(Estimate.mean(np.array(correlations)))
    return pd.DataFrame.from_dict(rows, orient="index").reset_index(names="Model")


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
