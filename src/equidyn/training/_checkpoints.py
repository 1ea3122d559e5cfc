"""Saving last.ckpt, best.ckpt and the scheduled checkpoints, and stopping for a signal.

A run goes on from two kinds of moment: just before the first batch of an optimiser step, and after training.
At both, every validation, probe and end of an epoch is wholly done or not begun, and no gradient is pending.
"""

import io
import math
import os
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import CheckpointIO

from equidyn.errors import check_integer
from equidyn.files import replacing
from equidyn.launch.ranks import Ranks
from equidyn.launch.signals import Interrupted, Signals
from equidyn.runs import RunFolder
from equidyn.training._batches import TrainingBatches
from equidyn.training._task import Diverged

STATE = "resume"
"""A checkpoint's key for what Lightning does not save. Only those that a run can go on from have it."""

PREVIOUS = ".previous.ckpt"
"""In the folder of an unfinished run: what last.ckpt was before, in case that is damaged."""

_MOST_UNSAVED = 300  # seconds of training


class Checkpoints(Checkpoint):
    """`last` follows every validation and the end of training; `best` has the lowest `val/loss`.

    Lightning's ModelCheckpoint only refreshes its `last` when the monitored metric improves.
    As a Checkpoint, this comes after all other callbacks.
    """

    # Set once the run has begun. Only rank 0 has a folder.
    folder: RunFolder | None
    config: Mapping[str, Any]
    fingerprint: str  # of the data, for a checkpoint that is measured away from its folder
    batches: TrainingBatches
    ranks: Ranks
    signals: Signals
    on_first_step: Callable[[], None]

    def __init__(self, every_n_steps: int | None) -> None:
        if every_n_steps is not None:
            check_integer("checkpoint_every_n_steps", every_n_steps)
        self.every_n_steps = every_n_steps
        self.best_loss = math.inf
        self.saved_step = 0
        self._memory = _InMemory()
        self._is_due, self._saved_at, self._epoch = False, time.monotonic(), 0
        self._is_resuming = self._is_trained = False

    def state_dict(self) -> dict[str, Any]:
        return {"best_loss": self.best_loss}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_loss = state_dict["best_loss"]

    def prepare(
        self, trainer: Trainer, task: LightningModule, checkpoint: dict[str, Any] | None
    ) -> str | None:
        """Get ready to fit, from `checkpoint` if there is one. Returns the `ckpt_path` to fit with."""
        trainer.strategy.checkpoint_io = self._memory
        if checkpoint is None:
            return None
        self._memory.content, self.saved_step = checkpoint, checkpoint["global_step"]
        self._is_resuming, self._is_trained = True, checkpoint[STATE]["places"] is None
        if not self._is_trained:
            self.batches.go_to(checkpoint[STATE]["places"][self.ranks.rank])
        # Lightning would convert it only after loading, and so round float64 weights to float32.
        trainer.precision_plugin.convert_module(task)
        trainer.num_sanity_val_steps = 0  # step 0 has its line
        return "last.ckpt"

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_trained:
            trainer.should_stop = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_first_step()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self._between_steps(trainer, is_trained=False)
        self._epoch = trainer.current_epoch

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        self._is_due = True
        loss = trainer.callback_metrics["val/loss"].item()
        if loss < self.best_loss:
            self.best_loss = loss
            self._write(self._gather(trainer), ["best"])

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_due = True
        self._between_steps(trainer, is_trained=True)

    def _between_steps(self, trainer: Trainer, is_trained: bool) -> None:
        is_late = time.monotonic() > self._saved_at + _MOST_UNSAVED
        received, late = self.ranks.largest(self.signals.received, int(is_late))
        step, is_saved, self._is_resuming = trainer.global_step, self._is_resuming and not is_trained, False
        names = [f"step_{step}"] if self.every_n_steps and step % self.every_n_steps == 0 else []
        if (names or self._is_due or received or late) and not is_saved:
            self._save_resumable(trainer, [*names, "last"], is_trained)
        if received:
            self.signals.received = self.signals.received or received
            raise self.ranks.together(Interrupted(received))

    def _save_resumable(self, trainer: Trainer, names: list[str], is_trained: bool) -> None:
        # A gradient that is not finite shows in the loss only a step later.
        if not all(parameter.isfinite().all() for parameter in trainer.lightning_module.parameters()):
            raise Diverged.at(trainer.global_step, "a weight")
        places = None if is_trained else self.ranks.each(self.batches.place())
        checkpoint = self._gather(trainer)
        if self.folder is not None:
            checkpoint[STATE] = {"places": places, "mark": self.folder.mark()}
            if not is_trained:
                checkpoint["epoch"] = self._epoch  # that of the step just taken
                progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
                progress["is_last_batch"] = False
                for counts in (progress["total"], progress["current"]):
                    counts["ready"] = counts["completed"]  # Lightning has counted the coming batch already
        self._write(checkpoint, names)
        self._is_due, self._saved_at, self.saved_step = False, time.monotonic(), trainer.global_step

    def _gather(self, trainer: Trainer) -> dict[str, Any]:
        trainer.save_checkpoint("", weights_only=False)  # False: with the optimiser's state
        checkpoint, self._memory.content = self._memory.content, {}
        # The config as in config.yaml, whatever a resume has changed.
        return checkpoint | {"config": dict(self.config), "fingerprint": self.fingerprint}

    def _write(self, checkpoint: dict[str, Any], names: list[str]) -> None:
        if self.folder is None:
            return
        content = io.BytesIO()  # to a file, torch would report a full disk as an internal error
        torch.save(checkpoint, content)
        for name in names:
            path = self.folder.checkpoints / f"{name}.ckpt"
            with replacing(path) as scratch:
                scratch.write_bytes(content.getbuffer())
                if name == "last" and path.exists():
                    _keep(path, self.folder.path / PREVIOUS)


def _keep(path: Path, copy: Path) -> None:
    with replacing(copy) as scratch:
        try:
            os.link(path, scratch)
        except OSError:  # not every file system has hard links
            shutil.copyfile(path, scratch)


class _InMemory(CheckpointIO):
    """Hands checkpoints between Lightning and us, so that the files are ours to write and to verify."""

    def __init__(self) -> None:
        self.content: dict[str, Any] = {}

    def save_checkpoint(self, checkpoint: dict[str, Any], *_: Any, **__: Any) -> None:
        self.content = checkpoint

    def load_checkpoint(self, *_: Any, **__: Any) -> dict[str, Any]:
        content, self.content = self.content, {}
        return content

    def remove_checkpoint(self, path: Any) -> None:
        raise NotImplementedError("A run removes no checkpoint.")
