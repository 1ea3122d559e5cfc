"""Redraw those of the study's stored figures and tables that are stale.

    python scripts/draw_study.py [--all]

The notebooks in experiments/ say what is drawn. Beside each figure's PNG and PDF, a JSON file records what
the figure shows (its data, texts, colours and axes) and the SHA-256 of those two files. A figure is stale if
its notebook would draw something else, or if either file is not the recorded one. No pixels are compared, so
fonts and Matplotlib's version do not matter. The tests make the same check.
"""

import argparse
import hashlib
import json
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import matplotlib.style
import nbformat
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.text import Annotation, Text
from matplotlib.ticker import FixedLocator

from equidyn import study

EXPERIMENTS = Path(__file__).resolve().parents[1] / "experiments"
DIGITS = 6  # that are stored of each number
TOLERANCE = 2e-5  # relative: above the rounding to those digits, and far below a pixel

Content = dict[str, dict[str, Any]]
"""For each element of a figure, its properties. Arrays hold numbers; all else must match exactly."""


def run_notebook(notebook: Path) -> dict[Path, Figure | pd.DataFrame]:
    """What the notebook saves, by its path without a suffix. Nothing is rendered or written."""
    saved = {}

    def save(made: Figure | pd.DataFrame, path: str) -> None:
        saved[notebook.parent / path] = made

    def streamplot(axes: Axes, *field: np.ndarray, **style: Any) -> None:
        """How Matplotlib traces streamlines depends on its version, so keep the field that it is given."""
        trace_streamlines(axes, *field, **style).lines.velocity_field = field

    trace_streamlines: Any = Axes.streamplot
    cells = [cell.source for cell in nbformat.read(notebook, as_version=4).cells if cell.cell_type == "code"]
    code = "\n".join(cells).replace("%matplotlib inline", "")
    with (
        chdir(notebook.parent),
        matplotlib.style.context("default"),  # and not the user's matplotlibrc
        patch.object(study, "save", save),
        patch.object(Axes, "streamplot", streamplot),
    ):
        exec(compile(code, notebook, "exec"), {})
    return saved


def content(figure: Figure) -> Content:
    """What a figure shows, without anything that depends on fonts or on the layout."""
    found: Content = {"figure": {"title": _words(figure.get_suptitle()), "width": figure.get_figwidth()}}
    for legend in figure.legends:
        for number, (text, handle) in enumerate(zip(legend.texts, legend.legend_handles, strict=True), 1):
            found[f"legend, entry {number}"] = {"text": _words(text.get_text())} | _style(handle)
    for number, axes in enumerate(figure.axes, 1):
        found |= {f"panel {number}, {name}": properties for name, properties in _panel(axes)}
    return found


def _words(text: str) -> str:
    """Where a text is wrapped depends on its font. A line may also end after a hyphen."""
    return text.replace("-\n", "-").replace("\n", " ")


def _panel(axes: Axes) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "title", {"text": _words("".join(axes.get_title(side) for side in ("left", "center", "right")))}
    for name, axis in (("x axis", axes.xaxis), ("y axis", axes.yaxis)):
        properties: dict[str, Any] = {"label": _words(axis.get_label_text()), "scale": axis.get_scale()}
        if isinstance(axis.get_major_locator(), FixedLocator):  # Matplotlib chooses all other ticks
            labels = [label.get_text() for label in axis.get_ticklabels()]
            properties |= {"ticks": np.array(axis.get_ticklocs(), float), "tick labels": labels}
        yield name, properties | {"limits": np.array(axis.get_view_interval())}
    if axes.get_label() == "<colorbar>":
        return
    bars = [bar for bar in axes.patches if isinstance(bar, Rectangle)]  # the others are streamlines' arrows
    artists = [*axes.lines, *axes.collections, *bars, *axes.images, *axes.texts]
    for number, artist in enumerate(filter(Artist.get_visible, artists), 1):
        yield f"element {number}", _data(artist) | _style(artist)


def _data(artist: Any) -> dict[str, Any]:
    if isinstance(artist, Line2D):
        return {"x": np.array(artist.get_xdata(), float), "y": np.array(artist.get_ydata(), float)}
    if isinstance(artist, PolyCollection):
        corners = np.concatenate([np.empty((0, 2)), *(path.vertices for path in artist.get_paths())])
        band = pd.Series(corners[:, 1]).groupby(corners[:, 0])
        return {"x": band.min().index.to_numpy(), "low": band.min().to_numpy(), "high": band.max().to_numpy()}
    if isinstance(artist, Rectangle):
        return {"corners": artist.get_bbox().get_points()}
    if isinstance(artist, AxesImage):
        place = {"extent": np.array(artist.get_extent(), float), "origin": artist.origin}
        colours = {"colour map": artist.get_cmap().name, "colour limits": np.array(artist.get_clim(), float)}
        return {"values": np.array(artist.get_array()), **place, **colours}
    if isinstance(artist, Text):
        arrow = {"arrow to": np.array(artist.xy, float)} if isinstance(artist, Annotation) else {}
        return {"text": artist.get_text(), "position": np.array(artist.get_position(), float), **arrow}
    if hasattr(artist, "velocity_field"):
        return dict(zip(("x", "y", "u", "v"), artist.velocity_field, strict=True))
    raise TypeError(f"Cannot record a {type(artist).__name__}. Add its data to _data() in {__file__}.")


