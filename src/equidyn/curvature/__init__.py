"""Curvature matrices of an objective, as operators."""

from equidyn.curvature._hessian import Hessian

__all__ = ["Hessian"]
