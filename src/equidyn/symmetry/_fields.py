"""How a rotation or reflection acts on a tensor of fields: it mixes the channels and moves the pixels."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from equidyn.errors import InputError, check_choice
from equidyn.symmetry._groups import Group, exact_tensor, named_group, rotation, signed_permutation

Representation = Callable[[Tensor], Tensor]
"""From a `[dim, dim]` orthogonal matrix to the `[size, size]` one that acts on a field's channels."""

_STEP = 1e-4  # radians; a float64 central difference with it is good to 1e-8

KINDS = ("scalar", "vector", "regular")


class Undefined(InputError):
    """A transformation is not defined for these fields or this grid. Probes skip such a single layer."""


@dataclass(frozen=True)
class Fields:
    """`count` adjacent fields of one kind, of `size` channels each. Without a count they fill the tensor."""

    rho: Representation
    size: int
    count: int | None


@dataclass(frozen=True)
class Action:
    """`(M f)(p) = rho(M) f(M^-1 p)`, about the centre of the grid. With no `blocks`, nothing moves."""

    dim: int
    blocks: tuple[Fields, ...]

    def has_pixels(self, x: Tensor) -> bool:
        """Whether the action moves pixels of `x`. A 1x1 map counts as a `[batch, channels]` tensor."""
        return bool(self.blocks) and math.prod(x.shape[2:]) > 1

    def apply(self, x: Tensor, matrix: Tensor, outside: str = "zeros") -> Tensor:
        """Apply one matrix, or a stack with one for each example. See `move_pixels`."""
        if not self.blocks:
            return x
        parts = []
        for rho, part in self._parts(x):
            mixing = rho(matrix) if matrix.ndim == 2 else torch.stack([rho(one) for one in matrix])
            if mixing.ndim == 2 and (permutation := signed_permutation(mixing)):  # exact in any dtype
                parts.append(part[:, :, permutation[0]] * part.new_tensor(permutation[1])[:, None])
            else:
                parts.append(mixing.to(part).unsqueeze(-3) @ part)
        x = _joined(parts, x)
        return move_pixels(x, matrix, outside) if self.has_pixels(x) else x

    def channel_derivative(self, x: Tensor, axis: Tensor) -> Tensor:
        """d/dt rho(rotation(t * axis)) x at t = 0. No pixel moves."""
        if not self.blocks:
            return torch.zeros_like(x)
        ahead, behind = rotation(_STEP * axis), rotation(-_STEP * axis)
        chord = 2 * math.sin(_STEP)  # in place of 2 steps, which makes this exact for vectors
        return _joined(
            [((rho(ahead) - rho(behind)) / chord).to(part) @ part for rho, part in self._parts(x)], x
        )

    def check(self, x: Tensor) -> None:
        """Raise InputError unless `x` has the channels and the axes of these fields."""
        if not self.blocks:
            return
        first, *_ = self.blocks
        size = sum(block.size * (block.count or 1) for block in self.blocks)
        if x.ndim in (2, 2 + self.dim) and (x.shape[1] == size if first.count else x.shape[1] % size == 0):
            return
        channels = str(size) if first.count else f"n * {size}"
        raise InputError(
            f"A tensor of shape {tuple(x.shape)} does not fit fields with {channels} channels. Expected "
            f"(batch, {channels}), alone or with {self.dim} spatial axes; check the field type."
        )

    def _parts(self, x: Tensor) -> Iterator[tuple[Representation, Tensor]]:
        """Each block's channels, as `[batch, fields, size, pixels]`."""
        self.check(x)
        widths = [block.size * block.count if block.count else x.shape[1] for block in self.blocks]
        for block, part in zip(self.blocks, x.split(widths, dim=1), strict=True):
            fields = part.shape[1] // block.size
            yield block.rho, part.reshape(len(x), fields, block.size, math.prod(x.shape[2:]))


@dataclass(frozen=True, init=False)
class FieldType:
    """What the channels of a `[batch, channels, (z,) y, x]` tensor are, and so how it transforms.

    An element g acts as `(g f)(p) = rho(g) f(g^-1 p)`, about the centre of the grid. `fields` lists, in
    channel order, any of:

    - `"scalar"`: one channel, rho = 1.
    - `"vector"`: channels `(x, y)` or `(x, y, z)`, each pointing along its growing index; rho is g.
    - `"regular"`: one channel per group element; rho moves channel h to channel gh.

    A `[batch, channels]` tensor has no pixels to move, so scalars there are invariant outputs (logits).

    Args:
        group: A name that `equidyn.symmetry.named_group` knows, such as `"c4"`, or a `Group`.
        fields: The kind of each field.

    Examples:
        >>> FieldType("c4", ["vector", "scalar"]).size
        3
        >>> FieldType("c4", ["regular"]).transform(torch.tensor([[1.0, 2.0, 3.0, 4.0]]), 1)
        tensor([[4., 1., 2., 3.]])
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
        """The action of any orthogonal matrix for which these fields have one, in the group or not."""
        blocks = [fields_of(kind, self.group, len(list(block))) for kind, block in groupby(self.fields)]
        return Action(self.group.dim, tuple(blocks))

    def transform(self, x: Tensor, g: int) -> Tensor:
        """Apply element `g` to `x`.

        If g maps the grid to itself, values are only moved and negated, so this is exact. Otherwise the
        shape is kept, and `x` is interpolated by `ops.grid_sample`, with zeros outside.
        """
        return self.action.apply(x, self.group.matrix(g))


@runtime_checkable
class FilterLayer(Protocol):
    """A convolution as the probes see it: a dense filter between two field types.

    Its `forward` must get the filter by calling `dense_filter`, since probes put their own in its place.
    A layer whose types only count its channels, and say nothing of symmetry, sets `has_action = False`.
    """

    in_type: FieldType
    out_type: FieldType

    def dense_filter(self) -> Tensor:
        """The `[out channels, in channels / groups, (z,) y, x]` filter, as torch's convolutions take it."""
        ...


