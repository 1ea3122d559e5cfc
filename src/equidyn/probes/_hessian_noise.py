"""The noise scale that takes the curvature into account (McCandlish et al. 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from equidyn.curvature import Hessian, effective_sizes
from equidyn.errors import InputError, check_integer
from equidyn.linalg import inner
from equidyn.objective import Objective
from equidyn.probes._kinks import warn_about_kinks
from equidyn.probes._metrics import Metrics
from equidyn.probes._noise import scale_metrics


@dataclass(frozen=True)
class HessianNoise:
    """tr(H Sigma) / (G^T H G): the batch size at which a step of SGD gains half of what it could.

    H, G and Sigma are the true Hessian, the true gradient and the covariance of one example's gradient.
    Gives `noise/hessian_trace` and `noise/hessian_grad_sq`, the two terms, and `noise/hessian_scale`, with
    standard errors and a lower bound as in `GradientNoise`.

    An example's gradient and its Hessian are correlated, so both terms would be biased if one set gave
    all three factors. The batches are therefore dealt into at most `groups` groups, and the terms are
    means of g_i^T H_k g_j over distinct groups, which are unbiased. That takes `groups` Hessian products,
    and 3 groups; standard errors take 4. Where H is indefinite either term can be negative, and the
    scale is then None.
    """

    groups: int = 8
    finite_difference: bool = False
    fewest_batches = 4

    def __post_init__(self) -> None:
        check_integer("groups", self.groups, least=3, most=64)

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
                return _forms(Hessian(views[i], self.finite_difference), gradients)

            objective._divide(fill, range(m), sums=[gradients])
            table = torch.stack(objective._divide(forms, range(m)))

        weights = [sum(objective.weights[i] for i in indices) for indices in members]
        estimates = _estimates(table, weights, [sum(view.sizes) for view in views], objective.population)
        metrics = scale_metrics("noise/hessian_", objective, weights, *estimates)
        grad_sq, stderr = metrics["noise/hessian_grad_sq"] or 0, metrics["noise/hessian_grad_sq_stderr"] or 0
        if (metrics["noise/hessian_trace"] or 0) < 0 or grad_sq < -2 * stderr:
            metrics |= {f"noise/hessian_scale{end}": None for end in ("", "_stderr", "_lower_bound")}
        return metrics


def _forms(hessian: Hessian, gradients: Tensor) -> Tensor:
    return torch.stack([inner(gradients, image) for image in (hessian @ gradients.T).T])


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
    apart, weight = table[k, i, j], shares[k] * shares[i] * shares[j]
    mean = weight @ apart / weight.sum()
    weight = shares[k] * sizes[i] * sizes[j]
    noise = weight @ (table[k, i, i] - apart) / (weight @ (1 / sizes[i]))
    if population is None:
        return torch.stack([mean, noise])
    weight = sizes[k] * sizes[i] * shares[j]
    cross = weight @ (table[k, k, j] - apart) / (weight @ (1 / sizes[k]))
    pairs = noise + 2 * cross
    skew = (sizes * (torch.einsum("kkk->k", table) - mean) - pairs).sum() / (1 / sizes).sum()
    return torch.stack([mean + pairs / population + skew / population**2, noise + skew / population])
