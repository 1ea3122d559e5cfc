"""The Hessian, by exact products (Pearlmutter 1994) or by differences of gradients."""

from collections.abc import Mapping

import torch
from torch import Tensor

from equidyn.curvature._operator import MeanOverBatches
from equidyn.errors import InputError, check_number
from equidyn.linalg import length
from equidyn.objective import Objective, Sweep, hessian_sweep


class Hessian(MeanOverBatches):
    """The Hessian of an objective at the model's current weights. It is never formed.

    `hessian @ v` takes a flat `[n]` vector, or an `[n, columns]` block, whose columns share each batch's
    graph. Products in one solve, or one `objective.measuring()` block, share the graphs that fit
    in `cache_bytes`.

    Args:
        finite_difference: For a loss with no second derivative in autograd. The product with a unit
            vector v is then (g(w + h v) - g(w - h v)) / 2h, for the gradient g.
        step: That h. By default (eps max(||w||, 1))^(1/3) / 4, for the precision eps of the weights,
            which balances rounding against the third derivative.
    """

    def __init__(
        self, objective: Objective, finite_difference: bool = False, *, step: float | None = None
    ) -> None:
        super().__init__(objective)
        if step is not None:
            check_number("step", step)
            if not finite_difference:
                raise InputError("Exact products take no step. Pass finite_difference=True, or leave it out.")
        self.finite_difference, self.step = finite_difference, step

    def _prepare(self) -> Sweep:
        return self._differences if self.finite_difference else hessian_sweep(self.objective)

    def _differences(self, shares: Mapping[int, float], rows: Tensor) -> Tensor:
        part = self.objective.on_batches(shares)  # it weights them as `shares` does
        rounding = torch.finfo(self.dtype).eps * max(length(part.point()), 1)
        step = self.step or rounding ** (1 / 3) / 4
        products = torch.zeros(rows.shape, dtype=self.dtype, device=self.device)
        for product, row in zip(products, rows, strict=True):
            if size := length(row):
                for sign in (1, -1):
                    with part.displaced(row * (sign * step / size)):
                        product.add_(part.loss_and_gradient()[1], alpha=sign)
                product.mul_(size / (2 * step))
        return products
