"""Group convolutions over rotations and over scales, strict and relaxed."""

import math
from collections.abc import Callable
from functools import cache, lru_cache, reduce
from itertools import product

import torch
from torch import Tensor, nn

from equidyn import ops
from equidyn.errors import InputError, check_choice, check_integer, check_number
from equidyn.models._convolution import (
    Convolution,
    Layer,
    PlainConv,
    equal_mixing,
    forked_rng,
    pair_differences,
    set_mixture,
)
from equidyn.symmetry import FieldType, Group, exact_tensor, move_pixels, positions


class _GroupConvBase(Convolution):
    """Each regular field has one free filter psi, and its channel h gets the rotated filter h psi.

    The regular fields are the output's. In a last layer, whose output is vectors or scalars, they are the
    input's, and the filter is transposed. Either way this spans every equivariant filter.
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
        self._rotate = _FilterRotation(other, kernel_size)

    def weight_matrices(self, tensor: Tensor) -> Tensor | None:
        """One for each bank. A depthwise layer's rows act on different channels, and so form no matrix."""
        if self.groups > 1:
            return None
        banks = tensor if tensor.ndim > len(self.free_shape) else tensor[None]
        return banks.transpose(1, 2) if self.transposed else banks

    def _as_dense(self, rotated: Tensor) -> Tensor:
        dense = rotated.reshape(-1, *self.free_shape[1:])
        return dense.transpose(0, 1) if self.transposed else dense

    def _free_filters(self, dense: Tensor) -> Tensor:
        """The free filters of an equivariant dense one: the identity's channel of each regular field."""
        return (dense.transpose(0, 1) if self.transposed else dense)[:: len(self.in_type.group)]


class GroupConv(_GroupConvBase):
    """Group convolution (Cohen and Welling 2016), which is strictly equivariant.

    Channel h of a regular field is computed with the filter `(h psi)(p) = rho(h) psi(h^-1 p)`, where psi is
    that field's `weight` and rho acts on the channels of the other side. It is exact for the elements that
    map the pixel grid to itself. For others, such as 45 degrees, psi is interpolated.

    Args:
        in_type: The input's fields. These or the output's must all be regular.
        out_type: The output's fields.
        kernel_size: The filter's odd number of taps along each axis.
        depthwise: Filter each channel by itself, as the spatial factor of a separable convolution does. The
            layer then has no bias, and keeps the variance of its input.

    Examples:
        >>> from equidyn import assert_equivariant
        >>> layer = GroupConv(FieldType("c4", ["vector"]), FieldType("c4", ["regular"] * 3))
        >>> layer.weight.shape, layer.dense_filter().shape
        (torch.Size([3, 2, 3, 3]), torch.Size([12, 2, 3, 3]))
        >>> assert_equivariant(layer, torch.randn(5, 2, 8, 8))
    """

    def __init__(
        self, in_type: FieldType, out_type: FieldType, kernel_size: int = 3, *, depthwise: bool = False
    ) -> None:
        super().__init__(in_type, out_type, kernel_size, depthwise)
        self.weight = nn.Parameter(self.std * torch.randn(self.free_shape))

    def dense_filter(self) -> Tensor:
        return self._as_dense(self._rotate(self.weight))

    def start_from(self, strict: Convolution) -> None:
        self.weight.copy_(self._free_filters(strict.dense_filter()))


class RelaxedGroupConv(_GroupConvBase):
    """Relaxed group convolution (Wang, Walters and Yu 2022), which can learn to break the symmetry.

    The filter of channel h is `sum_l w_l(h) h psi_l`. The `[banks, group elements]` weights w (`mixing`)
    start equal, which gives `GroupConv`. The other arguments are that layer's.

    Args:
        banks: The number of filter banks psi_l.

    Examples:
        >>> regular = FieldType("c4", ["regular"])
        >>> layer = RelaxedGroupConv(regular, regular, banks=2)
        >>> layer.mixing.shape, layer.differences().abs().max().item()
        (torch.Size([2, 4]), 0.0)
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
        rotated = self._rotate(self.weight).unflatten(-1, (len(self.in_type.group), -1))
        return self._as_dense((rotated * self.mixing[:, None, :, None]).sum(0))

    def start_from(self, strict: Convolution) -> None:
        set_mixture(self.weight, self._free_filters(strict.dense_filter()))

    def differences(self) -> Tensor:
        return pair_differences(self.mixing)


class Separable(Layer):
    """Separable group convolution (Knigge, Romero and Bekkers 2022).

    `spatial` filters each channel by itself, and `pointwise` mixes the channels. Between regular fields f'
    and f, the filter at the identity is K[f, f', h] psi[f'](h^-1 p). The layer has no `dense_filter`, so that
    the probes see the two factors.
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
        with forked_rng():
            dense = PlainConv(self.in_type, self.out_type, self.spatial.kernel_size)
        dense.weight.data = (self.pointwise.dense_filter() * self.spatial.dense_filter()[:, 0]).detach()
        return dense


