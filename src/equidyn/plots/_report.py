"""The report: one self-contained HTML page, its figures as PNG and PDF, and its tables as CSV and LaTeX."""

import base64
import html
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from equidyn.errors import InputError
from equidyn.files import is_disk_full, replace_text, replacing
from equidyn.plots import _figures
from equidyn.plots._comparison import Comparison, Runs, centred_or_relative, compare
from equidyn.plots._irreps import irreps
from equidyn.plots._style import styled
from equidyn.plots._tables import (
    EXPLANATION,
    final_metrics,
    runs_csv,
    runs_left_out,
    summary_csv,
    summary_latex,
    summary_table,
    text_table,
)

# Each figure, a pattern for a metric that it needs, and its caption. A group in the pattern is its `area`.
_FIGURES: tuple[tuple[Callable[..., Figure], str, str], ...] = (
    (_figures.overview, ".*", "One line a run. A band is one standard error."),
    (_figures.loss, "(?:train|val)/.*", "A training value is the mean over the steps since the one before."),
    (
        _figures.tracked,
        r"(tracked\w*)/eig_1",
        "Full solves audit the tracker. No tracked point is converged.",
    ),
    (_figures.update, "update/(?:curvature|ratio)", "Along the step that the optimiser really took."),
    (
        _figures.curvature,
        r"(?!noise/|tracked)([^/]+?)(?:/eig_1|/trace|_batches/eig_1_mean)",
        "Rescaling a basis changes all but those in filter coordinates.",
    ),
    (_figures.density, "([^/]+)_density/low", "One line a run, smoothed by a Gaussian."),
    (_figures.batch_spectra, "([^/]+)_batches/eig_1_0", "One line a run: its batches' top eigenvalues."),
    (_figures.stability, "stability/.*", "Above its threshold, the optimiser is unstable on a quadratic."),
    (_figures.sharpness, "sharpness/.*", "Worst-case and adaptive sharpness are lower bounds."),
    (_figures.landscape, "landscape/.*", "The loss on the measuring set, around the weights."),
    (_figures.noise, "noise/.*", "A scale is in examples, and a bound where the gradient is lost in noise."),
    (_figures.equivariance, "equivariance/.*", "Strictly equivariant models lie at the level of rounding."),
    (_figures.angles, "equivariance/rotation_error_at_.*", "The floor is what interpolation alone causes."),
    (_figures.split, "([^/]+)/dimension_share", "Filter space, split by averaging over the group."),
    (
        irreps,
        r"(irreps\w*)/subgroup_order",
        "Where the irreps couple, these are not the Hessian's eigenvalues.",
    ),
)
_MEANS = (
    "A line is a mean over the seeds of finished runs, as far as all of them reach, and a band is its 95% "
    "interval. Thin lines are single runs outside the mean."
)
_BY_LAYER = {
    "norms": ("weight", "gradient", "update_relative"),
    "equivariance": ("error_relative", "rotation_error_relative", "lie_relative"),
    **dict.fromkeys(("hessian", "gauss_newton"), ("eig_1", "trace")),
    **dict.fromkeys(("split", "split_scaled"), ("weight_share", "gradient_share", "breaking_max")),
    **dict.fromkeys(("irreps", "irreps_scaled"), ("subgroup_order", "subgroup_next_distance")),
}


@dataclass(frozen=True)
class Section:
    """One figure of a report."""

    name: str  # of its files
    draw: Callable[[Runs], Figure]
    caption: str


