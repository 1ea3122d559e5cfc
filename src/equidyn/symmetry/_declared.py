"""The ways to declare how a tensor transforms, and a function between two such declarations.

escnn's field types are one of them. They are read without importing escnn.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from equidyn.errors import InputError, check_choice
from equidyn.symmetry._fields import (
    KINDS,
    Action,
    Fields,
    FieldType,
    Representation,
    Undefined,
    fields_of,
    scalar,
    tabulated,
)
from equidyn.symmetry._groups import Group, as_matrix, exact_tensor, named_group

Declared = FieldType | str | Sequence[str] | Any
"""A `FieldType`, ours or escnn's; a list of kinds of field; one kind for all channels; or `"invariant"`."""


def is_field_type(thing: Any) -> bool:
    """Whether `thing` is a `FieldType`, or one of escnn's that has a base space for its group to act on."""
    return isinstance(thing, FieldType) or (is_escnn(thing, "FieldType") and thing.gspace.dimensionality > 0)


def check_declared(name: str, declared: Declared) -> None:
    """Raise InputError unless `declared` is valid as the argument `name`: "in_type" or "out_type"."""
    if isinstance(declared, str):
        check_choice(name, declared, (*KINDS, "invariant") if name == "out_type" else KINDS)
    elif isinstance(declared, Sequence) and not is_field_type(declared):
        FieldType("c4", declared)
    elif not is_field_type(declared):
        raise InputError(
            f"The model has no field type as its {name}. "
            f"Pass one, such as {name}='vector' or {name}=equidyn.FieldType('c4', ['vector'])."
        )


def check_given(in_type: Declared, out_type: Declared) -> None:
    """`check_declared` for both types. Either may be None, for the model to supply."""
    for name, declared in (("in_type", in_type), ("out_type", out_type)):
        if declared is not None:
            check_declared(name, declared)


def declared_types(owner: object, in_type: Declared = None, out_type: Declared = None) -> list[Declared]:
    """The given types, or else the owner's attributes of these names."""
    types = {"in_type": in_type, "out_type": out_type}
    types = {name: getattr(owner, name, None) if given is None else given for name, given in types.items()}
    for name, declared in types.items():
        check_declared(name, declared)
    return list(types.values())


def declared_group(types: Sequence[Declared]) -> Group | None:
    """The group that the types carry, if any does."""
    groups = [t.group if isinstance(t, FieldType) else escnn_group(t) for t in types if is_field_type(t)]
    for other in groups[1:]:
        is_alike = len(other) == len(groups[0]) and other.dim == groups[0].dim
        if not is_alike or any(groups[0].find(other.matrix(g)) is None for g in range(len(other))):
            raise InputError(f"The field types have {groups[0]} and {other}. Use one group.")
    return groups[0] if groups else None


def default_group(dim: int) -> Group:
    """The rotations of a grid with `dim` axes: `c4` in 2D and `octahedral` in 3D."""
    if dim not in (2, 3):
        raise InputError(
            f"The input has {dim + 2} axes. Expected (batch, channels, y, x) or (batch, channels, z, y, x); "
            "reshape it in input_fn, and back in forward_fn."
        )
    return named_group("c4" if dim == 2 else "octahedral")


def declared_action(declared: Declared, group: Group) -> Action:
    """The action on a tensor of this type. `group` is used if the declaration names none."""
    if isinstance(declared, str):
        return Action(group.dim, () if declared == "invariant" else (fields_of(declared, group, None),))
    if is_escnn(declared, "FieldType"):
        action = escnn_action(declared)
    else:
        action = (declared if isinstance(declared, FieldType) else FieldType(group, declared)).action
    if action.dim != group.dim:
        raise InputError(f"{group} acts in {group.dim}D and the fields are {action.dim}D. Use another group.")
    return action


def plain_tensor(value: Any) -> Any:
    """The tensor inside an escnn `GeometricTensor`. Anything else is returned as it is."""
    return value.tensor if is_escnn(value, "GeometricTensor") else value


def in_form_for(f: Any, x: Tensor) -> Any:
    """`x` as `f` takes it: a `GeometricTensor` for an escnn module, and otherwise as it is."""
    return f.in_type(x) if is_escnn(f, "EquivariantModule") else x


def call_on_copy(f: Callable[[Any], Any], x: Tensor) -> Any:
    """f(x), where f may work in place, or call autograd as a force field does.

    Gradients stay off unless f turns out to need them.
    """
    try:
        return f(in_form_for(f, x.clone()))
    except RuntimeError as error:
        if "require grad" not in str(error):
            raise
    with torch.inference_mode(False), torch.enable_grad():
        return f(in_form_for(f, x.clone().requires_grad_(x.is_floating_point())))


class FieldMap:
    """A function of plain tensors, with the actions on its input (`source`) and its output (`target`).

    Calling it checks the shapes on both sides. `examples` counts the examples that it has been run on.

    Args:
        f: The function. An escnn module is given `GeometricTensor`s.
        types: Its `(in_type, out_type)`.
        group: The group to measure. None means that of the types, or else the rotations of the grid.
        example: An input, whose number of axes picks that last group.
    """

    def __init__(
        self, f: Callable[[Any], Any], types: Sequence[Declared], group: Group | None, example: Tensor
    ) -> None:
        self.group = group or declared_group(types) or default_group(example.ndim - 2)
        self.source, self.target = (declared_action(declared, self.group) for declared in types)
        self.f, self.examples = f, 0.0

    def __call__(self, x: Tensor) -> Tensor:
        self.source.check(x)
        self.examples += len(x)
        y = plain_tensor(call_on_copy(self.f, x))
        if not isinstance(y, Tensor) or y.shape[:1] != x.shape[:1]:
            got = f"shape {tuple(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise InputError(
                f"The model returned {got} for {len(x)} examples. "
                "Use forward_fn, or NonEquivariantLoss's module, to get one tensor with the examples first."
            )
        self.target.check(y)
        return y

    def refuse_trivial_action(self, x: Tensor) -> None:
        """Raise InputError if no rotation changes the input or the output, so that any f would read 0."""
        self.source.check(x)
        are_scalars = all(block.rho is scalar for block in (*self.source.blocks, *self.target.blocks))
        if are_scalars and not self.source.has_pixels(x) and not self.target.has_pixels(self(x)):
            raise InputError(
                f"Inputs of shape {tuple(x.shape)} have no pixels, and they and the outputs are declared as "
                "scalars, so no rotation changes them and any model would read 0. Declare coordinates as "
                "'vector', or give images the shape (batch, channels, y, x)."
            )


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
    """The action on tensors of an escnn field type, in equidyn's axes."""
    blocks = [
        Fields(_representation(field_type, kind), kind.size, len(list(block)))
        for kind, block in groupby(field_type.representations)
    ]
    return Action(field_type.gspace.dimensionality, tuple(blocks))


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
                f"This transformation is not in escnn's group {space.fibergroup.name}. Measure one that is."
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
    else:  # O(2): a rotation in the xy plane, after whichever flip the space has
        rotations = [
            theirs @ exact_tensor(space.basespace_action(group.element((k, 0.0))).copy()).T for k in (0, 1)
        ]
        candidates = [
            group.element((k, math.atan2(rotation[1, 0], rotation[0, 0])))
            for k, rotation in enumerate(rotations)
        ]
    return next((g for g in candidates if torch.allclose(_matrix(space, g), matrix, atol=1e-6)), None)
