"""Group convolution over scales (Worrall and Welling 2019), and its relaxation (Wang, Walters, Yu 2022)."""

import math
from functools import reduce

import torch
from torch import Tensor, nn

from equidyn.errors import InputError, check_choice, check_integer, check_number
from equidyn.models._banks import equal_mixing, pair_differences
from equidyn.models._convolution import Convolution
from equidyn.symmetry import FieldType


class _StretchedFilters(Convolution):
    """A hidden field has a channel for each scale s, which psi, stretched by s, takes to the same scale.

    There are `scales` of them, from 1 to `largest` in equal ratios. Stretching moves the tap at p to s p,
    and shares it linearly between the pixels around that point, which keeps the filter's sum and scales its
    slope. For a whole s it is a dilation. So a field that is enlarged by a whole ratio of two scales gives
    the same values, at the larger scale.

    The `first` layer gives every scale the same input, and the `last` sums over them. The types count
    hidden channels as scalars, as no rotation acts on them.
    """

    hidden_field = "scalar"
    has_action = False

    stretch: Tensor

    def __init__(
        self,
        in_type: FieldType,
        out_type: FieldType,
        kernel_size: int,
        scales: int,
        largest: float,
        place: str,
    ) -> None:
        super().__init__(in_type, out_type, kernel_size)
        check_integer("scales", scales, least=2)
        check_number("largest", largest, below=64)
        check_choice("place", place, ("first", "hidden", "last"))
        if largest <= 1 or kernel_size == 1:
            raise InputError("All scales are alike. Set model.layer.largest and model.kernel_size above 1.")
        self.scales, self.place, dim = scales, place, in_type.group.dim
        shares = (1 if place == "last" else scales, 1 if place == "first" else scales)
        if out_type.size % shares[0] or in_type.size % shares[1]:
            raise InputError(f"A hidden field has {scales} channels. Make the width a multiple of that.")
        outputs, inputs = out_type.size // shares[0], in_type.size // shares[1]
        self.free_shape = (outputs, inputs, kernel_size**dim)
        if place == "hidden":
            self.groups, self.std = scales, self.std * scales**0.5
        if place != "last":
            self.n_fields, self.bias = outputs, nn.Parameter(torch.zeros(outputs))

        reach = math.ceil(largest * (kernel_size // 2))
        self.filter_shape = (out_type.size, in_type.size // self.groups, *[2 * reach + 1] * dim)
        taps, pixels = (torch.arange(-n, n + 1, dtype=torch.float64) for n in (kernel_size // 2, reach))
        hats = [(1 - (largest ** (s / (scales - 1)) * taps[:, None] - pixels).abs()) for s in range(scales)]
        stretch = torch.stack([reduce(torch.kron, [hat.relu()] * dim) for hat in hats])
        self.register_buffer("stretch", stretch.to(torch.get_default_dtype()), persistent=False)

    def _arrange(self, free: Tensor) -> Tensor:
        """From `[scales or 1, out fields, in fields, taps]`. A grouped filter has the scales outermost."""
        stretched = free @ self.stretch[:, None]
        return stretched.movedim(0, {"hidden": 0, "first": 1, "last": 2}[self.place]).reshape(
            self.filter_shape
        )

    def dense_bias(self) -> Tensor | None:
        if self.bias is None or self.place == "last":
            return super().dense_bias()
        return self.bias.repeat(self.scales) if self.groups > 1 else self.bias.repeat_interleave(self.scales)

    def forward(self, x: Tensor) -> Tensor:
        if self.place != "hidden":
            return super().forward(x)
        by_scale = x.unflatten(1, (-1, self.scales)).transpose(1, 2).flatten(1, 2)
        return super().forward(by_scale).unflatten(1, (self.scales, -1)).transpose(1, 2).flatten(1, 2)


class ScaleGroupConv(_StretchedFilters):
    """All scales share one filter."""

    def __init__(
        self,
        in_type: FieldType,
        out_type: FieldType,
        kernel_size: int = 3,
        *,
        scales: int,
        largest: float,
        place: str = "hidden",
    ) -> None:
        super().__init__(in_type, out_type, kernel_size, scales, largest, place)
        self.weight = nn.Parameter(self.std * torch.randn(self.free_shape))

    def dense_filter(self) -> Tensor:
        return self._arrange(self.weight[None])


class RelaxedScaleGroupConv(_StretchedFilters):
    """The filter at scale s is sum_l w_l(s) psi_l, stretched. The weights w (`mixing`) start equal."""

    def __init__(
        self,
        in_type: FieldType,
        out_type: FieldType,
        kernel_size: int = 3,
        banks: int = 3,
        *,
        scales: int,
        largest: float,
        place: str = "hidden",
    ) -> None:
        super().__init__(in_type, out_type, kernel_size, scales, largest, place)
        self.mixing = equal_mixing(banks, scales)
        self.weight = nn.Parameter(self.std * torch.randn(banks, *self.free_shape))

    def dense_filter(self) -> Tensor:
        return self._arrange(torch.einsum("ls,loit->soit", self.mixing, self.weight))

    def differences(self) -> Tensor:
        return pair_differences(self.mixing)
