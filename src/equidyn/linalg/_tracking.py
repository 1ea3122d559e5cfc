"""Following the top eigenvalue of an operator that changes slowly, in two or three products a point."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from equidyn.linalg._lanczos import Eigenpairs, Krylov, Ritz
from equidyn.linalg._operator import Operator, check_symmetric, dimension, multiplying
from equidyn.linalg._rows import recombine, to_device

_CLOSE = 0.85  # of the top value; a second one that may be above this is multiplied at every point
_LONGEST_REST = 3  # points, for a second vector that is further down
_JOLT = 0.2  # a relative residual after which nothing that was known of the second value holds


@dataclass(frozen=True)
class Track:
    """What one point hands to the next.

    Attributes:
        vectors: The top two eigenvectors, `[2, n]` on the CPU. There is one if n is 1.
        ceiling: The second value plus its residual when it was last multiplied; infinite if that was close.
        rest: The points since then.
    """

    vectors: Tensor
    ceiling: float = math.inf
    rest: int = 0


def follow_top_eigenpair(
    operator: Operator, track: Track, tol: float, max_matvecs: int
) -> tuple[Eigenpairs, Track] | None:
    """The top eigenpair, by Rayleigh-Ritz from the last point's vectors. None if `max_matvecs` are too few.

    The basis grows by the top pair's residual while that exceeds `tol` times the value, and by the second
    pair's while it could still overtake. That shows lag, but not an eigenvalue that has risen from
    elsewhere, so the result is never `converged`.
    """
    dimension(operator)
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
    if rests or len(vectors) < 2:
        return pair, Track(torch.cat([vectors[:1].cpu(), track.vectors[1:]]), track.ceiling, track.rest + 1)
    ceiling = (ritz.values[1] + ritz.residuals[1]).item()
    return pair, Track(vectors.cpu(), ceiling if ceiling < _CLOSE * value.item() else math.inf)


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
