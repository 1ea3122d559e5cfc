"""Finite groups of rotations and reflections, in two and three dimensions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import permutations, product

import torch
from torch import Tensor

from equidyn.errors import InputError, check_choice

Matrix = tuple[tuple[float, ...], ...]

_TOLERANCE = 1e-6  # within which two entries of orthogonal matrices are the same


@dataclass(frozen=True, repr=False)
class Group:
    """A finite group of orthogonal matrices that act on `(x, y)` or `(x, y, z)`.

    An element is an index into `matrices`, and 0 is the identity. `named_group` gives the built-in ones.

    Examples:
        >>> c4 = named_group("c4")
        >>> len(c4), c4.product(1, 2), c4.inverse(1)
        (4, 3, 3)
    """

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

    @cached_property
    def grid_elements(self) -> list[int]:
        """The subgroup that maps the pixel grid to itself."""
        return [g for g in range(len(self)) if signed_permutation(self.matrix(g)) is not None]

    @property
    def keeps_grid(self) -> bool:
        """Whether every element maps the pixel grid to itself, so that none needs interpolation."""
        return len(self.grid_elements) == len(self)

    def matrix(self, g: int) -> Tensor:
        """The `[dim, dim]` matrix of element `g`, in float64 on the CPU."""
        return exact_tensor(self.matrices[g])

    def find(self, matrix: Tensor) -> int | None:
        """The element that has this matrix, if any."""
        distances = (exact_tensor(self.matrices) - matrix.cpu()).abs().amax((1, 2))
        return int(distances.argmin()) if distances.min() < _TOLERANCE else None

    def element(self, matrix: Tensor) -> int:
        """The element that has this matrix. Raises InputError if there is none."""
        g = self.find(matrix)
        if g is None:
            raise InputError(f"{matrix.tolist()} is not in the group {self.name}. Pass one of its matrices.")
        return g

    def product(self, g: int, h: int) -> int:
        """The element "first h, then g"."""
        return self.element(self.matrix(g) @ self.matrix(h))

    def inverse(self, g: int) -> int:
        """The element that undoes `g`."""
        return self.element(self.matrix(g).T)


def exact_tensor(values: object) -> Tensor:
    """`values` in float64 on the CPU, where all geometry is computed whatever torch's defaults are."""
    return torch.as_tensor(values, dtype=torch.float64, device="cpu")


def signed_permutation(matrix: Tensor) -> tuple[list[int], list[int]] | None:
    """For each row of an orthogonal matrix, the column and the sign of its one entry; None if it has more."""
    whole = matrix.round()
    if (matrix - whole).abs().max() > _TOLERANCE:
        return None
    return whole.abs().argmax(1).tolist(), whole.sum(1).long().tolist()


def rotation_generators(dim: int) -> Tensor:
    """`[1, 2, 2]` or `[3, 3, 3]`: the derivatives of rotating x towards y, or about x, y and z."""
    planes = [(0, 1)] if dim == 2 else [(1, 2), (2, 0), (0, 1)]
    generators = exact_tensor(0).repeat(len(planes), dim, dim)
    for generator, (start, end) in zip(generators, planes, strict=True):
        generator[end, start], generator[start, end] = 1, -1
    return generators


def rotation(angles: object) -> Tensor:
    """The `[dim, dim]` float64 matrix of a rotation vector, in radians.

    Args:
        angles: `[angle]` in 2D, from x towards y. In 3D, the angle times the unit axis `[x, y, z]`.
    """
    vector = exact_tensor(angles)
    angle, generators = vector.norm(), rotation_generators(2 if len(vector) == 1 else 3)
    skew = torch.einsum("k,kij->ij", vector, generators)
    # Rodrigues' formula, by sinc so that it holds at zero.
    matrix = torch.sinc(angle / math.pi) * skew + torch.sinc(angle / math.tau) ** 2 / 2 * skew @ skew
    return matrix + matrix.new_ones(len(matrix)).diag()


def random_rotations(count: int, dim: int, generator: torch.Generator) -> Tensor:
    """`[count, dim, dim]` Haar-distributed rotations. In 2D the angles are stratified over `count` arcs."""
    if dim == 2:
        offsets = torch.rand(count, generator=generator, dtype=torch.float64, device="cpu").tolist()
        return torch.stack([rotation([math.tau * (k + offset) / count]) for k, offset in enumerate(offsets)])
    quaternions = torch.randn(count, 4, generator=generator, dtype=torch.float64, device="cpu")
    axes, sines = quaternions[:, 1:], quaternions[:, 1:].norm(dim=1, keepdim=True)
    return torch.stack([rotation(vector) for vector in 2 * sines.atan2(quaternions[:, :1]) * axes / sines])


def as_matrix(matrix: Tensor) -> Matrix:
    """Entries that are whole numbers but for rounding become exactly those."""
    return tuple(
        tuple(round(entry) if abs(entry - round(entry)) < _TOLERANCE else entry for entry in row)
        for row in matrix.tolist()
    )


def _cyclic(order: int) -> list[Tensor]:
    return [rotation([math.tau * k / order]) for k in range(order)]


def _dihedral(order: int) -> list[Tensor]:
    return _cyclic(order) + [matrix * exact_tensor([-1, 1]) for matrix in _cyclic(order)]


def _cube(determinant: int) -> list[Tensor]:
    matrices = [
        exact_tensor(signs).diag()[:, list(axes)]
        for axes in permutations(range(3))
        for signs in product((1, -1), repeat=3)
    ]
    return [matrix for matrix in matrices if round(matrix.det().item()) == determinant]


def _icosahedral() -> list[Tensor]:
    """With vertices at the cyclic shifts of (0, ±1, ±phi), 12 of the 60 rotations keep the grid."""
    tetrahedral = [matrix for matrix in _cube(1) if matrix.abs().det() > 0]
    vertex = exact_tensor([0, 1, (1 + math.sqrt(5)) / 2])
    fifths = [rotation(math.tau * k / 5 * vertex / vertex.norm()) for k in range(5)]
    return [fifth @ matrix for fifth in fifths for matrix in tetrahedral]


# Checkpoints depend on the order of the elements: it is the order of a regular field's channels.
_ELEMENTS: dict[str, Callable[[], list[Tensor]]] = {
    "c4": lambda: _cyclic(4),
    "d4": lambda: _dihedral(4),
    "c8": lambda: _cyclic(8),
    "c16": lambda: _cyclic(16),
    "octahedral": lambda: _cube(1),
    "full_octahedral": lambda: _cube(1) + _cube(-1),
    "icosahedral": _icosahedral,
}


def named_group(name: str) -> Group:
    """One of the built-in groups.

    | name | acts in | elements, in order |
    |---|---|---|
    | `c4`, `c8`, `c16` | 2D | element k is k steps of rotation from x towards y |
    | `d4` | 2D | `c4`, then four reflections |
    | `octahedral` | 3D | the cube's 24 rotations |
    | `full_octahedral` | 3D | those, then the cube's 24 reflections |
    | `icosahedral` | 3D | the icosahedron's 60 rotations |
    """
    check_choice("group", name, _ELEMENTS)
    return _built(name)


@cache
def _built(name: str) -> Group:
    return Group(name, tuple(map(as_matrix, _ELEMENTS[name]())))
