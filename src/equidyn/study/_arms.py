"""The study's arms: finding their runs by their settings, and estimating a mean or a ratio over their seeds.

An arm is one combination of what the study varies. Runs that differ in anything else are never pooled.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from equidyn.errors import InputError
from equidyn.plots import (
    MODEL_ORDER,
    Curve,
    Runs,
    Settings,
    centred_or_relative,
    compare,
    differing_settings,
    format_setting,
    half_interval,
)

DEFAULT_ALPHA = 1e-3
ERROR, LIE = "best/equivariance/error", "best/equivariance/lie"
_TASKS = {
    "smoke_plumes": "smoke",
    "smoke_family": "rotation",
    "turbulence": "turbulence",
    "jhtdb": "turbulence",
}
_SCORES = ("train", "val", "test", "test_domain", "early_stopping")
_VARIED = re.compile(
    r"model(\.(name|alpha|_target_|layer\..*))?|optimizer\.lr|augment|train_fraction|data\.level"
    r"|fingerprint|experiment"
)
_ADVICE = "Load one sweep's folder, such as runs/study, or select rows."


@dataclass(frozen=True)
class Arm:
    """What the study varies. Runs of one arm differ only in their seeds."""

    task: str  # smoke, rotation or turbulence
    match: str  # what the models have in common: "parameters" or "width"
    model: str = "cnn"
    augment: bool = False
    level: int = 0  # of the smoke's asymmetry
    fraction: float = 1.0
    alpha: float | None = None  # None is the default weight, or else the only one that was run
    full_batch: bool = False

    @property
    def name(self) -> str:
        return (
            self.model + (", augmented" if self.augment else "") + (", full batch" if self.full_batch else "")
        )

    def but(self, **changes: Any) -> "Arm":
        """A copy with these fields changed."""
        return replace(self, **changes)


SMOKE, ROTATION, TURBULENCE = (Arm(task, "parameters") for task in ("smoke", "rotation", "turbulence"))
SMOKE_BY_WIDTH, TURBULENCE_BY_WIDTH = Arm("smoke", "width"), Arm("turbulence", "width")
RELAXED = SMOKE.but(model="relaxed_steerable")


class Study:
    """Runs, looked up by arm. It remembers which were used, so that a figure can state its sources."""

    def __init__(self, runs: Runs) -> None:
        self.runs = compare(runs)
        self._arms: dict[Arm, list[str]] = {}
        for run, settings in self.runs.settings.items():
            if (arm := _arm_of(settings)) is not None:
                self._arms.setdefault(arm, []).append(run)
        self._used: dict[str, Arm] = {}
        self._left_out: set[str] = set()
        self._firsts: dict[tuple[str, str, str], tuple[Arm, dict[str, Any]]] = {}
        self._counts: set[int] = set()

    def varying(self, like: Arm, field: str, metric: str) -> list[Any]:
        """In order, the values of `field` for which `like`, with any model, has runs with `metric`."""
        found = {getattr(arm, field) for arm in self._like(like, metric, (field, "model", "augment"))}
        return sorted(found - {None})

    def models(self, like: Arm, metric: str, *free: str) -> list[Arm]:
        """`like`, with each model that has runs with `metric`, at any value of the `free` fields."""
        found = {(arm.model, arm.augment) for arm in self._like(like, metric, ("model", "augment", *free))}
        order = {name: i for i, name in enumerate(MODEL_ORDER)}
        ranked = sorted(found, key=lambda pair: (order.get(pair[0], len(order)), pair))
        return [like.but(model=model, augment=augment) for model, augment in ranked]

    def curves(self, arm: Arm, metric: str) -> dict[int, Curve]:
        """The curve of `metric` in each of the arm's finished runs, by seed."""
        runs, curves = self._finished_with(self._runs_of(arm), metric), {}
        self._check(arm, metric, runs)
        for run in runs:
            curves[self.runs.settings[run]["seed"]] = self.runs.records[run].curve(metric)
            self._used[run] = arm
        self._counts |= {len(curves)} - {0}
        return dict(sorted(curves.items()))

    def points(self, arm: Arm, metric: str, step: int | None = None) -> dict[int, Curve]:
        """By seed, the one point at `step`, or else the last."""
        points = {
            seed: curve[-1:] if step is None else curve[curve.steps == step]
            for seed, curve in self.curves(arm, metric).items()
        }
        return {seed: point for seed, point in points.items() if len(point.steps)}

    def values(self, arm: Arm, metric: str, step: int | None = None) -> pd.Series:
        """The value of `metric` at `step`, or else its last one, indexed by seed."""
        return pd.Series({s: p.values[0] for s, p in self.points(arm, metric, step).items()}, dtype=float)

    def metrics(self, arm: Arm) -> list[str]:
        """The names of the arm's metrics, in the order in which they were recorded."""
        return list(dict.fromkeys(name for r in self._runs_of(arm) for name in self.runs.records[r].metrics))

    def form(self, error: str) -> str:
        """The suffix under which to compare an equivariance error: `centred`, if all runs have that."""
        return centred_or_relative(self.runs, f"{error}_centred")[-1].rpartition("_")[2]

    def first_step(self, like: Arm, metric: str) -> int | None:
        """The first step at which any model has `metric`."""
        curves = [c for arm in self.models(like, metric) for c in self.curves(arm, metric).values()]
        return min((int(curve.steps[0]) for curve in curves), default=None)

    def has_used_runs(self) -> bool:
        return bool(self._used)

    def scale(self) -> str:
        """A sentence on the sizes and the number of seeds of the runs used, and on those left out."""
        sizes: dict[str, dict[str, None]] = {}
        for run, arm in self._used.items():
            settings = self.runs.settings[run]
            sizes.setdefault(settings["scale"], {})[_sizes(arm, settings)] = None
        parts = [f"scale={scale}: {'; '.join(found)}" for scale, found in sizes.items()]
        fewest, most = min(self._counts), max(self._counts)
        seeds = f"{fewest} to {most} seeds" if fewest < most else f"{most} seed{'s' if most > 1 else ''}"
        lost = Counter(map(self.runs.reason, self._left_out))
        left_out = ", ".join(f"{count} {reason}" for reason, count in sorted(lost.items()))
        return f"{'; '.join(parts)}. {seeds}." + (f" Runs left out: {left_out}." if lost else "")

    def _like(self, like: Arm, metric: str, free: Iterable[str]) -> list[Arm]:
        """The arms with `metric` that equal `like` except in the `free` fields, and have a finished run."""
        blank = dict.fromkeys([*free, "alpha"] if like.alpha is None else free)
        arms = {arm: runs for arm, runs in self._arms.items() if arm.but(**blank) == like.but(**blank)}
        return [arm for arm, runs in arms.items() if self._finished_with(runs, metric)]

    def _finished_with(self, runs: list[str], metric: str) -> list[str]:
        self._left_out |= {run for run in runs if not self.runs.is_finished(run)}
        return [
            run for run in runs if self.runs.is_finished(run) and metric in self.runs.records[run].metrics
        ]

    def _runs_of(self, arm: Arm) -> list[str]:
        if arm.alpha is not None:
            return self._arms.get(arm, [])
        weights = [other for other in self._arms if other.but(alpha=None) == arm]
        chosen = [other for other in weights if other.alpha == DEFAULT_ALPHA] or weights
        return [run for other in chosen for run in self._arms[other]]

    def _check(self, arm: Arm, metric: str, runs: list[str]) -> None:
        """Refuse runs that differ from each other, or from the first run of this task used for `metric`."""
        rows = [self.runs.settings[run] for run in runs]
        if difference := _difference(rows, metric):
            name = f"{arm.task} runs of {arm.name}"
            raise InputError(f"The {name} differ in {difference}, not only in their seeds. {_ADVICE}")
        for row in rows[:1]:
            if arm.full_batch:
                row = {key: value for key, value in row.items() if key != "batch_size"}
            other, first = self._firsts.setdefault((arm.task, arm.match, metric), (arm, row))
            _check_comparable([first, row], metric, f"{arm.task} runs of {other.name} and {arm.name}")


