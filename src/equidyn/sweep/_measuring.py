"""Measuring every run in a folder, each in a process of its own."""

import glob
import os
import shlex
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from equidyn.errors import InputError, MeasurementError
from equidyn.launch.process import exit_status
from equidyn.runs import CHECKPOINTS, LOGGED, META, read_json, read_metrics, read_settings
from equidyn.sweep._job import LOGS_DIR, Job, State, Status, working_on
from equidyn.sweep._launching import counts_text, listing, read_launcher, relay_warnings
from equidyn.sweep._local import LocalLauncher


def runs_below(folder: Path) -> list[Path]:
    """The runs at any depth in `folder`, through links too. There are none in a run's own folder."""
    if not folder.is_dir() or (folder / META).exists():
        return []
    found = sorted(glob.glob(f"**/{META}", root_dir=folder, recursive=True), reverse=True)  # noqa: PTH207
    return sorted({(run := (folder / meta).parent).resolve(): run for meta in found}.values())


def measure_runs(
    folder: Path,
    configure: Callable[[Mapping[str, Any]], dict[str, Any]],
    launcher_keys: Mapping[str, str],
    trust: bool,
) -> int:
    """Measure each checkpoint in `folder` that has not been measured with these settings.

    Args:
        configure: From a run's stored config to the one that it is measured with.
        launcher_keys: The typed `hydra/launcher` and `hydra.launcher.*`.
        trust: Whether the runs' configs may import code from outside equidyn.

    Returns:
        The exit status: 0 if all is measured, 1 if not, or 128 plus the signal that stopped it.
    """
    if not isinstance(launcher := read_launcher(launcher_keys), LocalLauncher):
        raise InputError(
            "measure runs on one machine. Leave out hydra/launcher; slurm/measure.sh submits it."
        )
    with tempfile.TemporaryDirectory() as outcomes:
        jobs = [
            _MeasuringJob(
                config | {"run_dir": str(run)},
                name=run.relative_to(folder).as_posix().replace("/", "__"),
                logs=folder / LOGS_DIR,
                outcome=Path(outcomes, str(number)),
                threads=launcher.threads,
                trust=trust,
            )
            for number, (run, config) in enumerate(_configs(folder, configure).items())
        ]
        try:
            (folder / LOGS_DIR).mkdir(exist_ok=True)
            for job in jobs:
                job.log.write_bytes(b"")
        except OSError as error:
            raise InputError(f"Cannot write in {folder}: {error.strerror}. Measure a copy.") from None
        ended = []

        def on_end(job: Job) -> None:
            ended.append(job)
            with suppress(OSError):  # a closed terminal must not keep the jobs from being stopped
                print(f"[{len(ended)}/{len(jobs)}] {job.status().state}: {job.folder.name}", file=sys.stderr)

        stop_signal = launcher.run(jobs, [], on_end)
        statuses: dict[Job, Status] = {job: job.status() for job in jobs}
        count = sum(job.measured() for job in jobs)
    relay_warnings(jobs)
    if failed := {job: status for job, status in statuses.items() if status.state == State.FAILED}:
        print(f"\n{listing(failed)}\nTheir logs are in {folder / LOGS_DIR}.")
    added = "" if stop_signal else f"Measured {count} more checkpoint{'s' * (count != 1)} of "
    print(f"\n{added}{counts_text(statuses)}.")
    is_complete = all(state == State.FINISHED for state, _ in statuses.values())
    if not is_complete:
        print("The same command goes on with the checkpoints that are left.")
    print(f"Compare the runs with: equidyn report {shlex.quote(str(folder))}")
    return 128 + stop_signal if stop_signal else int(not is_complete)


def _configs(
    folder: Path, configure: Callable[[Mapping[str, Any]], dict[str, Any]]
) -> dict[Path, dict[str, Any]]:
    """Of the runs that can be measured. Each is checked before any starts."""
    configs, left_out = {}, []
    for run in runs_below(folder):
        try:
            if any((run / CHECKPOINTS).glob("*.ckpt")) and LOGGED not in read_json(run / META):
                configs[run] = configure(read_settings(run)[0])
            else:
                left_out.append(run)
        except InputError as error:
            raise InputError(f"In the run {run}: {error} Nothing was measured.") from None
    if not configs:
        raise InputError(
            f"{folder} has no checkpoints of `equidyn train`. Name a folder whose runs have some."
        )
    if left_out:
        more = f", like {len(left_out) - 1} more" if len(left_out) > 1 else ""
        warnings.warn(
            f"{left_out[0]} has no checkpoints of `equidyn train`, and is left out{more}.", stacklevel=1
        )
    return configs


@dataclass(eq=False)
class _MeasuringJob(Job):
    """Measures one run. The run itself records what is done, so `outcome` lasts for one command only."""

    name: str = field(kw_only=True)
    logs: Path = field(kw_only=True)
    outcome: Path = field(kw_only=True)
    threads: int = field(kw_only=True)
    trust: bool = field(kw_only=True)

    @property
    def file(self) -> Path:
        """Holds the number of checkpoints that were measured, once none is left."""
        return self.outcome

    @property
    def log(self) -> Path:
        return self.logs / f"{self.name}.measure.log"

    def status(self) -> Status:
        if self._failure_file.exists():
            return Status(State.FAILED, self._failure_file.read_text("utf-8"))
        if self.file.exists():
            return Status(State.FINISHED)
        return Status(State.INTERRUPTED if self.log.stat().st_size else State.NOT_STARTED)

    def measured(self) -> int:
        return int(self.file.read_text("utf-8") or 0) if self.file.exists() else 0

    def saved_steps(self) -> float:
        """Grows with each checkpoint that is measured, by which a SLURM job earns another attempt."""
        return sum(file.stat().st_size for file in self.folder.glob("metrics.jsonl"))

    def main(self) -> Callable[[], None]:
        return partial(_run, self, Path.cwd())


def _run(job: _MeasuringJob, cwd: Path) -> None:
    os.chdir(cwd)
    sys.exit(exit_status(partial(_measure, job)))


def _measure(job: _MeasuringJob) -> None:
    with working_on(job, job.threads):
        from equidyn.training import measure_remaining

        count, numbers = measure_remaining(job.folder, job.config | {"run_dir": None}, job.trust)
        job.file.write_text(str(count), "utf-8")
        recorded = {metric for _, _, metric, _, number in read_metrics(job.folder) if number in numbers}
        if failed := sorted(metric for metric in recorded if metric.startswith("failed/")):
            raise MeasurementError(
                f"It records {', '.join(failed)}. To see why, and to try again, measure this run alone."
            )
