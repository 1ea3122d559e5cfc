"""Drawing a measuring set from a training loader, as training gets its batches and without a trace."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch import nn
from torch.utils import data

from equidyn import lightning_internals
from equidyn.callbacks._preserve import UndrawableError, is_users, preserved
from equidyn.errors import InputError
from equidyn.monitor import warn
from equidyn.objective import (
    Objective,
    copy_batch,
    fingerprint,
    fixed_batches,
    forked_randomness,
    leaves,
    map_tensors,
    nodes_of,
)
from equidyn.seeds import private_generator, salted

DEFAULT_BATCHES = 8
_LONGEST_EPOCH = 2**22  # keys; of a longer epoch, or one without a length, only a prefix is listed
_PREFIX = 2**16
_LONGEST_PERMUTATION = 2**25
_HALVES = (torch.float16, torch.bfloat16)

Indices = list[list[Any]]
"""The data set's keys, batch by batch."""
Read = Callable[[Any, Indices, int], tuple[list[Any], bool]]


def draw_objective(
    loader: Any,
    make: Callable[[list[Any], list[int]], Objective],
    examples: int | None,
    batch_size: int | None,
    seed: int,
    *,
    all_ranks: bool = False,
    read: Read | None = None,
    epoch_batches: int | None = None,
) -> tuple[Objective, Indices]:
    """`make(batches, sizes)` on a set drawn so that estimates are unbiased for the training set.

    Where each example has one fixed loss, distinct examples with a correction for the set's size are
    the more precise. Augmentation, dropout and batch statistics need independent batches.
    With `all_ranks`, it is drawn from what the loader serves to all ranks, and so is the same on each.
    `read(loader, indices, seed)` gives the batches with these keys, and whether they are augmented.
    `epoch_batches` is the number of batches after which each epoch is cut short, if it is.
    """
    read = read or fetch
    served = _TrainingExamples(loader, examples, batch_size, seed, all_ranks, epoch_batches)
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
        self,
        loader: Any,
        examples: int | None,
        batch_size: int | None,
        seed: int,
        all_ranks: bool,
        epoch_batches: int | None,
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
        if epoch_batches is not None and _repeats_its_order(sampler, seed, in_batches=not is_standard):
            # Training never gets past these batches.
            ranks = getattr(sampler, "num_replicas", 1) if all_ranks else 1
            count = epoch_batches * ranks * (batch_sampler.batch_size if is_standard else 1)
            sampler = _epoch(_unsharded(sampler) if all_ranks else sampler, seed, not is_standard)[:count]
            sampler = data.SubsetRandomSampler(sampler) if is_standard else sampler
        elif all_ranks:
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


def _repeats_its_order(sampler: Any, seed: int, in_batches: bool) -> bool:
    """Whether every epoch has the same keys in the same order."""
    if isinstance(sampler, DistributedSamplerWrapper):
        return not sampler.shuffle and _repeats_its_order(_unsharded(sampler), seed, in_batches)
    if type(sampler) is data.DistributedSampler:
        return not sampler.shuffle
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        return type(sampler) is data.SequentialSampler
    if hasattr(sampler, "set_epoch"):
        return False
    return repr(_epoch(sampler, seed, in_batches)) == repr(_epoch(sampler, seed + 1, in_batches))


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
        length = None
        with suppress(OverflowError):
            length = sized_len(holder[0])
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
        return lightning_internals.wrapped_sampler(sampler)
    return data.SequentialSampler(sampler.dataset) if type(sampler) is data.DistributedSampler else sampler  # type: ignore[arg-type]


def fetch(loader: Any, indices: Indices, seed: int, *, in_training: bool = False) -> tuple[list[Any], bool]:
    """The batches, and whether they are augmented: whether making them drew random numbers.

    If the loader has workers, one more reads them, so that this process opens no file that later workers
    would inherit. `in_training` also undoes changes inside the data set's containers and arrays, and reads
    one batch twice to notice augmentation from any other source.
    """
    read = partial(_read, loader.collate_fn, indices, seed, in_training)
    if not loader.num_workers:
        return read(loader.dataset)
    in_worker = data.DataLoader(
        loader.dataset,
        batch_sampler=[indices[0][:1]],
        collate_fn=partial(_on_workers_dataset, read),
        num_workers=1,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator().manual_seed(seed),
    )
    [(batches, augmented)] = in_worker
    return batches, augmented


def _on_workers_dataset(read: Callable[[Any], Any], _: list[Any]) -> Any:
    """As a `collate_fn`, this runs in the worker, on the copy that `worker_init_fn` has prepared."""
    worker: Any = data.get_worker_info()
    return read(worker.dataset)


def _read(
    collate: Any, indices: Indices, seed: int, in_training: bool, dataset: Any
) -> tuple[list[Any], bool]:
    again = indices[:1] if in_training else []
    owners = [dataset, collate]
    with preserved(owners, contents=in_training) as held, forked_randomness(owners) as generators:
        held.seed(seed)
        generators.seed(seed)
        stream = iter(data.DataLoader(dataset, batch_sampler=indices + again, collate_fn=collate))
        before = generators.states(), held.states()  # after iter(), which draws a seed for the workers
        batches = [copy_batch(batch) for batch in stream]
        augmented = (generators.states(), held.states()) != before
    if again:
        augmented |= fingerprint(batches.pop()) != fingerprint(batches[0])
    return batches, augmented


def given_batches(batches: Iterable[Any], seed: int) -> list[Any]:
    """A user's own measuring set. If it is a loader, training may share its data set."""
    if isinstance(batches, data.DataLoader):
        # A running generator that the user hands over is there to be read.
        with (
            suppress(UndrawableError),
            preserved([batches.dataset, batches.batch_sampler, batches.collate_fn]),
        ):
            return fixed_batches(batches, seed)
    return fixed_batches(batches, seed)


def as_trained_on(batches: list[Any], trainer: Trainer, seed: int) -> tuple[list[Any], bool]:
    """The batches after what Lightning does to each before `training_step`: dtype, hooks and device.

    The flag says whether the hooks augment them.
    """
    module, made = trainer.lightning_module, []
    with torch.inference_mode(False), preserved([module, trainer.datamodule]) as generators:  # type: ignore[attr-defined]
        generators.seed(seed)
        before = generators.states()
        for batch in [*batches, batches[0]]:
            batch = trainer.precision_plugin.convert_input(copy_batch(batch))
            batch = trainer.strategy.batch_to_device(lightning_internals.before_batch_transfer(module, batch))
            made.append(kept_copy(batch, trainer))
        augmented = generators.states() != before
    differs = fingerprint(made.pop()) != fingerprint(made[0])
    return made, augmented or differs


def kept_copy(batch: Any, trainer: Trainer) -> Any:
    """A copy to measure on, of a batch that is ready for `training_step`."""
    nodes = nodes_of(tensor for _, tensor in leaves(batch))
    if any(isinstance(getattr(node, "variable", None), nn.Parameter) for node in nodes):
        warn(
            "A batch hook applies trainable weights. The measuring set is fixed, so the probes do not see "
            "how it depends on them. Move that computation into forward."
        )
    if str(trainer.precision).endswith("-mixed"):  # autocast takes half inputs, and the probes run without
        batch = map_tensors(lambda tensor: tensor.float() if tensor.dtype in _HALVES else tensor, batch)
    return copy_batch(batch)
