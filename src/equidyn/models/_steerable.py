"""Steerable convolution (Weiler and Cesa 2019) and its relaxation (Wang, Walters and Yu 2022)."""

import torch
from torch import Tensor, nn

from equidyn.errors import InputError
from equidyn.models._banks import neighbour_differences
from equidyn.models._convolution import Convolution
from equidyn.models._escnn import steerable_basis
from equidyn.symmetry import FieldType


class SteerableConv(Convolution):
    """Between each pair of fields, the filter is a combination of escnn's equivariant basis.

    In 3D that basis would take up to 230 MB a layer, so it is kept as two factors with the same span. One
    side is regular, and its channel h has the elements rho(h) e_c f_b(h^-1 p): the f_b are escnn's basis
    from a scalar field, and the e_c are the channels of a field on the other side.
    """

    basis: Tensor
    rho: Tensor | None

    def __init__(self, in_type: FieldType, out_type: FieldType, kernel_size: int = 3) -> None:
        super().__init__(in_type, out_type, kernel_size)
        if len(set(in_type.fields)) > 1 or len(set(out_type.fields)) > 1:
            raise InputError(
                "A steerable convolution takes one kind of field and gives one. Use model=group."
            )
        group, kinds, dtype = (
            in_type.group,
            (in_type.fields[0], out_type.fields[0]),
            torch.get_default_dtype(),
        )
        rho = None
        if group.dim == 3:
            if "regular" not in kinds:
                raise InputError(
                    "A steerable 3D convolution needs regular fields in its input or its output."
                )
            other = FieldType(group, [kinds[0] if kinds[1] == "regular" else kinds[1]])
            identity, kinds = torch.eye(other.size, dtype=torch.float64), ("scalar", "regular")
            rho = torch.stack([other.transform(identity, h).T for h in range(len(group))]).to(dtype)
        basis = steerable_basis(group, *kinds, kernel_size)
        self.register_buffer("basis", basis.to(dtype, copy=True))  # saved in checkpoints
        self.register_buffer("rho", rho, persistent=False)
        std = self.std / self.basis.square().sum(0).mean().sqrt()
        elements = len(basis) * (1 if rho is None else rho.shape[-1])
        self.weight = nn.Parameter(std * torch.randn(len(out_type.fields), len(in_type.fields), elements))

    def dense_filter(self) -> Tensor:
        taps = "zyx"[-self.in_type.group.dim :]
        own = taps if self.weight.ndim > 3 else ""  # a relaxed layer has coefficients for each position
        if self.rho is None:
            return torch.einsum(f"oib{own},bpqyx->opiqyx", self.weight, self.basis).reshape(self.filter_shape)
        channels = "ohiq" if self.out_type.fields[0] == "regular" else "oqih"
        weight = self.weight.unflatten(2, (-1, len(self.basis)))
        unturned = torch.einsum(f"oicb{own},bhzyx->oichzyx", weight, self.basis[:, :, 0])
        return torch.einsum(f"oichzyx,hqc->{channels}zyx", unturned, self.rho).reshape(self.filter_shape)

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
        kernel = self.filter_shape[2:]
        constant = self.weight.detach().view(*self.weight.shape, *[1] * len(kernel))
        self.weight = nn.Parameter(constant.repeat(1, 1, 1, *kernel))

    def differences(self) -> Tensor:
        """Between the coefficients of neighbouring positions, along every kernel axis."""
        return neighbour_differences(self.weight, self.in_type.group.dim)