class _FilterRotation(nn.Module):
    """Rotates filters by every element h of the group: (h psi)(p) = rho(h) psi(h^-1 p).

    It maps `[..., channels, (z,) y, x]` to `[..., group * channels * taps]`. Each h is g r, where g maps the
    grid to itself and r is one of a few coset representatives. Only the r psi are interpolated, and g then
    permutes and negates their entries. So equivariance under the grid's subgroup is exact.
    """

    source: Tensor
    sign: Tensor
    channel_matrices: Tensor | None

    def __init__(self, channels: FieldType, kernel_size: int) -> None:
        super().__init__()
        group, dtype = channels.group, torch.get_default_dtype()
        self.dim = group.dim
        others = _cosets(group)[0][1:]
        self.copies = 1 + len(others)
        self.resampling = _Resampling(group, others, kernel_size) if others and kernel_size > 1 else None
        matrices = None
        if others and "vector" in channels.fields:  # the one kind whose channels r does not just permute
            identity = torch.eye(channels.size, dtype=torch.float64)
            matrices = torch.stack([channels.transform(identity, r).T for r in (0, *others)]).to(dtype)
        self.register_buffer("channel_matrices", matrices, persistent=False)
        entries = _rotated_entries(channels, kernel_size)
        self.register_buffer("source", entries.abs() - 1, persistent=False)
        self.register_buffer("sign", entries.sign().to(dtype), persistent=False)
        self.has_signs = "vector" in channels.fields
        self.to(torch.get_default_device())  # geometry is worked out on the CPU

    def forward(self, free: Tensor) -> Tensor:
        # Each view costs time in a small layer, so a group that keeps the grid skips the representatives.
        entries = free.flatten(-self.dim - 1) if self.copies == 1 else self._representatives(free)
        rotated = entries.index_select(-1, self.source)
        return rotated * self.sign if self.has_signs else rotated

    def _representatives(self, free: Tensor) -> Tensor:
        """Every r psi, as `[..., representatives * channels * taps]`."""
        copies = free.flatten(-self.dim).unsqueeze(-3)
        if self.resampling is not None:
            copies = torch.cat([copies, self.resampling(free)], dim=-3)
        copies = copies.expand(*copies.shape[:-3], self.copies, -1, -1)
        return (copies if self.channel_matrices is None else self.channel_matrices @ copies).flatten(-3)


class _Resampling(nn.Module):
    """`[..., channels, (z,) y, x]` to `[..., elements, channels, taps]`: psi(r^-1 p), by linear sampling.

    On so few taps, interpolation alone distorts a filter's sum and slope, which decide its response to a
    smooth field. So the least-norm correction is added that gives the result the moments of the exactly
    rotated filter, up to the second. The layer is then exactly equivariant on quadratic polynomials.
    """

    grid: Tensor
    residual: Tensor  # the projection that removes a filter's moments
    moments: Tensor  # from a filter to the least-norm filters with the moments of its rotations

    def __init__(self, group: Group, elements: list[int], kernel_size: int) -> None:
        super().__init__()
        self.kernel, dtype = (kernel_size,) * group.dim, torch.get_default_dtype()
        taps = positions(torch.empty(0, 0, *self.kernel)).flatten(0, -2)
        matrices = torch.stack([group.matrix(r) for r in elements])
        grid = (taps @ matrices * (2 / kernel_size)).view(1, -1, *self.kernel[1:], group.dim)
        from_moments = torch.linalg.pinv(_monomials(taps))
        residual = torch.eye(len(taps), dtype=torch.float64, device="cpu") - _monomials(taps) @ from_moments
        moments = (_monomials(taps @ matrices.mT) @ from_moments).transpose(0, 1).flatten(1)
        for name, values in (("grid", grid), ("residual", residual), ("moments", moments)):
            self.register_buffer(name, values.to(dtype), persistent=False)

    def forward(self, free: Tensor) -> Tensor:
        taps = math.prod(self.kernel)
        sampled = ops.grid_sample(free.reshape(1, -1, *self.kernel), self.grid).reshape(-1, taps)
        rotated = (sampled @ self.residual).flatten() + (free.reshape(-1, taps) @ self.moments).flatten()
        return rotated.view(*free.shape[: -len(self.kernel)], -1, taps).transpose(-2, -3)


