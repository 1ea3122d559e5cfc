"""The LightningModules of the tasks: what is predicted, how it is scored, augmented and optimised."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, default_collate

from equidyn.config import defaults
from equidyn.data import Splits
from equidyn.errors import InputError, check_choice
from equidyn.launch.ranks import SharedFailure
from equidyn.models import Network
from equidyn.runs import FORMAT
from equidyn.seeds import private_generator
from equidyn.training._data import named_splits
from equidyn.training._optimizers import RateByStep, build_optimizer, learning_rate, sets_rates
from equidyn.training._stepping import (
    TRAINING_WEIGHTS,
    Stepping,
    averaged_parameters,
    is_averaging,
    parameters_of,
    set_parameters,
)

Batch = Sequence[Tensor]
"""Inputs and targets."""

Scores = dict[str, Tensor]
"""Means over a batch's examples. "loss" is the task loss; a name ending in "mse" is reported as its root."""


class Diverged(SharedFailure):
    """A loss has stopped being finite. Every rank raises this at the same step."""

    @classmethod
    def at(cls, step: int, what: str) -> "Diverged":
        return cls(f"Training diverged: {what} is not finite at step {step}. Lower optimizer.lr.")


class Task(LightningModule):
    """Trains `network` on the task loss plus `model.alpha` times its symmetry penalty."""

    losses: ClassVar[tuple[str, ...]]  # the first is the default

    def __init__(self, network: Network, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.network, self.config = network, config
        self.in_type, self.out_type = network.in_type, network.out_type
        self.loss, self.augment = config["loss"] or self.losses[0], config["augment"]
        check_choice("loss", self.loss, self.losses)
        self.stepping = Stepping()
        self._batch_scores: Scores | None = None  # at the weights before the step
        self._training_weights: dict[str, Tensor] | None = None  # while averaged ones take their place

    @property
    def scale(self) -> Tensor:
        """The inputs' scale. Unlike a weight, which may be complex, it has the dtype of the inputs."""
        return self.network.get_buffer("scale")

    def converted(self, batch: Batch) -> list[Tensor]:
        """`batch` on the network's device, and in its precision."""
        return [part.to(self.scale if part.is_floating_point() else self.scale.device) for part in batch]

    def training_scores(self, batch: Batch) -> Scores:
        """The task loss, and what else is logged during training."""
        raise NotImplementedError

    def evaluation_scores(self, batch: Batch) -> Scores:
        """The scores of validation and test."""
        return self.training_scores(batch)

    def check_targets(self, inputs: Tensor, targets: Tensor, split: str) -> None:
        """Refuse targets that are not what the task predicts from such inputs."""
        raise NotImplementedError

    def check_values(self, splits: Splits) -> None:
        """Refuse targets whose values the task cannot take."""

    def transform_targets(self, targets: Tensor, g: int) -> Tensor:
        return self.out_type.transform(targets, g)

    def transform(self, batch: Batch, g: int) -> Batch:
        """The inputs and the targets under the group element `g`."""
        return [self.in_type.transform(batch[0], g), self.transform_targets(batch[1], g)]

    def transform_each(self, batch: Batch, elements: Tensor) -> Batch:
        """`batch`, with its example i under the group element `elements[i]`."""
        result = [part.clone() for part in batch]
        for g in elements.unique().tolist():
            chosen = (elements == g).nonzero().flatten().to(batch[0].device)
            for whole, part in zip(result, self.transform([part[chosen] for part in batch], g), strict=True):
                whole[chosen] = part
        return result

    def adapt_to(self, splits: Splits) -> None:
        """Check that the data fits the network, and take the network's scales from the training split."""
        has_validation = len(splits.val) and self.config["trainer"].get("limit_val_batches") != 0
        if self.config["early_stopping"]["patience"] is not None and not has_validation:
            raise InputError(
                "Early stopping needs validation. Allow some, or set early_stopping.patience=null."
            )
        for name, split in named_splits(splits).items():
            if not len(split):  # Lightning warns and skips it; an empty training split is refused below
                continue
            example = default_collate([split[0]])
            if not isinstance(example, Sequence) or len(example) != 2:
                raise InputError(f"An example of the {name} split is no pair. Give (input, target).")
            self._check_inputs(example[0], name)
            self.check_targets(example[0], example[1], name)
        inputs, targets = splits.sample()
        self.check_values(splits)
        if self.augment and len(set(inputs.shape[2:])) > 1:
            raise InputError(
                f"A rotation changes the shape of a {tuple(inputs.shape[2:])} grid, so rotated examples "
                "cannot share a batch. Crop the data to equal sides, or set augment=false."
            )
        if not (inputs.isfinite().all() and targets.isfinite().all()):
            raise InputError("The training data holds NaN or infinite values. Remove or fill them.")
        self.network.calibrate(inputs, targets)
        if not self.scale > 0:
            raise InputError("The training inputs are all the same value. Check the data.")
        self._check_forward([inputs[:1], targets[:1]])

    def _check_forward(self, batch: Batch) -> None:
        """A layout that does not fit the data fails here."""
        try:
            with torch.no_grad():
                self.eval().training_scores(batch)
        except RuntimeError as error:
            if (target := self.config["model"].get("_target_")) is None:
                raise
            raise InputError(
                f"{target} fails on an input of shape {tuple(batch[0].shape)}: {error}. "
                "Make its layers fit the task's channels."
            ) from error
        self.train()

    def _check_inputs(self, inputs: Tensor, split: str) -> None:
        if inputs.ndim != 2 + (dimensions := self.in_type.group.dim):
            raise InputError(
                f"An input of the {split} split has the shape {tuple(inputs.shape[1:])}, and the task "
                f"expects channels and then {dimensions} spatial axes. Correct the data, or task.dimensions."
            )
        if inputs.shape[1] != self.in_type.size:
            task = defaults("task") | self.config["task"]
            frames = f" in {task['frames']} frames" if task["frames"] > 1 else ""
            raise InputError(
                f"The data has {inputs.shape[1]} channels, and task.inputs={list(task['inputs'])}{frames} "
                f"describes {self.in_type.size}. Correct task.inputs."
            )
        if inputs.is_floating_point() and inputs.dtype not in (torch.float32, self.dtype):
            raise InputError(f"The {split} split's inputs are {inputs.dtype}. Convert them with .float().")

    def measuring_loader(self, examples: Any, augment: bool) -> DataLoader[Any]:
        """What measuring sets are drawn from: the training `examples`, or with `augment` their orbits."""
        return DataLoader(Orbits(examples, self) if augment else examples, self.config["batch_size"])

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def penalty(self) -> Tensor | None:
        """`model.alpha` times the network's symmetry penalty, if it has one."""
        penalty = self.network.penalty(self.config["model"]["penalty"])
        return None if penalty is None else self.config["model"]["alpha"] * penalty

    def penalised_scores(self, batch: Batch) -> Scores:
        """The training scores, with the penalty added to "loss": the function that the optimiser descends."""
        scores, penalty = self.training_scores(batch), self.penalty()
        return scores if penalty is None else scores | {"loss": scores["loss"] + penalty, "penalty": penalty}

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self._batch_scores = None

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        if self.augment:
            batch = self.transform_each(batch, self._random_elements(len(batch[0]), batch_idx))
        scores = self.penalised_scores(batch)
        if self._batch_scores is None:  # an optimiser such as L-BFGS comes back with trial weights
            if not self.trainer.strategy.reduce_boolean_decision(bool(scores["loss"].isfinite())):
                raise Diverged.at(self.global_step, "the loss")
            self._batch_scores = {name: value.detach() for name, value in scores.items()}
        return {"loss": scores["loss"], "scores": self._batch_scores, "examples": len(batch[0])}

    def _random_elements(self, count: int, batch_idx: int) -> Tensor:
        """Seeded by the step, so there is no state to save, and no other generator is drawn from."""
        place = f"{self.global_step}.{batch_idx % self.trainer.accumulate_grad_batches}.{self.global_rank}"
        generator = private_generator(self.config["seed"], f"augmentation {place}")
        return torch.randint(len(self.in_type.group), (count,), generator=generator, device="cpu")

    def validation_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        return self._evaluate(batch, batch_idx, self.trainer.val_dataloaders, 0)

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return self._evaluate(batch, batch_idx, self.trainer.test_dataloaders, dataloader_idx)

    def _evaluate(self, batch: Batch, batch_idx: int, loaders: Any, number: int) -> dict[str, Any]:
        loader = loaders[number] if isinstance(loaders, Sequence) else loaders
        if isinstance(sampler := loader.sampler, DistributedSampler):
            # It evens the ranks' shards out by repeating examples at their ends. Those must not count.
            own = len(range(sampler.rank, len(loader.dataset), sampler.num_replicas))
            batch = [part[: max(own - batch_idx * loader.batch_size, 0)] for part in batch]
        return {"scores": self.evaluation_scores(batch) if len(batch[0]) else {}, "examples": len(batch[0])}

    def configure_optimizers(self) -> Any:
        settings, trainer = self.config["optimizer"], self.trainer
        optimizer = build_optimizer(settings, self.network)
        self.stepping.prepare(optimizer)
        if not sets_rates(self.config):
            return optimizer
        total_steps = int(trainer.estimated_stepping_batches)

        def rate(step: int) -> float:
            # Lightning may not have counted an epoch's batches before the first step.
            epoch_steps = (
                math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches) if step else 1
            )
            return learning_rate(settings, step, total_steps, epoch_steps)

        return [optimizer], [{"scheduler": RateByStep(optimizer, rate, settings["lr"]), "interval": "step"}]

    def use_averaged_weights(self) -> None:
        """Under an averaging optimiser, swap in the weights that it offers for evaluation."""
        if self._training_weights is None and is_averaging(optimizer := self.trainer.optimizers[0]):
            self._training_weights = parameters_of(self)
            set_parameters(self, averaged_parameters(self, optimizer))

    def on_validation_model_eval(self) -> None:
        self.use_averaged_weights()  # first, since escnn's layers cache their filters in eval()
        super().on_validation_model_eval()

    def on_validation_end(self) -> None:
        """This follows the callbacks, which so keep and save the weights that were validated."""
        if self._training_weights is not None:
            set_parameters(self, self._training_weights)
            self._training_weights = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(format=FORMAT, config=dict(self.config), ranks=self.trainer.world_size)
        if self._training_weights is not None:
            checkpoint[TRAINING_WEIGHTS] = self._training_weights
        elif is_averaging(optimizer := self.trainer.optimizers[0]):
            checkpoint[TRAINING_WEIGHTS] = parameters_of(self)
            checkpoint["state_dict"].update(averaged_parameters(self, optimizer))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"].update(checkpoint.get(TRAINING_WEIGHTS, {}))


