"""Gradient noise: the noise scales of McCandlish et al. (2018), and the spectrum of the noise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from equidyn.curvature import Hessian, effective_sizes
from equidyn.errors import InputError, check_integer
from equidyn.linalg import inner, to_host
from equidyn.nulls import explained
from equidyn.objective import Objective
from equidyn.precision import widest_float
from equidyn.probes.kinks import warn_about_kinks
from equidyn.probes.protocol import MemoryUse, Metrics, divisible
from equidyn.probes.uncertainty import (
    degrees_of_freedom,
    jackknife,
    log_stderr,
    refuse_infinite,
    sqrt_stderr,
    too_few,
)


@dataclass(frozen=True)
class GradientNoise:
    """The true gradient's squared norm, the trace of the per-example covariance, and their ratio.

    With m batches of sizes b_i, gradients g_i, N examples in all and mean gradient g, these are unbiased:

        noise/trace   = sum_i b_i ||g_i - g||^2 / (m - 1)
        noise/grad_sq = ||g||^2 - (1 / N - 1 / population) * trace

    Both have a `_stderr`, by the jackknife over batches (at least 3). `noise/scale` is trace / grad_sq.
    Where grad_sq is not two `_stderr` above zero the scale is None, and
    `noise/scale_lower_bound` is trace / (max(grad_sq, 0) + 2 stderr).
    The scale is B_simple of McCandlish et al. (2018).

    Examples:
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> batches = [torch.tensor([[x]]) for x in (1.0, 2.0, 3.0)]  # each example's gradient is its x
        >>> objective = Objective(model, lambda model, x: model(x).mean(), batches)
        >>> round(GradientNoise()(objective)["noise/trace"], 6)
        1.0
    """

    fewest_batches = 3

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        return MemoryUse("gradient", 8, basis=(0, batches))  # sums in float64, and the batches' gradients

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        whole, left_out = noise_terms(objective)
        left_out = None if left_out is None else left_out[:, 0]
        return _scale_metrics("noise/", objective, objective.weights, whole[:, 0], left_out, too_few(3))


def _scale_metrics(
    prefix: str,
    objective: Objective,
    weights: Sequence[float],
    whole: Tensor,
    left_out: Tensor | None,
    few: str,
) -> Metrics:
    """From (grad_sq, trace) `[2]`, and the same `[2, m]` without each of m parts of these `weights`.

    `few` is the reason for what is None without `left_out`.
    """
    refuse_infinite(whole)
    grad_sq, trace = whole.tolist()
    grad_sq_stderr = trace_stderr = scale = scale_stderr = lower_bound = None
    if left_out is not None:
        # Sampling error vanishes from grad_sq as the set nears the population. The trace keeps
        # the error that comes from how the examples fell into batches.
        shrink, freedom = math.sqrt(1 - objective.sampled_fraction), degrees_of_freedom(weights)
        grad_sq_shifts = (left_out[0] - left_out[0].mean()) * shrink
        grad_sq_stderr = sqrt_stderr(grad_sq, jackknife(grad_sq_shifts), freedom)
        trace_stderr = log_stderr(trace, jackknife(left_out[1]), freedom)
        if grad_sq > 2 * grad_sq_stderr:
            scale = trace / grad_sq
            linearised = (left_out[1] - scale * grad_sq_shifts) / grad_sq
            scale_stderr = log_stderr(scale, jackknife(linearised), freedom)
        elif grad_sq_stderr > 0:
            lower_bound = trace / (max(grad_sq, 0) + 2 * grad_sq_stderr)
    elif grad_sq > 0:
        scale = trace / grad_sq
    metrics = {
        f"{prefix}grad_sq": grad_sq,
        f"{prefix}grad_sq_stderr": grad_sq_stderr,
        f"{prefix}trace": trace,
        f"{prefix}trace_stderr": trace_stderr,
        f"{prefix}scale": scale,
        f"{prefix}scale_stderr": scale_stderr,
        f"{prefix}scale_lower_bound": lower_bound,
    }
    unresolved = "The true gradient cannot be told from 0 on so few examples."
    if left_out is not None and grad_sq_stderr == 0:
        unresolved = "The gradient is 0."
    unbounded = "The scale itself is known." if scale is not None else few if left_out is None else unresolved
    return explained(metrics, {"*_stderr": few, "*scale": unresolved, "*_lower_bound": unbounded})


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
    mean_sq, d_sq, d_mean, d_weighted = _inner_products(objective, pieces, c)

    per_population = 1 / objective.population if objective.population else 0.0
    scatter = (c * d_sq).sum(1, keepdim=True)
    trace = n**2 * scatter / (m - 1)
    whole = torch.stack([mean_sq - (1 / n - per_population) * trace, trace])[..., 0]
    if m < 3:
        return whole, None

    shift = a / (1 - a)
    scatters = scatter + 2 * shift * d_weighted + shift**2 * d_sq * c.sum() - c * (1 + shift) ** 2 * d_sq
    traces = ((n - b) / (1 - a)) ** 2 * scatters / (m - 2)
    means_sq = mean_sq - 2 * shift * d_mean + shift**2 * d_sq
    return whole, torch.stack([means_sq - (1 / (n - b) - per_population) * traces, traces])


def _inner_products(
    objective: Objective, pieces: Callable[[Tensor], Sequence[Tensor]], c: Tensor
) -> tuple[Tensor, ...]:
    """g.g `[pieces, 1]`; then d_i.d_i, d_i.g and d_i.(sum_j c_j d_j), each `[pieces, batches]`.

    The gradients stay on their device. Only these inner products go to the host.
    """
    with objective.measuring():
        gradient_of = objective.cached_gradients()
        mean = objective.point()
        mean = torch.zeros_like(mean, dtype=widest_float(mean.device))
        weighted = torch.zeros_like(mean)

        def add(index: int) -> None:
            gradient = gradient_of(index)
            mean.add_(gradient, alpha=objective.weights[index])
            weighted.add_(gradient, alpha=c[index].item())

        def products(index: int) -> Tensor:
            parts = zip(*map(pieces, (gradient_of(index) - mean, mean, weighted)), strict=True)
            return torch.stack([torch.stack([_dot(d, d), _dot(d, g), _dot(d, p)]) for d, g, p in parts], 1)

        objective.divide(add, sums=[mean, weighted])
        weighted.sub_(mean, alpha=c.sum().item())
        by_batch = objective.divide(products)
    mean_sq, *by_batch = to_host([torch.stack([_dot(part, part) for part in pieces(mean)]), *by_batch])
    return mean_sq[:, None], *torch.stack(by_batch, 2)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    # `sum` adds pairwise, which keeps the digits that a long float32 dot product loses.
    return left @ right if left.dtype == torch.float64 else (left * right).sum()


@dataclass(frozen=True)
class HessianNoise:
    """tr(H Sigma) / (G^T H G): the batch size at which a step of SGD gains half of what it could.

    H, G and Sigma are the true Hessian, the true gradient and the covariance of one example's gradient.
    Gives `noise/hessian_trace` and `noise/hessian_grad_sq`, the two terms, and `noise/hessian_scale`, with
    standard errors and a lower bound as in `GradientNoise`.

    An example's gradient and its Hessian are correlated, so both terms would be biased if one set gave
    all three factors. The batches are therefore divided into at most `groups` groups, and the terms are
    means of g_i^T H_k g_j over distinct groups, which are unbiased. That takes `groups` Hessian-vector
    products, and 3 groups; standard errors take 4. Where H is indefinite either term can be negative, and
    the scale is then None. The scale is B_noise of McCandlish et al. (2018).
    """

    groups: int = 8
    finite_difference: bool = False
    fewest_batches = 4

    def __post_init__(self) -> None:
        check_integer("groups", self.groups, least=3, most=64)

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        vectors = 4 + 3 * min(batches, self.groups)
        return MemoryUse("gradient" if self.finite_difference else "hessian", vectors)

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        count = len(objective.batches)
        if count < 3:
            raise InputError(
                "The Hessian-weighted noise compares batches. Split the measuring set into 4 or more."
            )
        m = min(self.groups, count)
        members = [list(range(i, count, m)) for i in range(m)]
        views = [objective.on_batches(indices) for indices in members]
        with objective.measuring():
            warn_about_kinks(objective)
            point = objective.point()
            gradients = point.new_zeros(m, len(point))

            def fill(i: int) -> None:
                gradients[i] = views[i].loss_and_gradient()[1]

            def forms(i: int) -> Tensor:
                images = Hessian(views[i], self.finite_difference) @ gradients.T
                return torch.stack([inner(gradients, image) for image in images.T])

            objective.divide(fill, range(m), sums=[gradients])
            table = torch.stack(objective.divide(forms, range(m)))

        weights = [sum(objective.weights[i] for i in indices) for indices in members]
        estimates = _estimates(table, weights, [sum(view.sizes) for view in views], objective.population)
        metrics = _scale_metrics(
            "noise/hessian_", objective, weights, *estimates, too_few(4, "groups of batches")
        )
        grad_sq, stderr = metrics["noise/hessian_grad_sq"] or 0, metrics["noise/hessian_grad_sq_stderr"] or 0
        if (metrics["noise/hessian_trace"] or 0) < 0 or grad_sq < -2 * stderr:
            nulls = {f"noise/hessian_scale{end}": None for end in ("", "_stderr", "_lower_bound")}
            return metrics | explained(nulls, "One of its terms is negative: the Hessian is indefinite.")
        return metrics


def _estimates(
    table: Tensor, weights: list[float], examples: list[int], population: int | None
) -> tuple[Tensor, Tensor | None]:
    """The two terms `[2]`, and `[2, groups]` with each group left out in turn, if there are enough."""
    shares, sizes, groups = table.new_tensor(weights), effective_sizes(weights, examples), range(len(table))

    def without(group: int | None) -> Tensor:
        kept = [i for i in groups if i != group]
        return _terms(table[kept][:, kept][:, :, kept], shares[kept], sizes[kept], population)

    return without(None), torch.stack([without(i) for i in groups], 1) if len(groups) > 3 else None


def _terms(table: Tensor, shares: Tensor, sizes: Tensor, population: int | None) -> Tensor:
    """(G^T H G, tr(H Sigma)) from `table[k, i, j]` = g_i^T H_k g_j, for groups of these `sizes` b.

    Over distinct groups an entry has one mean. It gains `noise` / b where i = j, `cross` / b where i or j
    is k, and all of these and `skew` / b^2 where the three are one. A finite population is one such group.
    """
    k, i, j = torch.cartesian_prod(*[torch.arange(len(table), device="cpu")] * 3).T
    k, i, j = (index[(k != i) & (k != j) & (i != j)] for index in (k, i, j))
    distinct, weight = table[k, i, j], shares[k] * shares[i] * shares[j]
    mean = weight @ distinct / weight.sum()
    weight = shares[k] * sizes[i] * sizes[j]
    noise = weight @ (table[k, i, i] - distinct) / (weight @ (1 / sizes[i]))
    if population is None:
        return torch.stack([mean, noise])
    weight = sizes[k] * sizes[i] * shares[j]
    cross = weight @ (table[k, k, j] - distinct) / (weight @ (1 / sizes[k]))
    pairs = noise + 2 * cross
    skew = (sizes * (torch.einsum("kkk->k", table) - mean) - pairs).sum() / (1 / sizes).sum()
    return torch.stack([mean + pairs / population + skew / population**2, noise + skew / population])


_FOLDS = 8


@dataclass(frozen=True)
class NoiseSpectrum:
    """The k largest eigenvalues of the covariance of one example's gradient, from above and from below.

    - `noise/eig_i` belongs to `GradientCovariance`, and is exact for it. It is biased upwards, by about
      `noise/trace` over the number of batches, since its direction was fitted to those same batches.
    - `noise/eig_i_held_out` is the variance along that direction in batches that had no part in finding
      it, by 8-fold cross-validation. It is biased downwards, since the direction is not the best one.

    Each has a `_stderr`, which is about its own mean over measuring sets and so leaves out the bias. Where
    the two are far distinct, use more and smaller batches.
    """

    k: int = 3

    def __post_init__(self) -> None:
        check_integer("k", self.k, most=1000)

    @property
    def fewest_batches(self) -> int:
        """m batches show m - 1 eigenvalues."""
        return self.k + 1

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        return MemoryUse("gradient", 8, basis=(0, batches))  # sums in float64, and the batches' gradients

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        m, n = len(objective.batches), len(objective.point())
        check_integer(f"k (for {n} parameters)", self.k, most=n)
        if self.k >= m:
            raise InputError(f"{m} batches show at most {m - 1} eigenvalues. Lower k, or use more batches.")
        sizes = effective_sizes(objective.weights, objective.sizes)
        shares, gram = sizes.new_tensor(objective.weights), _gram(objective)
        refuse_infinite(gram)

        def coordinates(chosen: Tensor) -> Tensor:
            return _coordinates(gram, shares, sizes, chosen, self.k)

        folds = torch.arange(m, device="cpu") % _FOLDS

        def held_out(used: Tensor) -> Tensor:
            values = []
            for fold in folds[used].unique():
                rest, own = used & (folds != fold), folds == fold
                # A batch deviates from the others' mean by its own noise and by that mean's.
                variance = 1 / sizes[own] + (shares[rest] ** 2 / sizes[rest]).sum() / shares[rest].sum() ** 2
                values.append(coordinates(rest)[own] ** 2 / variance[:, None])
            return torch.cat(values).mean(0)

        fitted = sizes[:, None] * coordinates(folds >= 0) ** 2 * m / (m - 1)
        validated = held_out(folds >= 0)
        # The folds' values are correlated, as each helps to fit the others, so their scatter is too low.
        left_out = [held_out(folds != fold) for fold in folds.unique() if m > 2]

        metrics: Metrics = {}
        for i in range(self.k):
            name, rank = f"noise/eig_{i + 1}", i + 1
            above, below = fitted[:, i].mean().item(), validated[i].item()
            metrics[name], metrics[f"{name}_stderr"] = above, None
            metrics[f"{name}_held_out"] = below if rank < (folds > 0).sum() else None
            metrics[f"{name}_held_out_stderr"] = None
            if m > 2:
                metrics[f"{name}_stderr"] = sqrt_stderr(above, fitted[:, i].std().item() / m**0.5, m - 1)
            if rank < (folds > 1).sum():
                error = jackknife(torch.stack(left_out)[:, i])
                metrics[f"{name}_held_out_stderr"] = sqrt_stderr(below, error, len(left_out) - 1)
        few = "Too few batches are left to hold some out for this eigenvalue."
        return explained(metrics, {"*_held_out*": few, "*_stderr": too_few(3)})


def _gram(objective: Objective) -> Tensor:
    """The inner products of the batches' gradients less the first, holding as many as fit in the cache."""
    m = len(objective.batches)
    with objective.measuring():
        gram = torch.zeros(m, m, dtype=torch.float64, device="cpu")
        origin = torch.zeros_like(objective.point())
        buffer = origin.new_empty(max(1, min(m - 1, objective.cache_bytes // origin.nbytes)), len(origin))

        def hold(rows: Tensor, start: int, i: int) -> None:
            rows[i - start] = objective.batch_gradient(i) - origin

        def against(rows: Tensor, i: int) -> Tensor:
            return inner(rows, objective.batch_gradient(i) - origin)

        objective.divide(partial(hold, origin[None], 0), [0], sums=[origin])
        for start in range(1, m, len(buffer)):
            end = min(start + len(buffer), m)
            held = buffer[: end - start].zero_()
            objective.divide(partial(hold, held, start), range(start, end), sums=[held])
            rows = [inner(held[: i + 1], row) for i, row in enumerate(held)]
            rows += objective.divide(partial(against, held), range(end, m))
            for i, products in enumerate(rows, start):
                gram[i, start : start + len(products)] = gram[start : start + len(products), i] = products
    return gram


def _coordinates(gram: Tensor, shares: Tensor, sizes: Tensor, chosen: Tensor, k: int) -> Tensor:
    """Every gradient's deviation from the `chosen` ones' mean, along their top k eigenvectors: `[m, k]`."""
    weights = shares * chosen / shares[chosen].sum()
    weighted = gram @ weights
    centred = gram - weighted - weighted[:, None] + weights @ weighted
    roots = sizes[chosen].sqrt()
    values, vectors = torch.linalg.eigh(roots[:, None] * centred[chosen][:, chosen] * roots)
    values, vectors = values.flip(0)[:k], vectors.flip(1)[:, :k]
    # Past the rank there is only rounding, which must not be scaled up into a direction.
    scales = torch.where(values > 1e-6 * values[0], values.rsqrt(), 0)
    coordinates = (centred[:, chosen] * roots) @ vectors * scales
    return torch.nn.functional.pad(coordinates, (0, k - len(scales)))
