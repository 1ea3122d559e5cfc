"""Users' arrays as series of frames `[time, channels, (z,) y, x]`, which stay in their files."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from equidyn.data._windows import Series
from equidyn.data.files._array import Array
from equidyn.data.files._units import Units
from equidyn.errors import InputError

_KEPT_IN_MEMORY = 2**26  # values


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
        wanted: dict[str, Any] = {"n": self.simulation, "_": 0, "t": times, "c": slice(None)}
        wanted |= zip(space, region, strict=True)
        for axis in self.flipped:
            start, stop, _ = wanted[axis].indices(size := self.size(axis))
            wanted[axis] = slice(size - stop, size - start)
        values = self.array.read(tuple(wanted[axis] for axis in self.axes), dtype)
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
    if sum(math.prod(series.shape) for series in stored) > _KEPT_IN_MEMORY:
        return list(stored)
    return [series[:, :] for series in stored]
