"""Spectra of symmetric operators that are known only by their products."""

from equidyn.linalg._density import check_density, spectral_density
from equidyn.linalg._lanczos import Eigenpairs, bottom_eigenpairs, top_eigenpairs
from equidyn.linalg._operator import Operator
from equidyn.linalg._rows import affordable_rows as affordable_rows
from equidyn.linalg._rows import inner, inner_on_device, length, to_host
from equidyn.linalg._trace import FEWEST_TRACE_MATVECS, estimate_trace

__all__ = [
    "FEWEST_TRACE_MATVECS",
    "Eigenpairs",
    "Operator",
    "bottom_eigenpairs",
    "check_density",
    "estimate_trace",
    "inner",
    "inner_on_device",
    "length",
    "spectral_density",
    "to_host",
    "top_eigenpairs",
]
