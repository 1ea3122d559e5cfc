"""Small instances of every operation, and their derivatives to any order."""

import math
from dataclasses import dataclass, field

import pytest
import torch

from equidyn import ops
from equidyn.ops import _twins

PADDING_MODES = ["zeros", "border", "reflection", "periodic"]
MODES = ["nearest", "bilinear", "bicubic"]


def normal(*shape, seed):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@dataclass(frozen=True)
class Sampler:
    size: tuple = (3, 4)
    points: tuple = (2, 3)
    batch: int = 2
    channels: int = 2
    options: dict = field(default_factory=dict)
    spread: float = 0.7

    def tensors(self, device="cpu", dtype=torch.float64, seed=0):
        input = normal(self.batch, self.channels, *self.size, seed=seed)
        grid = self.spread * normal(self.batch, *self.points, len(self.size), seed=seed + 1)
        return [input.to(device, dtype), grid.to(device, dtype)]

    def ours(self, input, grid):
        return ops.grid_sample(input, grid, **self.options)

    def twin(self, input, grid):
        return _twins.grid_sample(input, grid, **self.options)


@dataclass(frozen=True)
class Convolution:
    """Its tensors are input, offset, weight, bias and mask, less those that it does without."""

    size: tuple = (3, 4)
    kernel: tuple = (2, 2)
    batch: int = 2
    channels: int = 2
    out_channels: int = 2
    stride: tuple | int = 1
    padding: tuple | int = 0
    dilation: tuple | int = 1
    groups: int = 1
    offset_groups: int = 1
    bias: bool = True
    mask: bool = True
    spread: float = 0.7

    @property
    def window(self):
        given = (self.stride, self.padding, self.dilation)
        return [(one,) * len(self.size) if isinstance(one, int) else one for one in given]

    @property
    def points(self):
        axes = zip(self.size, self.kernel, *self.window, strict=True)
        return tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)

    def tensors(self, device="cpu", dtype=torch.float64, seed=0):
        sites = self.offset_groups * math.prod(self.kernel)
        weight = normal(self.out_channels, self.channels // self.groups, *self.kernel, seed=seed + 2)
        tensors = [
            normal(self.batch, self.channels, *self.size, seed=seed),
            self.spread * normal(self.batch, sites * len(self.size), *self.points, seed=seed + 1),
            weight / math.sqrt(weight[0].numel()),
            *[normal(self.out_channels, seed=seed + 3)] * self.bias,
            *[normal(self.batch, sites, *self.points, seed=seed + 4)] * self.mask,
        ]
        return [tensor.to(device, dtype) for tensor in tensors]

    def call(self, function, input, offset, weight, *rest):
        return function(
            input,
            offset,
            weight,
            rest[0] if self.bias else None,
            *self.window,
            rest[-1] if self.mask else None,
        )

    def ours(self, *tensors):
        return self.call(ops.deform_conv2d if len(self.size) == 2 else ops.deform_conv3d, *tensors)

    def twin(self, *tensors):
        return self.call(_twins.deform_conv, *tensors)


VOLUME = {"size": (2, 3, 3), "points": (2, 1, 2)}
CASES = {
    "nearest2d": Sampler(options={"mode": "nearest"}),
    "nearest3d": Sampler(**VOLUME, options={"mode": "nearest"}),
    "bilinear": Sampler(),
    "trilinear": Sampler(**VOLUME),
    "bicubic": Sampler(options={"mode": "bicubic"}),
    "tricubic": Sampler(**VOLUME, options={"mode": "tricubic"}),
    "deform2d": Convolution(),
    "deform3d": Convolution(size=(2, 3, 2), kernel=(2, 2, 1)),
}
every_op = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def derivatives(function, tensors, order, subset=None, through=lambda tensor: tensor):
    """The result, then for each order the gradients of a fixed nonlinear scalar of the order before.

    Only the tensors in `subset` require gradients. Each result passes `through` on its way to the scalar.
    """
    subset = range(len(tensors)) if subset is None else subset
    tensors = [tensor.detach().requires_grad_(i in subset) for i, tensor in enumerate(tensors)]
    variables = [tensors[i] for i in subset]
    found = level = [function(*tensors)]
    for step in range(order):
        probes = [normal(*value.shape, seed=100 + i).to(value) for i, value in enumerate(level)]
        terms = [through(value) * probe for value, probe in zip(level, probes, strict=True)]
        scalar = sum((term + term * term / 8).sum() for term in terms)
        if scalar.requires_grad:
            level = torch.autograd.grad(
                scalar, variables, create_graph=step < order - 1, materialize_grads=True
            )
        else:
            level = [torch.zeros_like(variable) for variable in variables]
        found = [*found, *level]
    return [value.detach() for value in found]


def assert_all_close(found, expected, tolerance=1e-11):
    """Each tensor agrees to `tolerance` times its own largest entry, or times 1 if that is larger."""
    assert len(found) == len(expected) > 0
    for index, (a, b) in enumerate(zip(found, expected, strict=True)):
        scale = max(1.0, b.abs().max().item()) if b.numel() else 1.0
        torch.testing.assert_close(
            a.cpu().double(),
            b.cpu().double(),
            rtol=0,
            atol=tolerance * scale,
            msg=lambda text, index=index: f"tensor {index}: {text}",
        )


def assert_same_bits(found, expected):
    assert len(found) == len(expected) > 0
    for index, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8)), f"tensor {index}"


def import_torchvision():
    try:
        import torchvision
    except (ImportError, RuntimeError):  # RuntimeError: it was built for another torch
        pytest.skip("needs a torchvision that matches the installed torch")
    return torchvision


def on_lattice(coordinates):
    """Such coordinates are exact, so float32 and float64 are on the same side of every kink."""
    return ((coordinates * 512).floor() + 0.5) / 512


def two_orders(function, tensors):
    """Uses no torch reduction, and cotangents that every dtype holds exactly."""
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    found = level = [function(*tensors)]
    for _ in range(2):
        live = {i: value for i, value in enumerate(level) if value.requires_grad}
        probes = [normal(*value.shape, seed=i).round().to(value) for i, value in live.items()]
        level = torch.autograd.grad(
            [*live.values()], tensors, probes, create_graph=True, materialize_grads=True
        )
        found = [*found, *level]
    return [value.detach() for value in found]


def on_any_threads(function, tensors):
    found = two_orders(function, tensors)
    for threads in (2, 7):
        torch.set_num_threads(threads)
        assert_same_bits(two_orders(function, tensors), found)
    torch.set_num_threads(1)
    return found
