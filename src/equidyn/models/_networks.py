"""The networks of the three tasks: a stack of layers, with normalisation of its inputs and outputs."""

from typing import Any

import torch
from torch import Tensor, nn

from equidyn.errors import InputError
from equidyn.models._convolution import Convolution, Layer
from equidyn.models._skeleton import Upsample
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
