"""Fields in physical units, which must keep what matters of them in float32."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from equidyn.errors import InputError

if TYPE_CHECKING:
    from equidyn.data.files._series import StoredSeries

# The rounding error, as a share of the variation that it falls on.
_WARNED_OF, _REFUSED = 0.005, 0.05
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
            f"data.offset={offset} would shift a vector field, which then turns the wrong way. "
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


def check_precision(stored: Sequence["StoredSeries"], successive: bool) -> None:
    """Refuse a channel whose variation is lost in float32: across space, or between `successive` frames.

    The rounding is measured on a sample that is spread over the simulations, their frames and their rows.
    """
    rounded = [series for series in stored if not series.is_exact_in_float32]
    if not rounded:
        return
    clips = [clip for i in _spread(len(rounded)) for clip in _clips(rounded[i])]
    for channel in range(stored[0].shape[1]):
        exact = [clip[:, channel].reshape(len(clip), -1) for clip in clips]
        size = max(float(np.abs(values).max()) for values in exact)
        if not 0 < size <= float(np.finfo(np.float32).max):  # larger values are refused where they are read
            continue
        errors = [values.astype(np.float32) - values for values in exact]
        for what, axis in [("from cell to cell", 1), *([("from frame to frame", 0)] if successive else [])]:
            # In units of the size, since the squares could leave even float64.
            variation, error = (_deviation([one / size for one in some], axis) for some in (exact, errors))
            if variation <= _SOLVER_NOISE or error <= _WARNED_OF * variation:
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
            if error > _REFUSED * variation:
                raise InputError(message)
            warnings.warn(message, stacklevel=1)


def _spread(count: int) -> list[int]:
    return sorted({round(at) for at in np.linspace(0, count - 1, _SAMPLES)})


def _clips(series: "StoredSeries") -> Iterator[NDArray[np.float64]]:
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
