"""Products with the second derivatives of batches' losses, on graphs that are kept while they fit."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from equidyn.objective._graph import Parts, RetainedGradient, add_parts, pull_back, retained_bytes
from equidyn.objective._parameters import as_tensors, unflatten

if TYPE_CHECKING:
    from equidyn.objective._objective import Objective

Product = Callable[[Parts], Parts]
"""One batch's matrix, applied to a vector that is cut into the shapes of the parameters."""

Builder = Callable[[Callable[[], Tensor], Sequence[Tensor]], tuple[Product, int]]
"""From a batch's forward pass and the parameters, to its product and the bytes that this keeps alive."""

Sweep = Callable[[Mapping[int, float], Tensor], Tensor]
"""From some batches' shares and `[rows, n]` vectors, to the sum of share * matrix, times each row."""


def prepare_sweep(objective: "Objective", kind: Hashable, builder: Builder, cost: float) -> Sweep:
    """A product counts `cost` passes. The result holds in one `measuring()` block, while no weight moves."""
    parameters, check = objective.parameters, objective._self_check
    built: set[int] = set()

    def build(index: int) -> tuple[Product, int]:
        def compute(forward: Callable[[], Tensor]) -> tuple[Product, int]:
            with objective._evaluator.reading_later(is_checked_elsewhere=index in built):
                return builder(forward, parameters)

        objective.count(2 / 3, index)
        result = check.differentiate(objective, index, 2, compute)
        built.add(index)
        return result

    product_of = objective.cached(kind, build)

    def sweep(shares: Mapping[int, float], rows: Tensor) -> Tensor:
        rows = rows.clone(memory_format=torch.contiguous_format) if rows.is_inference() else rows.contiguous()
        totals = torch.zeros_like(rows)
        vectors = [as_tensors(row, parameters) for row in rows]
        sums = [unflatten(row, parameters) for row in totals]

        def add(index: int) -> None:  # a graph that was not kept goes before the next is built
            product = product_of(index)
            objective.count(cost * len(rows), index)
            with check.forms(objective, 2):  # activation checkpointing runs the model again
                for vector, total in zip(vectors, sums, strict=True):
                    add_parts(total, product(vector), shares[index])

        objective.divide(add, shares, sums=[totals], given=rows)
        return totals

    return sweep


def hessian_sweep(objective: "Objective") -> Sweep:
    return prepare_sweep(objective, "Hessian", _hessian, 2)


def kept_gradients(objective: "Objective") -> Callable[[int], Tensor]:
    """`objective.batch_gradient` with a cache, for one `measuring()` block. Its results are read-only."""

    def build(index: int) -> tuple[Tensor, int]:
        gradient = objective.batch_gradient(index)
        return gradient, gradient.nbytes

    return objective.cached("gradient", build)


def _hessian(forward: Callable[[], Tensor], parameters: Sequence[Tensor]) -> tuple[Product, int]:
    gradient = RetainedGradient([forward()], parameters)
    parts = gradient.parts
    return lambda vector: pull_back(parts, parameters, vector), retained_bytes(gradient)
