"""Following the top eigenvalue of an operator that changes slowly, in a few products a point."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from equidyn.linalg._lanczos import Eigenpairs, Krylov, Ritz
from equidyn.linalg._operator import Operator, check_symmetric, dimension, multiplying
from equidyn.linalg._rows import recombine, to_device
from equidyn.seeds import private_generator

_CLOSE = 0.85  # of the top value; a second one that may be above this is multiplied at every point
_LONGEST_REST = 3  # points, for a second vector that is further down, and for the search beside a lone pair
_JOLT = 0.25  # a relative residual after which nothing that was known of the other values holds
_MARGIN = 0.005  # a search looks for eigenvalues that are at least this share above the top one
_CHANCE = 0.02  # it ends once the random vector's overlap with any such eigenvector is known to be smaller
_LONGEST_SEARCH = 16  # products; only a wide crowd needs more, and its top is by then within the margin
_TIGHTEST = 0.2  # of `tol`, in a crowd of eigenvalues


@dataclass(frozen=True)
class Track:
    """What one point hands to the next.

    Attributes:
        vectors: The top two eigenvectors, `[2, n]` on the CPU. There is one if n is 1.
        ceiling: The second value plus its residual when it was last multiplied; infinite if that was close.
        rest: The points since then.
        points: The points since the last full solve.
        next_search: The first of those at which a close second value calls for a search.
    """

    vectors: Tensor
    ceiling: float = math.inf
    rest: int = 0
    points: int = 0
    next_search: int = 0


def follow_top_eigenpair(
    operator: Operator, track: Track, tol: float, max_matvecs: int, seed: int
) -> tuple[Eigenpairs, Track] | None:
    """The top eigenpair, by Rayleigh-Ritz from the last point's vectors. None if `max_matvecs` are too few.

    The basis grows by the top pair's residual while that exceeds `tol` times the value, and by the second
    pair's while it could still overtake. That shows lag, but not an eigenvalue that has risen from
    elsewhere. A short search looks for one where that is likely: after a jolt, and while the second value is
    close. Other points go without, so the result is never `converged`.
    """
    dimension(operator)
    next_search = track.next_search
    with multiplying(operator):
        krylov = Krylov(operator, max_matvecs + 4)
        krylov.add(track.vectors[0])
        krylov.extend()
        ritz = krylov.ritz()
        top, residual = ritz.values[0].item(), ritz.residuals[0].item()
        rests = track.rest < _LONGEST_REST and track.ceiling < _CLOSE * top and residual < _JOLT * top
        direction = None if rests else krylov.add(track.vectors[-1])[krylov.done : krylov.size]
        if direction is None or not direction.any():
            direction = _refinement(ritz, tol, krylov.rounding(), watch_second=False)
        while direction is not None and krylov.pending:
            if krylov.matvecs >= max_matvecs:
                return None
            krylov.bring_forward(direction)
            krylov.extend()
            ritz = krylov.ritz()
            direction = _refinement(ritz, tol, krylov.rounding(), watch_second=not rests)
        is_close = not rests and _is_close(ritz, 1)
        if residual > _JOLT * abs(top) or (is_close and track.points >= next_search):
            if not _search(krylov, tol, max_matvecs, private_generator(seed, f"search {track.points}")):
                return None
            ritz = krylov.ritz()
            next_search = track.points + 1 + (0 if _is_close(ritz, 2) else _LONGEST_REST)
        if krylov.norm > 0:
            check_symmetric(krylov.projection[: krylov.done, : krylov.done], krylov.norm)
        value, coordinates = _nystrom(krylov, ritz)
        recombine(krylov.basis[: krylov.size], coordinates)
        vectors = krylov.basis[: coordinates.shape[1]].clone()

    own = ritz.rotation[:, 0]
    batch_values = krylov.batch_projections[:, : krylov.done, : krylov.done] @ own @ own
    bound = ritz.residuals[:1] + (value - ritz.values[:1]).abs()
    values, residuals = to_device(value, vectors), to_device(bound, vectors)
    pair = Eigenpairs(values, vectors[:1].T, residuals, False, krylov.matvecs, batch_values[:, None])
    track = replace(track, points=track.points + 1, next_search=next_search)
    if rests or len(vectors) < 2:
        vectors = torch.cat([vectors[:1].cpu(), track.vectors[1:]])
        return pair, replace(track, vectors=vectors, rest=track.rest + 1)
    ceiling = (ritz.values[1] + ritz.residuals[1]).item()
    ceiling = ceiling if ceiling < _CLOSE * value.item() else math.inf
    return pair, replace(track, vectors=vectors.cpu(), ceiling=ceiling, rest=0)


def _is_close(ritz: Ritz, index: int) -> bool:
    return index < len(ritz.values) and bool(ritz.values[index] > _CLOSE * ritz.values[0])


def _search(krylov: Krylov, tol: float, max_matvecs: int, generator: torch.Generator) -> bool:
    """Grow the basis from a random vector until a higher eigenvalue is unlikely. False if it runs out.

    A random vector has a part in every invariant subspace, which products of the tracked vectors never leave.
    The bracket is that of `Witness`, with the top two pairs as the settled ones. An eigenvalue that turns up
    takes its place among them, and the search goes on from there.
    """
    random, end = krylov.add_random(generator), krylov.matvecs + _LONGEST_SEARCH
    while krylov.pending:
        ritz, pending = krylov.ritz(), slice(krylov.done, krylov.size)
        top, others = ritz.values[0].item(), ritz.values[2:]
        scale = max(abs(top), krylov.rounding())
        overlaps = ritz.rotation[:, 2:].T @ random[: krylov.done]
        bracket = random[pending] + ritz.coupling[:, 2:] @ (overlaps / (top - others + _MARGIN * scale))
        # A value is off by about residual^2 / gap, so a close third value calls for a smaller residual.
        gap = min((top - others[0].item()) / scale, 1) if len(others) else 1
        refinement = _refinement(ritz, tol * max(gap**0.5, _TIGHTEST), krylov.rounding(), watch_second=True)
        direction = bracket if bracket.norm() > _CHANCE and krylov.matvecs < end else refinement
        if direction is None:
            break
        if krylov.matvecs >= max_matvecs:
            return False
        random[pending] = krylov.bring_forward(direction).T @ random[pending]
        krylov.extend()
    return True


def _refinement(ritz: Ritz, tol: float, rounding: float, watch_second: bool) -> Tensor | None:
    """The residual that should join the basis next, in the pending rows."""
    values, residuals = ritz.values[:2].tolist(), ritz.residuals[:2].tolist()
    allowed = max(tol * abs(values[0]), rounding)
    if residuals[0] > allowed:
        return ritz.coupling[:, 0]
    if watch_second and len(values) > 1 and residuals[1] > max(allowed, values[0] - values[1]):
        return ritz.coupling[:, 1]
    return None


def _nystrom(krylov: Krylov, ritz: Ritz) -> tuple[Tensor, Tensor]:
    """The top value `[1]`, and the coordinates of the top two vectors, of (A X) (X^T A X)^-1 (A X)^T.

    For the top Ritz vectors X, this Nyström approximation is one power iteration ahead of
    them, and needs no further product. A pair whose value is not clearly positive stays as it is.
    """
    rotation, values = ritz.rotation[:, :2], ritz.values[:2]
    coordinates = torch.cat([rotation, rotation.new_zeros(krylov.pending, len(values))])
    if count := int((values > ritz.residuals[:2] / 2).cumprod(0).sum()):
        images = krylov.projection[: krylov.size, : krylov.done] @ rotation[:, :count]
        coordinates[:, :count], roots, _ = torch.linalg.svd(images / values[:count].sqrt(), False)
        values = roots.square()
    return values[:1], coordinates
