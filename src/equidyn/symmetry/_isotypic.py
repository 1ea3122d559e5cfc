"""Filter space, split into one isotypic component for each real irreducible representation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from equidyn.symmetry._fields import Action
from equidyn.symmetry._groups import Group, exact_tensor
from equidyn.symmetry._point_groups import PointGroup, point_group
from equidyn.symmetry._subspace import Linear, moved_entries


@dataclass(frozen=True)
class _Orbits:
    """The orbits of entries that have one stabiliser, and so one action. They form an `[m, count]` table.

    Element g takes the table X to `flips[g, :, None] * X[origins[g]]`. The rows of the orthogonal `basis`
    lie in the irreps, in order and `multiplicities` of them in each.
    """

    count: int
    origins: Tensor
    flips: Tensor
    basis: Tensor
    multiplicities: list[int]


class IrrepSplit:
    """Orthonormal coordinates for one layer's filters, split by the real irreps of the grid's symmetries.

    The group permutes and negates a filter's entries, as in `FilterSplit`, whose arguments this takes. An
    orbit has at most |G| entries, and one small orthogonal matrix decomposes all orbits with the same
    stabiliser. So a change of coordinates is one gather and a few matrix products, in O(n) memory.

    Attributes:
        group: The irreps and subgroups.
        sizes: The dimension of each irrep's component. It is 0 for one that does not occur.
    """

    def __init__(self, like: Tensor, source: Action, target: Action, group: Group, groups: int = 1) -> None:
        self.group = point_group(group)
        origins, flips = _images_of_first_entries(like.shape, source, target, group, groups)
        stabilisers = (origins == origins[0]) * flips
        # A whole number for each stabiliser with its signs. Base 3 would overflow at 48 elements.
        bits = 1 << np.arange(len(origins))
        keys = np.stack([bits @ (stabilisers > 0), bits @ (stabilisers < 0)], axis=1)
        kinds = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
        self._orbits, entries, signs = [], [], []
        for kind in range(kinds.max() + 1):
            own_origins, own_flips = origins[:, kinds == kind], flips[:, kinds == kind]
            cosets, orbits = _decomposed(self.group, own_origins, own_flips, like)
            self._orbits.append(orbits)
            entries.append(own_origins[cosets].ravel())
            signs.append(own_flips[cosets].ravel())
        order = torch.from_numpy(np.concatenate(entries))
        self._order, self._places = order.to(like.device), order.argsort().to(like.device)
        self._signs = torch.from_numpy(np.concatenate(signs)).to(like)
        pieces = np.array([np.multiply(orbits.multiplicities, orbits.count) for orbits in self._orbits])
        self.sizes: list[int] = pieces.sum(0).tolist()
        self._pieces: list[int] = pieces.T.ravel().tolist()  # by irrep, then by stabiliser

    def parts(self, filter: Tensor) -> Sequence[Tensor]:
        """A filter's coordinates in each irrep's component."""
        return Linear.apply(filter.flatten(), self._to_coordinates, self._to_filter).split(self.sizes)

    def filter(self, *parts: Tensor) -> Tensor:
        """The flat filter that has these `parts`."""
        return Linear.apply(torch.cat(parts), self._to_filter, self._to_coordinates)

    def distances(self, filter: Tensor) -> Tensor:
        """For each subgroup, ||psi - its mean over the subgroup|| / ||psi||; float64, on the CPU.

        Its square is the mean of ||g psi - psi||^2 / (2 ||psi||^2). A filter of zeros has the distance 0.
        """
        tables = [table.cpu().double() for table in self._tables(filter.flatten())]
        moved = exact_tensor(0).repeat(len(self.group.table))
        for orbits, table in zip(self._orbits, tables, strict=True):
            for g, (origins, flips) in enumerate(zip(orbits.origins, orbits.flips, strict=True)):
                moved[g] += (flips[:, None] * table[origins] - table).square().sum()
        means = torch.stack([moved[list(subgroup.elements)].mean() for subgroup in self.group.subgroups])
        return (means / (2 * sum(table.square().sum().item() for table in tables) or 1)).sqrt()

    def _tables(self, filter: Tensor) -> list[Tensor]:
        entries = filter.index_select(0, self._order) * self._signs
        tables = entries.split([len(orbits.basis) * orbits.count for orbits in self._orbits])
        return [table.view(-1, orbits.count) for table, orbits in zip(tables, self._orbits, strict=True)]

    def _to_coordinates(self, filter: Tensor) -> Tensor:
        by_stabiliser = [
            (orbits.basis @ table).split(orbits.multiplicities)
            for orbits, table in zip(self._orbits, self._tables(filter), strict=True)
        ]
        return torch.cat([piece.flatten() for pieces in zip(*by_stabiliser, strict=True) for piece in pieces])

    def _to_filter(self, coordinates: Tensor) -> Tensor:
        pieces, count = coordinates.split(self._pieces), len(self._orbits)
        tables = [
            (orbits.basis.T @ torch.cat(pieces[i::count]).view(-1, orbits.count)).flatten()
            for i, orbits in enumerate(self._orbits)
        ]
        return (torch.cat(tables) * self._signs).index_select(0, self._places)


def _images_of_first_entries(
    shape: torch.Size, source: Action, target: Action, group: Group, groups: int
) -> tuple[np.ndarray, np.ndarray]:
    """`[elements, orbits]`: at an orbit's first entry, g psi is `flips[g] * psi[origins[g]]`."""
    firsts = np.arange(shape.numel())
    origins, flips = np.empty((0, len(firsts)), np.int64), np.empty((0, len(firsts)), np.int8)
    for g in group.grid_elements:
        origin, flip = (
            part.numpy() for part in moved_entries(shape, source, target, group.matrix(g), groups)
        )
        is_first = origin[firsts] >= firsts  # dropping the others at once keeps the tables near n entries
        firsts = firsts[is_first]
        origins = np.vstack([origins[:, is_first], origin[firsts]])
        flips = np.vstack([flips[:, is_first], flip[firsts].astype(np.int8)])
    return origins, flips


def _decomposed(
    group: PointGroup, origins: np.ndarray, flips: np.ndarray, like: Tensor
) -> tuple[np.ndarray, _Orbits]:
    """For orbits with one stabiliser: an element from each of its cosets, and the action on their images."""
    _, cosets, coset_of = np.unique(origins[:, 0], return_index=True, return_inverse=True)
    products = group.table[cosets].T  # [g, c] is first g, then coset c's element
    rows = coset_of[products]
    signs = flips[products, 0] * flips[cosets[rows], 0]
    matrices = signs[..., None] * np.eye(len(cosets))[rows]
    # The eigenvalue of sum_i i P_i, for the projectors P_i, is the number of the eigenvector's irrep.
    numbering = np.arange(len(group.irreps)) @ np.array([irrep.projector for irrep in group.irreps])
    numbers, vectors = np.linalg.eigh(np.tensordot(numbering, matrices, 1))
    multiplicities = np.bincount(numbers.round().astype(int), minlength=len(group.irreps)).tolist()
    basis = torch.from_numpy(vectors.T.copy()).to(like)
    action = torch.from_numpy(rows), torch.from_numpy(signs)
    return cosets, _Orbits(origins.shape[1], *action, basis, multiplicities)
