"""The grid's symmetries as point groups: real irreps by Mulliken's symbols, subgroups by Schoenflies'."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from equidyn.symmetry._groups import Group

_AXES = {
    "x": (1, 0, 0),
    "y": (0, 1, 0),
    "z": (0, 0, 1),
    "x+y": (1, 1, 0),
    "x-y": (1, -1, 0),
    "x+z": (1, 0, 1),
    "x-z": (1, 0, -1),
    "y+z": (0, 1, 1),
    "y-z": (0, 1, -1),
    "x+y+z": (1, 1, 1),
    "x+y-z": (1, 1, -1),
    "x-y+z": (1, -1, 1),
    "x-y-z": (1, -1, -1),
}
_CUBIC = ("T", "Th", "Td", "O", "Oh")
# A group with the inversion, by its rotations.
_CENTROSYMMETRIC = {
    "C1": "Ci",
    "C2": "C2h",
    "C3": "S6",
    "C4": "C4h",
    "D2": "D2h",
    "D3": "D3d",
    "D4": "D4h",
    "T": "Th",
    "O": "Oh",
}
# Any other group with improper elements, by its rotations and by the group of all det(g) g.
_IMPROPER = {
    ("C1", "C2"): "Cs",
    ("C2", "C4"): "S4",
    ("D2", "D4"): "D2d",
    ("T", "O"): "Td",
    ("C2", "D2"): "C2v",
    ("C3", "D3"): "C3v",
    ("C4", "D4"): "C4v",
}


@dataclass(frozen=True)
class Irrep:
    """A real irreducible representation. `sum_g projector[g] g` projects on its isotypic component."""

    name: str
    dimension: int
    projector: tuple[float, ...]


@dataclass(frozen=True)
class Subgroup:
    """A subgroup's name, which is unique within its group, and its elements."""

    name: str
    elements: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class PointGroup:
    """The part of a group that keeps the grid. Element g is `group.grid_elements[g]`.

    Attributes:
        table: `table[g, h]` is the element "first h, then g".
        irreps: In the order of a character table, so the trivial one is first.
        subgroups: All of them, the largest first.

    Examples:
        >>> from equidyn.symmetry import named_group
        >>> c4 = point_group(named_group("c8"))
        >>> [irrep.name for irrep in c4.irreps], [subgroup.name for subgroup in c4.subgroups]
        (['A', 'B', 'E'], ['C4', 'C2', 'C1'])
    """

    table: np.ndarray
    irreps: tuple[Irrep, ...]
    subgroups: tuple[Subgroup, ...]


@cache
def point_group(group: Group) -> PointGroup:
    """The irreps and subgroups of those elements of `group` that keep the grid."""
    matrices = np.array([group.matrices[g] for g in group.grid_elements]).round().astype(int)
    table = np.einsum("gij,hjk,fik->ghf", matrices, matrices, matrices).argmax(-1)
    operations = [_operation(g, matrix) for g, matrix in enumerate(matrices)]
    irreps = []
    for projector in _projectors(table):
        # In the regular representation the component has dimension d^2, or d^2 / 2 for a complex pair.
        dimension = math.ceil(math.sqrt(round(len(table) * projector[0])))
        name = _mulliken(operations, (dimension * projector / projector[0]).round())
        irreps.append(Irrep(name, dimension, tuple(projector)))
    irreps.sort(key=lambda irrep: (irrep.name.endswith("u"), irrep.name))
    members = _subgroups(table)
    names = _subgroup_names([[operations[g] for g in elements] for elements in members], group.dim)
    subgroups = sorted(map(Subgroup, names, members), key=lambda one: (-len(one.elements), one.name))
    return PointGroup(table, tuple(irreps), tuple(subgroups))


def _projectors(table: np.ndarray) -> list[np.ndarray]:
    """The real isotypic components are the eigenspaces of a generic symmetric class function (Burnside)."""
    inverse = table.argmin(1)
    conjugates = table[table, inverse[:, None]]  # [h, g] is h g h^-1
    classes = np.minimum(conjugates.min(0), conjugates.min(0)[inverse])
    generic = np.random.default_rng(0).standard_normal(len(table))
    values, vectors = np.linalg.eigh(generic[classes][table[:, inverse]])
    spaces = np.split(vectors, np.flatnonzero(np.diff(values) > 1e-6) + 1, axis=1)
    # These characters are whole numbers, so rounding makes the projectors exact.
    return [(len(table) * space @ space[0]).round() / len(table) for space in spaces]


