"""Spectra of symmetric operators that are known only by their products."""

from equidyn.linalg._lanczos import Eigenpairs, bottom_eigenpairs, top_eigenpairs
from equidyn.linalg._operator import Operator
from equidyn.linalg._rows import inner, length

__all__ = ["Eigenpairs", "Operator", "bottom_eigenpairs", "inner", "length", "top_eigenpairs"]
