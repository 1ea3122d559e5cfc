"""The order of work in a sweep. Every config is checked before anything is written or started."""

import shlex
import sys
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from equidyn.config import validate
from equidyn.config.compose import read_value
from equidyn.config.limits import check_counts
from equidyn.config.yaml_files import put
from equidyn.errors import InputError, check_choice, check_integer, nearest
from equidyn.launch.process import quiet_lightning
from equidyn.runs import read_runs
from equidyn.sweep._grid import compose_runs, read_grid
from equidyn.sweep._job import JOBS_DIR, LOGS_DIR, Job, State, Status, plan_jobs
from equidyn.sweep._local import LocalLauncher
from equidyn.sweep._slurm import SlurmLauncher, states_in_queue

Launcher = LocalLauncher | SlurmLauncher
Statuses = Mapping[Job, Status]

_MAX_RELAYED_WARNINGS = 10


def sweep(arguments: Sequence[str], own_folders: Sequence[Path], dry_run: bool) -> int:
    """Train each run of a grid that has not finished yet, and print a table of them all.

    Args:
        arguments: Hydra overrides such as `seed=0,1`, and at most one sweep file.
        own_folders: The user's config folders.
        dry_run: Only check and list the runs.

    Returns:
        The exit status: 0 if every run has finished, 1 if not, or 128 plus the signal that stopped the sweep.
        With `hydra.launcher.wait=false`, a run in the queue counts as finished.
    """
    grid = read_grid(arguments, own_folders)
    launcher, runs = read_launcher(grid.launcher), compose_runs(grid)
    statuses = _statuses(plan_jobs(runs, grid.folder))
    _check(statuses, launcher)
    if dry_run:
        print(f"{_listing(statuses)}\n\n{_counts(statuses)} in {grid.folder}")
        return 0

    with _locked(grid.folder), warnings.catch_warnings(action="ignore"):
        jobs = plan_jobs(runs, grid.folder)  # again: another command may have started some during the checks
        statuses = _statuses(jobs)
        pending = _pending(statuses)
        print(f"Sweep {grid.folder}: {_counts(statuses)}", file=sys.stderr)
        for job in pending:
            job.slurm_id = None
            job.set_failure(None)
            job.save(launcher.threads)
        launcher.submit(pending)

    ended = [job for job in jobs if statuses[job].state.is_final]

    def on_end(job: Job) -> None:
        ended.append(job)
        with suppress(OSError):  # a closed terminal must not keep the jobs from being stopped and saved
            print(f"[{len(ended)}/{len(jobs)}] {job.status().state}: {job.folder.name}", file=sys.stderr)

    stop_signal = launcher.run(pending, [job for job in jobs if statuses[job].state.is_active], on_end)
    statuses = _statuses(jobs)
    _relay_warnings(pending)
    _summarise(statuses, grid.folder, with_metrics=stop_signal is None)
    if stop_signal:
        return 128 + stop_signal
    unfinished = [state for state, _ in statuses.values() if state != State.FINISHED]
    return int(any(launcher.waits or not state.is_active for state in unfinished))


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


def _statuses(jobs: Sequence[Job]) -> Statuses:
    # The files are read again after squeue has answered, so a job that ends meanwhile shows as ended.
    queue = states_in_queue([job for job in jobs if not job.is_final()])
    return {job: Status(queue[job]) if job in queue else job.status() for job in jobs}


def _pending(statuses: Statuses) -> list[Job]:
    """The jobs to start, or to start again."""
    return [job for job, (state, _) in statuses.items() if not state.is_final and not state.is_active]


def _check(statuses: Statuses, launcher: Launcher) -> None:
    """Refuse the sweep if one pending job could not run, or if the data of a finished one has changed."""
    pending = _pending(statuses)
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
def _locked(folder: Path) -> Iterator[None]:
    """Create the sweep's folder, and keep other commands from launching in it."""
    lock = FileLock(folder / JOBS_DIR / "lock")
    try:
        for name in (JOBS_DIR, LOGS_DIR):
            (folder / name).mkdir(parents=True, exist_ok=True)
        with lock:
            yield
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Choose another run_dir.") from None


def _relay_warnings(jobs: Collection[Job]) -> None:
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


def _summarise(statuses: Statuses, folder: Path, with_metrics: bool) -> None:
    any_finished = any(state == State.FINISHED for state, _ in statuses.values())
    if any_finished and with_metrics:
        from equidyn.plots import Comparison, report_text

        # With the runs that went wrong, so that a mean says how many it leaves out.
        started = [job.folder for job in statuses if job.meta()]
        try:
            print(f"\n{report_text(Comparison(read_runs(started, keep_empty=True)))}")
        except InputError as error:
            warnings.warn(f"There is no table. {error}", stacklevel=1)
    if failed := {job: s for job, s in statuses.items() if s.state in (State.DIVERGED, State.FAILED)}:
        print(f"\n{_listing(failed)}\nTheir logs are in {folder / LOGS_DIR}.")
    print(f"\n{_counts(statuses)}.")
    if _pending(statuses):
        print("The same command goes on with those that failed or have not ended.")
    if any_finished:
        print(f"Compare the runs with: equidyn report {shlex.quote(str(folder))}")
    print(f"Sweep: {folder}")


def _listing(statuses: Statuses) -> str:
    return "\n".join(
        f"{state:<12} {job.folder.name}" + (f": {reason.splitlines()[0]}" if reason else "")
        for job, (state, reason) in statuses.items()
    )


def _counts(statuses: Statuses) -> str:
    """Such as "3 runs (2 finished, 1 failed)"."""
    counts = Counter(state for state, _ in statuses.values())
    noun = "runs" if len(statuses) > 1 else "run"
    return f"{len(statuses)} {noun} ({', '.join(f'{count} {state}' for state, count in counts.items())})"
