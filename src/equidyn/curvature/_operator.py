"""What the curvature matrices have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor

from equidyn.errors import InputError, check_integer
from equidyn.objective import Objective


class Curvature(ABC):
    """A symmetric matrix over an objective's flat parameters, at the model's current weights."""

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
        rows = vectors.detach().to(self.device, self.dtype)
        return self._times(rows[None])[0] if vectors.ndim == 1 else self._times(rows.T).T

    @abstractmethod
    def _times(self, rows: Tensor) -> Tensor: ...


class MeanOverBatches(Curvature):
    """A matrix that is the weighted mean of one matrix a batch."""

    def batch_products(self, index: int, vectors: Tensor) -> Tensor:
        """One batch's own matrix times each row of `vectors`, `[rows, n]`."""
        check_integer("The index of a batch", index, least=0, most=len(self.objective.batches) - 1)
        if vectors.ndim != 2 or vectors.shape[1] != self.shape[0]:
            raise InputError(
                f"The vectors have shape {tuple(vectors.shape)}. Expected (rows, {self.shape[0]})."
            )
        return self._sum({index: 1.0}, vectors.detach().to(self.device, self.dtype))

    def _times(self, rows: Tensor) -> Tensor:
        return self._sum(dict(enumerate(self.objective.weights)), rows)

    @abstractmethod
    def _sum(self, shares: Mapping[int, float], rows: Tensor) -> Tensor: ...
