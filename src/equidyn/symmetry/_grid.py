"""Moving the pixels of a `[batch, channels, (z,) y, x]` tensor about its centre, and masking its corners."""

import math

import torch
from torch import Tensor

from equidyn.symmetry._groups import exact_tensor, signed_permutation


def positions(x: Tensor) -> Tensor:
    """`[(z,) y, x, dim]`: each pixel's `(x, y, ...)` from the centre, in pixels; float64, on the CPU."""
    axes = [exact_tensor(range(n)) - (n - 1) / 2 for n in x.shape[2:]]
    return torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], dim=-1)


def move_pixels(x: Tensor, matrix: Tensor, outside: str) -> Tensor:
    """x(M^-1 p), for one orthogonal `matrix` M or a stack with one for each example.

    A single matrix that maps the grid to itself permutes the pixels, and the sizes of the axes with them.
    Any other keeps the shape and interpolates; `outside` is then the sampler's padding mode.
    """
    if matrix.ndim == 2 and (permutation := signed_permutation(matrix)):
        axes, directions = permutation  # coordinate i of (x, y, ...) is tensor axis -1 - i
        x = x.permute(0, 1, *(x.ndim - 1 - axis for axis in reversed(axes)))
        return x.flip([-1 - i for i, direction in enumerate(directions) if direction < 0]).contiguous()
    if x.is_complex():
        return torch.complex(move_pixels(x.real, matrix, outside), move_pixels(x.imag, matrix, outside))
    from equidyn import ops  # only now, since it loads the compiled kernels

    dim = x.ndim - 2
    sources = positions(x).view(-1, dim) @ matrix * (2 / exact_tensor(x.shape[:1:-1]))
    grid = sources.to(x.device, torch.promote_types(x.dtype, torch.float32)).view(-1, *x.shape[2:], dim)
    # With a = -0.5 the cubic kernel is of third order. torch's -0.75 is only of first.
    return ops.grid_sample(x, grid.expand(len(x), *grid.shape[1:]), "bicubic", outside, cubic_a=-0.5)


def fade_corners(x: Tensor) -> Tensor:
    """`x`, faded to zero at the rim of the largest centred ball, so that no turn moves it off the grid.

    The fade takes the outer quarter of the radius, and at least 2 pixels: an edge would interpolate badly.
    """
    radius = _radius(x)
    depth = (radius - positions(x).norm(dim=-1)) / max(radius / 4, 2)
    return x * (math.pi / 2 * depth.clamp(0, 1)).sin().square().to(x)


def ball(x: Tensor, margin: int) -> Tensor:
    """Marks the pixels that, however turned, are interpolated from the grid alone; less `margin`."""
    return (positions(x).norm(dim=-1) <= _radius(x) - 1 - margin).to(x.device)


def box(x: Tensor, margin: int) -> Tensor:
    """Marks all pixels but the outer `margin` on each side."""
    reach = (exact_tensor(x.shape[:1:-1]) - 1) / 2 - margin
    return (positions(x).abs() <= reach).all(-1).to(x.device)


def _radius(x: Tensor) -> float:
    return (min(x.shape[2:]) - 1) / 2
