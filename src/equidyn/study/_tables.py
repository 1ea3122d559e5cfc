"""The study's tables: a verdict on each claim of the reference study, then the scores and correlations.

The first comparison of a claim is the reference study's own, and gives the verdict. The others are controls.
The comparisons and the rules were fixed after pilot runs, so they are not blind to the results.
"""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

from equidyn.study._arms import (
    DEFAULT_ALPHA,
    ERROR,
    LIE,
    RELAXED,
    ROTATION,
    SMOKE,
    SMOKE_BY_WIDTH,
    TURBULENCE,
    TURBULENCE_BY_WIDTH,
    Arm,
    Estimate,
    Study,
    arms_with_layer_curvature,
    percent,
    share_growth,
)

Row = tuple[str, Estimate, str]  # what is compared, the effect, and the published figure
Range = tuple[float, float]
_UNPENALISED = RELAXED.but(alpha=0.0)  # the study's relaxed network on smoke
_RELAXED_GROUP = RELAXED.but(model="relaxed_group")
_STRICT = {"relaxed_steerable": "steerable", "relaxed_group": "group"}
_NEGLIGIBLE = 1.25  # the factor within which an effect "barely matters"
# From "Effect of equivariance on training dynamics": the original papers' figures, then its own rerun's.
PUBLISHED_MAE = {"cnn": (1.22, 0.992), "group": (1.12, 0.928), "relaxed_group": (1.00, 0.915)}
_PUBLISHED_RMSE = {
    "relaxed_group": ("0.73, 0.82", "0.90, 0.88"),
    "relaxed_steerable": ("0.67, 0.80", "0.67, 0.82"),
}
# The sign makes a larger value the one that should break more.
_PREDICTORS = {
    "Most negative breaking curvature": ("blocks/split/{}/breaking_min", -1),
    "Least breaking stiffness": ("blocks/split/{}/breaking_max", -1),
    "Gradient's breaking share": ("split/{}/gradient_share", 1),
    "Filter's breaking share": ("split/{}/weight_share", 1),
}


