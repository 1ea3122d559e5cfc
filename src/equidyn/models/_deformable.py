"""Deformable convolution (Dai et al. 2017), through equidyn's kernels."""

import torch
from torch import Tensor, nn

from equidyn import ops
from equidyn.models._convolution import PlainConv
from equidyn.symmetry import FieldType


class DeformableConv(PlainConv):
    """A plain filter whose taps are moved by offsets, which a second convolution predicts from the input.

    The offsets start at zero, so the layer starts as `PlainConv`. Every tap then lies on a kink of the
    linear sampler, so curvature at step 0 is one-sided.
    """

    def __init__(self, in_type: FieldType, out_type: FieldType, kernel_size: int = 3) -> None:
        super().__init__(in_type, out_type, kernel_size)
        self.offset_weight = nn.Parameter(torch.zeros(2 * kernel_size**2, *self.filter_shape[1:]))
        self.offset_bias = nn.Parameter(torch.zeros(2 * kernel_size**2))

    def forward(self, x: Tensor) -> Tensor:
        padding = self.kernel_size // 2
        offset = nn.functional.conv2d(x, self.offset_weight, self.offset_bias, padding=padding)
        return ops.deform_conv2d(x, offset, self.dense_filter(), self.dense_bias(), padding=padding)
