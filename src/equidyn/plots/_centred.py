"""Which form of an equivariance error to show: the centred one, since an offset shrinks the relative one."""

import numpy as np

from equidyn.plots._comparison import Comparison

FORMS = {"centred": ("spread", "floor of grid and rounding"), "relative": ("norm", "floor of the grid")}
"""By a metric's suffix: what of the output it divides by, and its floor's name among the marks."""


def centred_or_relative(runs: Comparison, metric: str) -> list[str]:
    """A `_centred` metric if any run has it, and its `_relative` twin if any run has a value of that alone.

    The two never share a row or a panel. Any other metric is returned as it is.
    """
    if not metric.endswith("_centred"):
        return [metric]
    relative = metric.removesuffix("_centred") + "_relative"
    if metric not in runs.metrics:
        return [relative]

    def having(name: str) -> set[str]:
        records = ((run, record) for run, record in runs.records.items() if name in record.metrics)
        return {run for run, record in records if np.isfinite(record.curve(name).values).any()}

    return [metric, relative] if having(relative) - having(metric) else [metric]
