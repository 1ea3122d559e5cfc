"""Eigenpairs at either end of a spectrum, and the Krylov basis that finds them.

The method is band Lanczos with full reorthogonalisation (Ruhe 1979) and thick restarts (Wu and Simon 2000).
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from equidyn.errors import InputError, check_integer, check_number
from equidyn.linalg._operator import (
    Operator,
    batch_weights,
    check_symmetric,
    dimension,
    multiplying,
    over_batches,
)
from equidyn.linalg._rows import (
    affordable_rows,
    inner_on_device,
    orthonormalise,
    recombine,
    to_device,
    to_host,
)
from equidyn.seeds import private_generator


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
        self.batch_projections = self.projection.new_zeros(len(batch_weights(operator)), capacity, capacity)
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


_STILL = 0.015  # vectors that moved less than this need about one product each
_CROWDED = 0.25  # values this close together are slow to tell apart


@dataclass(frozen=True)
class Eigenpairs:
    """`values` `[k]`, outermost first; unit `vectors` `[n, k]`, one a column; `residuals` `[k]`.

    A residual is ||A v - value v||: a true eigenvalue lies at most that far from the value.
    `batch_values` `[batches, k]` holds v^T A_b v where A is a mean over batches; otherwise it has one row.
    """

    values: Tensor
    vectors: Tensor
    residuals: Tensor
    converged: bool
    matvecs: int
    batch_values: Tensor | None = None
    _drift: float = field(default=1.0, repr=False)

    def next_start(self) -> Tensor:
        """The cheapest `start` for a nearby operator, if it is as near as the one before this was.

        Each column takes products of its own. Unless the vectors hardly move or their values are crowded, it
        is cheaper to refine their sum, from which Lanczos tells them apart again.
        """
        if len(self.values) == 1:
            return self.vectors
        values = self.values.tolist()
        crowded = math.isclose(values[0], values[-1], rel_tol=_CROWDED)
        return self.vectors if crowded or self._drift < _STILL else self.vectors.sum(1, keepdim=True)


def top_eigenpairs(
    operator: Operator,
    k: int = 5,
    tol: float = 1e-2,
    *,
    max_matvecs: int | None = None,
    seed: int = 0,
    start: Tensor | None = None,
) -> Eigenpairs:
    """The k algebraically largest eigenvalues, repeated ones as often as they occur, and their vectors.

    The result is `converged` when each residual is at most `tol` times its eigenvalue's magnitude (or is
    down to rounding), and a fresh random vector has then found no eigenvalue that was missed. The method is
    band Lanczos (Ruhe 1979) with thick restarts (Wu and Simon 2000).

    Args:
        operator: A symmetric `[n, n]` tensor, or a matrix such as `Hessian(objective)`.
        k: The number of eigenpairs.
        tol: The largest relative residual.
        max_matvecs: The solver gives up after so many matrix-vector products; by default 100 (k + 3).
        seed: Fixes the random vectors. Global random generators are left alone.
        start: A guess at the vectors, `[n]` or `[n, columns]`, such as `next_start()` of the result for a
            nearby operator. A bad guess costs time, but does not change the answer.

    Examples:
        >>> top_eigenpairs(torch.diag(torch.tensor([3.0, 1.0, 3.0, -9.0])), k=2).values.round()
        tensor([3., 3.])
    """
    return _outer_eigenpairs(operator, k, tol, max_matvecs, seed, start, sign=1)


def bottom_eigenpairs(
    operator: Operator,
    k: int = 5,
    tol: float = 1e-2,
    *,
    max_matvecs: int | None = None,
    seed: int = 0,
    start: Tensor | None = None,
) -> Eigenpairs:
    """The k algebraically smallest eigenvalues, lowest first. Otherwise as `top_eigenpairs`."""
    return _outer_eigenpairs(operator, k, tol, max_matvecs, seed, start, sign=-1)


def _outer_eigenpairs(
    operator: Operator,
    k: int,
    tol: float,
    max_matvecs: int | None,
    seed: int,
    start: Tensor | None,
    sign: int,
) -> Eigenpairs:
    n = dimension(operator)
    check_integer(f"k (for an operator of dimension {n})", k, most=n)
    check_number("tol", tol, below=1)
    if max_matvecs is None:
        max_matvecs = 100 * (k + 3)
    check_integer("max_matvecs", max_matvecs, least=k)
    guesses = _guesses(start, n)
    # The guesses may have come from this very seed, and what they missed is orthogonal to its vectors.
    generator = private_generator(seed, f"Lanczos {_fingerprint(guesses)}")
    least = k + 2 * max(k, len(guesses)) + 5
    capacity = max(least, min(least + 60, affordable_rows(n, operator.dtype)))

    with multiplying(operator):
        krylov = Krylov(operator, capacity, sign)
        for guess in guesses:
            krylov.add(guess)
        ritz, converged = _iterate(krylov, k, tol, max_matvecs, generator)
        krylov.restart(ritz, min(k + 2, krylov.done))  # the k-th may have changed places with the next
        drift = _largest_distance(guesses, krylov.basis[: krylov.done])
        vectors = krylov.basis[:k].clone().T
    batch_values = krylov.batch_projections.diagonal(dim1=1, dim2=2)[:, :k].clone()
    values, residuals = (to_device(part[:k], vectors) for part in (sign * ritz.values, ritz.residuals))
    return Eigenpairs(values, vectors, residuals, converged, krylov.matvecs, batch_values, drift)


def _iterate(
    krylov: Krylov, k: int, tol: float, max_matvecs: int, generator: torch.Generator
) -> tuple[Ritz, bool]:
    """Spend each product on the worst residual or, once all are small, on the search for a missed pair."""
    _fill(krylov, min(max(k, krylov.size), max_matvecs), generator)
    witness, first = None, krylov.matvecs
    while True:
        # Guesses alone may all lie in the null space, where a product is only rounding.
        if krylov.matvecs > first or krylov.done == krylov.n:
            check_symmetric(krylov.projection[: krylov.done, : krylov.done], krylov.norm)
        ritz = krylov.ritz()
        slack, excess = _accuracy(ritz, k, tol, krylov.rounding())
        settled = int((excess <= 1).cumprod(0).sum())
        if krylov.done == krylov.n:
            return ritz, settled >= k
        if witness is not None and witness.is_spent(ritz):
            witness = None

        if krylov.size + 2 > krylov.capacity and krylov.capacity <= krylov.n:
            room = krylov.capacity - krylov.pending - 2
            if room <= k + 1 and krylov.matvecs + k <= max_matvecs:  # each witness left a pending row
                krylov.restart(ritz, k)
                krylov.forget()
                _fill(krylov, k, generator)
                witness = None
            elif room < k:
                return ritz, False
            else:
                keep = (k + room + 1) // 2
                if witness is not None:
                    witness.prepare_restart(ritz, keep)
                krylov.restart(ritz, keep)
            continue

        direction: Tensor | None
        if settled < k:
            direction = ritz.coupling[:, excess[:k].argmax()]
        elif witness is None:
            witness = Witness(krylov, generator, ritz, settled, (ritz.values + slack)[:k])
            continue
        elif (direction := witness.doubt(ritz)) is None:
            return ritz, True
        if krylov.matvecs >= max_matvecs or not krylov.pending:
            return ritz, False
        rotation = krylov.bring_forward(direction)
        if witness is not None:
            witness.follow_rotation(rotation)
        krylov.extend()


def _fill(krylov: Krylov, count: int, generator: torch.Generator) -> None:
    while krylov.done < count:
        if krylov.pending:
            krylov.extend()
        else:
            krylov.add_random(generator)


def _accuracy(ritz: Ritz, k: int, tol: float, rounding: float) -> tuple[Tensor, Tensor]:
    """The error allowed in each Ritz value, and by what factor its residual is still too large."""
    values, residuals = ritz.values, ritz.residuals
    scale = values.abs()
    scale[k:] = scale[k - 1]
    # Adding a multiple of the identity makes no vector any better, so the spread is a scale too.
    spread = values[0] - values[-1]
    slack = (tol * scale.clamp(max=spread)).clamp(min=rounding)
    # A value is off by about residual^2 / gap, for the gap to the first pair that is still rough.
    rough = values[k:][residuals[k:] > slack[k:]]
    gaps = values - rough[0] if len(rough) else scale
    limits = (slack * gaps.clamp(min=0) / 20).sqrt().clamp(min=slack / 10, max=slack).clamp(min=rounding)
    return slack, residuals / limits


def _guesses(start: Tensor | None, n: int) -> Tensor:
    """The columns of `start` as rows."""
    if start is None:
        return torch.empty(0, n)
    if not isinstance(start, Tensor) or start.ndim not in (1, 2) or len(start) != n:
        got = (
            f"has shape {tuple(start.shape)}" if isinstance(start, Tensor) else f"is a {type(start).__name__}"
        )
        raise InputError(f"start {got}. Pass a ({n},) or ({n}, columns) tensor, such as a result's vectors.")
    if not start.sum().isfinite():
        raise InputError("start is not finite. Leave it out to start from a random vector.")
    return (start[:, None] if start.ndim == 1 else start).detach().T


def _largest_distance(vectors: Tensor, rows: Tensor) -> float:
    """The sine of the largest angle between one of `vectors` and the span of orthonormal rows; 1 for none."""
    products = []
    for guess in vectors:
        vector = to_device(guess, rows)
        products += [inner_on_device(rows, vector), inner_on_device(vector[None], vector)]
    products = to_host(products)
    pairs = zip(products[::2], products[1::2], strict=True)
    cosine = min((along.norm().item() / (square.sqrt().item() or 1) for along, square in pairs), default=0)
    return math.sqrt(max(1 - cosine**2, 0))


def _fingerprint(guesses: Tensor) -> int:
    sums = to_host([guess.sum() for guess in guesses])
    return zlib.crc32(str([total.item() for total in sums]).encode())
