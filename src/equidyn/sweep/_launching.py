"""What grids and searches do with their jobs: check them, hand them to a launcher, and list their states."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from equidyn.config import validate
from equidyn.config.compose import read_value
from equidyn.config.limits import check_counts
from equidyn.config.yaml_files import put
from equidyn.errors import InputError, check_choice, check_integer, nearest
from equidyn.launch.process import quiet_lightning
from equidyn.sweep._job import JOBS_DIR, LOGS_DIR, Job, Status
from equidyn.sweep._local import LocalLauncher
from equidyn.sweep._slurm import SlurmLauncher, states_in_queue

Launcher = LocalLauncher | SlurmLauncher
Statuses = Mapping[Job, Status]

_MAX_RELAYED_WARNINGS = 10


def read_launcher(overrides: Mapping[str, str]) -> Launcher:
    """The launcher that `hydra/launcher` and `hydra.launcher.*` describe, by the names of Hydra's plugins."""
    name, slurm = overrides.get("hydra/launcher", "local"), SlurmLauncher.NAME
    check_choice("hydra/launcher", name, (*LocalLauncher.NAMES, slurm))
    known = SlurmLauncher.KEYS if name == slurm else LocalLauncher.KEYS
    counts = {*LocalLauncher.KEYS, *SlurmLauncher.COUNTS}
    settings: dict[str, Any] = {}
    for key in overrides.keys() - {"hydra/launcher"}:
        setting, text = key.removeprefix("hydra.launcher."), overrides[key]
        if setting.partition(".")[0] in set(SlurmLauncher.KEYS) - set(known):
            raise InputError(f"{key} is a setting of SLURM. Add hydra/launcher={slurm}, or leave it out.")
        if setting not in known and not setting.startswith("additional_parameters."):
            hint = nearest(key, ["hydra/launcher", *(f"hydra.launcher.{other}" for other in known)])
            raise InputError(f"Unknown key {key!r}.{hint} This launcher has: {', '.join(known)}.")
        is_plain_text = setting not in counts and not text.startswith(("[", "{", "'", '"'))
        if is_plain_text and ("," in text or ":" in text):
            put(settings, setting, text)  # SLURM's syntax, not Hydra's: a list of partitions, or gpu:2
        elif (value := read_value(key, text)) is not None and text:
            put(settings, setting, value)
    if settings.get("n_jobs") == -1:  # joblib's way to ask for the default
        del settings["n_jobs"]
    for key in settings.keys() & counts:
        check_integer(f"hydra.launcher.{key}", settings[key])
    check_counts(settings, "hydra.launcher.")
    if name == slurm:
        return SlurmLauncher(settings)
    n_jobs = settings.get("n_jobs", 1 if name == "basic" else None)
    return LocalLauncher(n_jobs, threads=settings.get("cpus_per_task", 1))


def statuses_of(jobs: Sequence[Job]) -> Statuses:
    # The files are read again after squeue has answered, so a job that ends meanwhile shows as ended.
    queue = states_in_queue([job for job in jobs if not job.is_final()])
    return {job: Status(queue[job]) if job in queue else job.status() for job in jobs}


def pending_jobs(statuses: Statuses) -> list[Job]:
    """The jobs to start, or to start again."""
    return [job for job, (state, _) in statuses.items() if not state.is_final and not state.is_active]


def check_pending(job: Job, launcher: Launcher) -> None:
    """Refuse one job that could not run."""
    from equidyn import training

    quiet_lightning()
    validate(job.config)
    launcher.check([job])
    training.check(job.config, elsewhere=isinstance(launcher, SlurmLauncher))


def check_jobs(statuses: Statuses, launcher: Launcher) -> None:
    """Refuse the sweep if one pending job could not run, or if the data of a finished one has changed."""
    pending = pending_jobs(statuses)
    final = [job for job, (state, _) in statuses.items() if state.is_final]
    if not pending and not final:
        return
    launcher.check(pending)
    from equidyn import training

    quiet_lightning()
    checked = set()
    for job in pending:
        try:
            validate(job.config)
            if job.lengthens:
                training.check_length(job.config)
            # Building the model is slow, and one seed stands for all.
            if (without_seed := repr(job.config | {"seed": None, "run_dir": None})) not in checked:
                training.check(job.config, elsewhere=isinstance(launcher, SlurmLauncher))
                checked.add(without_seed)
        except InputError as error:
            raise InputError(f"In the run {job.folder.name}: {error} No run was started.") from None
    training.check_unchanged((job.config, job.meta()) for job in final)  # the others compare as they resume

    threads = {job.meta().get("hardware", {}).get("threads") for job in statuses} - {None, launcher.threads}
    if threads and pending:
        warnings.warn(
            f"Earlier runs of this sweep had {min(threads)} threads and the rest get {launcher.threads}, "
            f"which changes rounding. For the same bits, set hydra.launcher.cpus_per_task={min(threads)}.",
            stacklevel=1,
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the sweep's folder, and keep other commands from launching in it."""
    lock = FileLock(folder / JOBS_DIR / "lock")
    try:
        for name in (JOBS_DIR, LOGS_DIR):
            (folder / name).mkdir(parents=True, exist_ok=True)
        with lock:
            yield
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Choose another run_dir.") from None


def submit(jobs: Sequence[Job], launcher: Launcher) -> None:
    """Write the job files afresh, and put the jobs in the launcher's queue. Call it under `locked`."""
    for job in jobs:
        job.slurm_id = None
        job.set_failure(None)
        job.save(launcher.threads)
    launcher.submit(jobs)


def relay_warnings(jobs: Collection[Job]) -> None:
    """Repeat the warnings in the jobs' logs, which few would read: a probe may have been left out."""
    jobs_by_warning: dict[str, list[Job]] = {}
    for job in jobs:
        lines = job.log.read_text("utf-8", errors="replace").splitlines() if job.log.exists() else []
        for text in dict.fromkeys(line.partition("warning: ")[2] for line in lines if "warning: " in line):
            jobs_by_warning.setdefault(text, []).append(job)
    for text, (first, *others) in list(jobs_by_warning.items())[:_MAX_RELAYED_WARNINGS]:
        more = f" and {len(others)} more" if others else ""
        warnings.warn(f"In {first.folder.name}{more}: {text}", stacklevel=1)
    if (omitted := len(jobs_by_warning) - _MAX_RELAYED_WARNINGS) > 0:
        warnings.warn(f"The logs have {omitted} other warnings.", stacklevel=1)


def listing(statuses: Statuses) -> str:
    return "\n".join(
        f"{state:<12} {job.folder.name}" + (f": {reason.splitlines()[0]}" if reason else "")
        for job, (state, reason) in statuses.items()
    )


def counts_text(statuses: Statuses) -> str:
    """Such as "3 runs (2 finished, 1 failed)"."""
    counts = Counter(state for state, _ in statuses.values())
    noun = "runs" if len(statuses) > 1 else "run"
    return f"{len(statuses)} {noun} ({', '.join(f'{count} {state}' for state, count in counts.items())})"
