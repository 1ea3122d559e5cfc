"""The data sets that read users' files, and how their frames are split and cut into examples."""

import math
import re
import warnings
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from equidyn.data._splits import Load, Splits, staged
from equidyn.data._windows import (
    ForecastWindows,
    Series,
    Span,
    SuperResolutionWindows,
    check_fractions,
    check_grid,
    check_patches,
    check_super_resolution,
    split_ranges,
)
from equidyn.data.files._arrays import Array, check_link, choose
from equidyn.data.files._axes import check_order, warn_if_misoriented
from equidyn.data.files._finding import File, files_in, frame_order, matches, splits_by_name
from equidyn.data.files._formats import arrays_in
from equidyn.data.files._series import (
    Part,
    Selection,
    StoredSeries,
    check_precision,
    find_series,
    in_memory_if_small,
    units_of,
)
from equidyn.errors import InputError, check_choice, check_integer
from equidyn.files import Location, as_path
from equidyn.memory import check_fits
from equidyn.seeds import private_generator

READER = 2
"""The version of how files are read. Version 1 heeds no names of axes, links, or signs in names."""


@staged
def fields(
    data_dir: Location,
    path: Location,
    task: Mapping[str, Any],
    key: str | Sequence[str] | None = None,
    axes: str | None = None,
    channels: Sequence[int] | None = None,
    labels: str | None = None,
    split: str = "time",
    val_fraction: float = 0.15,
    test_fraction: float = 0.15,
    rollout: int = 1,
    train_rollout: int = 1,
    patch: int | None = None,
    stride: int | None = None,
    offset: float | Sequence[float] | None = None,
    scale: float | Sequence[float] | None = None,
    reader: int = READER,
) -> Load:
    """Your own fields, from NumPy, torch, HDF5, netCDF, Zarr or MATLAB files.

    Small data is loaded at once, and large data is read example by example. docs/own-data.md has the rules.

    Args:
        data_dir: Where archives are unpacked. Nothing else is written.
        path: A file, a Zarr store, a folder, a zip, or a pattern with `*`.
        task: The config's section `task`: its `name` (`forecast`, `super_resolve` or `classify`) and `inputs`
            (`vector` or `scalar` for each field), and perhaps `dimensions`, `frames`, `factor`, `classes`
            and `periodic`.
        key: The array in a file. A list joins arrays as channels, and `*` matches a series.
        axes: One letter an axis, of `n` (simulation or example), `t`, `c`, `z`, `y` and `x`. By default they
            follow from the file's names for them, or from the shape.
        channels: The channels to use, in order.
        labels: To classify: the key of the class indices, or a file of them.
        split: Whether validation and test are the last frames (`time`), the last simulations (`simulation`),
            or those that are called so (`name`).
        val_fraction: The share for validation.
        test_fraction: The share for testing.
        rollout: The target frames of a validation or test forecast.
        train_rollout: The target frames of a training forecast.
        patch: The side of an example in cells, or None for the whole grid.
        stride: The cells between training patches. By default they lie side by side.
        offset: Values are read as `(value - offset) / scale`. A number, or one for each field.
        scale: See `offset`.
        reader: The version of the rules for reading. Stored runs may need 1.

    Returns:
        Splits with the shapes that `Splits` describes.

    Examples:
        >>> import numpy, tempfile
        >>> with tempfile.TemporaryDirectory() as name:
        ...     numpy.save(path := Path(name, "flow.npy"), numpy.ones((20, 2, 4, 5)))
        ...     splits = fields(name, path, {"name": "forecast", "inputs": ["vector"], "frames": 3})
        >>> [tuple(part.shape) for part in splits.train[0]]
        [(6, 4, 5), (1, 2, 4, 5)]
    """
    data_dir = as_path(data_dir)
    check_choice("task.name", task["name"], ("forecast", "super_resolve", "classify"))
    sizes, dimensions = _field_sizes(task), task.get("dimensions", 2)
    successive = task["name"] == "forecast" or task.get("frames", 1) != 1
    check_integer("data.reader", reader, most=READER)
    units, legacy = units_of(offset, scale, task["inputs"], sizes), reader < READER
    keys = None if key is None else [*map(str, key)] if isinstance(key, list | tuple) else [str(key)]
    if keys == []:
        raise InputError("data.key is an empty list. Name the arrays, or set it to null.")
    if axes is not None:
        check_order(axes, dimensions)
        if "n" in axes and "t" not in axes:
            if successive:
                raise InputError(
                    f"data.axes={axes} has no time axis t, and the task needs successive frames."
                )
            axes = axes.replace("n", "t")  # single frames in a row
    if channels is not None:
        if not isinstance(channels, list | tuple) or len(channels) != sum(sizes):
            raise InputError(
                f"data.channels is {channels!r}. List the {sum(sizes)} channel(s) of task.inputs, "
                "and set data.axes unless the file names its axes."
            )
        for channel in channels:
            check_integer("An entry of data.channels", channel, least=0)
    if task["name"] == "classify":
        check_integer("task.classes", task.get("classes"), least=2)
        check_fractions(val_fraction, test_fraction)
        if labels is None:
            raise InputError(
                "data.labels is not set. Name the array, or the file, that has the class indices."
            )
        check_choice("data.split", split, ("time", "name"))
        if patch is not None:
            raise InputError("A class belongs to a whole example. Set data.patch=null.")
    elif labels is not None:
        raise InputError(f"task.name={task['name']} takes no data.labels. Set task.name=classify.")
    else:
        windowing = _Windowing(
            task, val_fraction, test_fraction, patch, stride, split, rollout, train_rollout
        )
    paths, chosen = matches(path), channels and list(channels)
    selection = Selection(task["inputs"], sizes, dimensions, successive, keys, axes, chosen, units, legacy)

    def load() -> Splits:
        own = labels and Path(str(labels)).expanduser().resolve()
        files = [file for file in files_in(paths, legacy) if not own or file.name.resolve() != own]
        if not files:
            raise InputError(f"data.path={path} has only the labels. Name the fields with it.")
        stored = find_series(files, data_dir, selection)
        _check_series(stored, task)
        if not legacy:
            check_precision(stored, successive)
        facts = {"source": str(path), "axes": stored[0].axes, "reader": reader}
        if stored[0].flipped:
            facts["flipped"] = stored[0].flipped
        if labels is None:
            return windowing.splits(stored, facts | {"simulations": len(stored)})
        classes = _read_labels(str(labels), files, keys, data_dir, task["classes"], legacy)
        train, val, test = _labelled_sets(stored, classes, split, val_fraction, test_fraction)
        return Splits(train, val, test, facts)

    return load


