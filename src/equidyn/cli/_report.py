"""`equidyn report`."""

import warnings
from collections.abc import Sequence
from pathlib import Path


def report(paths: Sequence[str], out: Path) -> None:
    from equidyn.plots import Comparison, report_text, write_report
    from equidyn.runs._load import read_runs

    runs = Comparison(read_runs(paths, keep_empty=True))
    page = write_report(runs, out)
    print(f"{report_text(runs)}\n\nReport: {page}")
    _warn_of_jobs_without_runs({Path(row["run"]).resolve() for row in runs.settings.values()}, paths)


def _warn_of_jobs_without_runs(runs: set[Path], paths: Sequence[str]) -> None:
    """A job that waits in the queue, or failed before its run began, has only its ticket."""
    from equidyn.sweep._job import TICKETS

    roots = [Path(path).expanduser().resolve() for path in paths]
    for sweep in sorted({run.parent for run in runs}):
        jobs = [ticket.stem for ticket in sorted((sweep / TICKETS).glob("*.yaml"))]
        absent = [job for job in jobs if (sweep / job).resolve() not in runs]
        if absent and any(map(sweep.is_relative_to, roots)):
            warnings.warn(
                f"{len(absent)} of the {len(jobs)} jobs in {sweep} have no run, such as {absent[0]}. "
                "The report does not count them. Run the sweep again to see why, and to finish it.",
                stacklevel=1,
            )
