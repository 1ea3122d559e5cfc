"""Finite groups of rotations and reflections that map the pixel grid to itself."""

from dataclasses import dataclass

import torch
from torch import Tensor

from equidyn.errors import check_choice

Matrix = tuple[tuple[int, ...], ...]

_QUARTER_TURNS: tuple[Matrix, ...] = (
    ((1, 0), (0, 1)),
    ((0, -1), (1, 0)),
    ((-1, 0), (0, -1)),
    ((0, 1), (-1, 0)),
)
_REFLECTIONS: tuple[Matrix, ...] = tuple(tuple((-a, b) for a, b in turn) for turn in _QUARTER_TURNS)

# Checkpoints depend on the order of the elements: it is the order of a regular field's channels.
_ELEMENTS = {"c4": _QUARTER_TURNS, "d4": _QUARTER_TURNS + _REFLECTIONS}


@dataclass(frozen=True, repr=False)
class Group:
    """A group of signed permutation matrices on `(x, y)`. An element is its index; 0 is the identity."""

    name: str
    matrices: tuple[Matrix, ...]

    def __len__(self) -> int:
        return len(self.matrices)

    def __repr__(self) -> str:
        return f"Group({self.name!r})"

    @property
    def dim(self) -> int:
        """The number of spatial axes that the group acts on."""
        return len(self.matrices[0])

    def element(self, matrix: Tensor) -> int:
        """The element that has this matrix."""
        return self.matrices.index(tuple(map(tuple, matrix.round().long().tolist())))

    def product(self, g: int, h: int) -> int:
        """The element "first h, then g"."""
        return self.element(torch.tensor(self.matrices[g]) @ torch.tensor(self.matrices[h]))

    def inverse(self, g: int) -> int:
        return self.element(torch.tensor(self.matrices[g]).T)


def named_group(name: str) -> Group:
    """`c4`: element k is k quarter turns from x towards y. `d4`: those, then four reflections."""
    check_choice("group", name, _ELEMENTS)
    return Group(name, _ELEMENTS[name])
