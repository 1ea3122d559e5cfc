"""The directions in which the gradient is noisiest."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from equidyn.curvature import effective_sizes
from equidyn.errors import InputError, check_integer
from equidyn.linalg import inner
from equidyn.objective import Objective
from equidyn.probes._metrics import Metrics
from equidyn.probes._noise import jackknife, refuse_infinite
from equidyn.probes._uncertainty import of_square

_FOLDS = 8


@dataclass(frozen=True)
class NoiseSpectrum:
    """The k largest eigenvalues of the covariance of one example's gradient, from above and from below.

    - `noise/eig_i` belongs to `GradientCovariance`, and is exact for it. It is biased upwards, by about
      `noise/trace` over the number of batches, since its direction was fitted to those same batches.
    - `noise/eig_i_held_out` is the variance along that direction in batches that had no part in finding
      it, by 8-fold cross-validation. It is biased downwards, since the direction is not the best one.

    Each has a `_stderr`, which is about its own mean over measuring sets and so leaves out the bias. Where
    the two are far apart, use more and smaller batches.
    """

    k: int = 3

    def __post_init__(self) -> None:
        check_integer("k", self.k, most=1000)

    @property
    def fewest_batches(self) -> int:
        return self.k + 1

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
                metrics[f"{name}_stderr"] = of_square(above, fitted[:, i].std().item() / m**0.5, m - 1)
            if rank < (folds > 1).sum():
                error = jackknife(torch.stack(left_out)[:, i])
                metrics[f"{name}_held_out_stderr"] = of_square(below, error, len(left_out) - 1)
        return metrics


def _gram(objective: Objective) -> Tensor:
    """The inner products of the batches' gradients less the first, holding as many as fit in the cache."""
    m = len(objective.batches)
    with objective.measuring():
        gram = torch.zeros(m, m, dtype=torch.float64, device="cpu")
        origin = torch.zeros_like(objective.point())
        room = origin.new_empty(max(1, min(m - 1, objective.cache_bytes // origin.nbytes)), len(origin))

        def hold(rows: Tensor, start: int, i: int) -> None:
            rows[i - start] = objective.batch_gradient(i) - origin

        def against(rows: Tensor, i: int) -> Tensor:
            return inner(rows, objective.batch_gradient(i) - origin)

        objective._divide(partial(hold, origin[None], 0), [0], sums=[origin])
        for start in range(1, m, len(room)):
            end = min(start + len(room), m)
            held = room[: end - start].zero_()
            objective._divide(partial(hold, held, start), range(start, end), sums=[held])
            rows = [inner(held[: i + 1], row) for i, row in enumerate(held)]
            rows += objective._divide(partial(against, held), range(end, m))
            for i, products in enumerate(rows, start):
                gram[i, start : start + len(products)] = gram[start : start + len(products), i] = products
    return gram


def _coordinates(gram: Tensor, shares: Tensor, sizes: Tensor, chosen: Tensor, k: int) -> Tensor:
    """Every gradient's deviation from the `chosen` ones' mean, along their top k eigenvectors: `[m, k]`."""
    weights = shares * chosen / shares[chosen].sum()
    pull = gram @ weights
    centred = gram - pull - pull[:, None] + weights @ pull
    roots = sizes[chosen].sqrt()
    values, vectors = torch.linalg.eigh(roots[:, None] * centred[chosen][:, chosen] * roots)
    values, vectors = values.flip(0)[:k], vectors.flip(1)[:, :k]
    # Past the rank there is only rounding, which must not be scaled up into a direction.
    scales = torch.where(values > 1e-6 * values[0], values.rsqrt(), 0)
    coordinates = (centred[:, chosen] * roots) @ vectors * scales
    return torch.nn.functional.pad(coordinates, (0, k - len(scales)))
