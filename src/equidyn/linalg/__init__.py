"""Eigenpairs of symmetric operators that are known only by their products."""

from equidyn.linalg._lanczos import Eigenpairs, Operator, bottom_eigenpairs, top_eigenpairs

__all__ = ["Eigenpairs", "Operator", "bottom_eigenpairs", "top_eigenpairs"]
