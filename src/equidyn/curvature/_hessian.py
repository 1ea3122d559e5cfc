"""The Hessian, by exact products (Pearlmutter 1994)."""

import torch
from torch import Tensor

from equidyn.errors import InputError
from equidyn.objective import Objective


class Hessian:
    """The Hessian of an objective at the model's current weights. It is never formed.

    `hessian @ v` takes a flat `[n]` vector, or an `[n, columns]` block. A block is cheaper than its
    columns one by one, since they share each batch's graph. One graph is alive at a time.
    """

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        point = objective.point()
        self.shape = (len(point), len(point))
        self.dtype, self.device = point.dtype, point.device

    def __matmul__(self, vectors: Tensor) -> Tensor:
        if vectors.ndim not in (1, 2) or len(vectors) != self.shape[0]:
            raise InputError(
                f"The vector has shape {tuple(vectors.shape)}. Expected ({self.shape[0]},) or "
                f"({self.shape[0]}, columns): the trainable parameters, flat, in model.parameters() order."
            )
        with self.objective.measuring():
            rows = vectors.detach().to(self.device, self.dtype).reshape(len(vectors), -1).T
            total = torch.zeros(rows.shape, dtype=self.dtype, device=self.device)
            for i, weight in enumerate(self.objective.weights):
                total.add_(self.objective.batch_hessian_products(i, rows), alpha=weight)
        return total.T.reshape(vectors.shape)
