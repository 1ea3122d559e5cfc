"""`equidyn report`."""

from collections.abc import Sequence
from pathlib import Path


def report(paths: Sequence[str], out: Path) -> None:
    from equidyn.plots._comparison import Comparison
    from equidyn.plots._report import report_text, write_report
    from equidyn.runs._load import read_runs

    runs = Comparison(read_runs(paths, keep_empty=True))
    page = write_report(runs, out)
    print(f"{report_text(runs)}\n\nReport: {page}")
