"""Changes of resolution that are centred on the grid, and so commute with its turns."""

import math
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from equidyn.errors import InputError
from equidyn.models._sliding import wrap
from equidyn.ops._dispatch import is_autocasting


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    """Linear interpolation between the centres of cells that cover the same box."""
    if x.device.type != "cpu":
        return resize_by_matrices(x, size)
    mode = "bilinear" if x.ndim == 4 else "trilinear"
    return nn.functional.interpolate(x, tuple(size), mode=mode, align_corners=False)


def resize_by_matrices(x: Tensor, size: Sequence[int]) -> Tensor:
    """`resize` as one matrix product for each axis. The result is channels-last.

    On an accelerator the backward pass of torch's `interpolate` adds atomically, so deterministic mode
    replaces it with a gather for each corner (CUDA) or refuses it (MPS). A matrix product needs neither.
    """
    field = x.movedim(1, -1).to(torch.promote_types(x.dtype, torch.float32))
    with torch.autocast(x.device.type, enabled=False) if is_autocasting(x) else nullcontext():
        for axis, length in enumerate(size, start=1):
            before, old, after = field.shape[:axis], field.shape[axis], field.shape[axis + 1 :]
            lines = field.reshape(math.prod(before), old, math.prod(after))
            matrices = _interpolation_matrix(old, length, field).expand(len(lines), -1, -1)
            field = torch.bmm(matrices, lines).view(*before, length, *after)
    return field.to(x.dtype).movedim(-1, 1)


def _interpolation_matrix(old: int, new: int, like: Tensor) -> Tensor:
    """`[new, old]` weights. Positions are whole numbers, so the matrix is its own mirror image to the bit."""
    cell = 2 * new  # the length of an old cell
    sources = cell * torch.arange(old, device=like.device)
    targets = ((2 * torch.arange(new, device=like.device) + 1) * old - new).clamp(0, cell * (old - 1))
    return (cell - (targets[:, None] - sources).abs()).clamp(min=0).to(like.dtype) / cell


class Upsample(nn.Module):
    """`resize` by a whole factor. Beyond the outermost centres a field is constant, unless it is periodic."""

    def __init__(self, factor: int, periodic: bool) -> None:
        super().__init__()
        self.factor, self.periodic = factor, periodic

    def forward(self, x: Tensor) -> Tensor:
        x = wrap(x, 1) if self.periodic else x
        fine = resize(x, [self.factor * size for size in x.shape[2:]])
        return fine[:, :, *[slice(self.factor, -self.factor)] * (x.ndim - 2)] if self.periodic else fine

    def extra_repr(self) -> str:
        return f"factor={self.factor}, periodic={self.periodic}"


class CentredPool(nn.Module):
    """Halves an axis by means of 2 pixels, or of 3 if its length is odd. That commutes with turns."""

    def forward(self, x: Tensor) -> Tensor:
        if min(x.shape[2:]) < 2:
            size = "x".join(map(str, x.shape[2:]))
            raise InputError(f"A {size} map is too small to pool. Shorten model.pool_after.")
        windows = [2 + size % 2 for size in x.shape[2:]]
        if x.ndim == 4:
            return nn.functional.avg_pool2d(x, windows, stride=2)
        for axis, window in enumerate(windows, start=2):  # avg_pool3d is not deterministic on a GPU
            x = x.unfold(axis, window, 2).mean(-1)
        return x
