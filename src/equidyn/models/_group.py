"""Group convolution (Cohen and Welling 2016) and its relaxation (Wang, Walters and Yu 2022)."""

import math

import torch
from torch import Tensor, nn

from equidyn.errors import InputError
from equidyn.models._banks import equal_mixing, pair_differences, set_mixture
from equidyn.models._convolution import Convolution
from equidyn.models._turning import Turning
from equidyn.symmetry import FieldType


class _TurnedFilters(Convolution):
    """Each regular field has one free filter psi, and its channel h gets h psi.

    The regular fields are the output's. In a last layer, whose output is vectors or scalars, they are
    the input's, and the filter is the transpose. Either way this spans every equivariant filter.

    A `depthwise` layer, the spatial factor of a separable one, filters each channel by itself. It has no
    bias, and keeps the variance of its input.
    """

    def __init__(self, in_type: FieldType, out_type: FieldType, kernel_size: int, depthwise: bool) -> None:
        super().__init__(in_type, out_type, kernel_size)
        self.transposed = set(out_type.fields) != {"regular"}
        regular, other = (in_type, out_type) if self.transposed else (out_type, in_type)
        if set(regular.fields) != {"regular"}:
            raise InputError("A group convolution needs only regular fields in its input or in its output.")
        kernel = self.filter_shape[2:]
        if depthwise:
            if in_type != out_type:
                raise InputError("A depthwise layer keeps its fields as they are. Use model.separable=true.")
            other, self.groups, self.bias = FieldType(other.group, ["scalar"]), other.size, None
            self.filter_shape, self.std = (self.groups, 1, *kernel), math.prod(kernel) ** -0.5
        self.free_shape = (len(regular.fields), other.size, *kernel)
        self._turn = Turning(other, kernel_size)

    def _arrange(self, turned: Tensor) -> Tensor:
        dense = turned.reshape(-1, *self.free_shape[1:])
        return dense.transpose(0, 1) if self.transposed else dense

    def _unturned(self, dense: Tensor) -> Tensor:
        """The free filters of an equivariant dense one: the identity's channel of each regular field."""
        return (dense.transpose(0, 1) if self.transposed else dense)[:: len(self.in_type.group)]


class GroupConv(_TurnedFilters):
    """The strictly equivariant layer."""

    def __init__(
        self, in_type: FieldType, out_type: FieldType, kernel_size: int = 3, *, depthwise: bool = False
    ) -> None:
        super().__init__(in_type, out_type, kernel_size, depthwise)
        self.weight = nn.Parameter(self.std * torch.randn(self.free_shape))

    def dense_filter(self) -> Tensor:
        return self._arrange(self._turn(self.weight))

    def start_from(self, strict: Convolution) -> None:
        self.weight.copy_(self._unturned(strict.dense_filter()))


class RelaxedGroupConv(_TurnedFilters):
    """The filter at element h is sum_l w_l(h) h psi_l, over `banks` filter banks psi_l.

    The weights w (`mixing`) start equal, which gives the strict layer.
    """

    def __init__(
        self,
        in_type: FieldType,
        out_type: FieldType,
        kernel_size: int = 3,
        banks: int = 3,
        *,
        depthwise: bool = False,
    ) -> None:
        super().__init__(in_type, out_type, kernel_size, depthwise)
        mixing = equal_mixing(banks, len(in_type.group))
        self.weight = nn.Parameter(self.std * torch.randn(banks, *self.free_shape))
        self.mixing = mixing

    def dense_filter(self) -> Tensor:
        turned = self._turn(self.weight).unflatten(-1, (len(self.in_type.group), -1))
        return self._arrange((turned * self.mixing[:, None, :, None]).sum(0))

    def start_from(self, strict: Convolution) -> None:
        set_mixture(self.weight, self._unturned(strict.dense_filter()))

    def differences(self) -> Tensor:
        return pair_differences(self.mixing)
