"""The parts of a Trainer that act on a metric: checkpoints, early stopping and plateau schedulers."""

from collections.abc import Collection, Iterator
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint


def watchers(trainer: Any) -> Iterator[Any]:
    """Each has the name of its metric as `monitor`."""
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
    loop = trainer.fit_loop
    return is_read_after_validation(trainer, names) and loop.epoch_loop._should_check_val_fx(
        loop._data_fetcher
    )


def is_read_after_validation(trainer: Any, names: Collection[str]) -> bool:
    own = (watcher for watcher in watchers(trainer) if watcher.monitor in names)
    return any(_reads_each_epoch(watcher, trainer, after_validation=True) for watcher in own)


def _reads_each_epoch(watcher: Any, trainer: Any, after_validation: bool) -> bool:
    epochs = trainer.current_epoch + 1
    if isinstance(watcher, EarlyStopping):
        return bool(watcher._check_on_train_epoch_end) != after_validation
    if isinstance(watcher, ModelCheckpoint):
        is_due = bool(watcher.every_n_epochs) and epochs % (watcher.every_n_epochs or 1) == 0
        return is_due and watcher._should_save_on_train_epoch_end(trainer) != after_validation
    return not after_validation and watcher.interval == "epoch" and epochs % watcher.frequency == 0


def _reads_after_batch(watcher: Any, trainer: Any) -> bool:
    if isinstance(watcher, EarlyStopping):
        return False
    if isinstance(watcher, ModelCheckpoint):
        return watcher._every_n_train_steps > 0 and trainer.global_step % watcher._every_n_train_steps == 0
    return watcher.interval == "step" and (trainer.fit_loop.epoch_loop.batch_idx + 1) % watcher.frequency == 0


def withhold(trainer: Trainer, names: Collection[str]) -> None:
    """Make the watchers of these metrics, which have no value, skip their turn.

    Left alone they would act on an old value, raise for a missing one, or stop the run for NaN.
    """
    excuse(trainer, names)
    for name in {watcher.monitor for watcher in watchers(trainer)}.intersection(names):
        trainer.callback_metrics[name] = None  # type: ignore[assignment]


def excuse(trainer: Trainer, names: Collection[str]) -> None:
    """Let early stopping and schedulers warn, not raise, while these metrics have no value."""
    for watcher in watchers(trainer):
        if watcher.monitor in names and not isinstance(watcher, ModelCheckpoint):
            watcher.strict = False
