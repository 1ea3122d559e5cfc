"""The order of work in a search (`hydra/sweeper=optuna`): draw a batch of trials, train them, score them.

The study records a trial before its job starts, and gets its score only once the whole batch has ended. So
after any interruption the open trials are the batch to finish, and their folders say what is left of it.
"""

import math
import shlex
import signal
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from optuna.distributions import FloatDistribution
from optuna.trial import FrozenTrial, TrialState

from equidyn.config import differences
from equidyn.errors import InputError, nearest
from equidyn.files import replace_text
from equidyn.launch import signals
from equidyn.runs import load_runs, read_metrics, read_settings
from equidyn.sweep._grid import format_label
from equidyn.sweep._job import (
    JOBS_DIR,
    LOGS_DIR,
    Job,
    State,
    Status,
    caught_signals,
    check_sweep_folder,
    labelled_job,
)
from equidyn.sweep._launching import (
    check_jobs,
    check_pending,
    locked,
    pending_jobs,
    read_launcher,
    relay_warnings,
    statuses_of,
    submit,
)
from equidyn.sweep._local import LocalLauncher
from equidyn.sweep._request import METRIC, Request
from equidyn.sweep._space import Point, Space
from equidyn.sweep._study import Settings, Study

RESULTS = "optimization_results.yaml"
_BEST = "_best"
_POLL_INTERVAL = 10.0  # seconds between two looks at a job that an earlier command has left running


