"""The outermost eigenvalues of each diagonal block of a symmetric operator, in few products.

One Lanczos chain a block gives both ends of its spectrum. Where the blocks do not couple, the product with
the sum of the chains' vectors extends all of them at once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from equidyn.linalg._operator import Operator, check_symmetric, dimension, multiplying, over_batches
from equidyn.linalg._rows import (
    affordable_rows,
    inner_on_device,
    length,
    orthonormalise,
    recombine,
    to_device,
    to_host,
)
from equidyn.seeds import private_generator

BASIS = (12, 64)
"""The least and the most vectors, each as long as the operator, in all the chains' bases together."""

_CHANCE = 1e-4  # of missing an eigenvalue that is further out
_UNCOUPLED = 100  # rounding errors; a product that leaves its block by no more stays in it


@dataclass(frozen=True)
class Extreme:
    """The top or bottom eigenpair of a block: v is its unit `vector`, with zeros in the other blocks.

    A v - value v has the norm `residual` within the block, and `leakage` outside it. `batch_values` holds
    v^T A_b v where A is a mean over batches.
    """

    value: float
    vector: Tensor
    residual: float
    leakage: float
    converged: bool
    batch_values: list[float]


class _Chain:
    """Lanczos from a standard normal vector z, with thick restarts that keep both ends (Wu and Simon 2000).

    The pending vector is p(A) z, where p has the Ritz values as its roots, those that restarts dropped
    included. It has unit length, so an eigenvector u with eigenvalue t has |u^T z| <= 1 / |p(t)|. Since u^T z
    is standard normal, a large |p(t)| rules out eigenvalues from t outwards (van Dorsselaer, Hochstenbach and
    van der Vorst 2000). That needs a random start, so there is no warm one.
    """

    def __init__(self, part: slice, start: Tensor, capacity: int) -> None:
        self.part, self.basis = part, start.new_empty(min(capacity, len(start) + 1), len(start))
        self.basis[0] = start
        self.projection = torch.zeros(len(self.basis), len(self.basis), dtype=torch.float64, device="cpu")
        self.values = self.rotation = self.dropped = self.projection.new_empty(0)
        self.done, self.norm = 0, 0.0
        self.rest = orthonormalise(self.basis[0], self.basis[:0]).rest
        self.log_scale = math.log(self.rest)  # of 1 / the leading coefficient of p

    @property
    def pending(self) -> Tensor:
        return self.basis[self.done]

    def extend(self, image: Tensor) -> None:
        """Take the block's product with the pending vector."""
        if self.done + 1 == len(self.basis):
            self._restart()
        done = self.done = self.done + 1
        self.basis[done] = image
        self.projection[:done, done - 1], self.rest, _ = orthonormalise(self.basis[done], self.basis[:done])
        self.projection[done, done - 1] = self.rest
        self.log_scale += math.log(self.rest) if self.rest else -math.inf
        square = self.projection[:done, :done]
        self.values, self.rotation = torch.linalg.eigh((square + square.T) / 2)
        self.norm = self.values.abs().max().item()

    def slack(self, end: int, tol: float, rounding: float) -> float:
        """The error allowed in Ritz value `end`, which is 0 or -1."""
        return max(tol * abs(self.values[end].item()), tol**2 * self.norm, rounding)

    def is_settled(self, end: int, slack: float) -> bool:
        """Whether that value is an eigenvalue, and none lies further out, both to within `slack`."""
        gaps = (self.values[end] - torch.cat([self.values, self.dropped])).abs() + slack
        is_outermost = self.log_scale - gaps.log().sum().item() <= math.log(_CHANCE)
        return is_outermost and self.rest * abs(self.rotation[-1, end].item()) <= slack

    def ritz_vector(self, end: int) -> Tensor:
        vector = to_device(self.rotation[:, end], self.basis) @ self.basis[: self.done]
        return vector / length(vector)

    def _restart(self) -> None:
        done, each = self.done, self.done // 3
        kept = torch.cat([self.rotation[:, :each], self.rotation[:, -each:]], dim=1)
        values = torch.cat([self.values[:each], self.values[-each:]])
        self.dropped = torch.cat([self.dropped, self.values[each:-each]])
        self.done = 2 * each
        recombine(self.basis[:done], kept)
        self.basis[self.done] = self.basis[done]
        self.projection.zero_()
        self.projection[: self.done + 1, : self.done] = torch.cat([values.diag(), self.rest * kept[-1:]])


