"""Cutting series of frames into examples, which are read only when they are asked for."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import Dataset

from equidyn.errors import InputError, check_integer, check_number


class Series(Protocol):
    """float32 frames `[time, channels, (z,) y, x]`: a tensor, or files that are sliced as one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: Any, /) -> Tensor: ...


Span = tuple[Series, range]

_SLAB = 2**22  # values


class _Windows(Dataset[tuple[Tensor, Tensor]]):
    """Every run of `length` frames within each span, at each of a grid of cubic patches."""

    def __init__(self, spans: Sequence[Span], length: int, patch: int | None, stride: int | None) -> None:
        self._spans, self._length = [span for span in spans if len(span[1]) >= length], length
        self._ends = list(accumulate(len(times) - length + 1 for _, times in self._spans))
        self._axes = [
            [
                slice(at, at + (patch or size))
                for at in range(0, size - (patch or size) + 1, stride or patch or 1)
            ]
            for size in spans[0][0].shape[2:]
        ]
        self._regions = list(product(*self._axes))

    def __len__(self) -> int:
        return self._ends[-1] * len(self._regions) if self._ends else 0

    def _clip(self, index: int) -> Tensor:
        window, region = divmod(range(len(self))[index], len(self._regions))
        series, times = self._spans[span := bisect_right(self._ends, window)]
        start = times[window - (self._ends[span - 1] if span else 0)]
        return series[(slice(start, start + self._length), slice(None), *self._regions[region])]

    def _contents(self) -> Iterator[Tensor]:
        yield from self[0]  # stands for the way in which a clip becomes an example
        for axis in self._axes:
            yield torch.tensor([(part.start, part.stop) for part in axis])
        for series, times in self._spans:
            yield torch.tensor(len(times))
            # In slabs, since even one frame of a large simulation may not fit in memory.
            rows = max(1, _SLAB * series.shape[2] // math.prod(series.shape[1:]))
            for time, row in product(times, range(0, series.shape[2], rows)):
                yield series[time : time + 1, :, row : row + rows]


class ForecastWindows(_Windows):
    """`frames` stacked frames, and the `steps` frames after them. `spans` give the times of the targets."""

    def __init__(
        self,
        spans: Sequence[Span],
        frames: int,
        steps: int,
        patch: int | None = None,
        stride: int | None = None,
    ) -> None:
        reach = [(series, range(max(0, times.start - frames), times.stop)) for series, times in spans]
        super().__init__(reach, frames + steps, patch, stride)
        self._frames = frames

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        clip = self._clip(index).clone(memory_format=torch.contiguous_format)
        return clip[: self._frames].flatten(0, 1), clip[self._frames :]


class SuperResolutionWindows(_Windows):
    """The means over blocks of `factor` cells a side of `frames` stacked frames, and the middle frame itself.

    Inputs too stay within their span, since a coarse frame gives away much of the fine one.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        frames: int,
        factor: int,
        patch: int | None = None,
        stride: int | None = None,
    ) -> None:
        super().__init__(spans, frames, patch, stride)
        self._factor = factor

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        clip = self._clip(index).contiguous()
        pool = torch.nn.functional.avg_pool2d if clip.ndim == 4 else torch.nn.functional.avg_pool3d
        return pool(clip, self._factor).flatten(0, 1), clip[len(clip) // 2].clone()


def check_fractions(val_fraction: float, test_fraction: float) -> None:
    check_number("data.val_fraction", val_fraction, below=1)
    check_number("data.test_fraction", test_fraction, below=1)
    check_number("data.val_fraction + data.test_fraction", val_fraction + test_fraction, below=1)


def split_ranges(count: int, val_fraction: float, test_fraction: float) -> tuple[range, range, range]:
    """`range(count)` in order: training, validation, test."""
    test = count - round(test_fraction * count)
    val = max(0, test - round(val_fraction * count))
    return range(val), range(val, test), range(test, count)


def check_patches(patch: int | None, stride: int | None, periodic: bool) -> None:
    if patch is not None:
        check_integer("data.patch", patch)
        if periodic:
            raise InputError("A patch does not wrap around. Set task.periodic=false, or data.patch=null.")
    if stride is not None:
        check_integer("data.stride", stride)


def check_super_resolution(frames: int, factor: int) -> None:
    check_integer("task.frames", frames)
    check_integer("task.factor", factor, least=2)
    if frames % 2 == 0:
        raise InputError(f"task.frames is {frames}, so no frame is the middle one. Set it to an odd number.")


def check_grid(space: Sequence[int], patch: int | None, factor: int = 1) -> None:
    """Refuse a grid that holds no whole patch, or examples that hold no whole number of blocks."""
    grid = " x ".join(map(str, space))
    if patch is not None and patch > min(space):
        raise InputError(
            f"data.patch={patch} does not fit in the grid of {grid}. Lower it, or set it to null."
        )
    if any(size % factor for size in ([patch] if patch else space)):
        what = f"data.patch={patch}" if patch else f"The grid of {grid}"
        raise InputError(f"{what} is no multiple of task.factor={factor}. Set data.patch to one.")
