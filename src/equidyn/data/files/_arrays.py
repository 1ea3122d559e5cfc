"""A lazily read array in a file, and choosing among a file's arrays by `data.key`.

An array keeps no file open, so any number of them work, in any process.
"""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from equidyn.data.files._finding import natural_key, reading
from equidyn.errors import InputError, nearest

Index = tuple[int | slice, ...]
Fetch = Callable[[Index], NDArray[Any]]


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
        units: The `units` and `calendar` attributes of its coordinates.
        size: Its length in the file, if that may exceed an array's own; else 0.
    """

    name: str = ""
    letter: str = ""
    points: NDArray[np.float64] | None = None
    labels: tuple[str, ...] = ()
    units: tuple[str, str] = ("", "")
    size: int = 0


@dataclass(frozen=True)
class Array:
    """An array that is read piece by piece.

    Attributes:
        dtype: The type of the decoded values.
        fetch: Gives the decoded values at an index, with NaN for missing ones.
        name: What messages call it.
        axes: One for each axis, or none if the file names none.
        attributes: Its CF attributes.
        time: The scalar time coordinate that it is a snapshot at, as an axis of one point.
        is_coordinate: Whether the file says that it describes the grid of other arrays.
        identity: The same for all names of one array, where a format has links.
        is_linked: Whether the way to it leads through a soft or external link.
        broken_link: Where it leads, if it is a link to nothing.
        is_matlab73: Whether it is a MATLAB 7.3 variable, which HDF5 tools show with reversed axes.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None
    fetch: Fetch
    name: str = ""
    axes: tuple[Axis, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    time: Axis | None = None
    is_coordinate: bool = False
    identity: Hashable = None
    is_linked: bool = False
    broken_link: str = ""
    is_matlab73: bool = False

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
        fetch = partial(_fetch_transposed, self.fetch)
        return replace(self, shape=self.shape[::-1], fetch=fetch, axes=self.axes[::-1])


def _fetch_transposed(fetch: Fetch, index: Index) -> NDArray[Any]:
    return fetch(index[::-1]).T


Arrays = dict[str, Array]
"""A file's arrays by key, which is "" if the file is just one array."""


def choose(
    arrays: Arrays, keys: Sequence[str] | None, file: Path, dimensions: int, signed: bool = True
) -> list[tuple[Array, ...]]:
    """For each match of the patterns `keys`, in natural order, one array a key.

    Without keys, the one array that could be a field in so many `dimensions`.
    """
    if keys is None:
        return [(_only_field(arrays, file, dimensions),)]
    columns = []
    for key in keys:
        _check_links(arrays, key)
        pattern, names = _pattern(key), sorted(arrays, key=partial(natural_key, signed=signed))
        hits = [hit for name in names if (hit := pattern.fullmatch(name))]
        if not hits:
            raise InputError(
                f"{file} has no array {key!r}.{nearest(key, arrays)} It holds: {_listing(arrays)}."
            )
        columns.append({hit.groups(): arrays[hit.string] for hit in hits})
    for (key, column), (other, rest) in permutations(zip(keys, columns, strict=True), 2):
        for match in column:
            if match not in rest:
                raise InputError(
                    f"{column[match].name} matches {key}, and has no counterpart that matches {other}. "
                    "Correct the keys, or rename the arrays."
                )
    return _without_aliases([tuple(column[match] for column in columns) for match in columns[0]])


def _check_links(arrays: Arrays, key: str = "*") -> None:
    """Refuse a broken link that `key` matches, or that stands where a group of its matches would."""
    parts = key.lstrip("/").split("/")
    patterns = [_pattern("/".join(parts[: i + 1])) for i in range(len(parts))]
    for name, array in arrays.items():
        if not array.broken_link:
            continue
        # A * matches across groups, but a link deep in one of those is no sibling of the arrays.
        if patterns[-1].fullmatch(name) or any(
            pattern.fullmatch(name) for i, pattern in enumerate(patterns) if name.count("/") == i
        ):
            check_link(array)


def check_link(array: Array) -> None:
    if array.broken_link:
        raise InputError(
            f"{array.name} is a link to {array.broken_link}, which is missing or cannot be opened. "
            "Put it in its place, seen from the file that has the link."
        )


def _pattern(key: str) -> re.Pattern[str]:
    return re.compile("(.*)".join(map(re.escape, key.lstrip("/").split("*"))))


def _listing(arrays: Arrays) -> str:
    fields_first = sorted(arrays.items(), key=lambda item: item[1].is_coordinate)
    return ", ".join(f"{key or 'one array'} {array.shape}" for key, array in fields_first[:12]) or "none"


def _only_field(arrays: Arrays, file: Path, dimensions: int) -> Array:
    fields = [array for array in arrays.values() if len(array.shape) >= dimensions or len(arrays) == 1]
    preferences: list[Callable[[Array], bool]] = [
        lambda array: array.is_real,
        lambda array: not array.is_coordinate,
        lambda array: sum(size > 1 for size in array.shape) >= dimensions,  # MATLAB's numbers are 1 x 1
        lambda array: not array.is_linked,
    ]
    for prefer in preferences:
        fields = [array for array in fields if prefer(array)] or fields
    fields = [array for (array,) in _without_aliases([(array,) for array in fields])]
    if not fields or fields[0].is_coordinate or fields[0].broken_link:
        _check_links(arrays)
    if len(fields) != 1:
        fix = "Name the fields with data.key; * matches a series" if fields else "Save the fields as an array"
        raise InputError(
            f"{file} holds {len(fields)} arrays that could be fields: {_listing(arrays)}. {fix}."
        )
    return fields[0]


def _without_aliases(matches: list[tuple[Array, ...]]) -> list[tuple[Array, ...]]:
    """Arrays that links give a second name, such as `latest`, count once, under their own if they can."""
    first: dict[object, int] = {}
    for i in sorted(range(len(matches)), key=lambda i: any(array.is_linked for array in matches[i])):
        first.setdefault(tuple(array.identity or array.name for array in matches[i]), i)
    return [matches[i] for i in sorted(first.values())]
