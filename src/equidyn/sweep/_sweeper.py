"""The order of work in a sweep. Every config is checked before anything is written or started."""

import shlex
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from equidyn.errors import InputError, check_choice
from equidyn.runs import read_runs
from equidyn.sweep._grid import Grid, compose_runs, expand_grid
from equidyn.sweep._job import LOGS_DIR, Job, State, plan_jobs
from equidyn.sweep._launching import (
    Statuses,
    check_jobs,
    counts_text,
    listing,
    locked,
    pending_jobs,
    read_launcher,
    relay_warnings,
    statuses_of,
    submit,
)
from equidyn.sweep._request import Request, read_request


def sweep(arguments: Sequence[str], own_folders: Sequence[Path], dry_run: bool) -> int:
    """Train each run of a grid that has not finished yet, and print a table of them all.

    With `hydra/sweeper=optuna` the runs are the trials of a search.

    Args:
        arguments: Hydra overrides such as `seed=0,1`, and at most one sweep file.
        own_folders: The user's config folders.
        dry_run: Only check and list the runs.

    Returns:
        The exit status: 0 if every run has finished, 1 if not, or 128 plus the signal that stopped the sweep.
        With `hydra.launcher.wait=false`, a run in the queue counts as finished.
    """
    request = read_request(arguments, own_folders)
    check_choice("hydra/sweeper", name := request.sweeper.get("hydra/sweeper", "basic"), ("basic", "optuna"))
    return _search(request, dry_run) if name == "optuna" else _sweep_grid(expand_grid(request), dry_run)


def _search(request: Request, dry_run: bool) -> int:
    if find_spec("optuna") is None:
        raise InputError('hydra/sweeper=optuna needs Optuna. In the checkout, run: pip install ".[optuna]"')
    from equidyn.sweep._search import search

    return search(request, dry_run)


def _sweep_grid(grid: Grid, dry_run: bool) -> int:
    launcher, runs = read_launcher(grid.launcher), compose_runs(grid)
    statuses = statuses_of(plan_jobs(runs, grid.folder))
    check_jobs(statuses, launcher)
    if dry_run:
        print(f"{listing(statuses)}\n\n{counts_text(statuses)} in {grid.folder}")
        return 0

    with locked(grid.folder), warnings.catch_warnings(action="ignore"):
        jobs = plan_jobs(runs, grid.folder)  # again: another command may have started some during the checks
        statuses = statuses_of(jobs)
        pending = pending_jobs(statuses)
        print(f"Sweep {grid.folder}: {counts_text(statuses)}", file=sys.stderr)
        submit(pending, launcher)

    ended = [job for job in jobs if statuses[job].state.is_final]

    def on_end(job: Job) -> None:
        ended.append(job)
        with suppress(OSError):  # a closed terminal must not keep the jobs from being stopped and saved
            print(f"[{len(ended)}/{len(jobs)}] {job.status().state}: {job.folder.name}", file=sys.stderr)

    stop_signal = launcher.run(pending, [job for job in jobs if statuses[job].state.is_active], on_end)
    statuses = statuses_of(jobs)
    relay_warnings(pending)
    _summarise(statuses, grid.folder, with_metrics=stop_signal is None)
    if stop_signal:
        return 128 + stop_signal
    unfinished = [state for state, _ in statuses.values() if state != State.FINISHED]
    return int(any(launcher.waits or not state.is_active for state in unfinished))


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
        print(f"\n{listing(failed)}\nTheir logs are in {folder / LOGS_DIR}.")
    print(f"\n{counts_text(statuses)}.")
    if pending_jobs(statuses):
        print("The same command goes on with those that failed or have not ended.")
    if any_finished:
        print(f"Compare the runs with: equidyn report {shlex.quote(str(folder))}")
    print(f"Sweep: {folder}")
