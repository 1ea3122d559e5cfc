"""Turning a filter by every element of a group."""

import math
from functools import cache, lru_cache
from itertools import product

import torch
from torch import Tensor, nn

from equidyn import ops
from equidyn.symmetry import FieldType, Group, exact_tensor
from equidyn.symmetry._grid import move_pixels, positions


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
