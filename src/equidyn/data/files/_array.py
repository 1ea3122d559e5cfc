"""An array in a file, and what the file says about it.

An array keeps no file open, so any number of them work, in any process.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from equidyn.data.files._finding import reading
from equidyn.errors import InputError

Index = tuple[int | slice, ...]


class Unreadable(Exception):
    """Raised by a format's reader with the cause and the fix, as the words that follow the array's name."""


@dataclass(frozen=True)
class Axis:
    """An axis as its file describes it.

    Attributes:
        name: The file's name for it, or "".
        letter: One of n, t, c, z, y and x, or "" if the file does not tell which.
        points: Its coordinates, if the file has them and they are numbers.
        labels: Its coordinates, if they are text, such as the names of channels.
    """

    name: str = ""
    letter: str = ""
    points: NDArray[np.float64] | None = None
    labels: tuple[str, ...] = ()


@dataclass(frozen=True)
class Array:
    """An array that is read piece by piece.

    Attributes:
        dtype: The type of the decoded values.
        fetch: Gives the decoded values at an index, with NaN for missing ones.
        name: What messages call it.
        axes: One for each axis, or none if the file names none.
        is_coordinate: Whether the file says that it describes the grid of other arrays.
        identity: The same for all names of one array, where a format has links.
        is_linked: Whether the way to it leads through a soft or external link.
        broken_link: Where it leads, if it is a link to nothing.
        is_transposed: Whether its axes are the reverse of the HDF5 data set's, as in MATLAB 7.3.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None
    fetch: Callable[[Index], NDArray[Any]]
    name: str = ""
    axes: tuple[Axis, ...] = ()
    is_coordinate: bool = False
    identity: Hashable = None
    is_linked: bool = False
    broken_link: str = ""
    is_transposed: bool = False

    @property
    def is_real(self) -> bool:
        return self.dtype is not None and self.dtype.kind in "fiub"

    def read(self, index: Index, dtype: type[np.floating[Any]] = np.float32) -> NDArray[Any]:
        """`array[index]`, with one entry of `index` an axis, as finite numbers."""
        if not self.is_real:
            raise InputError(f"{self.name} holds objects, text or complex numbers. Save it as real numbers.")
        with reading(self.name), np.errstate(over="ignore"):
            try:
                stored = self.fetch(index)
            except Unreadable as cause:
                raise InputError(f"{self.name} {cause}") from None
            values = np.array(stored, dtype)
        if not (finite := np.isfinite(values)).all():
            first = np.unravel_index(finite.argmin(), finite.shape)
            value, offsets = stored[first], iter(first)
            place = [int((at.start or 0) + next(offsets)) if isinstance(at, slice) else at for at in index]
            if np.isnan(value):
                raise InputError(
                    f"{self.name} holds NaN at index {place}, or a fill value, which marks missing data. "
                    "Fill or drop such values."
                )
            raise InputError(
                f"{self.name} holds {value}, which is beyond float32, at index {place}. "
                "Drop such values, or divide the data by data.scale."
            )
        return values

    def transposed(self) -> "Array":
        """With the axes in reverse order."""
        fetch = _Transposed(self.fetch)
        return replace(self, shape=self.shape[::-1], fetch=fetch, axes=self.axes[::-1], is_transposed=True)


@dataclass(frozen=True)
class _Transposed:
    fetch: Callable[[Index], NDArray[Any]]

    def __call__(self, index: Index) -> NDArray[Any]:
        return self.fetch(index[::-1]).T


Arrays = dict[str, Array]
"""A file's arrays by key, which is "" if the file is just one array."""
