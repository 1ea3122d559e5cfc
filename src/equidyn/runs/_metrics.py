"""metrics.jsonl: appending lines, truncating them when a run resumes, and reading them.

A line is a JSON object with `step`, `epoch` and any metrics. Those of `equidyn measure` have `measurement`.
"""

import json
import math
import os
import re
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, count, repeat
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import orjson
from filelock import FileLock

from equidyn.errors import InputError
from equidyn.files import Location, replacing
from equidyn.runs._archive import Place, locate

METRICS = "metrics.jsonl"

Mark = tuple[int, int]
"""A position in the file: how many lines training has written, and their CRC-32.

Each checkpoint stores one. Lines of `equidyn measure` do not count.
"""

START: Mark = (0, 0)
"""The mark of an empty file."""

_ESCAPED = {name: f"metric:{name}" for name in ("step", "epoch", "measurement")}
_UNESCAPED = {key: name for name, key in _ESCAPED.items()}
_PARSE_ERRORS = (ValueError, KeyError, TypeError, AttributeError, OverflowError)


def escaped(name: str) -> str:
    """The key under which a line holds the metric `name`, which may be called like one of its own keys."""
    return _ESCAPED.get(name, name)


def unescaped(key: str) -> str:
    return _UNESCAPED.get(key, key)


def append_metrics(folder: Path, row: Mapping[str, float | None]) -> bytes:
    """Add one line, beside any other writer, and return it. Strict JSON has null for NaN and infinity."""
    strict = {name: v if v is not None and math.isfinite(v) else None for name, v in row.items()}
    line = json.dumps(strict).encode()
    append_lines(folder, METRICS, [line])
    return line


def append_lines(folder: Path, name: str, lines: list[bytes]) -> None:
    """Add lines of JSON to one of the run's files."""
    with _lock(folder), (folder / name).open("a+b") as file:
        _end_last_line(file, folder / f"{name}.unfinished")
        file.write(b"".join(line + b"\n" for line in lines))


def _lock(folder: Path) -> Any:
    return FileLock(folder / f".{METRICS}.lock")


def _end_last_line(file: BinaryIO, aside: Path) -> None:
    """A writer that was killed may have left part of a line, which would spoil the next one too."""
    file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
    if file.read() in (b"", b"\n"):
        return
    file.seek(0)
    content = file.read()
    start = content.rfind(b"\n") + 1
    try:
        json.loads(content[start:])
    except ValueError:
        with aside.open("ab") as kept:
            kept.write(content[start:] + b"\n")
        file.truncate(start)
        warnings.warn(f"The last line of {file.name} was unfinished, and was moved to {aside}.", stacklevel=1)
    else:
        file.write(b"\n")


# Resuming


def next_mark(mark: Mark, line: bytes) -> Mark:
    """The mark after one more line."""
    return mark[0] + 1, zlib.crc32(line, mark[1])


def training_rows(folder: Path) -> list[tuple[Mark, dict[str, Any]]]:
    """Each line that training wrote, with the mark after it."""
    found, mark = [], START
    for line, row in _rows(folder):
        if row is not None and "measurement" not in row:
            found.append((mark := next_mark(mark, line), row))
    return found


def marks(folder: Path) -> set[Mark]:
    """Every mark that the file can be truncated to."""
    return {START, *(mark for mark, _ in training_rows(folder))}


def truncate_metrics(folder: Path, mark: Mark, aside: Path) -> dict[str, Any] | None:
    """Move training's lines after `mark`, and damaged ones, to `aside`. Returns training's last row."""
    kept, moved, trained = [], [], list[dict[str, Any]]()
    with _lock(folder):
        for line, row in _rows(folder):
            if row is not None and "measurement" in row:
                kept.append(line)
            elif row is not None and len(trained) < mark[0]:
                kept.append(line)
                trained.append(row)
            else:
                moved.append(line)
                if row is None:
                    message = (
                        f"A line of {folder / METRICS} is unfinished or damaged, and is moved to {aside}."
                    )
                    warnings.warn(message, stacklevel=1)
        if moved:
            aside.parent.mkdir(exist_ok=True)
            with aside.open("ab") as file:
                file.writelines(line + b"\n" for line in moved)
            with replacing(folder / METRICS) as scratch:
                scratch.write_bytes(b"".join(line + b"\n" for line in kept))
        (folder / METRICS).touch()
    return trained[-1] if trained else None


