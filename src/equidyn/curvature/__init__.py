"""Curvature matrices of an objective, as operators."""

from equidyn.curvature._covariance import GradientCovariance, effective_sizes
from equidyn.curvature._gauss_newton import GaussNewton
from equidyn.curvature._hessian import Hessian

__all__ = ["GaussNewton", "GradientCovariance", "Hessian", "effective_sizes"]
