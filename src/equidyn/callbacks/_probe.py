"""The one callback that users add to their own model."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from lightning import Callback, LightningModule, Trainer

from equidyn.callbacks._measuring_set import Indices, draw_objective
from equidyn.callbacks._publish import publish
from equidyn.errors import check_choice, check_integer
from equidyn.monitor import Monitor, check_probes, probe_name
from equidyn.objective import LossFn, Objective, WeightFn, copy_batch, fixed_batches
from equidyn.probes import Metrics, Probe
from equidyn.schedules import DEFAULT_INTERVAL, Schedule


class ProbeCallback(Callback):
    """Runs `probes` at step 0, on a schedule, and at the last step.

    The metrics go to the Trainer's loggers and `callback_metrics`. Training is not changed by one bit.

    Args:
        loss_fn: `loss_fn(module, batch)` gives the batch's mean training loss. It must not call `self.log`.
        every_n_steps, every_n_epochs, per_decade, budget: The schedule, as for `Monitor`.
        batches: The measuring set. By default it is drawn once from the training loader's examples,
            and `indices` lists them.
        examples, batch_size: The size of a drawn set. By default, 8 batches of the training size.
        mode, weight_fn, intercept, cache_bytes: As for `Objective`.
        sizes: As for `Objective`, with `batches`. The sizes of a drawn set are known.
        seed: Fixes the drawn set and the dropout masks. Keep it the same in runs that you compare.
        prefix: Put before each metric's name, to tell two callbacks with the same probes apart.
    """

    def __init__(
        self,
        probes: Sequence[Probe],
        loss_fn: LossFn,
        every_n_steps: int | None = None,
        *,
        every_n_epochs: int | None = None,
        per_decade: int | None = None,
        budget: float | None = None,
        batches: Iterable[Any] | None = None,
        examples: int | None = None,
        batch_size: int | None = None,
        mode: str = "train",
        weight_fn: WeightFn | None = None,
        sizes: Sequence[int] | None = None,
        intercept: bool = False,
        cache_bytes: int = 2**30,
        seed: int = 0,
        prefix: str = "",
    ) -> None:
        check_probes(probes)
        Schedule(every_n_steps, every_n_epochs, per_decade, budget)
        check_choice("mode", mode, ("train", "eval"))
        check_integer("seed", seed, least=0)
        check_integer("cache_bytes", cache_bytes, least=0)
        for name, size in (("examples", examples), ("batch_size", batch_size)):
            if size is not None:
                check_integer(name, size)
        self.probes, self.loss_fn, self.every_n_steps = list(probes), loss_fn, every_n_steps
        self.examples, self.batch_size, self.weight_fn = examples, batch_size, weight_fn
        self.mode, self.sizes, self.seed, self.prefix = mode, sizes, seed, prefix
        self.indices: Indices | None = None
        self._other_rules: dict[str, Any] = Schedule(None, every_n_epochs, per_decade, budget).given()
        self._intercept, self._cache_bytes = intercept, cache_bytes
        self._batches = None if batches is None else fixed_batches(batches, seed)
        self._monitor: Monitor | None = None
        self._restored: dict[str, Any] | None = None

    @property
    def state_key(self) -> str:
        return self._generate_state_key(
            probes=[probe_name(probe) for probe in self.probes],
            every_n_steps=self.every_n_steps or DEFAULT_INTERVAL,
            prefix=self.prefix,
            **self._other_rules,
        )

    def state_dict(self) -> dict[str, Any]:
        schedule = self._monitor.state_dict() if self._monitor else None
        return {"mode": self.mode, "indices": self.indices, "schedule": schedule}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict["schedule"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not pl_module.training:
            self.mode = "eval"  # it is trained in eval mode, so that is what the optimiser sees
        make, loader = partial(self._objective, trainer), trainer.train_dataloader
        if self._batches is None:
            objective, self.indices = draw_objective(loader, make, self.examples, self.batch_size, self.seed)
        else:
            objective = make(self._batches, self.sizes)
        if self._restored is None and self._monitor is not None and trainer.global_step > 0:
            self._restored = self._monitor.state_dict()  # fit() was called again, to go on
        trained = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
        trained = trained or getattr(loader, "batch_size", None)
        self._monitor = Monitor(
            objective,
            self.probes,
            self.every_n_steps,
            **self._other_rules,
            total_steps=_planned_steps(trainer),
            examples_per_step=trained and trained * trainer.accumulate_grad_batches,
        )
        if self._restored is not None:
            self._monitor.load_state_dict(self._restored)
            self._restored = None
        self._measure(trainer, trainer.current_epoch)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._measure(trainer, trainer.current_epoch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._measure(trainer, trainer.current_epoch + 1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._measure(trainer, trainer.current_epoch, last=True)

    def _objective(self, trainer: Trainer, batches: list[Any], sizes: Sequence[int] | None) -> Objective:
        return Objective(
            trainer.lightning_module,
            self.loss_fn,
            _as_trained_on(batches, trainer),
            mode=self.mode,
            weight_fn=self.weight_fn,
            sizes=sizes,
            seed=self.seed,
            intercept=self._intercept,
            cache_bytes=self._cache_bytes,
        )

    def _measure(self, trainer: Trainer, epochs: int, last: bool = False) -> None:
        assert self._monitor is not None, "on_train_start comes first"
        # Other callbacks may change either during the run.
        objective = self._monitor.objective
        objective.optimizer = trainer.optimizers[0] if len(trainer.optimizers) == 1 else None
        objective.accumulate = trainer.accumulate_grad_batches
        metrics = self._monitor.step(trainer.global_step, last=last, epoch=epochs)
        publish(trainer, self._named(metrics))

    def _named(self, metrics: Metrics) -> Metrics:
        return {self.prefix + name: value for name, value in metrics.items()}


def _planned_steps(trainer: Trainer) -> int | None:
    """The value of `global_step` at the end, where that can be known."""
    if not trainer.lightning_module.automatic_optimization:  # a batch may take any number of steps
        return trainer.max_steps if trainer.max_steps > 0 else None
    steps = trainer.estimated_stepping_batches
    return int(steps) if 0 < steps < math.inf else None


def _as_trained_on(batches: Iterable[Any], trainer: Trainer) -> Iterator[Any]:
    """The batches after what Lightning does to each before `training_step`: dtype, hooks and device."""
    for batch in batches:
        batch = trainer.precision_plugin.convert_input(copy_batch(batch))
        batch = trainer.lightning_module._on_before_batch_transfer(batch)
        yield trainer.strategy.batch_to_device(batch)
