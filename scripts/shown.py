"""What a figure or a table shows, as plain data that does not depend on fonts, pixels or the layout."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import Collection
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.text import Text

TOLERANCE = 1e-7  # of the sum of an array's magnitudes: far above rounding, and far below a pixel

Content = dict[str, Any]
"""For each element, a text or the `_checksums` of its numbers."""


def content(shown: Figure | pd.DataFrame) -> Content:
    return dict(_figure(shown) if isinstance(shown, Figure) else _table(shown))


def difference(stored: Content, made: Content) -> str | None:
    """The first element in which they differ."""
    return next((name for name in made | stored if not _is_same(stored.get(name), made.get(name))), None)


def _is_same(stored: Any, made: Any) -> bool:
    if isinstance(stored, list) and isinstance(made, list):
        return stored[:2] == made[:2] and np.allclose(stored[2:], made[2:], 0, TOLERANCE * stored[2])
    return bool(stored == made)


def _checksums(values: Any) -> list[float]:
    """The count, the places of what is not finite, and two sums of the rest."""
    values = np.ma.filled(np.ma.array(values, dtype=float), np.nan).ravel()
    is_finite = np.isfinite(values)
    finite, gaps = np.where(is_finite, values, 0), int((1 + np.flatnonzero(~is_finite)).sum())
    return [len(values), gaps, float(np.abs(finite).sum()), float(finite @ np.cos(np.arange(len(values))))]


def _table(table: pd.DataFrame) -> Iterator[tuple[str, Any]]:
    yield "index", " | ".join(map(str, table.index))
    for name, column in table.items():
        is_numeric = pd.api.types.is_float_dtype(column)
        yield f"column {name}", _checksums(column) if is_numeric else " | ".join(map(str, column))


def _figure(figure: Figure) -> Iterator[tuple[str, Any]]:
    yield "title", _words(figure.get_suptitle())
    legends = [*figure.legends, *filter(None, (axes.get_legend() for axes in figure.axes))]
    yield "legends", " | ".join(_words(text.get_text()) for legend in legends for text in legend.texts)
    for number, axes in enumerate(figure.axes, 1):
        yield from ((f"panel {number}, {name}", value) for name, value in _panel(axes))


def _words(text: str) -> str:
    """Where a text is wrapped depends on its font. A line may also end after a hyphen."""
    return text.replace("-\n", "-").replace("\n", " ")


def _panel(axes: Axes) -> Iterator[tuple[str, Any]]:
    yield "title", _words("".join(axes.get_title(side) for side in ("left", "center", "right")))
    for name, axis in (("x axis", axes.xaxis), ("y axis", axes.yaxis)):
        yield name, f"{_words(axis.get_label_text())}, {axis.get_scale()}"
        yield f"{name}'s limits", _checksums(axis.get_view_interval())
    if axes.get_label() != "<colorbar>":
        artists = [*axes.lines, *axes.collections, *axes.patches, *axes.images, *axes.texts]
        for number, artist in enumerate(filter(Artist.get_visible, artists), 1):
            numbers, look = _element(artist)
            yield f"element {number}", _checksums(numbers)
            yield f"element {number}'s look", " ".join(map(str, look))


def _element(artist: Any) -> tuple[Any, list[Any]]:
    """Its numbers, and its colours or words."""
    if isinstance(artist, Line2D):
        return artist.get_xydata(), [to_hex(artist.get_color()), artist.get_linestyle(), artist.get_marker()]
    if isinstance(artist, Collection):
        points = [np.asarray(artist.get_offsets()), *(path.vertices for path in artist.get_paths())]
        colours = [*artist.get_facecolor(), *artist.get_edgecolor()]
        return np.unique(np.concatenate(points), axis=0), sorted({to_hex(tuple(c)) for c in colours})
    if isinstance(artist, Patch):
        corners = artist.get_patch_transform().transform(artist.get_path().vertices)
        return corners, [to_hex(artist.get_facecolor())]
    if isinstance(artist, AxesImage):
        return np.append(np.array(artist.get_array()), artist.get_clim()), [artist.get_cmap().name]
    assert isinstance(artist, Text)
    return artist.get_position(), [artist.get_text()]
