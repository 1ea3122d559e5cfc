"""One run of a sweep: its files, its state, and the process that trains it."""

import math
import os
import re
import signal
import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from equidyn.config.compose import Composer, read_value
from equidyn.config.identity import completed
from equidyn.config.limits import check_counts
from equidyn.config.yaml_files import put
from equidyn.errors import InputError, MeasurementError, check_choice, check_integer, check_number, nearest
from equidyn.files import replacing
from equidyn.launch.process import exit_status, keep_freed_memory, quiet_lightning
from equidyn.runs import META, flatten, is_held, is_incidental, read_settings
from equidyn.runs._folder import read_mapping, read_stored_yaml
from equidyn.sweep._grid import Grid, digest

TICKETS, LOGS = ".sweep", "logs"
FINISHED, DIVERGED, FAILED, INTERRUPTED = "finished", "diverged", "failed", "interrupted"
RUNNING, QUEUED, NOT_STARTED = "running", "queued", "not started"
_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


@dataclass
class Job:
    """Its ticket, a YAML file, keeps its name for it, and tells its process what to do."""

    config: dict[str, Any]
    slurm_id: str | None = None

    @property
    def folder(self) -> Path:
        return Path(self.config["run_dir"])

    @property
    def ticket(self) -> Path:
        return self.folder.parent / TICKETS / f"{self.folder.name}.yaml"

    @property
    def log(self) -> Path:
        return self.folder.parent / LOGS / f"{self.folder.name}.log"

    @property
    def _failure(self) -> Path:
        """A job may fail before it has a run folder, or be killed before it can mark it."""
        return self.ticket.with_suffix(".failure")

    def write_ticket(self, threads: int) -> None:
        content = {
            "config": self.config,
            "slurm_id": self.slurm_id,
            "threads": threads,
            "cwd": str(Path.cwd()),
        }
        with replacing(self.ticket) as scratch:
            scratch.write_text(yaml.dump(content, Dumper=_DUMPER, sort_keys=False), "utf-8")

    def set_failure(self, reason: str | None) -> None:
        if reason is None:
            self._failure.unlink(missing_ok=True)
        else:
            self._failure.write_text(reason, "utf-8", errors="replace")

    def meta(self) -> dict[str, Any]:
        try:
            return read_mapping(self.folder / META)
        except InputError:  # if it is there but damaged, training says so
            return {}

    def state(self) -> tuple[str, str]:
        """As far as the files tell, and the reason if it ended badly."""
        held, meta = is_held(self.folder), self.meta()  # in this order, for a run that is just ending
        if meta.get("status") == FINISHED:
            return FINISHED, ""
        if held:
            return RUNNING, ""
        if meta.get("diverged"):
            return DIVERGED, str(meta.get("error", "")).partition(": ")[2]
        if self._failure.exists():
            return FAILED, self._failure.read_text("utf-8")
        if meta.get("status") == FAILED:
            return FAILED, str(meta.get("error", ""))
        return INTERRUPTED if meta else NOT_STARTED, ""

    def progress(self) -> float:
        """The steps that it has saved. Infinite once it will never be started again."""
        from equidyn.models import read_checkpoint

        if self.state()[0] in (FINISHED, DIVERGED):
            return math.inf
        try:
            return int(read_checkpoint(self.folder / "checkpoints" / "last.ckpt", lazy=True)["global_step"])
        except InputError:
            return 0


def read_ticket(path: Path) -> dict[str, Any]:
    return read_stored_yaml(path)


def run(ticket: Path) -> int:
    """Train in this process, which is the job's own."""
    content = read_ticket(ticket)
    os.chdir(content["cwd"])
    os.environ.update(thread_variables(content["threads"]))
    return exit_status(partial(_train, Job(content["config"]), content["threads"]))


def thread_variables(threads: int) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))


def _train(job: Job, threads: int) -> None:
    try:
        import torch

        from equidyn.training import train

        torch.set_num_threads(threads)
        keep_freed_memory()
        quiet_lightning()
        job.set_failure(None)
        train(job.config)
    except Exception as error:
        expected = isinstance(error, InputError | MeasurementError)
        job.set_failure(str(error) if expected else f"{type(error).__name__}: {error}")
        raise


if __name__ == "__main__":
    sys.exit(run(Path(sys.argv[1])))


_LONGEST_NAME = 120  # bytes; file systems allow 255, and scratch files add to it


