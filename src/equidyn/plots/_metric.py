"""Any one metric, in the user's own axes."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from equidyn.errors import InputError, check_choice, nearest
from equidyn.plots._comparison import Runs
from equidyn.plots._figures import panel_of
from equidyn.plots._grid import Key
from equidyn.plots._layout import wrapped
from equidyn.plots._panels import STEP, Line, plot_lines
from equidyn.plots._strokes import MANY_GROUPS
from equidyn.plots._style import escape_math, is_set, styled

_COLUMN = (3.25, 2.4)  # inches
_MAX_INSIDE = 4  # entries of a legend; more would cover the lines


def metric(
    runs: Runs,
    name: str,
    ax: Axes | None = None,
    *,
    labels: Mapping[str, str] | None = None,
    colors: Mapping[str, Any] | None = None,
    spread: str = "band",
    log: bool | None = None,
    legend: bool = True,
    **line: Any,
) -> Axes:
    """Draw any logged scalar against the step, with a line for each group of runs: the mean over its seeds.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows.
        name: The metric, as it was logged.
        ax: The axes to draw into. What they show already stays, as do their axis labels. By default, those
            of a new figure that is one column wide.
        labels: The legend's text for a model, or for a group by its whole label. It may hold `$math$`.
            Renaming changes no colour.
        colors: Any Matplotlib colour for a model, or for a group by its whole label.
        spread: `"band"` is the mean's 95% interval, cut off at the metric's range; with under four seeds it
            draws the seeds. If no group has two seeds, it is one `_stderr`. `"seeds"` always draws the
            seeds, and `"none"` only the mean.
        log: Whether the y axis is logarithmic. By default, empty axes become so if all values are positive
            and span over a factor of 3.
        legend: Whether to give the axes a legend. The lines have their labels either way.
        **line: Properties of the lines, as for `Axes.plot`, such as `linestyle="--"` or `marker="none"`.

    Returns:
        The axes.

    Raises:
        InputError: If no run has the metric, or a key of `labels` or `colors` is no model or group.

    Examples:
        >>> import pandas as pd
        >>> from equidyn import plots
        >>> runs = pd.DataFrame({"run": "egnn", "step": [0, 10], "metric": "train_loss", "value": [2.0, 0.5]})
        >>> ax = plots.metric(runs, "train_loss", labels={"egnn": "EGNN"}, colors={"egnn": "teal"})
        >>> ax.lines[0].get_label(), ax.lines[0].get_color()
        ('EGNN', 'teal')
    """
    check_choice("spread", spread, ("band", "seeds", "none"))
    key, labels, colors = Key(runs), labels or {}, colors or {}
    if name not in key.runs.metrics:
        raise InputError(
            f"No run has the metric {name!r}.{nearest(name, key.runs.metrics)} "
            "runs['metric'].unique() lists those that they have."
        )
    models = dict(zip(key.runs.described["label"], key.runs.described["model"], strict=True))
    for argument, given in (("labels", labels), ("colors", colors)):
        _check_keys(argument, given, models)
    lines = []
    for label, style in key.styles.items():
        if key.runs.with_metric(label, name):
            colour = colors.get(label, colors.get(models[label], style["color"]))
            lines.append(Line(label, name, style | {"color": colour} | normalize_kwargs(line, Line2D)))

    with styled() if ax is None else nullcontext():
        is_ours = ax is None
        if ax is None:
            ax = Figure(None if is_set("figure.figsize") else _COLUMN, layout="constrained").add_subplot()
        panel, is_empty = panel_of(key.runs, name), not ax.has_data()
        if log is not None:
            ax.set_yscale("log" if log else "linear")
        is_free = log is None and is_empty and ax.get_yscale() == "linear" and ax.get_autoscaley_on()
        artists = plot_lines(key, ax, replace(panel, log=panel.log and is_free), lines, spread)
        for drawn in lines[:MANY_GROUPS]:
            artist = artists.get(drawn.label) or ax.plot([], [], **drawn.style)[0]
            artist.set_label(_legend_text(key, drawn.label, models[drawn.label], labels))
        ax.set(xlabel=ax.get_xlabel() or STEP, ylabel=ax.get_ylabel() or escape_math(name))
        if isinstance(locator := ax.xaxis.get_major_locator(), MaxNLocator):
            locator.set_params(integer=True)
        if legend:
            _add_legend(key, ax, is_ours)
    return ax


def _check_keys(argument: str, given: Collection[str], models: Mapping[str, str]) -> None:
    known = list(dict.fromkeys([*models.values(), *models]))
    for name in given:
        if name not in known:
            raise InputError(
                f"{argument} has the key {name!r}, which is no model or group of these runs."
                f"{nearest(name, known)} Choose from: {', '.join(map(repr, known[:12]))}."
            )


def _legend_text(key: Key, label: str, model: str, labels: Mapping[str, str]) -> str:
    if label in labels:
        return labels[label]
    if model in labels:
        return labels[model] + escape_math(label.removeprefix(model))
    text = escape_math(key.with_count(label))
    return f" {text}" if text.startswith("_") else text  # Matplotlib would leave it out of the legend


def _add_legend(key: Key, ax: Axes, may_grow: bool) -> None:
    handles, names = ax.get_legend_handles_labels()
    font = FontProperties(size=mpl.rcParams["legend.fontsize"])
    em = font.get_size_in_points() / 72
    room = ax.bbox.width / ax.figure.dpi - 5 * em
    marks = key.marks()
    handles += marks.values()
    names = [wrapped(name, font, room, mpl.rcParams["text.usetex"]) for name in (*names, *marks)]
    if not may_grow or len(names) <= _MAX_INSIDE:
        ax.legend(handles, names)
        return
    columns = 2 if max(map(len, names)) * 0.55 * em < room / 2 else 1
    ax.legend(handles, names, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=columns, borderaxespad=0.2)
    figure: Any = ax.figure
    figure.set_figheight(figure.get_figheight() + 1.5 * em * len(names) / columns)
