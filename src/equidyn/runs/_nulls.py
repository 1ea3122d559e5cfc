"""nulls.jsonl: why values of metrics.jsonl are null.

A line has a `reason` and the `metrics` whose nulls it explains from its `step` on, within its `measurement`.
One is written only where a metric's reason changes. A later line replaces earlier ones from its step on, so
a run that resumes takes nothing back.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from equidyn.nulls import null_reasons
from equidyn.runs._archive import Place
from equidyn.runs._metrics import Columns, append_lines, unescaped

NULLS = "nulls.jsonl"


class NullWriter:
    """Records the reasons for one writer's lines of metrics. Training's `measurement` is 0."""

    def __init__(self, folder: Path, measurement: int = 0) -> None:
        self._folder, self._measurement = folder, measurement
        self._latest: dict[str, tuple[int, str]] = {}

    def note(self, step: int, metrics: Mapping[str, float | None]) -> None:
        """Call it before the metrics are written, so that no null is ever without its reason."""
        new = defaultdict(list)
        for name, reason in null_reasons(metrics).items():
            since, latest = self._latest.get(name, (step, None))
            if reason != latest or step < since:
                new[reason].append(name)
        if new:
            start = {"step": step, "measurement": self._measurement}
            rows = (start | {"reason": text, "metrics": [*map(unescaped, new[text])]} for text in new)
            append_lines(self._folder, NULLS, [json.dumps(row).encode() for row in rows])
            self._latest |= {name: (step, reason) for reason, names in new.items() for name in names}


def reason_codes(folder: Place, found: Columns, codes: dict[str, int]) -> np.ndarray:
    """For each of a run's values, its reason's number in `codes`, which gets any new ones; or else 0."""
    result = np.zeros(len(found.value), np.int32)
    nulls = np.flatnonzero(np.isnan(found.value))
    if not len(nulls) or not (folder / NULLS).is_file():
        return result
    numbers = {name: number for number, name in enumerate(found.names)}
    line = found.size.cumsum().searchsorted(nulls, side="right")
    step, measurement, metric = found.step[line], found.measurement[line], found.metric[nulls]
    for since, number, reason, names in _lines(folder):
        is_named = np.zeros(len(numbers), bool)
        is_named[[numbers[name] for name in names if name in numbers]] = True
        covered = is_named[metric] & (step >= since) & (measurement == number)
        result[nulls[covered]] = codes.setdefault(reason, len(codes))
    return result


def _lines(folder: Place) -> Iterator[tuple[int, int, str, list[Any]]]:
    """A damaged line is passed over: it costs no value."""
    for line in (folder / NULLS).read_bytes().splitlines():
        with suppress(ValueError, KeyError, TypeError, OverflowError):
            row = json.loads(line)
            yield int(row["step"]), int(row["measurement"]), str(row["reason"]), [*map(str, row["metrics"])]
