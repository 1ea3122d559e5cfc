"""Evidence that no eigenvalue above the ones found was missed.

A small residual shows that a value is an eigenvalue, but not that it is among the largest, and one Lanczos
chain sees only one copy of a repeated eigenvalue. So once the pairs X have converged, a standard normal
vector z joins the basis. Were there a further unit eigenvector u orthogonal to X, with eigenvalue t, then
u^T z would be standard normal too. But each other Ritz pair (theta, x), whose residual is r, has
u^T x = u^T r / (t - theta). Hence

    u^T z = u^T (the pending part of z + sum (x^T z) r / (t - theta)),

and the length of the bracket bounds |u^T z|. Products along the bracket shrink it, as in conjugate gradients.
It gets below `_CHANCE` only if there is no such u, or if z was that unlucky. For a single chain this is the
bound of van Dorsselaer, Hochstenbach and van der Vorst (2000).
"""

import torch
from torch import Tensor

from equidyn.linalg._krylov import Krylov, Ritz

_CHANCE = 1e-3


class Witness:
    """A random vector drawn after the pairs with the values `found` had converged, each to its `slack`.

    It looks for eigenvalues more than their slack above each of the first k.
    """

    def __init__(
        self, krylov: Krylov, generator: torch.Generator, found: Tensor, slack: Tensor, k: int
    ) -> None:
        self.krylov, self.k = krylov, k
        self.ceilings = found + slack / 4
        self.suspects = (found + slack)[:k]
        # One column a suspect t, since a restart leaves behind something that depends on t.
        self.coordinates = krylov.add_random(generator)[:, None].repeat(1, k)

    def is_spent(self, ritz: Ritz) -> bool:
        """Whether it found something. The pairs then depend on it, and it cannot speak for them."""
        return self._unmoved(ritz) < self.k

    def doubt(self, ritz: Ritz) -> Tensor | None:
        """The pending direction in which an eigenvector could still hide; None if there is none."""
        brackets = self._pending_part(ritz, self._unmoved(ritz))
        lengths = brackets.norm(dim=0)
        return brackets[:, lengths.argmax()] if lengths.max() > _CHANCE else None

    def follow_turn(self, turn: Tensor) -> None:
        pending = slice(self.krylov.done, self.krylov.size)
        self.coordinates[pending] = turn.T @ self.coordinates[pending]

    def prepare_restart(self, ritz: Ritz, keep: int) -> None:
        kept = ritz.rotation[:, :keep].T @ self.coordinates[: self.krylov.done]
        rows = torch.cat([kept, self._pending_part(ritz, keep)])
        self.coordinates.zero_()
        self.coordinates[: len(rows)] = rows
        self.ceilings = self.ceilings[:keep]

    def _unmoved(self, ritz: Ritz) -> int:
        return int((ritz.values[: len(self.ceilings)] <= self.ceilings).cumprod(0).sum())

    def _pending_part(self, ritz: Ritz, first: int) -> Tensor:
        """The bracket for each suspect, summed over the Ritz pairs from `first` on."""
        done, size = self.krylov.done, self.krylov.size
        overlaps = ritz.rotation[:, first:].T @ self.coordinates[:done]
        gaps = self.suspects - ritz.values[first:, None]
        return self.coordinates[done:size] + ritz.coupling[:, first:] @ (overlaps / gaps)
