"""Steerable convolution (Weiler and Cesa 2019) and its relaxation (Wang, Walters and Yu 2022)."""

import torch
from torch import Tensor, nn

from equidyn.errors import InputError
from equidyn.models._convolution import Convolution
from equidyn.models._escnn import steerable_basis
from equidyn.symmetry import FieldType


class SteerableConv(Convolution):
    """Between each pair of fields, the filter is a combination of escnn's equivariant basis."""

    basis: Tensor

    def __init__(self, in_type: FieldType, out_type: FieldType, kernel_size: int = 3) -> None:
        super().__init__(in_type, out_type, kernel_size)
        if len(set(in_type.fields)) > 1 or len(set(out_type.fields)) > 1:
            raise InputError(
                "A steerable convolution takes one kind of field and gives one. Use model=group."
            )
        basis = steerable_basis(in_type.group, in_type.fields[0], out_type.fields[0], kernel_size)
        self.register_buffer("basis", basis.to(torch.get_default_dtype(), copy=True))  # saved in checkpoints
        std = self.std / self.basis.square().sum(0).mean().sqrt()
        self.weight = nn.Parameter(std * torch.randn(len(out_type.fields), len(in_type.fields), len(basis)))

    def dense_filter(self) -> Tensor:
        return torch.einsum("oib,bpqyx->opiqyx", self.weight, self.basis).reshape(self.filter_shape)

    def start_from(self, strict: Convolution) -> None:
        """`strict` is steerable too: the basis does not span every equivariant filter."""
        coefficients = strict.get_parameter("weight")
        self.weight.copy_(coefficients.view(*coefficients.shape, *[1] * (self.weight.ndim - 3)))


class RelaxedSteerableConv(SteerableConv):
    """The coefficients may differ per kernel position. They start constant, which gives the strict layer."""

    def __init__(self, in_type: FieldType, out_type: FieldType, kernel_size: int = 3) -> None:
        super().__init__(in_type, out_type, kernel_size)
        if kernel_size == 1:
            raise InputError("A 1x1 filter has no positions to relax. Set kernel_size to 3 or more.")
        constant = self.weight.detach()[..., None, None]
        self.weight = nn.Parameter(constant.repeat(1, 1, 1, kernel_size, kernel_size))

    def dense_filter(self) -> Tensor:
        return torch.einsum("oibyx,bpqyx->opiqyx", self.weight, self.basis).reshape(self.filter_shape)

    def differences(self) -> Tensor:
        """Between the coefficients of neighbouring positions, along both kernel axes."""
        return torch.cat([self.weight.diff(dim=-2).flatten(), self.weight.diff(dim=-1).flatten()])