def arms_with_layer_curvature(study: Study) -> list[Arm]:
    """The arms in which the symmetry-breaking curvature was measured layer by layer."""
    like, metric = SMOKE_BY_WIDTH, "blocks/split/matvecs"
    levels = study.varying(like, "level", metric)
    return [arm for level in levels for arm in study.models(like.but(level=level), metric)]


def layer_names(study: Study, arm: Arm) -> list[str]:
    return [
        match[1] for name in study.metrics(arm) if (match := re.fullmatch("split/(.+)/weight_share", name))
    ]


def share_growth(study: Study, arm: Arm) -> tuple[int | None, pd.DataFrame]:
    """The step at which the layers' curvature was measured, and the later growth of their breaking shares.

    The growth has a row for each seed and a column for each layer.
    """
    step = study.first_step(arm, "blocks/split/matvecs")
    metrics = {name: f"split/{name}/weight_share" for name in layer_names(study, arm)}
    growth = {name: study.values(arm, m) - study.values(arm, m, step) for name, m in metrics.items()}
    return step, pd.DataFrame(growth)


def _arm_of(settings: dict[str, Any]) -> Arm | None:
    task = _TASKS.get(str(settings.get("data._target_")).removeprefix("equidyn.data."))
    if (
        task is None
        or settings.get("data.symmetry") not in (None, "rotation")
        or settings["checkpoints_only"]
    ):
        return None
    return Arm(
        task,
        settings["model.match"],
        settings["model"],
        bool(settings["augment"]),
        int(settings.get("data.level") or 0),
        float(settings["train_fraction"]),
        float(settings["model.alpha"]) if settings["model"].startswith("relaxed") else None,
        task == "smoke" and _is_full_batch(settings),
    )


