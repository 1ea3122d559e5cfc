"""One self-contained HTML page, with its figures beside it as PNG and PDF."""

import base64
from pathlib import Path

import matplotlib as mpl
import pandas as pd

from equidyn.errors import InputError
from equidyn.plots import _figures
from equidyn.plots._style import RC
from equidyn.plots._table import final_metrics

# Each figure, the metrics that it needs, and its caption.
_SECTIONS = (
    (_figures.overview, "", "One line a run. A band is one standard error."),
    (_figures.loss, ("train/", "val/"), "A training value is the mean over the steps since the one before."),
    (
        _figures.curvature,
        "hessian/",
        "In each model's own parameters, so rescaling a basis would change them.",
    ),
    (_figures.sharpness, "sharpness/", "Worst-case and adaptive sharpness are lower bounds."),
    (
        _figures.noise,
        "noise/",
        "The scale is in examples. It is a bound where the gradient is lost in noise.",
    ),
    (_figures.equivariance, "equivariance/", "Strictly equivariant models lie at the level of rounding."),
)
_MARK = '<meta name="generator" content="equidyn report">'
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
<div>{table}</div>
{figures}
</html>
"""


def write_report(runs: pd.DataFrame, out: str | Path) -> Path:
    """Write `report.html` and the figures into the folder `out`, and return the page's path.

    An earlier report there is replaced. Other files of the same names are refused.
    """
    out = Path(out)
    page = out / "report.html"
    table = final_metrics(runs)
    files = [out / f"{figure.__name__}.{suffix}" for figure, _, _ in _SECTIONS for suffix in ("png", "pdf")]
    try:
        if not (page.is_file() and _MARK.encode() in page.read_bytes()):
            for file in filter(Path.exists, [page, *files]):
                raise InputError(f"{file} exists and is not from a report. Choose another folder for --out.")
        out.mkdir(parents=True, exist_ok=True)
        page.write_text(_MARK, "utf-8")  # so that a report cut short can be replaced too
        for file in files:
            file.unlink(missing_ok=True)  # a figure of other runs must not pass for one of these
        figures = "\n".join(_save_figures(runs, out))
        page.write_text(_PAGE.format(mark=_MARK, table=table.to_html(border=0), figures=figures), "utf-8")
    except OSError as error:
        raise InputError(
            f"Cannot write into {out}: {error.strerror}. Choose another folder for --out."
        ) from None
    return page


def _save_figures(runs: pd.DataFrame, out: Path) -> list[str]:
    metrics = set(runs["metric"])
    sections = []
    for make_figure, prefix, caption in _SECTIONS:
        if not any(metric.startswith(prefix) for metric in metrics):
            continue
        name = make_figure.__name__
        with mpl.rc_context(RC):
            figure = make_figure(runs)
            figure.savefig(out / f"{name}.png")
            figure.savefig(out / f"{name}.pdf", metadata={"CreationDate": None})
        image = base64.b64encode((out / f"{name}.png").read_bytes()).decode()
        sections.append(
            f'<h2>{name.capitalize()}</h2>\n<figure><img alt="{name}" src="data:image/png;base64,{image}">'
            f"<figcaption>{caption}</figcaption></figure>"
        )
    return sections
