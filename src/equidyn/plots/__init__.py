"""Figures and tables from `equidyn.load_runs`. Each figure function returns a Matplotlib Figure."""

from equidyn.plots._figures import curvature, equivariance, loss, noise, overview, sharpness, split
from equidyn.plots._layers import layers
from equidyn.plots._profiles import angles, batch_spectra, density, landscape
from equidyn.plots._report import write_report
from equidyn.plots._stability import stability
from equidyn.plots._summary import summary
from equidyn.plots._table import final_metrics, text_table

__all__ = [
    "angles",
    "batch_spectra",
    "curvature",
    "density",
    "equivariance",
    "final_metrics",
    "landscape",
    "layers",
    "loss",
    "noise",
    "overview",
    "sharpness",
    "split",
    "stability",
    "summary",
    "text_table",
    "write_report",
]
