"""The figures and tables of the study in `experiments/`, from its stored runs or from your own."""

from equidyn.plots.study._architecture import architecture
from equidyn.plots.study._catalogue import figure, save, table
from equidyn.plots.study._smoke import smoke

__all__ = ["architecture", "figure", "save", "smoke", "table"]
