"""A verdict on each of the reference study's claims.

The first comparison of a claim is the study's own, measured without its weak points, and gives the verdict.
The others are controls. All of them, and the rules, were fixed after pilot runs.
"""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from equidyn.study import _curvature as _curvature
from equidyn.study import _generalisation as _generalisation
from equidyn.study._estimates import Estimate
from equidyn.study._generalisation import PUBLISHED_MAE
from equidyn.study._penalty import ERROR, LIE, RELAXED
from equidyn.study._study import DEFAULT_ALPHA, Arm, Study

Row = tuple[str, Estimate, str]  # what is compared, the effect, and the published figure
Range = tuple[float, float]

_UNPENALISED = RELAXED.but(alpha=0.0)  # the study's relaxed network on smoke
_STRICT = {"relaxed_steerable": "steerable", "relaxed_group": "group"}
_BARELY = 1.25  # a factor


def claims_table(study: Study) -> pd.DataFrame:
    below_one, above_one = (0.0, 1.0), (1.0, math.inf)
    claims: dict[str, tuple[Range, Iterator[Row]]] = {
        "(a) Relaxed beats strict on symmetric data": (below_one, _better(study)),
        "(b) Relaxed is flatter": (below_one, _flatter(study)),
        "(c) No eigenvalue is negative": ((0.0, math.inf), _convex(study)),
        "(d) The penalty weight barely matters": ((1 / _BARELY, _BARELY), _penalty(study)),
        "(e) The data's symmetry drives the learned equivariance": (above_one, _data(study)),
        "(f) Relaxed has the lower Lie derivative on symmetric data": (below_one, _lie(study)),
    }
    rows = []
    for claim, (allowed, comparisons) in claims.items():
        for i, (compared, effect, published) in enumerate(comparisons):
            found = verdict(effect, allowed)
            rows.append(
                ["" if i else claim, found if i else f"**{found}**", compared, str(effect), published]
            )
    return pd.DataFrame(
        rows, columns=["Claim", "Verdict", "Comparison", "Effect (95% interval)", "Published"]
    )


def verdict(effect: Estimate, allowed: Range) -> str:
    """It holds if all of the interval lies in the range that the claim allows, and fails if none does."""
    if not effect.n:
        return "not run"
    if allowed[0] < effect.low and effect.high < allowed[1]:
        return "holds"
    return "fails" if effect.high < allowed[0] or allowed[1] < effect.low else "unresolved"


def _over_strict(study: Study, relaxed: Arm, metric: str, strict: str | None = None) -> Estimate:
    other = relaxed.but(model=strict or _STRICT[relaxed.model], alpha=None)
    return Estimate.ratio(study.values(relaxed, metric), study.values(other, metric))


def _better(study: Study) -> Iterator[Row]:
    steerable, group = (_generalisation.SMOKE.but(model=model) for model in _STRICT)
    wide = _curvature.SMOKE.but(model="relaxed_steerable")
    name = "Test RMSE, relaxed_steerable"
    yield f"{name} without penalty / steerable", _over_strict(study, _UNPENALISED, "test/rmse"), "Below 1"
    yield "The same with the default penalty", _over_strict(study, steerable, "test/rmse"), ""
    yield "The same at matched width", _over_strict(study, wide, "test/rmse"), ""
    yield f"{name} without penalty / group", _over_strict(study, _UNPENALISED, "test/rmse", "group"), ""
    yield "Test RMSE, relaxed_group / group", _over_strict(study, group, "test/rmse"), ""
    published = np.divide(PUBLISHED_MAE["relaxed_group"], PUBLISHED_MAE["group"])
    effect = _over_strict(study, _generalisation.TURBULENCE.but(model="relaxed_group"), "test/mae")
    yield "Turbulence MAE, relaxed_group / group", effect, "{:.2f}; {:.2f} in the rerun".format(*published)


