"""Deformable convolution (Dai et al. 2017), through equidyn's kernels."""

import torch
from torch import Tensor, nn

from equidyn import ops
from equidyn.errors import InputError
from equidyn.models._convolution import PlainConv
from equidyn.models._sliding import convolve, wrap
from equidyn.symmetry import FieldType


class DeformableConv(PlainConv):
    """A plain filter whose taps are moved by offsets, which a second convolution predicts from the input.

    The offsets start at zero, so the layer starts as `PlainConv`. Every tap then lies on a kink of the
    linear sampler, so curvature at step 0 is one-sided. In 3D the second convolution is pointwise: with 27
    taps for each of 81 offsets, it would take most of a network's parameters.
    """

    def __init__(self, in_type: FieldType, out_type: FieldType, kernel_size: int = 3) -> None:
        super().__init__(in_type, out_type, kernel_size)
        dim = in_type.group.dim
        offsets, kernel = dim * kernel_size**dim, self.filter_shape[2:] if dim == 2 else (1, 1, 1)
        self.offset_weight = nn.Parameter(torch.zeros(offsets, in_type.size, *kernel))
        self.offset_bias = nn.Parameter(torch.zeros(offsets))

    def forward(self, x: Tensor) -> Tensor:
        padding = self.kernel_size // 2
        offset = convolve(x, self.offset_weight, self.offset_bias, periodic=self.periodic)
        if self.periodic:
            x, offset, padding = wrap(x, padding), self._into_one_period(offset), 0
        deform = ops.deform_conv2d if self.in_type.group.dim == 2 else ops.deform_conv3d
        return deform(x, offset, self.dense_filter(), self.dense_bias(), padding=padding)

    def _into_one_period(self, offset: Tensor) -> Tensor:
        """Less the whole periods that would take a tap off the wrapped field."""
        if self.kernel_size == 1:
            raise InputError("A deformable filter of size 1 cannot wrap. Set model.kernel_size to 3 or more.")
        space, dim = offset.shape[2:], offset.ndim - 2
        offset = offset.to(torch.promote_types(offset.dtype, torch.float32))  # half cannot hold a period
        taps, pixels = (
            torch.stack(torch.meshgrid(*(torch.arange(n).to(offset) for n in shape), indexing="ij"))
            for shape in (self.filter_shape[2:], space)
        )
        offset = offset.unflatten(1, (-1, dim))  # [batch, taps, axes, *space]
        places = offset.detach() + pixels + taps.flatten(1).T.reshape(-1, dim, *[1] * dim)
        periods = offset.new_tensor(space).view(dim, *[1] * dim)
        return (offset - periods * (places / periods).floor()).flatten(1, 2)
