"""Users' arrays as series of frames `[time, channels, (z,) y, x]`, which stay in their files."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, permutations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from equidyn.data._arrays import Array, arrays_in
from equidyn.data._axes import evident_order
from equidyn.data._files import File, check_consecutive, natural
from equidyn.data._windows import Series
from equidyn.errors import InputError, nearest

_KEPT_IN_MEMORY = 2**26  # values


@dataclass(frozen=True)
class Part:
    """One simulation in an array whose axes are in the order `axes`."""

    array: Array
    axes: str
    simulation: int = 0

    def size(self, axis: str) -> int:
        return self.array.shape[self.axes.index(axis)] if axis in self.axes else 1

    @property
    def space(self) -> tuple[int, ...]:
        return tuple(self.size(axis) for axis in "zyx" if axis in self.axes)

    def read(self, times: slice, region: Sequence[slice]) -> NDArray[np.float32]:
        space = "zyx"[-len(region) :]
        wanted = {"n": self.simulation, "t": times, "c": slice(None), **dict(zip(space, region, strict=True))}
        values = self.array.read(tuple(wanted[axis] for axis in self.axes))  # type: ignore[misc]
        absent = [axis for axis in "tc" if axis not in self.axes]
        order = [*absent, *self.axes.replace("n", "")]
        return values[(None,) * len(absent)].transpose([order.index(axis) for axis in "tc" + space])


Block = Sequence[Part]
"""Parts that hold different channels of the same frames."""


class StoredSeries:
    """One block with a time axis, or a block for each frame; of these, only `channels` if given."""

    def __init__(self, name: str, blocks: Sequence[Block], channels: Sequence[int] | None = None) -> None:
        self.name, self._blocks, self._channels = name, blocks, channels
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
        self.axes = first.axes
        self.shape = (len(blocks) * first.size("t"), len(channels) if channels else stored, *first.space)

    def __getitem__(self, index: Any, /) -> Tensor:
        """Takes slices without steps, and all channels."""
        slices: list[slice] = [*index] + [slice(None)] * (len(self.shape) - len(index))
        times, _, *region = slices
        blocks = self._blocks if "t" in self.axes else self._blocks[times]
        values = np.concatenate([np.concatenate([part.read(times, region) for part in b], 1) for b in blocks])
        return torch.from_numpy(np.ascontiguousarray(values[:, self._channels] if self._channels else values))


def in_memory_if_small(stored: Sequence[StoredSeries]) -> list[Series]:
    if sum(math.prod(series.shape) for series in stored) > _KEPT_IN_MEMORY:
        return list(stored)
    return [series[:, :] for series in stored]


def find_series(
    files: Sequence[File],
    data_dir: Path,
    keys: Sequence[str] | None,
    axes: str | None,
    channels: Sequence[int] | None,
    sizes: Sequence[int],
    dimensions: int,
    successive: bool,
) -> list[StoredSeries]:
    """The simulations in `files`, whose fields have `sizes` channels.

    An array with a time axis is a simulation, or one for each index along n. Arrays without one are the
    frames of their file's simulation if a key matches several, and else of their folder's. Their names must
    count up if the task needs `successive` frames.
    """
    found: list[StoredSeries] = []
    frames: list[tuple[Path, Block]] = []
    for file in files:
        chosen = choose(arrays_in(file, data_dir), keys, file.name, dimensions)
        for arrays in chosen:
            block = _block(arrays, axes, sizes, dimensions)
            counts = [part.size("c") for part in block]
            if channels is None and counts != list(sizes) and sorted(counts) == sorted(sizes):
                raise InputError(
                    f"In {file.name}, data.key names fields of {counts} channels, and task.inputs has "
                    f"{sizes}. List both in the same order."
                )
            if "t" not in block[0].axes:
                frames.append((file.name if len(chosen) > 1 else file.name.parent, block))
                continue
            for n in range(block[0].size("n")):
                found.append(
                    StoredSeries(arrays[0].name, [[replace(p, simulation=n) for p in block]], channels)
                )
    if found and frames:
        raise InputError(
            f"{found[0].name} has a time axis, and {frames[0][1][0].array.name} has none. "
            "Choose one kind with data.path or data.key."
        )
    # A subfolder may sort between two of a folder's files. Single frames keep that order, as their labels do.
    if successive:
        places = {place: i for i, place in enumerate(dict(frames))}
        frames.sort(key=lambda frame: places[frame[0]])
    for place, group in groupby(frames, lambda frame: frame[0]):
        blocks = [block for _, block in group]
        if successive:
            check_consecutive([block[0].array.name for block in blocks])
        found.append(StoredSeries(str(place), blocks, channels))
    return found


def choose(
    arrays: dict[str, Array], keys: Sequence[str] | None, file: Path, dimensions: int
) -> list[tuple[Array, ...]]:
    """For each match of the patterns `keys`, in natural order, one array a key."""
    listing = ", ".join(f"{key or 'one array'} {array.shape}" for key, array in list(arrays.items())[:12])
    if keys is None:
        fields = [array for array in arrays.values() if len(array.shape) >= dimensions or len(arrays) == 1]
        if len(fields) == 1:
            return [(fields[0],)]
        fix = "Name the fields with data.key; * matches a series" if fields else "Save the fields as an array"
        raise InputError(
            f"{file} holds {len(fields)} arrays that could be fields: {listing or 'none'}. {fix}."
        )
    columns = []
    for key in keys:
        pattern = re.compile("(.*)".join(map(re.escape, key.lstrip("/").split("*"))))
        hits = [hit for name in sorted(arrays, key=natural) if (hit := pattern.fullmatch(name))]
        if not hits:
            raise InputError(
                f"{file} has no array {key!r}.{nearest(key, arrays)} It holds: {listing or 'none'}."
            )
        columns.append({hit.groups(): arrays[hit.string] for hit in hits})
    for (key, column), (other, rest) in permutations(zip(keys, columns, strict=True), 2):
        for match in column:
            if match not in rest:
                raise InputError(
                    f"{column[match].name} matches {key}, and has no counterpart that matches {other}. "
                    "Correct the keys, or rename the arrays."
                )
    return [tuple(column[match] for column in columns) for match in columns[0]]


def _block(arrays: Sequence[Array], axes: str | None, sizes: Sequence[int], dimensions: int) -> Block:
    # One array has all channels. Several have a field each, or else a channel each.
    counts = [sum(sizes)] if len(arrays) == 1 else sizes if len(arrays) == len(sizes) else [1] * len(arrays)
    parts = []
    for array, count in zip(arrays, counts, strict=True):
        order = axes or evident_order(array, count, dimensions)
        if len(arrays) > 1 and len(order) == len(array.shape) + 1:
            order = order.replace("c", "")
        if len(order) != len(array.shape):
            raise InputError(
                f"{array.name} has the shape {array.shape}. Give data.axes={axes} one letter an axis."
            )
        if not all(array.shape):
            raise InputError(f"{array.name} is empty: its shape is {array.shape}. Remove it.")
        parts.append(Part(array, order))
    return parts
