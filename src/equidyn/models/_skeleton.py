"""The stacks of layers that all models share, with norms, pooling and upsampling that keep equivariance."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from equidyn.errors import InputError, check_integer
from equidyn.models._convolution import Layer
from equidyn.models._functional import resize, wrap
from equidyn.symmetry import FieldType

_ACTIVATIONS = {"silu": nn.SiLU, "gelu": nn.GELU, "tanh": nn.Tanh, "relu": nn.ReLU}

MakeLayer = Callable[[FieldType, FieldType, str], Layer]
"""From the input's type, the output's, and the place: "first", "hidden" or "last"."""


def chain(make: MakeLayer, types: Sequence[FieldType], model: Mapping[str, Any]) -> nn.Sequential:
    """Convolutions through `types`. Norm, activation, dropout and pooling follow all but the last."""
    depth = len(types) - 1
    for number in model["pool_after"]:
        check_integer(f"With model.depth={depth}, an entry of model.pool_after", number, most=depth - 1)
    layers = Stack()
    for number, (in_type, out_type) in enumerate(pairwise(types[:-1]), start=1):
        _add_layer(layers, number, make(in_type, out_type, "first" if number == 1 else "hidden"), model)
        if number in model["pool_after"]:
            layers.add_module(f"pool{number}", CentredPool())
    layers.add_module(f"conv{depth}", make(types[-2], types[-1], "last"))
    return layers


def pyramid(
    make: MakeLayer, types: Sequence[FieldType], model: Mapping[str, Any], factor: int, periodic: bool
) -> nn.Sequential:
    """The layers for super-resolution, between a first and a last convolution.

    Each prime in `factor` gets an upsampling and two residual blocks. `types` are the input's, the hidden one
    and the output's. The `depth - 2` hidden convolutions are spread evenly over the blocks. Any that are left
    over go to the coarser ones, where they cost least.

    The last filter starts at a tenth of the usual size. The residual sums would otherwise make the first
    prediction several times worse than interpolation, and a short run would be spent undoing that.
    """
    in_type, hidden, out_type = types
    primes = _prime_factors(factor)
    per_block, spare = divmod(model["depth"] - 2, 2 * len(primes))
    layers, number = Stack(), 1
    layers.add_module("conv1", make(in_type, hidden, "first"))
    for index in range(2 * len(primes)):
        if index % 2 == 0:
            layers.add_module(f"upsample{index // 2 + 1}", Upsample(primes[index // 2], periodic))
        block = Residual()
        for _ in range(per_block + (index < spare)):
            number += 1
            _add_layer(block, number, make(hidden, hidden, "hidden"), model)
        if len(block):
            layers.add_module(f"block{index + 1}", block)
    last = make(hidden, out_type, "last")
    layers.add_module(f"conv{number + 1}", last)
    weights = [parameter for name, parameter in last.named_parameters() if name.split(".")[-1] == "weight"]
    for weight in weights[-1:]:  # of a separable layer's two, one
        weight.data *= 0.1
    return layers


def _prime_factors(number: int) -> list[int]:
    prime = next((n for n in range(2, number + 1) if number % n == 0), None)
    return [] if prime is None else [prime, *_prime_factors(number // prime)]


def _add_layer(layers: nn.Sequential, number: int, layer: Layer, model: Mapping[str, Any]) -> None:
    """Append a convolution, with the norm, activation and dropout that follow it."""
    layers.add_module(f"conv{number}", layer)
    if model["norm"] == "batch":
        layers.add_module(f"norm{number}", FieldBatchNorm(layer.n_fields))
    elif model["norm"] == "instance":
        layers.add_module(f"norm{number}", FieldInstanceNorm(layer.n_fields))
    layers.add_module(f"activation{number}", _ACTIVATIONS[model["activation"]]())
    if model["dropout"]:
        layers.add_module(f"dropout{number}", nn.Dropout(model["dropout"]))


class Stack(nn.Sequential):
    """Layers in sequence, whose batch norms stay per field whichever class they are of.

    `SyncBatchNorm.convert_sync_batchnorm` replaces each `FieldBatchNorm` with torch's own class, and
    Lightning puts yet another in its place after training. The stack reshapes their input so that each
    field is one channel, which leaves the keys of the state dict as they are.
    """

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            if isinstance(layer, _BatchNorm) and not isinstance(layer, FieldBatchNorm):
                x = layer(_by_field(x, layer.num_features)).reshape(x.shape)
            else:
                x = layer(x)
        return x


class Residual(Stack):
    """A stack with a skip connection."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class FieldBatchNorm(nn.BatchNorm2d):
    """Batch norm with one mean, variance, scale and shift per scalar or regular field."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(_by_field(x, self.num_features)).reshape(x.shape)


def _by_field(x: Tensor, fields: int) -> Tensor:
    """`[batch, channels, (z,) y, x]` as an image with one channel a field."""
    return x.reshape(len(x), fields, -1, x.shape[-1])


class FieldInstanceNorm(nn.Module):
    """Instance norm with one mean, variance, scale and shift per field. Examples stay independent."""

    def __init__(self, fields: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(fields)), nn.Parameter(torch.zeros(fields))

    def forward(self, x: Tensor) -> Tensor:
        # On channels-last data torch's group_norm rounds by 1e-5, which is all that equivariance is allowed.
        size = x.shape[1] // len(self.weight)

        def mean(values: Tensor) -> Tensor:
            return values.mean(1).unflatten(1, (-1, size)).mean(2)

        def spread(per_field: Tensor) -> Tensor:
            return per_field[..., None].expand(*per_field.shape, size).flatten(-2).unsqueeze(-2)

        rows = x.movedim(1, -1).flatten(1, -2).to(torch.promote_types(x.dtype, torch.float32))
        centred = rows - spread(mean(rows))
        gain = self.weight * (mean(centred * centred) + 1e-5).rsqrt()
        result = torch.addcmul(spread(self.bias), centred, spread(gain))
        return result.unflatten(1, x.shape[2:]).movedim(-1, 1).to(x.dtype)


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
    """Stride-2 average pooling that commutes with rotations: over 2 pixels, or 3 if the axis is odd."""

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