def _style(artist: Artist | None) -> dict[str, Any]:
    if isinstance(artist, Line2D):
        colours = to_hex(artist.get_color()), to_hex(artist.get_markerfacecolor())
        line = artist.get_linestyle(), artist.get_linewidth(), artist.get_marker(), artist.get_markersize()
        return {"style": " ".join(map(str, (*colours, *line, artist.get_alpha())))}
    if isinstance(artist, Patch | PolyCollection):
        return {"fill": [to_hex(tuple(c), keep_alpha=True) for c in np.atleast_2d(artist.get_facecolor())]}
    return {}


def why_stale(made: Figure | pd.DataFrame, path: Path) -> str | None:
    """How the files stored at `path` differ from the figure or table `made`, or None if they do not."""
    suffixes = (".json", ".png", ".pdf") if isinstance(made, Figure) else (".md",)
    for suffix in suffixes:
        if not path.with_suffix(suffix).exists():
            return f"its {suffix} file is missing"
    if not isinstance(made, Figure):
        with TemporaryDirectory() as folder:
            study.save(made, Path(folder, "table"))
            text = Path(folder, "table.md").read_text("utf-8")
        return None if text == path.with_suffix(".md").read_text("utf-8") else "its text differs"
    stored, drawn = json.loads(path.with_suffix(".json").read_text("utf-8")), content(made)
    digests = stored.pop("sha256")
    for suffix, digest in _digests(path).items():
        if digest != digests[suffix]:
            return f"its {suffix} file is not the one that was drawn"
    for element in drawn | stored:
        now, then = drawn.get(element, {}), stored.get(element, {})
        for name in now | then:
            if name not in now or name not in then or not _is_same(now[name], then[name]):
                return f"it differs in {element}: {name}"
    return None


def _is_same(drawn: Any, stored: Any) -> bool:
    if not isinstance(drawn, np.ndarray):
        return bool(drawn == stored)
    drawn, stored = drawn.ravel(), np.array(stored, float)
    # The absolute part allows for a difference of nearly equal numbers, such as an interval's end near 0.
    largest = np.abs(stored[np.isfinite(stored)]).max(initial=0)
    return len(drawn) == len(stored) and np.allclose(drawn, stored, TOLERANCE, 1e-14 * largest, True)


def _digests(path: Path) -> dict[str, str]:
    return {
        suffix: hashlib.sha256(path.with_suffix(suffix).read_bytes()).hexdigest()
        for suffix in (".png", ".pdf")
    }


def store(made: Figure | pd.DataFrame, path: Path) -> None:
    """Write a figure with its record, or a table, which also replaces its copy in the question's page."""
    if isinstance(made, Figure):
        drawn = content(made)
        with matplotlib.style.context("default"):
            study.save(made, path)
        record = {"sha256": _digests(path), **drawn}
        lines = (f"{json.dumps(name)}:{_as_json(properties)}" for name, properties in record.items())
        path.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
        return
    file, page = path.with_suffix(".md"), path.parents[1] / "README.md"
    earlier = file.read_text("utf-8") if file.exists() else ""
    study.save(made, path)
    if earlier:
        page.write_text(page.read_text("utf-8").replace(earlier, file.read_text("utf-8")), "utf-8")


def _as_json(properties: dict[str, Any]) -> str:
    def numbers(array: np.ndarray) -> list[float | None]:
        return [None if np.isnan(x) else float(f"{x:.{DIGITS}g}") for x in array.ravel()]

    return json.dumps(properties, default=numbers, separators=(",", ":"))


def main(arguments: list[str] | None = None, experiments: Path = EXPERIMENTS) -> None:
    parser = argparse.ArgumentParser(description="Redraw the study's stale figures and tables.")
    parser.add_argument("--all", action="store_true", help="also redraw those that are not stale")
    everything, count = parser.parse_args(arguments).all, 0
    for notebook in sorted([*experiments.glob("*.ipynb"), *experiments.glob("*/*.ipynb")]):
        for path, made in run_notebook(notebook).items():
            if reason := "--all" if everything else why_stale(made, path):
                store(made, path)
                count += 1
                print(f"Redrew {path.relative_to(experiments)}: {reason}.")
    print("Check the text of their pages against them." if count else "Nothing is stale.")


if __name__ == "__main__":
    main()
