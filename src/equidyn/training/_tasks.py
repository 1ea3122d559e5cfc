"""The LightningModules: what is trained, and how it is scored."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from equidyn.data import Splits
from equidyn.errors import InputError, MeasurementError, check_choice, check_number
from equidyn.models import Forecaster, Network
from equidyn.runs import FORMAT

Batch = Sequence[Tensor]
Scores = dict[str, Tensor]
"""Means over a batch's examples. "loss" is the task loss; a name ending in "mse" is reported as its root."""


class Task(LightningModule):
    """Trains `network` on the task loss plus `model.alpha` times its symmetry penalty."""

    def __init__(self, network: Network, config: Mapping[str, Any]) -> None:
        super().__init__()
        check_number("model.alpha", config["model"]["alpha"], zero=True)
        check_choice("model.penalty", config["model"]["penalty"], ("l1", "l2"))
        check_number("optimizer.lr", config["optimizer"]["lr"])
        check_number("optimizer.weight_decay", config["optimizer"]["weight_decay"], zero=True)
        check_choice("optimizer.schedule", config["optimizer"]["schedule"], ("cosine", "constant"))
        self.network, self.config = network, config
        self.in_type, self.out_type = network.in_type, network.out_type

    def adapt_to(self, splits: Splits) -> None:
        """Check that the data fits the network, and take the network's scales from the training split."""
        inputs, targets = splits.train.tensors
        if inputs.shape[1] != self.in_type.size:
            raise InputError(
                f"The data has {inputs.shape[1]} channels, and task.inputs={list(self.in_type.fields)} "
                f"describes {self.in_type.size}. Correct task.inputs."
            )
        self.network.calibrate(inputs, targets)
        if not self.network.get_buffer("scale") > 0:
            raise InputError("The training inputs are all the same value. Check the data.")

    def training_scores(self, batch: Batch) -> Scores:
        raise NotImplementedError

    def evaluation_scores(self, batch: Batch) -> Scores:
        return self.training_scores(batch)

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def penalty(self) -> Tensor | None:
        penalty = self.network.penalty(self.config["model"]["penalty"])
        return None if penalty is None else self.config["model"]["alpha"] * penalty

    def penalised_scores(self, batch: Batch) -> Scores:
        """The training scores, with the penalty added to "loss": the function that the optimiser descends."""
        scores, penalty = self.training_scores(batch), self.penalty()
        return scores if penalty is None else scores | {"loss": scores["loss"] + penalty, "penalty": penalty}

    def training_step(self, batch: Batch) -> dict[str, Any]:
        scores = self.penalised_scores(batch)
        if not scores["loss"].isfinite():
            raise MeasurementError(
                f"Training diverged: the loss is {scores['loss'].item()} at step {self.global_step}. "
                "Lower optimizer.lr."
            )
        return {"loss": scores["loss"], "scores": {name: value.detach() for name, value in scores.items()}}

    def validation_step(self, batch: Batch) -> dict[str, Any]:
        return {"scores": self.evaluation_scores(batch)}

    def test_step(self, batch: Batch) -> dict[str, Any]:
        return self.validation_step(batch)

    def build_optimizer(self) -> torch.optim.Optimizer:
        settings = self.config["optimizer"]
        return torch.optim.Adam(self.parameters(), settings["lr"], weight_decay=settings["weight_decay"])

    def configure_optimizers(self) -> Any:
        optimizer = self.build_optimizer()
        if self.config["optimizer"]["schedule"] == "constant":
            return optimizer
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(format=FORMAT, config=dict(self.config))


class Forecasting(Task):
    """Predicts the next frames.

    The loss is teacher-forced: each frame is predicted from the true one before it. It is the mean
    squared error over that of repeating the last frame on the training split. Evaluation adds the errors
    of a free rollout, and of repeating the input frame throughout it, in the data's units.
    """

    network: Forecaster

    def training_scores(self, batch: Batch) -> Scores:
        first, targets = batch
        inputs = torch.cat([first[:, None], targets[:, :-1]], dim=1)
        scores = _errors(self.network(inputs.flatten(0, 1)), targets.flatten(0, 1))
        return {"loss": scores["mse"] / self.network.change**2, **scores}

    def evaluation_scores(self, batch: Batch) -> Scores:
        first, targets = batch
        frames = [first]
        for _ in range(targets.shape[1]):
            frames.append(self.network(frames[-1]))
        return {
            "loss": self.training_scores(batch)["loss"],
            **_errors(torch.stack(frames[1:], dim=1), targets),
            "persistence_mse": _errors(first[:, None], targets)["mse"],
        }


class Classification(Task):
    """Predicts a class, under cross-entropy."""

    def adapt_to(self, splits: Splits) -> None:
        super().adapt_to(splits)
        highest = max(int(split.tensors[1].max()) for split in (splits.train, splits.val, splits.test))
        if highest >= self.out_type.size:
            raise InputError(
                f"The data has the label {highest}, and task.classes is {self.out_type.size}. "
                f"Set task.classes={highest + 1}, or replace the label file if it is damaged."
            )

    def training_scores(self, batch: Batch) -> Scores:
        images, labels = batch
        logits = self.network(images)
        accuracy = (logits.argmax(dim=1) == labels).float().mean()
        return {"loss": nn.functional.cross_entropy(logits, labels), "accuracy": accuracy}


def build_task(network: Network, config: Mapping[str, Any]) -> Task:
    return (Forecasting if isinstance(network, Forecaster) else Classification)(network, config)


def _errors(prediction: Tensor, target: Tensor) -> Scores:
    error = prediction - target
    return {"mse": error.square().mean(), "mae": error.detach().abs().mean()}
