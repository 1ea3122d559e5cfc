"""A convolution is a dense filter plus a map from parameters to that filter."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from equidyn.errors import InputError, check_integer
from equidyn.models._sliding import convolve
from equidyn.symmetry import FieldType


class Layer(nn.Module):
    """What fills a convolution's place in a network: a `Convolution`, or a module that is made of them."""

    hidden_field: ClassVar[str] = "regular"
    """The kind of field that a network of these layers has between them."""

    def __init__(self, in_type: FieldType, out_type: FieldType) -> None:
        super().__init__()
        self.in_type, self.out_type = in_type, out_type
        self.n_fields = len(out_type.fields)  # a norm is shared within each of so many runs of channels

    def differences(self) -> Tensor | None:
        """What a relaxed layer's penalty acts on. All zero means the strict layer."""
        return None

    def start_from(self, strict: "Convolution") -> None:
        """Take the filter of a strictly equivariant layer with as many channels. Called under `no_grad`."""
        raise InputError(f"{type(self).__name__} does not define start_from. Set model.init=default.")


class Convolution(Layer):
    """A size-keeping convolution between field types. Subclasses say how the filter is parametrised.

    It is 2D or 3D, as the types' group is. The bias is shared within a field, and vector fields have none.
    Every subclass starts with dense filter entries of standard deviation `self.std`, so that all models
    start at the same scale.
    """

    periodic = False
    """Whether the field wraps around. Otherwise it is zero beyond its border."""

    groups = 1

    bias_spread: Tensor

    def __init__(self, in_type: FieldType, out_type: FieldType, kernel_size: int = 3) -> None:
        super().__init__(in_type, out_type)
        check_integer("kernel_size", kernel_size)
        if kernel_size % 2 == 0:
            raise InputError(
                f"kernel_size is {kernel_size}. Make it odd: an even filter has no centre to turn on."
            )
        self.kernel_size = kernel_size
        self.filter_shape = (out_type.size, in_type.size, *[kernel_size] * in_type.group.dim)
        self.std = math.sqrt(2 / math.prod(self.filter_shape[1:]))  # He et al. 2015

        biased = [i for i, kind in enumerate(out_type.fields) if kind != "vector"]
        self.bias = nn.Parameter(torch.zeros(len(biased))) if biased else None
        spread = torch.eye(len(out_type.fields)).repeat_interleave(torch.tensor(out_type.sizes), dim=0)
        self.register_buffer("bias_spread", spread[:, biased], persistent=False)

    def dense_filter(self) -> Tensor:
        """The `[out channels, in channels / groups, (z,) y, x]` filter."""
        raise NotImplementedError

    def dense_bias(self) -> Tensor | None:
        return None if self.bias is None else self.bias_spread @ self.bias

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.dense_filter(), self.dense_bias(), self.groups, self.periodic)

    def extra_repr(self) -> str:
        return f"{self.in_type.size}, {self.out_type.size}, kernel_size={self.kernel_size}"


class PlainConv(Convolution):
    """Every entry of the filter is a parameter."""

    hidden_field = "scalar"

    def __init__(self, in_type: FieldType, out_type: FieldType, kernel_size: int = 3) -> None:
        super().__init__(in_type, out_type, kernel_size)
        self.weight = nn.Parameter(self.std * torch.randn(self.filter_shape))

    def dense_filter(self) -> Tensor:
        return self.weight

    @property
    def has_action(self) -> bool:
        """Hidden channels count as scalars, but the group acts on them only after `start_from`."""
        return "regular" in self.in_type.fields + self.out_type.fields

    def start_from(self, strict: Convolution) -> None:
        """The layer takes the types too, but stays free: each channel keeps a bias of its own."""
        self.weight.copy_(strict.dense_filter())
        self.in_type, self.out_type = strict.in_type, strict.out_type
