"""What the models predict, beside the truth and their difference."""

from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from equidyn.errors import InputError, check_choice, check_integer
from equidyn.plots._comparison import Comparison, Runs, compare
from equidyn.plots._layout import wrapped
from equidyn.plots._style import escape_math, page_width, styled
from equidyn.runs import CHECKPOINTS, SAMPLE, Sample

_MAX_ROWS = 9
_FIELD_TASKS = ("forecast", "super_resolve")
_COLUMNS = ("Truth", "Prediction", "Difference")


def _folder(runs: Comparison, run: str) -> Path:
    return Path(str(runs.settings[run]["run"]))


def _first_seeds(runs: Comparison) -> list[str]:
    """A run of each group that predicts fields: the first that counts, among those with a sample if any."""
    chosen: dict[Path, str] = {}  # a later measurement shares its run's folder
    for label in runs.groups:
        own = [run for run in runs.counted(label) if runs.settings[run].get("task.name") in _FIELD_TASKS]
        if own := [run for run in own if not runs.settings[run]["checkpoints_only"]]:
            run = next((run for run in own if (_folder(runs, run) / SAMPLE).is_file()), own[0])
            chosen.setdefault(_folder(runs, run), run)
    return list(chosen.values())


def runs_with_samples(runs: Comparison) -> list[str]:
    return [run for run in _first_seeds(runs) if (_folder(runs, run) / SAMPLE).is_file()]


def folders_without_samples(runs: Comparison) -> list[Path]:
    """The run folders that the figure would show if they had a sample, and whose checkpoints can give one."""
    folders = [_folder(runs, run) for run in _first_seeds(runs)[:_MAX_ROWS]]
    return [
        folder
        for folder in folders
        if any(folder.glob(f"{CHECKPOINTS}/*.ckpt")) and not (folder / SAMPLE).is_file()
    ]


def read_samples(runs: Comparison) -> dict[str, Sample]:
    """Those that the figure shows, by run."""
    return {run: Sample.read(_folder(runs, run)) for run in runs_with_samples(runs)[:_MAX_ROWS]}


def predictions(runs: Runs, channel: int = 0, axis: str = "z") -> Figure:
    """The truth, a model's prediction, and the prediction minus the truth, for the first test example.

    Each of up to 9 groups has a row, from its first seed. A forecast is the last frame of a free rollout.
    Rows with one truth share their colour scales.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows. The pictures are read from the
            `sample.npz` in the runs' folders.
        channel: Of the output, counted from 0. A run stores its first four.
        axis: `"z"`, `"y"` or `"x"`: a 3D field is cut across it, through its middle.

    Raises:
        InputError: If no finished run has stored such a picture.
    """
    runs = compare(runs)
    if not (samples := read_samples(runs)):
        raise InputError(
            "No finished run has stored a prediction. For runs of equidyn train on fields that have their "
            "checkpoints, equidyn report --predict stores one."
        )
    check_choice("axis", axis, dict.fromkeys(name for sample in samples.values() for name in sample.planes))
    samples = {run: sample for run, sample in samples.items() if axis in sample.planes}
    check_integer("channel", channel, 0, max(len(sample.channels) for sample in samples.values()) - 1)
    blocks: dict[bytes, dict[str, Sample]] = {}
    for run, sample in samples.items():
        if channel < len(sample.channels):
            blocks.setdefault(sample.planes[axis][0, channel].tobytes(), {})[run] = sample

    with styled(), mpl.rc_context({"axes.grid": False}):
        em, width = mpl.rcParams["font.size"] / 72, page_width()
        side = min((width - 3.5 * em) / 3, 16 * em)
        heights = [len(block) * (side + em) + 10 * em for block in blocks.values()]
        figure = Figure((min(width, 3 * side + 6 * em), sum(heights)), layout="constrained")
        parts = figure.subfigures(len(blocks), height_ratios=heights, squeeze=False)[:, 0]
        for part, block in zip(parts, blocks.values(), strict=True):
            _draw_block(part, runs, block, channel, axis, side)
        if (count := len(runs_with_samples(runs))) > _MAX_ROWS:
            note = f"The first {_MAX_ROWS} of {count}. Select fewer runs to see the others."
            figure.suptitle(note, fontsize="medium", wrap=True)
    return figure


def _draw_block(
    part: Any, runs: Comparison, block: dict[str, Sample], channel: int, axis: str, side: float
) -> None:
    """The rows of the runs that share a truth."""
    pairs = np.stack([sample.planes[axis][:, channel] for sample in block.values()]).astype(float)
    differences = pairs[:, 1] - pairs[:, 0]
    # A prediction that blew up must not wash out the truth, so the colours end with that.
    low, high = np.nanmin(pairs[0, 0]), np.nanmax(pairs[0, 0])
    values = _signed(max(-low, high)) if low < 0 < high else {"vmin": low, "vmax": high}
    errors = _signed(np.abs(differences[np.isfinite(differences)]).max(initial=0) or 1, "PuOr_r")
    grid = part.subplots(len(block), 3, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for row, run, pair, difference in zip(grid, block, pairs, differences, strict=True):
        for axes, field, scale in zip(row, (*pair, difference), (values, values, errors), strict=True):
            axes.imshow(field, origin="lower", interpolation="nearest", **scale)
            axes.spines[:].set_visible(True)
        label = row[0].set_ylabel(escape_math(runs.described["title"][run]))
        label.set_text(wrapped(label.get_text(), label.get_fontproperties(), side, label.get_usetex()))
    for axes, title in zip(grid[0], _COLUMNS, strict=True):
        axes.set_title(title)

    beyond = np.nanmin(pairs) < values["vmin"], np.nanmax(pairs) > values["vmax"]
    extend = ("neither", "min", "max", "both")[beyond[0] + 2 * beyond[1]]
    bar = {"location": "bottom", "pad": 0.06 / len(block), "fraction": 0.1 / len(block), "shrink": 0.85}
    part.colorbar(grid[0, 0].images[0], ax=grid[:, :2], aspect=30, extend=extend, **bar)
    part.colorbar(grid[0, 2].images[0], ax=grid[:, 2], aspect=15, **bar).locator = MaxNLocator(
        2, symmetric=True
    )
    title = part.suptitle(escape_math(_heading(list(block.values()), channel, axis)), fontsize="medium")
    title.set_text(wrapped(title.get_text(), title.get_fontproperties(), 3 * side, title.get_usetex()))


def _signed(largest: float, colours: str = "RdBu_r") -> dict[str, Any]:
    return {"vmin": -largest, "vmax": largest, "cmap": colours}


def _heading(samples: list[Sample], channel: int, axis: str) -> str:
    first = samples[0]
    up, right = (name for name in "zyx" if name != axis)
    cut = f", at {axis} = {first.shape['zyx'.index(axis)] // 2}" if len(first.shape) == 3 else ""
    cells = " \N{MULTIPLICATION SIGN} ".join(map(str, first.shape))
    if (stride := -(-first.shape["zyx".index(right) - 3] // first.planes[axis].shape[-1])) > 1:
        cut += f", of which one in {stride} each way is shown"
    steps = sorted({sample.step for sample in samples})
    weights = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
    return (
        f"{first.channels[channel].capitalize()}, on {cells} cells{cut}; {right} to the right, {up} upwards. "
        f"{first.description}, with the weights of {weights}."
    )
