"""One network skeleton, and the convolutions that fill it."""

from equidyn.models._build import build_network
from equidyn.models._convolution import Convolution, PlainConv
from equidyn.models._deformable import DeformableConv
from equidyn.models._group import GroupConv, RelaxedGroupConv
from equidyn.models._load import load_model, read_checkpoint
from equidyn.models._networks import Classifier, Forecaster, Network
from equidyn.models._steerable import RelaxedSteerableConv, SteerableConv

__all__ = [
    "Classifier",
    "Convolution",
    "DeformableConv",
    "Forecaster",
    "GroupConv",
    "Network",
    "PlainConv",
    "RelaxedGroupConv",
    "RelaxedSteerableConv",
    "SteerableConv",
    "build_network",
    "load_model",
    "read_checkpoint",
]
