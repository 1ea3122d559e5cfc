"""Group convolution (Cohen and Welling 2016) and its relaxation (Wang, Walters and Yu 2022)."""

import math

import torch
from torch import Tensor, nn

from equidyn.errors import InputError, check_integer
from equidyn.models._convolution import Convolution
from equidyn.symmetry import FieldType


class _TurnedFilters(Convolution):
    """Each regular field has one free filter psi, and its channel h gets h psi.

    The regular fields are the output's. In a last layer, whose output is vectors or scalars, they are
    the input's, and the filter is the transpose. Either way this spans every equivariant filter.
    """

    source: Tensor
    sign: Tensor

    def __init__(self, in_type: FieldType, out_type: FieldType, kernel_size: int) -> None:
        super().__init__(in_type, out_type, kernel_size)
        self.transposed = set(out_type.fields) != {"regular"}
        regular, other = (in_type, out_type) if self.transposed else (out_type, in_type)
        if set(regular.fields) != {"regular"}:
            raise InputError("A group convolution needs only regular fields in its input or in its output.")
        self.free_shape = (len(regular.fields), other.size, kernel_size, kernel_size)
        # Turning a filter that holds its own positions, counted from 1, shows where entries go.
        positions = torch.arange(1, math.prod(self.free_shape[1:]) + 1).view(1, *self.free_shape[1:])
        turned = torch.cat([other.transform(positions, h) for h in range(len(other.group))]).flatten()
        self.register_buffer("source", turned.abs() - 1, persistent=False)
        self.register_buffer("sign", turned.sign().to(torch.get_default_dtype()), persistent=False)

    def _turn(self, free: Tensor) -> Tensor:
        """`[..., fields, channels, y, x]` to `[..., fields, group, channels * y * x]`."""
        turned = free.flatten(-3).index_select(-1, self.source) * self.sign
        return turned.unflatten(-1, (len(self.in_type.group), -1))

    def _arrange(self, turned: Tensor) -> Tensor:
        dense = turned.reshape(-1, *self.free_shape[1:])
        return dense.transpose(0, 1) if self.transposed else dense

    def _unturned(self, dense: Tensor) -> Tensor:
        """The free filters of an equivariant dense one: the identity's channel of each regular field."""
        return (dense.transpose(0, 1) if self.transposed else dense)[:: len(self.in_type.group)]


class GroupConv(_TurnedFilters):
    """The strictly equivariant layer."""

    def __init__(self, in_type: FieldType, out_type: FieldType, kernel_size: int = 3) -> None:
        super().__init__(in_type, out_type, kernel_size)
        self.weight = nn.Parameter(self.std * torch.randn(self.free_shape))

    def dense_filter(self) -> Tensor:
        return self._arrange(self._turn(self.weight))

    def start_from(self, strict: Convolution) -> None:
        self.weight.copy_(self._unturned(strict.dense_filter()))


class RelaxedGroupConv(_TurnedFilters):
    """The filter at element h is sum_l w_l(h) h psi_l, over `banks` filter banks psi_l.

    The weights w (`mixing`) start equal, which gives the strict layer.
    """

    def __init__(self, in_type: FieldType, out_type: FieldType, kernel_size: int = 3, banks: int = 3) -> None:
        super().__init__(in_type, out_type, kernel_size)
        check_integer("banks", banks)
        self.weight = nn.Parameter(self.std * torch.randn(banks, *self.free_shape))
        self.mixing = nn.Parameter(torch.full((banks, len(in_type.group)), banks**-0.5))

    def dense_filter(self) -> Tensor:
        return self._arrange((self._turn(self.weight) * self.mixing[:, None, :, None]).sum(0))

    def start_from(self, strict: Convolution) -> None:
        """Only the banks' mean is set. Banks that started equal would stay equal, and act as one."""
        mean = self._unturned(strict.dense_filter()) * len(self.weight) ** -0.5
        self.weight.add_(mean - self.weight.mean(0))

    def differences(self) -> Tensor:
        """w_l(g) - w_l(h) for every bank and every pair of distinct elements."""
        order = self.mixing.shape[1]
        return torch.stack([self.mixing - self.mixing.roll(shift, dims=1) for shift in range(1, order)])