def compose_runs(grid: Grid) -> list[tuple[str, dict[str, Any]]]:
    """Each run's label, which holds the values that set it apart, and its config."""
    composer = Composer(grid.own_folders)
    keys = dict.fromkeys(key for run in grid.runs for key in run)
    swept = [key for key in keys if len({run.get(key) for run in grid.runs}) > 1]
    runs = []
    for run in grid.runs:
        try:
            config = composer.resolve(run)
        except InputError as error:
            if not swept:
                raise
            values = " ".join(f"{key}={run[key]}" for key in swept if key in run)
            raise InputError(f"In the run {values}: {error}") from None
        if "resume" in run and not config["resume"]:
            raise InputError("A sweep always resumes. To start afresh, choose another run_dir.")
        if config["run_dir"] is not None:
            warnings.warn("A sweep ignores the run_dir of config files. Type its own.", stacklevel=1)
        shown = {"model": config["model"]["name"]} | {key: run[key] for key in swept if key in run}
        shown.pop("seed", None)
        runs.append((_label(shown | {"seed": config["seed"]}), config))
    return runs


def plan_jobs(runs: Sequence[tuple[str, dict[str, Any]]], folder: Path) -> list[Job]:
    """One job for each distinct config: the one that `folder` has for it, or a new one. Writes nothing."""
    if folder.is_file() or (folder / META).exists():
        raise InputError(f"run_dir {folder} is a file or a single run. Choose a folder for the sweep's runs.")
    flats = [flatten(config) for _, config in runs]
    swept = {key for flat in flats for key in flat if flat[key] != flats[0].get(key)}
    earlier = _earlier_jobs(folder)
    taken = {name: _identity(job.config, swept) for name, job in earlier.items()}
    alike = defaultdict(list)
    for name, identity in taken.items():
        alike[identity].append(name)
    names = {}

    jobs: dict[str, Job] = {}
    for label, config in runs:
        identity = _identity(config, swept)
        if identity in alike:  # several, if an earlier command swept a key that makes no other run here
            items = flatten(config).items()
            names[identity] = min(
                alike[identity], key=lambda name: len(items - flatten(earlier[name].config).items())
            )
        elif identity not in names:
            names[identity] = _free_name(label, identity, taken, folder)
            taken[names[identity]] = identity
        name = names[identity]
        placed = {
            "run_dir": str(folder / name),
            "resume": True,
            "sweep": config["sweep"] or folder.resolve().name,
        }
        jobs[name] = Job(config | placed, earlier[name].slurm_id if name in earlier else None)

    if len(jobs) < len(runs):
        warnings.warn(f"{len(runs) - len(jobs)} of the runs repeat another, and are left out.", stacklevel=1)
    begun = {name for name in earlier if (folder / name).is_dir()}
    if others := sorted(begun - jobs.keys()):
        warnings.warn(
            f"{folder} also holds {len(others)} runs with other settings, such as {others[0]}. "
            "They are left as they are, and a report of the folder includes them.",
            stacklevel=1,
        )
    return list(jobs.values())


def _earlier_jobs(folder: Path) -> dict[str, Job]:
    """By name. A job that waits in the queue has only its ticket, and a run that was copied here has none."""
    jobs = {}
    for ticket in sorted((folder / TICKETS).glob("*.yaml")):
        content = read_ticket(ticket)
        jobs[ticket.stem] = Job(content["config"], content["slurm_id"])
    for meta in sorted(folder.glob(f"*/{META}")):
        with suppress(InputError):  # a damaged run keeps its name, and training says what is wrong
            config = read_settings(meta.parent)[0]
            jobs.setdefault(meta.parent.name, Job(config)).config = config
    return dict(sorted(jobs.items(), key=lambda item: not (folder / item[0]).is_dir()))


def _identity(config: Mapping[str, Any], swept: Collection[str]) -> frozenset[tuple[str, Any]]:
    """What a resumed run must keep, and what tells this sweep's runs apart."""
    flat = completed(config)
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


def _free_name(
    label: str, identity: frozenset[Any], taken: Mapping[str, frozenset[Any]], folder: Path
) -> str:
    def is_free(name: str) -> bool:
        return name not in taken and not (folder / name).exists()

    name, mark = _safe(label), digest(sorted(map(repr, identity)))
    if name in taken:  # say how this run differs from the one that came first
        name = _safe(f"{label},{_label(dict(sorted(identity - taken[name])))}".rstrip(","))
    if len(name.encode()) > _LONGEST_NAME or not is_free(name):
        name = f"{name.encode()[:_LONGEST_NAME].decode(errors='ignore')},{mark}"
    return name


def _label(values: Mapping[str, Any]) -> str:
    return ",".join(f"{key}={value}" for key, value in values.items())


def _safe(name: str) -> str:
    """Without the signs that a shell or a file system would act on."""
    return re.sub(r"[^\w.,=+-]+", "_", name)


STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


@contextmanager
def caught_signals() -> Iterator[list[int]]:
    """A list that grows by each of them. Those that are being ignored, as under nohup, stay so."""
    caught: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    before = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in STOPPING
        if in_main and signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


SLURM = "submitit_slurm"
_LOCAL = ("local", "joblib", "submitit_local", "basic")  # all one, but that `basic` runs one job at a time
_LOCAL_KEYS = ("n_jobs", "cpus_per_task")
_COUNTS = ("cpus_per_task", "cpus_per_gpu", "nodes", "tasks_per_node", "array_parallelism", "timeout_min")
_SLURM_KEYS = (
    *_COUNTS,
    *("partition", "account", "qos", "constraint", "exclude", "nodelist", "exclusive", "dependency"),
    *("gres", "gpus_per_node", "gpus_per_task", "mem_gb", "mem_per_cpu", "mem_per_gpu"),
    *("name", "comment", "mail_type", "mail_user", "signal_delay_s", "max_num_timeout", "wait"),
    *("setup", "srun_args", "additional_parameters"),
)
_SLURM_DEFAULTS = {"timeout_min": 60, "signal_delay_s": 120, "wait": True}
_START_UP = 60  # seconds in which a job should get as far as listening for signals


@dataclass(frozen=True)
class Launcher:
    """`threads` is for each process. It is never worked out from the machine, since it changes the bits."""

    is_slurm: bool
    threads: int
    settings: dict[str, Any]


def read_launcher(typed: Mapping[str, str]) -> Launcher:
    name = typed.get("hydra/launcher", "local")
    check_choice("hydra/launcher", name, (*_LOCAL, SLURM))
    known = _SLURM_KEYS if name == SLURM else _LOCAL_KEYS
    settings: dict[str, Any] = {}
    for key in typed.keys() - {"hydra/launcher"}:
        inner = key.removeprefix("hydra.launcher.")
        if inner.partition(".")[0] in _SLURM_KEYS and inner.partition(".")[0] not in known:
            raise InputError(f"{key} is a setting of SLURM. Add hydra/launcher={SLURM}, or leave it out.")
        if inner not in known and not inner.startswith("additional_parameters."):
            hint = nearest(key, ["hydra/launcher", *(f"hydra.launcher.{name}" for name in known)])
            raise InputError(f"Unknown key {key!r}.{hint} This launcher has: {', '.join(known)}.")
        is_text = inner not in (*_COUNTS, "n_jobs") and not typed[key].startswith(("[", "{"))
        if is_text and any(sign in typed[key] for sign in ",:") and typed[key][0] not in "'\"":
            put(settings, inner, typed[key])  # a list of partitions, or gpu:2
        elif (value := read_value(key, typed[key])) is not None and typed[key]:
            put(settings, inner, value)
    if settings.get("n_jobs") == -1:  # joblib's way to ask for the default
        del settings["n_jobs"]
    for key in settings.keys() & {*_COUNTS, "n_jobs"}:
        check_integer(f"hydra.launcher.{key}", settings[key])
    check_counts(settings, "hydra.launcher.")
    if name == SLURM:
        settings = _SLURM_DEFAULTS | settings
        _check_slurm(settings)
    elif name == "basic":
        settings.setdefault("n_jobs", 1)
    return Launcher(name == SLURM, settings.get("cpus_per_task", settings.get("cpus_per_gpu", 1)), settings)


def _check_slurm(settings: dict[str, Any]) -> None:
    check_integer("hydra.launcher.signal_delay_s", settings["signal_delay_s"])
    check_number("hydra.launcher.mem_gb", settings.get("mem_gb", 1))
    kinds = {"wait": bool, "setup": list, "srun_args": list, "additional_parameters": dict}
    examples = {bool: "true or false", list: "a list, such as ['a b',c]", dict: "a mapping, such as {nice:9}"}
    for key, kind in kinds.items():
        if not isinstance(settings.get(key, kind()), kind):
            raise InputError(f"hydra.launcher.{key} is {settings[key]!r}. Set it to {examples[kind]}.")
    # SLURM may send the signal up to a minute early.
    if 60 * settings["timeout_min"] < settings["signal_delay_s"] + 60 + _START_UP:
        raise InputError(
            f"Jobs of {settings['timeout_min']} minutes would be told to stop before they have begun: "
            f"signal_delay_s is {settings['signal_delay_s']}. Raise hydra.launcher.timeout_min."
        )
    if settings.pop("max_num_timeout", None) is not None:
        warnings.warn(
            "hydra.launcher.max_num_timeout has no effect: a run is requeued until it ends.", stacklevel=1
        )
