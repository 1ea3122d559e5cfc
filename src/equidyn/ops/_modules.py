"""Deformable convolutions as modules."""

import math

import torch
from torch import Tensor, nn

from equidyn.ops._convolution import PerAxis, deform_conv2d, deform_conv3d, per_axis


class _DeformConv(nn.Module):
    _dims: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if min(in_channels, out_channels, groups) < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: in_channels ({in_channels}) and out_channels ({out_channels}) must be positive "
                f"multiples of groups ({groups})."
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, self._dims, least=1)
        self.stride = per_axis(name, "stride", stride, self._dims, least=1)
        self.padding = per_axis(name, "padding", padding, self._dims, least=0)
        self.dilation = per_axis(name, "dilation", dilation, self._dims, least=1)
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(out_channels, device=device, dtype=dtype)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Uniform within 1 / sqrt(fan in), as in torch's plain convolutions."""
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        convolve = deform_conv2d if self._dims == 2 else deform_conv3d
        return convolve(input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}, "
            f"padding={self.padding}, dilation={self.dilation}, groups={self.groups}, "
            f"bias={self.bias is not None}"
        )


class DeformConv2d(_DeformConv):
    """`deform_conv2d` with its own weight and bias, called as `layer(input, offset, mask=None)`.

    Its arguments and its `state_dict` are those of `torchvision.ops.DeformConv2d`.
    """

    _dims = 2


class DeformConv3d(_DeformConv):
    """`deform_conv3d` with its own weight and bias, called as `layer(input, offset, mask=None)`."""

    _dims = 3
