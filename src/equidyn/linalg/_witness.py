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

_CHANCE = 1e-4
_MOST_NOVELTY = 0.1


class Witness:
    """A random vector, drawn after the first `settled` pairs converged, to find eigenvalues at `suspects`.

    The suspects lie just above the values that are wanted. The lowest is the hardest to rule out.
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

    def follow_turn(self, turn: Tensor) -> None:
        pending = slice(self.krylov.done, self.krylov.size)
        self.coordinates[pending] = turn.T @ self.coordinates[pending]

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