def _rows(folder: Path) -> Iterator[tuple[bytes, dict[str, Any] | None]]:
    """Each line, with its content unless it is damaged."""
    path = folder / METRICS
    content = path.read_bytes() if path.exists() else b""
    for line in filter(None, map(bytes.strip, content.removeprefix(b"\xef\xbb\xbf").split(b"\n"))):
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        yield line, row if isinstance(row, dict) else None


# Reading. Loops over values run in C, since a sweep has millions of them.


class Columns(NamedTuple):
    """A run's values, as arrays.

    Attributes:
        step, epoch, measurement, size: One entry for each line. `size` is its number of values.
        metric, value: One entry for each value. `metric` indexes `names`, and null is NaN.
    """

    step: np.ndarray
    epoch: np.ndarray
    measurement: np.ndarray
    size: np.ndarray
    metric: np.ndarray
    value: np.ndarray
    names: Sequence[str]


def read_metrics(folder: Location) -> Iterator[tuple[int, int, str, float, int]]:
    """Each value of a run, as `(step, epoch, metric, value, measurement)`. Training's measurement is 0."""
    found = read_columns(locate(folder))
    step, epoch, measurement = (
        column.repeat(found.size).tolist() for column in (found.step, found.epoch, found.measurement)
    )
    names = (found.names[code] for code in found.metric.tolist())
    return zip(step, epoch, names, found.value.tolist(), measurement, strict=True)


def read_columns(folder: Place) -> Columns:
    """A run's values. An unfinished last line is left out with a warning; other damage is refused."""
    path = folder / METRICS
    try:
        content = path.read_bytes()
        with suppress(*_PARSE_ERRORS):  # the usual file, in one call
            trimmed = content.rstrip()
            rows = orjson.loads(b"[%b]" % trimmed.replace(b"\n", b","))
            if len(rows) == trimmed.count(b"\n") + 1:
                return as_columns(rows)
        lines, rows = re.split(r"\r\n?|\n", content.decode("utf-8-sig")), []
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore the file, or leave this run out.") from None
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)  # unlike orjson, this takes another writer's NaN
            as_columns([row.copy()])
            rows.append(row)
        except _PARSE_ERRORS:
            if number < len(lines):
                raise InputError(f"Line {number} of {path} is damaged. Mend or delete that line.") from None
            warnings.warn(f"The last line of {path} is unfinished, and was left out.", stacklevel=4)
    return as_columns(rows)


def as_columns(rows: list[dict[str, Any]]) -> Columns:
    """The values of parsed lines, which lose their `step`, `epoch` and `measurement`."""
    step = np.fromiter(map(dict.pop, rows, repeat("step")), np.int64, len(rows))
    epoch = np.fromiter(map(dict.pop, rows, repeat("epoch")), np.int64, len(rows))
    measurement = np.fromiter(map(dict.pop, rows, repeat("measurement"), repeat(0)), np.int64, len(rows))
    size = np.fromiter(map(len, rows), np.int64, len(rows))
    metric, names = _encode(tuple(chain.from_iterable(rows)))
    value = np.fromiter(chain.from_iterable(map(dict.values, rows)), np.float64, len(metric))
    return Columns(step, epoch, measurement, size, metric, value, names)


@lru_cache(maxsize=1)
def _encode(keys: tuple[str, ...]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each key's index among the names, and those. A sweep's next run often has the very same keys."""
    codes = defaultdict[str, int](count().__next__)
    metric = np.fromiter(map(codes.__getitem__, keys), np.int32, len(keys))
    return metric, tuple(unescaped(key) for key in codes)


def metric_differences(stored: Location, repeated: Location) -> dict[str, float]:
    """For each metric of training in `stored`, `max |a - b| / max(|a|, |b|)`, each maximum over all steps.

    It is infinite if the two runs have the metric at different steps, or if only one has a null. A metric
    that only `repeated` has was added to equidyn since, and is left out.
    """
    runs: tuple[dict[str, dict[int, float]], ...] = {}, {}
    for curves, folder in zip(runs, (stored, repeated), strict=True):
        for step, _, metric, value, measurement in read_metrics(folder):
            if not measurement:
                curves.setdefault(metric, {})[step] = value
    found = {}
    for metric in runs[0]:
        old, new = (curves.get(metric, {}) for curves in runs)
        a, b = (np.array([curve[step] for step in sorted(curve)]) for curve in (old, new))
        if old.keys() != new.keys() or (np.isnan(a) != np.isnan(b)).any():
            found[metric] = np.inf
        else:
            a, b = np.nan_to_num(a), np.nan_to_num(b)
            found[metric] = float(np.abs(a - b).max() / np.abs([a, b]).max()) if (a != b).any() else 0.0
    return found
