"""The covariance of one example's gradient, estimated from how the batches' gradients differ."""

import torch
from torch import Tensor

from equidyn.curvature._operator import Curvature
from equidyn.errors import InputError
from equidyn.objective import Objective, kept_gradients


class GradientCovariance(Curvature):
    """sum_i b_i (g_i - g) (g_i - g)^T / (m - 1), for m batches of b_i examples with gradients g_i and mean g.

    It is unbiased for the covariance of one example's gradient, and its trace is `noise/trace`. Its rank
    is below m, so its top eigenvalues are biased upwards: use many small batches. Products are as for
    `Hessian`; it is the gradients that are kept between them.
    """

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        if len(objective.batches) < 2:
            raise InputError("Gradient noise compares batches. Split the measuring set into 3 or more.")
        # N^2 a_i^2 / b_i, for a batch's share a_i of N examples, is b_i unless a weight_fn says otherwise.
        total, pairs = sum(objective.sizes), zip(objective.weights, objective.sizes, strict=True)
        self._factors = [(total * a) ** 2 / b / (len(objective.batches) - 1) for a, b in pairs]

    def _times(self, rows: Tensor) -> Tensor:
        with self.objective.measuring():
            gradient_of = kept_gradients(self.objective)
            # One sweep, about the first gradient instead of the mean, and then a correction.
            origin = gradient_of(0)
            mean, pull = torch.zeros_like(origin), torch.zeros_like(origin)
            products = torch.zeros(rows.shape, dtype=self.dtype, device=self.device)
            for i in range(1, len(self._factors)):
                offset = gradient_of(i) - origin
                mean.add_(offset, alpha=self.objective.weights[i])
                pull.add_(offset, alpha=self._factors[i])
                products.addr_(rows @ offset, offset, alpha=self._factors[i])
            products.addr_(rows @ mean, sum(self._factors) * mean - pull)
            return products.addr_(rows @ pull, mean, alpha=-1)
