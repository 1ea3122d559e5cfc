"""Saving last.ckpt, best.ckpt and the scheduled checkpoints."""

import math
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from equidyn.errors import check_integer
from equidyn.files import replacing


class Checkpoints(Checkpoint):
    """`last` follows every validation and the end of training; `best` has the lowest `val/loss`.

    Lightning's ModelCheckpoint only refreshes its `last` when the monitored metric improves.
    """

    folder: Path  # set once the run folder exists

    def __init__(self, every_n_steps: int | None) -> None:
        if every_n_steps is not None:
            check_integer("checkpoint_every_n_steps", every_n_steps)
        self.every_n_steps = every_n_steps
        self.best_loss = math.inf

    def state_dict(self) -> dict[str, Any]:
        return {"best_loss": self.best_loss}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_loss = state_dict["best_loss"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_if_scheduled(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._save_if_scheduled(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        loss = trainer.callback_metrics["val/loss"].item()
        if loss < self.best_loss:
            self.best_loss = loss
            self._save(trainer, "best")
        self._save(trainer, "last")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, "last")

    def _save_if_scheduled(self, trainer: Trainer) -> None:
        name = f"step_{trainer.global_step}"
        due = self.every_n_steps and trainer.global_step % self.every_n_steps == 0
        if due and not (self.folder / f"{name}.ckpt").exists():  # a step repeats under accumulation
            self._save(trainer, name)

    def _save(self, trainer: Trainer, name: str) -> None:
        with replacing(self.folder / f"{name}.ckpt") as scratch:
            trainer.save_checkpoint(scratch, weights_only=False)  # False: with the optimiser's state
