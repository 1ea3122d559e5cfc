"""The batches of a run: each rank's share, and where training stands in them."""

import math
import random
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

Place = dict[str, Any]
"""An epoch's `order`, a `batch` in it, and the global generators just before it was fetched."""


class TrainingBatches(DataLoader[Any]):
    """A shuffled loader that can go on from any batch.

    The order has a generator of its own, so every model sees the same batches. n ranks together take the
    batches that one would take at n times the batch size; an epoch's last is filled up to a multiple of n.
    To whoever inspects it, this is a plain loader of the whole set.
    """

    def __init__(self, examples: Any, batch_size: int, seed: int, trainer: Trainer) -> None:
        self._order = torch.Generator().manual_seed(seed)
        super().__init__(
            examples, batch_size, shuffle=not vars(trainer)["overfit_batches"], generator=self._order
        )
        self._rank, self._ranks = trainer.global_rank, trainer.world_size
        self._together = batch_size * trainer.world_size
        self._device = trainer.strategy.root_device
        self._current: Place = {}
        self._wanted: Place | None = None

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self._together)  # type: ignore[arg-type]

    def __iter__(self) -> Any:
        first = 0
        if self._wanted is not None:
            self._order.set_state(self._wanted["order"])
            first = self._wanted["batch"]
        order = self._order.get_state()
        shares: Any = islice(self._shares(), first, None)
        batches = iter(DataLoader(self.dataset, batch_sampler=shares, generator=self._order))
        return self._serve(batches, order, first)

    def place(self) -> Place:
        """Of the batch that was served last, as tensors and plain data."""
        name, key, *rest = self._current["numpy"]
        return self._current | {"numpy": (name, key.tolist(), *rest)}

    def go_to(self, place: Place) -> None:
        """Serve that batch next, with the generators as they were."""
        self._wanted = place

    def _shares(self) -> Iterator[list[int]]:
        for batch in BatchSampler(self.sampler, self._together, drop_last=False):
            size = math.ceil(len(batch) / self._ranks) * self._ranks
            yield [batch[i % len(batch)] for i in range(self._rank, size, self._ranks)]

    def _serve(self, batches: Iterator[Any], order: torch.Tensor, first: int) -> Iterator[Any]:
        # Only now, since Lightning makes iterators that it never uses, and start-up draws random numbers.
        if self._wanted is not None:
            _set_generators(self._wanted, self._device)
            self._wanted = None
        for number in range(first, len(self)):
            # Before the fetch, in which a data set may draw numbers too.
            self._current = {"order": order, "batch": number, **_generators(self._device)}
            yield next(batches)


def evaluation_batches(examples: Any, batch_size: int, trainer: Trainer) -> DataLoader[Any]:
    if trainer.world_size == 1:
        return DataLoader(examples, batch_size)
    share = DistributedSampler[Any](examples, trainer.world_size, trainer.global_rank, shuffle=False)
    return DataLoader(examples, batch_size, sampler=share)


def _generators(device: torch.device) -> dict[str, Any]:
    states = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": np.random.get_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def _set_generators(states: Mapping[str, Any], device: torch.device) -> None:
    torch.set_rng_state(states["torch"])
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    if device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)
