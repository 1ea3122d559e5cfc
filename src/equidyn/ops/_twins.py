"""Both operations in plain torch: the specification of the kernels, and their stand-in on other devices."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from equidyn.ops._form import WIDTHS

_HUGE = 1e18

# The pixels that points read along one axis, each with its weight.
Taps = list[tuple[Tensor, Tensor]]


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    *,
    cubic_a: float = -0.75,
) -> Tensor:
    axes = []
    for size, coordinate in zip(input.shape[2:], reversed(grid.flatten(1, -2).unbind(-1)), strict=True):
        scale = (size - 1 if align_corners else size) / 2
        x = (coordinate.clamp(-_HUGE, _HUGE) + 1) * scale - (0 if align_corners else 0.5)
        x = torch.where(coordinate.isinf(), coordinate.detach(), x)
        axes.append(_taps(x, size, WIDTHS[mode], padding_mode, align_corners, cubic_a))
    return _interpolate(input, axes).unflatten(2, grid.shape[1:-1])


def deform_conv(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    mask: Tensor | None,
) -> Tensor:
    (batch, channels, *size), kernel, output = input.shape, weight.shape[2:], offset.shape[2:]
    dims, taps, points = len(size), math.prod(kernel), math.prod(output)
    offset_groups, weight_groups = offset.shape[1] // (dims * taps), channels // weight.shape[1]
    images = batch * offset_groups

    def indices(shape: Sequence[int]) -> Tensor:
        return torch.cartesian_prod(*(torch.arange(length, device=input.device) for length in shape))

    offset = offset.reshape(images, taps, dims, points)
    axes = []
    for a in range(dims):
        origin = indices(output)[:, a] * stride[a] - padding[a] + indices(kernel)[:, a, None] * dilation[a]
        axes.append(_taps((origin + offset[:, :, a]).flatten(1), size[a], 2, "zeros", False, 0))
    columns = _interpolate(input.reshape(images, channels // offset_groups, *size), axes)
    if mask is not None:
        columns = columns * mask.reshape(images, 1, taps * points)
    columns = columns.reshape(batch, weight_groups, weight.shape[1] * taps, points)
    result = (weight.flatten(1).unflatten(0, (weight_groups, -1)) @ columns).reshape(
        batch, len(weight), *output
    )
    return result if bias is None else result + bias.reshape(-1, *[1] * dims)


def _interpolate(input: Tensor, axes: Sequence[Taps]) -> Tensor:
    """(N, C, *size) at (N, P) points, to (N, C, P)."""
    terms = []
    for corner in itertools.product(*axes):
        voxel = torch.zeros_like(corner[0][0])
        inside = torch.ones_like(voxel, dtype=torch.bool)
        for size, (pixel, _) in zip(input.shape[2:], corner, strict=True):
            voxel = voxel * size + pixel.clamp(0, size - 1)
            inside = inside & (pixel >= 0) & (pixel < size)
        values = input.flatten(2).gather(2, voxel[:, None].expand(-1, input.shape[1], -1))
        terms.append(torch.where(inside[:, None], values, 0) * math.prod(w[:, None] for _, w in corner))
    return torch.stack(terms).sum(0)


def _taps(x: Tensor, size: int, width: int, padding_mode: str, align_corners: bool, a: float) -> Taps:
    """`x` counts pixels. Nearest and linear pad the coordinate, while cubic pads each pixel's index."""
    reflects, periodic = padding_mode == "reflection", padding_mode == "periodic"
    period = size if periodic else max(2 * size - 2, 1) if align_corners else 2 * size
    void = ~x.isfinite() if reflects or periodic else x.isnan()
    x = torch.where(void, 0, x)

    if width < 4 and reflects:
        edge = 0 if align_corners else -0.5
        x = (x - edge).abs() % period
        x = torch.minimum(x, period - x) + edge
    wraps = periodic or (width == 4 and reflects)
    if not wraps:
        margin = 0 if width < 4 and padding_mode != "zeros" else 4
        x = torch.where(
            (x > -margin) & (x < size - 1 + margin), x, x.detach().clamp(-margin, size - 1 + margin)
        )

    cell = x.detach().round() if width == 1 else x.detach().floor()
    t = x - cell
    if width == 4:
        near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, 1 - t)]
        far = [a * (d - 1) * (d - 2) ** 2 for d in (1 + t, 2 - t)]
        weights = [far[0], *near, far[1]]
    else:
        weights = [1 + 0 * t] if width == 1 else [1 - t, t]

    first = (cell % period if wraps else cell).long() - int(width == 4)
    taps = []
    for k, weight in enumerate(weights):
        pixel = (first + k) % period if wraps else first + k
        if wraps and reflects:
            pixel = torch.where(pixel < size, pixel, period - pixel - int(not align_corners))
        elif width == 4 and padding_mode == "border":
            pixel = pixel.clamp(0, size - 1)
        taps.append((torch.where(void, -1, pixel), torch.where(void, math.nan, weight)))
    return taps
