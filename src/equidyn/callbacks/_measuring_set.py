"""Drawing a measuring set from a training loader, without touching the loader."""

import copy
from collections.abc import Sized
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
)

from equidyn.errors import InputError
from equidyn.objective import forked_randomness

_DEFAULT_BATCHES = 8


def draw_indices(
    loader: Any, examples: int | None, batch_size: int | None, seed: int
) -> tuple[list[list[int]], int | None]:
    """Batches of indices into the loader's dataset, and the size of the set they come from, if known."""
    sampler: Any = getattr(loader, "batch_sampler", None)
    if (
        not isinstance(loader, DataLoader)
        or isinstance(loader.dataset, IterableDataset)
        or not _is_finite(sampler)
    ):
        raise InputError(
            "ProbeCallback draws its measuring set from one DataLoader that batches an indexable dataset, "
            "and this training loader is of another kind. Pass batches=[...], a few fixed batches."
        )
    generator = torch.Generator().manual_seed(seed)
    # The sampler says which examples are trained on, which may be only part of the dataset.
    # A copy of it is read, since the original may be in the middle of an epoch.
    sampler = copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})
    with forked_randomness() as seed_all:
        seed_all(seed)
        if type(sampler) is not BatchSampler:
            if examples is not None or batch_size is not None:
                raise InputError("This loader has its own batch sampler. Leave out examples and batch_size.")
            batches = [[int(i) for i in batch] for batch in sampler]
            return [
                batches[i] for i in torch.randperm(len(batches), generator=generator)[:_DEFAULT_BATCHES]
            ], None
        pool = torch.tensor([int(i) for i in sampler.sampler]).sort().values
    batch_size = batch_size or sampler.batch_size
    drawn = pool[torch.randperm(len(pool), generator=generator)[: examples or _DEFAULT_BATCHES * batch_size]]
    is_whole = type(sampler.sampler) in (SequentialSampler, RandomSampler, SubsetRandomSampler)
    is_whole = is_whole and not getattr(sampler.sampler, "replacement", False)
    is_whole = is_whole and getattr(sampler.sampler, "_num_samples", None) is None
    return [batch.tolist() for batch in drawn.split(batch_size)], len(pool) if is_whole else None


def _is_finite(sampler: Any) -> bool:
    return isinstance(sampler.sampler if type(sampler) is BatchSampler else sampler, Sized)
