"""The plain and the C4 network of Cohen and Welling (2016): seven unpadded convolutions from 28x28 to 1x1."""

import math

import torch
from torch import Tensor, nn


class RotatingConv(nn.Module):
    """An unpadded C4 group convolution of any kernel size, whose channels are `[quarter turns, fields]`.

    With `lifts`, the input has plain channels instead.
    """

    def __init__(self, inputs: int, fields: int, size: int, lifts: bool = False) -> None:
        super().__init__()
        shape = 1 if lifts else 4, inputs, size, size
        self.weight = nn.Parameter(torch.randn(fields, *shape) / math.sqrt(math.prod(shape)))

    def dense_filter(self) -> Tensor:
        turned = [self.weight.rot90(r, (-2, -1)).roll(r, 1) for r in range(4)]
        return torch.cat(turned).flatten(1, 2)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.conv2d(x, self.dense_filter())


class FieldNorm(nn.BatchNorm2d):
    """Batch norm that is shared by the four channels of a field."""

    def forward(self, x: Tensor) -> Tensor:
        pixels = x.movedim(1, -1)
        by_field = pixels.reshape(*pixels.shape[:2], -1, self.num_features).movedim(-1, 1)
        return super().forward(by_field).movedim(1, -1).reshape(pixels.shape).movedim(-1, 1)


class BestRotation(nn.Module):
    """The logits: each field's largest channel, plus a bias."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(classes))

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), 4, -1).amax(1) + self.bias


class ChannelsLast(nn.Module):
    """Changes only the layout in memory, to the one that is faster on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        return x.contiguous(memory_format=torch.channels_last)


def plain() -> nn.Sequential:
    """20 channels, with dropout wherever there is no pooling."""
    layers = nn.Sequential()
    for number in range(1, 7):
        convolution = nn.Conv2d(1 if number == 1 else 20, 20, 3, bias=False)
        after = nn.MaxPool2d(2) if number == 2 else nn.Dropout(0.3)
        layers.extend([convolution, ChannelsLast(), nn.BatchNorm2d(20), nn.ReLU(), after])
    return layers.extend([nn.Conv2d(20, 10, 4), nn.Flatten()])


def group() -> nn.Sequential:
    """10 regular fields, and no dropout. It is invariant to quarter turns."""
    layers = nn.Sequential()
    for number in range(1, 7):
        convolution = RotatingConv(1, 10, 3, lifts=True) if number == 1 else RotatingConv(10, 10, 3)
        after = [nn.MaxPool2d(2)] if number == 2 else []
        layers.extend([convolution, ChannelsLast(), FieldNorm(10), nn.ReLU(), *after])
    return layers.extend([RotatingConv(10, 10, 4), BestRotation(10)])
