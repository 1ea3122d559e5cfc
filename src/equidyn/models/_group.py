"""Group convolution (Cohen and Welling 2016) and its relaxation (Wang, Walters and Yu 2022)."""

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
        with forked_rng():
            dense = PlainConv(self.in_type, self.out_type, self.spatial.kernel_size)
        dense.weight.data = (self.pointwise.dense_filter() * self.spatial.dense_filter()[:, 0]).detach()
        return dense


class Turning(nn.Module):
    """`[..., channels, (z,) y, x]` to `[..., group * channels * taps]`: (h psi)(p) = rho(h) psi(h^-1 p).

    Each h is g r, where g maps the grid to itself and r is one of a few representatives. Only those are
    resampled, and g then permutes and negates entries. So the grid's subgroup is kept exactly.
    """

    source: Tensor
    sign: Tensor
    vector_turns: Tensor | None

    def __init__(self, channels: FieldType, kernel_size: int) -> None:
        super().__init__()
        group, dtype = channels.group, torch.get_default_dtype()
        self.dim = group.dim
        others = _cosets(group)[0][1:]
        self.copies = 1 + len(others)
        self.resampling = _Resampling(group, others, kernel_size) if others and kernel_size > 1 else None
        turns = None
        if others and "vector" in channels.fields:  # the one kind whose channels r does not just permute
            identity = torch.eye(channels.size, dtype=torch.float64)
            turns = torch.stack([channels.transform(identity, r).T for r in (0, *others)]).to(dtype)
        self.register_buffer("vector_turns", turns, persistent=False)
        entries = _turned_entries(channels, kernel_size)
        self.register_buffer("source", entries.abs() - 1, persistent=False)
        self.register_buffer("sign", entries.sign().to(dtype), persistent=False)
        self.has_signs = "vector" in channels.fields
        self.to(torch.get_default_device())  # geometry is worked out on the CPU

    def forward(self, free: Tensor) -> Tensor:
        # In a small layer every view is felt, so a group that keeps the grid takes no more than it needs.
        entries = free.flatten(-self.dim - 1) if self.copies == 1 else self._representatives(free)
        turned = entries.index_select(-1, self.source)
        return turned * self.sign if self.has_signs else turned

    def _representatives(self, free: Tensor) -> Tensor:
        """Every r psi, as `[..., representatives * channels * taps]`."""
        copies = free.flatten(-self.dim).unsqueeze(-3)
        if self.resampling is not None:
            copies = torch.cat([copies, self.resampling(free)], dim=-3)
        copies = copies.expand(*copies.shape[:-3], self.copies, -1, -1)
        return (copies if self.vector_turns is None else self.vector_turns @ copies).flatten(-3)


class _Resampling(nn.Module):
    """`[..., channels, (z,) y, x]` to `[..., elements, channels, taps]`: psi(r^-1 p), by linear sampling.

    On so few taps the sampler alone loses much of a filter's sum and slope, which are what a smooth field
    feels. So the least change is added that gives the result the moments of the exactly turned filter, up
    to the second. The layer is then exactly equivariant on fields that are quadratic polynomials.
    """

    grid: Tensor
    kept: Tensor
    wanted: Tensor

    def __init__(self, group: Group, elements: list[int], kernel_size: int) -> None:
        super().__init__()
        self.kernel, dtype = (kernel_size,) * group.dim, torch.get_default_dtype()
        taps = positions(torch.empty(0, 0, *self.kernel)).flatten(0, -2)
        matrices = torch.stack([group.matrix(r) for r in elements])
        grid = (taps @ matrices * (2 / kernel_size)).view(1, -1, *self.kernel[1:], group.dim)
        from_moments = torch.linalg.pinv(_monomials(taps))
        kept = torch.eye(len(taps), dtype=torch.float64, device="cpu") - _monomials(taps) @ from_moments
        wanted = _monomials(taps @ matrices.mT) @ from_moments
        for name, values in (("grid", grid), ("kept", kept), ("wanted", wanted.transpose(0, 1).flatten(1))):
            self.register_buffer(name, values.to(dtype), persistent=False)

    def forward(self, free: Tensor) -> Tensor:
        taps = math.prod(self.kernel)
        sampled = ops.grid_sample(free.reshape(1, -1, *self.kernel), self.grid).reshape(-1, taps)
        turned = (sampled @ self.kept).flatten() + (free.reshape(-1, taps) @ self.wanted).flatten()
        return turned.view(*free.shape[: -len(self.kernel)], -1, taps).transpose(-2, -3)


def _monomials(points: Tensor) -> Tensor:
    """`[..., points, dim]` to `[..., points, monomials]`, of degree 2 at most."""
    powers = [power for power in product(range(3), repeat=points.shape[-1]) if sum(power) <= 2]
    return (points[..., None, :] ** exact_tensor(powers)).prod(-1)


@cache
def _cosets(group: Group) -> tuple[list[int], dict[int, tuple[int, int]]]:
    """The representatives r, the identity first, and for each h = g r its g and the place of its r."""
    representatives: list[int] = []
    factors: dict[int, tuple[int, int]] = {}
    for h in range(len(group)):
        if h not in factors:
            factors |= {group.product(g, h): (g, len(representatives)) for g in group.grid_elements}
            representatives.append(h)
    return representatives, factors


@lru_cache(maxsize=32)  # the layers of a network are mostly alike
def _turned_entries(channels: FieldType, kernel_size: int) -> Tensor:
    """For each entry of each h psi, where among the r psi it comes from, counted from 1, with its sign."""
    group, rows = channels.group, []
    taps = torch.arange(kernel_size**group.dim, device="cpu").view(1, 1, *[kernel_size] * group.dim)
    labels = exact_tensor(range(1, channels.size + 1))[None]
    for h, (g, place) in sorted(_cosets(group)[1].items()):
        moved = channels.transform(labels, g if "vector" in channels.fields else h).long().T
        starts = (place * channels.size + moved.abs() - 1) * taps.numel() + 1
        rows.append(moved.sign() * (starts + move_pixels(taps, group.matrix(g), "zeros").flatten()))
    return torch.cat(rows).flatten()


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
