"""Figures and tables from `equidyn.load_runs`. Each figure function returns a Matplotlib Figure."""

from equidyn.plots._comparison import Comparison as Comparison
from equidyn.plots._figures import curvature, equivariance, loss, noise, overview, sharpness, split
from equidyn.plots._layers import layers
from equidyn.plots._profiles import angles, batch_spectra, density, landscape
from equidyn.plots._report import report_text as report_text
from equidyn.plots._report import write_report
from equidyn.plots._sections import sections as sections
from equidyn.plots._stability import stability
from equidyn.plots._style import RC as RC
from equidyn.plots._summary import summary
from equidyn.plots._table import final_metrics, text_table
from equidyn.plots._table import headlines as headlines
from equidyn.plots._table import measured_values as measured_values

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
