"""Writing the report: its page, its figures as PNG and PDF, and its tables as CSV and LaTeX."""

import html
import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from equidyn.errors import InputError
from equidyn.files import is_disk_full, replace_text, replacing
from equidyn.plots._comparison import Comparison, Runs, compare
from equidyn.plots._figures import plain_panel
from equidyn.plots._meanings import meaning
from equidyn.plots._page import Part, render_page
from equidyn.plots._predictions import folders_without_samples
from equidyn.plots._sections import Section, prediction_sections, sections
from equidyn.plots._style import styled
from equidyn.plots._tables import (
    EXPLANATION,
    NULL_TITLE,
    final_metrics,
    headlines,
    null_notes,
    runs_csv,
    runs_left_out,
    single_valued,
    summary_csv,
    summary_latex,
    summary_table,
    text_table,
    with_null_notes,
)

_MARK = '<meta name="generator" content="equidyn report">'
_EXPORTS = {"summary.csv": summary_csv, "runs.csv": runs_csv, "summary.tex": summary_latex}
_EXPORTS_MARK = f'<meta name="exports" content="{" ".join(_EXPORTS)}">'
_MARKS = f"{_MARK}\n{_EXPORTS_MARK}"
_UNFINISHED = "<p>This report is unfinished. Run <code>equidyn report</code> again.</p>"
_MAX_COLUMNS = 6
_HEAD = '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'  # as in report.html.j2
_OTHERS = "The scalars that no figure above shows."


def write_report(runs: Runs, out: str | Path) -> Path:
    """Write what `equidyn report` does: `report.html`, every figure that the runs allow, and the tables.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows.
        out: The folder to write into. An earlier report there is replaced, even an incomplete one.

    Returns:
        The path of `report.html`.

    Raises:
        InputError: If `out` cannot be written, or has a file of the same name that no report wrote.
    """
    runs, out = compare(runs), Path(out).expanduser()
    page = out / "report.html"
    shown = sections(runs.metrics, runs.has_seeds)
    shown[1:1] = prediction_sections(runs)
    try:
        names = {section.name for section in shown}
        names |= _earlier_figures(page, names)
        out.mkdir(parents=True, exist_ok=True)
        # List the report's files first, so that a later report may replace them if this one is cut short.
        replace_text(page, _MARKS + _UNFINISHED + _listing(names))
        for file in (*_files(out, names), *(out / name for name in _EXPORTS)):
            file.unlink(missing_ok=True)  # so that no file of the earlier runs survives a crash
        for name in (page.name, *_EXPORTS, *(file.name for file in _files(out, names))):
            for scratch in out.glob(f".{name}.*.part"):
                scratch.unlink(missing_ok=True)
        for name, export in _EXPORTS.items():
            replace_text(out / name, export(runs))
        parts = [_save_figure(section, runs, out) for section in shown]
        if note := missing_predictions(runs):
            parts.insert(1, Part("missing", "Missing predictions", note))
        marks = f"{_MARKS}\n<template>{_listing(section.name for section in shown)}</template>"
        replace_text(
            page,
            render_page(runs, [*parts, *_other_charts(runs, parts)], _tables(runs) + _nulls(runs), marks),
        )
    except OSError as error:
        fix = "Make room and run this again, or choose" if is_disk_full(error) else "Choose"
        raise InputError(
            f"Cannot write into {out}: {error.strerror}. {fix} another folder for --out."
        ) from None
    return page


def _listing(names: Iterable[str]) -> str:
    return "".join(f'<img alt="{name}" hidden>' for name in sorted(names))


def _earlier_figures(page: Path, names: set[str]) -> set[str]:
    """The names of an earlier report's figures. Raises if writing `names` would replace any other file."""
    out, earlier = page.parent, page.read_text("utf-8", "replace") if page.is_file() else ""
    ours = set(re.findall(r'<img alt="([\w.-]+)"', earlier)) if _MARK in earlier else set()
    if page.is_file() and _is_truncated(earlier):  # then it cannot list its files
        return ours
    new = _files(out, names - ours)
    new += [] if _EXPORTS_MARK in earlier else [out / name for name in _EXPORTS]
    for file in filter(Path.exists, new if _MARK in earlier else [page, *new]):
        raise InputError(f"{file} exists and is not from a report. Choose another folder for --out.")
    return ours


def _is_truncated(page: str) -> bool:
    """Whether this is only the start of a report's page, as a copy or a write that was cut short leaves."""
    head = _HEAD + _MARK
    return (
        head.startswith(page)
        or _MARKS.startswith(page)
        or (page.startswith(head) and not page.rstrip().endswith("</html>"))
    )


def report_text(runs: Comparison) -> str:
    """The report's first tables, for a terminal."""
    notes = null_notes(runs, headlines(runs))
    if not runs.has_seeds:
        return with_null_notes(text_table(final_metrics(runs)), notes)
    parts = [text_table(summary_table(runs)), with_null_notes(EXPLANATION, notes)]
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


def _nulls(runs: Comparison) -> str:
    items = "".join(f"<li>{html.escape(note)}</li>" for note in null_notes(runs, single_valued(runs)))
    return items and f"\n<h3>{NULL_TITLE}</h3>\n<ul>{items}</ul>"


def _as_html(table: pd.DataFrame) -> str:
    return f"<div class=table>{(table.T if table.shape[1] > _MAX_COLUMNS else table).to_html(border=0)}</div>"


def _files(out: Path, names: set[str]) -> list[Path]:
    return [out / f"{name}.{suffix}" for name in sorted(names) for suffix in ("png", "pdf")]


def _save_figure(section: Section, runs: Comparison, out: Path) -> Part:
    name = section.name
    with styled():
        figure = section.draw(runs)
        with replacing(out / f"{name}.png") as scratch:
            figure.savefig(scratch, format="png")
        figure.set_layout_engine("none")  # laying it out is most of the work, and is done
        with replacing(out / f"{name}.pdf") as scratch:
            figure.savefig(scratch, format="pdf", metadata={"CreationDate": None})
    panels = getattr(figure, "curves", ())
    return Part(name, section.title, section.caption, panels, out / f"{name}.png", section.is_folded)


def _other_charts(runs: Comparison, parts: Iterable[Part]) -> list[Part]:
    """Every scalar that has no chart yet, except those of ours that are single values, as a test's are."""
    panels = [panel for part in parts for panel in part.panels]
    shown = {name for panel in panels for name, _ in (*panel.audits, panel.reference or ("", ""))}
    shown |= {panel.metric for panel in panels}

    def is_curve(name: str) -> bool:
        return any(name in r.metrics and len(r.steps_of(name)) > 1 for r in runs.records.values())

    names = [
        name for name in single_valued(runs) if name not in shown and (not meaning(name) or is_curve(name))
    ]
    return [Part("others", "Other metrics", _OTHERS, [*map(plain_panel, names)])] if names else []


def missing_predictions(runs: Comparison) -> str:
    """A sentence on the runs that could show a prediction and have stored none, or an empty string."""
    if not (folders := folders_without_samples(runs)):
        return ""
    return (
        f"No prediction is stored in {folders[0]}{f' and {len(folders) - 1} more' if folders[1:] else ''}. "
        "equidyn report --predict makes it from the run's checkpoint and data."
    )
