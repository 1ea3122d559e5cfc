"""The study's two illustrations, which show no metrics: a network's layers, and frames of smoke."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from equidyn.errors import InputError
from equidyn.plots import escape_math, page_width, styled

if TYPE_CHECKING:
    from torch import Tensor, nn

# Paul Tol's pale colours, which no model has.
_COLOURS = {"data": "#DDDDDD", "convolution": "#BBCCEE", "upsampling": "#EEEEBB", "other layer": "#CCDDAA"}


@dataclass(frozen=True)
class _Stage:
    kind: str
    text: str
    shape: tuple[int, ...]  # of its output: the channels, then the sides


def architecture(model: "nn.Module", example: "Tensor", name: str = "The network") -> Figure:
    """Draw the layers of a network as bars, traced from one forward pass.

    A bar's height is the side of its layer's output, in cells. An arc is a residual connection.

    Args:
        model: One of equidyn's networks on fields, such as `equidyn.load_model` returns.
        example: An input of shape `[batch, channels, *sides]`.
        name: The network's name in the title.
    """
    stages, skips, output = _trace(model, example)
    stages = [_Stage("data", "Input", example.shape[1:]), *stages, _Stage("data", "Output", output.shape[1:])]
    tallest, size = max(stage.shape[-1] for stage in stages), sum(p.numel() for p in model.parameters())
    with styled(), mpl.rc_context({"axes.grid": False}):
        figure = Figure((page_width(), 3.9), layout="constrained")
        axes = figure.add_subplot()
        for x, stage in enumerate(stages):
            axes.bar(x, stage.shape[-1], 0.72, color=_COLOURS[stage.kind], edgecolor="#555555", linewidth=0.5)
            axes.text(x, 0.02 * tallest, str(stage.shape[0]), ha="center", va="bottom", fontsize="small")

        def arc(first: int, last: int, rise: float, text: str) -> None:
            start, end = ((x, stages[x].shape[-1]) for x in (first, last))
            top = max(stage.shape[-1] for stage in stages[first : last + 1]) + rise * tallest
            line: dict[str, Any] = {"color": "#333333", "linewidth": 0.7}
            axes.plot([first + 0.1, first + 0.1, last - 0.1], [start[1], top, top], **line)
            arrow = {"arrowstyle": "-|>", "shrinkA": 0, "shrinkB": 0, **line}
            axes.annotate("", (last - 0.1, end[1]), (last - 0.1, top), arrowprops=arrow)
            axes.text(
                (first + last) / 2, top + 0.01 * tallest, text, ha="center", va="bottom", fontsize="small"
            )

        for first, last in skips:
            arc(first, last, 0.1, "+")
        if hasattr(model, "baseline"):
            how = "middle frame, interpolated" if example.shape[-1] < output.shape[-1] else "last frame"
            arc(0, len(stages) - 1, 0.14, f"+ the {how}")
        axes.set_xticks(
            range(len(stages)),
            [stage.text for stage in stages],
            rotation=50 if page_width() > 5 else 90,
            ha="right",
            va="center",
            rotation_mode="anchor",
        )
        axes.set(xlabel="Layer, in order", ylabel="Cells along each side", ylim=(0, 1.24 * tallest))
        axes.set_yticks(sorted({stage.shape[-1] for stage in stages}))
        title = f"{name}: {size:,} parameters. A bar's number is its output's channels"
        axes.set_title(escape_math(title), wrap=True)
        kinds = dict.fromkeys(stage.kind for stage in stages)
        handles = [Patch(facecolor=_COLOURS[kind], edgecolor="#555555", linewidth=0.5) for kind in kinds]
        figure.legend(
            handles, list(kinds), loc="outside lower center", ncols=len(kinds) if page_width() > 5 else 2
        )
    return figure


def _trace(model: Any, example: "Tensor") -> tuple[list[_Stage], list[tuple[int, int]], "Tensor"]:
    """The stages in order; each residual block's first and last, with the input as 0; and the output."""
    import torch

    stages, skips, outputs = list[_Stage](), list[tuple[int, int]](), list["Tensor"]()

    def stage(module: Any, _: Any, output: "Tensor") -> None:
        name, parameters = type(module).__name__, sum(p.numel() for p in module.parameters())
        kind = "convolution" if hasattr(module, "dense_filter") else "other layer"
        if kind == "convolution":
            name += f" {module.dense_filter().shape[-1]}{'³' if output.ndim == 5 else '²'} ({parameters:,})"
        stages.append(_Stage("upsampling" if name == "Upsample" else kind, name, output.shape[1:]))
        outputs.append(output)

    def block(length: int, _: Any, inputs: Any, output: "Tensor") -> None:
        if inputs[0].shape == output.shape and torch.equal(output, inputs[0] + outputs[-1]):
            skips.append((len(stages) - length, len(stages)))

    with ExitStack() as hooks, torch.no_grad():
        for leaf in _leaves(model.layers):
            hooks.callback(leaf.register_forward_hook(stage).remove)
        for child in model.layers.children():
            if (length := len(list(_leaves(child)))) > 1:
                hooks.callback(child.register_forward_hook(partial(block, length)).remove)
        return stages, skips, model(example)


