"""Choosing the examples of a measuring set from a training loader, without touching the loader."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils import data

from equidyn.callbacks._preserve import UndrawableError, is_users, preserved
from equidyn.callbacks._reading import Indices, Read, fetch
from equidyn.errors import InputError
from equidyn.monitor import warn
from equidyn.objective import Objective, forked_randomness
from equidyn.seeds import private_generator, salted

DEFAULT_BATCHES = 8
_LONGEST_EPOCH = 2**22  # keys; of a longer epoch, or one without a length, only a prefix is listed
_PREFIX = 2**16
_LONGEST_PERMUTATION = 2**25


def draw_objective(
    loader: Any,
    make: Callable[[list[Any], list[int]], Objective],
    examples: int | None,
    batch_size: int | None,
    seed: int,
    *,
    all_ranks: bool = False,
    read: Read = fetch,
) -> tuple[Objective, Indices]:
    """`make(batches, sizes)` on a set drawn so that estimates are unbiased for the training set.

    Where each example has one fixed loss, distinct examples with a correction for the set's size are
    the more precise. Augmentation, dropout and batch statistics need independent batches.
    With `all_ranks`, it is drawn from what the loader serves to all ranks, and so is the same on each.
    `read(loader, indices, seed)` gives the batches with these keys, and whether they are augmented.
    """
    served = _TrainingExamples(loader, examples, batch_size, seed, all_ranks)
    if served.population is not None:
        indices = served.draw(independent=False)
        batches, augmented = read(loader, indices, seed)
        if not augmented:
            objective = make(batches, [len(batch) for batch in indices])
            if objective.has_fixed_examples():
                objective.population = served.population
                return objective, indices
    indices = served.draw(independent=True)
    return make(read(loader, indices, seed)[0], [len(batch) for batch in indices]), indices


class _TrainingExamples:
    """The examples that a loader serves, which may be only part of its dataset.

    `population` is their number, if an epoch is known to serve each exactly once.
    """

    def __init__(
        self, loader: Any, examples: int | None, batch_size: int | None, seed: int, all_ranks: bool
    ) -> None:
        batch_sampler: Any = getattr(loader, "batch_sampler", None)
        is_indexed = isinstance(loader, data.DataLoader) and batch_sampler is not None
        if not is_indexed or isinstance(loader.dataset, data.IterableDataset):
            raise UndrawableError(
                "It is not one DataLoader that batches an indexable dataset. Pass batches=[...] to choose "
                "the measuring set."
            )
        if is_users(loader) and type(loader).__iter__ is not data.DataLoader.__iter__:
            warn(
                f"{type(loader).__name__} has an __iter__ of its own, which the measuring set does not pass "
                "through. If it changes the batches, pass batches=[...]."
            )
        is_standard = type(batch_sampler) is data.BatchSampler
        if not is_standard and (examples or batch_size):
            raise InputError("This loader has its own batch sampler. Leave out examples and batch_size.")
        sampler = batch_sampler.sampler if is_standard else batch_sampler
        if all_ranks:
            sampler = _unsharded(sampler)

        self._seed = seed
        self.population: int | None = None
        self._own_batches = None if is_standard else _epoch(sampler, seed, in_batches=True)
        if is_standard:
            self._batch_size = batch_size or batch_sampler.batch_size
            self._count = examples or DEFAULT_BATCHES * self._batch_size
            self._pool, self.population = _pool(sampler, seed)

    def draw(self, independent: bool) -> Indices:
        """Batches that share no example, or `independent` ones, each drawn as a training batch is."""
        generator = private_generator(self._seed, "measuring set")
        if self._own_batches is not None:
            picks = torch.randint(len(self._own_batches), (DEFAULT_BATCHES,), generator=generator)
            return [self._own_batches[i] for i in picks]
        sparse = random.Random(salted(self._seed, "measuring set"))

        def pick(count: int) -> list[Any]:
            if len(self._pool) > _LONGEST_PERMUTATION:
                return sparse.sample(self._pool, count)
            return [
                self._pool[i] for i in torch.randperm(len(self._pool), generator=generator)[:count].tolist()
            ]

        keys, size = pick(self._count), self._batch_size
        batches = [keys[start : start + size] for start in range(0, len(keys), size)]
        if not independent:
            return batches
        # Under dropout or augmentation, even batches of the whole set differ, and the noise probes need some.
        count = max(len(batches), min(-(-self._count // size), DEFAULT_BATCHES))
        return [pick(len(batches[0])) for _ in range(count)]


def _pool(sampler: Any, seed: int) -> tuple[Sequence[Any], int | None]:
    """The keys to choose from, and their number if an epoch serves each exactly once."""
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        whole = range(len(sampler.data_source))
        if len(sampler) == len(whole) and not getattr(sampler, "replacement", False):
            return whole, len(whole)
        if len(sampler) > _LONGEST_EPOCH:
            return whole, None
    is_subset = type(sampler) is data.SubsetRandomSampler
    keys = [_plain(key) for key in sampler.indices] if is_subset else _epoch(sampler, seed, in_batches=False)
    with suppress(TypeError, ValueError, RuntimeError):  # keys need have no order
        keys = sorted(keys)
    return keys, len(keys) if is_subset else None


def _epoch(sampler: Any, seed: int, in_batches: bool) -> list[Any]:
    """The keys, or batches of keys, of one epoch. Like Lightning, it stops at the sampler's length."""
    # In a list, where a sampler that is itself an iterator gets a stand-in.
    with preserved([holder := [sampler]]) as held, forked_randomness(holder) as generators:
        held.seed(seed)
        generators.seed(seed)
        length = _length(holder[0])
        is_listed = length is not None and length <= _LONGEST_EPOCH
        stream: Iterator[Any] = islice(holder[0], length if is_listed else None)
        epoch, count = [], 0
        for item in stream:
            epoch.append([_plain(key) for key in item] if in_batches else _plain(item))
            count += max(len(epoch[-1]), 1) if in_batches else 1
            if count >= (_LONGEST_EPOCH if is_listed else _PREFIX) and len(epoch) != length:
                warn(
                    f"The epoch of {type(sampler).__name__} is very long or endless, so the measuring set is "
                    f"drawn from its first {count:,} keys. If they are not typical, pass batches=[...]."
                )
                break
    if not epoch:
        raise UndrawableError("Its sampler gives no keys when it is read a second time.")
    return epoch


def _length(sampler: Any) -> int | None:
    try:
        return len(sampler)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def _plain(key: Any) -> Any:
    """The key as Python's own number or string, where it is NumPy's or torch's. A checkpoint can hold it."""
    is_index = isinstance(key, torch.Tensor) and key.ndim == 0
    if is_index or isinstance(key, np.integer | np.str_):
        return key.item()
    if type(key) in (tuple, list):
        return type(key)(map(_plain, key))
    return key


def is_storable(keys: Any) -> bool:
    """Whether `torch.load(weights_only=True)` can read them back."""
    if type(keys) in (tuple, list):
        return all(map(is_storable, keys))
    if type(keys) is dict:
        return is_storable(list(keys.items()))
    return type(keys) in (int, float, bool, str, type(None))


def _unsharded(sampler: Any) -> Any:
    """The sampler of which this one, if it is torch's or Lightning's, serves one rank's part."""
    if isinstance(sampler, DistributedSamplerWrapper):
        return sampler.dataset._sampler  # type: ignore[attr-defined]
    return data.SequentialSampler(sampler.dataset) if type(sampler) is data.DistributedSampler else sampler  # type: ignore[arg-type]
