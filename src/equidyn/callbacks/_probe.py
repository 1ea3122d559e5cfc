"""The one callback that users add to their own model."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lightning import Callback, LightningModule, Trainer

from equidyn.callbacks._measuring_set import Indices, TrainingExamples
from equidyn.callbacks._publish import publish
from equidyn.errors import check_choice, check_integer
from equidyn.monitor import Monitor, check_schedule, probe_name
from equidyn.objective import LossFn, Objective, WeightFn, copy_batch, fixed_batches
from equidyn.probes import Probe


class ProbeCallback(Callback):
    """Runs `probes` at step 0, every `every_n_steps` optimiser steps and the last step.

    The metrics go to the Trainer's loggers and `callback_metrics`. Training is not changed by one bit.

    Args:
        loss_fn: `loss_fn(module, batch)` gives the batch's mean training loss. It must not call `self.log`.
        batches: The measuring set. By default it is drawn once from the training loader's examples,
            and `indices` lists them.
        examples, batch_size: The size of a drawn set. By default, 8 batches of the training size.
        mode, weight_fn: As for `Objective`.
        sizes: As for `Objective`, with `batches`. The sizes of a drawn set are known.
        seed: Fixes the drawn set and the dropout masks. Keep it the same in runs that you compare.
        prefix: Put before each metric's name, to tell two callbacks with the same probes apart.
    """

    def __init__(
        self,
        probes: Sequence[Probe],
        loss_fn: LossFn,
        every_n_steps: int = 50,
        *,
        batches: Iterable[Any] | None = None,
        examples: int | None = None,
        batch_size: int | None = None,
        mode: str = "train",
        weight_fn: WeightFn | None = None,
        sizes: Sequence[int] | None = None,
        seed: int = 0,
        prefix: str = "",
    ) -> None:
        check_schedule(probes, every_n_steps)
        check_choice("mode", mode, ("train", "eval"))
        check_integer("seed", seed, least=0)
        for name, size in (("examples", examples), ("batch_size", batch_size)):
            if size is not None:
                check_integer(name, size)
        self.probes, self.loss_fn, self.every_n_steps = list(probes), loss_fn, every_n_steps
        self.examples, self.batch_size, self.weight_fn = examples, batch_size, weight_fn
        self.mode, self.sizes, self.seed, self.prefix = mode, sizes, seed, prefix
        self.indices: Indices | None = None
        self._batches = None if batches is None else fixed_batches(batches, seed)
        self._monitor: Monitor | None = None
        self._restored: dict[str, Any] | None = None

    @property
    def state_key(self) -> str:
        names = [probe_name(probe) for probe in self.probes]
        return self._generate_state_key(probes=names, every_n_steps=self.every_n_steps, prefix=self.prefix)

    def state_dict(self) -> dict[str, Any]:
        schedule = self._monitor.state_dict() if self._monitor else None
        return {"mode": self.mode, "indices": self.indices, "schedule": schedule}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict["schedule"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not pl_module.training:
            self.mode = "eval"  # it is trained in eval mode, so that is what the optimiser sees
        if self._batches is None:
            objective = self._drawn_objective(trainer)
        else:
            objective = self._objective(trainer, self._batches, self.sizes)
        if self._restored is None and self._monitor is not None and trainer.global_step > 0:
            self._restored = self._monitor.state_dict()  # fit() was called again, to go on
        self._monitor = Monitor(objective, self.probes, self.every_n_steps)
        if self._restored is not None:
            self._monitor.load_state_dict(self._restored)
            self._restored = None
        self._measure(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._measure(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._measure(trainer, last=True)

    def _drawn_objective(self, trainer: Trainer) -> Objective:
        """Either way of drawing makes the estimates unbiased for the training set.

        Where each example has one fixed loss, distinct examples with a correction for the set's size are
        the more precise. Augmentation, dropout and batch statistics need independent batches.
        """
        examples = TrainingExamples(trainer.train_dataloader, self.examples, self.batch_size, self.seed)
        if examples.population is not None:
            self.indices = examples.draw(independent=False)
            batches, augmented = examples.fetch(self.indices)
            objective = self._objective(trainer, batches, [len(batch) for batch in self.indices])
            if not augmented and objective.has_fixed_examples():
                objective.population = examples.population
                return objective
        self.indices = examples.draw(independent=True)
        return self._objective(trainer, examples.fetch(self.indices)[0], [len(b) for b in self.indices])

    def _objective(self, trainer: Trainer, batches: list[Any], sizes: Sequence[int] | None) -> Objective:
        return Objective(
            trainer.lightning_module,
            self.loss_fn,
            _as_trained_on(batches, trainer),
            mode=self.mode,
            weight_fn=self.weight_fn,
            sizes=sizes,
            seed=self.seed,
        )

    def _measure(self, trainer: Trainer, last: bool = False) -> None:
        assert self._monitor is not None, "on_train_start comes first"
        metrics = self._monitor.step(trainer.global_step, last=last)
        publish(trainer, {self.prefix + name: value for name, value in metrics.items()})


def _as_trained_on(batches: Iterable[Any], trainer: Trainer) -> Iterator[Any]:
    """The batches after what Lightning does to each before `training_step`: dtype, hooks and device."""
    for batch in batches:
        batch = trainer.precision_plugin.convert_input(copy_batch(batch))
        batch = trainer.lightning_module._on_before_batch_transfer(batch)
        yield trainer.strategy.batch_to_device(batch)
