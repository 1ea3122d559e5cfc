"""The networks of the three tasks, and their stacks of layers, whose norms and pooling keep equivariance."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from equidyn.errors import InputError, check_integer
from equidyn.models._convolution import Convolution, Layer
from equidyn.models._functional import resize, wrap
from equidyn.symmetry import FieldType, in_form_for, plain_tensor


class Network(nn.Module):
    """The base class of a task's network. It takes and returns plain tensors in the data's own units.

    The input is `[batch, in_type.size, (z,) y, x]`, or one example without the batch axis.

    Args:
        layers: The trainable module, which sees normalised inputs.
        in_type: The input's fields, with those of all frames stacked.
        out_type: The output's fields.
    """

    def __init__(self, layers: nn.Module, in_type: FieldType, out_type: FieldType) -> None:
        super().__init__()
        self.layers, self.in_type, self.out_type = layers, in_type, out_type

    @property
    def convolutions(self) -> list[Convolution]:
        """All convolutions in order, with both factors of a separable one."""
        return [layer for layer in self.layers.modules() if isinstance(layer, Convolution)]

    def calibrate(self, inputs: Tensor, targets: Tensor) -> None:
        """Set the normalisation from a sample of training inputs and targets."""
        raise NotImplementedError

    def penalty(self, kind: str) -> Tensor | None:
        """The mean absolute (`"l1"`) or squared (`"l2"`) `differences()`, summed over the relaxed layers.

        It is None for a network without any.
        """
        layers = [layer for layer in self.layers.modules() if isinstance(layer, Layer)]
        differences = [d for layer in layers if (d := layer.differences()) is not None]
        if not differences:
            return None
        return torch.stack([(d.abs() if kind == "l1" else d.square()).mean() for d in differences]).sum()

    def describe(self) -> dict[str, Any]:
        """The number of parameters, and the channels after each layer but the last."""
        return {
            "parameters": count_parameters(self),
            "hidden_channels": [layer.out_type.size for layer in outermost_layers(self)[:-1]],
        }

    def forward(self, x: Tensor) -> Tensor:
        """The prediction for a batch or for one example, in the data's own units."""
        dim = self.in_type.group.dim
        if x.ndim not in (dim + 1, dim + 2) or x.shape[-1 - dim] != self.in_type.size:
            raise InputError(
                f"The input has shape {tuple(x.shape)}. Pass (batch, {self.in_type.size}, "
                f"{', '.join('zyx'[-dim:])}), with the channels of all frames stacked."
            )
        return self._predict(x) if x.ndim == dim + 2 else self._predict(x[None])[0]

    def _predict(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _run(self, x: Tensor) -> Tensor:
        y = plain_tensor(self.layers(in_form_for(self.layers, x)))
        if not isinstance(y, Tensor):
            raise InputError(f"The model returned a {type(y).__name__}. Make it return one tensor.")
        return y


class _Corrector(Network):
    """`baseline(x) + change * layers(x / scale)`.

    `scale` and `change` are the root mean squares of an input and of what the baseline misses. They are
    single numbers, with no mean taken off, so they commute with the group.
    """

    scale: Tensor
    change: Tensor

    def __init__(self, layers: nn.Module, in_type: FieldType, out_type: FieldType) -> None:
        super().__init__(layers, in_type, out_type)
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("change", torch.ones(()))

    def baseline(self, x: Tensor) -> Tensor:
        """The prediction that the layers correct."""
        raise NotImplementedError

    def _predict(self, x: Tensor) -> Tensor:
        baseline, correction = self.baseline(x), self._run(x / self.scale)
        if correction.shape != baseline.shape:  # some shapes would broadcast
            raise InputError(
                f"For an input of shape {tuple(x.shape)} the model gave {tuple(correction.shape)}. "
                f"Make it give {tuple(baseline.shape)}."
            )
        return baseline + self.change * correction

    def _frame(self, x: Tensor, index: int) -> Tensor:
        return x.narrow(-1 - self.in_type.group.dim, index * self.out_type.size, self.out_type.size)


class Forecaster(_Corrector):
    """Predicts the next frame as `last frame + change * layers(x / scale)`.

    The input `[batch, frames * channels, (z,) y, x]` has the oldest frame first, and the output is
    `[batch, channels, (z,) y, x]`. `calibrate` sets `scale` and `change` to the root mean squares of a frame
    and of the step between frames. The arguments are those of `Network`.
    """

    def baseline(self, x: Tensor) -> Tensor:
        return x if self.in_type.size == self.out_type.size else self._frame(x, -1)

    def calibrate(self, inputs: Tensor, targets: Tensor) -> None:
        frames = torch.cat([self.baseline(inputs)[:, None], targets], dim=1)
        self.scale.copy_(_rms(frames[:, :-1]))
        self.change.copy_(_rms(frames.diff(dim=1)))


class SuperResolver(_Corrector):
    """Refines the middle frame as `interpolated frame + change * layers(x / scale)`.

    The input is `[batch, frames * channels, (z,) y, x]`, and the output has one frame's channels. `calibrate`
    sets `scale` and `change` to the root mean squares of the input and of the interpolation's error. The
    other arguments are those of `Network`.

    Args:
        factor: How many times as many pixels the output has along each axis.
        periodic: Whether the interpolation wraps around at the border.
    """

    def __init__(
        self, layers: nn.Module, in_type: FieldType, out_type: FieldType, factor: int, periodic: bool = False
    ) -> None:
        super().__init__(layers, in_type, out_type)
        self.upsample = Upsample(factor, periodic)

    def baseline(self, x: Tensor) -> Tensor:
        middle = self._frame(x, self.in_type.size // self.out_type.size // 2)
        return (
            self.upsample(middle) if x.ndim > 1 + self.in_type.group.dim else self.upsample(middle[None])[0]
        )

    def calibrate(self, inputs: Tensor, targets: Tensor) -> None:
        baseline = self.baseline(inputs)
        if baseline.shape != targets.shape:
            raise InputError(
                f"With task.factor={self.upsample.factor}, an input of shape {tuple(inputs.shape[1:])} gives "
                f"{tuple(baseline.shape[1:])}, not the targets' {tuple(targets.shape[1:])}. Correct it."
            )
        self.scale.copy_(_rms(inputs))
        self.change.copy_(_rms(targets - baseline))


class Classifier(Network):
    """Gives `[batch, classes]` logits: `layers((x - mean) / scale)`, averaged over the pixels.

    `calibrate` sets `mean` and `scale` to the inputs' mean and standard deviation. Inputs with vector fields
    are only divided, by their root mean square. The arguments are those of `Network`.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, layers: nn.Module, in_type: FieldType, out_type: FieldType) -> None:
        super().__init__(layers, in_type, out_type)
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))

    def calibrate(self, inputs: Tensor, targets: Tensor) -> None:
        if "vector" in self.in_type.fields:  # taking a mean off would not commute with rotations
            self.scale.copy_(_rms(inputs))
            return
        self.mean.copy_(inputs.double().mean())
        self.scale.copy_(inputs.double().std())

    def _predict(self, x: Tensor) -> Tensor:
        y = self._run((x - self.mean) / self.scale)
        logits = y.mean(dim=tuple(range(2, y.ndim))) if y.ndim == x.ndim else y  # a user's module may pool
        if logits.shape != (expected := (len(x), self.out_type.size)):
            raise InputError(
                f"For an input of shape {tuple(x.shape)} the model gave {tuple(y.shape)}. "
                f"Make it give {expected}, with or without spatial axes, or correct task.classes."
            )
        return logits


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def outermost_layers(module: nn.Module) -> list[Layer]:
    """The layers in order, with a separable convolution counted as one."""
    if isinstance(module, Layer):
        return [module]
    return [layer for child in module.children() for layer in outermost_layers(child)]


def _rms(values: Tensor) -> Tensor:
    return values.double().square().mean().sqrt()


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
    layers.add_module(f"conv{depth}", _scaled(make(types[-2], types[-1], "last"), model["last_gain"], 1))
    return layers


def pyramid(
    make: MakeLayer, types: Sequence[FieldType], model: Mapping[str, Any], factor: int, periodic: bool
) -> nn.Sequential:
    """The layers for super-resolution, between a first and a last convolution.

    Each prime in `factor` gets an upsampling and two residual blocks. `types` are the input's, the hidden one
    and the output's. The `depth - 2` hidden convolutions are spread evenly over the blocks. Any that are left
    over go to the coarser ones, where they cost least.

    By default the last filter starts at a tenth of the usual size. The residual sums would otherwise make the
    first prediction several times worse than interpolation, and a short run would be spent undoing that.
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
    layers.add_module(f"conv{number + 1}", _scaled(make(hidden, out_type, "last"), model["last_gain"], 0.1))
    return layers


def _scaled(layer: Layer, gain: float | None, default: float) -> Layer:
    """`layer`, with its filter multiplied by `gain`."""
    weights = [parameter for name, parameter in layer.named_parameters() if name.split(".")[-1] == "weight"]
    if gain is not None and not weights:
        raise InputError(
            f"model.last_gain scales the parameter named weight, and {type(layer).__name__} has none. "
            "Give its filter's parameter that name, or set model.last_gain=null."
        )
    for weight in weights[-1:]:  # of a separable layer's two, one
        weight.data *= gain or default
    return layer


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
