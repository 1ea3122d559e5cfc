"""From the arrays in users' files to simulations: series of frames `[time, channels, (z,) y, x]`.

The frames stay in their files until they are sliced. They are converted to the user's units in float64, and
then rounded to float32.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from equidyn.data._windows import Series
from equidyn.data.files._arrays import Array, choose
from equidyn.data.files._axes import (
    channels_by_name,
    descending_axes,
    given_order,
    infer_order,
    names_its_space,
)
from equidyn.data.files._conventions import default_keys, times_of
from equidyn.data.files._finding import File, frame_order
from equidyn.data.files._formats import arrays_in
from equidyn.errors import InputError

_KEPT_IN_MEMORY = 2**26  # values


# The rounding error, as a share of the variation that it falls on.
_WARNING_SHARE, _ERROR_SHARE = 0.005, 0.05
_SOLVER_NOISE = 1e-12  # a variation below this share of the values is float64's own rounding
_SAMPLES, _SAMPLE_VALUES = 8, 2**18


@dataclass(frozen=True)
class Units:
    """Each channel is read as `(value - offset) / scale`, computed in float64."""

    offsets: tuple[float, ...]
    scales: tuple[float, ...]

    def convert(self, frames: NDArray[np.float64]) -> NDArray[np.float64]:
        """Of frames `[time, channels, (z,) y, x]`."""
        shape = (-1, *[1] * (frames.ndim - 2))
        return (frames - np.reshape(self.offsets, shape)) / np.reshape(self.scales, shape)


def units_of(offset: Any, scale: Any, inputs: Sequence[str], sizes: Sequence[int]) -> Units | None:
    """From `data.offset` and `data.scale`, for the fields `inputs` of `sizes` channels."""
    if offset is None and scale is None:
        return None
    offsets = _per_field("data.offset", 0 if offset is None else offset, len(inputs))
    scales = _per_field("data.scale", 1 if scale is None else scale, len(inputs))
    if min(scales) <= 0:
        raise InputError(f"data.scale is {scale!r}. Give positive numbers.")
    if any(value and kind == "vector" for value, kind in zip(offsets, inputs, strict=True)):
        raise InputError(
            f"data.offset={offset} would shift a vector field, which would then rotate wrongly. "
            f"Give one offset for each of task.inputs={list(inputs)}, with 0 for the vectors."
        )
    return Units(tuple(np.repeat(offsets, sizes)), tuple(np.repeat(scales, sizes)))


def _per_field(key: str, given: Any, count: int) -> list[float]:
    values = list(given) if isinstance(given, list | tuple) else [given] * count
    if len(values) != count or not all(
        isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
        for value in values
    ):
        raise InputError(
            f"{key} is {given!r}. Give a number, or one for each of the {count} field(s) in task.inputs."
        )
    return [float(value) for value in values]


@dataclass(frozen=True)
class Part:
    """One simulation in an array with the order `axes`, of which those in `flipped` are read backwards."""

    array: Array
    axes: str
    simulation: int = 0
    flipped: str = ""

    def size(self, axis: str) -> int:
        return self.array.shape[self.axes.index(axis)] if axis in self.axes else 1

    @property
    def space(self) -> tuple[int, ...]:
        return tuple(self.size(axis) for axis in "zyx" if axis in self.axes)

    def read(self, times: slice, region: Sequence[slice], dtype: Any = np.float32) -> NDArray[Any]:
        """The frames `[time, channels, (z,) y, x]`. Takes slices without steps."""
        space = "zyx"[-len(region) :]
        index: dict[str, Any] = {"n": self.simulation, "_": 0, "t": times, "c": slice(None)}
        index |= zip(space, region, strict=True)
        for axis in self.flipped:
            start, stop, _ = index[axis].indices(size := self.size(axis))
            index[axis] = slice(size - stop, size - start)
        values = self.array.read(tuple(index[axis] for axis in self.axes), dtype)
        absent = [axis for axis in "tc" if axis not in self.axes]
        order = [*absent, *(axis for axis in self.axes if axis not in "n_")]
        values = np.flip(values[(None,) * len(absent)], [order.index(axis) for axis in self.flipped])
        return values.transpose([order.index(axis) for axis in "tc" + space])


Block = Sequence[Part]
"""Parts that hold different channels of the same frames."""


class StoredSeries:
    """One block with a time axis, or a block for each frame; of these, only `channels` if given."""

    def __init__(
        self,
        name: str,
        blocks: Sequence[Block],
        channels: Sequence[int] | None = None,
        units: Units | None = None,
    ) -> None:
        self.name, self._blocks, self._channels, self._units = name, blocks, channels, units
        first = blocks[0][0]
        for block in blocks:
            for part, model in zip(block, blocks[0], strict=True):
                sizes = [(one.size("n"), one.size("t"), one.space) for one in (part, first)]
                if sizes[0] != sizes[1] or part.size("c") != model.size("c"):
                    other = (first if sizes[0] != sizes[1] else model).array
                    raise InputError(
                        f"{part.array.name} has the shape {part.array.shape}, and {other.name} has "
                        f"{other.shape}. Use arrays of one size."
                    )
        stored = sum(part.size("c") for part in blocks[0])
        if channels and max(channels) >= stored:
            raise InputError(f"{name} has {stored} channel(s), counted from 0. Correct data.channels.")
        self.axes, self.flipped = first.axes, first.flipped
        dtypes = {part.array.dtype for block in blocks for part in block}
        self.is_exact_in_float32 = units is None and all(
            dtype is None or np.can_cast(dtype, np.float32) for dtype in dtypes
        )
        self.shape = (len(blocks) * first.size("t"), len(channels) if channels else stored, *first.space)

    def __getitem__(self, index: Any, /) -> Tensor:
        """Takes slices without steps, and all channels."""
        slices: list[slice] = [*index] + [slice(None)] * (len(self.shape) - len(index))
        times, _, *region = slices
        if self._units is None:
            return torch.from_numpy(np.ascontiguousarray(self.read(times, region, np.float32)))
        values = torch.from_numpy(np.ascontiguousarray(self.read(times, region))).float()
        if not values.isfinite().all():
            raise InputError(f"Divided by data.scale, {self.name} is beyond float32. Raise data.scale.")
        return values

    def read(self, times: slice, region: Sequence[slice], dtype: Any = np.float64) -> NDArray[Any]:
        """Those frames, converted to the units but not yet rounded to float32."""
        blocks = self._blocks if "t" in self.axes else self._blocks[times]
        values = np.concatenate(
            [np.concatenate([part.read(times, region, dtype) for part in block], 1) for block in blocks]
        )
        values = values[:, self._channels] if self._channels else values
        return self._units.convert(values) if self._units else values


def in_memory_if_small(stored: Sequence[StoredSeries]) -> list[Series]:
    """The series as tensors if together they hold at most 2^26 values, and else as they are."""
    if sum(math.prod(series.shape) for series in stored) > _KEPT_IN_MEMORY:
        return list(stored)
    return [series[:, :] for series in stored]


def check_precision(stored: Sequence[StoredSeries], successive: bool) -> None:
    """Refuse a channel whose variation is lost in float32: across space, or between `successive` frames.

    The rounding is measured on a sample that is spread over the simulations, their frames and their rows.
    """
    rounded = [series for series in stored if not series.is_exact_in_float32]
    if not rounded:
        return
    sampled = sorted({round(at) for at in np.linspace(0, len(rounded) - 1, _SAMPLES)})
    clips = [clip for i in sampled for clip in _clips(rounded[i])]
    for channel in range(stored[0].shape[1]):
        exact = [clip[:, channel].reshape(len(clip), -1) for clip in clips]
        size = max(float(np.abs(values).max()) for values in exact)
        if not 0 < size <= float(np.finfo(np.float32).max):  # larger values are refused where they are read
            continue
        errors = [values.astype(np.float32) - values for values in exact]
        for what, axis in [("from cell to cell", 1), *([("from frame to frame", 0)] if successive else [])]:
            # In units of the size, since the squares could leave even float64.
            variation, error = (_deviation([one / size for one in some], axis) for some in (exact, errors))
            if variation <= _SOLVER_NOISE or error <= _WARNING_SHARE * variation:
                continue
            if size < 1e-30:
                fix = f"Set data.scale to about {size:.1e} for this field"
            else:
                mean = np.mean([values.mean() for values in exact])
                fix = f"Take the mean off: set data.offset to about {mean:.12g} for this field"
            message = (
                f"Channel {channel} of {rounded[0].name} has values up to {size:.6g} that vary by about "
                f"{variation * size:.2g} {what}, and rounding to float32 changes that by "
                f"{error / variation:.0%}. {fix}, or save it in other units."
            )
            if error > _ERROR_SHARE * variation:
                raise InputError(message)
            warnings.warn(message, stacklevel=1)


def _clips(series: StoredSeries) -> Iterator[NDArray[np.float64]]:
    """Pairs of frames; of large ones, a few rows each."""
    frames, _, rows, *rest = series.shape
    height = min(rows, max(1, _SAMPLE_VALUES // _SAMPLES // math.prod(rest)))
    times, starts = (np.linspace(0, max(0, last), _SAMPLES).round() for last in (frames - 2, rows - height))
    for time, row in sorted({(int(time), int(row)) for time, row in zip(times, starts, strict=True)}):
        yield series.read(slice(time, time + 2), [slice(row, row + height), *[slice(None)] * len(rest)])


def _deviation(clips: Sequence[NDArray[np.float64]], axis: int) -> float:
    """The root mean square of the differences between neighbours along `axis`, over all `clips`."""
    differences = [np.diff(clip, axis=axis) for clip in clips]
    count = sum(one.size for one in differences)
    return math.sqrt(sum(float(np.square(one).sum()) for one in differences) / max(count, 1))


@dataclass(frozen=True)
class Selection:
    """What to take from the files.

    Attributes:
        inputs: The kinds of the fields, "vector" or "scalar".
        sizes: Their numbers of channels.
        successive: Whether the task needs frames that follow each other.
        legacy: Whether to read as `data.reader=1` does.
    """

    inputs: Sequence[str]
    sizes: list[int]
    dimensions: int
    successive: bool
    keys: Sequence[str] | None
    axes: str | None
    channels: Sequence[int] | None
    units: Units | None
    legacy: bool


@contextmanager
def _each_warning_once() -> Iterator[None]:
    """Only the first warning of each kind, since a thousand frames tend to have the same fault."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    for first in reversed({(one.filename, one.lineno): one for one in reversed(caught)}.values()):
        warnings.warn_explicit(first.message, first.category, first.filename, first.lineno)


