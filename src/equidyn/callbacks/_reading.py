"""Reading the batches of a measuring set the way training gets them, and leaving no trace of it."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from lightning import Trainer
from torch import nn
from torch.utils import data

from equidyn.callbacks._preserve import UndrawableError, preserved
from equidyn.monitor import warn
from equidyn.objective import copy_batch, fingerprint, fixed_batches, forked_randomness, leaves, map_tensors

_HALVES = (torch.float16, torch.bfloat16)

Indices = list[list[Any]]
"""The data set's keys, batch by batch."""
Read = Callable[[Any, Indices, int], tuple[list[Any], bool]]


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
            batch = trainer.strategy.batch_to_device(module._on_before_batch_transfer(batch))
            made.append(kept_copy(batch, trainer))
        augmented = generators.states() != before
    differs = fingerprint(made.pop()) != fingerprint(made[0])
    return made, augmented or differs


def kept_copy(batch: Any, trainer: Trainer) -> Any:
    """A copy to measure on, of a batch that is ready for `training_step`."""
    if _depends_on_weights(batch):
        warn(
            "A batch hook applies trainable weights. The measuring set is fixed, so the probes do not see "
            "how it depends on them. Move that computation into forward."
        )
    if str(trainer.precision).endswith("-mixed"):  # autocast takes half inputs, and the probes run without
        batch = map_tensors(lambda tensor: tensor.float() if tensor.dtype in _HALVES else tensor, batch)
    return copy_batch(batch)


def _depends_on_weights(batch: Any) -> bool:
    pending = [tensor.grad_fn for _, tensor in leaves(batch)]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            if isinstance(getattr(node, "variable", None), nn.Parameter):
                return True
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return False
