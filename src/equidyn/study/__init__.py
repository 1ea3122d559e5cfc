"""The figures and tables of the study in `experiments/`, from its stored runs or from your own.

It repeats "Effect of equivariance on training dynamics" (GRaM workshop blog track, ICML 2024).
"""

from equidyn.study._catalogue import figure, save, table
from equidyn.study._illustrations import architecture, smoke

__all__ = ["architecture", "figure", "save", "smoke", "table"]
