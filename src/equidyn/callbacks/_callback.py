"""The one callback that users add to their own model."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities import move_data_to_device
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import rank_zero_info
from torch import distributed as dist
from torch import nn

from equidyn import lightning_internals
from equidyn.callbacks._logging import (
    is_read_after_validation,
    is_read_next,
    make_lenient,
    publish,
    watchers,
    withhold,
)
from equidyn.callbacks._measuring_set import (
    DEFAULT_BATCHES,
    Indices,
    as_trained_on,
    draw_objective,
    fetch,
    given_batches,
    is_storable,
    kept_copy,
)
from equidyn.callbacks._preserve import UndrawableError
from equidyn.errors import InputError, check_choice, check_integer
from equidyn.monitor import (
    Monitor,
    check_probes,
    describe,
    has_lazy_weights,
    probe_name,
    run_probes,
    sharded_by,
    sharding_reason,
    switch_off,
    warn,
)
from equidyn.nulls import null_reasons, renamed
from equidyn.objective import LossFn, Objective, WeightFn, count_examples, fingerprint, gathered, world_size
from equidyn.probes import Metrics, Probe
from equidyn.probes.protocol import ProbeInfo
from equidyn.schedules import DEFAULT_INTERVAL, Schedule

_SHARDING_STRATEGIES = ("FSDP", "DeepSpeed", "ModelParallel")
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
    If the probes cannot be set up, they are switched off with a warning, and training goes on.
    Under DDP, if every rank has the callback, they divide the work and all get the same metrics.

    Args:
        loss_fn: `loss_fn(module, batch)` gives the batch's mean training loss. It must not call `self.log`.
        every_n_steps, every_n_epochs, per_decade, at_steps, budget: The schedule, as for `Monitor`.
        batches: The measuring set. By default it is drawn once from the training loader's examples,
            and `indices` lists them.
        examples, batch_size: The size of a drawn set. By default, 8 batches of the training size.
        mode, weight_fn, intercept, cache_bytes, check_derivatives, merge_batches: As for `Objective`.
        sizes: As for `Objective`, with `batches`. The sizes of a drawn set are known.
        seed: Fixes the drawn set and the dropout masks. Keep it the same in runs that you compare.
        prefix: Put before each metric's name, to tell two callbacks with the same probes apart.

    Examples:
        >>> from equidyn import probes
        >>> def loss_fn(module, batch):
        ...     return (module(batch[0]) - batch[1]).square().mean()
        >>> callback = ProbeCallback([probes.HessianSpectrum(k=1)], loss_fn, every_n_steps=50)
        >>> callback.last_measured is None  # until Trainer(callbacks=[callback]).fit(...)
        True
    """

    measures_final_weights = True
    """Whether weights that another callback swaps in after the last step are measured too, as `final/`."""

    runs_as_planned = False
    """Whether the run cannot stop early, and nothing monitors a metric. Idle steps then cost less."""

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
        check_derivatives: bool = True,
        merge_batches: bool = False,
    ) -> None:
        check_probes(probes)
        rules = Schedule(every_n_steps, every_n_epochs, per_decade, budget, at_steps).given()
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
        self._other_rules = {name: rule for name, rule in rules.items() if name != "every_n_steps"}
        self._intercept, self._cache_bytes = intercept, cache_bytes
        self._check_derivatives, self._merge_batches = check_derivatives, merge_batches
        self._batches = None if batches is None else given_batches(batches, seed)
        self._monitor: Monitor | None = None
        self._restored: dict[str, Any] | None = None
        self.long_run_budget: float | None = None  # for a long run, if the schedule has no budget
        self._origin: list[Any] | None = None  # what `indices` were drawn from, and how
        self._rank_count, self._is_distributed = _RankCount(), False
        self._metric_names: set[str] = set()
        self._told_reasons: set[str] = set()
        self._saved: dict[str, Any] = {}  # the state from which this fit goes on
        self._stage = "idle"  # then "waiting" for a batch, "collecting" batches, "measuring" or "off"
        self._collected: list[Any] = []
        self._batches_done = 0
        self._uncounted = 0  # optimiser steps that `global_step` missed
        self._before_batch: tuple[int, int | None] = (-1, None)  # `global_step`, and the weights' checksum
        self._is_complete = False  # whether every probe succeeded at the last measurement
        self._measured_weights: int | None = None  # their checksum
        self._callbacks: list[Callback] | None = None  # the Trainer's, while they are in another order

    @property
    def state_key(self) -> str:
        """Checkpoints store the callback's state under this key, so its form is fixed."""
        names, interval = [probe_name(probe) for probe in self.probes], self.every_n_steps or DEFAULT_INTERVAL
        settings = {"probes": names, "every_n_steps": interval, "prefix": self.prefix, **self._other_rules}
        return f"{type(self).__qualname__}{settings!r}"

    @property
    def last_measured(self) -> int | None:
        """The step of the latest measurement."""
        return self._monitor.last_measured if self._monitor else None

    def measure_now(self, step: int) -> Metrics | None:
        """The metrics at the present weights, unlogged; None if the probes are off. Call it on all ranks."""
        if (monitor := self._monitor) is None:
            return None
        monitor.objective.step = step
        # One that looks back describes the last steps, whatever weights have been swapped in since.
        probes = [probe for probe in monitor.active_probes if not ProbeInfo(probe).looks_back]
        return run_probes(monitor.objective, probes, step, self._is_distributed, refuse_clashes=False)

    def measuring_loader(self, trainer: Trainer) -> Any:
        """For subclasses: the loader from whose examples the measuring set is drawn."""
        return trainer.train_dataloader

    def schedule_for(self, steps: int | None) -> Schedule:
        """For subclasses: the schedule in a run of so many steps, if that is known."""
        return Schedule(self.every_n_steps, **self._other_rules).limited(steps or 0, self.long_run_budget)

    def name_metrics(self, metrics: Metrics) -> Metrics:
        """For subclasses: the metrics under the names that are logged."""
        return renamed(metrics, lambda name: self.prefix + name)

    def after_last_measurement(self, trainer: Trainer) -> None:
        """For subclasses: called on every rank once the last step has been measured."""

    def state_dict(self) -> dict[str, Any]:
        if self._restored is not None:  # training has yet to go on from it
            return self._restored
        monitor, has_indices = self._monitor, is_storable(self.indices)
        return {
            "mode": self.mode,
            "indices": self.indices if has_indices else None,
            "origin": self._origin if has_indices else None,
            "uncounted": self._uncounted,
            "complete": self._is_complete,
            "metrics": sorted(self._metric_names),
            "population": monitor and monitor.objective.population,
            "schedule": monitor and monitor.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._stage, self._measured_weights = "idle", None
        # A hook that was replaced may skip some ranks, as one under rank_zero_only does.
        hooks = {name: getattr(getattr(self, name), "__func__", None) for name in _MEASURING_HOOKS}
        if stage == "fit" and all(hook is getattr(ProbeCallback, name) for name, hook in hooks.items()):
            self._rank_count.join(self.state_key)  # Lightning has a barrier after this hook

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._rank_count.leave()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._restore_order(trainer)
        with suppress(RuntimeError):  # the store may have gone with rank 0
            self._rank_count.leave()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer)
        self._measure(trainer, trainer.current_epoch)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_order(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        if self._stage == "collecting" and batch is not None:
            with _warning_on_failure("keep a training batch"):
                self._collected.append(kept_copy(batch, trainer))
        if not pl_module.automatic_optimization and self._stage not in ("idle", "off"):
            is_counting = self._before_batch[0] not in (-1, trainer.global_step)
            self._before_batch = trainer.global_step, None if is_counting else _checksum(pl_module)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._batches_done += 1
        self._count_missed_step(trainer)
        if self._monitor and self.runs_as_planned and self._monitor.may_skip(self._step(trainer)):
            return
        is_collected = self._stage == "collecting" and self._batches_done >= self._batches_wanted(trainer)
        if self._stage == "waiting" or is_collected:
            self._start(trainer)
        force = is_read_next(trainer, self._metric_names, at_epoch_end=False)
        if lightning_internals.validates_by_clock(trainer) and self._stage == "measuring":
            force = any(self._on_each_rank(force))  # each rank has a clock of its own
        self._measure(trainer, trainer.current_epoch, force=force)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stage == "idle" or trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        is_current = self.last_measured == self._step(trainer)
        if not is_current:  # this validation was not foreseen, and the model is already in eval mode
            withhold(
                trainer, [name for name in self._metric_names if is_read_after_validation(trainer, [name])]
            )
        withhold(trainer, self._missing_metrics(trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stage == "collecting" and self._batches_done:
            self._start(trainer)
        force = is_read_next(trainer, self._metric_names, at_epoch_end=True)
        self._measure(trainer, trainer.current_epoch + 1, force=force)
        withhold(trainer, self._missing_metrics(trainer))
        self._move_to_front(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_order(trainer)
        self._measure(trainer, trainer.current_epoch, last=True)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        schedule = self._restored and self._restored.get("schedule")
        if self._stage == "measuring":
            self._measure_returned_weights(trainer)
        elif self._stage == "idle" and schedule and trainer.train_dataloader is not None:
            # Resumed at its last step, a run skips the hooks above, and that step may still be unmeasured.
            self._uncounted = (self._restored or {}).get("uncounted", 0)
            if schedule.get("measured") != self._step(trainer) or schedule.get("unfinished"):
                with _on_training_device(trainer):
                    self._begin(trainer)
                    self._measure(trainer, trainer.current_epoch, last=True)
        self._stage = "idle"

    def _step(self, trainer: Trainer) -> int:
        return trainer.global_step + self._uncounted

    def _count_missed_step(self, trainer: Trainer) -> None:
        """Lightning counts only the steps of its own wrapper. A batch that moved the weights was one too."""
        step, checksum = self._before_batch
        self._before_batch = step, None
        if checksum is not None and step == trainer.global_step and self._stage != "off":
            self._uncounted += any(self._on_each_rank(_checksum(trainer.lightning_module) != checksum))

    def _move_to_front(self, trainer: Any) -> None:
        """Get `on_train_end` before the callbacks that swap in averaged weights, if this epoch is the last.

        Early stopping decides that only after this hook, so it is done between any two epochs.
        """
        if not self.measures_final_weights or self._stage != "measuring" or self not in trainer.callbacks:
            return
        earlier = trainer.callbacks[: trainer.callbacks.index(self)]
        others = [other for other in earlier if not isinstance(other, ProbeCallback)]
        if any(type(other).on_train_end is not Callback.on_train_end for other in others):
            self._callbacks = trainer.callbacks
            trainer.callbacks = sorted(trainer.callbacks, key=lambda c: not isinstance(c, ProbeCallback))

    def _restore_order(self, trainer: Any) -> None:
        if self._callbacks is not None:
            trainer.callbacks, self._callbacks = self._callbacks, None

    def _on_each_rank(self, value: Any) -> list[Any]:
        return gathered(value) if self._is_distributed else [value]

    def _begin(self, trainer: Trainer) -> None:
        """Take up the state from which this fit goes on, and start if that is possible before a batch."""
        self._is_distributed = self._rank_count.is_complete()
        self._saved = self._restored or {}
        if not self._saved and self._monitor is not None and trainer.fit_loop.total_batch_idx >= 0:
            # fit() was called again, to go on
            self._saved = {"schedule": self._monitor.state_dict(), "uncounted": self._uncounted}
        self._uncounted = self._saved.get("uncounted", 0)
        self._metric_names |= set(self._saved.get("metrics", ()))
        self._is_complete = self._saved.get("complete", False)
        self._monitor, self._before_batch = None, (-1, None)
        self._stage, self._batches_done, self._collected = "waiting", 0, []
        if sharder := _sharding_strategy(trainer) or sharded_by(trainer.lightning_module):
            self._switch_off(trainer, sharding_reason(sharder))
        elif has_lazy_weights(trainer.lightning_module):
            warn("The model has lazy layers, so it is first measured after one batch has initialised them.")
        else:
            self._start(trainer)

    def _start(self, trainer: Trainer) -> None:
        """Make the monitor on all ranks or on none. What fails before the first batch is tried after it."""
        monitor, problem = None, None
        try:
            monitor = self._new_monitor(trainer)
        except UndrawableError as error:
            problem = "undrawable", str(error)
        except Exception as error:
            problem = "failed", describe(error)
        problems = [problem for problem in self._on_each_rank(problem) if problem]
        if not problems:
            self._monitor, self._stage, self._restored, self._collected = monitor, "measuring", None, []
            return
        kind, text = min(problems)
        if kind == "undrawable" and self._stage != "collecting" and self._batches is None:
            self._stage, self._batches_done, self.indices, self._origin = "collecting", 0, None, None
            warn(
                f"No measuring set can be drawn from the training loader. {text} Without batches=[...], the "
                f"probes start once training has had {self._batches_wanted(trainer)} batches, and use those."
            )
        elif self._batches_done:
            self._switch_off(trainer, f"The set-up failed. {text}")
        else:  # the module's own on_train_start comes after this one, and may provide what was missing
            warn(f"The probes cannot be set up before training, and try again after one batch. {text}")

    def _switch_off(self, trainer: Trainer, reason: str) -> None:
        self._stage, self._collected, self._is_complete = "off", [], False
        self._publish(trainer, switch_off(self.probes, reason))

    def _batches_wanted(self, trainer: Trainer) -> int:
        size = _batch_size(trainer.train_dataloader)
        return math.ceil(self.examples / size) if self.examples and size else DEFAULT_BATCHES

    def _new_monitor(self, trainer: Trainer) -> Monitor:
        if not trainer.lightning_module.training:
            self.mode = "eval"  # it is trained in eval mode, so that is what the optimiser sees
        trained, steps = _batch_size(trainer.train_dataloader), _planned_steps(trainer)
        if self._batches is not None:
            objective = self._objective(
                trainer, as_trained_on(self._batches, trainer, self.seed)[0], self.sizes
            )
        elif self._stage == "collecting":
            objective = self._collected_objective(trainer, trained)
        else:
            objective = self._drawn_objective(trainer, self._saved)
        if trainer.world_size > 1:
            _warn_about_synchronised_norms(objective, trained and trained * trainer.world_size)
        monitor = Monitor(
            objective,
            self.probes,
            **self.schedule_for(steps).given(),
            total_steps=steps,
            examples_per_step=trained and trained * trainer.accumulate_grad_batches,
            distributed=self._is_distributed,
            refuse_clashes=False,
        )
        if self._saved.get("schedule") is not None:
            monitor.load_state_dict(self._saved["schedule"])
        else:
            monitor.missed_step_zero = self._batches_done > 0
        return monitor

    def _drawn_objective(self, trainer: Trainer, saved: dict[str, Any]) -> Objective:
        """On the checkpoint's set if it fits, since a sampler may serve other examples in a later epoch."""
        loader = self.measuring_loader(trainer)
        make, read = partial(self._objective, trainer), partial(_read, trainer)
        length = sized_len(getattr(loader, "dataset", None))
        self._origin = [length, self.examples, self.batch_size or _batch_size(loader), self.seed, self.mode]
        if saved.get("origin") == self._origin:
            self.indices = indices = saved["indices"]
            batches, augmented = read(loader, indices, self.seed)
            if not (augmented and saved["population"]):
                objective = make(batches, [len(batch) for batch in indices])
                objective.population = saved["population"]
                return objective
        objective, self.indices = draw_objective(
            loader,
            make,
            self.examples,
            self.batch_size,
            self.seed,
            all_ranks=self._is_distributed,
            read=read,
            epoch_batches=_cut_epoch(trainer) if loader is trainer.train_dataloader else None,
        )
        return objective

    def _collected_objective(self, trainer: Trainer, trained: int | None) -> Objective:
        batches = self._collected
        if not batches:
            raise InputError("Training served no batch that could be kept. Pass batches=[...].")
        counts = [count_examples(batch) for batch in batches]
        if trained and counts[0] != trained and (len(batches) > 1 or counts[0] is None):
            # The first axis is not the examples'. An epoch's last batch may be short, by how much is unknown.
            batches = batches[:-1] if trainer.is_last_batch and len(batches) > 1 else batches
            return self._objective(trainer, batches, [trained] * len(batches))
        if None in counts and self.weight_fn is None:  # each counts as much as it does in training
            return self._objective(trainer, batches, None, lambda batch: 1.0)
        return self._objective(trainer, batches, None)

    def _objective(
        self,
        trainer: Trainer,
        batches: list[Any],
        sizes: Sequence[int] | None,
        weight_fn: WeightFn | None = None,
    ) -> Objective:
        # These plugins set the dtype of the tensors that forward makes. The others' context is autocast.
        sets_dtype = trainer.precision in ("64-true", "16-true", "bf16-true")
        return Objective(
            trainer.lightning_module,
            self.loss_fn,
            batches,
            mode=self.mode,
            weight_fn=weight_fn or self.weight_fn,
            sizes=sizes,
            seed=self.seed,
            intercept=self._intercept,
            cache_bytes=self._cache_bytes,
            check_derivatives=self._check_derivatives,
            merge_batches=self._merge_batches,
            context=trainer.precision_plugin.forward_context if sets_dtype else None,
        )

    def _measure(self, trainer: Trainer, epochs: int, last: bool = False, force: bool = False) -> None:
        if (monitor := self._monitor) is not None:
            # Other callbacks may change either during the run.
            monitor.objective.optimizer = trainer.optimizers[0] if len(trainer.optimizers) == 1 else None
            monitor.objective.accumulate = trainer.accumulate_grad_batches
            monitor.objective.step_may_jump = not trainer.lightning_module.automatic_optimization
            if step := self._step(trainer):  # a resumed Trainer may go back into an epoch whose end was seen
                epochs = max(epochs, monitor.epoch)
            with _warning_on_failure(f"measure step {step}"):
                before = monitor.last_measured
                metrics = monitor.step(step, last=last, epoch=epochs, force=force)
                is_measured = monitor.last_measured != before
                if is_measured and self.measures_final_weights:
                    self._measured_weights = _checksum(trainer.lightning_module)
                self._publish(trainer, metrics, is_measured)
        make_lenient(trainer, self._missing_metrics(trainer))
        if last:
            self.after_last_measurement(trainer)

    def _measure_returned_weights(self, trainer: Trainer) -> None:
        """If the weights were changed after the last step was measured, measure them too, as `final/`."""
        if not self.measures_final_weights or self.last_measured != (step := self._step(trainer)):
            return
        is_changed = self._measured_weights not in (None, _checksum(trainer.lightning_module))
        if any(self._on_each_rank(is_changed)):
            with _warning_on_failure("measure the final weights"), _on_training_device(trainer):
                found = self.measure_now(step) or {}
                named = renamed(found, lambda name: name if name.startswith("failed/") else f"final/{name}")
                publish(trainer, self.name_metrics(named), step)

    def _publish(self, trainer: Trainer, metrics: Metrics, is_measured: bool = False) -> None:
        if not metrics:
            return
        with _warning_on_failure("log its metrics"):
            named = self.name_metrics(metrics)
            self._warn_about_shared_names(trainer, named)
            self._tell_reasons(named)
            if is_measured:
                self._is_complete = not any(name.startswith("failed/") for name in metrics)
            try:
                publish(trainer, named, self._step(trainer))
            finally:
                if is_measured:
                    withhold(trainer, {name for name in self._metric_names if named.get(name) is None})

    def _tell_reasons(self, metrics: Metrics) -> None:
        """Each once, since most loggers can show only NaN."""
        new = defaultdict(list)
        for name, reason in null_reasons(metrics).items():
            if reason not in self._told_reasons:
                new[reason].append(name)
        for reason, (name, *others) in new.items():
            rank_zero_info(f"{name}{f' and {len(others)} more are' if others else ' is'} null. {reason}")
        self._told_reasons.update(new)

    def _missing_metrics(self, trainer: Trainer) -> set[str]:
        """Watched ones that are ours, or may be: a probe that has never succeeded has named none."""
        names = {watcher.monitor for watcher in watchers(trainer)}
        if self._is_complete:
            names &= self._metric_names
        return names and names - trainer.callback_metrics.keys()

    def _warn_about_shared_names(self, trainer: Trainer, metrics: Metrics) -> None:
        new = {name for name in metrics.keys() - self._metric_names if "failed/" not in name}
        for other in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(other, ProbeCallback) and (shared := new & other._metric_names):
                warn(
                    f"Two ProbeCallbacks both give {min(shared)!r}, so their values are mixed in one curve. "
                    "Give one of them a prefix."
                )
        self._metric_names |= new


@contextmanager
def _warning_on_failure(aim: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"ProbeCallback could not {aim}. {describe(error)}")


@contextmanager
def _on_training_device(trainer: Trainer) -> Iterator[None]:
    """For `on_fit_end`, by when Lightning has moved the module and the optimisers' state to the CPU."""
    module, device = trainer.lightning_module, trainer.strategy.root_device
    before, states = module.device, [optimizer.state for optimizer in trainer.optimizers]
    if before == device:
        yield
        return
    kept = [dict(state) for state in states]
    try:
        module.to(device)
        for state, own in zip(states, kept, strict=True):
            state.update({key: move_data_to_device(value, device) for key, value in own.items()})
        yield
    finally:
        module.to(before)
        for state, own in zip(states, kept, strict=True):
            state.update(own)


def _read(trainer: Trainer, loader: Any, indices: Indices, seed: int) -> tuple[list[Any], bool]:
    batches, by_dataset = fetch(loader, indices, seed, in_training=True)
    batches, by_hooks = as_trained_on(batches, trainer, seed)
    return batches, by_dataset or by_hooks


def _checksum(module: nn.Module) -> int:
    checksum = 0
    with _warning_on_failure("compare the weights"):
        checksum = fingerprint([p for p in module.parameters() if not nn.parameter.is_lazy(p)])
    return checksum


def _sharding_strategy(trainer: Trainer) -> str | None:
    names = [kind.__name__ for kind in type(trainer.strategy).__mro__]
    return next(
        (name for name in reversed(names) if any(word in name for word in _SHARDING_STRATEGIES)), None
    )


def _cut_epoch(trainer: Trainer) -> int | None:
    """The batches of an epoch, if `limit_train_batches` or `overfit_batches` ends it before the loader."""
    whole = sized_len(trainer.train_dataloader) or math.inf
    return int(trainer.num_training_batches) if trainer.num_training_batches < whole else None


def _batch_size(loader: Any) -> int | None:
    own = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return own or getattr(loader, "batch_size", None)


def _warn_about_synchronised_norms(objective: Objective, pooled: int | None) -> None:
    synchronised = any(isinstance(m, nn.SyncBatchNorm) and m.training for m in objective.model.modules())
    if synchronised and objective.mode == "train" and (objective.known_sizes or [0])[0] != pooled:
        warn(
            "In training SyncBatchNorm pools the batches of all ranks, and in a probe it sees one measuring "
            f"batch. To measure the function that is trained, pass batch_size={pooled or '<their total>'}."
        )


def _planned_steps(trainer: Trainer) -> int | None:
    """The value of `global_step` at the end, where that can be known."""
    if not trainer.lightning_module.automatic_optimization:  # a batch may take any number of steps
        return trainer.max_steps if trainer.max_steps > 0 else None
    steps = trainer.estimated_stepping_batches
    return int(steps) if 0 < steps < math.inf else None


class _RankCount:
    """Finds out whether every rank has a callback, without waiting for one that has not.

    It counts in the process group's store. A barrier must lie between `join` and `is_complete`.
    """

    def __init__(self) -> None:
        self._key: str | None = None

    def join(self, name: str) -> None:
        if self._key is None and world_size() > 1:
            self._key = f"equidyn/{name}"
            self._add(1)

    def is_complete(self) -> bool:
        return self._key is not None and self._add(0) == world_size()

    def leave(self) -> None:
        if self._key is not None and world_size() > 1:
            self._add(-1)
        self._key = None

    def _add(self, amount: int) -> int:
        group: Any = dist.group.WORLD
        return group.get_group_store().add(self._key, amount)
