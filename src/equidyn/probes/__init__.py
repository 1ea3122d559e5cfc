"""Measurements of training dynamics. A probe is any callable from an Objective to a dict of metrics."""

from equidyn.probes._averaging import NonEquivariantLoss
from equidyn.probes._batch_sharpness import BatchSharpness
from equidyn.probes._density import SpectralDensity
from equidyn.probes._equivariance import Equivariance, RotationEquivariance
from equidyn.probes._filter_spectrum import FilterSpectrum
from equidyn.probes._hessian_noise import HessianNoise
from equidyn.probes._landscape import LossLandscape
from equidyn.probes._lie import LieDerivative
from equidyn.probes._matrix import OfMatrix as OfMatrix
from equidyn.probes._metrics import Metrics, Probe
from equidyn.probes._noise import GradientNoise
from equidyn.probes._noise_spectrum import NoiseSpectrum
from equidyn.probes._norms import LayerNorms
from equidyn.probes._on_inputs import OnInputs as OnInputs
from equidyn.probes._sharpness import Sharpness
from equidyn.probes._spectrum import BatchSpectra, HessianSpectrum
from equidyn.probes._split import SymmetrySplit
from equidyn.probes._stability import Stability
from equidyn.probes._trace import HessianTrace

__all__ = [
    "BatchSharpness",
    "BatchSpectra",
    "Equivariance",
    "FilterSpectrum",
    "GradientNoise",
    "HessianNoise",
    "HessianSpectrum",
    "HessianTrace",
    "LayerNorms",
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
]