_VELOCITY = re.compile(r"[Vv]elocity_(\d+)")


@staged
def jhtdb_cutouts(
    data_dir: Location,
    path: Location,
    task: Mapping[str, Any],
    val_fraction: float = 0.15,
    test_fraction: float = 0.15,
    patch: int | None = 16,
    stride: int | None = None,
) -> Load:
    """Velocities from HDF5 cutouts of the Johns Hopkins Turbulence Databases, split in time.

    The cutouts at `path` must cover one region, and become one series in order of time index. Their layout is
    that of the database's client, github.com/sciserver/giverny: a data set `velocity_<time index>` of shape
    `[z, y, x, (x, y, z)]` for each frame, beside `xcoor`, `ycoor` and `zcoor`.

    The arguments and the shapes of the examples are those of `fields`.
    """
    data_dir = as_path(data_dir)
    if _field_sizes(task) != [3]:
        raise InputError("Cutouts hold one 3D velocity. Set task.inputs=[vector] and task.dimensions=3.")
    windowing = _Windowing(task, val_fraction, test_fraction, patch, stride)
    paths = matches(path)

    def load() -> Splits:
        frames: dict[int, Array] = {}
        first: tuple[Path, list[NDArray[np.float32]]] | None = None
        for file in files_in(paths):
            arrays = arrays_in(file, data_dir)
            velocities = {int(hit[1]): arrays[key] for key in arrays if (hit := _VELOCITY.fullmatch(key))}
            if not velocities or not {"zcoor", "ycoor", "xcoor"} <= arrays.keys():
                raise InputError(
                    f"{file.name} is no velocity cutout: it lacks Velocity_<time>, xcoor, ycoor or zcoor. "
                    "Leave it out of data.path, or read it with data=fields."
                )
            points = [arrays[f"{axis}coor"].read((slice(None),)) for axis in "zyx"]
            first = first or (file.name, points)
            if not all(map(np.array_equal, points, first[1])):
                raise InputError(
                    f"{file.name} and {first[0]} cover different points. Use cutouts of one region."
                )
            for time, array in velocities.items():
                check_link(array)
                if array.shape != (expected := (*map(len, points), 3)):
                    raise InputError(
                        f"{array.name} has the shape {array.shape}, where its zcoor, ycoor and xcoor call "
                        f"for {expected}. If it was rearranged, read it with data=fields and data.axes."
                    )
                if frames.setdefault(time, array) is not array:
                    raise InputError(f"{array.name} and {frames[time].name} are the same frame. Remove one.")
        assert first is not None
        _warn_if_not_cubic(*first)
        times = sorted(frames)
        frame_order([f"time index {time} in {path}" for time in times])  # refuses gaps
        series = StoredSeries(str(path), [[Part(frames[time], "zyxc")] for time in times])
        return windowing.splits([series], {"source": str(path), "time_indices": [times[0], times[-1]]})

    return load