def _subgroups(table: np.ndarray) -> list[tuple[int, ...]]:
    def generated(elements: list[int]) -> tuple[int, ...]:
        while len(products := np.unique(table[elements][:, elements]).tolist()) > len(elements):
            elements = products
        return tuple(products)

    found: set[tuple[int, ...]] = set()
    newest: set[tuple[int, ...]] = {(0,)}
    while newest:
        found |= newest
        # One element from each coset of a subgroup gives all the groups just above it.
        newest = {generated([*h, g]) for h in newest for g in set(table[:, h].min(1)) - {0}} - found
    return sorted(found)


class _Operation(NamedTuple):
    """Element `g` is a rotation of this `order` about `axis`, and then the inversion if it is improper."""

    g: int
    is_proper: bool
    order: int
    axis: str


def _operation(g: int, matrix: np.ndarray) -> _Operation:
    """A reflection of the plane counts as the half rotation about its mirror line."""
    sign = round(np.linalg.det(matrix))
    if len(matrix) == 2:
        matrix, sign = np.pad(matrix, (0, 1)) + np.diag([0, 0, sign]), 1
    rotation = sign * matrix
    axis = next(name for name, vector in _AXES.items() if (rotation @ vector == vector).all())
    return _Operation(g, sign > 0, {3: 1, -1: 2, 0: 3, 1: 4}[rotation.trace()], axis)


def _schoenflies(operations: Sequence[_Operation]) -> str:
    def of_rotations(orders: list[int]) -> str:
        kind = "C" if len(orders) == max(orders) else "D"
        return {12: "T", 24: "O"}.get(len(orders), f"{kind}{max(orders)}")

    proper = of_rotations([one.order for one in operations if one.is_proper])
    if all(one.is_proper for one in operations):
        return proper
    if _inversion(operations):
        return _CENTROSYMMETRIC[proper]
    return _IMPROPER[proper, of_rotations([one.order for one in operations])]


def _inversion(operations: Sequence[_Operation]) -> _Operation | None:
    return next((one for one in operations if one.order == 1 and not one.is_proper), None)


def _principal(operations: Sequence[_Operation]) -> _Operation:
    """The operation of the highest order. Among equals it is about z, or else about another grid axis."""
    return max(operations, key=lambda one: (one.order, one.is_proper, one.axis == "z", -len(one.axis)))


def _secondary(operations: Sequence[_Operation]) -> _Operation | None:
    """A half rotation across the principal axis, or else a mirror that contains that axis."""
    axis = _principal(operations).axis
    across = [one for one in operations if one.order == 2 and one.axis != axis]
    return min(across, key=lambda one: (not one.is_proper, list(_AXES).index(one.axis)), default=None)


def _subgroup_names(subgroups: Sequence[Sequence[_Operation]], dim: int) -> list[str]:
    """Each one's symbol, with as many axes as tell those of that symbol apart."""
    described = []
    for operations in subgroups:
        symbol, principal, secondary = (
            _schoenflies(operations),
            _principal(operations),
            _secondary(operations),
        )
        axes = [one.axis for one in (principal, secondary) if one and (dim == 3 or one.axis != "z")]
        described.append(("D1" if dim == 2 and symbol == "C2" and axes else symbol, *axes))
    repeats = Counter(one[:length] for one in described for length in range(1, len(one) + 1))
    needed: dict[str, int] = {}
    for prefix, count in repeats.items():
        needed[prefix[0]] = max(needed.get(prefix[0], 0), len(prefix) if count > 1 else 0)
    return [
        f"{symbol}({','.join(axes[: needed[symbol]])})" if needed[symbol] else symbol
        for symbol, *axes in described
    ]


def _mulliken(operations: Sequence[_Operation], character: np.ndarray) -> str:
    symbol, principal, secondary = _schoenflies(operations), _principal(operations), _secondary(operations)
    inversion, is_symmetric = _inversion(operations), character[principal.g] > 0
    parity = "" if inversion is None else "g" if character[inversion.g] > 0 else "u"
    if character[0] == 2:
        return f"E{parity}"
    if symbol == "Cs":
        return "A'" if is_symmetric else "A''"
    if symbol in _CUBIC:
        index = "" if principal.order < 4 else "1" if is_symmetric else "2"
        return f"{'A' if character[0] == 1 else 'T'}{index}{parity}"
    letter = "A" if is_symmetric else "B"
    if secondary is None:
        return letter + parity
    across = character[secondary.g] > 0
    if symbol in ("D2", "D2h"):  # B1, B2 and B3 are symmetric about z, y and x
        return (("A" if across else "B1") if is_symmetric else ("B3" if across else "B2")) + parity
    if symbol == "C2v" and not is_symmetric:  # B1 is symmetric in the xz plane, the other mirror
        across = not across
    return f"{letter}{1 if across else 2}{parity}"
