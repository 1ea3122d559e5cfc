"""A job is one run of a sweep: its folder, its files, its state, and the process that trains it.

```
SWEEP/NAME/                  the run folder
SWEEP/logs/NAME.log          what the job printed
SWEEP/.sweep/NAME.yaml       the job file: config, SLURM id, thread count and working directory
SWEEP/.sweep/NAME.failure    why the last attempt failed
```
"""

import math
import os
import re
import signal
import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from equidyn.config import flatten, is_incidental
from equidyn.config.identity import before_dense_curves, in_effect
from equidyn.config.length import is_longer, length_of, with_length_of
from equidyn.errors import InputError, MeasurementError
from equidyn.files import replace_text
from equidyn.launch.process import exit_status, prepare_process
from equidyn.runs import CHECKPOINTS, META, is_held, read_json, read_settings, read_stored_yaml
from equidyn.sweep._grid import format_label, short_hash

JOBS_DIR, LOGS_DIR = ".sweep", "logs"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)

_MAX_NAME_BYTES = 120  # file systems allow 255, and scratch files add to it
_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_Identity = frozenset[tuple[str, Any]]


class State(StrEnum):
    """Where a job stands."""

    NOT_STARTED = "not started"
    QUEUED = "queued"
    RUNNING = "running"
    INTERRUPTED = "interrupted"
    TO_LENGTHEN = "to lengthen"
    FAILED = "failed"
    DIVERGED = "diverged"
    FINISHED = "finished"

    @property
    def is_final(self) -> bool:
        """Never started again. A diverged run would diverge again; a failed one may have lacked memory."""
        return self in (State.FINISHED, State.DIVERGED)

    @property
    def is_active(self) -> bool:
        """In the hands of SLURM or of a live process."""
        return self in (State.QUEUED, State.RUNNING)


class Status(NamedTuple):
    """A job's state, and the reason if it failed or diverged."""

    state: State
    reason: str = ""


@dataclass(eq=False)
class Job:
    """A resolved `config`, whose `run_dir` is in the sweep's folder, and its SLURM id once submitted.

    Attributes:
        lengthens: The folder held this run with an earlier end when the job was planned.
    """

    config: dict[str, Any]
    slurm_id: str | None = None
    lengthens: bool = False

    @property
    def folder(self) -> Path:
        """The run folder."""
        return Path(self.config["run_dir"])

    @property
    def file(self) -> Path:
        """The job file. It reserves the run's name, and tells the job's process what to train."""
        return self.folder.parent / JOBS_DIR / f"{self.folder.name}.yaml"

    @property
    def log(self) -> Path:
        """The job's stdout and stderr."""
        return self.folder.parent / LOGS_DIR / f"{self.folder.name}.log"

    @property
    def _failure_file(self) -> Path:
        return self.file.with_suffix(".failure")

    def save(self, threads: int) -> None:
        """Write the job file, for processes of `threads` threads in the current directory."""
        cwd = str(Path.cwd())
        content = {"config": self.config, "slurm_id": self.slurm_id, "threads": threads, "cwd": cwd}
        replace_text(self.file, yaml.dump(content, Dumper=_DUMPER, sort_keys=False))

    def main(self) -> Callable[[], None]:
        """What the job's process runs."""
        return partial(run_job, self.file)

    def set_failure(self, reason: str | None) -> None:
        """Record or clear a failure. A job may have no run folder yet, or die before it can write there."""
        if reason is None:
            self._failure_file.unlink(missing_ok=True)
        else:
            self._failure_file.write_text(reason, "utf-8", errors="replace")

    def meta(self) -> dict[str, Any]:
        """The run's meta.json. Empty if it is missing, or damaged, which training reports."""
        try:
            return read_json(self.folder / META)
        except InputError:
            return {}

    def status(self) -> Status:
        """As far as the files tell. Only SLURM knows whether a job is queued."""
        is_running, recorded = is_held(self.folder), self._recorded()  # in this order, for a run that ends
        if is_running and recorded.state != State.FINISHED:
            return Status(State.RUNNING)
        if not recorded.state.is_final and self._failure_file.exists():
            return Status(State.FAILED, self._failure_file.read_text("utf-8"))
        return recorded

    def is_final(self) -> bool:
        """Whether the run has finished or diverged. Unlike `status`, this never waits for the run's lock."""
        return self._recorded().state.is_final

    def _recorded(self) -> Status:
        meta = self.meta()
        error = str(meta.get("error", ""))
        if meta.get("status") == "finished":
            is_short = self.lengthens and is_longer(read_settings(self.folder)[0], self.config)
            return Status(State.TO_LENGTHEN if is_short else State.FINISHED)
        if meta.get("diverged"):
            return Status(State.DIVERGED, error.partition(": ")[2])
        if meta.get("status") == "failed":
            return Status(State.FAILED, error)
        return Status(State.INTERRUPTED if meta else State.NOT_STARTED)

    def saved_steps(self) -> float:
        """The step of the last checkpoint. Infinite once the job is final."""
        from equidyn.models import read_checkpoint

        if self.is_final():
            return math.inf
        try:
            return int(read_checkpoint(self.folder / CHECKPOINTS / "last.ckpt", lazy=True)["global_step"])
        except InputError:
            return 0


