"""Averaging the tasks' scores over examples and ranks, and publishing them."""

import math
from collections import defaultdict
from typing import Any

import torch.distributed
from lightning import Callback, LightningModule, Trainer

from equidyn.callbacks import publish
from equidyn.training._task import Diverged, Task

Sums = dict[str, float]
"""Each score's sum over examples, and under `_COUNT` their number."""

_COUNT = ""


class ScoreKeeper(Callback):
    """Publishes `train/*` every `log_every_n_steps`, and `val/*` and `test/*` after each pass.

    A training score is the mean over the batches since the one before. The last step is always validated,
    and a full sanity check counts as the validation of step 0. Every rank gets the same values.
    """

    def __init__(self) -> None:
        self._trained: Sums = {}  # of all ranks, so that the one rank that saves has them
        self._evaluated: dict[int, Sums] = {}  # of this rank, by loader
        self._step = 0
        self._last_step = math.inf

    def state_dict(self) -> dict[str, Any]:
        return {"sums": dict(self._trained), "step": self._step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._trained, self._step = dict(state_dict["sums"]), state_dict["step"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_step = trainer.estimated_stepping_batches

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._trained = _total([self._trained, *_of_each_rank(_sums(outputs), trainer)])
        if trainer.global_step == self._step:  # gradients are still accumulating
            return
        self._step = trainer.global_step
        if self._step >= self._last_step:
            trainer.should_stop = True  # Lightning validates before it stops on request
        if trainer.should_stop or self._step % vars(trainer)["log_every_n_steps"] == 0:
            self._publish_training(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._publish_training(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluated = {}

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._evaluated[dataloader_idx] = _total([self._evaluated.get(dataloader_idx, {}), _sums(outputs)])

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking and not math.isinf(trainer.num_sanity_val_steps):
            return
        metrics = self._evaluation("val", 0, trainer)
        publish(trainer, metrics)
        if not trainer.sanity_checking and not math.isfinite(metrics["val/loss"]):
            raise Diverged.at(trainer.global_step, "the validation loss")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Task)
        metrics: dict[str, float] = {}
        for loader, name in enumerate(pl_module.test_names):
            metrics |= self._evaluation(name, loader, trainer)
        publish(trainer, metrics)

    def _evaluation(self, split: str, loader: int, trainer: Trainer) -> dict[str, float]:
        return _means(split, _total(_of_each_rank(self._evaluated.get(loader, {}), trainer)))

    def _publish_training(self, trainer: Trainer) -> None:
        sums, self._trained = self._trained, {}
        publish(trainer, _means("train", sums))


def _sums(outputs: Any) -> Sums:
    count = outputs["examples"]
    return {_COUNT: count} | {name: count * mean.item() for name, mean in outputs["scores"].items()}


def _of_each_rank(sums: Sums, trainer: Trainer) -> list[Sums]:
    gathered = [sums] * trainer.world_size
    if trainer.world_size > 1:
        torch.distributed.all_gather_object(gathered, sums)
    return gathered


def _total(parts: list[Sums]) -> Sums:
    total: Sums = defaultdict(float)
    for part in parts:
        for name, value in part.items():
            total[name] += value
    return dict(total)


def _means(split: str, sums: Sums) -> dict[str, float]:
    metrics = {}
    for name, total in sums.items():
        if name.endswith("mse"):
            metrics[f"{split}/{name.removesuffix('mse')}rmse"] = math.sqrt(total / sums[_COUNT])
        elif name != _COUNT:
            metrics[f"{split}/{name}"] = total / sums[_COUNT]
    return metrics
