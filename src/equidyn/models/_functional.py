"""Convolution, circular padding and resizing of 2D and 3D fields, with fast and deterministic derivatives."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight, conv3d_weight

from equidyn.errors import InputError
from equidyn.ops import (
    TangentSum,
    is_autocasting,
    winograd_convolution,
    winograd_filter_gradient,
    without_autocast,
)

_FEWEST_FOR_WINOGRAD = 8  # channels; with fewer, its transforms cost more than its products save


def convolve(
    x: Tensor,
    filter: Tensor,
    bias: Tensor | None,
    groups: int = 1,
    periodic: bool = False,
    winograd: bool = False,
) -> Tensor:
    """A convolution that keeps the size. A 3D result is channels-last, which is faster on CPUs.

    `winograd` chooses that algorithm in place of torch's. It needs a 3x3 filter in 2D, without groups.
    """
    dim, radius = filter.ndim - 2, filter.shape[-1] // 2
    if x.ndim == filter.ndim - 1:  # one example, as torch allows
        return convolve(x[None], filter, bias, groups, periodic, winograd)[0]
    if dim == 3 and not radius and groups == 1:
        return nn.functional.linear(x.movedim(1, -1), filter.flatten(1), bias).movedim(-1, 1)
    if not (periodic or winograd or _is_depthwise(filter.shape, groups)):
        if dim == 2:
            return nn.functional.conv2d(x, filter, bias, padding=radius, groups=groups)
        return nn.functional.conv3d(_channels_last(x), filter, bias, padding=radius, groups=groups)
    if is_autocasting(x) and x.dtype != torch.float64:
        x, filter = (one.to(torch.get_autocast_dtype(x.device.type)) for one in (x, filter))
    if winograd and x.dtype not in (torch.float32, torch.float64):
        raise InputError(
            f"Winograd's algorithm rounds too much for {x.dtype}. "
            "Set model.winograd=false, or use a precision of 32 or 64 bits."
        )
    winograd = winograd and x.numel() > 0 and min(filter.shape[:2]) >= _FEWEST_FOR_WINOGRAD
    y = _Conv.apply(x, filter, groups, periodic, winograd)
    return y if bias is None else y + bias.to(y.dtype).view(-1, *[1] * dim)


def wrap(x: Tensor, radius: int) -> Tensor:
    """Circular padding by `radius` pixels on each side. Unlike torch's, it may exceed the size of `x`."""
    pixels = torch.arange(math.prod(x.shape[2:]), device=x.device).view(x.shape[2:])
    for axis, size in enumerate(x.shape[2:]):
        pixels = pixels.index_select(axis, torch.arange(-radius, size + radius, device=x.device) % size)
    rows = x.movedim(1, -1).flatten(1, -2).contiguous().index_select(1, pixels.flatten())
    return rows.unflatten(1, pixels.shape).movedim(-1, 1)


class _Bilinear(torch.autograd.Function):
    """A convolution and its filter gradient are bilinear, and their derivatives are again these two.

    So every order runs on the fast routines here. torch's own second derivative takes a depthwise
    convolution one channel at a time, and its derivative of circular padding copies the field for each side.
    """

    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.save_for_forward(*inputs[:2])
        ctx.options = inputs[2:]

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Any) -> Tensor:
        first, second = ctx.saved_tensors
        terms = cls.apply(tangents[0], second, *ctx.options), cls.apply(first, tangents[1], *ctx.options)
        return TangentSum.apply(first.dtype, *terms)


class _Conv(_Bilinear):
    @staticmethod
    def forward(x: Tensor, filter: Tensor, groups: int, periodic: bool, winograd: bool) -> Tensor:
        if winograd:
            return winograd_convolution(wrap(x, 1) if periodic else x, filter, 0 if periodic else 1)
        function = nn.functional.conv2d if x.ndim == 4 else nn.functional.conv3d
        radius = filter.shape[-1] // 2
        if periodic:
            return function(wrap(x, radius), filter, groups=groups)
        return function(_channels_last(x), filter, padding=radius, groups=groups)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, filter), (gradient,), needs = ctx.saved_tensors, gradients, ctx.needs_input_grad
        grad_x = _conv_input_grad(gradient, filter, *ctx.options) if needs[0] else None
        grad_filter = _ConvWeightGrad.apply(x, gradient, *ctx.options, filter.shape[-1]) if needs[1] else None
        return grad_x, grad_filter, None, None, None


