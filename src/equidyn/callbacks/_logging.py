"""Handing metrics to a Trainer's loggers, and to what monitors them: checkpoints, stopping, schedulers."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from equidyn import lightning_internals
from equidyn.nulls import converted, explained, null_reasons


def publish(trainer: Trainer, metrics: Mapping[str, float | None], step: int | None = None) -> None:
    """Send `metrics` to every logger and to `callback_metrics`. None becomes NaN, and keeps its reason.

    They go under `step`, by default the number of optimiser steps taken so far. `self.log` would file them
    one step early, and is not allowed in every hook.
    """
    if not metrics:
        return
    values = converted(explained(metrics, null_reasons(metrics)), lambda v: math.nan if v is None else v)
    trainer.callback_metrics.update(
        {name: torch.tensor(v, dtype=torch.float64) for name, v in values.items()}
    )
    step = trainer.global_step if step is None else step
    for logger in trainer.loggers:
        logger.log_metrics(values | {"epoch": trainer.current_epoch}, step=step)


def watchers(trainer: Any) -> Iterator[Any]:
    """The checkpoints, early stopping and plateau schedulers that act on the metric in their `monitor`."""
    for callback in trainer.callbacks:
        if isinstance(callback, EarlyStopping | ModelCheckpoint) and callback.monitor is not None:
            yield callback
    yield from (
        config for config in trainer.lr_scheduler_configs if config.reduce_on_plateau and config.monitor
    )


def is_read_next(trainer: Any, names: Collection[str], *, at_epoch_end: bool) -> bool:
    """Whether a watcher reads one of `names` at the end of this epoch, or else before the next batch."""
    own = [watcher for watcher in watchers(trainer) if watcher.monitor in names]
    if at_epoch_end:
        return any(_reads_each_epoch(watcher, trainer, after_validation=False) for watcher in own)
    if any(_reads_after_batch(watcher, trainer) for watcher in own):
        return True
    return is_read_after_validation(trainer, names) and lightning_internals.validates_after_batch(trainer)


def is_read_after_validation(trainer: Any, names: Collection[str]) -> bool:
    own = (watcher for watcher in watchers(trainer) if watcher.monitor in names)
    return any(_reads_each_epoch(watcher, trainer, after_validation=True) for watcher in own)


def _reads_each_epoch(watcher: Any, trainer: Any, after_validation: bool) -> bool:
    epochs = trainer.current_epoch + 1
    if isinstance(watcher, EarlyStopping):
        return lightning_internals.acts_at_epoch_end(watcher, trainer) != after_validation
    if isinstance(watcher, ModelCheckpoint):
        is_due = bool(watcher.every_n_epochs) and epochs % (watcher.every_n_epochs or 1) == 0
        return is_due and lightning_internals.acts_at_epoch_end(watcher, trainer) != after_validation
    return not after_validation and watcher.interval == "epoch" and epochs % watcher.frequency == 0


def _reads_after_batch(watcher: Any, trainer: Any) -> bool:
    if isinstance(watcher, EarlyStopping):
        return False
    if isinstance(watcher, ModelCheckpoint):
        return lightning_internals.saves_after_step(watcher, trainer.global_step)
    return watcher.interval == "step" and (trainer.fit_loop.epoch_loop.batch_idx + 1) % watcher.frequency == 0


def withhold(trainer: Trainer, names: Collection[str]) -> None:
    """Make the watchers of these metrics, which have no value, skip their turn.

    Left alone they would act on an old value, raise for a missing one, or stop the run for NaN.
    """
    make_lenient(trainer, names)
    for name in {watcher.monitor for watcher in watchers(trainer)}.intersection(names):
        trainer.callback_metrics[name] = None  # type: ignore[assignment]


def make_lenient(trainer: Trainer, names: Collection[str]) -> None:
    """Let early stopping and schedulers warn, not raise, while these metrics have no value."""
    for watcher in watchers(trainer):
        if watcher.monitor in names and not isinstance(watcher, ModelCheckpoint):
            watcher.strict = False
