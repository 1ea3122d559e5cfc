"""Figures and tables from `equidyn.load_runs`. Each figure function returns a Matplotlib Figure."""

from equidyn.plots._figures import curvature, equivariance, loss, noise, overview, sharpness
from equidyn.plots._report import write_report
from equidyn.plots._table import final_metrics, text_table

__all__ = [
    "curvature",
    "equivariance",
    "final_metrics",
    "loss",
    "noise",
    "overview",
    "sharpness",
    "text_table",
    "write_report",
]
