"""A network's layers, drawn from what one forward pass shows."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from equidyn.plots._style import RC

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
    """One of equidyn's networks on fields, as it acts on the batch `example`.

    A bar is as high as its output is wide. An arc adds what enters a block to what leaves it.
    """
    stages, skips, output = _trace(model, example)
    stages = [_Stage("data", "Input", example.shape[1:]), *stages, _Stage("data", "Output", output.shape[1:])]
    tallest, size = max(stage.shape[-1] for stage in stages), sum(p.numel() for p in model.parameters())
    with mpl.rc_context(RC | {"axes.grid": False}):
        figure = Figure((7, 3.9), layout="constrained")
        axes = figure.add_subplot()
        for x, stage in enumerate(stages):
            axes.bar(x, stage.shape[-1], 0.72, color=_COLOURS[stage.kind], edgecolor="#555555", linewidth=0.5)
            axes.text(x, 0.02 * tallest, str(stage.shape[0]), ha="center", va="bottom", fontsize=7)

        def arc(first: int, last: int, rise: float, text: str) -> None:
            start, end = ((x, stages[x].shape[-1]) for x in (first, last))
            top = max(stage.shape[-1] for stage in stages[first : last + 1]) + rise * tallest
            line: dict[str, Any] = {"color": "#333333", "linewidth": 0.7}
            axes.plot([first + 0.1, first + 0.1, last - 0.1], [start[1], top, top], **line)
            arrow = {"arrowstyle": "-|>", "shrinkA": 0, "shrinkB": 0, **line}
            axes.annotate("", (last - 0.1, end[1]), (last - 0.1, top), arrowprops=arrow)
            axes.text((first + last) / 2, top + 0.01 * tallest, text, ha="center", va="bottom", fontsize=7)

        for first, last in skips:
            arc(first, last, 0.1, "+")
        if hasattr(model, "baseline"):
            how = "middle frame, interpolated" if example.shape[-1] < output.shape[-1] else "last frame"
            arc(0, len(stages) - 1, 0.14, f"+ the {how}")
        axes.set_xticks(range(len(stages)), [stage.text for stage in stages], rotation=50, ha="right")
        axes.set(xlabel="Layer, in order", ylabel="Cells along each side", ylim=(0, 1.24 * tallest))
        axes.set_yticks(sorted({stage.shape[-1] for stage in stages}))
        axes.set_title(f"{name}: {size:,} parameters. A bar's number is its output's channels")
        kinds = dict.fromkeys(stage.kind for stage in stages)
        handles = [Patch(facecolor=_COLOURS[kind], edgecolor="#555555", linewidth=0.5) for kind in kinds]
        figure.legend(handles, list(kinds), loc="outside lower center", ncols=len(kinds))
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
