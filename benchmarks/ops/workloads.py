"""The tensors that are timed, and the three passes over them."""

import importlib
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor
from torch.autograd import grad
from torch.nn import functional

from equidyn import ops

OPS = ("3D sampler", "2D sampler", "deformable 2D")
PASSES = ("forward", "backward", "double backward")
CHANNELS = (1, 3, 16, 64)
GRIDS = ("smooth", "random")

# No batch is 1, because torch's samplers spread only the batch over threads.
_BATCH = {"3D sampler": 2, "2D sampler": 4, "deformable 2D": 8}
_SIZE = {"3D sampler": (64, 64, 64), "2D sampler": (256, 256), "deformable 2D": (64, 64)}

Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Workload:
    """Linear, zero-padded sampling of a point per pixel, or a C-to-C 3x3 convolution with mask and bias.

    A smooth grid is the identity plus a slowly varying shift of about two pixels. A random one is uniform
    over the image; random offsets are normal with a deviation of four pixels.
    """

    op: str
    channels: int
    grid: str
    device: str = "cpu"
    batch: int | None = None
    stretch: float = 1  # of the first spatial axis
    dtype: torch.dtype = torch.float32
    side: int | None = None  # of every spatial axis, in place of the usual size

    def tensors(self) -> list[Tensor]:
        torch.manual_seed(0)
        batch, channels = self.batch or _BATCH[self.op], self.channels
        first, *others = (self.side or length for length in _SIZE[self.op])
        size = (round(first * self.stretch), *others)
        tensors = [torch.randn(batch, channels, *size)]
        if self.op == "deformable 2D":
            offset = (
                self._shifts(batch, 18, size) if self.grid == "smooth" else 4 * torch.randn(batch, 18, *size)
            )
            weight, bias = torch.randn(channels, channels, 3, 3), torch.randn(channels)
            tensors += [offset, weight, bias, torch.rand(batch, 9, *size)]
        elif self.grid == "smooth":
            pixels = torch.stack(torch.meshgrid(*map(torch.arange, size), indexing="ij"))
            moved = (pixels + self._shifts(batch, len(size), size)).movedim(1, -1)
            tensors.append(((2 * moved + 1) / torch.tensor(size) - 1).flip(-1).contiguous())
        else:
            tensors.append(2 * torch.rand(batch, *size, len(size)) - 1)
        return [tensor.to(self.device, self.dtype) for tensor in tensors]

    @staticmethod
    def _shifts(batch: int, components: int, size: Sequence[int]) -> Tensor:
        coarse = 2 * torch.randn(batch, components, *(length // 16 for length in size))
        return functional.interpolate(coarse, size, mode="bilinear" if len(size) == 2 else "trilinear")

    @property
    def usual_batch(self) -> int:
        return _BATCH[self.op]

    def as_one_image(self) -> "Workload":
        """As many pixels as the whole batch has."""
        return replace(self, batch=1, stretch=_BATCH[self.op])

    def affordable(self, which: str) -> "Workload":
        """A quarter of the size where the peer would take up to a minute a call."""
        slow = which == "double backward" and self.channels >= 16 and self.op == "3D sampler"
        return replace(self, stretch=self.stretch / 4) if slow else self

    def ours(self) -> Function:
        return _convolution(ops.deform_conv2d) if self.op == "deformable 2D" else ops.grid_sample

    def peer(self) -> Function:
        if self.op != "deformable 2D":
            return lambda input, grid: functional.grid_sample(input, grid, align_corners=False)
        from torchvision.ops import deform_conv2d

        return _convolution(deform_conv2d)

    def plain_convolution(self) -> Function:
        return lambda input, weight, bias: functional.conv2d(input, weight, bias, padding=1)

    def has_peer(self, which: str) -> bool:
        if self.op == "deformable 2D":
            return which != "double backward" and _has_torchvision()
        return which != "double backward" or torch.__version__ >= "2.13"


@cache
def _has_torchvision() -> bool:
    try:
        importlib.import_module("torchvision")
    except (ImportError, RuntimeError):  # the second, if it was built for another torch
        return False
    return True


def _convolution(function: Function) -> Function:
    return lambda input, offset, weight, bias, mask: function(
        input, offset, weight, bias, padding=1, mask=mask
    )


def _random_like(tensor: Tensor) -> Tensor:
    """With its strides, but values that do not depend on them, so that two functions get the same."""
    return torch.empty_like(tensor).copy_(torch.randn(tensor.shape, device=tensor.device))


def prepare(function: Function, tensors: Sequence[Tensor], which: str) -> Callable[[], Sequence[Tensor]]:
    """One pass alone, with the earlier ones done. Every tensor, the cotangent too, gets its gradient."""
    if which == "forward":
        return lambda: [function(*tensors)]
    torch.manual_seed(1)
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*tensors)
    cotangent = _random_like(output).requires_grad_()
    if which == "backward":
        return lambda: grad(output, tensors, cotangent, retain_graph=True)
    gradients = grad(output, tensors, cotangent, create_graph=True)
    probes = [_random_like(gradient) for gradient in gradients]
    return lambda: grad(gradients, [*tensors, cotangent], probes, retain_graph=True, allow_unused=True)


def _once(call: Callable[[], object]) -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def seconds(*calls: Callable[[], object]) -> list[float]:
    """The median time of each call. They run alternately, so that they meet the same noise.

    Each gets up to five rounds, and no more once it has used 0.6 s. Its first call is a warm-up, unless that
    alone takes so long.
    """
    times = [[first] if (first := _once(call)) >= 0.6 else [] for call in calls]
    for _ in range(5):
        for call, found in zip(calls, times, strict=True):
            until = min(0.6, sum(found) + 0.02)
            while sum(found) < until:
                found.append(_once(call))
    return [statistics.median(found) for found in times]
