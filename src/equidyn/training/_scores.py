"""Averaging the tasks' scores over examples, and publishing them."""

import math
from collections import defaultdict
from typing import Any

from lightning import Callback, LightningModule, Trainer

from equidyn.callbacks import publish


class ScoreKeeper(Callback):
    """Publishes `train/*` every `log_every_n_steps`, and `val/*` and `test/*` after each pass.

    A training score is the mean over the batches since the one before. The last step is always validated,
    and a full sanity check counts as the validation of step 0.
    """

    def __init__(self) -> None:
        self._sums: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._examples: dict[str, int] = defaultdict(int)
        self._step = 0
        self._last_step = math.inf

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_step = trainer.estimated_stepping_batches

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._add("train", outputs, batch)
        if trainer.global_step == self._step:  # gradients are still accumulating
            return
        self._step = trainer.global_step
        if self._step >= self._last_step:
            trainer.should_stop = True  # Lightning validates before it stops on request
        if trainer.should_stop or self._step % vars(trainer)["log_every_n_steps"] == 0:
            self._publish("train", trainer)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._add("val", outputs, batch)

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._add("test", outputs, batch)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        partial = trainer.sanity_checking and not math.isinf(trainer.num_sanity_val_steps)
        self._publish("val", None if partial else trainer)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._publish("test", trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._publish("train", trainer)

    def _add(self, split: str, outputs: Any, batch: Any) -> None:
        self._examples[split] += len(batch[0])
        for name, mean in outputs["scores"].items():
            self._sums[split][name] += len(batch[0]) * mean.item()

    def _publish(self, split: str, trainer: Trainer | None) -> None:
        """Publish the split's means, or with no trainer drop them, and start afresh."""
        examples, metrics = self._examples.pop(split, 0), {}
        for name, total in self._sums.pop(split, {}).items():
            if name.endswith("mse"):
                metrics[f"{split}/{name.removesuffix('mse')}rmse"] = math.sqrt(total / examples)
            else:
                metrics[f"{split}/{name}"] = total / examples
        if trainer is not None:
            publish(trainer, metrics)
