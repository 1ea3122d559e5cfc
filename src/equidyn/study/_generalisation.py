"""Does equivariance help generalisation?"""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from equidyn.study._estimates import Estimate
from equidyn.study._page import Page, share_y
from equidyn.study._study import Arm, Study

SMOKE, ROTATION, TURBULENCE = (Arm(task, "parameters") for task in ("smoke", "rotation", "turbulence"))

# From "Effect of equivariance on training dynamics": the original papers' figures, then its own rerun's.
PUBLISHED_MAE = {"cnn": (1.22, 0.992), "group": (1.12, 0.928), "relaxed_group": (1.00, 0.915)}
_PUBLISHED_RMSE = {
    "relaxed_group": ("0.73, 0.82", "0.90, 0.88"),
    "relaxed_steerable": ("0.67, 0.80", "0.67, 0.82"),
}


def smoke_curves(study: Study, split: str) -> Figure:
    page, metric = Page(study), f"{split}/rmse"
    title, label = {
        "train": ("Training error on smoke, of one teacher-forced step", "RMSE"),
        "val": ("Validation error on smoke, of free rollouts", "Rollout RMSE"),
    }[split]
    levels = study.varying(SMOKE, "level", metric)
    with page.panels(title, len(levels)) as panels:
        for axes, level in zip(panels, levels, strict=False):
            page.courses(axes, SMOKE.but(level=level), metric, log=True)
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
            page.points(axes, rows, [_share(fraction) for fraction in fractions], log=False)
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
            page.courses(axes, like, metric, log=False)
            _baseline(page, axes, like, f"{split}/interpolation_mae", "interpolation")
            axes.set(title=f"{_share(fraction)} of the training set", ylabel="MAE")
        share_y(panels)
    return page.figure


def turbulence_table(study: Study) -> pd.DataFrame:
    """Test MAE times 10, as published."""
    fractions = study.varying(TURBULENCE, "fraction", "test/mae")[::-1]

    def cells(arm: Arm, metric: str) -> dict[str, str]:
        values = {f: 10 * study.values(arm.but(fraction=f), metric) for f in fractions}
        form = _constant if "interpolation" in metric else _with_interval
        return {f"{_share(fraction)} of the training set": form(v) for fraction, v in values.items()}

    arms, rows = study.models(TURBULENCE, "test/mae", "fraction"), {}
    for arm in arms:
        published = [f"{x:.3f}".removesuffix("0") for x in PUBLISHED_MAE.get(arm.name, ())]
        rows[arm.name] = cells(arm, "test/mae") | _beside(published)
    if arms:
        rows["Trilinear interpolation"] = cells(arms[0], "test/interpolation_mae") | _beside([])
    return pd.DataFrame.from_dict(rows, orient="index").reset_index(names="Model")


def rotation_table(study: Study) -> pd.DataFrame:
    """The RMSE of rollouts on held-out simulations, and on later frames."""
    splits, arms = {"Domain": "test_domain", "Future": "test"}, study.models(ROTATION, "test/rmse")
    rows = {
        arm.name: {name: _with_interval(study.values(arm, f"{split}/rmse")) for name, split in splits.items()}
        | _beside(list(_PUBLISHED_RMSE.get(arm.name, ())))
        for arm in arms
    }
    if arms:
        found = {name: study.values(arms[0], f"{split}/persistence_rmse") for name, split in splits.items()}
        rows["Repeating the last frame"] = {name: _constant(v) for name, v in found.items()} | _beside([])
    return pd.DataFrame.from_dict(rows, orient="index").reset_index(names="Model")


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
            rows[f"Level {level}, {_share(fraction)}"] = {name: str(ratio) for name, ratio in ratios.items()}
    return pd.DataFrame.from_dict(rows, orient="index").fillna("-").reset_index(names="Data")


def _baseline(page: Page, axes: Axes, like: Arm, metric: str, name: str) -> None:
    """It depends on the data alone, so any model's runs have it."""
    for arm in page.study.models(like, metric)[:1]:
        for value in page.study.values(arm, metric)[:1]:
            axes.axhline(value, color="#555555", **page.sheet.mark(name))


def _beside(published: list[str]) -> dict[str, str]:
    return dict(zip(("Original papers", "The study's rerun"), published or ["-", "-"], strict=True))


def _with_interval(values: pd.Series) -> str:
    return str(Estimate.mean(values))


def _constant(values: pd.Series) -> str:
    return str(Estimate.mean(values[:1]))


def _share(fraction: float) -> str:
    return f"{100 * fraction:g}%"