def fields_of(kind: str, group: Group, count: int | None) -> Fields:
    """`count` fields of one kind, or as many as fill a tensor."""
    check_choice("field", kind, KINDS)
    if kind == "regular":
        return Fields(_regular(group), len(group), count)
    return Fields(scalar, 1, count) if kind == "scalar" else Fields(vector, group.dim, count)


def scalar(matrix: Tensor) -> Tensor:
    """The trivial representation."""
    return matrix.new_ones(1, 1)


def vector(matrix: Tensor) -> Tensor:
    """The standard representation."""
    return matrix


@cache
def _regular(group: Group) -> Representation:
    elements = exact_tensor(group.matrices)
    products = elements[:, None] @ elements
    nearest = torch.einsum("ghij,kij->ghk", products, elements).argmax(-1)  # the element gh
    return tabulated(group, torch.nn.functional.one_hot(nearest).mT.double())


def tabulated(group: Group, table: Tensor) -> Representation:
    """The representation that has `table[g]` at element g.

    In 2D it extends to every angle by trigonometric interpolation between the group's rotations. For a
    regular field that reads the channels as samples of a band-limited function of orientation.
    """

    def rho(matrix: Tensor) -> Tensor:
        if (g := group.find(matrix)) is not None:
            return table[g]
        elements = exact_tensor(group.matrices)
        is_rotation = elements.det() > 0
        order = int(is_rotation.sum())
        if group.dim != 2 or matrix.det() < 0 or order < 3:
            raise Undefined(
                f"Fields of the group {group.name}, other than scalars and vectors, do not say how they "
                "transform outside it. Measure that group, or one of its subgroups."
            )
        offsets = _angle(matrix) - _angle(elements[is_rotation])
        frequencies = exact_tensor(range(order)) - order // 2
        weights = (offsets[:, None] * frequencies).cos().mean(1)
        return torch.einsum("g,gij->ij", weights, table[is_rotation])

    return rho


def _angle(matrix: Tensor) -> Tensor:
    return torch.atan2(matrix[..., 1, 0], matrix[..., 0, 0])


def _joined(parts: list[Tensor], like: Tensor) -> Tensor:
    return torch.cat([part.flatten(1, 2) for part in parts], dim=1).reshape(like.shape)


def positions(x: Tensor) -> Tensor:
    """`[(z,) y, x, dim]`: each pixel's `(x, y, ...)` from the centre, in pixels; float64, on the CPU."""
    axes = [exact_tensor(range(n)) - (n - 1) / 2 for n in x.shape[2:]]
    return torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], dim=-1)


def move_pixels(x: Tensor, matrix: Tensor, outside: str) -> Tensor:
    """x(M^-1 p), for one orthogonal `matrix` M or a stack with one for each example.

    A single matrix that maps the grid to itself permutes the pixels, and the sizes of the axes with them.
    Any other keeps the shape and interpolates; `outside` is then the sampler's padding mode.
    """
    if matrix.ndim == 2 and (permutation := signed_permutation(matrix)):
        axes, directions = permutation  # coordinate i of (x, y, ...) is tensor axis -1 - i
        x = x.permute(0, 1, *(x.ndim - 1 - axis for axis in reversed(axes)))
        return x.flip([-1 - i for i, direction in enumerate(directions) if direction < 0]).contiguous()
    if x.is_complex():
        return torch.complex(move_pixels(x.real, matrix, outside), move_pixels(x.imag, matrix, outside))
    from equidyn import ops  # only now, since it loads the compiled kernels

    dim = x.ndim - 2
    sources = positions(x).view(-1, dim) @ matrix * (2 / exact_tensor(x.shape[:1:-1]))
    grid = sources.to(x.device, torch.promote_types(x.dtype, torch.float32)).view(-1, *x.shape[2:], dim)
    # With a = -0.5 the cubic kernel is of third order. torch's -0.75 is only of first.
    return ops.grid_sample(x, grid.expand(len(x), *grid.shape[1:]), "bicubic", outside, cubic_a=-0.5)


def fade_corners(x: Tensor) -> Tensor:
    """`x`, faded to zero at the rim of the largest centred ball, so that rotations keep it on the grid.

    The fade takes the outer quarter of the radius, and at least 2 pixels: an edge would interpolate badly.
    """
    radius = _radius(x)
    depth = (radius - positions(x).norm(dim=-1)) / max(radius / 4, 2)
    return x * (math.pi / 2 * depth.clamp(0, 1)).sin().square().to(x)


def ball(x: Tensor, margin: int) -> Tensor:
    """The mask of the pixels that no rotation interpolates from outside the grid, shrunk by `margin`."""
    return (positions(x).norm(dim=-1) <= _radius(x) - 1 - margin).to(x.device)


def box(x: Tensor, margin: int) -> Tensor:
    """The mask of all pixels but the outer `margin` on each side."""
    reach = (exact_tensor(x.shape[:1:-1]) - 1) / 2 - margin
    return (positions(x).abs() <= reach).all(-1).to(x.device)


def _radius(x: Tensor) -> float:
    return (min(x.shape[2:]) - 1) / 2
