"""The trace of a curvature matrix."""

import math
import statistics
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from equidyn.errors import check_integer
from equidyn.linalg import FEWEST_TRACE_MATVECS, estimate_trace
from equidyn.objective import Objective
from equidyn.probes._matrix import OfMatrix
from equidyn.probes._metrics import Metrics
from equidyn.probes._uncertainty import degrees_of_freedom, of_normal


@dataclass(frozen=True)
class HessianTrace(OfMatrix):
    """An unbiased `hessian/trace` from `matvecs` products, with the large eigenvalues taken exactly.

    `_solver_stderr` is the error of the random vectors, and `_data_stderr` the one over data (None for a
    single batch). `_stderr` is both together. `layers` adds `hessian/<layer>/trace` from the same products.
    The other arguments are those of `HessianSpectrum`.
    """

    matvecs: int = 48
    seed: int = 0
    _: KW_ONLY
    layers: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("matvecs", self.matvecs, least=FEWEST_TRACE_MATVECS, most=100_000)
        check_integer("seed", self.seed, least=0)

    def __call__(self, objective: Objective) -> Metrics:
        with objective.measuring():
            view, blocks = self._view(objective), {self._area: slice(None)}
            if self.layers:
                blocks |= {f"{self._area}/{name}": span for name, span in view.layers.items()}
            trace = estimate_trace(
                self._operator(view), self.matvecs, blocks=[*blocks.values()], seed=self.seed
            )
        metrics: Metrics = {}
        for i, area in enumerate(blocks):
            samples = trace.batch_samples[:, :, i]
            solver = of_normal(trace.stderrs[i].item(), max(len(samples) - 1, 1)) or 0.0
            data = of_normal(_error_over_data(view, samples), degrees_of_freedom(view.weights))
            metrics[f"{area}/trace"] = trace.values[i].item()
            metrics[f"{area}/trace_stderr"] = math.hypot(solver, data or 0)
            metrics[f"{area}/trace_solver_stderr"], metrics[f"{area}/trace_data_stderr"] = solver, data
        return metrics | {f"{self._area}/trace_matvecs": trace.matvecs}


def _error_over_data(objective: Objective, samples: Tensor) -> float | None:
    """From `[samples, batches]` estimates of the batches' traces, whose own noise is taken out."""
    means = samples.mean(0)
    apparent = objective.standard_error(means.tolist())
    if apparent is None or len(samples) == 1:
        return apparent
    noise = statistics.fmean((objective.standard_error(row) or 0) ** 2 for row in (samples - means).tolist())
    return math.sqrt(max(apparent**2 - noise / (len(samples) - 1), 0))
