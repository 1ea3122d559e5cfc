"""Running probes on a schedule, in any training loop."""

import io
import logging
import pickle
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from equidyn.errors import InputError, check_integer
from equidyn.nulls import converted, explained, first_sentence, merged, renamed
from equidyn.objective import Objective, forked_randomness, gathered, measure_together, world_size
from equidyn.probes.protocol import Metrics, Probe, ProbeInfo, Unmeasurable
from equidyn.schedules import Schedule, next_affordable_step, next_step_in_credit

_NOTABLE_GAP = 1000  # steps
_HALF_PRECISIONS = {torch.float16: "16", torch.bfloat16: "bf16"}
_SHARDERS = {
    "FullyShardedDataParallel": "FSDP",
    "XlaFullyShardedDataParallel": "FSDP",
    "FSDPModule": "FSDP",
    "FlatParameter": "FSDP",
    "DeepSpeedEngine": "DeepSpeed",
    "DTensor": "DTensor",
    "ShardedTensor": "ShardedTensor",
}


class Monitor:
    """Runs `probes` on `objective` at step 0, on a schedule, and at the last step.

    `equidyn.null_reasons` says why a metric is None.
    A probe that fails costs a warning and the metric `failed/<probe>` = 1, never the training run.
    On sharded weights all probes are switched off, with one warning. Lazy layers postpone step 0.
    Without a schedule it measures every 50 steps, and in a run of over 2,500 keeps to a budget of 0.2.

    Args:
        objective: The loss to measure.
        probes: Callables from the objective to metrics; see `equidyn.probes.protocol`.
        every_n_steps: A fixed interval of optimiser steps.
        every_n_epochs: A fixed interval of epochs. It needs the argument `epoch` of `step`.
        per_decade: So many steps for each factor of ten; 3 gives 1, 2, 5, 10, 22, 46, 100 and so on.
        at_steps: These steps and no others, so step 0 and the last one only if they are listed.
        budget: The most work to spend on measuring, as a share of the training's, in `objective.passes`.
            With one of the above, it leaves out those steps that it cannot afford.
        total_steps: The run's length, if known. A budget then covers the first and last measurement too.
        examples_per_step: The examples behind one optimiser step, for the budget. By default, the first
            measuring batch's times `objective.accumulate`. Under DDP, those of one rank.
        distributed: Says that every rank has this monitor, on the same batches, and calls it at the same
            steps. They then divide the work, and all get the same metrics. Otherwise it never communicates.
        refuse_clashes: Raise `InputError` at step 0 if two probes give a metric of the same name. Otherwise
            the second counts as failed.

    Attributes:
        last_measured: The last step that was measured, or None.
        epoch: The number of finished epochs that it last heard of.
        missed_step_zero: Whether step 0 could not be measured, so that the next step is due instead.

    Examples:
        >>> objective = Objective(nn.Linear(1, 1), lambda model, x: model(x).mean(), [torch.ones(4, 1)])
        >>> monitor = Monitor(objective, [lambda objective: {"loss": objective.loss()}], every_n_steps=2)
        >>> [step for step in range(5) if monitor.step(step)]
        [0, 2, 4]
    """

    def __init__(
        self,
        objective: Objective,
        probes: Sequence[Probe],
        every_n_steps: int | None = None,
        *,
        every_n_epochs: int | None = None,
        per_decade: int | None = None,
        at_steps: Sequence[int] | None = None,
        budget: float | None = None,
        total_steps: int | None = None,
        examples_per_step: int | None = None,
        distributed: bool = False,
        refuse_clashes: bool = True,
    ) -> None:
        check_probes(probes)
        for name, count in (("total_steps", total_steps), ("examples_per_step", examples_per_step)):
            if count is not None:
                check_integer(name, count)
        self.objective, self.probes = objective, list(probes)
        self._schedule = Schedule(every_n_steps, every_n_epochs, per_decade, budget, at_steps)
        self._distributed = distributed
        self._total_steps, self._examples_per_step = total_steps, examples_per_step
        self._last_step: int | None = None
        self.last_measured: int | None = None
        self.epoch, self._spent, self._next_affordable = 0, 0.0, 0.0
        self._first_cost: float | None = None
        self._is_unfinished = False  # whether a probe's `finish` has yet to follow the last measurement
        self.missed_step_zero = False
        self._off: set[int] = set()  # positions in `probes`
        self._refuses_clashes = refuse_clashes
        self._reported: set[str] = set()
        self._has_checked_optimizer = False
        reaches = [ProbeInfo(probe).looks_back for probe in probes]
        self._looks_back = None if None in reaches else max(filter(None, reaches), default=0)

    @property
    def every_n_steps(self) -> int | None:
        """The fixed interval, if there is one. It may be changed during a run."""
        return self._schedule.every_n_steps

    @every_n_steps.setter
    def every_n_steps(self, interval: int | None) -> None:
        self._schedule = replace(self._schedule, every_n_steps=interval)

    def step(
        self, step: int, *, last: bool = False, epoch: int | None = None, force: bool = False
    ) -> Metrics:
        """The metrics after `step` optimiser steps and `epoch` whole epochs, or {} when nothing is due.

        `force` makes it due, and so does `last`, except under `at_steps`. A step that comes twice is measured
        once. A due step that the count jumps over is made up at once.
        """
        schedule = self._schedule
        if epoch is None and step > 0 and not last and schedule.every_n_epochs is not None:
            raise InputError(
                "every_n_epochs needs the number of finished epochs. Call step(step, epoch=...)."
            )
        if len(self._off) == len(self.probes):
            return {}
        if self._last_step is None or self.last_measured is None:
            if sharder := sharded_by(self.objective.model):
                self._off.update(range(len(self.probes)))
                return switch_off(self.probes, sharding_reason(sharder))
            if step == 0 and not last and has_lazy_weights(self.objective.model):
                self.missed_step_zero = True
                return {}
        if not self._has_checked_optimizer:
            self._has_checked_optimizer = True
            for probe in self.active_probes:
                _caught(probe, step, partial(self._check_optimizer, probe), self._report_once)
        epoch = self.epoch if epoch is None else epoch
        if self._last_step is not None and step < self._last_step:  # the count has started again
            self._last_step = self.last_measured = None
            self.epoch, self._spent, self._next_affordable = epoch, 0.0, 0.0
            self._first_cost = None
        previous = step - 1 if self._last_step is None else self._last_step
        proposed = schedule.proposes(step, previous, epoch, self.epoch) and step >= self._next_affordable
        is_an_end = (last or step == 0) and schedule.at_steps is None
        is_overdue = self.missed_step_zero and (schedule.at_steps is None or 0 in schedule.at_steps)
        due = (is_an_end or proposed or is_overdue or force) and step != self.last_measured
        is_new, self._last_step, self.epoch = step != self._last_step, step, epoch

        self.objective.step = step
        is_final = last or step == self._total_steps
        metrics = self._measure(step, finish=is_final) if due else {}
        if is_final and self._is_unfinished and step == self.last_measured:
            self._is_unfinished = False
            metrics = merged(metrics, self._run(step, measure=False, finish=True)[0])
        for probe in self.active_probes:
            if is_new and ProbeInfo(probe).observes:
                seen = _caught(probe, step, partial(self._observe, probe, step), self._report_once)
                metrics = merged(metrics, seen) if seen else metrics
        return metrics

    def may_skip(self, step: int) -> bool:
        """Whether `step` needs no call, provided that the run lasts `total_steps` and none is forced."""
        schedule, reach = self._schedule, self._looks_back
        if reach is None or self._last_step is None or self._total_steps is None or self.missed_step_zero:
            return False
        is_inside = self._last_step <= step < self._total_steps - reach and schedule.every_n_epochs is None
        return is_inside and not schedule.proposes(step + reach, self._last_step, self.epoch, self.epoch)

    def state_dict(self) -> dict[str, Any]:
        """The schedule's state and the probes', as tensors and plain data."""
        return {
            "seen": self._last_step,
            "measured": self.last_measured,
            "epoch": self.epoch,
            "spent": self._spent,
            "affordable": self._next_affordable,
            "first_cost": self._first_cost,
            "unfinished": self._is_unfinished,
            "probes": [self._state_of(probe) for probe in self.probes],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state_dict()`. A probe whose state does not load warns, and starts afresh."""
        self._last_step, self.last_measured = state["seen"], state["measured"]
        # The rest is missing from older checkpoints.
        self.epoch = state.get("epoch", 0)
        self._spent, self._next_affordable = state.get("spent", 0.0), state.get("affordable", 0.0)
        self._first_cost, self._is_unfinished = state.get("first_cost"), state.get("unfinished", False)
        for probe, saved in zip(self.probes, state.get("probes", ()), strict=False):
            if saved is not None and hasattr(probe, "load_state_dict"):
                try:
                    with forked_randomness():
                        probe.load_state_dict(saved)
                except Exception as error:
                    warn(f"{probe_name(probe)} goes on without its saved state. {describe(error)}")

    def _state_of(self, probe: Any) -> Any:
        if not hasattr(probe, "state_dict"):
            return None
        try:
            with forked_randomness():
                state = probe.state_dict()
            _DryRunPickler(io.BytesIO()).dump(state)
        except Exception as error:
            warn(f"The state of {probe_name(probe)} is left out of the checkpoint. {describe(error)}")
            return None
        return state

    @property
    def active_probes(self) -> list[Probe]:
        """Those of `probes` that have not been switched off."""
        return [probe for i, probe in enumerate(self.probes) if i not in self._off]

    def _check_optimizer(self, probe: Probe) -> Metrics:
        ProbeInfo(probe).check_optimizer(self.objective.optimizer)
        return {}

    def _observe(self, probe: Any, step: int) -> Metrics:
        with nullcontext() if hasattr(probe.observe, "read_only") else self.objective.measuring():
            return _floats(probe.observe(self.objective, step) or {})

    def _report_once(self, probe: Probe, step: int, error: Exception) -> None:
        """For what would recur at every step or measurement: `observe`'s failures, and `Unmeasurable`."""
        if (failure := f"{probe_name(probe)} {type(error)}") not in self._reported:
            self._reported.add(failure)
            _report(probe, step, error)

    def _report_or_switch_off(self, probe: Probe, step: int, error: Exception) -> None:
        if isinstance(error, Unmeasurable):
            return self._report_once(probe, step, error)
        dtypes = {p.dtype for p in self.objective.model.parameters() if p.requires_grad}
        if not (halves := [dtype for dtype in _HALF_PRECISIONS if dtype in dtypes]):
            return _report(probe, step, error)
        self._off.update(i for i, other in enumerate(self.probes) if other is probe)
        bits = _HALF_PRECISIONS[halves[0]]
        reason = (
            f'The weights are in {halves[0]}, as under precision="{bits}-true", which has too few digits to '
            f'measure. Train float32 weights, as "{bits}-mixed" does. {describe(error)}'
        )
        switch_off([probe], reason)

    def _measure(self, step: int, finish: bool) -> Metrics:
        self.last_measured, self.missed_step_zero = step, False
        is_uneven = any(ProbeInfo(probe).finishes for probe in self.active_probes)
        self._is_unfinished = is_uneven and not finish
        metrics, cost = self._run(step, measure=True, finish=finish)
        self._spent += cost
        first_cost = self._first_cost = self._first_cost or cost
        if (share := self._schedule.share(step, self._total_steps)) is None:
            return metrics
        rate = share * self._passes_per_step()
        has_rule = self._schedule.given().keys() != {"budget"}
        if is_uneven and (cost or has_rule):
            last_cost = first_cost + sum(ProbeInfo(probe).extra_last_passes for probe in self.active_probes)
            affordable = next_step_in_credit(
                self._spent, first_cost, last_cost, rate, self._total_steps, has_rule
            )
            gap = min(affordable, self._total_steps or affordable) - step
        elif step == 0 and self._looks_back and not cost:  # not a failure: there is no step to look back on
            affordable = gap = 0
        else:
            affordable = next_affordable_step(step, cost, self._spent, rate, self._total_steps)
            gap = 0 if self._next_affordable else cost / rate
        if gap > _NOTABLE_GAP and "gap" not in self._reported:
            self._reported.add("gap")
            warn(
                f"{', '.join(map(probe_name, self.probes))}: one measurement costs as much as "
                f"{share * cost / rate:.0f} training steps, so a budget of {share:.2g} leaves at least "
                f"{gap:.0f} steps between two. For more, raise budget or set every_n_steps."
            )
        self._next_affordable = affordable
        return metrics

    def _run(self, step: int, measure: bool, finish: bool) -> tuple[Metrics, float]:
        """The probes' metrics, and their cost in passes."""
        together = self._distributed and world_size() > 1
        # Counted from zero, or its rounding would depend on the work before, which a resumed run lacks.
        objective = self.objective
        before, objective.passes = objective.passes, 0.0
        try:
            metrics = run_probes(
                objective,
                self.active_probes,
                step,
                together,
                report=self._report_or_switch_off,
                refuse_clashes=self._refuses_clashes and step == 0,
                measure=measure,
                finish=finish,
            )
        finally:
            cost, objective.passes = objective.passes, before + objective.passes
        if together:  # the others wait for the rank that has most to do
            cost = max(gathered(cost))
        return metrics, cost

    def _passes_per_step(self) -> int:
        if (sizes := self.objective.known_sizes) is None:  # batches without a size count as one example each
            return self.objective.accumulate
        return self._examples_per_step or sizes[0] * self.objective.accumulate


class _DryRunPickler(pickle.Pickler):
    """Fails where `torch.save` would, without copying any tensor."""

    def persistent_id(self, obj: Any) -> int | None:
        return 0 if isinstance(obj, Tensor) else None


def warn(message: str) -> None:
    """A warning that is logged where warnings are errors, since it must not end a training run."""
    try:
        warnings.warn(message, stacklevel=2)
    except Warning:
        logging.getLogger("equidyn").warning(message)


def describe(error: Exception) -> str:
    """The error's type and message, for a warning."""
    return f"{type(error).__name__}: {error}"


def _report(probe: Probe, step: int, error: Exception) -> None:
    if isinstance(error, Unmeasurable):
        warn(f"{probe_name(probe)} gives no values. {error}")
    else:
        warn(f"{probe_name(probe)} failed at step {step}. {describe(error)}")


def run_probes(
    objective: Objective,
    probes: Sequence[Probe],
    step: int,
    together: bool = False,
    *,
    report: Callable[[Probe, int, Exception], None] = _report,
    refuse_clashes: bool = True,
    measure: bool = True,
    finish: bool = True,
) -> Metrics:
    """All their metrics, with `failed/<probe>` and a `report`, by default a warning, for each that raises.

    With `together`, every rank must make this call. Without `refuse_clashes`, a probe that repeats another's
    metric counts as failed. `measure` calls the probes, and `finish` then that method of those that have it.
    """

    def run(probe: Any) -> Metrics:
        with objective.measuring():  # users' own probes get the same protection as ours
            found = _floats(probe(objective)) if measure else {}
            return found | _floats(probe.finish(objective)) if finish and ProbeInfo(probe).finishes else found

    metrics: Metrics = {}
    for probe in (probe for probe in probes if measure or ProbeInfo(probe).finishes):
        call = partial(run, probe)
        if together:
            call = partial(measure_together, objective, call, ProbeInfo(probe).divisible)
        found = _caught(probe, step, call, report)
        if clashes := (found.keys() & metrics.keys()) - {_failure_metric(probe)}:
            error = InputError(f"Two probes both give {min(clashes)!r}. Put them in separate monitors.")
            if refuse_clashes:
                raise error
            _report(probe, step, error)
            found = {_failure_metric(probe): 1.0}
        metrics = merged(metrics, found)
    return metrics


def switch_off(probes: Sequence[Probe], reason: str) -> Metrics:
    """Say that these probes will not run, and give the metrics that record it."""
    warn(f"Switched off for this run, which goes on: {', '.join(map(probe_name, probes))}. {reason}")
    return {_failure_metric(probe): 1.0 for probe in probes}


def sharded_by(model: nn.Module) -> str | None:
    """What spreads the model's weights over ranks, if anything does. By name, so that none is imported."""
    for part in (*model.modules(), *model.parameters()):
        for kind in type(part).__mro__:
            if kind.__name__ in _SHARDERS:
                return _SHARDERS[kind.__name__]
        if isinstance(part, Tensor) and hasattr(part, "ds_id"):
            return "DeepSpeed"
        if isinstance(part, Tensor) and getattr(part, "_fsdp_flattened", False):
            return "FSDP"
    return None


def sharding_reason(sharder: str) -> str:
    """Why probes cannot run under what `sharded_by` found."""
    return (
        f"Under {sharder} the weights or their gradients are sharded over the ranks, and a probe needs "
        "all of them on one. Train with DDP, or measure a saved checkpoint in one process."
    )


def has_lazy_weights(model: nn.Module) -> bool:
    """Whether a layer awaits its first batch. A probe must not initialise it before training does."""
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def _floats(metrics: Metrics) -> Metrics:
    return converted(renamed(metrics, str), lambda value: None if value is None else float(value))


def _caught(
    probe: Probe, step: int, call: Callable[[], Metrics], report: Callable[[Probe, int, Exception], None]
) -> Metrics:
    try:
        return call()
    except Exception as error:
        report(probe, step, error)
        if isinstance(error, Unmeasurable) and (names := ProbeInfo(probe).null_metrics):
            return explained(dict.fromkeys(names), first_sentence(error))
        return {_failure_metric(probe): 1.0}


def _failure_metric(probe: Probe) -> str:
    return f"failed/{probe_name(probe)}"


def probe_name(probe: Probe) -> str:
    """`ProbeInfo(probe).name`."""
    return ProbeInfo(probe).name


def check_probes(probes: Sequence[Probe]) -> None:
    """Raise `InputError` unless `probes` is a list of callables, none of them a class."""
    if not isinstance(probes, Sequence) or any(isinstance(p, type) or not callable(p) for p in probes):
        raise InputError("probes must be a list of probe objects, such as [probes.HessianSpectrum()].")
