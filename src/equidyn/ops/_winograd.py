"""Convolution with a 3x3 filter, and its filter gradient, by Winograd's minimal filtering.

This is F(4x4, 3x3) of Lavin and Gray (2016). A 6x6 tile of the input gives 4x4 outputs in 36 multiplications
for each pair of channels, in place of 144. Along one axis, y = A^T [(G filter) * (B^T tile)], where A and G
evaluate polynomials at six points, and B interpolates from them. The products are torch's, and on the CPU the
transforms are compiled. Neither function is differentiable by itself.
"""

import numpy as np
import torch
from torch import Tensor, nn

from equidyn.ops._dispatch import without_autocast
from equidyn.ops._extension import extension

_OUTPUTS, _TAPS = 4, 3
_TILE = _OUTPUTS + _TAPS - 1
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # and infinity


def _evaluation(coefficients: int) -> np.ndarray:
    """From a polynomial's coefficients to its values. That at infinity is the leading coefficient."""
    return np.vstack([np.vander(_POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


_A, _B = _evaluation(_OUTPUTS), np.linalg.inv(_evaluation(_TILE))
_G = np.kron(_evaluation(_TAPS), _evaluation(_TAPS))  # for both axes at once


def winograd_convolution(x: Tensor, filter: Tensor, padding: int) -> Tensor:
    """`conv2d(x, filter, padding=padding)`. The result is channels-last."""
    a, b, g = _matrices(x)
    with without_autocast(x):  # a backward pass may be under it even if its forward pass was not
        filter = (g @ filter.permute(2, 3, 1, 0).reshape(_TAPS**2, -1)).view(-1, filter.shape[1], len(filter))
        images = []
        for image in x:  # one at a time, so that its tiles stay in the cache
            tiles = _TRANSFORM(_tiles(image, padding, _TILE), b.T, False)
            products = (
                (_by_point(tiles) @ filter).view(_TILE, _TILE, *tiles.shape[:2], -1).permute(2, 3, 0, 1, 4)
            )
            pixels = _TRANSFORM(products, a.T, True).transpose(1, 2)
            images.append(pixels.reshape(1, _OUTPUTS * len(pixels), -1, pixels.shape[-1]).movedim(-1, 1))
        height, width = (size + 2 * padding - _TAPS + 1 for size in x.shape[2:])
        return torch.cat([image.narrow(2, 0, height).narrow(3, 0, width) for image in images])


def winograd_filter_gradient(x: Tensor, y: Tensor, padding: int) -> Tensor:
    """The gradient of `<y, conv2d(x, filter, padding=padding)>` with respect to the filter."""
    a, b, g = _matrices(x)
    with without_autocast(x):
        total = None
        for image, cotangent in zip(x, y, strict=True):
            left = _by_point(_TRANSFORM(_tiles(cotangent, 0, _OUTPUTS), a, False)).mT
            right = _by_point(_TRANSFORM(_tiles(image, padding, _TILE), b.T, False))
            total = left @ right if total is None else total.add_(left @ right)
        assert total is not None
        return (total.reshape(_TILE**2, -1).T @ g).view(y.shape[1], x.shape[1], _TAPS, _TAPS)


def _matrices(x: Tensor) -> list[Tensor]:
    return [torch.as_tensor(matrix, dtype=x.dtype, device=x.device) for matrix in (_A, _B, _G)]


def _tiles(image: Tensor, padding: int, side: int) -> Tensor:
    """From `[channels, y, x]` to `[rows, columns, side, side, channels]`. Zeros fill the last tiles."""
    below, right = (padding + (side - size - 2 * padding) % _OUTPUTS for size in image.shape[1:])
    field = image.movedim(0, -1)
    if below or right:
        field = nn.functional.pad(field, (0, 0, padding, right, padding, below))
    return field.unfold(0, side, _OUTPUTS).unfold(1, side, _OUTPUTS).movedim(2, -1)


def _by_point(tiles: Tensor) -> Tensor:
    """`[36, tiles, channels]`."""
    return tiles.reshape(-1, _TILE**2, tiles.shape[-1]).transpose(0, 1)


def _empty_tiles(tiles: Tensor, side: int, as_image: bool) -> Tensor:
    """Laid out in memory as a channels-last image, or else as `_by_point` reads them."""
    rows, columns, *_, channels = tiles.shape
    if as_image:
        return tiles.new_empty(rows, side, columns, side, channels).transpose(1, 2)
    return tiles.new_empty(side, side, rows, columns, channels).permute(2, 3, 0, 1, 4)


def transform_in_torch(tiles: Tensor, matrix: Tensor, as_image: bool) -> Tensor:
    """`matrix @ tile @ matrix.T`, for each tile and channel."""
    result = torch.einsum("iy,jx,rcyxk->rcijk", matrix, matrix, tiles)
    return _empty_tiles(tiles, len(matrix), as_image).copy_(result)


def transform_on_cpu(tiles: Tensor, matrix: Tensor, as_image: bool, instruction_set: int = 0) -> Tensor:
    if tiles.dtype != matrix.dtype or tiles.dtype not in (torch.float32, torch.float64):
        raise TypeError(
            f"Winograd's algorithm got {tiles.dtype} and {matrix.dtype}. Use float32 throughout, or float64."
        )
    if matrix.shape not in ((6, 6), (6, 4), (4, 6)) or tiles.shape[2:-1] != (matrix.shape[1],) * 2:
        raise ValueError(f"A matrix of {tuple(matrix.shape)} cannot transform tiles of {tuple(tiles.shape)}.")
    tiles, matrix = tiles if tiles.stride(-1) == 1 else tiles.contiguous(), matrix.contiguous()
    result = _empty_tiles(tiles, len(matrix), as_image)
    extension.transform_tiles(
        tiles.dtype == torch.float64,
        (*tiles.shape[:2], tiles.shape[-1]),
        matrix.data_ptr(),
        *((one.data_ptr(), one.shape[2], *one.stride()[:4]) for one in (tiles, result)),
        torch.get_num_threads(),
        instruction_set,
    )
    return result


_LIBRARY = torch.library.Library("equidyn", "FRAGMENT")
_LIBRARY.define("transform_tiles(Tensor tiles, Tensor matrix, bool as_image) -> Tensor")
_LIBRARY.impl("transform_tiles", transform_in_torch, "CompositeExplicitAutograd")
_LIBRARY.impl("transform_tiles", transform_on_cpu, "CPU")
_LIBRARY.impl("transform_tiles", transform_in_torch, "FuncTorchBatchedDecomposition")
_TRANSFORM = torch.ops.equidyn.transform_tiles.default
