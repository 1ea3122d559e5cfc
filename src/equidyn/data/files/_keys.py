"""Choosing arrays of a file by `data.key`."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import permutations
from pathlib import Path

from equidyn.data.files._array import Array, Arrays
from equidyn.data.files._numbering import natural
from equidyn.errors import InputError, nearest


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
        pattern, names = _pattern(key), sorted(arrays, key=partial(natural, signed=signed))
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
