"""Group augmentation: in training by a fresh element each time, and for measuring by a fixed one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

Batch = Sequence[Tensor]
Turn = Callable[[Batch, int], Batch]
"""Applies one group element to a batch's inputs and targets."""


def turn_each(batch: Batch, elements: Tensor, turn: Turn) -> Batch:
    """`batch`, with its example i turned by `elements[i]`."""
    turned = [part.clone() for part in batch]
    for g in elements.unique().tolist():
        chosen = (elements == g).nonzero().flatten().to(batch[0].device)
        for whole, part in zip(turned, turn([part[chosen] for part in batch], g), strict=True):
            whole[chosen] = part
    return turned


class Orbits(Dataset[Any]):
    """Every example under every element: the set over which the augmented loss is a plain mean.

    Item `i * order + g` is example i, turned by g. A measuring set drawn from it is fixed, and the
    probes' corrections for a finite population hold as they are.
    """

    def __init__(self, examples: Any, order: int, turn: Turn) -> None:
        self.examples, self.order, self.turn = examples, order, turn

    def __len__(self) -> int:
        return self.order * len(self.examples)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        example, g = divmod(index, self.order)
        with torch.no_grad():
            return tuple(part[0] for part in self.turn(default_collate([self.examples[example]]), g))
