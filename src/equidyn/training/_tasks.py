"""The tasks: what is predicted, and how it is scored."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from equidyn.data import Splits
from equidyn.errors import InputError
from equidyn.models import Network
from equidyn.training._augmentation import Batch
from equidyn.training._task import Scores, Task, named_splits

__all__ = ["Task", "build_task"]


class Regression(Task):
    """Predicts fields.

    The network corrects a baseline, whose root mean squared error on the training split is its `change`.
    The loss is in units of that: MSE / `change`^2, or MAE / `change`.
    """

    losses = ("mse", "l1")
    network: Any

    def adapt_to(self, splits: Splits) -> None:
        super().adapt_to(splits)
        scale, change = float(self.network.scale), float(self.network.change)
        if not change > 0:
            raise InputError(
                "The training targets follow from the inputs without a network, as far as float32 can tell. "
                "Check the data."
            )
        _check_float32(scale, change, self.config["batch_size"] * torch.as_tensor(splits.train[0][1]).numel())

    def _scores(self, prediction: Tensor, target: Tensor) -> Scores:
        if prediction.shape != target.shape:  # they might broadcast
            raise InputError(
                f"The network gives fields of the shape {tuple(prediction.shape[1:])}, and the targets have "
                f"{tuple(target.shape[1:])}. Correct the task.* keys, the data or the module."
            )
        errors, change = _errors(prediction, target), self.network.change
        return {"loss": errors["mae"] / change if self.loss == "l1" else errors["mse"] / change**2, **errors}


class Forecasting(Regression):
    """Predicts the next frames.

    The loss is teacher-forced: each frame is predicted from the true ones before it. Evaluation adds the
    errors of a free rollout, and of repeating the last input frame throughout it, in the data's units.
    """

    def check_targets(self, inputs: Tensor, targets: Tensor, split: str) -> None:
        frame = (self.out_type.size, *inputs.shape[2:])
        if targets.shape[2:] != frame:
            raise InputError(
                f"A target of the {split} split has the shape {tuple(targets.shape[1:])}. A forecast needs "
                f"the next frames, as (steps, {', '.join(map(str, frame))}); for one, use target[None]."
            )

    def turn_targets(self, targets: Tensor, g: int) -> Tensor:
        return self.out_type.transform(targets.flatten(0, 1), g).unflatten(0, targets.shape[:2])

    def training_scores(self, batch: Batch) -> Scores:
        first, targets = batch
        channels, steps = self.out_type.size, targets.shape[1]
        film = torch.cat([first, targets[:, :-1].flatten(1, 2)], dim=1)
        inputs = torch.stack([film.narrow(1, t * channels, first.shape[1]) for t in range(steps)], dim=1)
        return self._scores(self.network(inputs.flatten(0, 1)), targets.flatten(0, 1))

    def evaluation_scores(self, batch: Batch) -> Scores:
        first, targets = batch
        channels, window, frames = self.out_type.size, first, []
        for _ in range(targets.shape[1]):
            frames.append(self.network(window))
            window = torch.cat([window[:, channels:], frames[-1]], dim=1)
        return {
            "loss": self.training_scores(batch)["loss"],
            **_errors(torch.stack(frames, dim=1), targets),
            "persistence_mse": _errors(first[:, None, -channels:], targets)["mse"],
        }


class SuperResolution(Regression):
    """Predicts the middle frame on a finer grid. Evaluation adds the errors of linear interpolation."""

    def check_targets(self, inputs: Tensor, targets: Tensor, split: str) -> None:
        factor = self.config["task"]["factor"]
        fine = (self.out_type.size, *(factor * side for side in inputs.shape[2:]))
        if targets.shape[1:] != fine:
            raise InputError(
                f"A target of the {split} split has the shape {tuple(targets.shape[1:])}, and "
                f"task.factor={factor} needs {fine}. Correct that key, or the data."
            )

    def training_scores(self, batch: Batch) -> Scores:
        coarse, fine = batch
        return self._scores(self.network(coarse), fine)

    def evaluation_scores(self, batch: Batch) -> Scores:
        coarse, fine = batch
        baseline = _errors(self.network.baseline(coarse), fine)
        return self.training_scores(batch) | {f"interpolation_{name}": v for name, v in baseline.items()}


class Classification(Task):
    """Predicts a class, under cross-entropy."""

    losses = ("cross_entropy",)

    def check_targets(self, inputs: Tensor, targets: Tensor, split: str) -> None:
        if targets.ndim != 1 or targets.dtype not in (torch.int64, torch.uint8):
            raise InputError(
                f"A target of the {split} split is {targets.dtype} of the shape {tuple(targets.shape[1:])}. "
                "Give one class index, as int64."
            )

    def check_values(self, splits: Splits) -> None:
        sets = filter(len, named_splits(splits).values())
        labels = torch.cat([replace(splits, train=examples).sample()[1] for examples in sets])
        if labels.min() < 0:
            raise InputError(f"The data has the label {int(labels.min())}. Number the classes from 0.")
        if (highest := int(labels.max())) >= self.out_type.size:
            raise InputError(
                f"The data has the label {highest}, and task.classes is {self.out_type.size}. "
                f"Set task.classes={highest + 1}, or replace the label file if it is damaged."
            )

    def turn_targets(self, targets: Tensor, g: int) -> Tensor:
        return targets

    def training_scores(self, batch: Batch) -> Scores:
        images, labels = batch
        logits = self.network(images)
        accuracy = (logits.argmax(dim=1) == labels).float().mean()
        return {"loss": nn.functional.cross_entropy(logits, labels), "accuracy": accuracy}


_TASKS = {"forecast": Forecasting, "super_resolve": SuperResolution, "classify": Classification}


def build_task(network: Network, config: Mapping[str, Any]) -> Task:
    return _TASKS[config["task"]["name"]](network, config)


def _check_float32(scale: float, change: float, count: int) -> None:
    """Refuse fields of the size `scale` if float32 cannot sum `count` squares of the size `change`."""
    limits = torch.finfo(torch.float32)
    if not math.sqrt(limits.tiny) < change < math.sqrt(limits.max / count) / 2:
        raise InputError(
            f"The errors to learn from are about {change:.2g} in the data's units, and their squares are "
            f"beyond float32. Divide the data by about {scale:.1e}; with data=fields, set data.scale."
        )
    if change < 5 * limits.eps * scale:
        warnings.warn(
            f"The errors to learn from are about {change:.2g}, on values of about {scale:.6g}, so float32 "
            "rounds the predictions by a good part of them. Take the mean off the data; with data=fields, "
            "set data.offset.",
            stacklevel=1,
        )


def _errors(prediction: Tensor, target: Tensor) -> Scores:
    error = prediction - target
    return {"mse": error.square().mean(), "mae": error.abs().mean()}
