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
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, count, islice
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


def append_metrics(folder: Path, row: Mapping[str, float | None]) -> bytes:
    """Add one line, beside any other writer, and return it. Strict JSON has null for NaN and infinity."""
    strict = {name: v if v is not None and math.isfinite(v) else None for name, v in row.items()}
    line = json.dumps(strict).encode()
    with _lock(folder), (folder / METRICS).open("a+b") as file:
        _end_last_line(file, folder / f"{METRICS}.unfinished")
        file.write(line + b"\n")
    return line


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
    """Arrays of shape `[values]`, one entry for each metric of each line, and the names of the metrics.

    `metric` indexes `names`. Null is NaN.
    """

    step: np.ndarray
    epoch: np.ndarray
    metric: np.ndarray
    value: np.ndarray
    measurement: np.ndarray
    names: list[str]

    @classmethod
    def empty(cls) -> "Columns":
        integers = np.zeros(0, np.int64)
        return cls(integers, integers, integers, np.zeros(0), integers, [])


def read_metrics(folder: Location) -> Iterator[tuple[int, int, str, float, int]]:
    """Each value of a run, as `(step, epoch, metric, value, measurement)`. Training's measurement is 0."""
    found = read_columns(locate(folder))
    step, epoch, codes, value, measurement = (column.tolist() for column in found[:5])
    return zip(step, epoch, map(found.names.__getitem__, codes), value, measurement, strict=True)


def read_columns(folder: Place) -> Columns:
    """A run's values. An unfinished last line is left out with a warning; other damage is refused."""
    path = folder / METRICS
    try:
        content = path.read_bytes()
        with suppress(*_PARSE_ERRORS):  # the usual file, in one call
            joined = content.rstrip().split(b"\n")
            if len(rows := orjson.loads(b"[%b]" % b",".join(joined))) == len(joined):
                return as_columns(rows)
        lines, rows = re.split(r"\r\n?|\n", content.decode("utf-8-sig")), []
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore the file, or leave this run out.") from None
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)  # unlike orjson, this takes another writer's NaN
            as_columns([row])
            rows.append(row)
        except _PARSE_ERRORS:
            if number < len(lines):
                raise InputError(f"Line {number} of {path} is damaged. Mend or delete that line.") from None
            warnings.warn(f"The last line of {path} is unfinished, and was left out.", stacklevel=4)
    return as_columns(rows)


def as_columns(rows: list[dict[str, Any]]) -> Columns:
    """The values of parsed lines."""
    if not rows:
        return Columns.empty()
    # Each key gets the next number when it is first met. A line's own three keys have the first.
    numbers = defaultdict(count(len(_ESCAPED)).__next__, zip(_ESCAPED, count()))
    counts = np.fromiter(map(len, rows), np.int64, len(rows))
    codes = np.fromiter(map(numbers.__getitem__, chain.from_iterable(rows)), np.int32, counts.sum())
    values = np.fromiter(chain.from_iterable(map(dict.values, rows)), np.float64, len(codes))
    line = np.arange(len(rows)).repeat(counts)
    own = np.full((len(_ESCAPED), len(rows)), [[np.nan], [np.nan], [0]])
    is_own = codes < len(_ESCAPED)
    own[codes[is_own], line[is_own]] = values[is_own]
    if not (np.abs(own) <= 2**53).all():
        raise ValueError("A line lacks its step or its epoch.")
    at = np.flatnonzero(~is_own)
    step, epoch, measurement = own.astype(np.int64).take(line[at], axis=1)
    names = [_UNESCAPED.get(key, key) for key in islice(numbers, len(_ESCAPED), None)]
    return Columns(step, epoch, codes[at] - len(_ESCAPED), values[at], measurement, names)


def metric_differences(stored: Location, repeat: Location) -> dict[str, float]:
    """For each metric of training in `stored`, `max |a - b| / max(|a|, |b|)`, each maximum over all steps.

    It is infinite if the two runs have the metric at different steps, or if only one has a null. A metric
    that only `repeat` has was added to equidyn since, and is left out.
    """
    runs: tuple[dict[str, dict[int, float]], ...] = {}, {}
    for curves, folder in zip(runs, (stored, repeat), strict=True):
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
