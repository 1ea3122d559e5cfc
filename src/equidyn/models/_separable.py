"""Separable group convolution (Knigge, Romero and Bekkers 2022)."""

from collections.abc import Callable

import torch
from torch import Tensor

from equidyn.models._convolution import Convolution, Layer, PlainConv
from equidyn.symmetry import FieldType


class Separable(Layer):
    """Two group convolutions: `spatial` filters each channel by itself, and `pointwise` mixes the channels.

    Between regular fields f' and f, the filter at the identity is K[f, f', h] psi[f'](h^-1 p). The layer has
    no `dense_filter`, so that the probes see the two factors.
    """

    def __init__(
        self, factor: Callable[..., Convolution], in_type: FieldType, out_type: FieldType, kernel_size: int
    ) -> None:
        super().__init__(in_type, out_type)
        self.spatial = factor(in_type, in_type, kernel_size=kernel_size, depthwise=True)
        self.pointwise = factor(in_type, out_type, kernel_size=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.pointwise(self.spatial(x))

    def multiplied_out(self) -> PlainConv:
        """One convolution, with the product of the two filters and no bias."""
        with torch.random.fork_rng(devices=[]):
            dense = PlainConv(self.in_type, self.out_type, self.spatial.kernel_size)
        dense.weight.data = (self.pointwise.dense_filter() * self.spatial.dense_filter()[:, 0]).detach()
        return dense
