"""The base classes of layers, and the convolutions that no rotation acts on.

A convolution is a dense filter plus a parametrisation: a map from its parameters to that filter.
"""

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
    """One layer of a network, between two field types: a `Convolution`, or a module made of several."""

    hidden_field: ClassVar[str] = "regular"
    """The kind of field that a network of these layers has between them."""

    def __init__(self, in_type: FieldType, out_type: FieldType) -> None:
        super().__init__()
        self.in_type, self.out_type = in_type, out_type
        self.n_fields = len(out_type.fields)  # a norm that follows has one set of statistics for each

    def differences(self) -> Tensor | None:
        """What a relaxed layer's penalty acts on: all zero if it is equivariant. None for other layers."""
        return None

    def start_from(self, strict: "Convolution") -> None:
        """Initialise from an equivariant layer with as many channels. It is called under `no_grad`."""
        raise InputError(f"{type(self).__name__} does not define start_from. Set model.init=default.")


class Convolution(Layer):
    """The base class of 2D and 3D convolutions between field types, with stride 1 and "same" padding.

    It maps `[batch, in_type.size, (z,) y, x]` to `[batch, out_type.size, (z,) y, x]`. A subclass defines its
    parameters and `dense_filter`. It should start with filter entries of standard deviation `self.std` (He et
    al. 2015), so that all models start at the same scale. The channels of a field share one bias, and vector
    fields have none.

    Args:
        in_type: The input's fields. Its group decides between 2D and 3D.
        out_type: The output's fields.
        kernel_size: The filter's odd number of taps along each axis.

    Examples:
        A convolution whose filter is its own mirror image:

        >>> class Mirrored(Convolution):
        ...     def __init__(self, in_type, out_type, kernel_size=3):
        ...         super().__init__(in_type, out_type, kernel_size)
        ...         self.weight = nn.Parameter(self.std * torch.randn(self.filter_shape))
        ...
        ...     def dense_filter(self):
        ...         return (self.weight + self.weight.flip(-1)) / 2**0.5
        >>> scalar = FieldType("d4", ["scalar"])
        >>> Mirrored(scalar, scalar)(torch.randn(5, 1, 8, 8)).shape
        torch.Size([5, 1, 8, 8])
    """

    periodic = False
    """Whether the field wraps around. Otherwise it is zero beyond its border."""

    _by_winograd = False  # `model.winograd` sets it

    groups = 1

    stacked_filters = 1
    """How many independent filters follow each other along the output channels."""

    bias_spread: Tensor

    def __init__(self, in_type: FieldType, out_type: FieldType, kernel_size: int = 3) -> None:
        super().__init__(in_type, out_type)
        check_integer("kernel_size", kernel_size)
        if kernel_size % 2 == 0:
            raise InputError(
                f"kernel_size is {kernel_size}. Make it odd: an even filter has no centre to rotate about."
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

    def weight_matrices(self, tensor: Tensor) -> Tensor | None:
        """For `Muon`: a view of `tensor`, which has the shape of `weight`, as `[matrices, outputs, *inputs]`.

        By default `weight` is one matrix, with the outputs along its first axis. None leaves it to AdamW.
        """
        return tensor.unflatten(0, (self.stacked_filters, -1)) if tensor.ndim > 1 else None

    def dense_bias(self) -> Tensor | None:
        """The `[out channels]` bias, or None if no field has one."""
        return None if self.bias is None else self.bias_spread @ self.bias

    def forward(self, x: Tensor) -> Tensor:
        """Convolve `[batch, in channels, (z,) y, x]` with `dense_filter()`, and add `dense_bias()`."""
        return convolve(
            x, self.dense_filter(), self.dense_bias(), self.groups, self.periodic, self._by_winograd
        )

    def extra_repr(self) -> str:
        return f"{self.in_type.size}, {self.out_type.size}, kernel_size={self.kernel_size}"


class PlainConv(Convolution):
    """An ordinary convolution: `weight` is the dense filter. It takes the arguments of `Convolution`."""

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
        """Copy the filter and the field types. The layer stays unconstrained, with a bias per channel."""
        self.weight.copy_(strict.dense_filter())
        self.in_type, self.out_type = strict.in_type, strict.out_type


class DeformableConv(PlainConv):
    """Deformable convolution (Dai et al. 2017): `y(p) = sum_t psi(t) x(p + t + offset(t, p))`.

    A second convolution predicts the offsets from the input. They start at zero, so the layer starts as
    `PlainConv`. Every tap then lies on a kink of the linear interpolation, so curvature at step 0 is
    one-sided. In 3D the second convolution is pointwise: with 27 taps for each of 81 offsets, it would take
    most of a network's parameters. The arguments are those of `Convolution`.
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
        """The offsets modulo the field's size, so that every tap stays on the circularly padded field."""
        if self.kernel_size == 1:
            raise InputError("A deformable filter of size 1 cannot wrap. Set model.kernel_size to 3 or more.")
        space, dim = offset.shape[2:], offset.ndim - 2
        offset = offset.to(torch.promote_types(offset.dtype, torch.float32))  # half cannot hold a period
        # Indices are made on the device, since a copy from the host would synchronise in every pass.
        arange = partial(torch.arange, dtype=offset.dtype, device=offset.device)
        taps, pixels = (
            torch.stack(torch.meshgrid(*map(arange, shape), indexing="ij"))
            for shape in (self.filter_shape[2:], space)
        )
        offset = offset.unflatten(1, (-1, dim))  # [batch, taps, axes, *space]
        coordinates = offset.detach() + pixels + taps.flatten(1).T.reshape(-1, dim, *[1] * dim)
        periods = torch.stack([offset.new_full([1] * dim, size) for size in space])
        return (offset - periods * (coordinates / periods).floor()).flatten(1, 2)


def equal_mixing(banks: int, elements: int) -> nn.Parameter:
    """`[banks, elements]` weights of 1 / sqrt(banks), so that the mixture has the variance of one bank."""
    check_integer("banks", banks)
    return nn.Parameter(torch.full((banks, elements), banks**-0.5))


def set_mixture(banks: Tensor, target: Tensor) -> None:
    """Shift the banks until their `equal_mixing` is `target`. Banks that started equal would act as one."""
    banks.add_(target * len(banks) ** -0.5 - banks.mean(0))


def pair_differences(mixing: Tensor) -> Tensor:
    """w_l(g) - w_l(h) for every bank and every pair of distinct elements."""
    return torch.stack([mixing - mixing.roll(shift, dims=1) for shift in range(1, mixing.shape[1])])


def neighbour_differences(values: Tensor, dim: int) -> Tensor:
    """The differences between neighbours along each of the last `dim` axes, as one flat tensor."""
    return torch.cat([values.diff(dim=axis).flatten() for axis in range(-dim, 0)])


class RelaxedTranslationConv(Layer):
    """Convolution with relaxed translation equivariance (Wang, Walters and Yu 2022).

    It computes `y(p) = sum_l w_l(p) (psi_l * x)(p)`. The weights w (`mixing`) start equal, which gives
    `PlainConv`. The other arguments are those of `Convolution`.

    Args:
        banks: The number of plain filters psi_l.
        grid: The number of cells along each axis on which w is learnt. They cover the field whatever its
            size, and w is interpolated linearly between them. The default gives 64 cells: 8x8, or 4x4x4.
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
        self.banks.stacked_filters = banks

    def forward(self, x: Tensor) -> Tensor:
        mixing = resize(self.mixing.view(1, -1, *self.cells), x.shape[2:])[0]
        return (self.banks(x).unflatten(1, (len(mixing), -1)) * mixing[:, None]).sum(1)

    def differences(self) -> Tensor:
        return neighbour_differences(self.mixing.view(-1, *self.cells), len(self.cells))

    def start_from(self, strict: Convolution) -> None:
        """Make the banks' mixture equal to the filter of `strict`. No single bank is equivariant."""
        set_mixture(self.banks.weight.unflatten(0, (len(self.mixing), -1)), strict.dense_filter())


def forked_rng() -> AbstractContextManager[object]:
    """A block in which layers are built without advancing the generator of the CPU or the default device."""
    device = torch.get_default_device()
    if device.type in ("cpu", "meta"):
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng([device], device_type=device.type)
