"""Finding the study's arms among any runs, by what they are and not by where they lie."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from equidyn.plots._centred import centred_or_relative
from equidyn.plots._comparison import Runs, compare
from equidyn.plots._labels import MODEL_ORDER
from equidyn.plots._record import Curve
from equidyn.study._alike import check_comparable, check_seeds

DEFAULT_ALPHA = 1e-3
_TASKS = {
    "smoke_plumes": "smoke",
    "smoke_family": "rotation",
    "turbulence": "turbulence",
    "jhtdb": "turbulence",
}
_SMOKE_EXAMPLES = 116  # for training, at any resolution


@dataclass(frozen=True)
class Arm:
    """What the study varies. Runs of one arm differ only in their seeds."""

    task: str  # smoke, rotation or turbulence
    match: str
    model: str = "cnn"
    augment: bool = False
    level: int = 0  # of the smoke's asymmetry
    fraction: float = 1.0
    alpha: float | None = None  # None is the default weight, or else the only one that was run
    full_batch: bool = False

    @property
    def name(self) -> str:
        return self.model + ", augmented" * self.augment + ", full batch" * self.full_batch

    def but(self, **changes: Any) -> "Arm":
        return replace(self, **changes)


class Study:
    """Remembers which runs it has given out, so that a figure can say what it was made from."""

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
        """By seed, of the finished runs."""
        runs, curves = self._having(self._runs_of(arm), metric), {}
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
        return pd.Series({s: p.values[0] for s, p in self.points(arm, metric, step).items()}, dtype=float)

    def metrics(self, arm: Arm) -> list[str]:
        """In the order in which they were recorded."""
        return list(dict.fromkeys(name for r in self._runs_of(arm) for name in self.runs.records[r].metrics))

    def form(self, error: str) -> str:
        """The suffix under which to compare an equivariance error: `centred`, if all runs have that."""
        return centred_or_relative(self.runs, f"{error}_centred")[-1].rpartition("_")[2]

    def first_step(self, like: Arm, metric: str) -> int | None:
        """The first step at which any model has `metric`."""
        curves = [c for arm in self.models(like, metric) for c in self.curves(arm, metric).values()]
        return min((int(curve.steps[0]) for curve in curves), default=None)

    def has_given_any(self) -> bool:
        return bool(self._used)

    def scale(self) -> str:
        """What the runs that were given out were made at, and how many others were left out."""
        sizes: dict[str, dict[str, None]] = {}
        for run, arm in self._used.items():
            settings = self.runs.settings[run]
            sizes.setdefault(settings["scale"], {})[_sizes(arm, settings)] = None
        parts = [f"scale={scale}: {'; '.join(found)}" for scale, found in sizes.items()]
        fewest, most = min(self._counts), max(self._counts)
        seeds = f"{fewest} to {most} seeds" if fewest < most else f"{most} seed{'s' * (most > 1)}"
        lost = Counter(map(self.runs.reason, self._left_out))
        losses = ", ".join(f"{count} {reason}" for reason, count in sorted(lost.items()))
        return f"{'; '.join(parts)}. {seeds}." + f" Runs left out: {losses}." * bool(lost)

    def _like(self, like: Arm, metric: str, free: Iterable[str]) -> list[Arm]:
        """An arm whose runs all went wrong is not among them, but is counted as left out."""
        blank = dict.fromkeys([*free, *["alpha"] * (like.alpha is None)])
        arms = {arm: runs for arm, runs in self._arms.items() if arm.but(**blank) == like.but(**blank)}
        return [arm for arm, runs in arms.items() if self._having(runs, metric)]

    def _having(self, runs: list[str], metric: str) -> list[str]:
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
        """Against each other, and against the first run of this task that `metric` was taken from."""
        rows = [self.runs.settings[run] for run in runs]
        check_seeds(rows, metric, f"{arm.task} runs of {arm.name}")
        for row in rows[:1]:
            if arm.full_batch:
                row = {key: value for key, value in row.items() if key != "batch_size"}
            other, first = self._firsts.setdefault((arm.task, arm.match, metric), (arm, row))
            check_comparable([first, row], metric, f"{arm.task} runs of {other.name} and {arm.name}")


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
        task == "smoke" and settings["batch_size"] >= _SMOKE_EXAMPLES,
    )


def _sizes(arm: Arm, settings: dict[str, Any]) -> str:
    def count(key: str) -> int:
        return int(np.nan_to_num(settings.get(key) or 0))

    side, budget, width = (
        count("data.patch") or count("data.resolution"),
        count("model.parameters"),
        count("model.width"),
    )
    grid = f" on {side}{'³' if arm.task == 'turbulence' else '²'} cells" * bool(side)
    if arm.match == "width":
        size = f"the width of a plain CNN of {budget:,} parameters" if budget else f"{width} channels"
    else:
        size = f"{budget:,} parameters" if budget else f"the parameters of a plain CNN of {width} channels"
    steps = count("trainer.max_steps")
    length = f"{steps:,} steps" if steps > 0 else f"up to {count('trainer.max_epochs')} epochs"
    data = {"rotation": "the rotation set"}.get(arm.task, arm.task)
    return f"{data}{grid}, matched at {size}, {length}"