def _warn_if_not_cubic(name: Path, points: list[NDArray[np.float32]]) -> None:
    spacings = np.concatenate([np.diff(axis) for axis in points])
    if spacings.size and spacings.max() > 1.02 * spacings.min():
        warnings.warn(
            f"The points of {name} are {spacings.min():.3g} to {spacings.max():.3g} apart. "
            "Its cells are not cubes, so rotating the grid does not rotate the flow.",
            stacklevel=1,
        )


_SPLIT_NAMES = ("training", "validation", "test")


def _field_sizes(task: Mapping[str, Any]) -> list[int]:
    """The channels of each field in `task.inputs`."""
    check_integer("task.dimensions", dimensions := task.get("dimensions", 2), least=2, most=3)
    if not isinstance(task["inputs"], list | tuple) or not task["inputs"]:
        raise InputError(f"task.inputs is {task['inputs']!r}. List the fields, as in [vector,scalar].")
    for kind in task["inputs"]:
        check_choice("field in task.inputs", kind, ("scalar", "vector"))
    return [dimensions if kind == "vector" else 1 for kind in task["inputs"]]


def _check_series(stored: Sequence[StoredSeries], task: Mapping[str, Any]) -> None:
    """Refuse series that do not have the task's channels, on one grid."""
    first, channels = stored[0], sum(_field_sizes(task))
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
class _Windowing:
    """Splits series of frames, and cuts them into the windows of `task`: to forecast or to super-resolve."""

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
        check_choice("data.split", self.split, ("time", "simulation", "name"))
        check_fractions(self.val_fraction, self.test_fraction)
        check_patches(self.patch, self.stride, self.task.get("periodic", False))
        check_integer("task.frames", self._frames)
        check_integer("data.rollout", self.rollout)
        check_integer("data.train_rollout", self.train_rollout)
        if not self._forecasts:
            check_super_resolution(self._frames, self.task.get("factor", 0))

    @property
    def _frames(self) -> int:
        return self.task.get("frames", 1)

    @property
    def _forecasts(self) -> bool:
        return self.task["name"] == "forecast"

    def splits(self, stored: Sequence[StoredSeries], facts: dict[str, Any]) -> Splits:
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

        def examples(split: int, stride: int | None = None) -> ForecastWindows | SuperResolutionWindows:
            spans: list[Span] = [(series[i], span) for i, span in times[split].items()]
            if self._forecasts:
                return ForecastWindows(spans, self._frames, steps[split], self.patch, stride)
            return SuperResolutionWindows(spans, self._frames, self.task["factor"], self.patch, stride)

        return Splits(examples(0, self.stride), examples(1), examples(2), facts)

    def _times(self, stored: Sequence[StoredSeries], steps: Sequence[int]) -> list[dict[int, range]]:
        """For each split, the frames that it has of each series."""
        fractions = self.val_fraction, self.test_fraction
        named = splits_by_name([series.name for series in stored], self.split)
        if self.split == "time":
            thirds = [split_ranges(series.shape[0], *fractions) for series in stored]
            times = [dict(enumerate(spans)) for spans in zip(*thirds, strict=True)]
        else:
            parts = named or split_ranges(len(stored), *fractions)
            times = [{i: range(stored[i].shape[0]) for i in part} for part in parts]
        if named and not times[1]:
            for i in times[0]:
                times[0][i], times[1][i], _ = split_ranges(stored[i].shape[0], self.val_fraction, 0)
        for name, spans, count in zip(_SPLIT_NAMES, times, steps, strict=True):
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


