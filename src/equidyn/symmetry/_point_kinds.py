"""Rigid motions, one for each graph, and how they act on positions, vectors, tensors and e3nn's irreps."""

import math
import re
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from equidyn.errors import InputError, nearest
from equidyn.precision import widest_float

_CONSTANT = ("invariant", "scalar", "node_index")
_NAMES = ("position", "vector", "pseudovector", "pseudoscalar", "cell", "tensor", *_CONSTANT)
_IRREP = re.compile(r"\s*(?:(\d+)\s*x\s*)?(\d+)([eoy])\s*")


@dataclass(frozen=True)
class Motion:
    """x -> matrix x + shift, for each graph: `[graphs, dim, dim]` and `[graphs, dim]`, in float64 on the CPU.

    With an `order`, the nodes are also renumbered: the new node i is the old node `order[i]`.
    """

    matrix: Tensor
    shift: Tensor
    order: Tensor | None = None
    _wigner: dict[int, Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def linear(cls, matrix: Tensor) -> "Motion":
        """Rotations or reflections about the origin."""
        return cls(matrix, torch.zeros_like(matrix[:, 0]))

    def inverse(self) -> "Motion":
        """The motion that undoes this one."""
        shift = -torch.einsum("gji,gj->gi", self.matrix, self.shift)
        return Motion(self.matrix.mT, shift, None if self.order is None else self.order.argsort())

    @property
    def sign(self) -> Tensor:
        """`[graphs, 1, 1]`: 1 for a rotation and -1 for a reflection."""
        return self.matrix.det().sign()[:, None, None]

    def irrep(self, degree: int, is_odd: bool) -> Tensor:
        """The Wigner matrices in e3nn's basis. e3nn's own are only as precise as torch's default dtype."""
        if degree not in self._wigner:
            from scipy.spatial.transform import Rotation  # only now, since it is slow to load

            vectors = torch.from_numpy(Rotation.from_matrix((self.sign * self.matrix).numpy()).as_rotvec())
            exponents = torch.einsum("gk,kij->gij", vectors, _generators(degree))
            self._wigner[degree] = torch.linalg.matrix_exp(exponents.contiguous())
        return self._wigner[degree] * self.sign if is_odd else self._wigner[degree]


@cache
def _generators(degree: int) -> Tensor:
    """`[3, 2l+1, 2l+1]`: the rotations about x, y and z of real spherical harmonics whose polar axis is y."""
    m = torch.arange(-degree, degree + 1, dtype=torch.float64, device="cpu")
    raising = (degree * (degree + 1) - m[:-1] * (m[:-1] + 1)).sqrt().diag(-1).to(torch.complex128)
    momenta = [(raising - raising.T) / 2j, m.diag().to(raising), (raising + raising.T) / 2]
    real = torch.zeros_like(raising)  # its columns are the real harmonics, in terms of the complex ones
    real[degree, degree] = 1
    for k in range(1, degree + 1):
        up, down, phase, half = degree + k, degree - k, (-1) ** k, math.sqrt(0.5)
        real[down, up], real[up, up] = half, phase * half
        real[down, down], real[up, down] = real.new_tensor([1j, -1j * phase]) * half
    return torch.stack([(real.mH @ (-1j * momentum) @ real).real for momentum in momenta])


@dataclass(frozen=True)
class Kind:
    """How a tensor transforms. `irreps` holds (multiplicity, degree, is odd), if it was declared by them."""

    name: str
    irreps: tuple[tuple[int, int, bool], ...] = ()

    @classmethod
    def parse(cls, declared: Any, what: str, dim: int) -> "Kind":
        """From a name, e3nn's `Irreps` or `Irrep`, or their text."""
        if isinstance(declared, str) and declared in _NAMES:
            return cls(declared)
        terms = [_IRREP.fullmatch(term) for term in str(declared).split("+")]
        if not all(terms):
            raise InputError(
                f"{what} is declared as {declared!r}.{nearest(declared, _NAMES)} "
                f"Choose from {', '.join(_NAMES)}, or give irreps such as '4x0e + 2x1o'."
            )
        if dim != 3:
            raise InputError(f"{what} is declared by irreps of O(3), and the group acts in 2D. Name a kind.")
        groups = [term.groups() for term in terms if term]
        irreps = [(int(n or 1), int(d), p == "o" or (p == "y" and int(d) % 2 == 1)) for n, d, p in groups]
        return cls(str(declared), tuple(irrep for irrep in irreps if irrep[0]))

    @property
    def is_constant(self) -> bool:
        """Whether every rigid motion leaves it as it is."""
        if self.name in _NAMES:
            return self.name in _CONSTANT
        return not any(degree or is_odd for _, degree, is_odd in self.irreps)

    def last_axes(self, dim: int) -> tuple[int, ...]:
        """The shape in which a tensor of this kind ends."""
        if self.is_constant or self.name == "pseudoscalar":
            return ()
        if self.irreps:
            return (sum(count * (2 * degree + 1) for count, degree, _ in self.irreps),)
        return (dim, dim) if self.name == "tensor" else (dim,)

    def check(self, values: Tensor, what: str, dim: int) -> None:
        """Raise InputError unless `values` can be of this kind."""
        last = self.last_axes(dim)
        if last and tuple(values.shape[-len(last) :]) != last:
            raise InputError(
                f"{what} has shape {tuple(values.shape)}, but as {self.name!r} in {dim}D it must end in "
                f"{last}. Move its components last in input_fn or forward_fn, or declare another kind."
            )
        if not self.is_constant and not values.is_floating_point():
            raise InputError(
                f"{what} is {values.dtype}, which cannot be rotated. Convert it to real floating point, "
                "or leave it undeclared if it counts cells or nodes."
            )

    def moved(self, values: Tensor, graph: Tensor, motion: Motion) -> Tensor:
        """`values` after the motion, where `graph` gives the graph of each entry of the first axis."""
        if self.is_constant or not values.numel():
            return values
        wide = values.to(widest_float(values.device))  # so that it is rounded once
        width = math.prod(self.last_axes(motion.matrix.shape[-1]))
        rows, blocks = wide.reshape(len(graph), -1, width), self._blocks(motion)
        parts = []
        for part, (count, matrix) in zip(
            rows.split([count * matrix.shape[-1] for count, matrix in blocks], dim=-1), blocks, strict=True
        ):
            copies = part.unflatten(-1, (count, -1))
            parts.append(torch.einsum("rij,rncj->rnci", matrix[graph].to(wide), copies).flatten(2))
        rows = torch.cat(parts, dim=-1)
        if self.name == "position":
            rows = rows + motion.shift[graph, None].to(wide)
        return rows.reshape(values.shape).to(values.dtype).contiguous()

    def _blocks(self, motion: Motion) -> list[tuple[int, Tensor]]:
        """The diagonal blocks of the representation, each with its multiplicity."""
        matrix = motion.matrix
        if self.irreps:
            return [(count, motion.irrep(degree, is_odd)) for count, degree, is_odd in self.irreps]
        if self.name == "tensor":
            matrix = torch.einsum("gik,gjl->gijkl", matrix, matrix).flatten(3).flatten(1, 2)
        elif self.name == "pseudovector":
            matrix = motion.sign * matrix
        elif self.name == "pseudoscalar":
            matrix = motion.sign
        return [(1, matrix)]


INVARIANT = Kind("invariant")