def _is_full_batch(settings: dict[str, Any]) -> bool:
    """Whether a batch would hold the whole training set. A run on a fraction of it is not a control."""
    examples = settings.get("train_examples") or math.inf
    return bool(round(settings["batch_size"] * settings["train_fraction"]) >= examples)


def _sizes(arm: Arm, settings: dict[str, Any]) -> str:
    def count(key: str) -> int:
        return int(np.nan_to_num(settings.get(key) or 0))

    side = count("data.patch") or count("data.resolution")
    budget, width = count("model.parameters"), count("model.width")
    grid = f" on {side}{'³' if arm.task == 'turbulence' else '²'} cells" if side else ""
    if arm.match == "width":
        size = f"the width of a plain CNN of {budget:,} parameters" if budget else f"{width} channels"
    else:
        size = f"{budget:,} parameters" if budget else f"the parameters of a plain CNN of {width} channels"
    steps = count("trainer.max_steps")
    length = f"{steps:,} steps" if steps > 0 else f"up to {count('trainer.max_epochs')} epochs"
    data = {"rotation": "the rotation set"}.get(arm.task, arm.task)
    return f"{data}{grid}, matched at {size}, {length}"


def _check_comparable(rows: Sequence[Settings], metric: str, name: str) -> None:
    shared = [
        {key: value for key, value in row.items() if not _VARIED.fullmatch(key)}
        | {"callbacks.augment": bool(row["augment"]) and row.get("callbacks.augment") is not False}
        for row in rows
    ]
    if difference := _difference(shared, metric):
        raise InputError(f"The {name} differ in {difference}, so their {metric} is not comparable. {_ADVICE}")


def _difference(rows: Sequence[Settings], metric: str) -> str | None:
    """The first key that differs, with its values. Probes do not change training, and so no score."""
    is_score = metric.partition("/")[0] in _SCORES
    for key in differing_settings(list(rows)):
        if not (is_score and key.startswith("callbacks.")):
            return f"{key} ({', '.join(sorted({format_setting(row[key]) for row in rows if key in row}))})"
    return None


@dataclass(frozen=True)
class Estimate:
    """A mean over `n` seeds, with its 95% interval from `low` to `high`.

    The interval is NaN for one seed. All three numbers are NaN if there is no seed, or if any value is null.
    """

    value: float
    low: float
    high: float
    n: int

    @classmethod
    def mean(cls, values: pd.Series | np.ndarray) -> Self:
        """The arithmetic mean, with Student's interval."""
        values, n = np.asarray(values, float), len(values)
        centre = values.mean() if n else math.nan
        half = float(half_interval(values))
        return cls(centre, centre - half, centre + half, n)

    @classmethod
    def geometric(cls, values: pd.Series | np.ndarray) -> Self:
        """The geometric mean, from the mean of the logarithms. A value that is not positive is null."""
        values = np.asarray(values, float)
        logs = cls.mean(np.log(np.where(values > 0, values, np.nan)))
        return cls(math.exp(logs.value), math.exp(logs.low), math.exp(logs.high), logs.n)

    @classmethod
    def ratio(cls, top: pd.Series, bottom: pd.Series) -> Self:
        """The geometric mean of `top / bottom`, paired by seed: runs with one seed share their batches."""
        top, bottom = top.align(bottom, join="inner")
        return cls.geometric(top / bottom)

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "null" if self.n else "-"
        value, low, high = (as_number(x) for x in (self.value, self.low, self.high))
        return value if math.isnan(self.low) else f"{value} ({low} to {high})"


def as_number(value: float) -> str:
    """Three significant digits, with a true minus sign."""
    text = f"{value:#.3g}".rstrip(".")
    return (f"{float(text):,.0f}" if 1e3 <= abs(float(text)) < 1e7 else text).replace("-", "\N{MINUS SIGN}")


def percent(fraction: float) -> str:
    return f"{100 * fraction:g}%"
