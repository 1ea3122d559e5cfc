"""The gradient noise scale (McCandlish et al. 2018)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from equidyn.errors import InputError, MeasurementError
from equidyn.objective import Objective
from equidyn.probes._metrics import Metrics

_CACHE_BYTES = 256 * 2**20  # beyond this, gradients are computed twice rather than kept


@dataclass(frozen=True)
class GradientNoise:
    """The true gradient's squared norm, the trace of the per-example covariance, and their ratio.

    With m batches of sizes b_i, gradients g_i, N examples in all and mean gradient g, these are unbiased:

        noise/trace   = sum_i b_i ||g_i - g||^2 / (m - 1)
        noise/grad_sq = ||g||^2 - (1 / N - 1 / population) * trace

    Both have a `_stderr`, by the jackknife over batches (at least 3). `noise/scale` is trace / grad_sq.
    Where grad_sq is not two standard errors above zero the scale is None, and
    `noise/scale_lower_bound` is trace / (max(grad_sq, 0) + 2 stderr).
    """

    def __call__(self, objective: Objective) -> Metrics:
        if len(objective.batches) < 2:
            raise InputError("Gradient noise compares batches. Split the measuring set into 3 or more.")
        with objective.measuring():
            (grad_sq, trace), left_out = _estimates(objective)
        if not (math.isfinite(grad_sq) and math.isfinite(trace)):
            raise MeasurementError(
                "A gradient is not finite, so it has no noise scale. Has training diverged?"
            )
        grad_sq_stderr = trace_stderr = scale = scale_stderr = lower_bound = None
        if left_out is not None:
            # Sampling error vanishes from grad_sq as the set nears the population. The trace keeps
            # the error that comes from how the examples fell into batches.
            shrink = math.sqrt(1 - objective.sampled_fraction)
            grad_sq_shifts = (left_out[0] - left_out[0].mean()) * shrink
            grad_sq_stderr, trace_stderr = _jackknife(grad_sq_shifts), _jackknife(left_out[1])
            if grad_sq > 2 * grad_sq_stderr:
                scale = trace / grad_sq
                scale_stderr = _jackknife((left_out[1] - scale * grad_sq_shifts) / grad_sq)
            elif grad_sq_stderr > 0:
                lower_bound = trace / (max(grad_sq, 0) + 2 * grad_sq_stderr)
        elif grad_sq > 0:
            scale = trace / grad_sq
        return {
            "noise/grad_sq": grad_sq,
            "noise/grad_sq_stderr": grad_sq_stderr,
            "noise/trace": trace,
            "noise/trace_stderr": trace_stderr,
            "noise/scale": scale,
            "noise/scale_stderr": scale_stderr,
            "noise/scale_lower_bound": lower_bound,
        }


def _estimates(objective: Objective) -> tuple[tuple[float, float], tuple[Tensor, Tensor] | None]:
    """(grad_sq, trace), and the same two with each batch left out in turn, if there are enough.

    A batch with share a_i of the objective and b_i examples enters the trace with N^2 a_i^2 / b_i, which
    is b_i unless a weight_fn says otherwise. Leaving batch i out moves the mean by -a_i / (1 - a_i)
    times d_i = g_i - g, so three inner products a batch give all the leave-one-out values.
    """
    a = torch.tensor(objective.weights, dtype=torch.float64, device="cpu")
    b = torch.tensor(objective.sizes, dtype=torch.float64, device="cpu")
    c, m, n = a**2 / b, len(a), b.sum()

    mean = torch.zeros(len(objective.point()), dtype=torch.float64, device="cpu")
    pull = torch.zeros_like(mean)
    cache = []
    for i in range(m):
        gradient = objective.batch_gradient(i).cpu()
        mean.add_(gradient, alpha=a[i].item())
        pull.add_(gradient, alpha=c[i].item())
        if (i + 1) * gradient.nbytes <= _CACHE_BYTES:
            cache.append(gradient)
    pull -= c.sum().item() * mean  # now sum_i c_i d_i
    again = (cache[i] if i < len(cache) else objective.batch_gradient(i).cpu() for i in range(m))
    deviations = (gradient - mean for gradient in again)
    d_sq, d_mean, d_pull = torch.stack([torch.stack([d @ d, d @ mean, d @ pull]) for d in deviations]).T

    per_population = 1 / objective.population if objective.population else 0.0
    mean_sq, scatter = (mean @ mean).item(), (c * d_sq).sum()
    trace = n**2 * scatter / (m - 1)
    whole = (mean_sq - (1 / n - per_population) * trace).item(), trace.item()
    if m < 3:
        return whole, None

    shift = a / (1 - a)
    scatters = scatter + 2 * shift * d_pull + shift**2 * d_sq * c.sum() - c * (1 + shift) ** 2 * d_sq
    traces = ((n - b) / (1 - a)) ** 2 * scatters / (m - 2)
    means_sq = mean_sq - 2 * shift * d_mean + shift**2 * d_sq
    return whole, (means_sq - (1 / (n - b) - per_population) * traces, traces)


def _jackknife(left_out: Tensor) -> float:
    return math.sqrt((len(left_out) - 1) * left_out.var(correction=0).item())
