"""Changes of resolution that are centred on the grid, and so commute with its turns."""

from collections.abc import Sequence

from torch import Tensor, nn

from equidyn.errors import InputError
from equidyn.models._sliding import wrap


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    """Linear interpolation between the centres of cells that cover the same box."""
    mode = "bilinear" if x.ndim == 4 else "trilinear"
    return nn.functional.interpolate(x, tuple(size), mode=mode, align_corners=False)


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