def search(request: Request, dry_run: bool) -> int:
    """Train trials until the search's folder has `n_trials`, and print them all.

    Returns:
        The exit status: 0 once all trials have ended and one has a score, 1 if not, or 128 plus the signal
        that stopped the search. With `hydra.launcher.wait=false`, 0 also while a batch is in the queue.
    """
    found = _Search(request)
    found.check()
    if dry_run:
        print(*(f"{key}={text}" for key, text in found.space.written.items()), sep="\n")
        print(f"\n{found.describe()} in {found.folder}")
        return 0
    with _alone_in(found.folder):
        return found.run(Study(found.settings, found.space, found.folder))


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    with locked(folder):
        lock = FileLock(folder / JOBS_DIR / "search.lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"Another command is searching in {folder}. Wait for it, or stop it.") from None
    try:
        yield
    finally:
        lock.release()


@dataclass(eq=False)
class _Run:
    """The run at one point of the space. Trials that draw the same point share it.

    Attributes:
        job: None if the point's config was refused, which `status` then explains.
        values: The objectives, once it has finished and has them all.
    """

    job: Job | None
    status: Status
    values: list[float] | None = None


class _Search:
    def __init__(self, request: Request) -> None:
        self.settings, self.launcher = Settings(request.sweeper), read_launcher(request.launcher)
        self.space = Space(request, self.settings.custom, self.settings.is_grid)
        self.folder = request.folder or self.space.default_folder(request)
        self.n_trials: int = self.settings.n_trials
        if self.settings.is_grid:
            sizes = [len(getattr(values, "choices", ())) for values in self.space.distributions.values()]
            self.n_trials = min(self.n_trials, math.prod(sizes))
        self._runs: dict[str, _Run] = {}  # by point
        self._started: list[Job] = []

    def describe(self) -> str:
        """Such as "20 trials, 2 at a time, to minimize val/loss"."""
        settings = self.settings
        aims = " and ".join(map(" ".join, zip(settings.directions, settings.metrics, strict=True)))
        return f"{self.n_trials} trials, {settings.n_jobs} at a time, to {aims}"

    def check(self) -> None:
        """Refuse a space whose ends cannot be trained, unless failures are allowed and some of them can."""
        check_sweep_folder(self.folder)
        points, errors = list(self.space.extremes(self.settings.rehearse(self.space))), []
        for point in points:
            try:
                check_pending(labelled_job(self.space.config(point), self.folder, "trial"), self.launcher)
            except InputError as error:
                is_float = FloatDistribution in map(type, self.space.distributions.values())
                hint = " For those, write int(interval(8,64))." if is_float and "whole" in str(error) else ""
                errors.append(f"With {self._label(point, ' ')}: {error}{hint}")
            if errors and (self.settings.max_failure_rate == 0 or len(errors) == len(points)):
                raise InputError(f"{errors[0]} No run was started.")
        if errors:
            warnings.warn(f"Some trials may fail. {errors[0]}", stacklevel=1)

    def run(self, study: Study) -> int:
        """Finish the open batch, if there is one, and go on with new ones."""
        earlier = study.trials()
        self._check_earlier(earlier)
        ended = sum(trial.state.is_finished() for trial in earlier)
        print(f"Search {self.folder}: {self.describe()}; {ended} have ended", file=sys.stderr)
        obstacle = None
        with caught_signals() as caught:
            while not caught and not obstacle and (batch := self._next_batch(study)):
                self._train([self._run_of(trial) for trial in batch], caught)
                obstacle = None if caught else self._score(batch, study)
                self._write_results(study)
        relay_warnings(self._started)
        self._summarise(study, "The same command goes on from here." if caught else obstacle)
        if caught:
            return 128 + caught[0]
        if obstacle and not self.launcher.waits:
            return int(not any(run.status.state.is_active for run in self._runs.values()))
        return int(bool(obstacle) or not study.best())

    def _check_earlier(self, trials: Sequence[FrozenTrial]) -> None:
        """Scores from other settings or other data would not compare with the new ones."""
        runs = list(dict.fromkeys(map(self._run_of, trials)))
        jobs = [run.job for run in runs if run.job and run.job.meta()]
        for job in jobs:
            for change in differences(read_settings(job.folder)[0], job.config):
                raise InputError(
                    f"The trials in {self.folder} have other settings: {change}. Go on as the search began, "
                    "or choose another run_dir."
                )
        check_jobs({job: job.status() for job in jobs if job.is_final()}, self.launcher)
        self._refresh(runs)

    def _run_of(self, trial: FrozenTrial) -> _Run:
        """Call this in the trials' order, since a run is named after the first trial that drew its point."""
        if (point := repr(sorted(self.space.overrides(trial.params).items()))) not in self._runs:
            label = f"trial={trial.number},{self._label(trial.params, ',')}"
            try:
                job = labelled_job(self.space.config(trial.params), self.folder, label)
                run = _Run(job, Status(State.NOT_STARTED))
            except InputError as error:
                run = _Run(None, Status(State.FAILED, str(error)))
            self._runs[point] = run
        return self._runs[point]

    def _label(self, point: Point, separator: str) -> str:
        short = {
            key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in point.items()
        }
        return format_label(dict(sorted(self.space.overrides(short).items())), separator)

    def _next_batch(self, study: Study) -> list[FrozenTrial]:
        trials = study.trials()
        if all(trial.state.is_finished() for trial in trials):
            for _ in range(min(self.settings.n_jobs, self.n_trials - len(trials))):
                study.ask()
        return [trial for trial in study.trials() if trial.state == TrialState.RUNNING]

    def _refresh(self, runs: Sequence[_Run]) -> None:
        statuses = statuses_of([run.job for run in runs if run.job])
        for run in runs:
            run.status = statuses[run.job] if run.job else run.status

    def _train(self, batch: Sequence[_Run], caught: list[int]) -> None:
        """Start what is left of the batch, and wait for all of it. A signal is added to `caught`."""
        runs = list(dict.fromkeys(batch))
        with locked(self.folder), warnings.catch_warnings(action="ignore"):
            self._refresh(runs)
            statuses = {run.job: run.status for run in runs if run.job}
            pending = [job for job in pending_jobs(statuses) if self._can_start(job, runs)]
            if not caught:
                submit(pending, self.launcher)
        self._started += pending
        active = [job for job, status in statuses.items() if status.state.is_active]
        if not caught and (received := self.launcher.run(pending, active, lambda _: None)):
            caught.append(received)
        elif caught and isinstance(self.launcher, LocalLauncher) and caught[0] != signal.SIGHUP:
            signals.requeue(caught[0], has_trained=len(self._started) > len(pending))
        self._refresh(runs)
        while self.launcher.waits and not caught and any(run.status.state.is_active for run in runs):
            deadline = time.monotonic() + _POLL_INTERVAL
            while not caught and time.monotonic() < deadline:
                time.sleep(0.1)
            self._refresh(runs)

    def _can_start(self, job: Job, runs: Sequence[_Run]) -> bool:
        try:
            check_pending(job, self.launcher)
        except InputError as error:
            (run,) = (run for run in runs if run.job is job)
            run.job, run.status = None, Status(State.FAILED, str(error))
            return False
        return True

    def _score(self, batch: Sequence[FrozenTrial], study: Study) -> str | None:
        """End the batch's trials in the study. Returns what keeps the search from going on, if anything."""
        runs = [self._run_of(trial) for trial in batch]
        if any(run.status.state.is_active for run in runs):
            return "The same command scores these trials once they have ended, and submits the next ones."
        if not all(run.status.state.is_final or run.status.state == State.FAILED for run in runs):
            return "A trial was stopped from outside. The same command goes on with it."
        is_known = bool(study.metrics_so_far)
        for run in runs:
            self._read_values(run, is_known)
        failed = sum(run.values is None and run.status.state != State.DIVERGED for run in runs)
        if failed / len(runs) > self.settings.max_failure_rate:
            return (
                f"{failed} of a batch of {len(runs)} trials failed, and hydra.sweeper.max_failure_rate is "
                f"{self.settings.max_failure_rate}. The same command tries them again. To go on without "
                "them, raise that rate."
            )
        # The worst possible score teaches the sampler to avoid the region. It would ignore a failed trial.
        worst = [math.inf if word == "minimize" else -math.inf for word in self.settings.directions]
        for trial, run in zip(batch, runs, strict=True):
            study.tell(trial.number, worst if run.status.state == State.DIVERGED else run.values)
            with suppress(OSError):
                print(f"[{self._ended(study)}/{self.n_trials}] {self._line(trial, run)}", file=sys.stderr)
        return None

    def _ended(self, study: Study) -> int:
        return sum(trial.state.is_finished() for trial in study.trials())

    def _read_values(self, run: _Run, is_known: bool) -> None:
        """A run that has finished without a usable value counts as failed."""
        if run.job is None or run.status.state != State.FINISHED:
            return
        curves: dict[str, dict[int, float]] = {}
        for step, _, name, value, measurement in read_metrics(run.job.folder):
            if not measurement:
                curves.setdefault(name, {})[step] = value
        try:
            aims = zip(self.settings.metrics, self.settings.directions, strict=True)
            run.values = [_objective(run.job.folder, curves, *aim) for aim in aims]
        except _NoValue as error:
            if error.is_absent and not is_known and not any(name.startswith("failed/") for name in curves):
                raise InputError(
                    f"{error} Set {METRIC} to a metric of {run.job.folder}, or switch on its probe in "
                    "another run_dir. The trials so far are kept."
                ) from None
            run.status = Status(State.FAILED, str(error))

    def _write_results(self, study: Study) -> None:
        """In the plugin's format."""
        if not (best := study.best()):
            return
        solutions = [{"params": self.space.rounded(t.params), "values": list(t.values)} for t in best]
        results: dict[str, Any] = {"solutions": solutions}
        if len(self.settings.metrics) == 1:
            results = {"best_params": solutions[0]["params"], "best_value": best[0].value}
        text = yaml.safe_dump({"name": "optuna", **results}, sort_keys=False, allow_unicode=True)
        replace_text(self.folder / RESULTS, text)

    def _line(self, trial: FrozenTrial, run: _Run) -> str:
        values = run.values or (trial.values if trial.values and math.isfinite(trial.values[0]) else None)
        state, reason = run.status
        if trial.state == TrialState.FAIL and state != State.FAILED:
            state, reason = State.FAILED, f"It has no usable {' or '.join(self.settings.metrics)}."
        outcome = self._scores(values) if values else reason.partition("\n")[0]
        text = f"{state:<12} trial {trial.number}, {self._label(trial.params, ' ')}"
        return f"{text}: {outcome}" if outcome else text

    def _scores(self, values: Sequence[float]) -> str:
        return ", ".join(
            f"{name} {value:.5g}" for name, value in zip(self.settings.metrics, values, strict=True)
        )

    def _summarise(self, study: Study, obstacle: str | None) -> None:
        self._write_results(study)
        trials, best = study.trials(), study.best()
        print("", *(self._line(trial, self._run_of(trial)) for trial in trials), sep="\n")
        if any(run.job and run.status.state in (State.FAILED, State.DIVERGED) for run in self._runs.values()):
            print(f"The logs are in {self.folder / LOGS_DIR}.")
        print(f"\n{self._ended(study)} of {max(self.n_trials, len(trials))} trials have ended.")
        for trial in best:
            typed = shlex.join(f"{key}={text}" for key, text in self.space.overrides(trial.params).items())
            title = "Best" if len(self.settings.metrics) == 1 else "On the Pareto front"
            where = "" if any(trial.number == own.number for own in trials) else " of another folder"
            print(f"{title}: trial {trial.number}{where}, with {self._scores(trial.values)}: {typed}")
        if obstacle or not best:
            print(obstacle or "No trial has a score. Change the values to search, in another run_dir.")
        if best:
            print(f"Compare the runs with: equidyn report {shlex.quote(str(self.folder))}")
        print(f"Sweep: {self.folder}")


class _NoValue(Exception):
    def __init__(self, reason: str, is_absent: bool = False) -> None:
        super().__init__(reason)
        self.is_absent = is_absent


def _objective(folder: Path, curves: Mapping[str, Mapping[int, float]], metric: str, direction: str) -> float:
    """The last value of `metric` in a run's `curves`; or with the ending `_best`, the best over its steps."""
    name = metric if metric in curves else metric.removesuffix(_BEST)
    if name not in curves:
        raise _NoValue(f"The run did not record {name}.{nearest(name, curves)}", is_absent=True)
    curve, last = curves[name], max(curves[name])
    if name != metric and (values := [value for value in curve.values() if not math.isnan(value)]):
        return min(values) if direction == "minimize" else max(values)
    if math.isnan(curve[last]):
        rows = load_runs(folder)
        reason = rows["null_reason"][(rows["metric"] == name) & (rows["measurement"] == 0)].iloc[-1]
        raise _NoValue(f"{name} is null at step {last}. {reason}")
    for failure in (other for other in curves if other.startswith("failed/") and max(curves[other]) > last):
        raise _NoValue(f"The last {name} is from step {last}, and the run records {failure} after that.")
    return curve[last]
