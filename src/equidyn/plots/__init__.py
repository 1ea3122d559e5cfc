"""Figures and tables that compare runs.

Each function takes the table that `equidyn.load_runs` returns. A table from your own training loop needs only
the columns `run`, `step`, `metric` and `value`. A figure is a Matplotlib `Figure`, with a panel for each of
its metrics that the runs have; `.savefig("name.pdf")` exports it.

The runs of one model share a colour. Where runs differ only in their seeds, a line is their mean and a band
its 95% interval (Student's t); under four seeds are drawn themselves. Without repeated runs, a line is one
run and a band is ± the metric's `_stderr`.

Figures follow Matplotlib's rcParams. `figure.set_figwidth(3.25)` lays one out again for a single column.
"""

from equidyn.plots._attribution import attribution
from equidyn.plots._comparison import MODEL_ORDER as MODEL_ORDER
from equidyn.plots._comparison import Comparison as Comparison
from equidyn.plots._comparison import Runs as Runs
from equidyn.plots._comparison import Settings as Settings
from equidyn.plots._comparison import centred_or_relative as centred_or_relative
from equidyn.plots._comparison import compare as compare
from equidyn.plots._comparison import differing_settings as differing_settings
from equidyn.plots._comparison import format_setting as format_setting
from equidyn.plots._curves import Curve as Curve
from equidyn.plots._curves import half_interval as half_interval
from equidyn.plots._figures import (
    curvature,
    equivariance,
    layers,
    loss,
    noise,
    overview,
    sharpness,
    split,
    stability,
)
from equidyn.plots._grid import PanelGrid as PanelGrid
from equidyn.plots._irreps import irreps
from equidyn.plots._meanings import value_range as value_range
from equidyn.plots._metric import metric
from equidyn.plots._predictions import folders_without_samples as folders_without_samples
from equidyn.plots._predictions import predictions
from equidyn.plots._profiles import angles, batch_spectra, density, landscape
from equidyn.plots._report import missing_predictions as missing_predictions
from equidyn.plots._report import report_text as report_text
from equidyn.plots._report import write_report
from equidyn.plots._sections import sections as sections
from equidyn.plots._strokes import FEWEST_FOR_BAND as FEWEST_FOR_BAND
from equidyn.plots._style import NEUTRAL as NEUTRAL
from equidyn.plots._style import RC as RC
from equidyn.plots._style import SEEDS as SEEDS
from equidyn.plots._style import escape_math as escape_math
from equidyn.plots._style import model_style as model_style
from equidyn.plots._style import model_styles as model_styles
from equidyn.plots._style import ordered_colour as ordered_colour
from equidyn.plots._style import page_width as page_width
from equidyn.plots._style import styled as styled
from equidyn.plots._tables import final_metrics, summary, text_table
from equidyn.plots._tables import headlines as headlines
from equidyn.plots._tables import measured_text as measured_text
from equidyn.plots._tables import measured_values as measured_values
from equidyn.plots._tracked import tracked, update

__all__ = [
    "angles",
    "attribution",
    "batch_spectra",
    "curvature",
    "density",
    "equivariance",
    "final_metrics",
    "irreps",
    "landscape",
    "layers",
    "loss",
    "metric",
    "noise",
    "overview",
    "predictions",
    "sharpness",
    "split",
    "stability",
    "summary",
    "text_table",
    "tracked",
    "update",
    "write_report",
]
