"""Measurements of training dynamics. A probe is any callable from an Objective to a dict of metrics."""

from equidyn.probes._equivariance import Equivariance
from equidyn.probes._metrics import Metrics, Probe
from equidyn.probes._noise import GradientNoise
from equidyn.probes._sharpness import Sharpness
from equidyn.probes._spectrum import HessianSpectrum

__all__ = ["Equivariance", "GradientNoise", "HessianSpectrum", "Metrics", "Probe", "Sharpness"]