@_each_warning_once()
def find_series(files: Sequence[File], data_dir: Path, selection: Selection) -> list[StoredSeries]:
    """The simulations in `files`.

    An array with a time axis is a simulation, or one for each index along n. Arrays without one are the
    frames of their file's simulation if a key matches several, and else of their folder's. Their names must
    count up if the task needs successive frames.
    """
    found: list[StoredSeries] = []
    frames: list[tuple[Path, Block]] = []
    for file in files:
        arrays = arrays_in(file, data_dir, selection.legacy)
        keys = selection.keys or default_keys(arrays, selection.inputs)
        chosen = choose(arrays, keys, file.name, selection.dimensions, signed=not selection.legacy)
        for block in (_block(match, file, selection) for match in chosen):
            if "t" not in block[0].axes:
                frames.append((file.name if len(chosen) > 1 else file.name.parent, block))
                continue
            if selection.successive:
                _warn_if_uneven(block[0].array.name, _times(block[:1]))
            for n in range(block[0].size("n")):
                parts = [replace(part, simulation=n) for part in block]
                found.append(StoredSeries(block[0].array.name, [parts], selection.channels, selection.units))
    if found and frames:
        raise InputError(
            f"{found[0].name} has a time axis, and {frames[0][1][0].array.name} has none. "
            "Choose one kind with data.path or data.key."
        )
    # A subfolder may sort between two of a folder's files. Single frames keep that order, as their labels do.
    if selection.successive:
        places = {place: i for i, place in enumerate(dict(frames))}
        frames.sort(key=lambda frame: places[frame[0]])
    for place, group in groupby(frames, lambda frame: frame[0]):
        blocks = [block for _, block in group]
        if selection.successive:
            blocks = _in_order_of_time(str(place), blocks, selection.legacy)
        found.append(StoredSeries(str(place), blocks, selection.channels, selection.units))
    return found


