"""Estimates of the whole spectrum from random vectors.

The trace is exact on a Krylov subspace, and estimated by random signs on the rest. The density of eigenvalues
comes from stochastic Lanczos quadrature (Golub and Welsch 1969; Ubaru et al. 2017).
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from equidyn.errors import check_integer
from equidyn.linalg._operator import (
    Operator,
    batch_weights,
    check_finite,
    check_symmetric,
    dimension,
    multiplying,
    over_batches,
)
from equidyn.linalg._rows import affordable_rows, inner_on_device, length, orthonormalise, to_device, to_host
from equidyn.seeds import private_generator

FEWEST_TRACE_MATVECS = 3
_CHAINS = 3  # each sees one copy of an eigenvalue, and a large copy left over would skew the samples


@dataclass(frozen=True)
class Trace:
    """The traces of an operator's diagonal blocks: `values` and the `stderrs` of the sampling, `[blocks]`.

    `batch_samples` `[samples, batches, blocks]` holds the independent estimates of each batch's traces.
    """

    values: Tensor
    stderrs: Tensor
    batch_samples: Tensor
    matvecs: int


def estimate_trace(
    operator: Operator, matvecs: int = 48, *, blocks: Sequence[slice] = (slice(None),), seed: int = 0
) -> Trace:
    """Unbiased traces of the diagonal `blocks`, all from the same `matvecs` products.

    With the projector E on a block, tr(E A) = sum_q q^T E A q + mean_z z^T E A (I - Q Q^T) z, for orthonormal
    columns q of Q and vectors z of random signs. As in Hutch++ (Meyer et al. 2021), Q takes the large
    eigenvalues out of the variance. Here it is a block Lanczos basis, at one product a column, not two.
    The z are independent of Q and of each other, so their spread gives an honest standard error.
    An operator of dimension at most `matvecs` gets its exact trace.

    Examples:
        >>> estimate_trace(torch.diag(torch.tensor([3.0, 1.0, -9.0]))).values.round()
        tensor([-5.], dtype=torch.float64)
    """
    n = dimension(operator)
    check_integer("matvecs", matvecs, least=FEWEST_TRACE_MATVECS)
    depth = n if n <= matvecs else min(matvecs // 3, max(16, affordable_rows(n, operator.dtype)))
    generator = private_generator(seed, "trace")

    def signs() -> Tensor:
        draw = torch.randint(2, (n,), generator=generator, dtype=torch.int8, device="cpu")
        return to_device(draw, basis).mul_(2).sub_(1)

    def form(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """left^T E A_b right for each batch b and block E, its mean over batches, and A right."""

        def by_block(image: Tensor) -> Tensor:
            terms = left * image
            return torch.stack([terms[block].sum() for block in blocks])

        total, weights = torch.empty_like(right), batch_weights(operator)
        by_batch = torch.stack(to_host(over_batches(operator, right, total, by_block)))
        check_finite(by_batch)
        return by_batch, by_batch.new_tensor(weights) @ by_batch, total

    with multiplying(operator):
        basis = torch.empty(depth, n, dtype=operator.dtype, device=operator.device)
        exact, images = [], deque(signs() for _ in range(_CHAINS))
        for i in range(depth):
            image = images.popleft()
            while not orthonormalise(image, basis[:i]).rest:  # an invariant subspace: look outside it
                image = signs()
            basis[i] = image
            *forms, image = form(basis[i], basis[i])
            exact.append(forms)
            images.append(image)
        images.clear()
        sampled = []
        for _ in range(matvecs - depth if depth < n else 0):
            z = signs()
            sampled.append(form(z, z.addmv(basis.T, inner_on_device(basis, z).to(z), alpha=-1))[:2])

    by_batch, mean = (torch.stack(part).sum(0) for part in zip(*exact, strict=True))
    if not sampled:
        return Trace(mean, torch.zeros_like(mean), by_batch[None], depth)
    batch_rests, rests = (torch.stack(part) for part in zip(*sampled, strict=True))
    return Trace(mean + rests.mean(0), rests.std(0) / math.sqrt(len(rests)), by_batch + batch_rests, matvecs)


_MARGIN = 4  # widths of the kernel between the outermost eigenvalues and the ends of the grid


@dataclass(frozen=True)
class Density:
    """`values` at the evenly spaced `grid`, with the `stderrs` of the sampling; each is `[points]`.

    It is `converged` if a quarter fewer steps would have moved under 1% of the mass.
    """

    grid: Tensor
    values: Tensor
    stderrs: Tensor
    width: float
    converged: bool
    matvecs: int


def spectral_density(
    operator: Operator, steps: int = 64, vectors: int = 4, points: int = 64, *, seed: int = 0
) -> Density:
    """The mean over eigenvalues t of a normal density about t, whose `width` is the grid's spacing.

    Each of `vectors` random unit vectors v takes `steps` products. They give a quadrature rule that is exact
    for v^T p(A) v with polynomials p of degree below 2 `steps`, and the mean of that is tr p(A) / n.
    """
    n = dimension(operator)
    check_density(steps, vectors, points)
    generator = private_generator(seed, "density")
    with multiplying(operator):
        draws = (
            torch.randn(n, generator=generator, dtype=operator.dtype, device="cpu") for _ in range(vectors)
        )
        matrices = [_tridiagonal(operator, draw.to(operator.device), steps) for draw in draws]

    nodes = torch.cat([torch.linalg.eigvalsh(matrix) for matrix in matrices])
    low, high = nodes.min().item(), nodes.max().item()
    # A single eigenvalue has no spread to take a width from.
    spread = max(high - low, 1e-3 * max(-low, high)) or 1.0
    width = spread / (points - 1 - 2 * _MARGIN)
    grid = (low + high) / 2 + width * (torch.arange(points).to(nodes) - (points - 1) / 2)

    def smoothed(matrix: Tensor) -> Tensor:
        values, rotation = torch.linalg.eigh(matrix)
        kernels = (-0.5 * ((grid[:, None] - values) / width).square()).exp()
        return kernels @ rotation[0].square() / (width * math.sqrt(2 * math.pi))

    samples, fewer = torch.stack([smoothed(matrix) for matrix in matrices]), 3 * steps // 4
    earlier = torch.stack([smoothed(matrix[:fewer, :fewer]) for matrix in matrices])
    converged = bool((samples - earlier).mean(0).abs().sum() * width / 2 < 0.01)
    stderrs = samples.std(0) / math.sqrt(vectors)
    return Density(grid, samples.mean(0), stderrs, width, converged, sum(map(len, matrices)))


def check_density(steps: int, vectors: int, points: int) -> None:
    """Raise `InputError` for settings that `spectral_density` would refuse."""
    check_integer("steps", steps, least=2, most=10_000)
    check_integer("vectors", vectors, least=2, most=10_000)
    check_integer("points", points, least=2 * _MARGIN + 2, most=100_000)


def _tridiagonal(operator: Operator, vector: Tensor, steps: int) -> Tensor:
    """The Lanczos matrix. It keeps no basis: lost orthogonality only splits a node's weight among copies."""
    matrix = torch.zeros(steps + 1, steps + 1, dtype=torch.float64, device="cpu")
    pair, norm = torch.stack([torch.zeros_like(vector), vector / length(vector)]), 0.0
    for i in range(steps):
        image = (operator @ pair[1, :, None])[:, 0].clone()  # an operator may return what it was given
        coordinates, rest, _ = orthonormalise(image, pair[0 if i else 1 :])
        matrix[max(i - 1, 0) : i + 1, i], matrix[i + 1, i] = coordinates, rest
        norm = max(norm, matrix[:, i].norm().item())
        if rest <= 50 * torch.finfo(image.dtype).eps * norm:  # the rule is exact already
            break
        pair[0] = pair[1]
        pair[1] = image
    matrix = matrix[: i + 1, : i + 1]
    check_symmetric(matrix, norm)
    return (matrix + matrix.T) / 2
