"""Eigenpairs at either end of a spectrum."""

import math
import zlib
from dataclasses import dataclass, field

import torch
from torch import Tensor

from equidyn.errors import InputError, check_integer, check_number
from equidyn.linalg._krylov import Krylov, Ritz, Witness
from equidyn.linalg._operator import Operator, check_symmetric, dimension, multiplying
from equidyn.linalg._rows import affordable_rows, inner_on_device, to_device, to_host
from equidyn.seeds import private_generator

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
