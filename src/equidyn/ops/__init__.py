"""Deterministic sampling and deformable convolution, differentiable to any order."""

from equidyn.ops._autograd import TangentSum as TangentSum
from equidyn.ops._convolution import DeformConv2d, DeformConv3d, deform_conv2d, deform_conv3d
from equidyn.ops._dispatch import has_kernels as has_kernels
from equidyn.ops._dispatch import is_autocasting as is_autocasting
from equidyn.ops._dispatch import meta_as as meta_as
from equidyn.ops._dispatch import without_autocast as without_autocast
from equidyn.ops._extension import build_info
from equidyn.ops._intercept import intercept
from equidyn.ops._sampler import grid_sample
from equidyn.ops._winograd import winograd_convolution as winograd_convolution
from equidyn.ops._winograd import winograd_filter_gradient as winograd_filter_gradient

__all__ = [
    "DeformConv2d",
    "DeformConv3d",
    "build_info",
    "deform_conv2d",
    "deform_conv3d",
    "grid_sample",
    "intercept",
]
