"""Running a model without its loss, as safely as the loss is run."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from equidyn.objective import Objective

T = TypeVar("T")


def as_a_pass(objective: Objective, index: int, work: Callable[[], T]) -> T:
    """`work()`, run where this batch's loss would be. It counts its own passes.

    It then has the objective's context, such as Lightning's precision, and `backward()` leaves no `.grad`.
    """
    results: list[T] = []
    passes = objective.passes

    def loss_fn(*_: Any) -> Tensor:
        if not results:  # the objective repeats a new loss
            objective.passes = passes
            results.append(work())
        return torch.zeros((), device="cpu")

    objective.substituted(loss_fn).on_batches([index]).loss()
    return results[0]
