"""One run's values by step, with what is uncertain about them."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import pandas as pd

from equidyn.plots._convergence import convergence_flag


@dataclass(frozen=True)
class Curve:
    """A metric at the steps where it was measured. All arrays have one length, and NaN for null."""

    steps: np.ndarray
    values: np.ndarray
    spread: np.ndarray  # one run's standard error, or half the width of a mean's interval
    bound: np.ndarray  # from below, where the value is null
    doubtful: np.ndarray  # the share of the runs whose solver did not converge
    reference: np.ndarray

    def __getitem__(self, part: slice | np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[part] for field in fields(self)))


class Record:
    """From one run's rows: `codes` are the metrics' places in `names`. The later of two values counts."""

    def __init__(self, steps: np.ndarray, codes: np.ndarray, values: np.ndarray, names: list[str]) -> None:
        self.steps, rows = np.unique(steps, return_inverse=True)
        own, columns = np.unique(codes, return_inverse=True)
        self.metrics = {names[code]: i for i, code in enumerate(own.tolist())}
        self._values = np.full((len(self.steps), len(own)), np.nan)
        self._measured = np.zeros(self._values.shape, bool)
        self._measured[rows, columns] = True
        # A checkpoint has no update to measure, and its null must not hide the one that training recorded.
        is_update = np.array([name.startswith("norms/") and "update" in name for name in self.metrics])
        counts = ~(is_update[columns] & np.isnan(values))
        self._values[rows[counts], columns[counts]] = values[counts]

    def curve(self, metric: str, reference: str | None = None) -> Curve:
        at = self._measured[:, self.metrics[metric]]

        def column(name: str | None) -> np.ndarray:
            return self._values[at, self.metrics[name]] if name in self.metrics else np.full(at.sum(), np.nan)

        values, stderr, bound = (column(metric + suffix) for suffix in ("", "_stderr", "_lower_bound"))
        doubtful = (column(convergence_flag(metric, self.metrics)) == 0).astype(float)
        return Curve(self.steps[at], values, stderr, bound, doubtful, column(reference))

    def final(self, metric: str) -> Curve:
        """The curve's last point."""
        curve = self.curve(metric)
        known = ~np.isnan(curve.values)
        if metric == "stability/ratio" and known.any():  # null where the learning rate ends at 0
            curve = curve[known]
        return curve[-1:]

    def steps_of(self, metric: str) -> np.ndarray:
        return self.steps[self._measured[:, self.metrics[metric]]]

    def table(self, metric: str) -> pd.DataFrame:
        """A column for every metric, and a row for each step at which `metric` was measured."""
        at = self._measured[:, self.metrics[metric]]
        return pd.DataFrame(self._values[at], index=self.steps[at], columns=list(self.metrics))
