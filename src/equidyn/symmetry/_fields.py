"""How a group element acts on a tensor: it moves the pixels and turns the channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol, runtime_checkable

from torch import Tensor

from equidyn.errors import InputError, check_choice
from equidyn.symmetry._groups import Group, named_group


@dataclass(frozen=True, init=False)
class FieldType:
    """What the channels of a `[batch, channels, y, x]` tensor are, and so how the tensor transforms.

    An element g acts as `(g f)(p) = rho(g) f(g^-1 p)`, about the centre of the grid. `fields` lists, in
    channel order, any of:

    - `"scalar"`: one channel, rho = 1.
    - `"vector"`: channels `(x, y)`, each pointing along its growing index; rho is g's matrix.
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
            check_choice("field", kind, ("scalar", "vector", "regular"))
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

    def transform(self, x: Tensor, g: int) -> Tensor:
        """Apply element `g` to `x`. Values are only moved and negated, so this is exact."""
        if x.ndim not in (2, 2 + self.group.dim) or x.shape[1] != self.size:
            raise InputError(
                f"A tensor of shape {tuple(x.shape)} does not fit fields with {self.size} channels. Expected "
                f"(batch, {self.size}), alone or with {self.group.dim} spatial axes; check the field type."
            )
        sources, signs = _channel_action(self, g)
        x = x[:, sources] * x.new_tensor(signs).view(-1, *[1] * (x.ndim - 2))
        if x.ndim == 2:
            return x
        # Coordinate i of (x, y, ...) is tensor axis -1 - i.
        axes, directions = _signed_permutation(self.group, g)
        x = x.permute(0, 1, *(x.ndim - 1 - axis for axis in reversed(axes)))
        return x.flip([-1 - i for i, direction in enumerate(directions) if direction < 0]).contiguous()


def _signed_permutation(group: Group, g: int) -> tuple[list[int], list[int]]:
    """For each row of g's matrix, the column and the sign of its one entry."""
    rows = group.matrices[g]
    return [[abs(entry) for entry in row].index(1) for row in rows], [sum(row) for row in rows]


@cache
def _channel_action(field_type: FieldType, g: int) -> tuple[list[int], list[int]]:
    """For each channel of `rho(g) f`, the channel of f that it comes from and its sign."""
    group = field_type.group
    action = {
        "scalar": ([0], [1]),
        "vector": _signed_permutation(group, g),
        "regular": ([group.product(group.inverse(g), h) for h in range(len(group))], [1] * len(group)),
    }
    sources: list[int] = []
    signs: list[int] = []
    for kind in field_type.fields:
        sources += [len(signs) + source for source in action[kind][0]]
        signs += action[kind][1]
    return sources, signs


@runtime_checkable
class FilterLayer(Protocol):
    """A convolution as the measuring layers see it: a dense filter between two field types."""

    in_type: FieldType
    out_type: FieldType

    def dense_filter(self) -> Tensor:
        """The `[out channels, in channels, y, x]` filter, differentiable in the layer's parameters."""
        ...
