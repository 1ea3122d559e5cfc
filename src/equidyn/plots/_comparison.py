"""Runs in groups that differ only in their seeds, and which of them count."""

from collections import Counter, defaultdict
from typing import TypeAlias

import numpy as np
import pandas as pd

from equidyn.plots._labels import describe_runs
from equidyn.plots._record import Record
from equidyn.plots._series import as_series

FAILED = ("failed", "diverged")
REASONS = (*FAILED, "unfinished", "repeated")  # why a run does not count
_COMPLETE = ("finished", "-")  # a table of the user's own has no status


class Comparison:
    """What every figure and table starts from. A report makes it once."""

    def __init__(self, runs: pd.DataFrame) -> None:
        self.settings, numbers = as_series(runs)
        self.described = describe_runs(self.settings)
        self.status: dict[str, str] = self.described["status"].to_dict()
        self.seed: dict[str, str | None] = self.described["seed"].to_dict()
        self.groups: dict[str, list[str]] = defaultdict(list)
        for run, label in self.described["label"].items():
            self.groups[label].append(run)
        self.has_seeds = any(len({self.seed[run] for run in group}) > 1 for group in self.groups.values())

        codes, names = pd.factorize(runs["metric"])
        columns, names = (runs["step"].to_numpy(), codes, runs["value"].to_numpy(float)), list(names)
        rows = np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers))[:-1])
        self.records = {
            run: Record(columns[0][own], columns[1][own], columns[2][own], names)
            for run, own in zip(self.settings, rows, strict=True)
        }
        self.metrics: list[str] = [name for name in names if name]  # "" stands in for a run without any
        self.last_step = columns[0].max()

    def is_finished(self, run: str) -> bool:
        return self.status[run] in _COMPLETE

    def having(self, label: str, metric: str) -> list[str]:
        return [run for run in self.groups[label] if metric in self.records[run].metrics]

    def counted(self, label: str, metric: str | None = None) -> list[str]:
        """The group's finished runs, one a seed, that have `metric`.

        Of two with one seed, that is the one measured furthest, then most often, then the later in order.
        """

        def extent(run: str) -> tuple[int, int]:
            steps = self.records[run].steps if metric is None else self.records[run].steps_of(metric)
            return steps[-1], len(steps)

        runs = self.groups[label] if metric is None else self.having(label, metric)
        chosen = {self.seed[run]: run for run in sorted(filter(self.is_finished, runs), key=extent)}
        return [run for run in runs if chosen.get(self.seed[run]) == run]

    def left_out(self, label: str) -> dict[str, str]:
        """The group's runs that do not count, each with its reason."""
        counted = set(self.counted(label))
        return {run: self.reason(run) for run in self.groups[label] if run not in counted}

    def losses(self, label: str) -> str:
        """Such as "1 diverged, 2 unfinished", or nothing."""
        counts = Counter(self.left_out(label).values())
        return ", ".join(f"{counts[reason]} {reason}" for reason in REASONS if counts[reason])

    def reason(self, run: str) -> str:
        """Why `run` is left out, if it is."""
        if self.is_finished(run):
            return "repeated"
        return self.status[run] if self.status[run] in FAILED else "unfinished"


Runs: TypeAlias = "pd.DataFrame | Comparison"


def compare(runs: Runs) -> Comparison:
    return runs if isinstance(runs, Comparison) else Comparison(runs)
