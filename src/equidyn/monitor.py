"""Running probes on a schedule, in any training loop."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from equidyn.errors import InputError, check_integer
from equidyn.objective import Objective, gathered, measure_together, world_size
from equidyn.probes import Metrics, Probe
from equidyn.schedules import Schedule, next_affordable_step

_NOTABLE_GAP = 1000  # steps


class Monitor:
    """Runs `probes` on `objective` at step 0, on a schedule, and at the last step.

    A probe that fails costs a warning and the metric `failed/<probe>` = 1, never the training run.
    Without a schedule it measures every 50 steps, and in a run of over 2,500 keeps to a budget of 0.2.

    Args:
        every_n_steps, every_n_epochs: A fixed interval. For the second, pass `epoch` to `step`.
        per_decade: So many steps for each factor of ten; 3 gives 1, 2, 5, 10, 22, 46, 100 and so on.
        at_steps: These steps and no others, so step 0 and the last one only if they are listed.
        budget: The most work to spend on measuring, as a share of the training's, in `objective.passes`.
            With one of the above, it leaves out those steps that it cannot afford.
        total_steps: The run's length, if known. A budget then covers the first and last measurement too.
        examples_per_step: The examples behind one optimiser step, for the budget. By default, the first
            measuring batch's times `objective.accumulate`. Under DDP, those of one rank.
        distributed: Says that every rank has this monitor, on the same batches, and calls it at the same
            steps. They then divide the work, and all get the same metrics. Otherwise it never communicates.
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
    ) -> None:
        check_probes(probes)
        for name, count in (("total_steps", total_steps), ("examples_per_step", examples_per_step)):
            if count is not None:
                check_integer(name, count)
        self.objective, self.probes = objective, list(probes)
        self._schedule = Schedule(every_n_steps, every_n_epochs, per_decade, budget, at_steps)
        self._distributed = distributed
        self._total_steps, self._examples_per_step = total_steps, examples_per_step
        self._seen: int | None = None
        self._measured: int | None = None
        self._epoch, self._spent, self._affordable = 0, 0.0, 0.0

    @property
    def every_n_steps(self) -> int | None:
        return self._schedule.every_n_steps

    @every_n_steps.setter
    def every_n_steps(self, interval: int | None) -> None:
        self._schedule = replace(self._schedule, every_n_steps=interval)

    def step(self, step: int, *, last: bool = False, epoch: int | None = None) -> Metrics:
        """The metrics after `step` optimiser steps and `epoch` whole epochs, or {} when nothing is due.

        `last` makes it due, except under `at_steps`. A step that comes twice is measured once. A due step
        that the count jumps over is made up at once.
        """
        schedule = self._schedule
        if epoch is None and step > 0 and not last and schedule.every_n_epochs is not None:
            raise InputError(
                "every_n_epochs needs the number of finished epochs. Call step(step, epoch=...)."
            )
        epoch = self._epoch if epoch is None else epoch
        if self._seen is not None and step < self._seen:  # the count has started again
            self._seen = self._measured = None
            self._epoch, self._spent, self._affordable = epoch, 0.0, 0.0
        previous = step - 1 if self._seen is None else self._seen
        proposed = schedule.proposes(step, previous, epoch, self._epoch) and step >= self._affordable
        is_an_end = (last or step == 0) and schedule.at_steps is None
        due = (is_an_end or proposed) and step != self._measured
        is_new, self._seen, self._epoch = step != self._seen, step, epoch

        self.objective.step = step
        metrics = self._measure(step) if due else {}
        for probe in self.probes:
            if is_new and (observe := getattr(probe, "observe", None)):
                metrics |= _guarded(probe, step, partial(observe, self.objective, step))
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """The schedule's state and the probes', as tensors and plain data."""
        return {
            "seen": self._seen,
            "measured": self._measured,
            "epoch": self._epoch,
            "spent": self._spent,
            "affordable": self._affordable,
            "probes": [probe.state_dict() if hasattr(probe, "state_dict") else None for probe in self.probes],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seen, self._measured = state["seen"], state["measured"]
        # The rest is missing from older checkpoints.
        self._epoch = state.get("epoch", 0)
        self._spent, self._affordable = state.get("spent", 0.0), state.get("affordable", 0.0)
        for probe, saved in zip(self.probes, state.get("probes", ()), strict=False):
            if saved is not None and hasattr(probe, "load_state_dict"):
                probe.load_state_dict(saved)

    def _measure(self, step: int) -> Metrics:
        self._measured, together = step, self._distributed and world_size() > 1
        # Counted from zero, or its rounding would depend on the work before, which a resumed run lacks.
        counter = self.objective._evaluator
        before, counter.passes = counter.passes, 0.0
        try:
            metrics = run_probes(self.objective, self.probes, step, together)
        finally:
            cost, counter.passes = counter.passes, before + counter.passes
        if together:  # the others wait for the rank that has most to do
            cost = max(gathered(cost))
        self._spent += cost
        if (share := self._schedule.share(step, self._total_steps)) is not None:
            rate = share * self._passes_per_step()
            if not self._affordable and cost / rate > _NOTABLE_GAP:
                warnings.warn(
                    f"{', '.join(map(probe_name, self.probes))}: one measurement costs as much as "
                    f"{share * cost / rate:.0f} training steps, so a budget of {share:.2g} leaves at least "
                    f"{cost / rate:.0f} steps between two. For more, raise budget or set every_n_steps.",
                    stacklevel=3,
                )
            self._affordable = next_affordable_step(step, cost, self._spent, rate, self._total_steps)
        return metrics

    def _passes_per_step(self) -> int:
        try:
            sizes = self.objective.sizes
        except InputError:  # batches without a size count as one example each
            return self.objective.accumulate
        return self._examples_per_step or sizes[0] * self.objective.accumulate


def run_probes(objective: Objective, probes: Sequence[Probe], step: int, together: bool = False) -> Metrics:
    """All their metrics, with `failed/<probe>` and a warning for each that raises.

    With `together`, every rank must make this call.
    """

    def run(probe: Probe) -> Metrics:
        with objective.measuring():  # users' own probes get the same protection as ours
            return {name: None if v is None else float(v) for name, v in probe(objective).items()}

    metrics: Metrics = {}
    for probe in probes:
        call = partial(run, probe)
        if together:
            call = partial(measure_together, objective, call, _is_divisible(probe))
        found = _guarded(probe, step, call)
        if clashes := (found.keys() & metrics.keys()) - {_failure(probe)}:
            raise InputError(f"Two probes both give {min(clashes)!r}. Put them in separate monitors.")
        metrics |= found
    return metrics


def _is_divisible(probe: Probe) -> bool:
    """A user's probe must say so, as one that watches the passes through a hook would see only some."""
    source = getattr(type(probe).__call__, "__module__", "")
    return getattr(probe, "divisible", source.startswith("equidyn.probes."))


def _guarded(probe: Probe, step: int, call: Callable[[], Metrics | None]) -> Metrics:
    try:
        return call() or {}
    except Exception as error:
        message = f"{probe_name(probe)} failed at step {step}. {type(error).__name__}: {error}"
        warnings.warn(message, stacklevel=2)
        return {_failure(probe): 1.0}


def _failure(probe: Probe) -> str:
    return f"failed/{probe_name(probe)}"


def probe_name(probe: Probe) -> str:
    return getattr(probe, "__name__", type(probe).__name__)


def check_probes(probes: Sequence[Probe]) -> None:
    if not isinstance(probes, Sequence) or any(isinstance(p, type) or not callable(p) for p in probes):
        raise InputError("probes must be a list of probe objects, such as [probes.HessianSpectrum()].")