def job_files(folder: Path) -> list[Path]:
    """The job files of the sweep in `folder`. The stem of each is the name of its run folder."""
    return sorted((folder / JOBS_DIR).glob("*.yaml"))


# Giving each config its folder


def plan_jobs(runs: Sequence[tuple[str, dict[str, Any]]], folder: Path) -> list[Job]:
    """One job for each distinct config: the one that `folder` has for it, or a new one. Writes nothing.

    A run is recognised by its config, never by its folder's name, so a sweep may grow between commands.
    A config that says `resume=true` also takes the folder of the same run with an earlier end.

    Args:
        runs: Labels and configs, from `compose_runs`.
        folder: The sweep's folder.
    """
    check_sweep_folder(folder)
    flats = [flatten(config) for _, config in runs]
    swept = {key for flat in flats for key in flat if flat[key] != flats[0].get(key)}
    stored = _stored_jobs(folder)
    taken = {name: _identity(job.config, swept) for name, job in stored.items()}
    stored_names = defaultdict(list)
    for name, identity in taken.items():
        stored_names[identity].append(name)
    if older := {
        taken[name] for name, job in stored.items() if "auto_interval" not in job.config["callbacks"]
    }:
        formerly = [before_dense_curves(config) for _, config in runs]
        runs = [
            (label, former if _identity(former, swept) in older else config)
            for (label, config), former in zip(runs, formerly, strict=True)
        ]

    lengthened = _shorter_runs([config for _, config in runs], stored, swept, folder)
    for identity, name in lengthened.items():
        stored_names[identity].append(name)

    new_names: dict[_Identity, str] = {}
    jobs: dict[str, Job] = {}
    for (label, config), flat in zip(runs, flats, strict=True):
        identity = _identity(config, swept)
        if identity in stored_names:
            # Several match if an earlier command swept a key such as data_dir. Take the closest.
            name = min(
                stored_names[identity], key=lambda n: len(flat.items() - flatten(stored[n].config).items())
            )
        else:
            if identity not in new_names:
                new_names[identity] = _unused_name(label, identity, taken, folder)
            name = new_names[identity]
            taken[name] = identity
        slurm_id = stored[name].slurm_id if name in stored else None
        jobs[name] = Job(_placed(config, folder / name), slurm_id, lengthens=identity in lengthened)

    if len(jobs) < len(runs):
        warnings.warn(f"{len(runs) - len(jobs)} of the runs repeat another, and are left out.", stacklevel=1)
    if others := sorted(name for name in stored.keys() - jobs.keys() if (folder / name).is_dir()):
        warnings.warn(
            f"{folder} also holds {len(others)} runs with other settings, such as {others[0]}. "
            "They are left as they are, and a report of the folder includes them. If only their length "
            "differs, resume=true makes them longer instead.",
            stacklevel=1,
        )
    return list(jobs.values())


def check_sweep_folder(folder: Path) -> None:
    if folder.is_file() or (folder / META).exists():
        raise InputError(f"run_dir {folder} is a file or a single run. Choose a folder for the sweep's runs.")


def labelled_job(config: Mapping[str, Any], folder: Path, label: str) -> Job:
    """The job whose name in `folder` follows from `label` alone, with its SLURM id if it was submitted."""
    job = Job(_placed(config, folder / _shortened(_sanitised(label))))
    if job.file.exists():
        job.slurm_id = read_stored_yaml(job.file)["slurm_id"]
    return job


def _placed(config: Mapping[str, Any], run_dir: Path) -> dict[str, Any]:
    sweep = config["sweep"] or run_dir.parent.resolve().name
    return {**config, "run_dir": str(run_dir), "resume": True, "sweep": sweep}