def only_part(file: File, data_dir: Path, channels: int, dimensions: int) -> Part:
    """The one field in `file`, with its axes in the inferred order."""
    ((array,),) = choose(arrays_in(file, data_dir), None, file.name, dimensions)
    return Part(array, infer_order(array, channels, dimensions))


def _block(arrays: Sequence[Array], file: File, selection: Selection) -> Block:
    parts = _matlab73_as_hdf5(arrays, selection) or _parts(arrays, selection)
    counts, sizes = [part.size("c") for part in parts], selection.sizes
    if selection.channels is None and counts != sizes and sorted(counts) == sorted(sizes):
        raise InputError(
            f"In {file.name}, data.key names fields of {counts} channels, and task.inputs has "
            f"{sizes}. List both in the same order."
        )
    if "vector" in selection.inputs and not selection.legacy:
        _check_components(parts, file, selection)
    return parts


def _matlab73_as_hdf5(arrays: Sequence[Array], selection: Selection) -> Block | None:
    """MATLAB 7.3 variables in the axis order of HDF5, if that fits the task.

    Commands written for `data.reader=1` mean that order, so MATLAB's is used only where they would fail.
    """
    if not all(array.is_matlab73 for array in arrays):
        return None
    with suppress(InputError):
        parts = _parts([array.transposed() for array in arrays], selection)
        channels, first = sum(part.size("c") for part in parts), parts[0]
        if channels > max(selection.channels) if selection.channels else channels == sum(selection.sizes):
            sizes = ", ".join(f"{letter}={first.size(letter)}" for letter in first.axes)
            warnings.warn(
                f"{first.array.name} is read with {sizes}: in the order that HDF5 tools show, the reverse of "
                f"MATLAB's size(). If that is wrong, reorder data.axes, as in data.axes={first.axes[::-1]}.",
                stacklevel=1,
            )
            return parts
    return None


