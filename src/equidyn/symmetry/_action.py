"""The action of a rotation or reflection on a tensor, whoever declared what its channels are."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from equidyn.errors import InputError
from equidyn.symmetry._grid import move_pixels
from equidyn.symmetry._groups import Group, exact_tensor, rotation, signed_permutation

Representation = Callable[[Tensor], Tensor]
"""From a `[dim, dim]` orthogonal matrix to the `[size, size]` one that acts on a field's channels."""

_STEP = 1e-4  # radians; a float64 central difference with it is good to 1e-8


class Undefined(InputError):
    """These fields, or this grid, have no such motion. A single layer is then skipped, a model refused."""


@dataclass(frozen=True)
class Fields:
    """A run of `count` fields of one kind, each with `size` channels. Without a count it fills the tensor."""

    rho: Representation
    size: int
    count: int | None


@dataclass(frozen=True)
class Action:
    """`(M f)(p) = rho(M) f(M^-1 p)`, about the centre of the grid. With no `runs`, nothing moves."""

    dim: int
    runs: tuple[Fields, ...]

    def has_pixels(self, x: Tensor) -> bool:
        """A 1x1 map has none to move, as a `[batch, channels]` tensor has none."""
        return bool(self.runs) and math.prod(x.shape[2:]) > 1

    def apply(self, x: Tensor, matrix: Tensor, outside: str = "zeros") -> Tensor:
        """Apply one matrix, or a stack with one for each example. See `move_pixels`."""
        if not self.runs:
            return x
        turned = []
        for rho, part in self._parts(x):
            mixing = rho(matrix) if matrix.ndim == 2 else torch.stack([rho(one) for one in matrix])
            if mixing.ndim == 2 and (permutation := signed_permutation(mixing)):  # exact in any dtype
                turned.append(part[:, :, permutation[0]] * part.new_tensor(permutation[1])[:, None])
            else:
                turned.append(mixing.to(part).unsqueeze(-3) @ part)
        x = _joined(turned, x)
        return move_pixels(x, matrix, outside) if self.has_pixels(x) else x

    def spin(self, x: Tensor, axis: Tensor) -> Tensor:
        """The rate at which the channels change, per radian about `axis` (see `rotation`). No pixel moves."""
        if not self.runs:
            return torch.zeros_like(x)
        ahead, behind = rotation(_STEP * axis), rotation(-_STEP * axis)
        chord = 2 * math.sin(_STEP)  # in place of 2 steps, which makes this exact for vectors
        return _joined(
            [((rho(ahead) - rho(behind)) / chord).to(part) @ part for rho, part in self._parts(x)], x
        )

    def check(self, x: Tensor) -> None:
        if not self.runs:
            return
        first, *_ = self.runs
        size = sum(run.size * (run.count or 1) for run in self.runs)
        if x.ndim in (2, 2 + self.dim) and (x.shape[1] == size if first.count else x.shape[1] % size == 0):
            return
        channels = str(size) if first.count else f"n * {size}"
        raise InputError(
            f"A tensor of shape {tuple(x.shape)} does not fit fields with {channels} channels. Expected "
            f"(batch, {channels}), alone or with {self.dim} spatial axes; check the field type."
        )

    def _parts(self, x: Tensor) -> Iterator[tuple[Representation, Tensor]]:
        """Each run's channels, as `[batch, fields, size, pixels]`."""
        self.check(x)
        widths = [run.size * run.count if run.count else x.shape[1] for run in self.runs]
        for run, part in zip(self.runs, x.split(widths, dim=1), strict=True):
            yield run.rho, part.reshape(len(x), part.shape[1] // run.size, run.size, math.prod(x.shape[2:]))


def _joined(parts: list[Tensor], like: Tensor) -> Tensor:
    return torch.cat([part.flatten(1, 2) for part in parts], dim=1).reshape(like.shape)


def scalar(matrix: Tensor) -> Tensor:
    return matrix.new_ones(1, 1)


def vector(matrix: Tensor) -> Tensor:
    return matrix


def tabulated(group: Group, table: Tensor) -> Representation:
    """The representation that has `table[g]` at element g.

    In 2D it extends to every angle by trigonometric interpolation between the group's rotations. For a
    regular field that reads the channels as samples of a band-limited function of orientation.
    """

    def rho(matrix: Tensor) -> Tensor:
        if (g := group.find(matrix)) is not None:
            return table[g]
        elements = exact_tensor(group.matrices)
        turns = elements.det() > 0
        order = int(turns.sum())
        if group.dim != 2 or matrix.det() < 0 or order < 3:
            raise Undefined(
                f"Fields of the group {group.name}, other than scalars and vectors, do not say how they "
                "transform outside it. Measure that group, or one of its subgroups."
            )
        offsets = _angle(matrix) - _angle(elements[turns])
        frequencies = exact_tensor(range(order)) - order // 2
        weights = (offsets[:, None] * frequencies).cos().mean(1)
        return torch.einsum("g,gij->ij", weights, table[turns])

    return rho


def _angle(matrix: Tensor) -> Tensor:
    return torch.atan2(matrix[..., 1, 0], matrix[..., 0, 0])
