"""A network's layers as boxes and arrows, for the study's figure 1."""

from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

KINDS = {"data": "#DDDDDD", "convolution": "#BBCCEE", "upsampling": "#EEEEBB", "block": "#CCDDAA"}


def architecture(stages: list[tuple[str, str, str]], skips: list[tuple[int, int, str]]) -> Figure:
    """A box for each stage's kind, name and output shape, and an arc over them for each skip connection."""
    figure = Figure((7, 2.3), layout="constrained")
    axes = figure.add_subplot(xlim=(-0.5, len(stages) - 0.5), ylim=(-1.05, 1.5))
    axes.set_axis_off()
    arrow = {"arrowstyle": "-|>", "color": "#333333", "shrinkA": 0, "shrinkB": 0}
    for x, (kind, name, shape) in enumerate(stages):
        box = FancyBboxPatch(
            (x - 0.33, -0.5), 0.66, 1, "round,pad=0.05", facecolor=KINDS[kind], linewidth=0.6
        )
        axes.add_patch(box)
        axes.text(x, 0, name, ha="center", va="center", fontsize=7)
        axes.text(x, -0.7, shape, ha="center", va="top", fontsize=7)
        if x:
            axes.annotate("", (x - 0.38, 0), (x - 0.62, 0), arrowprops=arrow)
    for first, last, name in skips:
        top = 0.75 if last - first == 1 else 1.2
        axes.plot([first + 0.1, first + 0.1, last - 0.1], [0.55, top, top], color="#333333", linewidth=0.9)
        axes.annotate("", (last - 0.1, 0.55), (last - 0.1, top), arrowprops=arrow)
        axes.text((first + last) / 2, top + 0.04, name, ha="center", va="bottom", fontsize=7)
    return figure