def _check_components(parts: Block, file: File, selection: Selection) -> None:
    """Refuse a vector that, by the names of the channels or arrays, is not made of its components in order.

    Swapped components are right for swapped axes. So this only warns where the file leaves those open, and
    where `data.channels` insists.
    """
    names: list[str] = []
    for part in parts:
        array, count = part.array, part.size("c")
        labels = array.axes[part.axes.index("c")].labels if array.axes and "c" in part.axes else ()
        key = array.name.rpartition(":")[2] if count == 1 else ""
        names += labels if len(labels) == count else [key] * count
    chosen = list(selection.channels or range(len(names)))
    if len(chosen) != sum(selection.sizes) or max(chosen) >= len(names):  # refused where the series is made
        return
    if (right := channels_by_name(names, chosen, selection.sizes)) == chosen:
        return
    if selection.keys and len(selection.keys) == len(names) and not selection.channels:
        fix = f"data.key=[{','.join(selection.keys[c] for c in right)}]"
    else:
        fix = f"data.channels=[{','.join(map(str, right))}]"
    message = (
        f"In {file.name}, task.inputs={list(selection.inputs)} would be the channels "
        f"{', '.join(names[c] or '?' for c in chosen)}. A vector needs its components, in the order x, y, z. "
        f"Set '{fix}'."
    )
    if not selection.channels and names_its_space(parts[0].array, parts[0].axes, selection.dimensions):
        raise InputError(message)
    warnings.warn(message, stacklevel=1)


def _parts(arrays: Sequence[Array], selection: Selection) -> Block:
    # One array has all channels. Several have a field each, or else a channel each.
    sizes = selection.sizes
    counts = [sum(sizes)] if len(arrays) == 1 else sizes if len(arrays) == len(sizes) else [1] * len(arrays)
    return [
        _part(array, count, len(arrays) > 1, selection) for array, count in zip(arrays, counts, strict=True)
    ]


