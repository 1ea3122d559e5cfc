"""Measurements of training dynamics. A probe is any callable from an `Objective` to a dict of metrics.

To write one, see `equidyn.probes.protocol`, `equidyn.probes.uncertainty` and `equidyn.probes.eigen`.
"""

from equidyn.probes.curvature import BatchSpectra, HessianSpectrum, HessianTrace, SpectralDensity
from equidyn.probes.noise import GradientNoise, HessianNoise, NoiseSpectrum
from equidyn.probes.norms import LayerNorms
from equidyn.probes.protocol import Metrics, Probe
from equidyn.probes.sharpness import BatchSharpness, LossLandscape, Sharpness
from equidyn.probes.stability import Stability
from equidyn.probes.symmetry import (
    Equivariance,
    FilterSpectrum,
    IrrepSpectrum,
    LieAttribution,
    LieDerivative,
    NonEquivariantLoss,
    RotationEquivariance,
    SymmetrySplit,
)
from equidyn.probes.tracking import TrackedSpectrum
from equidyn.probes.update import UpdateCurvature

__all__ = [
    "BatchSharpness",
    "BatchSpectra",
    "Equivariance",
    "FilterSpectrum",
    "GradientNoise",
    "HessianNoise",
    "HessianSpectrum",
    "HessianTrace",
    "IrrepSpectrum",
    "LayerNorms",
    "LieAttribution",
    "LieDerivative",
    "LossLandscape",
    "Metrics",
    "NoiseSpectrum",
    "NonEquivariantLoss",
    "Probe",
    "RotationEquivariance",
    "Sharpness",
    "SpectralDensity",
    "Stability",
    "SymmetrySplit",
    "TrackedSpectrum",
    "UpdateCurvature",
]