def _leaves(module: "nn.Module") -> Iterator["nn.Module"]:
    if hasattr(module, "dense_filter") or not list(module.children()):
        yield module
    else:
        for child in module.children():
            yield from _leaves(child)


_BOX = 64


def smoke(plumes: Mapping[str, np.ndarray], frames: Sequence[int] = (0, 12, 25, 37, 49)) -> Figure:
    """Draw the speed and the streamlines of smoke plumes, with a row for each plume.

    Args:
        plumes: Velocity fields of shape `[frame, 2, y, x]` by name. The two components are x and y.
        frames: The frames to show, one in each column.

    Examples:
        >>> import numpy as np
        >>> from equidyn import study
        >>> figure = study.smoke({"Uniform flow": np.ones((1, 2, 8, 8))}, frames=[0])
        >>> figure.axes[0].get_title("left")
        'Frame 0'
    """
    for name, plume in plumes.items():
        if plume.ndim != 4 or plume.shape[1] != 2 or len(plume) <= max(frames):
            raise InputError(
                f"The plume {name!r} has the shape {plume.shape}. Pass (frame, 2, y, x), "
                f"with over {max(frames)} frames."
            )
    shown = {name: np.asarray(plume, float)[list(frames)] for name, plume in plumes.items()}
    fastest = max(np.linalg.norm(plume, axis=1).max() for plume in shown.values())
    with styled(), mpl.rc_context({"axes.grid": False}):
        figure = Figure(
            (page_width(), 0.87 * page_width() / max(len(frames), 5) * len(shown) + 0.75),
            layout="constrained",
        )
        grid = figure.subplots(len(shown), len(frames), sharex=True, sharey=True, squeeze=False)
        for row, (name, plume) in zip(grid, shown.items(), strict=True):
            y, x = ((np.arange(side) + 0.5) * _BOX / side for side in plume.shape[2:])
            for axes, velocity in zip(row, plume, strict=True):
                speed = np.linalg.norm(velocity, axis=0)
                image = axes.imshow(speed, origin="lower", extent=(0, _BOX, 0, _BOX), vmin=0, vmax=fastest)
                axes.streamplot(x, y, *velocity, density=0.45, color="white", linewidth=0.35, arrowsize=0.4)
                axes.set(xlim=(0, _BOX), ylim=(0, _BOX), xticks=[0, 32, 64], yticks=[0, 32, 64])
            row[0].set_ylabel(f"{escape_math(name)}\ny")
        for top, bottom, frame in zip(grid[0], grid[-1], frames, strict=True):
            top.set_title(f"Frame {frame}")
            bottom.set_xlabel("x")
        figure.colorbar(image, ax=grid, label="Speed", shrink=0.8, aspect=30)
        sides = " \N{MULTIPLICATION SIGN} ".join(map(str, plume.shape[2:]))
        figure.suptitle(
            f"Smoke plumes in a box of side {_BOX}, simulated on {sides} cells",
            x=0.008,
            ha="left",
            fontsize="medium",
            wrap=True,
        )
    return figure
