"""Probes of a model's equivariance, and of the curvature in the space of its filters."""

from equidyn.probes.symmetry._averaging import NonEquivariantLoss
from equidyn.probes.symmetry._equivariance import Equivariance, InputProbe, RotationEquivariance
from equidyn.probes.symmetry._filter_curvature import FilterSpectrum, SymmetrySplit
from equidyn.probes.symmetry._irreps import IrrepSpectrum
from equidyn.probes.symmetry._lie import LieDerivative
from equidyn.probes.symmetry._lie_attribution import LieAttribution

__all__ = [
    "Equivariance",
    "FilterSpectrum",
    "InputProbe",
    "IrrepSpectrum",
    "LieAttribution",
    "LieDerivative",
    "NonEquivariantLoss",
    "RotationEquivariance",
    "SymmetrySplit",
]