def sections(metrics: Collection[str], has_seeds: bool = False) -> list[Section]:
    """The figures that a report has, for runs with these `metrics`."""
    found = []
    for figure, pattern, caption in _FIGURES:
        matches = filter(None, map(re.compile(pattern).fullmatch, metrics))
        for areas in sorted({match.groups() for match in matches}, key=lambda g: (g != ("hessian",), g)):
            others = (a.removeprefix("tracked_") for a in areas if a not in ("hessian", figure.__name__))
            name = "_".join([figure.__name__, *others])
            draw = partial(figure, area=areas[0]) if areas else figure
            found.append(Section(re.sub(r"[^\w.-]", "-", name), draw, caption))
    if has_seeds and found:
        found[0] = replace(found[0], caption=_MEANS)
        if any(re.fullmatch("test/(rmse|mae|accuracy)", name) for name in metrics):
            found.insert(1, Section("scores", _figures.scores, "Means over seeds, with their 95% intervals."))
    for area, quantities in _BY_LAYER.items():
        names = (f"{area}/{quantity}" for quantity in quantities)
        if shown := [name for name in names if _figures.layers_of(name, metrics)]:
            found.append(Section(f"layers_{area}", partial(_by_layer, shown), "One line a layer."))
    return found


def _by_layer(metrics: list[str], runs: Runs) -> Figure:
    runs = compare(runs)
    asked = (re.sub("^(equivariance/.*)_relative$", r"\1_centred", metric) for metric in metrics)
    return _figures.layers(runs, *(shown for metric in asked for shown in centred_or_relative(runs, metric)))


_MARK = '<meta name="generator" content="equidyn report">'
_EXPORTS = {"summary.csv": summary_csv, "runs.csv": runs_csv, "summary.tex": summary_latex}
_EXPORTS_MARK = f'<meta name="exports" content="{" ".join(_EXPORTS)}">'
_MARKS = f"{_MARK}\n{_EXPORTS_MARK}"
_UNFINISHED = "<p>This report is unfinished. Run <code>equidyn report</code> again.</p>"
_MAX_COLUMNS = 6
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
    """Write what `equidyn report` does: `report.html`, every figure that the runs allow, and the tables.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows.
        out: The folder to write into. An earlier report there is replaced, even an incomplete one.

    Returns:
        The path of `report.html`.

    Raises:
        InputError: If `out` cannot be written, or has a file of the same name that no report wrote.
    """
    runs, out = compare(runs), Path(out)
    page = out / "report.html"
    shown = sections(runs.metrics, runs.has_seeds)
    try:
        names = {section.name for section in shown}
        names |= _earlier_figures(page, names)
        out.mkdir(parents=True, exist_ok=True)
        # List the report's files first, so that a later report may replace them if this one is cut short.
        listing = "".join(f'<img alt="{name}" hidden>' for name in sorted(names))
        replace_text(page, _MARKS + _UNFINISHED + listing)
        for file in (*_files(out, names), *(out / name for name in _EXPORTS)):
            file.unlink(missing_ok=True)  # so that no file of the earlier runs survives a crash
        for name in (page.name, *_EXPORTS, *(file.name for file in _files(out, names))):
            for scratch in out.glob(f".{name}.*.part"):
                scratch.unlink(missing_ok=True)
        for name, export in _EXPORTS.items():
            replace_text(out / name, export(runs))
        figures = "\n".join(_save_figure(section, runs, out) for section in shown)
        replace_text(page, _PAGE.format(mark=_MARKS, tables=_tables(runs), figures=figures))
    except OSError as error:
        fix = "Make room and run this again, or choose" if is_disk_full(error) else "Choose"
        raise InputError(
            f"Cannot write into {out}: {error.strerror}. {fix} another folder for --out."
        ) from None
    return page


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
    head = _PAGE.partition("{mark}")[0] + _MARK
    return (
        head.startswith(page) or _MARKS.startswith(page) or (page.startswith(head) and "</html>" not in page)
    )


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
    return f"<div>{(table.T if table.shape[1] > _MAX_COLUMNS else table).to_html(border=0)}</div>"


def _files(out: Path, names: set[str]) -> list[Path]:
    return [out / f"{name}.{suffix}" for name in sorted(names) for suffix in ("png", "pdf")]


def _save_figure(section: Section, runs: Comparison, out: Path) -> str:
    name = section.name
    with styled():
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
