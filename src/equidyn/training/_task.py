"""What the LightningModules of all tasks share: the penalty, augmentation, the optimiser and the steps."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from lightning import Callback, LightningModule
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, default_collate

from equidyn.data import Splits
from equidyn.errors import InputError, check_choice, check_number
from equidyn.launch.ranks import SharedFailure
from equidyn.models import Network
from equidyn.runs import FORMAT
from equidyn.seeds import private_generator
from equidyn.training._augmentation import Batch, Orbits, turn_each
from equidyn.training._data import check_subset
from equidyn.training._early_stopping import EarlyStopping
from equidyn.training._optimizers import OptimizerSettings, RateByStep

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
        check_number("model.alpha", config["model"]["alpha"], zero=True)
        check_choice("model.penalty", config["model"]["penalty"], ("l1", "l2"))
        check_subset(config)
        self.network, self.config = network, config
        self.in_type, self.out_type = network.in_type, network.out_type
        # Stored configs may lack the keys that are read with `get`.
        self.loss = config.get("loss") or self.losses[0]
        check_choice("loss", self.loss, self.losses)
        self.augment = config.get("augment", False)
        if not isinstance(self.augment, bool):
            raise InputError(f"augment is {self.augment!r}. Set it to true or false.")
        self.test_names = ["test"]
        self._optimizer = OptimizerSettings(**config["optimizer"])
        stopping = config.get("early_stopping", {"patience": None})
        self.stopping = None if stopping["patience"] is None else EarlyStopping(**stopping)
        if self.stopping is None and stopping.get("min_delta"):
            warnings.warn("early_stopping.min_delta is not used. Set early_stopping.patience.", stacklevel=1)

    def training_scores(self, batch: Batch) -> Scores:
        raise NotImplementedError

    def evaluation_scores(self, batch: Batch) -> Scores:
        return self.training_scores(batch)

    def check_targets(self, inputs: Tensor, targets: Tensor, split: str) -> None:
        """Refuse targets that are not what the task predicts from such inputs."""
        raise NotImplementedError

    def check_values(self, splits: Splits) -> None:
        """Refuse targets whose values the task cannot take."""

    def turn_targets(self, targets: Tensor, g: int) -> Tensor:
        return self.out_type.transform(targets, g)

    def turn(self, batch: Batch, g: int) -> Batch:
        return [self.in_type.transform(batch[0], g), self.turn_targets(batch[1], g)]

    def adapt_to(self, splits: Splits) -> None:
        """Check that the data fits the network, and take the network's scales from the training split."""
        if self.stopping and (not len(splits.val) or self.config["trainer"].get("limit_val_batches") == 0):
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
                f"A turn changes the shape of a {tuple(inputs.shape[2:])} grid, so turned examples cannot "
                "share a batch. Crop the data to equal sides, or set augment=false."
            )
        if not (inputs.isfinite().all() and targets.isfinite().all()):
            raise InputError("The training data holds NaN or infinite values. Remove or fill them.")
        self.network.calibrate(inputs, targets)
        if not self.network.get_buffer("scale") > 0:
            raise InputError("The training inputs are all the same value. Check the data.")
        self._try_on([inputs[:1], targets[:1]])

    def _try_on(self, batch: Batch) -> None:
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
            task = self.config["task"]
            frames = f" in {task['frames']} frames" if task.get("frames", 1) > 1 else ""
            raise InputError(
                f"The data has {inputs.shape[1]} channels, and task.inputs={list(task['inputs'])}{frames} "
                f"describes {self.in_type.size}. Correct task.inputs."
            )
        if inputs.is_floating_point() and inputs.dtype not in (torch.float32, self.dtype):
            raise InputError(f"The {split} split's inputs are {inputs.dtype}. Convert them with .float().")

    def test_sets(self, splits: Splits) -> list[Any]:
        """The data sets for `trainer.test`, in the order of `test_names`."""
        sets = {name: split for name, split in named_splits(splits).items() if name.startswith("test")}
        self.test_names = list(sets)
        return list(sets.values())

    def measuring_loader(self, examples: Any, turns: int | None) -> DataLoader[Any]:
        """What measuring sets are drawn from: the training `examples`, each in so many `turns`."""
        if turns is not None:
            examples = Orbits(examples, turns, self.turn)
        return DataLoader(examples, self.config["batch_size"])

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def penalty(self) -> Tensor | None:
        penalty = self.network.penalty(self.config["model"]["penalty"])
        return None if penalty is None else self.config["model"]["alpha"] * penalty

    def penalised_scores(self, batch: Batch) -> Scores:
        """The training scores, with the penalty added to "loss": the function that the optimiser descends."""
        scores, penalty = self.training_scores(batch), self.penalty()
        return scores if penalty is None else scores | {"loss": scores["loss"] + penalty, "penalty": penalty}

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        if self.augment:
            batch = turn_each(batch, self._elements(len(batch[0]), batch_idx), self.turn)
        scores = self.penalised_scores(batch)
        if not self.trainer.strategy.reduce_boolean_decision(bool(scores["loss"].isfinite())):
            raise Diverged.at(self.global_step, "the loss")
        detached = {name: value.detach() for name, value in scores.items()}
        return {"loss": scores["loss"], "scores": detached, "examples": len(batch[0])}

    def _elements(self, count: int, batch_idx: int) -> Tensor:
        """A function of where training stands: there is no state to save, and no other stream is moved."""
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

    def build_optimizer(self) -> torch.optim.Optimizer:
        return self._optimizer.build(self.parameters())

    def configure_optimizers(self) -> Any:
        optimizer, trainer = self.build_optimizer(), self.trainer
        total_steps = int(trainer.estimated_stepping_batches)

        def rate(step: int) -> float:
            # Lightning may not have counted an epoch's batches before the first step.
            epoch_steps = (
                math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches) if step else 1
            )
            return self._optimizer.rate(step, total_steps, epoch_steps)

        return [optimizer], [{"scheduler": RateByStep(optimizer, rate), "interval": "step"}]

    def configure_callbacks(self) -> list[Callback]:
        return [] if self.stopping is None else [self.stopping]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(format=FORMAT, config=dict(self.config), ranks=self.trainer.world_size)


def named_splits(splits: Splits) -> dict[str, Any]:
    """Each data set, under the prefix of its scores."""
    more = {f"test_{name}": split for name, split in splits.more_tests.items()}
    return {"train": splits.train, "val": splits.val, "test": splits.test, **more}