class _ConvWeightGrad(_Bilinear):
    """The gradient of `<y, _Conv(x, filter)>` with respect to the filter."""

    @staticmethod
    def forward(x: Tensor, y: Tensor, groups: int, periodic: bool, winograd: bool, size: int) -> Tensor:
        dim, radius = x.ndim - 2, size // 2
        shape = torch.Size([y.shape[1], x.shape[1] // groups, *[size] * dim])
        x, padding = (wrap(x, radius), 0) if periodic else (_channels_last(x), radius)
        y = _channels_last(y)
        if winograd:
            return winograd_filter_gradient(x, y, padding)
        if dim == 2:
            return conv2d_weight(x, shape, y, padding=padding, groups=groups)
        if not _is_depthwise(shape, groups):
            return conv3d_weight(x, shape, y, padding=padding, groups=groups)
        # oneDNN has a depthwise routine in 2D only, so each plane of the filter is computed separately.
        planes = []
        for shift in range(-padding, size - padding):
            start, stop = max(0, -shift), min(y.shape[2], x.shape[2] - shift)
            if start >= stop:
                planes.append(x.new_zeros(shape[:-1]))
                continue
            inputs = _as_2d_batch(x[:, :, start + shift : stop + shift])
            outputs = _as_2d_batch(y[:, :, start:stop])
            planes.append(conv2d_weight(inputs, shape[:-1], outputs, padding=padding, groups=groups))
        return torch.stack(planes, dim=2)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, y), (filter,), needs = ctx.saved_tensors, gradients, ctx.needs_input_grad
        grad_x = _conv_input_grad(y, filter, *ctx.options[:-1]) if needs[0] else None
        grad_y = _Conv.apply(x, filter, *ctx.options[:-1]) if needs[1] else None
        return grad_x, grad_y, None, None, None, None


def _conv_input_grad(y: Tensor, filter: Tensor, groups: int, *options: bool) -> Tensor:
    """The adjoint of `_Conv`: the filter is mirrored, and transposed within each group."""
    adjoint = filter.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return _Conv.apply(y, adjoint.flip(list(range(2, filter.ndim))), groups, *options)


def _is_depthwise(shape: torch.Size, groups: int) -> bool:
    return groups > 1 and shape[:2] == (groups, 1)


def _as_2d_batch(x: Tensor) -> Tensor:
    """`[batch, channels, z, y, x]` to channels-last `[batch * z, channels, y, x]`."""
    return x.movedim(1, -1).flatten(0, 1).movedim(-1, 1)


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)  # vmap does not know memory formats


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    """Linear interpolation between the centres of cells that cover the same box."""
    if x.device.type != "cpu":
        return resize_by_matrices(x, size)
    mode = "bilinear" if x.ndim == 4 else "trilinear"
    return nn.functional.interpolate(x, tuple(size), mode=mode, align_corners=False)


def resize_by_matrices(x: Tensor, size: Sequence[int]) -> Tensor:
    """`resize` as one matrix product for each axis. The result is channels-last.

    On an accelerator the backward pass of torch's `interpolate` adds atomically, so deterministic mode
    replaces it with a gather for each corner (CUDA) or refuses it (MPS). A matrix product needs neither.
    """
    field = x.movedim(1, -1).to(torch.promote_types(x.dtype, torch.float32))
    with without_autocast(x):
        for axis, length in enumerate(size, start=1):
            before, old, after = field.shape[:axis], field.shape[axis], field.shape[axis + 1 :]
            lines = field.reshape(math.prod(before), old, math.prod(after))
            matrices = _interpolation_matrix(old, length, field).expand(len(lines), -1, -1)
            field = torch.bmm(matrices, lines).view(*before, length, *after)
    return field.to(x.dtype).movedim(-1, 1)


def _interpolation_matrix(old: int, new: int, like: Tensor) -> Tensor:
    """`[new, old]` weights. Positions are whole numbers, so the matrix is its own mirror image to the bit."""
    cell = 2 * new  # the length of an old cell
    sources = cell * torch.arange(old, device=like.device)
    targets = ((2 * torch.arange(new, device=like.device) + 1) * old - new).clamp(0, cell * (old - 1))
    return (cell - (targets[:, None] - sources).abs()).clamp(min=0).to(like.dtype) / cell
