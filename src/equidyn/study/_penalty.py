"""Does the penalty impose equivariance, or does the data?"""

import numpy as np
from matplotlib.figure import Figure

from equidyn.study._page import Page, share_y
from equidyn.study._study import Arm, Study

ERROR, LIE = "best/equivariance/error", "best/equivariance/lie"
RELAXED = Arm("smoke", "parameters", "relaxed_steerable")


def equivariance_error(study: Study) -> Figure:
    form = study.form(ERROR)
    return _by_penalty(
        study, "Equivariance error under quarter turns", f"{ERROR}_{form}", f"{form.title()} error"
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
                    axes.plot(*ends, color="#555555", **page.sheet.mark("floor of the grid"))
            axes.axvline(len(weights) - 0.3, color="#999999", linewidth=0.6)
            axes.set_xticks(
                [*places[: len(weights)], np.mean(places[len(weights) :] or places[-1:])],
                [*(f"{arm.alpha:g}".replace("e-0", "e-") for arm in weights), "others" * bool(others)],
                rotation=45,
            )
            axes.grid(visible=False, axis="x")
            axes.set(title=f"Level {level}", xlabel="Penalty weight", ylabel=label)
        if metric != "test/rmse":  # the levels' velocities have different sizes
            share_y(panels)
    return page.figure
