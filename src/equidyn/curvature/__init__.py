"""Curvature matrices of an objective, as operators."""

from equidyn.curvature._matrices import GaussNewton, GradientCovariance, Hessian, effective_sizes

__all__ = ["GaussNewton", "GradientCovariance", "Hessian", "effective_sizes"]