def _monomials(points: Tensor) -> Tensor:
    """`[..., points, dim]` to `[..., points, monomials]`, of degree 2 at most."""
    powers = [power for power in product(range(3), repeat=points.shape[-1]) if sum(power) <= 2]
    return (points[..., None, :] ** exact_tensor(powers)).prod(-1)


@cache
def _cosets(group: Group) -> tuple[list[int], dict[int, tuple[int, int]]]:
    """The coset representatives r, the identity first; and for each h = g r, its g and its r's index."""
    representatives: list[int] = []
    factors: dict[int, tuple[int, int]] = {}
    for h in range(len(group)):
        if h not in factors:
            factors |= {group.product(g, h): (g, len(representatives)) for g in group.grid_elements}
            representatives.append(h)
    return representatives, factors


@lru_cache(maxsize=32)  # the layers of a network are mostly alike
def _rotated_entries(channels: FieldType, kernel_size: int) -> Tensor:
    """For each entry of each h psi, the signed, 1-based index of its source among all the r psi."""
    group, rows = channels.group, []
    taps = torch.arange(kernel_size**group.dim, device="cpu").view(1, 1, *[kernel_size] * group.dim)
    labels = exact_tensor(range(1, channels.size + 1))[None]
    for h, (g, coset) in sorted(_cosets(group)[1].items()):
        moved = channels.transform(labels, g if "vector" in channels.fields else h).long().T
        starts = (coset * channels.size + moved.abs() - 1) * taps.numel() + 1
        rows.append(moved.sign() * (starts + move_pixels(taps, group.matrix(g), "zeros").flatten()))
    return torch.cat(rows).flatten()


class _ScaleConvBase(Convolution):
    """Stretching a filter by s moves the tap at p to s p, and shares it linearly between the nearest pixels.

    That keeps the filter's sum and scales its slope. The field types count hidden channels as scalars, since
    no rotation acts on them.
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
        per_output, per_input = 1 if place == "last" else scales, 1 if place == "first" else scales
        if out_type.size % per_output or in_type.size % per_input:
            raise InputError(f"A hidden field has {scales} channels. Make the width a multiple of that.")
        outputs, inputs = out_type.size // per_output, in_type.size // per_input
        self.free_shape = (outputs, inputs, kernel_size**dim)
        if place == "hidden":
            self.groups, self.std = scales, self.std * scales**0.5
        if place != "last":
            self.n_fields, self.bias = outputs, nn.Parameter(torch.zeros(outputs))

        radius = math.ceil(largest * (kernel_size // 2))
        self.filter_shape = (out_type.size, in_type.size // self.groups, *[2 * radius + 1] * dim)
        taps, pixels = (torch.arange(-n, n + 1, dtype=torch.float64) for n in (kernel_size // 2, radius))
        hats = [(1 - (largest ** (s / (scales - 1)) * taps[:, None] - pixels).abs()) for s in range(scales)]
        stretch = torch.stack([reduce(torch.kron, [hat.relu()] * dim) for hat in hats])
        self.register_buffer("stretch", stretch.to(torch.get_default_dtype()), persistent=False)

    def weight_matrices(self, tensor: Tensor) -> Tensor:
        """One for each bank."""
        return tensor if tensor.ndim > len(self.free_shape) else tensor[None]

    def _as_dense(self, free: Tensor) -> Tensor:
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


class ScaleGroupConv(_ScaleConvBase):
    """Group convolution over scales (Worrall and Welling 2019): all scales share one filter psi.

    A hidden field has a channel for each scale s, which is convolved with psi stretched by s. For a whole s
    that is a dilation. So enlarging the input by a whole ratio of two scales moves its values from the
    smaller scale to the larger. The other arguments are those of `Convolution`.

    Args:
        scales: The number of scales, which run from 1 to `largest` in equal ratios.
        largest: The largest scale.
        place: `"first"` gives every scale the same input, `"hidden"` maps each scale to itself, and `"last"`
            sums over the scales.
    """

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
        return self._as_dense(self.weight[None])


class RelaxedScaleGroupConv(_ScaleConvBase):
    """Relaxed group convolution over scales (Wang, Walters and Yu 2022).

    The filter at scale s is `sum_l w_l(s) psi_l`, stretched by s. The `[banks, scales]` weights w (`mixing`)
    start equal, which gives `ScaleGroupConv`. The other arguments are that layer's.

    Args:
        banks: The number of filter banks psi_l.
    """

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
        return self._as_dense(torch.einsum("ls,loit->soit", self.mixing, self.weight))

    def differences(self) -> Tensor:
        return pair_differences(self.mixing)
