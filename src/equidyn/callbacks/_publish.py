"""Handing metrics to a Trainer."""

import math
from collections.abc import Mapping

import torch
from lightning import Trainer


def publish(trainer: Trainer, metrics: Mapping[str, float | None], step: int | None = None) -> None:
    """Send `metrics` to every logger and to `callback_metrics`. None becomes NaN.

    They go under `step`, by default the number of optimiser steps taken so far. `self.log` would file them
    one step early, and is not allowed in every hook.
    """
    if not metrics:
        return
    values = {name: math.nan if value is None else value for name, value in metrics.items()}
    trainer.callback_metrics.update(
        {name: torch.tensor(v, dtype=torch.float64) for name, v in values.items()}
    )
    step = trainer.global_step if step is None else step
    for logger in trainer.loggers:
        logger.log_metrics({**values, "epoch": trainer.current_epoch}, step=step)
