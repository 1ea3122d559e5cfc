"""Reading escnn's field types, without importing escnn."""

import math
from functools import lru_cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from equidyn.symmetry._action import Action, Fields, Representation, Undefined, scalar, tabulated
from equidyn.symmetry._groups import Group, as_matrix, exact_tensor, named_group


def is_escnn(thing: object, name: str) -> bool:
    """Whether `thing` is an instance of escnn's class of that name."""
    return any(cls.__name__ == name and cls.__module__.startswith("escnn.") for cls in type(thing).__mro__)


def escnn_group(field_type: Any) -> Group:
    """The type's group. Of a continuous one, the part that maps the grid to itself."""
    space = field_type.gspace
    if space.fibergroup.continuous:
        grid = named_group("d4" if space.dimensionality == 2 else "full_octahedral")
        kept = [grid.matrices[g] for g in range(len(grid)) if _element(space, grid.matrix(g)) is not None]
        return Group(space.fibergroup.name, tuple(kept))
    return Group(space.fibergroup.name, tuple(as_matrix(_matrix(space, g)) for g in _elements(space)))


@lru_cache(maxsize=64)
def escnn_action(field_type: Any) -> Action:
    runs = [
        Fields(_representation(field_type, kind), kind.size, len(list(run)))
        for kind, run in groupby(field_type.representations)
    ]
    return Action(field_type.gspace.dimensionality, tuple(runs))


def _representation(field_type: Any, kind: Any) -> Representation:
    space = field_type.gspace
    if kind.is_trivial():
        return scalar
    if not space.fibergroup.continuous:
        table, points = (
            torch.stack([exact_tensor(rho(g).copy()) for g in _elements(space)])
            for rho in (kind, space.basespace_action)
        )
        is_vector = table.shape == points.shape and torch.allclose(table, points)
        return _flipped if is_vector else tabulated(escnn_group(field_type), table)

    def rho(matrix: Tensor) -> Tensor:
        if (g := _element(space, matrix)) is None:
            raise Undefined(
                f"This motion is not in escnn's group {space.fibergroup.name}. Measure one that is."
            )
        return exact_tensor(kind(g).copy())

    return rho


def _flipped(matrix: Tensor) -> Tensor:
    """From our axes to escnn's, and back: its y and z point against the index."""
    signs = matrix.new_tensor([1, -1, -1][: len(matrix)])
    return signs[:, None] * matrix * signs


def _matrix(space: Any, g: Any) -> Tensor:
    return _flipped(exact_tensor(space.basespace_action(g).copy()))


def _elements(space: Any) -> list[Any]:
    return sorted(space.fibergroup.elements, key=lambda g: g != space.fibergroup.identity)


def _element(space: Any, matrix: Tensor) -> Any:
    """The element of a continuous group that moves points by `matrix`, or None."""
    group, theirs, mirrored = space.fibergroup, _flipped(matrix), int(matrix.det() < 0)
    if is_escnn(group, "SO3"):
        candidates = [] if mirrored else [group.element(theirs.numpy(), "MAT")]
    elif is_escnn(group, "O3"):
        candidates = [group.element((mirrored, ((-1) ** mirrored * theirs).numpy()), "MAT")]
    elif is_escnn(group, "SO2"):
        candidates = [group.element(math.atan2(theirs[1, 0], theirs[0, 0]), "radians")]
    else:  # O(2): a turn in the xy plane, after whichever flip the space has
        turns = [
            theirs @ exact_tensor(space.basespace_action(group.element((k, 0.0))).copy()).T for k in (0, 1)
        ]
        candidates = [group.element((k, math.atan2(turn[1, 0], turn[0, 0]))) for k, turn in enumerate(turns)]
    return next((g for g in candidates if torch.allclose(_matrix(space, g), matrix, atol=1e-6)), None)
