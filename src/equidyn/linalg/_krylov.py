"""A band Lanczos basis with full reorthogonalisation (Ruhe 1979) and thick restarts (Wu and Simon 2000)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from equidyn.linalg._operator import Operator, count_batches, over_batches
from equidyn.linalg._rows import inner_on_device, orthonormalise, recombine, to_device


@dataclass(frozen=True)
class Ritz:
    """The best eigenpairs within a basis, largest first, one a column."""

    values: Tensor
    rotation: Tensor  # their coordinates in the done rows
    coupling: Tensor  # their residuals' coordinates in the pending rows
    residuals: Tensor


class Krylov:
    """An orthonormal basis Q for `sign` times the operator A, one vector a row.

    The first `done` rows have met the operator, and their images lie in the span of the first `size`:
    `A Q[:done].T = Q[:size].T T[:size, :done]`. So T alone gives the Ritz values (its square part) and their
    residuals (the rows below). The rows in between are pending, and any combination of them can go next.
    """

    def __init__(self, operator: Operator, capacity: int, sign: int = 1) -> None:
        self.operator, self.sign = operator, sign
        self.n = operator.shape[0]
        self.capacity = capacity = min(capacity, self.n + 1)  # the row after the last is a workspace
        self.basis = torch.empty(capacity, self.n, dtype=operator.dtype, device=operator.device)
        self.projection = torch.zeros(capacity, capacity, dtype=torch.float64, device="cpu")
        self.batch_projections = self.projection.new_zeros(count_batches(operator), capacity, capacity)
        self.done = self.size = self.matvecs = 0
        self.norm = 0.0

    @property
    def pending(self) -> int:
        return self.size - self.done

    def rounding(self) -> float:
        """The residual that rounding in the products alone may leave."""
        return max(50 * torch.finfo(self.basis.dtype).eps * self.norm, torch.finfo(self.basis.dtype).tiny)

    def add(self, vector: Tensor) -> Tensor:
        """Make what is new in `vector` a pending row. Returns the vector's coordinates."""
        self.basis[self.size] = to_device(vector, self.basis)
        return self._absorb()[0]

    def add_random(self, generator: torch.Generator) -> Tensor:
        """`add` a standard normal vector. A seed gives the same one on every device."""
        return self.add(torch.randn(self.n, generator=generator, dtype=self.basis.dtype, device="cpu"))

    def bring_forward(self, direction: Tensor) -> Tensor:
        """Rotate the pending rows so that the first is this combination of them. Returns the matrix."""
        rotation = torch.linalg.qr(direction[:, None], mode="complete").Q
        if self.pending > 1:
            recombine(self.basis[self.done : self.size], rotation)
            self.projection[self.done : self.size] = rotation.T @ self.projection[self.done : self.size]
            return rotation
        return rotation.abs()

    def extend(self) -> None:
        """Apply the operator to the first pending row."""
        done, overlaps = self.done, partial(inner_on_device, self.basis[: self.done + 1])
        by_batch = over_batches(self.operator, self.basis[done], self.basis[self.size], overlaps, self.sign)
        column, by_batch = self._absorb(by_batch)
        for projection, overlap in zip(self.batch_projections, by_batch, strict=True):
            projection[done, : done + 1] = projection[: done + 1, done] = overlap
        self.projection[:, done] = column
        self.norm = max(self.norm, column.norm().item())
        self.done += 1
        self.matvecs += 1

    def ritz(self) -> Ritz:
        square = self.projection[: self.done, : self.done]
        values, rotation = torch.linalg.eigh((square + square.T) / 2)
        values, rotation = values.flip(0), rotation.flip(1)
        # Using all of T, not just the rows below, counts noise in the products as residual too.
        misfit = self.projection[: self.size, : self.done] @ rotation
        misfit[: self.done] -= rotation * values
        return Ritz(values, rotation, misfit[self.done :], misfit.norm(dim=0))

    def restart(self, ritz: Ritz, keep: int) -> None:
        """Shrink the basis to the first `keep` Ritz vectors and the pending rows."""
        done, pending, rotation = self.done, self.pending, ritz.rotation[:, :keep]
        recombine(self.basis[:done], rotation)
        for i in range(pending if keep < done else 0):
            self.basis[keep + i] = self.basis[done + i]
        square = rotation.T @ self.projection[:done, :done] @ rotation
        self.projection.zero_()
        self.projection[: keep + pending, :keep] = torch.cat([square, ritz.coupling[:, :keep]])
        self.batch_projections[:, :keep, :keep] = (
            rotation.T @ self.batch_projections[:, :done, :done] @ rotation
        )
        self.done, self.size = keep, keep + pending

    def forget(self) -> None:
        """Drop the pending rows, and make the done ones pending again."""
        self.projection.zero_()
        self.done, self.size = 0, self.done

    def _absorb(self, also_read: Sequence[Tensor] = ()) -> tuple[Tensor, list[Tensor]]:
        """The coordinates of the row after the last, and `also_read` on the host."""
        along, rest, others = orthonormalise(self.basis[self.size], self.basis[: self.size], also_read)
        coordinates = self.projection.new_zeros(self.capacity)
        coordinates[: self.size], coordinates[self.size] = along, rest
        self.size += rest > 0
        return coordinates, others


