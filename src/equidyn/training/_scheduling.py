"""Stepping the scheduler that the config's section `scheduler` names."""

import inspect
from collections.abc import Mapping
from typing import Any

from lightning import Callback, LightningModule, Trainer

from equidyn.callbacks import publish
from equidyn.training._optimizers import build_scheduler


def interval_of(section: Mapping[str, Any], scheduler: Any) -> str:
    """ "validation" for a scheduler that follows a metric, and otherwise "step" or "epoch"."""
    metrics = inspect.signature(scheduler.step).parameters.get("metrics")
    if section.get("monitor") or (metrics is not None and metrics.default is metrics.empty):
        return "validation"
    return section.get("interval", "step")


class Scheduling(Callback):
    """Steps a user's scheduler, and publishes `scheduler/lr` after each validation.

    Lightning would step one that follows a metric at fixed counts, with whichever value it saw last, and a
    resumed run has seen none.
    """

    def __init__(self, section: Mapping[str, Any]) -> None:
        self._section, self._interval, self._step = section, "step", 0
        self._scheduler: Any = None
        self._restored: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"scheduler": self._scheduler.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Building it sets the first rate. Lightning restores the optimiser, with its rates, after this hook.
        self._scheduler = build_scheduler(self._section, trainer.optimizers[0])
        self._interval = interval_of(self._section, self._scheduler)
        if self._restored is not None:
            self._scheduler.load_state_dict(self._restored["scheduler"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        has_stepped, self._step = trainer.global_step > self._step, trainer.global_step
        ends_epoch = batch_idx + 1 == trainer.num_training_batches
        if (self._interval == "step" and has_stepped) or (self._interval == "epoch" and ends_epoch):
            self._scheduler.step()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._interval == "validation" and not trainer.sanity_checking:
            self._scheduler.step(trainer.callback_metrics[self._section.get("monitor") or "val/loss"].item())
        publish(trainer, {"scheduler/lr": float(trainer.optimizers[0].param_groups[0]["lr"])})
