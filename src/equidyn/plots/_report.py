"""One self-contained HTML page, and beside it its figures as PNG and PDF and its tables as CSV and LaTeX."""

import base64
import html
import re
from pathlib import Path

import matplotlib as mpl
import pandas as pd

from equidyn.errors import InputError
from equidyn.plots._comparison import Comparison, Runs, compare
from equidyn.plots._exports import runs_csv, summary_csv, summary_latex
from equidyn.plots._sections import Section, sections
from equidyn.plots._style import RC
from equidyn.plots._summary import EXPLANATION, runs_left_out, summary_table
from equidyn.plots._table import final_metrics, text_table

_MARK = '<meta name="generator" content="equidyn report">'
_EXPORTS = {"summary.csv": summary_csv, "runs.csv": runs_csv, "summary.tex": summary_latex}
_EXPORTS_MARK = f'<meta name="exports" content="{" ".join(_EXPORTS)}">'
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

    An earlier report there is replaced. Other files of the same names are refused.
    """
    runs, out = compare(runs), Path(out)
    page, marks = out / "report.html", f"{_MARK}\n{_EXPORTS_MARK}"
    shown = sections(runs.metrics, runs.has_seeds)
    try:
        earlier = page.read_text("utf-8", "replace") if page.is_file() else ""
        ours = set(re.findall(r'<img alt="([\w.-]+)"', earlier)) if _MARK in earlier else set()
        new = _files(out, {section.name for section in shown} - ours)
        new += [] if _EXPORTS_MARK in earlier else [out / name for name in _EXPORTS]
        for file in filter(Path.exists, new if _MARK in earlier else [page, *new]):
            raise InputError(f"{file} exists and is not from a report. Choose another folder for --out.")
        out.mkdir(parents=True, exist_ok=True)
        for file in _files(out, ours):
            file.unlink(missing_ok=True)  # a figure of other runs must not pass for one of these
        # So that a report cut short can be replaced too.
        page.write_text(marks + "".join(f'<img alt="{section.name}">' for section in shown), "utf-8")
        for name, export in _EXPORTS.items():
            (out / name).write_text(export(runs), "utf-8", newline="")
        figures = "\n".join(_save_figure(section, runs, out) for section in shown)
        page.write_text(_PAGE.format(mark=marks, tables=_tables(runs), figures=figures), "utf-8")
    except OSError as error:
        raise InputError(
            f"Cannot write into {out}: {error.strerror}. Choose another folder for --out."
        ) from None
    return page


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
        figure.savefig(out / f"{name}.png")
        figure.set_layout_engine("none")  # laying it out is most of the work, and is done
        figure.savefig(out / f"{name}.pdf", metadata={"CreationDate": None})
    image = base64.b64encode((out / f"{name}.png").read_bytes()).decode()
    return (
        f"<h2>{name.replace('_', ' ').capitalize()}</h2>\n"
        f'<figure><img alt="{name}" src="data:image/png;base64,{image}">'
        f"<figcaption>{html.escape(section.caption)}</figcaption></figure>"
    )