def claims_table(study: Study) -> pd.DataFrame:
    below_one, above_one = (0.0, 1.0), (1.0, math.inf)
    claims: dict[str, tuple[Range, Iterator[Row]]] = {
        "(a) Relaxed beats strict on symmetric data": (below_one, _better(study)),
        "(b) Relaxed is flatter": (below_one, _flatter(study)),
        "(c) No eigenvalue is negative": ((0.0, math.inf), _convex(study)),
        "(d) The penalty weight barely matters": ((1 / _NEGLIGIBLE, _NEGLIGIBLE), _penalty(study)),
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


def _ratio_to_strict(study: Study, relaxed: Arm, metric: str, strict: str | None = None) -> Estimate:
    other = relaxed.but(model=strict or _STRICT[relaxed.model], alpha=None)
    return Estimate.ratio(study.values(relaxed, metric), study.values(other, metric))


def _better(study: Study) -> Iterator[Row]:
    steerable, group = (SMOKE.but(model=model) for model in _STRICT)
    wide = SMOKE_BY_WIDTH.but(model="relaxed_steerable")
    name = "Test RMSE, relaxed_steerable"
    yield f"{name} without penalty / steerable", _ratio_to_strict(study, _UNPENALISED, "test/rmse"), "Below 1"
    yield "The same with the default penalty", _ratio_to_strict(study, steerable, "test/rmse"), ""
    yield "The same at matched width", _ratio_to_strict(study, wide, "test/rmse"), ""
    yield f"{name} without penalty / group", _ratio_to_strict(study, _UNPENALISED, "test/rmse", "group"), ""
    yield "Test RMSE, relaxed_group / group", _ratio_to_strict(study, group, "test/rmse"), ""
    published = np.divide(PUBLISHED_MAE["relaxed_group"], PUBLISHED_MAE["group"])
    effect = _ratio_to_strict(study, TURBULENCE.but(model="relaxed_group"), "test/mae")
    yield "Turbulence MAE, relaxed_group / group", effect, "{:.2f}; {:.2f} in the rerun".format(*published)


def _flatter(study: Study) -> Iterator[Row]:
    steerable, group = (SMOKE_BY_WIDTH.but(model=model) for model in _STRICT)
    cube = TURBULENCE_BY_WIDTH.but(model="relaxed_group")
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
        yield compared, _ratio_to_strict(study, arm, f"best/{metric}"), published


def _convex(study: Study) -> Iterator[Row]:
    for compared, arm, area, published in (
        (
            "Bottom eigenvalue, relaxed_steerable",
            SMOKE_BY_WIDTH.but(model="relaxed_steerable"),
            "ends",
            "None seen",
        ),
        ("The same, steerable", SMOKE_BY_WIDTH.but(model="steerable"), "ends", "None seen"),
        (
            "The same, relaxed_group on turbulence",
            TURBULENCE_BY_WIDTH.but(model="relaxed_group"),
            "hessian",
            "",
        ),
    ):
        values = study.values(arm, f"best/{area}/eig_min")
        yield f"{compared}: {(values < 0).sum()} of {len(values)} negative", Estimate.mean(values), published


def _penalty(study: Study) -> Iterator[Row]:
    def to_unpenalised(alpha: float, metric: str) -> Estimate:
        """A seed's effect is the geometric mean over the levels."""
        levels = study.varying(_UNPENALISED, "level", metric)
        arms = [(RELAXED.but(level=level, alpha=alpha), _UNPENALISED.but(level=level)) for level in levels]
        logs = pd.DataFrame([np.log(study.values(a, metric) / study.values(b, metric)) for a, b in arms])
        return Estimate.geometric(np.exp(logs.dropna(axis=1).mean()))

    error = f"{ERROR}_{study.form(ERROR)}"
    largest, *others = [a for a in study.varying(RELAXED, "alpha", error)[::-1] if a] or [DEFAULT_ALPHA]
    yield f"Equivariance error, weight {largest:g} / weight 0", to_unpenalised(largest, error), "About 1"
    for alpha in others:
        yield f"The same at weight {alpha:g}", to_unpenalised(alpha, error), ""
    yield f"Test RMSE, weight {largest:g} / weight 0", to_unpenalised(largest, "test/rmse"), ""


def _data(study: Study) -> Iterator[Row]:
    error = f"{ERROR}_{study.form(ERROR)}"
    level = max(study.varying(RELAXED, "level", error)[1:], default=9)

    def ratios(arm: Arm) -> pd.Series:
        return (study.values(arm.but(level=level), error) / study.values(arm, error)).dropna()

    augmented = SMOKE.but(augment=True)
    compared = f"Equivariance error of relaxed_steerable without penalty, level {level} / level 0"
    yield compared, Estimate.geometric(ratios(_UNPENALISED)), "Above 1"
    # Its training set is symmetric at every level, so its ratio is that of the stronger flow alone.
    effect = Estimate.ratio(ratios(_UNPENALISED), ratios(augmented))
    yield "That ratio over the augmented cnn's", effect, ""
    yield "The first ratio for relaxed_group", Estimate.geometric(ratios(_RELAXED_GROUP)), ""


def _lie(study: Study) -> Iterator[Row]:
    lie = f"{LIE}_{study.form(LIE)}"
    name = "Lie derivative, relaxed_steerable without penalty / steerable"
    yield name, _ratio_to_strict(study, _UNPENALISED, lie), "Below 1"
    yield "Lie derivative, relaxed_group / group", _ratio_to_strict(study, _RELAXED_GROUP, lie), ""


def smoke_table(study: Study) -> pd.DataFrame:
    """Each model's test RMSE over the plain CNN's."""
    rows: dict[str, dict[str, str]] = {}
    for fraction in study.varying(SMOKE, "fraction", "test/rmse")[::-1]:
        for level in study.varying(SMOKE.but(fraction=fraction), "level", "test/rmse"):
            plain = SMOKE.but(level=level, fraction=fraction)
            ratios = {
                arm.name: Estimate.ratio(study.values(arm, "test/rmse"), study.values(plain, "test/rmse"))
                for arm in study.models(plain, "test/rmse")
                if arm != plain
            }
            rows[f"Level {level}, {percent(fraction)}"] = {name: str(ratio) for name, ratio in ratios.items()}
    return pd.DataFrame.from_dict(rows, orient="index").fillna("-").reset_index(names="Data")


def rotation_table(study: Study) -> pd.DataFrame:
    """The RMSE of rollouts on held-out simulations, and on later frames."""
    splits, arms = {"Domain": "test_domain", "Future": "test"}, study.models(ROTATION, "test/rmse")
    rows = {
        arm.name: {name: _with_interval(study.values(arm, f"{split}/rmse")) for name, split in splits.items()}
        | _published_columns(list(_PUBLISHED_RMSE.get(arm.name, ())))
        for arm in arms
    }
    if arms:
        found = {name: study.values(arms[0], f"{split}/persistence_rmse") for name, split in splits.items()}
        rows["Repeating the last frame"] = {
            name: _constant(v) for name, v in found.items()
        } | _published_columns([])
    return pd.DataFrame.from_dict(rows, orient="index").reset_index(names="Model")


def turbulence_table(study: Study) -> pd.DataFrame:
    """Test MAE times 10, as published."""
    fractions = study.varying(TURBULENCE, "fraction", "test/mae")[::-1]

    def cells(arm: Arm, metric: str) -> dict[str, str]:
        values = {f: 10 * study.values(arm.but(fraction=f), metric) for f in fractions}
        form = _constant if "interpolation" in metric else _with_interval
        return {f"{percent(fraction)} of the training set": form(v) for fraction, v in values.items()}

    arms, rows = study.models(TURBULENCE, "test/mae", "fraction"), {}
    for arm in arms:
        published = [f"{x:.3f}".removesuffix("0") for x in PUBLISHED_MAE.get(arm.name, ())]
        rows[arm.name] = cells(arm, "test/mae") | _published_columns(published)
    if arms:
        rows["Trilinear interpolation"] = cells(arms[0], "test/interpolation_mae") | _published_columns([])
    return pd.DataFrame.from_dict(rows, orient="index").reset_index(names="Model")


def _published_columns(published: list[str]) -> dict[str, str]:
    return dict(zip(("Original papers", "The study's rerun"), published or ["-", "-"], strict=True))


def _with_interval(values: pd.Series) -> str:
    return str(Estimate.mean(values))


def _constant(values: pd.Series) -> str:
    return str(Estimate.mean(values[:1]))


def prediction_table(study: Study) -> pd.DataFrame:
    """Within each run, the rank correlation over layers of a predictor with the share's later growth."""
    rows: dict[str, dict[str, str]] = {}
    for arm in arms_with_layer_curvature(study):
        step, growth = share_growth(study, arm)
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
