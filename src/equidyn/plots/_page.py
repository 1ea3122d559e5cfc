"""The report's page: `report.html.j2`, filled with the tables, pictures, and charts that Plotly draws."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2
from PIL import Image

from equidyn.plots._charts import chart_data
from equidyn.plots._comparison import Comparison
from equidyn.plots._meanings import meaning
from equidyn.plots._strokes import Panel
from equidyn.plots._style import line_styles
from equidyn.plots._tables import single_valued

_MAX_BYTES = 18_000_000
_PICTURE_SIZE = (1400, 16000)  # pixels, at most
_DATA = "<!--data-->"  # users' text cannot read like this once it is escaped
_OWN = "Logged by your own code."


@dataclass(frozen=True)
class Part:
    """One section of the page. It shows its `panels` as charts, or if it has none, its `picture`."""

    name: str
    title: str
    caption: str
    panels: Sequence[Panel] = ()
    picture: Path | None = None  # the figure's PNG file, beside which is its PDF
    is_folded: bool = False


def render_page(runs: Comparison, parts: Sequence[Part], tables: str, marks: str) -> str:
    """The whole page, which needs no other file. `tables` and `marks` are HTML, and all else is text."""
    from plotly.offline import get_plotlyjs  # only now, since training's tables need none of it

    panels = {panel.metric: panel for part in reversed(parts) for panel in part.panels}
    here = files(__package__)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = environment.from_string(here.joinpath("report.html.j2").read_text("utf-8")).render(
        marks=marks,
        tables=tables,
        parts=parts,
        run_count=len({row["run"] for row in runs.settings.values()}),
        group_count=len(runs.groups),
        chart_numbers={metric: number for number, metric in enumerate(panels)},
        meanings={name: meaning(name) or _OWN for name in (*single_valued(runs), *panels)},
        as_address=_as_address,
        data=_DATA,
        plotly=get_plotlyjs(),
        script=here.joinpath("report.js").read_text("utf-8"),
    )
    data = chart_data(runs, panels, line_styles(runs.described), _MAX_BYTES - len(page.encode()))
    return page.replace(_DATA, data, 1)


def _as_address(picture: Path) -> str:
    with Image.open(picture) as image:
        image.thumbnail(_PICTURE_SIZE)
        image.save(content := io.BytesIO(), "webp", quality=90, method=1)
    return f"data:image/webp;base64,{base64.b64encode(content.getvalue()).decode()}"
