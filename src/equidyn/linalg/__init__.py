"""Spectra of symmetric operators that are known only by their matrix-vector products."""

from equidyn.linalg._estimators import FEWEST_TRACE_MATVECS, check_density, estimate_trace, spectral_density
from equidyn.linalg._lanczos import Eigenpairs, bottom_eigenpairs, top_eigenpairs
from equidyn.linalg._operator import Operator
from equidyn.linalg._rows import affordable_rows as affordable_rows
from equidyn.linalg._rows import inner, length, to_host
from equidyn.linalg._tracking import Track as Track
from equidyn.linalg._tracking import follow_top_eigenpair as follow_top_eigenpair

__all__ = [
    "FEWEST_TRACE_MATVECS",
    "Eigenpairs",
    "Operator",
    "bottom_eigenpairs",
    "check_density",
    "estimate_trace",
    "inner",
    "length",
    "spectral_density",
    "to_host",
    "top_eigenpairs",
]
