"""From series of frames to the splits of the task that the config names."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from equidyn.data._splits import Splits
from equidyn.data._windows import (
    Forecasts,
    Refinements,
    Series,
    Span,
    check_fractions,
    check_grid,
    check_patches,
    check_refinement,
    three_ranges,
)
from equidyn.data.files._orientation import warn_if_misoriented
from equidyn.data.files._roles import splits_by_name
from equidyn.data.files._series import StoredSeries, in_memory_if_small
from equidyn.errors import InputError, check_choice, check_integer
from equidyn.memory import check_fits

SPLITS = ("time", "simulation", "name")
_NAMES = ("training", "validation", "test")


def field_sizes(task: Mapping[str, Any]) -> list[int]:
    """The channels of each field in `task.inputs`."""
    check_integer("task.dimensions", dimensions := task.get("dimensions", 2), least=2, most=3)
    if not isinstance(task["inputs"], list | tuple) or not task["inputs"]:
        raise InputError(f"task.inputs is {task['inputs']!r}. List the fields, as in [vector,scalar].")
    for kind in task["inputs"]:
        check_choice("field in task.inputs", kind, ("scalar", "vector"))
    return [dimensions if kind == "vector" else 1 for kind in task["inputs"]]


def check_series(stored: Sequence[StoredSeries], task: Mapping[str, Any]) -> None:
    """Refuse series that do not have the task's channels, on one grid."""
    first, channels = stored[0], sum(field_sizes(task))
    for series in stored:
        if series.shape[1] != channels:
            raise InputError(
                f"{series.name} has {series.shape[1]} channel(s), and task.inputs={list(task['inputs'])} "
                f"describes {channels}. Correct task.inputs, or choose channels with data.channels."
            )
        if series.shape[2:] != first.shape[2:]:
            raise InputError(
                f"{series.name} has the grid {series.shape[2:]}, and {first.name} has {first.shape[2:]}. "
                "Use arrays of one size."
            )


def _ends_blank(series: Series) -> bool:
    """Row by row, since a whole frame may not fit in memory."""
    frames, _, rows, *_ = series.shape
    return not any(series[frames - 1 : frames, :, row : row + 1].any() for row in range(rows))


@dataclass(frozen=True)
class Cutting:
    """How series become the examples of `task`, which is to forecast or to super-resolve."""

    task: Mapping[str, Any]
    val_fraction: float
    test_fraction: float
    patch: int | None
    stride: int | None
    split: str = "time"
    rollout: int = 1
    train_rollout: int = 1

    def __post_init__(self) -> None:
        check_choice("task.name", self.task["name"], ("forecast", "super_resolve"))
        check_choice("data.split", self.split, SPLITS)
        check_fractions(self.val_fraction, self.test_fraction)
        check_patches(self.patch, self.stride, self.task.get("periodic", False))
        check_integer("task.frames", self._frames)
        check_integer("data.rollout", self.rollout)
        check_integer("data.train_rollout", self.train_rollout)
        if not self._forecasts:
            check_refinement(self._frames, self.task.get("factor", 0))

    @property
    def _frames(self) -> int:
        return self.task.get("frames", 1)

    @property
    def _forecasts(self) -> bool:
        return self.task["name"] == "forecast"

    def splits(self, stored: Sequence[StoredSeries], facts: dict[str, Any]) -> Splits:
        check_series(stored, self.task)
        _, channels, *space = stored[0].shape
        check_grid(space, self.patch, 1 if self._forecasts else self.task["factor"])
        steps = (self.train_rollout, self.rollout, self.rollout) if self._forecasts else (0, 0, 0)
        cells = self.patch ** len(space) if self.patch else math.prod(space)
        # Reading an example makes a few copies of it.
        check_fits(16 * (self._frames + max(steps)) * channels * cells, "One example", "Set data.patch.")
        times = self._times(stored, steps)
        series = in_memory_if_small(stored)
        warn_if_misoriented(series[0], stored[0].name, self.task["inputs"])
        if blank := [one.name for one, values in zip(stored, series, strict=True) if _ends_blank(values)]:
            warnings.warn(
                f"The last frame of {blank[0]} is all zeros. If its writer stopped early, cut the blank "
                "frames off: they would count in the scores.",
                stacklevel=1,
            )

        def examples(split: int, stride: int | None = None) -> Forecasts | Refinements:
            spans: list[Span] = [(series[i], span) for i, span in times[split].items()]
            if self._forecasts:
                return Forecasts(spans, self._frames, steps[split], self.patch, stride)
            return Refinements(spans, self._frames, self.task["factor"], self.patch, stride)

        return Splits(examples(0, self.stride), examples(1), examples(2), facts)

    def _times(self, stored: Sequence[StoredSeries], steps: Sequence[int]) -> list[dict[int, range]]:
        """For each split, the frames that it has of each series."""
        fractions = self.val_fraction, self.test_fraction
        named = splits_by_name([series.name for series in stored], self.split)
        if self.split == "time":
            thirds = [three_ranges(series.shape[0], *fractions) for series in stored]
            times = [dict(enumerate(spans)) for spans in zip(*thirds, strict=True)]
        else:
            parts = named or three_ranges(len(stored), *fractions)
            times = [{i: range(stored[i].shape[0]) for i in part} for part in parts]
        if named and not times[1]:
            for i in times[0]:
                times[0][i], times[1][i], _ = three_ranges(stored[i].shape[0], self.val_fraction, 0)
        for name, spans, count in zip(_NAMES, times, steps, strict=True):
            if not spans:
                raise InputError(
                    f"{len(stored)} simulation(s) leave none for {name}. "
                    "Set data.split=time, or change data.val_fraction and data.test_fraction."
                )
            for i, span in spans.items():
                needed = count + max(0, self._frames - span.start) if self._forecasts else self._frames
                if len(span) < needed:
                    raise InputError(
                        f"{stored[i].name} has {stored[i].shape[0]} frame(s). That leaves {len(span)} for "
                        f"{name}, where an example needs {needed}. Lower task.frames or data.rollout, change "
                        "data.val_fraction and data.test_fraction, or set data.split=simulation."
                    )
        return times
