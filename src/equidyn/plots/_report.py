"""One self-contained HTML page, and beside it its figures as PNG and PDF and its tables as CSV and LaTeX."""

import base64
import html
import re
from pathlib import Path

import matplotlib as mpl
import pandas as pd

from equidyn.errors import InputError
from equidyn.files import is_disk_full, replacing
from equidyn.plots._comparison import Comparison, Runs, compare
from equidyn.plots._exports import runs_csv, summary_csv, summary_latex
from equidyn.plots._sections import Section, sections
from equidyn.plots._style import RC
from equidyn.plots._summary import EXPLANATION, runs_left_out, summary_table
from equidyn.plots._table import final_metrics, text_table

_MARK = '<meta name="generator" content="equidyn report">'
_EXPORTS = {"summary.csv": summary_csv, "runs.csv": runs_csv, "summary.tex": summary_latex}
_EXPORTS_MARK = f'<meta name="exports" content="{" ".join(_EXPORTS)}">'
_MARKS = f"{_MARK}\n{_EXPORTS_MARK}"
_UNFINISHED = "<p>This report is unfinished. Run <code>equidyn report</code> again.</p>"
_MOST_COLUMNS = 6
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
{mark}
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>equidyn report</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; }}
img {{ width: 100%; }}
figure {{ margin: 0; }}
figcaption {{ color: #555; }}
div {{ overflow-x: auto; }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums; }}
th, td {{ padding: .15rem .8rem; border-bottom: 1px solid #ddd; text-align: right; }}
td {{ white-space: nowrap; }}
tbody th {{ text-align: left; font-weight: normal; }}
</style>
<h1>equidyn report</h1>
<h2>Final metrics</h2>
{tables}
{figures}
</html>
"""


def write_report(runs: Runs, out: str | Path) -> Path:
    """Write `report.html`, the figures and the tables into the folder `out`, and return the page's path.

    An earlier report there is replaced, also one that was cut short. Other files of these names are refused.
    """
    runs, out = compare(runs), Path(out)
    page = out / "report.html"
    shown = sections(runs.metrics, runs.has_seeds)
    try:
        names = {section.name for section in shown}
        names |= _earlier_figures(page, names)
        out.mkdir(parents=True, exist_ok=True)
        # At every moment the page names all files that are the report's, so that the next may replace them.
        _write(page, _MARKS + _UNFINISHED + "".join(f'<img alt="{name}" hidden>' for name in sorted(names)))
        for file in (*_files(out, names), *(out / name for name in _EXPORTS)):
            file.unlink(missing_ok=True)  # a file on other runs must not pass for one on these
        for name in (page.name, *_EXPORTS, *(file.name for file in _files(out, names))):
            for scratch in out.glob(f".{name}.*.part"):
                scratch.unlink(missing_ok=True)
        for name, export in _EXPORTS.items():
            _write(out / name, export(runs))
        figures = "\n".join(_save_figure(section, runs, out) for section in shown)
        _write(page, _PAGE.format(mark=_MARKS, tables=_tables(runs), figures=figures))
    except OSError as error:
        fix = "Make room and run this again, or choose" if is_disk_full(error) else "Choose"
        raise InputError(
            f"Cannot write into {out}: {error.strerror}. {fix} another folder for --out."
        ) from None
    return page


def _earlier_figures(page: Path, names: set[str]) -> set[str]:
    """Those of the report that is there. Refuses to go on if a file in the way of `names` is not of it."""
    out, earlier = page.parent, page.read_text("utf-8", "replace") if page.is_file() else ""
    ours = set(re.findall(r'<img alt="([\w.-]+)"', earlier)) if _MARK in earlier else set()
    if page.is_file() and _is_torn(earlier):  # then it cannot list its files
        return ours
    new = _files(out, names - ours)
    new += [] if _EXPORTS_MARK in earlier else [out / name for name in _EXPORTS]
    for file in filter(Path.exists, new if _MARK in earlier else [page, *new]):
        raise InputError(f"{file} exists and is not from a report. Choose another folder for --out.")
    return ours


def _is_torn(page: str) -> bool:
    """Whether this is only the start of a report's page, as a copy or a write that was cut short leaves."""
    head = _PAGE.partition("{mark}")[0] + _MARK
    return (
        head.startswith(page) or _MARKS.startswith(page) or (page.startswith(head) and "</html>" not in page)
    )


def _write(file: Path, text: str) -> None:
    with replacing(file) as scratch:
        scratch.write_text(text, "utf-8", newline="")


def report_text(runs: Comparison) -> str:
    """The report's first tables, for a terminal."""
    if not runs.has_seeds:
        return text_table(final_metrics(runs))
    parts = [text_table(summary_table(runs)), EXPLANATION]
    if len(left_out := runs_left_out(runs)):
        parts.append(f"Left out:\n{left_out.to_string()}")
    return "\n\n".join(parts)


def _tables(runs: Comparison) -> str:
    each = _as_html(final_metrics(runs))
    if not runs.has_seeds:
        return each
    parts = [f"<p>{html.escape(EXPLANATION)}</p>", _as_html(summary_table(runs))]
    if len(left_out := runs_left_out(runs)):
        parts += ["<h3>Left out of the means</h3>", _as_html(left_out)]
    return "\n".join([*parts, f"<details><summary>Each run, ± its standard error</summary>{each}</details>"])


def _as_html(table: pd.DataFrame) -> str:
    return f"<div>{(table.T if table.shape[1] > _MOST_COLUMNS else table).to_html(border=0)}</div>"


def _files(out: Path, names: set[str]) -> list[Path]:
    return [out / f"{name}.{suffix}" for name in sorted(names) for suffix in ("png", "pdf")]


def _save_figure(section: Section, runs: Comparison, out: Path) -> str:
    name = section.name
    with mpl.rc_context(RC):
        figure = section.draw(runs)
        with replacing(out / f"{name}.png") as scratch:
            figure.savefig(scratch, format="png")
        figure.set_layout_engine("none")  # laying it out is most of the work, and is done
        with replacing(out / f"{name}.pdf") as scratch:
            figure.savefig(scratch, format="pdf", metadata={"CreationDate": None})
    image = base64.b64encode((out / f"{name}.png").read_bytes()).decode()
    return (
        f"<h2>{name.replace('_', ' ').capitalize()}</h2>\n"
        f'<figure><img alt="{name}" src="data:image/png;base64,{image}">'
        f"<figcaption>{html.escape(section.caption)}</figcaption></figure>"
    )
