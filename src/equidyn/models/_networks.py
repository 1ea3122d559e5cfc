"""A skeleton between the data's own units: plain tensors in, plain tensors out."""

import torch
from torch import Tensor, nn

from equidyn.models._convolution import Convolution
from equidyn.symmetry import FieldType


class Network(nn.Module):
    """`layers`, with the field types of the whole. `calibrate` takes its scales from training data."""

    def __init__(self, layers: nn.Sequential, in_type: FieldType, out_type: FieldType) -> None:
        super().__init__()
        self.layers, self.in_type, self.out_type = layers, in_type, out_type

    @property
    def convolutions(self) -> list[Convolution]:
        return [layer for layer in self.layers if isinstance(layer, Convolution)]

    def calibrate(self, inputs: Tensor, targets: Tensor) -> None:
        raise NotImplementedError

    def penalty(self, kind: str) -> Tensor | None:
        """The mean absolute (`l1`) or squared (`l2`) difference, summed over the relaxed layers, if any."""
        differences = [d for layer in self.convolutions if (d := layer.differences()) is not None]
        if not differences:
            return None
        return torch.stack([(d.abs() if kind == "l1" else d.square()).mean() for d in differences]).sum()


class Forecaster(Network):
    """The next frame, as `x + change * layers(x / scale)`.

    `scale` and `change` are the root mean squares of a frame and of one step's change. They are single
    numbers, with no mean taken off, so they commute with the group.
    """

    scale: Tensor
    change: Tensor

    def __init__(self, layers: nn.Sequential, in_type: FieldType, out_type: FieldType) -> None:
        super().__init__(layers, in_type, out_type)
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("change", torch.ones(()))

    def calibrate(self, inputs: Tensor, targets: Tensor) -> None:
        frames = torch.cat([inputs[:, None], targets], dim=1)
        self.scale.copy_(frames[:, :-1].double().square().mean().sqrt())
        self.change.copy_(frames.diff(dim=1).double().square().mean().sqrt())

    def forward(self, x: Tensor) -> Tensor:
        return x + self.change * self.layers(x / self.scale)


class Classifier(Network):
    """Class logits: the last layer's scalar fields, averaged over the image."""

    mean: Tensor
    scale: Tensor

    def __init__(self, layers: nn.Sequential, in_type: FieldType, out_type: FieldType) -> None:
        super().__init__(layers, in_type, out_type)
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))

    def calibrate(self, inputs: Tensor, targets: Tensor) -> None:
        self.mean.copy_(inputs.double().mean())
        self.scale.copy_(inputs.double().std())

    def forward(self, x: Tensor) -> Tensor:
        return self.layers((x - self.mean) / self.scale).mean(dim=(-2, -1))
