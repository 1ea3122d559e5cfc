"""The edge of stability: the top eigenvalue against what the optimiser can bear."""

from matplotlib.figure import Figure

from equidyn.plots._comparison import Runs
from equidyn.plots._panels import Panel, draw
from equidyn.plots._style import MARKS

_THRESHOLD = ("stability/threshold", "threshold")
_EIGENVALUE = Panel("stability/eig", "Top eigenvalue", r"$\lambda_1(P^{-1} H)$", reference=_THRESHOLD)
_RATIO = Panel("stability/ratio", "Distance to the edge", "Eigenvalue / threshold", log=False)


def stability(runs: Runs) -> Figure:
    """The preconditioned top eigenvalue with the optimiser's threshold, and their ratio."""
    figure = draw(runs, [_EIGENVALUE, _RATIO])
    for ratios in figure.axes[1:]:
        ratios.axhline(1, color="#555555", **MARKS["threshold"])
    return figure