def _part(array: Array, channels: int, is_joined: bool, selection: Selection) -> Part:
    if not all(array.shape):
        raise InputError(f"{array.name} is empty: its shape is {array.shape}. Remove it.")
    if (axes := selection.axes) is not None:
        if is_joined and len(axes) == len(array.shape) + 1:
            axes = axes.replace("c", "")
        order = given_order(array, axes, selection.dimensions)
    elif selection.channels is not None and not any(axis.letter for axis in array.axes):
        raise InputError(f"{array.name} does not name its axes. To use data.channels, set data.axes.")
    else:
        order = _fitted_to_task(
            array, infer_order(array, channels, selection.dimensions), selection.successive
        )
    # A vector's components point along growing coordinates. A scalar field is merely mirrored.
    directed = ("t" if selection.successive else "") + ("zyx" if "vector" in selection.inputs else "")
    flipped = "".join(axis for axis in descending_axes(array, order) if axis in directed)
    if flipped and axes is not None:
        warnings.warn(
            f"The coordinates of {array.name} fall along {' and '.join(flipped)}, and with data.axes it is "
            "read as it is stored. Set data.axes=null to read it along growing coordinates.",
            stacklevel=1,
        )
        flipped = ""
    return Part(array, order, flipped=flipped)


def _fitted_to_task(array: Array, order: str, successive: bool) -> str:
    if "n" in order and "t" not in order:
        if successive:
            raise InputError(
                f"{array.name} has an axis of examples and none of time, and the task needs successive "
                f"frames. If that axis is time, set data.axes={order.replace('n', 't')}."
            )
        return order.replace("n", "t")  # single frames in a row
    # Solvers that write a file a step give each a time axis of length 1.
    if successive and "t" in order and "n" not in order and array.shape[order.index("t")] == 1:
        return order.replace("t", "_")
    return order


def _in_order_of_time(name: str, frames: Sequence[Block], legacy: bool) -> list[Block]:
    """`frames` sorted by the times in their files if those are evenly spaced, and else by their names."""
    times = _times([frame[0] for frame in frames])
    if times is not None and _are_even(np.diff(np.sort(times))):
        return [frames[i] for i in np.argsort(times)]
    order = frame_order([frame[0].array.name for frame in frames], legacy)
    if times is not None:
        order = order[::-1] if (np.diff(times[order]) < 0).all() else order
        _warn_if_uneven(name, times[order])
    return [frames[i] for i in order]


def _times(parts: Sequence[Part]) -> NDArray[np.float64] | None:
    """The time of each frame of `parts`, if the files give them all."""
    axes = []
    for part in parts:
        own = [axis for axis in (*part.array.axes, part.array.time) if axis and axis.letter == "t"]
        own = [axis for axis in own if axis.points is not None and len(axis.points) == part.size("t")]
        if not own:
            return None
        axes.append(own[0])
    try:
        times = times_of(axes)
    except (ValueError, TypeError, OverflowError, ImportError):
        warnings.warn(
            f"The times of {parts[0].array.name} and the frames after it have units that cannot be compared, "
            "so only the names tell their order and spacing. Save them with the same units.",
            stacklevel=1,
        )
        return None
    return times[::-1] if "t" in parts[0].flipped else times


def _are_even(steps: NDArray[np.float64]) -> bool:
    return bool(steps.size and 0 < steps.max() <= 1.5 * steps.min())  # leaves room for rounding, and months


def _warn_if_uneven(name: str, times: NDArray[np.float64] | None) -> None:
    # Equal times say nothing: each file may count from its own start.
    if times is not None and (steps := np.diff(times)).any() and not _are_even(steps):
        warnings.warn(
            f"The frames of {name} are {steps.min():g} to {steps.max():g} apart in time, so some are "
            "missing or out of order. A forecast takes them all to be one step apart.",
            stacklevel=1,
        )