def _shorter_runs(
    configs: Sequence[Mapping[str, Any]], stored: Mapping[str, Job], swept: Collection[str], folder: Path
) -> dict[_Identity, str]:
    """For each config that says `resume=true` and has no run: a shorter one that no other config wants."""
    wanted = {_identity(config, swept): config for config in configs if config["resume"]}
    identities = {name: _identity(job.config, swept) for name, job in stored.items()} if wanted else {}
    present, shorter = set(identities.values()), defaultdict(list)
    for name, job in stored.items():
        if wanted and identities[name] not in wanted and (folder / name / META).exists():
            shorter[_identity(with_length_of(job.config, {}), swept)].append(name)
    found = {}
    for identity, config in wanted.items():
        alike = [] if identity in present else shorter[_identity(with_length_of(config, {}), swept)]
        if names := [name for name in alike if is_longer(stored[name].config, config)]:
            found[identity] = max(
                names, key=lambda n: [x or -1 for x in length_of(stored[n].config).values()]
            )
            alike.remove(found[identity])
    return found


def _stored_jobs(folder: Path) -> dict[str, Job]:
    """By name, started ones first. A queued job has only a job file, and a run copied here has none."""
    jobs = {}
    for file in job_files(folder):
        content = read_stored_yaml(file)
        jobs[file.stem] = Job(content["config"], content["slurm_id"])
    for meta in sorted(folder.glob(f"*/{META}")):
        with suppress(InputError):  # a damaged run keeps its name, and training says what is wrong
            config = read_settings(meta.parent)[0]
            jobs.setdefault(meta.parent.name, Job(config)).config = config
    return dict(sorted(jobs.items(), key=lambda item: not (folder / item[0]).is_dir()))


def _identity(config: Mapping[str, Any], swept: Collection[str]) -> _Identity:
    """The keys and values that a resumed run must keep, and those that tell this sweep's runs apart."""
    flat = in_effect(config)
    if isinstance(devices := flat.get("trainer.devices"), tuple) and "trainer.devices" not in swept:
        flat["trainer.devices"] = len(devices)
    if flat.get("trainer.num_nodes") == 1:
        del flat["trainer.num_nodes"]
    kept = {"data.path", "data.labels", "trainer.devices", "trainer.num_nodes", *swept}
    return frozenset(
        (key, value)
        for key, value in flat.items()
        if value is not None and (key in kept or not is_incidental(key))
    )


def _unused_name(label: str, identity: _Identity, taken: Mapping[str, _Identity], folder: Path) -> str:
    name = _sanitised(label)
    if name in taken:  # add how this run differs from the one that has the name
        name = _sanitised(f"{label},{format_label(dict(sorted(identity - taken[name])))}".rstrip(","))
    if len(name.encode()) > _MAX_NAME_BYTES or name in taken or (folder / name).exists():
        name = f"{_shortened(name)},{short_hash(sorted(map(repr, identity)))}"
    return name


def _shortened(name: str) -> str:
    return name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")


def _sanitised(name: str) -> str:
    """Without the characters that a shell or a file system would act on."""
    return re.sub(r"[^\w.,=+-]+", "_", name)


# The job's process


def run_job(file: Path) -> None:
    """Train what a job file describes, and exit with the status that `equidyn train` would have."""
    content = read_stored_yaml(file)
    os.chdir(content["cwd"])
    os.environ.update(thread_variables(content["threads"]))
    sys.exit(exit_status(partial(_train, Job(content["config"]), content["threads"])))


def _train(job: Job, threads: int) -> None:
    with working_on(job, threads):
        from equidyn.training import train

        train(job.config)


@contextmanager
def working_on(job: Job, threads: int) -> Iterator[None]:
    """Set up the job's process, and record an error in the block as the job's failure."""
    try:
        import torch

        torch.set_num_threads(threads)
        prepare_process()
        job.set_failure(None)
        yield
    except Exception as error:
        expected = isinstance(error, InputError | MeasurementError)
        job.set_failure(str(error) if expected else f"{type(error).__name__}: {error}")
        raise


def thread_variables(threads: int) -> dict[str, str]:
    """The environment that limits OpenMP and BLAS to `threads`."""
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))


@contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Collect the stop signals in a list, for a launcher to act on. Ignored ones, as under nohup, stay so."""
    caught: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in STOP_SIGNALS
        if in_main_thread and signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
