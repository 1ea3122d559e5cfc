"""Reading metrics.jsonl into columns. Loops over values run in C, since a sweep has millions of them."""

import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson

from equidyn.errors import InputError
from equidyn.runs._journal import METRICS

_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, OverflowError)


class Columns(NamedTuple):
    """One entry a value. Null is NaN."""

    step: np.ndarray
    epoch: np.ndarray
    metric: np.ndarray
    value: np.ndarray
    measurement: np.ndarray


def read_metrics(folder: Path) -> Iterator[tuple[int, int, str, float, int]]:
    """(step, epoch, metric, value, measurement)"""
    return zip(*(column.tolist() for column in read_columns(folder)), strict=True)


def read_columns(folder: Path) -> Columns:
    path = folder / METRICS
    with suppress(OSError, *_DAMAGE):  # the usual file, in one call
        content = path.read_bytes().rstrip()
        rows = orjson.loads(b"[%b]" % content.replace(b"\n", b","))
        if len(rows) == content.count(b"\n") + 1:
            return as_columns(rows)
    lines, rows = read_text(path).split("\n"), []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)  # unlike orjson, this takes another writer's NaN
            as_columns([row.copy()])
            rows.append(row)
        except _DAMAGE:
            if number < len(lines):
                raise InputError(f"Line {number} of {path} is damaged. Mend or delete that line.") from None
            warnings.warn(f"The last line of {path} is unfinished, and was left out.", stacklevel=4)
    return as_columns(rows)


def as_columns(rows: list[dict[str, Any]]) -> Columns:
    """This changes the rows."""
    step = np.fromiter([row.pop("step") for row in rows], np.int64)
    epoch = np.fromiter([row.pop("epoch") for row in rows], np.int64)
    measurement = np.fromiter([row.pop("measurement", 0) for row in rows], np.int64)
    counts = np.fromiter(map(len, rows), np.int64)
    metric = np.fromiter(chain.from_iterable(rows), object, counts.sum())
    value = np.fromiter(chain.from_iterable(map(dict.values, rows)), np.float64, counts.sum())
    return Columns(step.repeat(counts), epoch.repeat(counts), metric, value, measurement.repeat(counts))


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore the file, or leave this run out.") from None
