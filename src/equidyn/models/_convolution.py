"""A convolution is a dense filter plus a map from parameters to that filter."""

import math
from contextlib import AbstractContextManager
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from equidyn import ops
from equidyn.errors import InputError, check_integer
from equidyn.models._functional import convolve, resize, wrap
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


class DeformableConv(PlainConv):
    """A plain filter whose taps are moved by offsets, which a second convolution predicts from the input.

    The offsets start at zero, so the layer starts as `PlainConv`. Every tap then lies on a kink of the
    linear sampler, so curvature at step 0 is one-sided. In 3D the second convolution is pointwise: with 27
    taps for each of 81 offsets, it would take most of a network's parameters.
    """

    def __init__(self, in_type: FieldType, out_type: FieldType, kernel_size: int = 3) -> None:
        super().__init__(in_type, out_type, kernel_size)
        dim = in_type.group.dim
        offsets, kernel = dim * kernel_size**dim, self.filter_shape[2:] if dim == 2 else (1, 1, 1)
        self.offset_weight = nn.Parameter(torch.zeros(offsets, in_type.size, *kernel))
        self.offset_bias = nn.Parameter(torch.zeros(offsets))

    def forward(self, x: Tensor) -> Tensor:
        padding = self.kernel_size // 2
        offset = convolve(x, self.offset_weight, self.offset_bias, periodic=self.periodic)
        if self.periodic:
            x, offset, padding = wrap(x, padding), self._into_one_period(offset), 0
        deform = ops.deform_conv2d if self.in_type.group.dim == 2 else ops.deform_conv3d
        return deform(x, offset, self.dense_filter(), self.dense_bias(), padding=padding)

    def _into_one_period(self, offset: Tensor) -> Tensor:
        """Less the whole periods that would take a tap off the wrapped field."""
        if self.kernel_size == 1:
            raise InputError("A deformable filter of size 1 cannot wrap. Set model.kernel_size to 3 or more.")
        space, dim = offset.shape[2:], offset.ndim - 2
        offset = offset.to(torch.promote_types(offset.dtype, torch.float32))  # half cannot hold a period
        # All is made on the device: an upload from the host would wait for it in every pass.
        arange = partial(torch.arange, dtype=offset.dtype, device=offset.device)
        taps, pixels = (
            torch.stack(torch.meshgrid(*map(arange, shape), indexing="ij"))
            for shape in (self.filter_shape[2:], space)
        )
        offset = offset.unflatten(1, (-1, dim))  # [batch, taps, axes, *space]
        places = offset.detach() + pixels + taps.flatten(1).T.reshape(-1, dim, *[1] * dim)
        periods = torch.stack([offset.new_full([1] * dim, size) for size in space])
        return (offset - periods * (places / periods).floor()).flatten(1, 2)


def equal_mixing(banks: int, elements: int) -> nn.Parameter:
    """`[banks, elements]`. Independent banks that are mixed so have the variance of one."""
    check_integer("banks", banks)
    return nn.Parameter(torch.full((banks, elements), banks**-0.5))


def set_mixture(banks: Tensor, target: Tensor) -> None:
    """Shift the banks until their `equal_mixing` is `target`. Banks that started equal would act as one."""
    banks.add_(target * len(banks) ** -0.5 - banks.mean(0))


def pair_differences(mixing: Tensor) -> Tensor:
    """w_l(g) - w_l(h) for every bank and every pair of distinct elements."""
    return torch.stack([mixing - mixing.roll(shift, dims=1) for shift in range(1, mixing.shape[1])])


def neighbour_differences(values: Tensor, dim: int) -> Tensor:
    """Between neighbours along each of the last `dim` axes."""
    return torch.cat([values.diff(dim=axis).flatten() for axis in range(-dim, 0)])


class RelaxedTranslationConv(Layer):
    """y(p) = sum_l w_l(p) (psi_l * x)(p), over `banks` plain convolutions psi_l.

    The weights w (`mixing`) lie on `grid` cells an axis, which cover the field whatever its size, and are
    interpolated linearly between them. They start equal, which gives `PlainConv`. By default there are 64
    cells in all: 8 an axis in 3D would take all of a small network's parameters.
    """

    hidden_field = "scalar"

    def __init__(
        self,
        in_type: FieldType,
        out_type: FieldType,
        kernel_size: int = 3,
        banks: int = 3,
        grid: int | None = None,
    ) -> None:
        super().__init__(in_type, out_type)
        if grid is None:
            grid = 8 if in_type.group.dim == 2 else 4
        check_integer("grid", grid, least=2)
        self.cells = (grid,) * in_type.group.dim
        self.mixing = equal_mixing(banks, math.prod(self.cells))  # flat, or probes would take it for a filter
        self.banks = PlainConv(in_type, FieldType(out_type.group, out_type.fields * banks), kernel_size)

    def forward(self, x: Tensor) -> Tensor:
        mixing = resize(self.mixing.view(1, -1, *self.cells), x.shape[2:])[0]
        return (self.banks(x).unflatten(1, (len(mixing), -1)) * mixing[:, None]).sum(1)

    def differences(self) -> Tensor:
        return neighbour_differences(self.mixing.view(-1, *self.cells), len(self.cells))

    def start_from(self, strict: Convolution) -> None:
        """Only the mixture is equivariant, so no group acts on the banks' channels."""
        set_mixture(self.banks.weight.unflatten(0, (len(self.mixing), -1)), strict.dense_filter())


def forked_rng() -> AbstractContextManager[object]:
    """A block in which layers are built without advancing the generator of the CPU or the default device."""
    device = torch.get_default_device()
    if device.type in ("cpu", "meta"):
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng([device], device_type=device.type)