def block_extremes(
    operator: Operator, sizes: Sequence[int], tol: float, max_steps: int, bottom: bool = True, seed: int = 0
) -> tuple[list[list[Extreme]], int]:
    """Each block's top eigenpair and, with `bottom`, its bottom one; and the number of products taken.

    A value has converged when its error is at most `tol` times its magnitude, or `tol`^2 times the largest
    magnitude in its block, or is down to rounding. Each pair ends with a product of its own, which gives its
    value, residual and leakage.

    Args:
        operator: A symmetric `[n, n]` tensor, or a matrix such as `Hessian(objective)`.
        sizes: Those of the consecutive blocks. An empty one has no pairs.
        tol: The relative error.
        max_steps: The most Lanczos steps in a block.
        bottom: Whether to find the bottom pairs too.
        seed: Fixes the random vectors. Global random generators are left alone.

    Examples:
        >>> matrix = torch.tensor([[5.0, 0.0, 1.0], [0.0, -1.0, 0.0], [1.0, 0.0, 2.0]])
        >>> pairs, _ = block_extremes(matrix, [2, 0, 1], 1e-3, 10)
        >>> [[round(pair.value) for pair in block] for block in pairs], round(pairs[0][0].leakage)
        ([[5, -1], [], [2, 2]], 1)
    """
    n, ends, precision = dimension(operator), (-1, 0) if bottom else (-1,), torch.finfo(operator.dtype)
    capacity = max(BASIS[0], min(BASIS[1], affordable_rows(n, operator.dtype), max_steps + 1))
    generator = private_generator(seed, "Lanczos in blocks")
    start = torch.randn(n, generator=generator, dtype=operator.dtype, device="cpu").to(operator.device)
    parts = [slice(*edges) for edges in pairwise(accumulate(sizes, initial=0))]
    matvecs = 0

    def extend(together: Sequence[_Chain]) -> Tensor:
        nonlocal matvecs
        vector = torch.zeros_like(start)
        for chain in together:
            vector[chain.part] = chain.pending
        image, matvecs = (operator @ vector[:, None])[:, 0], matvecs + 1
        for chain in together:
            chain.extend(image[chain.part])
        return image

    def slack(chain: _Chain, end: int) -> float:
        return chain.slack(end, tol, max(50 * precision.eps * norm(), precision.tiny))

    def norm() -> float:
        return max(chain.norm for chain in chains)

    with multiplying(operator):
        chains = [_Chain(part, start[part], capacity) for part in parts if part.stop > part.start]
        # The first products are taken one by one, and show whether the blocks couple.
        lengths = [_inside_and_outside(extend([chain]), chain.part) for chain in chains]
        inside, outside = (math.hypot(*column) for column in zip(*lengths, strict=True))
        is_shared = outside <= _UNCOUPLED * precision.eps * inside
        for _ in range(max_steps - 1):
            active = [c for c in chains if not all(c.is_settled(end, slack(c, end)) for end in ends)]
            if not active:
                break
            for together in [active] if is_shared else [[chain] for chain in active]:
                extend(together)
        for chain in chains:
            check_symmetric(chain.projection[: chain.done, : chain.done], norm())
        found = iter([[_verified(operator, c, end, slack(c, end)) for end in ends] for c in chains])
    return [next(found) if size else [] for size in sizes], matvecs + len(chains) * len(ends)


def _inside_and_outside(vector: Tensor, part: slice) -> tuple[float, float]:
    return length(vector[part]), math.hypot(length(vector[: part.start]), length(vector[part.stop :]))


def _verified(operator: Operator, chain: _Chain, end: int, slack: float) -> Extreme:
    own, vector = chain.ritz_vector(end), chain.basis.new_zeros(operator.shape[0])
    vector[chain.part], image = own, torch.empty_like(vector)
    by_batch = over_batches(operator, vector, image, lambda product: inner_on_device(vector[None], product))
    value, *batch_values = (one.item() for one in to_host([inner_on_device(vector[None], image), *by_batch]))
    residual, leakage = _inside_and_outside(image.sub_(vector, alpha=value), chain.part)
    return Extreme(
        value, own, residual, leakage, residual <= slack and chain.is_settled(end, slack), batch_values
    )
