"""Filter space, split into the equivariant subspace and its complement (Nordenfors, Ohlsson and Flinth)."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from equidyn.errors import InputError
from equidyn.symmetry._fields import Action, move_pixels
from equidyn.symmetry._groups import Group, exact_tensor

LinearMap = Callable[[Tensor], Tensor]


class FilterSplit:
    """Orthonormal coordinates for one layer's filters, split into equivariant and symmetry-breaking ones.

    An element g takes a filter psi to rho_out(g) psi(g^-1 p) rho_in(g)^-1. On the grid that only permutes and
    negates entries. So each orbit of entries holds at most one equivariant direction u, and one Householder
    reflection per orbit swaps u with the orbit's first entry. That takes O(n), whatever the group's size.

    Args:
        like: A filter `[out channels, in channels / groups, (z,) y, x]`, for its shape, dtype and device.
        source: The action on the layer's input.
        target: The action on its output.
        group: The group, of which the elements that keep the grid are used.
        groups: The convolution's number of channel groups.
    """

    def __init__(self, like: Tensor, source: Action, target: Action, group: Group, groups: int = 1) -> None:
        entries = torch.arange(like.numel(), device="cpu")
        first, sign = entries, torch.ones_like(entries)
        cancels = torch.zeros_like(entries, dtype=torch.bool)
        for g in group.grid_elements:
            origin, flip = moved_entries(like.shape, source, target, group.matrix(g), groups)
            cancels |= (origin == entries) & (flip < 0)  # such an entry averages to zero, and its orbit too
            first, sign = first.minimum(origin), torch.where(origin < first, flip, sign)
        is_kept = (first == entries) & ~cancels
        normal = sign * ~cancels * first.bincount()[first].double().rsqrt()  # u
        normal = (normal + is_kept) / (1 + normal[first]).sqrt()  # u + e, with a squared norm of 2
        orbit, members = _orbits(first)
        order = torch.cat([entries[is_kept], entries[~is_kept]])
        self._orbit, self._members, self._order, self._places = (
            indices.to(like.device) for indices in (orbit, members, order, order.argsort())
        )
        self._normal, self._kept = normal.to(like), int(is_kept.sum())

    def parts(self, filter: Tensor) -> tuple[Tensor, Tensor]:
        """A filter's coordinates in the equivariant subspace, and those in the complement."""
        coordinates = Linear.apply(filter.flatten(), self._to_coordinates, self._to_filter)
        return coordinates[: self._kept].clone(), coordinates[self._kept :].clone()

    def filter(self, equivariant: Tensor, breaking: Tensor) -> Tensor:
        """The flat filter that has these `parts`."""
        return Linear.apply(torch.cat([equivariant, breaking]), self._to_filter, self._to_coordinates)

    def _to_coordinates(self, filter: Tensor) -> Tensor:
        return self._reflect(filter).index_select(0, self._order)

    def _to_filter(self, coordinates: Tensor) -> Tensor:
        return self._reflect(coordinates.index_select(0, self._places))

    def _reflect(self, vector: Tensor) -> Tensor:
        terms = torch.cat([vector * self._normal, vector.new_zeros(1)])
        by_orbit = terms.index_select(0, self._members.flatten()).view(self._members.shape)
        overlaps = reduce(torch.add, by_orbit)  # in one order on every device
        return vector - overlaps.index_select(0, self._orbit) * self._normal


class Linear(torch.autograd.Function):
    """A linear map whose derivative is its given transpose.

    Autograd would differentiate a gather by `index_add`, which on a GPU is either not deterministic, slow, or
    refused in deterministic mode.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(vector: Tensor, matvec: LinearMap, rmatvec: LinearMap) -> Tensor:
        return matvec(vector)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.matvec, ctx.rmatvec = inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return Linear.apply(gradient, ctx.rmatvec, ctx.matvec), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return Linear.apply(tangent, ctx.matvec, ctx.rmatvec)


def _orbits(first: Tensor) -> tuple[Tensor, Tensor]:
    """From the first entry of each entry's orbit: the orbit's number, and a table with one column per orbit.

    A column lists its entries in order, and is filled up with the index after the last entry.
    """
    _, orbit, sizes = first.unique(return_inverse=True, return_counts=True)
    owners, entries = orbit.sort(stable=True)
    rows = torch.arange(len(first), device="cpu") - (sizes.cumsum(0) - sizes)[owners]
    members = first.new_full((int(sizes.max()), len(sizes)), len(first))
    members[rows, owners] = entries
    return orbit, members


def moved_entries(
    shape: torch.Size, source: Action, target: Action, matrix: Tensor, groups: int
) -> tuple[Tensor, Tensor]:
    """For each entry of the moved filter, the flat index of the one that it comes from, and its sign."""
    outputs, inputs, *kernel = shape
    taps = torch.arange(shape[2:].numel(), device="cpu").view(1, 1, *kernel)
    moved_taps = move_pixels(taps, matrix, "zeros") if len(kernel) == len(matrix) else None
    if moved_taps is None or moved_taps.shape != taps.shape:
        raise InputError(
            f"The group does not map a {kernel} filter to itself. Use a {len(matrix)}D square one."
        )
    rows, row_signs = _moved_channels(target, outputs, matrix)
    columns, column_signs = (
        values.view(groups, inputs).repeat_interleave(outputs // groups, dim=0)
        for values in _moved_channels(source, inputs * groups, matrix)
    )
    if (columns // inputs != rows[:, None] // (outputs // groups)).any():
        raise InputError("The group mixes channels that a grouped convolution keeps apart. Check its types.")
    origin = (rows[:, None] * inputs + columns % inputs)[..., None] * taps.numel() + moved_taps.flatten()
    return origin.flatten(), (row_signs[:, None] * column_signs)[..., None].expand_as(origin).flatten()


def _moved_channels(action: Action, count: int, matrix: Tensor) -> tuple[Tensor, Tensor]:
    # The ones tell a true permutation from a mixture that happens to give whole numbers.
    labels, signs = action.apply(exact_tensor([list(range(1, count + 1)), [1] * count]), matrix)
    if not torch.equal(labels, labels.abs().round() * signs) or not (signs.abs() == 1).all():
        raise InputError(
            "The split needs fields whose channels the grid's symmetries only permute and negate, such as "
            "scalar, vector and regular ones. Leave other layers out, with objective.restricted."
        )
    return labels.abs().long() - 1, signs.long()
