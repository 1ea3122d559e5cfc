"""Sorting the arrays of users' files into simulations."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from equidyn.data.files._array import Array
from equidyn.data.files._axes import descending_axes, evident_order, given_order
from equidyn.data.files._benchmarks import evident_keys
from equidyn.data.files._finding import File
from equidyn.data.files._formats import arrays_in
from equidyn.data.files._keys import choose
from equidyn.data.files._numbering import check_consecutive
from equidyn.data.files._orientation import check_components
from equidyn.data.files._series import Block, Part, StoredSeries
from equidyn.data.files._units import Units
from equidyn.errors import InputError


@dataclass(frozen=True)
class Wanted:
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
def find_series(files: Sequence[File], data_dir: Path, wanted: Wanted) -> list[StoredSeries]:
    """The simulations in `files`.

    An array with a time axis is a simulation, or one for each index along n. Arrays without one are the
    frames of their file's simulation if a key matches several, and else of their folder's. Their names must
    count up if the task needs successive frames.
    """
    found: list[StoredSeries] = []
    frames: list[tuple[Path, Block]] = []
    for file in files:
        arrays = arrays_in(file, data_dir, wanted.legacy)
        keys = wanted.keys or evident_keys(arrays, wanted.inputs)
        chosen = choose(arrays, keys, file.name, wanted.dimensions, signed=not wanted.legacy)
        for block in (_block(match, file, wanted) for match in chosen):
            if "t" not in block[0].axes:
                frames.append((file.name if len(chosen) > 1 else file.name.parent, block))
                continue
            if wanted.successive:
                _warn_if_uneven(block[0].array.name, block[:1])
            for n in range(block[0].size("n")):
                parts = [replace(part, simulation=n) for part in block]
                found.append(StoredSeries(block[0].array.name, [parts], wanted.channels, wanted.units))
    if found and frames:
        raise InputError(
            f"{found[0].name} has a time axis, and {frames[0][1][0].array.name} has none. "
            "Choose one kind with data.path or data.key."
        )
    # A subfolder may sort between two of a folder's files. Single frames keep that order, as their labels do.
    if wanted.successive:
        places = {place: i for i, place in enumerate(dict(frames))}
        frames.sort(key=lambda frame: places[frame[0]])
    for place, group in groupby(frames, lambda frame: frame[0]):
        blocks = [block for _, block in group]
        if wanted.successive:
            check_consecutive([block[0].array.name for block in blocks], signed=not wanted.legacy)
            _warn_if_uneven(str(place), [block[0] for block in blocks])
        found.append(StoredSeries(str(place), blocks, wanted.channels, wanted.units))
    return found


def _block(arrays: Sequence[Array], file: File, wanted: Wanted) -> Block:
    # One array has all channels. Several have a field each, or else a channel each.
    sizes = wanted.sizes
    counts = [sum(sizes)] if len(arrays) == 1 else sizes if len(arrays) == len(sizes) else [1] * len(arrays)
    parts = [
        _part(array, count, len(arrays) > 1, wanted) for array, count in zip(arrays, counts, strict=True)
    ]
    counts = [part.size("c") for part in parts]
    if wanted.channels is None and counts != sizes and sorted(counts) == sorted(sizes):
        raise InputError(
            f"In {file.name}, data.key names fields of {counts} channels, and task.inputs has "
            f"{sizes}. List both in the same order."
        )
    return parts


def _part(array: Array, channels: int, is_joined: bool, wanted: Wanted) -> Part:
    if not all(array.shape):
        raise InputError(f"{array.name} is empty: its shape is {array.shape}. Remove it.")
    if (axes := wanted.axes) is not None:
        if is_joined and len(axes) == len(array.shape) + 1:
            axes = axes.replace("c", "")
        order = given_order(array, axes, channels, wanted.dimensions)
    elif wanted.channels is not None and not any(axis.letter for axis in array.axes):
        raise InputError(f"{array.name} does not name its axes. To use data.channels, set data.axes.")
    else:
        order = _fitted_to_task(array, evident_order(array, channels, wanted.dimensions), wanted.successive)
    if wanted.channels is None and not is_joined:
        check_components(array, order, wanted.sizes)
    # A vector's components point along growing coordinates. A scalar field is merely mirrored.
    matter = "t" * wanted.successive + ("zyx" if "vector" in wanted.inputs else "")
    flipped = "".join(axis for axis in descending_axes(array, order) if axis in matter)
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


def _warn_if_uneven(name: str, parts: Sequence[Part]) -> None:
    """Warn if the times that the files give for these successive `parts` do not grow evenly."""
    times = []
    for part in parts:
        points = next((axis.points for axis in part.array.axes if axis.letter == "t"), None)
        if points is None:
            return
        times.append(points[::-1] if "t" in part.flipped else points)
    steps = np.diff(np.concatenate(times))
    # Equal times say nothing: each file may count from its own start. The factor leaves room for rounding.
    if steps.any() and not 0 < steps.max() <= 1.5 * steps.min():
        warnings.warn(
            f"The frames of {name} are {steps.min():g} to {steps.max():g} apart in time, so some are "
            "missing or out of order. A forecast takes them all to be one step apart.",
            stacklevel=1,
        )
