"""The density of eigenvalues, by stochastic Lanczos quadrature (Golub and Welsch 1969; Ubaru et al. 2017)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from equidyn.errors import check_integer
from equidyn.linalg._operator import Operator, check_symmetric, dimension, multiplying
from equidyn.linalg._rows import length, orthonormalise
from equidyn.seeds import private_generator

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