class Regression(Task):
    """Predicts fields.

    The network corrects a baseline, whose root mean squared error on the training split is its `change`.
    The loss is in units of that: MSE / `change`^2, or MAE / `change`.
    """

    losses = ("mse", "l1")
    network: Any

    def adapt_to(self, splits: Splits) -> None:
        super().adapt_to(splits)
        scale, change = float(self.scale), float(self.network.change)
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

    def transform_targets(self, targets: Tensor, g: int) -> Tensor:
        return self.out_type.transform(targets.flatten(0, 1), g).unflatten(0, targets.shape[:2])

    def training_scores(self, batch: Batch) -> Scores:
        first, targets = batch
        channels, steps = self.out_type.size, targets.shape[1]
        sequence = torch.cat([first, targets[:, :-1].flatten(1, 2)], dim=1)
        inputs = torch.stack([sequence.narrow(1, t * channels, first.shape[1]) for t in range(steps)], dim=1)
        return self._scores(self.network(inputs.flatten(0, 1)), targets.flatten(0, 1))

    def rollout(self, window: Tensor, steps: int) -> Tensor:
        """The next frames, each predicted from the predictions before it: `[batch, steps, channels, ...]`."""
        frames = []
        for _ in range(steps):
            frames.append(self.network(window))
            window = torch.cat([window[:, self.out_type.size :], frames[-1]], dim=1)
        return torch.stack(frames, dim=1)

    def evaluation_scores(self, batch: Batch) -> Scores:
        (first, targets), channels = batch, self.out_type.size
        forecast = self.rollout(first, targets.shape[1])
        return {
            "loss": self.training_scores(batch)["loss"],
            **_errors(forecast, targets),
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

    def transform_targets(self, targets: Tensor, g: int) -> Tensor:
        return targets

    def training_scores(self, batch: Batch) -> Scores:
        images, labels = batch
        logits = self.network(images)
        accuracy = (logits.argmax(dim=1) == labels).float().mean()
        return {"loss": nn.functional.cross_entropy(logits, labels), "accuracy": accuracy}


_TASKS = {"forecast": Forecasting, "super_resolve": SuperResolution, "classify": Classification}


def build_task(network: Network, config: Mapping[str, Any]) -> Task:
    """The task that `task.name` chooses, around `network`."""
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


class Orbits(Dataset[Any]):
    """Every example under every group element: the set over which the augmented loss is a plain mean.

    Item `i * |G| + g` is example i under g. A measuring set drawn from it is fixed, and the probes'
    corrections for a finite population hold as they are.
    """

    def __init__(self, examples: Any, task: Task) -> None:
        self.examples, self.order, self.transform = examples, len(task.in_type.group), task.transform

    def __len__(self) -> int:
        return self.order * len(self.examples)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        example, g = divmod(index, self.order)
        with torch.no_grad():
            return tuple(part[0] for part in self.transform(default_collate([self.examples[example]]), g))
