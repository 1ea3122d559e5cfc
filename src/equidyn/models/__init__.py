"""Plain, equivariant and relaxed convolutions, and the networks that are built from them."""

from equidyn.models._build import build_network, load_model, read_checkpoint, restore_network
from equidyn.models._convolution import Convolution, DeformableConv, PlainConv, RelaxedTranslationConv
from equidyn.models._group import GroupConv, RelaxedGroupConv, RelaxedScaleGroupConv, ScaleGroupConv
from equidyn.models._networks import Classifier, Forecaster, Network, SuperResolver
from equidyn.models._networks import FieldBatchNorm as FieldBatchNorm
from equidyn.models._steerable import RelaxedSteerableConv, SteerableConv
from equidyn.models._steerable import import_escnn as import_escnn

__all__ = [
    "Classifier",
    "Convolution",
    "DeformableConv",
    "Forecaster",
    "GroupConv",
    "Network",
    "PlainConv",
    "RelaxedGroupConv",
    "RelaxedScaleGroupConv",
    "RelaxedSteerableConv",
    "RelaxedTranslationConv",
    "ScaleGroupConv",
    "SteerableConv",
    "SuperResolver",
    "build_network",
    "load_model",
    "read_checkpoint",
    "restore_network",
]