def _flatter(study: Study) -> Iterator[Row]:
    steerable, group = (_curvature.SMOKE.but(model=model) for model in _STRICT)
    cube = _curvature.TURBULENCE.but(model="relaxed_group")
    for compared, arm, metric, published in (
        (
            "Top eigenvalue in filter coordinates, relaxed_steerable / steerable",
            steerable,
            "filter/eig_1",
            "",
        ),
        ("The same, each layer in units of its norm", steerable, "filter_scaled/eig_1", ""),
        ("The same in their own parameters", steerable, "hessian/eig_1", "Far below 1"),
        ("Random sharpness of those two", steerable, "sharpness/random", "Below 1"),
        ("Top eigenvalue in filter coordinates, relaxed_group / group", group, "filter/eig_1", ""),
        ("The same on turbulence", cube, "filter/eig_1", "Not computed"),
        ("Random sharpness on turbulence", cube, "sharpness/random", "Below 1"),
    ):
        yield compared, _over_strict(study, arm, f"best/{metric}"), published


def _convex(study: Study) -> Iterator[Row]:
    for compared, arm, area, published in (
        (
            "Bottom eigenvalue, relaxed_steerable",
            _curvature.SMOKE.but(model="relaxed_steerable"),
            "ends",
            "None seen",
        ),
        ("The same, steerable", _curvature.SMOKE.but(model="steerable"), "ends", "None seen"),
        (
            "The same, relaxed_group on turbulence",
            _curvature.TURBULENCE.but(model="relaxed_group"),
            "hessian",
            "",
        ),
    ):
        values = study.values(arm, f"best/{area}/eig_min")
        yield f"{compared}: {(values < 0).sum()} of {len(values)} negative", Estimate.mean(values), published


def _penalty(study: Study) -> Iterator[Row]:
    def over_none(alpha: float, metric: str) -> Estimate:
        """A seed's effect is the geometric mean over the levels."""
        levels = study.varying(_UNPENALISED, "level", metric)
        arms = [(RELAXED.but(level=level, alpha=alpha), _UNPENALISED.but(level=level)) for level in levels]
        logs = pd.DataFrame([np.log(study.values(a, metric) / study.values(b, metric)) for a, b in arms])
        return Estimate.geometric(np.exp(logs.dropna(axis=1).mean()))

    error = f"{ERROR}_{study.form(ERROR)}"
    largest, *others = [a for a in study.varying(RELAXED, "alpha", error)[::-1] if a] or [DEFAULT_ALPHA]
    yield f"Equivariance error, weight {largest:g} / weight 0", over_none(largest, error), "About 1"
    for alpha in others:
        yield f"The same at weight {alpha:g}", over_none(alpha, error), ""
    yield f"Test RMSE, weight {largest:g} / weight 0", over_none(largest, "test/rmse"), ""


def _data(study: Study) -> Iterator[Row]:
    error = f"{ERROR}_{study.form(ERROR)}"
    level = max(study.varying(RELAXED, "level", error)[1:], default=9)

    def ratios(arm: Arm) -> pd.Series:
        return (study.values(arm.but(level=level), error) / study.values(arm, error)).dropna()

    augmented = _generalisation.SMOKE.but(augment=True)
    compared = f"Equivariance error of relaxed_steerable without penalty, level {level} / level 0"
    yield compared, Estimate.geometric(ratios(_UNPENALISED)), "Above 1"
    # Its training set is symmetric at every level, so its ratio is that of the stronger flow alone.
    effect = Estimate.ratio(ratios(_UNPENALISED), ratios(augmented))
    yield "That ratio over the augmented cnn's", effect, ""
    yield (
        "The first ratio for relaxed_group",
        Estimate.geometric(ratios(RELAXED.but(model="relaxed_group"))),
        "",
    )


def _lie(study: Study) -> Iterator[Row]:
    lie = f"{LIE}_{study.form(LIE)}"
    name = "Lie derivative, relaxed_steerable without penalty / steerable"
    yield name, _over_strict(study, _UNPENALISED, lie), "Below 1"
    yield (
        "Lie derivative, relaxed_group / group",
        _over_strict(study, RELAXED.but(model="relaxed_group"), lie),
        "",
    )
