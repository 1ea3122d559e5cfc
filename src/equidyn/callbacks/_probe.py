"""The one callback that users add to their own model."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from functools import partial
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import nn

from equidyn.callbacks._measuring_set import Indices, draw_objective, fetch
from equidyn.callbacks._publish import publish
from equidyn.callbacks._roll_call import RollCall
from equidyn.errors import check_choice, check_integer
from equidyn.monitor import Monitor, check_probes, probe_name
from equidyn.objective import LossFn, Objective, WeightFn, copy_batch, fixed_batches
from equidyn.probes import Metrics, Probe
from equidyn.schedules import DEFAULT_INTERVAL, Schedule

_MEASURING_HOOKS = (
    "on_train_start",
    "on_train_batch_end",
    "on_train_epoch_end",
    "on_train_end",
    "on_fit_end",
)


class ProbeCallback(Callback):
    """Runs `probes` at step 0, on a schedule, and at the last step.

    The metrics go to the Trainer's loggers and `callback_metrics`. Training is not changed by one bit.
    Under DDP, if every rank has the callback, they divide the work and all get the same metrics.

    Args:
        loss_fn: `loss_fn(module, batch)` gives the batch's mean training loss. It must not call `self.log`.
        every_n_steps, every_n_epochs, per_decade, at_steps, budget: The schedule, as for `Monitor`.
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
        at_steps: Sequence[int] | None = None,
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
        Schedule(every_n_steps, every_n_epochs, per_decade, budget, at_steps)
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
        self._other_rules: dict[str, Any] = Schedule(
            None, every_n_epochs, per_decade, budget, at_steps
        ).given()
        self._intercept, self._cache_bytes = intercept, cache_bytes
        self._batches = None if batches is None else fixed_batches(batches, seed)
        self._monitor: Monitor | None = None
        self._restored: dict[str, Any] | None = None
        self._long_budget: float | None = None  # for a long run, if the schedule has no budget
        self._origin: list[Any] | None = None  # what `indices` were drawn from, and how
        self._roll_call, self._together = RollCall(), False
        self._given: set[str] = set()

    @property
    def state_key(self) -> str:
        return self._generate_state_key(
            probes=[probe_name(probe) for probe in self.probes],
            every_n_steps=self.every_n_steps or DEFAULT_INTERVAL,
            prefix=self.prefix,
            **self._other_rules,
        )

    def state_dict(self) -> dict[str, Any]:
        if self._restored is not None:  # training has yet to go on from it
            return self._restored
        monitor = self._monitor
        return {
            "mode": self.mode,
            "indices": self.indices,
            "origin": self._origin,
            "population": monitor and monitor.objective.population,
            "schedule": monitor and monitor.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # A hook that was replaced may skip some ranks, as one under rank_zero_only does.
        hooks = {name: getattr(getattr(self, name), "__func__", None) for name in _MEASURING_HOOKS}
        if stage == "fit" and all(hook is getattr(ProbeCallback, name) for name, hook in hooks.items()):
            self._roll_call.answer(self.state_key)  # Lightning has a barrier after this hook

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._roll_call.leave()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        with suppress(RuntimeError):  # the store may have gone with rank 0
            self._roll_call.leave()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, pl_module)
        self._measure(trainer, trainer.current_epoch)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._measure(trainer, trainer.current_epoch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._measure(trainer, trainer.current_epoch + 1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._measure(trainer, trainer.current_epoch, last=True)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Resumed at its last step, a run skips the hooks above, and that step may still be unmeasured."""
        schedule = self._restored and self._restored["schedule"]
        if schedule and schedule["measured"] != trainer.global_step and trainer.train_dataloader is not None:
            device = pl_module.device  # Lightning has moved it to the CPU by now
            try:
                self._start(trainer, pl_module.to(trainer.strategy.root_device))
                self._measure(trainer, trainer.current_epoch, last=True)
            finally:
                pl_module.to(device)

    def _start(self, trainer: Trainer, module: LightningModule) -> None:
        if not module.training:
            self.mode = "eval"  # it is trained in eval mode, so that is what the optimiser sees
        self._together = self._roll_call.is_complete()
        saved = self._restored or {}
        if not saved and self._monitor is not None and trainer.global_step > 0:
            saved = {"schedule": self._monitor.state_dict()}  # fit() was called again, to go on
        if self._batches is None:
            objective = self._drawn_objective(trainer, saved)
        else:
            objective = self._objective(trainer, self._batches, self.sizes)
        trained, steps = _batch_size(trainer.train_dataloader), _planned_steps(trainer)
        if trainer.world_size > 1:
            _warn_about_synchronised_norms(objective, trained and trained * trainer.world_size)
        self._monitor = Monitor(
            objective,
            self.probes,
            **Schedule(self.every_n_steps, **self._other_rules)
            .limited(steps or 0, self._long_budget)
            .given(),
            total_steps=steps,
            examples_per_step=trained and trained * trainer.accumulate_grad_batches,
            distributed=self._together,
        )
        if saved.get("schedule") is not None:
            self._monitor.load_state_dict(saved["schedule"])
        self._restored = None

    def _loader(self, trainer: Trainer) -> Any:
        """The loader from whose examples the measuring set is drawn."""
        return trainer.train_dataloader

    def _drawn_objective(self, trainer: Trainer, saved: dict[str, Any]) -> Objective:
        """On the checkpoint's set if it fits, since a sampler may serve other examples in a later epoch."""
        loader, make = self._loader(trainer), partial(self._objective, trainer)
        dataset = getattr(loader, "dataset", None)
        length = len(dataset) if isinstance(dataset, Sized) else None
        self._origin = [length, self.examples, self.batch_size or _batch_size(loader), self.seed, self.mode]
        if saved.get("origin") == self._origin:
            self.indices = indices = saved["indices"]
            objective = make(fetch(loader, indices, self.seed)[0], [len(batch) for batch in indices])
            objective.population = saved["population"]
        else:
            objective, self.indices = draw_objective(
                loader, make, self.examples, self.batch_size, self.seed, all_ranks=self._together
            )
        return objective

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
        if trainer.global_step:  # a resumed Trainer may go back into an epoch whose end was seen
            epochs = max(epochs, self._monitor._epoch)
        if metrics := self._monitor.step(trainer.global_step, last=last, epoch=epochs):
            named = self._named(metrics)
            self._warn_about_shared_names(trainer, named)
            publish(trainer, named)

    def _warn_about_shared_names(self, trainer: Trainer, metrics: Metrics) -> None:
        new = {name for name in metrics.keys() - self._given if "failed/" not in name}
        for other in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(other, ProbeCallback) and (shared := new & other._given):
                warnings.warn(
                    f"Two ProbeCallbacks both give {min(shared)!r}, so their values are mixed in one curve. "
                    "Give one of them a prefix.",
                    stacklevel=1,
                )
        self._given |= new

    def _named(self, metrics: Metrics) -> Metrics:
        return {self.prefix + name: value for name, value in metrics.items()}


def _batch_size(loader: Any) -> int | None:
    own = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return own or getattr(loader, "batch_size", None)


def _warn_about_synchronised_norms(objective: Objective, pooled: int | None) -> None:
    synchronised = any(isinstance(m, nn.SyncBatchNorm) and m.training for m in objective.model.modules())
    if synchronised and objective.mode == "train" and (objective._sizes or [0])[0] != pooled:
        warnings.warn(
            "In training SyncBatchNorm pools the batches of all ranks, and in a probe it sees one measuring "
            f"batch. To measure the function that is trained, pass batch_size={pooled or '<their total>'}.",
            stacklevel=1,
        )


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
