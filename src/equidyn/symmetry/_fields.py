"""How a group element acts on a tensor: it moves the pixels and turns the channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from equidyn.errors import InputError, check_choice
from equidyn.symmetry._action import Action, Fields, Representation, scalar, tabulated, vector
from equidyn.symmetry._groups import Group, exact_tensor, named_group

KINDS = ("scalar", "vector", "regular")


@dataclass(frozen=True, init=False)
class FieldType:
    """What the channels of a `[batch, channels, (z,) y, x]` tensor are, and so how it transforms.

    An element g acts as `(g f)(p) = rho(g) f(g^-1 p)`, about the centre of the grid. `fields` lists, in
    channel order, any of:

    - `"scalar"`: one channel, rho = 1.
    - `"vector"`: channels `(x, y)` or `(x, y, z)`, each pointing along its growing index; rho is g.
    - `"regular"`: one channel per group element; rho moves channel h to channel gh.

    A `[batch, channels]` tensor has no pixels to move, so scalars there are invariant outputs (logits).

    >>> FieldType("c4", ["vector", "scalar"]).size
    3
    """

    group: Group
    fields: tuple[str, ...]

    def __init__(self, group: str | Group, fields: Sequence[str]) -> None:
        if isinstance(fields, str) or not fields:
            raise InputError(f"fields is {fields!r}. Pass a list with one entry a field, such as ['vector'].")
        for kind in fields:
            check_choice("field", kind, KINDS)
        object.__setattr__(self, "group", group if isinstance(group, Group) else named_group(group))
        object.__setattr__(self, "fields", tuple(fields))

    @property
    def sizes(self) -> list[int]:
        """The number of channels of each field."""
        size = {"scalar": 1, "vector": self.group.dim, "regular": len(self.group)}
        return [size[kind] for kind in self.fields]

    @property
    def size(self) -> int:
        """The number of channels."""
        return sum(self.sizes)

    @property
    def action(self) -> Action:
        runs = [fields_of(kind, self.group, len(list(run))) for kind, run in groupby(self.fields)]
        return Action(self.group.dim, tuple(runs))

    def transform(self, x: Tensor, g: int) -> Tensor:
        """Apply element `g` to `x`.

        If g maps the grid to itself, values are only moved and negated, so this is exact. Otherwise the
        shape is kept, and `x` is interpolated by `ops.grid_sample`, with zeros outside.
        """
        return self.action.apply(x, self.group.matrix(g))


def fields_of(kind: str, group: Group, count: int | None) -> Fields:
    check_choice("field", kind, KINDS)
    if kind == "regular":
        return Fields(_regular(group), len(group), count)
    return Fields(scalar, 1, count) if kind == "scalar" else Fields(vector, group.dim, count)


@cache
def _regular(group: Group) -> Representation:
    elements = exact_tensor(group.matrices)
    products = elements[:, None] @ elements
    nearest = torch.einsum("ghij,kij->ghk", products, elements).argmax(-1)  # the element gh
    return tabulated(group, torch.nn.functional.one_hot(nearest).mT.double())


@runtime_checkable
class FilterLayer(Protocol):
    """A convolution as the measuring layers see it: a dense filter between two field types.

    Its `forward` must get the filter by calling `dense_filter`, since probes put their own in its place.
    A layer whose types only count its channels, and say nothing of symmetry, sets `has_action = False`.
    """

    in_type: FieldType
    out_type: FieldType

    def dense_filter(self) -> Tensor:
        """The `[out channels, in channels / groups, (z,) y, x]` filter, as torch's convolutions take it."""
        ...
