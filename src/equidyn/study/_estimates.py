"""From one value a seed to a mean with its 95% interval, and to text."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from equidyn.plots._means import deviation


@dataclass(frozen=True)
class Estimate:
    """The ends are NaN for one seed, and everything is if a value is null or there is none."""

    value: float
    low: float
    high: float
    n: int

    @classmethod
    def mean(cls, values: pd.Series | np.ndarray) -> Self:
        """± t(0.975, n - 1) s / sqrt(n)."""
        values, n = np.asarray(values, float), len(values)
        centre = values.mean() if n else math.nan
        half = stdtrit(n - 1, 0.975) * deviation(values) / math.sqrt(n) if n > 1 else math.nan
        return cls(centre, centre - half, centre + half, n)

    @classmethod
    def geometric(cls, values: pd.Series | np.ndarray) -> Self:
        """The same of the logarithms, for values that vary by factors. One that is not positive is null."""
        values = np.asarray(values, float)
        logs = cls.mean(np.log(np.where(values > 0, values, np.nan)))
        return cls(math.exp(logs.value), math.exp(logs.low), math.exp(logs.high), logs.n)

    @classmethod
    def ratio(cls, top: pd.Series, bottom: pd.Series) -> Self:
        """Seed by seed, over the seeds that both have. One seed gives two runs the same batches."""
        top, bottom = top.align(bottom, join="inner")
        return cls.geometric(top / bottom)

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "null" if self.n else "-"
        value, low, high = (as_number(x) for x in (self.value, self.low, self.high))
        return value if math.isnan(self.low) else f"{value} ({low} to {high})"


def as_number(value: float) -> str:
    """Three significant digits, with a true minus sign."""
    text = f"{value:#.3g}".rstrip(".")
    return (f"{float(text):,.0f}" if 1e3 <= abs(float(text)) < 1e7 else text).replace("-", "\N{MINUS SIGN}")