_CHANCE = 1e-4
_MOST_NOVELTY = 0.1


class Witness:
    """A random vector that gives evidence that no eigenvalue above the ones found was missed.

    A small residual shows that a value is an eigenvalue, but not that it is among the largest, and one
    Lanczos chain sees only one copy of a repeated eigenvalue. So once the pairs X have converged, a standard
    normal vector z joins the basis. Were there a further unit eigenvector u orthogonal to X, with eigenvalue
    t, then u^T z would be standard normal too. But each other Ritz pair (theta, x), whose residual is r, has
    u^T x = u^T r / (t - theta). Hence

        u^T z = u^T (the pending part of z + sum (x^T z) r / (t - theta)),

    and the length of the bracket bounds |u^T z|. Matrix-vector products along the bracket shrink it, as in
    conjugate gradients. It gets below `_CHANCE` only if there is no such u, or if z was that unlucky. For a
    single chain this is the bound of van Dorsselaer, Hochstenbach and van der Vorst (2000).

    X is the first `settled` pairs. `suspects` are the values of t that are tested, just above the wanted
    eigenvalues; the lowest is the hardest to rule out.
    """

    def __init__(
        self, krylov: Krylov, generator: torch.Generator, ritz: Ritz, settled: int, suspects: Tensor
    ) -> None:
        self.krylov, self.suspects = krylov, suspects
        self.settled = ritz.rotation[:, :settled]
        # One column a suspect t, since a restart leaves behind something that depends on t.
        self.coordinates = krylov.add_random(generator)[:, None].repeat(1, len(suspects))

    def is_spent(self, ritz: Ritz) -> bool:
        """Whether it found a missed pair. That pair may have further copies, to which it is blind."""
        return bool((ritz.values[self._others(ritz)] >= self.suspects.min()).any())

    def doubt(self, ritz: Ritz) -> Tensor | None:
        """The pending direction in which an eigenvector could still hide; None if there is none."""
        brackets = self._brackets(ritz, self._others(ritz))
        lengths = brackets.norm(dim=0)
        return None if lengths.max() <= _CHANCE else brackets[:, lengths.argmax()]

    def follow_rotation(self, rotation: Tensor) -> None:
        pending = slice(self.krylov.done, self.krylov.size)
        self.coordinates[pending] = rotation.T @ self.coordinates[pending]

    def prepare_restart(self, ritz: Ritz, keep: int) -> None:
        kept = ritz.rotation[:, :keep].T
        rows = torch.cat(
            [kept @ self.coordinates[: self.krylov.done], self._brackets(ritz, slice(keep, None))]
        )
        self.coordinates.zero_()
        self.coordinates[: len(rows)] = rows
        self.settled = kept[:, : len(self.settled)] @ self.settled

    def _others(self, ritz: Ritz) -> Tensor:
        """The indices of the pairs outside X, which must not depend on z.

        Values cannot tell: a new vector may take the place of a settled one with the same value.
        """
        novelty, order = (1 - (self.settled.T @ ritz.rotation[: len(self.settled)]).square().sum(0)).sort()
        return order[novelty.cumsum(0) > _MOST_NOVELTY]

    def _brackets(self, ritz: Ritz, pairs: Tensor | slice) -> Tensor:
        """The bracket for each suspect, summed over these Ritz pairs, in the pending rows."""
        done, size = self.krylov.done, self.krylov.size
        overlaps = ritz.rotation[:, pairs].T @ self.coordinates[:done]
        gaps = self.suspects - ritz.values[pairs, None]
        return self.coordinates[done:size] + ritz.coupling[:, pairs] @ (overlaps / gaps)
