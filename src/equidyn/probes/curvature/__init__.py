"""Probes of the Hessian and the Gauss-Newton matrix."""

from equidyn.probes.curvature._spectrum import (
    BatchSpectra,
    HessianSpectrum,
    HessianTrace,
    MatrixProbe,
    SpectralDensity,
)
from equidyn.probes.curvature._stability import Stability

__all__ = ["BatchSpectra", "HessianSpectrum", "HessianTrace", "MatrixProbe", "SpectralDensity", "Stability"]
