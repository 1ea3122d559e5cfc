"""Keeping graphs and gradients from one product to the next, within a limit."""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

UNKEEPABLE = sys.maxsize
"""The size of a value that must be used at once, whatever the limit."""


class Cache:
    """Values that hold for one set of weights.

    A sweep visits the batches in a cycle, where dropping the least recently used would keep nothing until
    its next use. So the first that fit stay, and only what the sweep does not visit is dropped.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Any, int]] = {}
        self._weights: dict[Tensor, tuple[int, Tensor]] = {}

    def clear(self) -> None:
        self._entries.clear()
        self._weights.clear()

    def forget_if_moved(self) -> None:
        if any(p._version != version for p, (version, _) in self._weights.items()) or self._values_differ():
            self.clear()

    def _values_differ(self) -> bool:
        """A change through .data leaves the version as it was. The host waits once for each device."""
        changes: defaultdict[torch.device, list[Tensor]] = defaultdict(list)
        for p, (_, kept) in self._weights.items():
            if (p.shape, p.dtype, p.device) != (kept.shape, kept.dtype, kept.device):
                return True
            changes[p.device].append((p != kept).any())
        return any(torch.stack(flags).any() for flags in changes.values())

    def get(
        self,
        key: Hashable,
        build: Callable[[], tuple[T, int]],
        weights: Callable[[], Iterable[Tensor]],
        sweep: Collection[Hashable],
        limit: int,
    ) -> T:
        """The value under `key`. If there is none, `build` gives it and its size in bytes.

        It holds until one of the `weights` moves.
        """
        if key in self._entries:
            return self._entries[key][0]
        value, size = build()
        if size >= UNKEEPABLE:
            return value
        if size + sum(taken for other, (_, taken) in self._entries.items() if other in sweep) <= limit:
            excess = size + sum(taken for _, taken in self._entries.values()) - limit
            for other in [other for other in self._entries if other not in sweep]:
                if excess > 0:
                    excess -= self._entries.pop(other)[1]
            self._entries[key] = value, size
            self._weights |= {
                p: (p._version, p.detach().clone()) for p in weights() if p not in self._weights
            }
        return value
