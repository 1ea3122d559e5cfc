"""Every use of Lightning's private parts.

Lightning may change these in any release. Each function has a test that fails once it stops working, or once
Lightning's public interface makes it needless.
"""

import inspect
import traceback
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint


def disable_signal_handlers(trainer: Trainer) -> None:
    """Keep `trainer` from handling SIGTERM. It exits with status 0, saves nothing, and under DDP can hang."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


def uncount_coming_batch(checkpoint: dict[str, Any]) -> None:
    """Edit a checkpoint from `on_train_batch_start`, so that a resumed fit counts that batch once.

    Lightning has counted the batch already, and noted whether it ends the epoch.
    """
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    progress["is_last_batch"] = False
    for counts in (progress["total"], progress["current"]):
        counts["ready"] = counts["completed"]


def validates_after_batch(trainer: Trainer) -> bool:
    """In `on_train_batch_end`: whether a validation comes before the next batch."""
    loop: Any = trainer.fit_loop
    return loop.epoch_loop._should_check_val_fx(loop._data_fetcher)


def validates_by_clock(trainer: Trainer) -> bool:
    """Whether `val_check_interval` is a duration."""
    return bool(trainer._val_check_time_interval)  # type: ignore[attr-defined]


def acts_at_epoch_end(callback: EarlyStopping | ModelCheckpoint, trainer: Trainer) -> bool:
    """During a fit: whether `callback` reads its metric as an epoch ends, or else after validation."""
    if isinstance(callback, EarlyStopping):
        return bool(callback._check_on_train_epoch_end)
    return callback._should_save_on_train_epoch_end(trainer)


def saves_after_step(callback: ModelCheckpoint, step: int) -> bool:
    """Whether the `every_n_train_steps` of `callback` falls on this optimiser step."""
    return callback._every_n_train_steps > 0 and step % callback._every_n_train_steps == 0


def before_batch_transfer(module: LightningModule, batch: Any) -> Any:
    """`batch` after the `on_before_batch_transfer` that Lightning picks: the data module's, or `module`'s."""
    return module._on_before_batch_transfer(batch)


def wrapped_sampler(wrapper: Any) -> Any:
    """The user's sampler inside a `DistributedSamplerWrapper`."""
    return wrapper.dataset._sampler


def trainer_in_setup() -> Trainer | None:
    """In a logger's `experiment`: the Trainer that is reading it to set up a stage, if one is.

    Lightning hands a logger no Trainer. `log_graph` leads to one, but only after the checkpoint was loaded,
    and not under `enable_autolog_hparams=False`.
    """
    stack = traceback.walk_stack(inspect.currentframe())
    frames = (frame for frame, _ in stack if frame.f_code.co_name == "_call_setup_hook")
    return next((frame.f_locals["trainer"] for frame in frames), None)


def logged_step(trainer: Trainer) -> int:
    """The step under which `self.log` files its values at this moment."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped
