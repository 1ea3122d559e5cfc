"""Filter space, split into the equivariant subspace and its complement (Nordenfors, Ohlsson and Flinth)."""

import torch
from torch import Tensor

from equidyn.errors import InputError
from equidyn.symmetry._action import Action
from equidyn.symmetry._grid import move_pixels
from equidyn.symmetry._groups import Group, exact_tensor


class FilterSplit:
    """Orthonormal coordinates for one layer's filters, each of which lies wholly in one of the two parts.

    An element g takes a filter psi to rho_out(g) psi(g^-1 p) rho_in(g)^-1. On the grid that only permutes and
    negates entries. So each orbit of entries holds at most one equivariant direction u, and one Householder
    reflection an orbit swaps u with the orbit's first entry. That takes O(n), whatever the group's size.

    `like` is a filter `[out channels, in channels / groups, (z,) y, x]`, from `source` to `target`.
    """

    def __init__(self, like: Tensor, source: Action, target: Action, group: Group, groups: int = 1) -> None:
        entries = torch.arange(like.numel(), device="cpu")
        first, sign = entries, torch.ones_like(entries)
        cancels = torch.zeros_like(entries, dtype=torch.bool)
        for g in group.grid_elements:
            origin, flip = _moved_entries(like.shape, source, target, group.matrix(g), groups)
            cancels |= (origin == entries) & (flip < 0)  # such an entry averages to zero, and its orbit too
            first, sign = first.minimum(origin), torch.where(origin < first, flip, sign)
        is_kept = (first == entries) & ~cancels
        normal = sign * ~cancels * first.bincount()[first].double().rsqrt()  # u
        normal = (normal + is_kept) / (1 + normal[first]).sqrt()  # u + e, with a squared norm of 2
        self._orbit, self._normal = first.to(like.device), normal.to(like)
        self._is_kept = is_kept.to(like.device)
        self._places = torch.cat([entries[is_kept], entries[~is_kept]]).argsort().to(like.device)

    def parts(self, filter: Tensor) -> tuple[Tensor, Tensor]:
        """A filter's coordinates in the equivariant subspace, and those in the complement."""
        coordinates = self._reflect(filter.flatten())
        return coordinates[self._is_kept], coordinates[~self._is_kept]

    def filter(self, equivariant: Tensor, breaking: Tensor) -> Tensor:
        """The flat filter that has these `parts`."""
        return self._reflect(torch.cat([equivariant, breaking]).index_select(0, self._places))

    def _reflect(self, vector: Tensor) -> Tensor:
        overlaps = torch.zeros_like(vector).index_add(0, self._orbit, vector * self._normal)
        return vector - overlaps.index_select(0, self._orbit) * self._normal


def _moved_entries(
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
