"""Drawing a measuring set from a training loader, without touching the loader."""

import copy
from collections.abc import Callable, Sized
from typing import Any

import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils import data

from equidyn.errors import InputError
from equidyn.objective import Objective, forked_randomness
from equidyn.seeds import private_generator

Indices = list[list[int]]
_DEFAULT_BATCHES = 8


def draw_objective(
    loader: Any,
    make: Callable[[list[Any], list[int]], Objective],
    examples: int | None,
    batch_size: int | None,
    seed: int,
    *,
    all_ranks: bool = False,
) -> tuple[Objective, Indices]:
    """`make(batches, sizes)` on a set drawn so that estimates are unbiased for the training set.

    Where each example has one fixed loss, distinct examples with a correction for the set's size are
    the more precise. Augmentation, dropout and batch statistics need independent batches.
    With `all_ranks`, it is drawn from what the loader serves to all ranks, and so is the same on each.
    """
    served = _TrainingExamples(loader, examples, batch_size, seed, all_ranks)
    if served.population is not None:
        indices = served.draw(independent=False)
        batches, augmented = fetch(loader, indices, seed)
        objective = make(batches, [len(batch) for batch in indices])
        if not augmented and objective.has_fixed_examples():
            objective.population = served.population
            return objective, indices
    indices = served.draw(independent=True)
    return make(fetch(loader, indices, seed)[0], [len(batch) for batch in indices]), indices


class _TrainingExamples:
    """The examples that a loader serves, which may be only part of its dataset.

    `population` is their number, if an epoch is known to serve each exactly once.
    """

    def __init__(
        self, loader: Any, examples: int | None, batch_size: int | None, seed: int, all_ranks: bool
    ) -> None:
        batch_sampler: Any = getattr(loader, "batch_sampler", None)
        is_standard = type(batch_sampler) is data.BatchSampler
        sampler = batch_sampler.sampler if is_standard else batch_sampler
        if not isinstance(loader, data.DataLoader) or not isinstance(sampler, Sized):
            raise InputError(
                "ProbeCallback draws its measuring set from one DataLoader that batches an indexable "
                "dataset, and this training loader is of another kind. Pass batches=[...], a few batches."
            )
        if not is_standard and (examples or batch_size):
            raise InputError("This loader has its own batch sampler. Leave out examples and batch_size.")
        self._seed = seed
        if all_ranks:
            sampler = _unsharded(sampler)
        # The original may be in the middle of an epoch.
        own: Any = copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})
        with forked_randomness([own]) as generators:
            generators.seed(seed)
            epoch = list(own)

        self.population: int | None = None
        self._own_batches = None if is_standard else [[int(i) for i in batch] for batch in epoch]
        if is_standard:
            self._pool = torch.tensor([int(i) for i in epoch]).sort().values
            self._batch_size = batch_size or batch_sampler.batch_size
            self._count = examples or _DEFAULT_BATCHES * self._batch_size
            whole = type(own) in (data.SequentialSampler, data.RandomSampler)
            whole = whole and len(self._pool.unique()) == len(epoch) == len(loader.dataset)  # type: ignore[arg-type]
            if whole or type(own) is data.SubsetRandomSampler:
                self.population = len(epoch)

    def draw(self, independent: bool) -> Indices:
        """Batches that share no example, or `independent` ones, each drawn as a training batch is."""
        generator = private_generator(self._seed, "measuring set")
        if self._own_batches is not None:
            picks = torch.randint(len(self._own_batches), (_DEFAULT_BATCHES,), generator=generator)
            return [self._own_batches[i] for i in picks]

        def pick(count: int) -> torch.Tensor:
            return self._pool[torch.randperm(len(self._pool), generator=generator)[:count]]

        batches = pick(self._count).split(self._batch_size)
        if not independent:
            return [batch.tolist() for batch in batches]
        # Under dropout or augmentation, even batches of the whole set differ, and the noise probes need some.
        count = max(len(batches), min(-(-self._count // self._batch_size), _DEFAULT_BATCHES))
        return [pick(len(batches[0])).tolist() for _ in range(count)]


def _unsharded(sampler: Any) -> Any:
    """The sampler of which this one, if it is torch's or Lightning's, serves one rank's part."""
    if isinstance(sampler, DistributedSamplerWrapper):
        return sampler.dataset._sampler  # type: ignore[attr-defined]
    return data.SequentialSampler(sampler.dataset) if type(sampler) is data.DistributedSampler else sampler  # type: ignore[arg-type]


def fetch(loader: Any, indices: Indices, seed: int) -> tuple[list[Any], bool]:
    """The batches, and whether making them drew random numbers, as augmentation does."""
    dataset, collate = loader.dataset, loader.collate_fn
    with forked_randomness([dataset, collate]) as generators:
        generators.seed(seed)
        batches = iter(data.DataLoader(dataset, batch_sampler=indices, collate_fn=collate))
        before = generators.states()  # after iter(), which draws a seed for the workers
        return list(batches), generators.states() != before
