"""The covariance of one example's gradient, estimated from how the batches' gradients differ."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from equidyn.curvature._operator import Curvature
from equidyn.errors import InputError
from equidyn.linalg import inner
from equidyn.objective import Objective, kept_gradients


class GradientCovariance(Curvature[Callable[[int], Tensor]]):
    """sum_i b_i (g_i - g) (g_i - g)^T / (m - 1), for m batches of b_i examples with gradients g_i and mean g.

    It is unbiased for the covariance of one example's gradient, and its trace is `noise/trace`. Its rank
    is below m, so its top eigenvalues are biased upwards: use many small batches. Products are as for
    `Hessian`; it is the gradients that are kept between them.
    """

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        sizes = effective_sizes(objective.weights, objective.sizes)
        self._factors = (sizes / (len(sizes) - 1)).tolist()

    def _prepare(self) -> Callable[[int], Tensor]:
        return kept_gradients(self.objective)

    def _times(self, prepared: Callable[[int], Tensor], rows: Tensor) -> Tensor:
        # One sweep, about the first gradient instead of the mean, and then a correction.
        origin = rows.new_zeros(self.shape[0])
        mean, pull, products = torch.zeros_like(origin), torch.zeros_like(origin), rows.new_zeros(rows.shape)

        def start(i: int) -> None:
            origin.copy_(prepared(i))

        def add(i: int) -> None:
            if i:  # the first batch stays in the list, so that each rank keeps to the same ones
                offset = prepared(i) - origin
                mean.add_(offset, alpha=self.objective.weights[i])
                pull.add_(offset, alpha=self._factors[i])
                products.addr_(inner(rows, offset).to(rows), offset, alpha=self._factors[i])

        self.objective._divide(start, [0], sums=[origin])
        self.objective._divide(add, sums=[mean, pull, products], given=rows)
        products.addr_(inner(rows, mean).to(rows), sum(self._factors) * mean - pull)
        return products.addr_(inner(rows, pull).to(rows), mean, alpha=-1)


def effective_sizes(weights: Sequence[float], sizes: Sequence[int]) -> Tensor:
    """How many times smaller the covariance of each batch's gradient is than that of one example's.

    That is N^2 a^2 / b, for a batch with b of the N examples and the share a of the objective. It is b
    unless a weight_fn says otherwise.
    """
    if len(sizes) < 2:
        raise InputError("Gradient noise compares batches. Split the measuring set into 3 or more.")
    shares, counts = torch.tensor([weights, sizes], dtype=torch.float64, device="cpu")
    return (counts.sum() * shares) ** 2 / counts
