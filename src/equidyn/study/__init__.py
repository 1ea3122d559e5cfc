"""The figures and tables of the study in `experiments/`, from its stored runs or from your own."""

from equidyn.study._architecture import architecture
from equidyn.study._catalogue import figure, save, table
from equidyn.study._smoke import smoke

__all__ = ["architecture", "figure", "save", "smoke", "table"]
