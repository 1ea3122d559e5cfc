"""What the curvature matrices have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from torch import Tensor

from equidyn.errors import InputError, check_integer
from equidyn.objective import Objective, Sweep

T = TypeVar("T")


class Curvature(ABC, Generic[T]):
    """A symmetric matrix over an objective's flat parameters, at the model's current weights."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        point = objective.point()
        self.shape = (len(point), len(point))
        self.dtype, self.device = point.dtype, point.device
        self._prepared: T | None = None

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """`objective.measuring()` for a run of products between which the weights do not move."""
        outer = self._prepared
        with self.objective.measuring():
            self._prepared = outer or self._prepare()
            try:
                yield
            finally:
                self._prepared = outer

    def __matmul__(self, vectors: Tensor) -> Tensor:
        return self._apply(self._times, vectors)

    def _apply(self, times: Callable[[T, Tensor], Tensor], vectors: Tensor) -> Tensor:
        if vectors.ndim not in (1, 2) or len(vectors) != self.shape[0]:
            raise InputError(
                f"The vector has shape {tuple(vectors.shape)}. Expected ({self.shape[0]},) or "
                f"({self.shape[0]}, columns): the trainable parameters, flat, in model.parameters() order."
            )
        with self.measuring():
            assert self._prepared is not None
            rows = vectors.detach().to(self.device, self.dtype).reshape(len(vectors), -1).T
            return times(self._prepared, rows).T.reshape(vectors.shape)

    @abstractmethod
    def _prepare(self) -> T:
        """What the products of one run share."""

    @abstractmethod
    def _times(self, prepared: T, rows: Tensor) -> Tensor: ...


class MeanOverBatches(Curvature[Sweep]):
    """A matrix that is the mean of one matrix a batch, with these `weights`."""

    @property
    def weights(self) -> list[float]:
        return self.objective.weights

    def batch_products(self, index: int, vectors: Tensor) -> Tensor:
        """As `@`, for one batch's own matrix."""
        check_integer("The index of a batch", index, least=0, most=len(self.weights) - 1)
        return self._apply(lambda sweep, rows: sweep({index: 1.0}, rows), vectors)

    def divide(self, work: Callable[[int], Tensor], total: Tensor, vector: Tensor) -> list[Tensor]:
        """`work` on each batch's index, shared among the ranks that measure together, if any do."""
        return self.objective._divide(work, sums=[total], given=vector)

    def _times(self, prepared: Sweep, rows: Tensor) -> Tensor:
        return prepared(dict(enumerate(self.weights)), rows)