class _Labelled(Dataset[tuple[Tensor, Tensor]]):
    """The frames `indices` of all `series` in a row, each with its label."""

    def __init__(self, series: Sequence[Series], labels: Tensor, indices: list[int]) -> None:
        self._series, self._labels, self._indices = series, labels, indices
        self._starts = [0, *accumulate(one.shape[0] for one in series)]

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        which = bisect_right(self._starts, example := self._indices[index]) - 1
        frame = example - self._starts[which]
        return self._series[which][frame : frame + 1, :][0].clone(), self._labels[example]


def _read_labels(
    labels: str, files: Sequence[File], keys: Sequence[str] | None, data_dir: Path, classes: int, legacy: bool
) -> Tensor:
    """The class indices in the file `labels` if there is one, and else under that key in each of `files`.

    If both it and the fields' `keys` are patterns, they pair up by what the * stands for.
    """
    own = Path(labels).expanduser()
    patterns = [key for key in keys or () if key.count("*") == labels.count("*") > 0]
    is_file = own.is_file() or own.suffix == ".zarr"
    label_keys, parts = None if is_file else [*patterns, labels], []
    for file in [File(own)] if is_file else files:
        for *_, array in choose(
            arrays_in(file, data_dir, legacy), label_keys, file.name, 1, signed=not legacy
        ):
            values = torch.from_numpy(array.read((slice(None),) * len(array.shape)))
            if values.squeeze().ndim > 1 or (values != values.round()).any():
                raise InputError(
                    f"{array.name} is no list of whole numbers. Save one class index an example."
                )
            if values.numel() and not 0 <= values.min() <= values.max() < classes:
                raise InputError(
                    f"{array.name} has labels from {values.min():g} to {values.max():g}, and "
                    f"task.classes={classes} allows 0 to {classes - 1}. Correct one of them."
                )
            parts.append(values.flatten().long())
    return torch.cat(parts)


def _labelled_sets(
    stored: Sequence[StoredSeries], labels: Tensor, split: str, val_fraction: float, test_fraction: float
) -> list[_Labelled]:
    """Training, validation and test sets, by name or by one fixed shuffle: files are often sorted."""
    ends = [0, *accumulate(series.shape[0] for series in stored)]
    if ends[-1] != len(labels):
        raise InputError(
            f"data.path has {ends[-1]} examples, and data.labels has {len(labels)}. Use a matching pair."
        )
    named = splits_by_name([series.name for series in stored], split) or [list(range(len(stored))), [], []]
    pool, val, test = ([j for i in part for j in range(ends[i], ends[i + 1])] for part in named)
    order = torch.randperm(len(pool), generator=private_generator(0, "split"), device="cpu").tolist()
    parts = split_ranges(len(pool), 0 if val else val_fraction, 0 if test else test_fraction)
    sets = [
        own + sorted(pool[order[i]] for i in part) for own, part in zip(([], val, test), parts, strict=True)
    ]
    if not all(sets):
        raise InputError(
            f"{ends[-1]} examples leave a split empty. Change data.val_fraction and data.test_fraction."
        )
    series = in_memory_if_small(stored)
    return [_Labelled(series, labels, indices) for indices in sets]
