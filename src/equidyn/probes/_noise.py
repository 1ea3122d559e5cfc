"""The gradient noise scale (McCandlish et al. 2018)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from equidyn.curvature import effective_sizes
from equidyn.errors import MeasurementError
from equidyn.linalg import to_host
from equidyn.objective import Objective, kept_gradients
from equidyn.precision import widest_float
from equidyn.probes._metrics import Metrics
from equidyn.probes._uncertainty import degrees_of_freedom, of_size, of_square


@dataclass(frozen=True)
class GradientNoise:
    """The true gradient's squared norm, the trace of the per-example covariance, and their ratio.

    With m batches of sizes b_i, gradients g_i, N examples in all and mean gradient g, these are unbiased:

        noise/trace   = sum_i b_i ||g_i - g||^2 / (m - 1)
        noise/grad_sq = ||g||^2 - (1 / N - 1 / population) * trace

    Both have a `_stderr`, by the jackknife over batches (at least 3). `noise/scale` is trace / grad_sq.
    Where grad_sq is not two `_stderr` above zero the scale is None, and
    `noise/scale_lower_bound` is trace / (max(grad_sq, 0) + 2 stderr).
    """

    fewest_batches = 3

    def __call__(self, objective: Objective) -> Metrics:
        whole, left_out = noise_terms(objective)
        left_out = None if left_out is None else left_out[:, 0]
        return scale_metrics("noise/", objective, objective.weights, whole[:, 0], left_out)


def scale_metrics(
    prefix: str, objective: Objective, weights: Sequence[float], whole: Tensor, left_out: Tensor | None
) -> Metrics:
    """From (grad_sq, trace) `[2]`, and the same `[2, m]` without each of m parts of these `weights`."""
    refuse_infinite(whole)
    grad_sq, trace = whole.tolist()
    grad_sq_stderr = trace_stderr = scale = scale_stderr = lower_bound = None
    if left_out is not None:
        # Sampling error vanishes from grad_sq as the set nears the population. The trace keeps
        # the error that comes from how the examples fell into batches.
        shrink, freedom = math.sqrt(1 - objective.sampled_fraction), degrees_of_freedom(weights)
        grad_sq_shifts = (left_out[0] - left_out[0].mean()) * shrink
        grad_sq_stderr = of_square(grad_sq, jackknife(grad_sq_shifts), freedom)
        trace_stderr = of_size(trace, jackknife(left_out[1]), freedom)
        if grad_sq > 2 * grad_sq_stderr:
            scale = trace / grad_sq
            scale_stderr = of_size(
                scale, jackknife((left_out[1] - scale * grad_sq_shifts) / grad_sq), freedom
            )
        elif grad_sq_stderr > 0:
            lower_bound = trace / (max(grad_sq, 0) + 2 * grad_sq_stderr)
    elif grad_sq > 0:
        scale = trace / grad_sq
    return {
        f"{prefix}grad_sq": grad_sq,
        f"{prefix}grad_sq_stderr": grad_sq_stderr,
        f"{prefix}trace": trace,
        f"{prefix}trace_stderr": trace_stderr,
        f"{prefix}scale": scale,
        f"{prefix}scale_stderr": scale_stderr,
        f"{prefix}scale_lower_bound": lower_bound,
    }


def noise_terms(
    objective: Objective, pieces: Callable[[Tensor], Sequence[Tensor]] = lambda gradient: [gradient]
) -> tuple[Tensor, Tensor | None]:
    """(grad_sq, trace) of each of a gradient's `pieces`, flat parts of it, as `[2, pieces]`.

    With at least 3 batches, also the same with each batch left out in turn, `[2, pieces, batches]`.
    Leaving out batch i, with share a_i of the objective, moves the mean by -a_i / (1 - a_i) times
    d_i = g_i - g, so three inner products a batch give all the leave-one-out values.
    """
    a = torch.tensor(objective.weights, dtype=torch.float64, device="cpu")
    b = torch.tensor(objective.sizes, dtype=torch.float64, device="cpu")
    m, n = len(a), b.sum()
    c = effective_sizes(objective.weights, objective.sizes) / n**2
    mean_sq, d_sq, d_mean, d_pull = _inner_products(objective, pieces, c)

    per_population = 1 / objective.population if objective.population else 0.0
    scatter = (c * d_sq).sum(1, keepdim=True)
    trace = n**2 * scatter / (m - 1)
    whole = torch.stack([mean_sq - (1 / n - per_population) * trace, trace])[..., 0]
    if m < 3:
        return whole, None

    shift = a / (1 - a)
    scatters = scatter + 2 * shift * d_pull + shift**2 * d_sq * c.sum() - c * (1 + shift) ** 2 * d_sq
    traces = ((n - b) / (1 - a)) ** 2 * scatters / (m - 2)
    means_sq = mean_sq - 2 * shift * d_mean + shift**2 * d_sq
    return whole, torch.stack([means_sq - (1 / (n - b) - per_population) * traces, traces])


def jackknife(left_out: Tensor) -> float:
    """The standard error of an estimate, from its values with each batch left out in turn."""
    return math.sqrt((len(left_out) - 1) * left_out.var(correction=0).item())


def refuse_infinite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise MeasurementError("A gradient or its curvature is not finite. Has training diverged?")


def _inner_products(
    objective: Objective, pieces: Callable[[Tensor], Sequence[Tensor]], c: Tensor
) -> tuple[Tensor, ...]:
    """g.g `[pieces, 1]`; then d_i.d_i, d_i.g and d_i.(sum_j c_j d_j), each `[pieces, batches]`.

    The gradients stay on their device. Only these products go to the host.
    """
    with objective.measuring():
        gradient_of = kept_gradients(objective)
        mean = objective.point()
        mean = torch.zeros_like(mean, dtype=widest_float(mean.device))
        pull = torch.zeros_like(mean)

        def add(index: int) -> None:
            gradient = gradient_of(index)
            mean.add_(gradient, alpha=objective.weights[index])
            pull.add_(gradient, alpha=c[index].item())

        def products(index: int) -> Tensor:
            parts = zip(*map(pieces, (gradient_of(index) - mean, mean, pull)), strict=True)
            return torch.stack([torch.stack([_dot(d, d), _dot(d, g), _dot(d, p)]) for d, g, p in parts], 1)

        objective._divide(add, sums=[mean, pull])
        pull.sub_(mean, alpha=c.sum().item())
        by_batch = objective._divide(products)
    mean_sq, *by_batch = to_host([torch.stack([_dot(part, part) for part in pieces(mean)]), *by_batch])
    return mean_sq[:, None], *torch.stack(by_batch, 2)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    # `sum` adds pairwise, which keeps the digits that a long float32 dot product loses.
    return left @ right if left.dtype == torch.float64 else (left * right).sum()
