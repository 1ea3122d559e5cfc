"""What the solvers ask of a matrix."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from equidyn.errors import InputError, MeasurementError


class Operator(Protocol):
    """A symmetric matrix known by its products with `[n, columns]` tensors. A dense tensor is one.

    If it has a method `measuring()`, a routine makes all its products inside that one context.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def device(self) -> torch.device: ...
    def __matmul__(self, vectors: Tensor, /) -> Tensor: ...


@runtime_checkable
class BatchMean(Protocol):
    """An operator that is sum_b weights[b] A_b. The routines then say what each A_b contributes, for free.

    `batch_products` multiplies one A_b with an `[n, columns]` tensor. If there is a method
    `divide(work, total, vector)`, it runs the loop over the batches, and may share it among processes.
    """

    @property
    def weights(self) -> Sequence[float]: ...
    def batch_products(self, index: int, vectors: Tensor, /) -> Tensor: ...


def dimension(operator: Operator) -> int:
    shape = tuple(operator.shape)
    if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
        raise InputError(f"The operator has shape {shape}. Pass a square one.")
    if operator.dtype not in (torch.float32, torch.float64):
        raise InputError(f"{operator.dtype} is too coarse for a spectrum. Convert to float32 or float64.")
    return shape[0]


@contextmanager
def multiplying(operator: Operator) -> Iterator[None]:
    """The block in which a routine makes its products."""
    with (
        getattr(operator, "measuring", nullcontext)(),
        torch.no_grad(),
        torch.autocast(operator.device.type, enabled=False),
    ):
        yield


def batch_weights(operator: Operator) -> Sequence[float]:
    return operator.weights if isinstance(operator, BatchMean) else [1]


def over_batches(
    operator: Operator, vector: Tensor, total: Tensor, summary: Callable[[Tensor], Tensor], sign: int = 1
) -> list[Tensor]:
    """Set `total` to sign * A vector, and give a small `summary` of each batch's own product.

    A plain operator is one batch. Where ranks share the batches, the summaries arrive on the CPU.
    """
    if not isinstance(operator, BatchMean):
        image = (operator @ vector[:, None])[:, 0]
        total.zero_().add_(image, alpha=sign)
        return [summary(image)]

    def work(index: int) -> Tensor:
        image = operator.batch_products(index, vector[:, None])[:, 0]
        total.add_(image, alpha=sign * operator.weights[index])
        return summary(image)

    total.zero_()
    if divide := getattr(operator, "divide", None):
        return divide(work, total, vector)
    return [work(index) for index in range(len(operator.weights))]


def check_finite(summary: Tensor) -> None:
    """Refuse a product, given a `summary` that each of its entries has gone into."""
    if not summary.isfinite().all():
        raise MeasurementError("A product with the operator is not finite. Has training diverged?")


def check_symmetric(projection: Tensor, norm: float) -> None:
    """Refuse an operator of this norm if its projection on orthonormal vectors is not symmetric."""
    if (projection - projection.T).abs().max() > 1e-2 * norm:
        raise MeasurementError(
            "The operator is not symmetric, or changes from one product to the next. "
            "For a Hessian, make the loss a fixed function of the weights and the batch. "
            "Finite differences need a loss without kinks, and may need float64."
        )
