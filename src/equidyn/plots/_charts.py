"""The data of the report's interactive charts, thinned to fit the page without hiding a spike."""

from bisect import bisect
from collections.abc import Mapping

import numpy as np
import orjson
from matplotlib.colors import to_hex

from equidyn.plots._comparison import Comparison
from equidyn.plots._strokes import LINE, Panel, Stroke, extremes, spread_for, strokes, thinned
from equidyn.plots._style import SEEDS, Style

_BYTES_A_POINT, _BYTES_A_STROKE = 18, 40  # about, in JSON
_FEWEST_POINTS = 5  # the ends, the lowest, the highest and a null
_DASHES = {"-": "solid", "--": "dash", ":": "dot", "-.": "dashdot"}


def chart_data(runs: Comparison, panels: Mapping[str, Panel], styles: Mapping[str, Style], size: int) -> str:
    """JSON of at most `size` bytes for `report.js`, if 5 points a line fit. It is safe inside a script.

    Args:
        panels: By their metrics.
        styles: By the groups' labels.
    """
    drawn = {
        metric: [(number, s) for number, label in enumerate(styles) for s in _strokes(runs, label, panel)]
        for metric, panel in panels.items()
    }
    every = [stroke for found in drawn.values() for _, stroke in found]
    lengths = np.array([len(stroke.steps) for stroke in every], int)
    kinds = {kind: i for i, kind in enumerate(dict.fromkeys(stroke.kind for stroke in every))}
    titles = runs.described["title"].to_dict()
    numbers = {run: i for i, run in enumerate(titles)}
    models = dict(zip(runs.described["label"], runs.described["model"], strict=True))
    groups = [
        {"label": label, "model": models[label], "colour": to_hex(style["color"])}
        | {"dash": _DASHES.get(style["linestyle"], "longdashdot")}
        for label, style in styles.items()
    ]

    def encoded(limit: int) -> str:
        charts = [
            {
                "log": _is_logarithmic(panel, [stroke for _, stroke in drawn[metric]]),
                "level": panel.level,
                "percent": panel.is_percent,
                "thinned": any(len(stroke.steps) > limit for _, stroke in drawn[metric]),
                "strokes": [
                    (group, kinds[s.kind], numbers.get(s.run), int(s.sets_scale), *_arrays(thinned(s, limit)))
                    for group, s in drawn[metric]
                ],
            }
            for metric, panel in panels.items()
        ]
        data = {"groups": groups, "runs": [*titles.values()], "kinds": [*kinds], "charts": charts}
        return orjson.dumps(data, option=orjson.OPT_SERIALIZE_NUMPY).decode().replace("<", r"\u003c")

    points = (size - _BYTES_A_STROKE * len(every)) / _BYTES_A_POINT
    while (
        len((text := encoded(limit := _longest(lengths, points))).encode()) > size and limit > _FEWEST_POINTS
    ):
        points = np.minimum(lengths, limit).sum() * 0.9 * size / len(text.encode())
    return text


def _strokes(runs: Comparison, label: str, panel: Panel) -> list[Stroke]:
    found = strokes(runs, label, panel, spread_for(len(runs.groups)))
    is_mean_alone = any(s.kind == LINE and s.run is None for s in found) and all(
        s.kind != SEEDS for s in found
    )
    if is_mean_alone:  # which flattens one seed's spike
        found += extremes(runs, label, panel.metric)
    return found


def _is_logarithmic(panel: Panel, drawn: list[Stroke]) -> bool | None:
    """None if it cannot be, since a value is not positive."""
    values = np.concatenate([[], *(s.values for s in drawn if s.high is None and s.sets_scale)])
    values = values[np.isfinite(values)]
    if not len(values) or values.min() <= 0:
        return None
    return bool(panel.log and values.max() > 3 * values.min())


def _longest(lengths: np.ndarray, points: float) -> int:
    """The most points that a stroke may keep, if all together are to have at most `points`."""
    limits = range(_FEWEST_POINTS, max(lengths.max(initial=0), _FEWEST_POINTS) + 1)
    return limits[max(bisect(limits, points, key=lambda limit: np.minimum(lengths, limit).sum()) - 1, 0)]


def _arrays(stroke: Stroke) -> list[np.ndarray]:
    edges = [stroke.values] if stroke.high is None else [stroke.values, stroke.high]
    return [np.ascontiguousarray(stroke.steps), *map(_short, edges)]


def _short(values: np.ndarray) -> np.ndarray:
    """In float32, which has half the digits, unless that cannot hold them."""
    sizes = np.abs(values)
    fits = not ((sizes > 1e38) | ((sizes < 1e-37) & (sizes > 0))).any()
    return np.ascontiguousarray(values, np.float32 if fits else float)
