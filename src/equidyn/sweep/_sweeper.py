"""The order of work in a sweep. Every config is checked before anything is written or started."""

import shlex
import sys
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from equidyn.errors import InputError, check_integer
from equidyn.sweep import _slurm as _slurm
from equidyn.sweep._grid import read_grid
from equidyn.sweep._job import (
    DIVERGED,
    FAILED,
    FINISHED,
    LOGS,
    QUEUED,
    RUNNING,
    TICKETS,
    Job,
    Launcher,
    compose_runs,
    plan_jobs,
    read_launcher,
)
from equidyn.sweep._local import run_here

States = list[tuple[Job, str, str]]  # each job, its state, and the reason if it ended badly


def sweep(arguments: Sequence[str], own_folders: Sequence[Path], dry_run: bool) -> int:
    """Returns 0 if every run has finished, 1 if not, or 128 plus the signal that stopped the sweep."""
    grid = read_grid(arguments, own_folders)
    launcher, runs = read_launcher(grid.launcher), compose_runs(grid)
    states = _states(plan_jobs(runs, grid.folder))
    _check(_unfinished(states), launcher)
    _check_data([job for job, state, _ in states if state in (FINISHED, DIVERGED)])
    _warn_of_threads(states, launcher)
    if dry_run:
        print(f"{_lines(states)}\n\n{_counts(states)} in {grid.folder}")
        return 0

    with _locked(grid.folder), warnings.catch_warnings(action="ignore"):
        jobs = plan_jobs(runs, grid.folder)  # another command may have got there during the checks
        states = _states(jobs)
        todo = _unfinished(states)
        print(f"Sweep {grid.folder}: {_counts(states)}", file=sys.stderr)
        for job in todo:
            job.slurm_id = None
            job.set_failure(None)
            job.write_ticket(launcher.threads)
        if launcher.is_slurm:
            _slurm.submit(todo, launcher)

    done = [job for job, state, _ in states if state in (FINISHED, DIVERGED)]
    queued = [job for job, state, _ in states if state in (QUEUED, RUNNING) and job.slurm_id]

    def ended(job: Job) -> None:
        done.append(job)
        with suppress(OSError):  # a closed terminal must not keep the jobs from being stopped and saved
            print(f"[{len(done)}/{len(jobs)}] {job.state()[0]}: {job.folder.name}", file=sys.stderr)

    stopped, waits = None, launcher.settings.get("wait", True)
    if not launcher.is_slurm and todo:
        stopped = run_here(todo, launcher, ended)
    elif launcher.is_slurm and waits:
        stopped = _slurm.follow([*queued, *todo], todo, ended)
    states = _states(jobs)
    _relay_warnings(todo)
    _summarise(states, grid.folder, with_metrics=stopped is None)
    if stopped:
        return 128 + stopped
    good = (FINISHED,) if waits else (FINISHED, QUEUED, RUNNING)
    return int(any(state not in good for _, state, _ in states))


def _states(jobs: Sequence[Job]) -> States:
    """SLURM is asked between two looks at the files, so that a job which ends meanwhile is seen to have."""
    open_jobs = [
        job for job in jobs if not ((meta := job.meta()).get("status") == FINISHED or meta.get("diverged"))
    ]
    queue = _slurm.in_queue(open_jobs)
    return [(job, queue[job.folder], "") if job.folder in queue else (job, *job.state()) for job in jobs]


def _unfinished(states: States) -> list[Job]:
    """A diverged run would diverge again. A failed one may have been short of memory, or of its data."""
    return [job for job, state, _ in states if state not in (FINISHED, DIVERGED, QUEUED, RUNNING)]


def _check(jobs: Sequence[Job], launcher: Launcher) -> None:
    if not jobs:
        return
    if launcher.is_slurm:
        _slurm.check_submission(jobs, launcher)
    from equidyn.launch.process import quiet_lightning
    from equidyn.training import check

    quiet_lightning()
    checked = set()
    for job in jobs:
        try:
            check_integer("seed", job.config["seed"], least=0, most=2**32 - 1)
            if (kind := repr(job.config | {"seed": None, "run_dir": None})) not in checked:
                check(job.config, elsewhere=launcher.is_slurm)
                checked.add(kind)
        except InputError as error:
            raise InputError(f"In the run {job.folder.name}: {error} No run was started.") from None


def _check_data(skipped: Sequence[Job]) -> None:
    """The other runs compare their data themselves, as they resume."""
    if skipped:
        from equidyn.launch.process import quiet_lightning
        from equidyn.training import check_unchanged

        quiet_lightning()
        check_unchanged((job.config, job.meta()) for job in skipped)


def _warn_of_threads(states: States, launcher: Launcher) -> None:
    used = {job.meta().get("hardware", {}).get("threads") for job, _, _ in states} - {None, launcher.threads}
    if used and _unfinished(states):
        warnings.warn(
            f"Earlier runs of this sweep had {min(used)} threads and the rest get {launcher.threads}, which "
            f"changes rounding. For the same bits, set hydra.launcher.cpus_per_task={min(used)}.",
            stacklevel=1,
        )


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / TICKETS / "lock")
    try:
        for name in (TICKETS, LOGS):
            (folder / name).mkdir(parents=True, exist_ok=True)
        with lock:
            yield
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Choose another run_dir.") from None


def _relay_warnings(jobs: Collection[Job], most: int = 10) -> None:
    """Nobody reads a hundred logs, and a probe that was left out says so only there."""
    where: dict[str, list[Job]] = {}
    for job in jobs:
        lines = job.log.read_text("utf-8", errors="replace").splitlines() if job.log.exists() else []
        for text in dict.fromkeys(line.partition("warning: ")[2] for line in lines if "warning: " in line):
            where.setdefault(text, []).append(job)
    for text, found in list(where.items())[:most]:
        others = f" and {len(found) - 1} more" if len(found) > 1 else ""
        warnings.warn(f"In {found[0].folder.name}{others}: {text}", stacklevel=1)
    if len(where) > most:
        warnings.warn(f"The logs have {len(where) - most} other warnings.", stacklevel=1)


def _summarise(states: States, folder: Path, with_metrics: bool) -> None:
    finished = [job.folder for job, state, _ in states if state == FINISHED]
    if finished and with_metrics:
        from equidyn.plots import Comparison, report_text
        from equidyn.runs._load import read_runs

        # With the runs that went wrong, so that a mean says how many it leaves out.
        begun = [job.folder for job, _, _ in states if job.meta()]
        try:
            print(f"\n{report_text(Comparison(read_runs(begun, keep_empty=True)))}")
        except InputError as error:
            warnings.warn(f"There is no table. {error}", stacklevel=1)
    if bad := [entry for entry in states if entry[1] in (DIVERGED, FAILED)]:
        print(f"\n{_lines(bad)}\nTheir logs are in {folder / LOGS}.")
    print(f"\n{_counts(states)}.")
    if _unfinished(states):
        print("The same command goes on with those that failed or have not ended.")
    if finished:
        print(f"Compare the runs with: equidyn report {shlex.quote(str(folder))}")
    print(f"Sweep: {folder}")


def _lines(states: States) -> str:
    return "\n".join(
        f"{state:<12} {job.folder.name}" + (f": {why.splitlines()[0]}" if why else "")
        for job, state, why in states
    )


def _counts(states: States) -> str:
    counts = ", ".join(f"{count} {state}" for state, count in Counter(s for _, s, _ in states).items())
    return f"{len(states)} run{'s' * (len(states) > 1)} ({counts})"
