"""Deformable convolution in 2D and 3D, as functions and as modules."""

import math
import operator
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.overrides import _pop_mode_temporarily

from equidyn.ops import _dispatch, _library, _twins
from equidyn.ops._autograd import evaluate_by
from equidyn.ops._form import Shaped, forward_request, present, working_dtype
from equidyn.ops._layout import Signature, can_lift_mode, layouts_in, plain_signature
from equidyn.ops._plan import CACHED_PLANS, Plan, plan_for

PerAxis = int | Sequence[int]


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """Deformable convolution (Dai et al., 2017; with a mask, Zhu et al., 2019), as in torchvision.

    ```text
    out[o, p] = bias[o] + sum over c, t of weight[o, c, t] * mask[t, p] * input[c](p + t + offset[t, p])
    ```

    `input` is interpolated linearly, with zeros outside. Below, G is the number of offset groups, and
    T = kH * kW that of taps.

    Args:
        input: `(N, C, H, W)`.
        offset: `(N, G * T * 2, H_out, W_out)`: a `(y, x)` pair, in pixels, for each group and tap.
        weight: `(C_out, C / groups, kH, kW)`.
        bias: `(C_out,)`.
        stride: One integer, or one for each axis.
        padding: Likewise; the number of zeros on each side.
        dilation: Likewise; the distance between taps.
        mask: `(N, G * T, H_out, W_out)`.

    Returns:
        `(N, C_out, H_out, W_out)`.

    Examples:
        >>> row = torch.tensor([[[[1.0, 3.0, 7.0]]]])
        >>> half_a_pixel_right = torch.tensor([0.0, 0.5]).view(1, 2, 1, 1).expand(1, 2, 1, 3)
        >>> deform_conv2d(row, half_a_pixel_right, torch.ones(1, 1, 1, 1))
        tensor([[[[2.0000, 5.0000, 3.5000]]]])
    """
    return _deform_conv(2, input, offset, weight, bias, stride, padding, dilation, mask)


def deform_conv3d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """`deform_conv2d` with three spatial axes.

    `offset` is `(N, G * T * 3, D_out, H_out, W_out)`: a `(z, y, x)` triple, in voxels, for each of G offset
    groups and T = kD * kH * kW taps.
    """
    return _deform_conv(3, input, offset, weight, bias, stride, padding, dilation, mask)


def _per_axis(op: str, name: str, value: PerAxis, dims: int, least: int) -> tuple[int, ...]:
    try:
        values = tuple(map(operator.index, value if isinstance(value, Sequence) else (value,) * dims))
    except TypeError:
        values = ()
    if len(values) != dims or min(values) < least or max(values) >= 2**24:
        raise ValueError(
            f"{op}: {name} must be one integer or {dims}, each in [{least}, 2**24), not {value!r}."
        )
    return values


def _deform_conv(
    dims: int,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    mask: Tensor | None,
) -> Tensor:
    operands = (None, input, weight, bias, offset, mask)
    if (
        (signature := plain_signature(operands))
        and _are_integers(stride, padding, dilation)
        and not (input is None or offset is None or weight is None)
    ):
        autocasting = torch._C._is_any_autocast_enabled() and _dispatch.is_autocasting(input)
        plan = _checked_plan(dims, signature, autocasting, stride, padding, dilation)
        if plan.device_type in _library.SOLVERS:
            return evaluate_by(plan, operands)
    if can_lift_mode():
        with _pop_mode_temporarily():
            return _deform_conv(dims, input, offset, weight, bias, stride, padding, dilation, mask)

    tensors = _by_name(input, offset, weight, bias, mask)
    _dispatch.check_types(f"deform_conv{dims}d", tensors)
    stride, padding, dilation = _check(
        dims, tensors, _dispatch.is_autocasting(input), stride, padding, dilation
    )
    if _dispatch.uses_kernel(input):
        return _dispatch.kernel()(
            input, weight, bias, offset, mask, (*stride, *padding, *dilation), 0.0, False
        )
    working = working_dtype(input.dtype)
    result_dtype = input.dtype
    input, offset, weight = input.to(working), offset.to(working), weight.to(working)
    bias = None if bias is None else bias.to(working)
    mask = None if mask is None else mask.to(working)
    with torch.autocast(input.device.type, enabled=False) if not input.is_meta else nullcontext():
        result = _twins.deform_conv(input, offset, weight, bias, stride, padding, dilation, mask)
    return result.to(result_dtype)


def _are_integers(*window: object) -> bool:
    """Only these key the cache. Other values may be unhashable, or invalid though equal to a valid one."""
    for value in window:
        for number in value if type(value) is tuple else (value,):
            if type(number) is not int:
                return False
    return True


@lru_cache(maxsize=CACHED_PLANS)
def _checked_plan(dims: int, signature: Signature, autocasting: bool, *window: PerAxis) -> Plan:
    _, input, weight, bias, offset, mask = layouts_in(signature)
    tensors = _by_name(present(input), present(offset), present(weight), bias, mask)
    stride, padding, dilation = _check(dims, tensors, autocasting, *window)
    return plan_for(
        forward_request(tensors["input"].dtype, (*stride, *padding, *dilation), 0.0, False), signature
    )


def _by_name(
    input: Shaped, offset: Shaped, weight: Shaped, bias: Shaped | None, mask: Shaped | None
) -> dict[str, Shaped]:
    tensors = {"input": input, "offset": offset, "weight": weight}
    if bias is not None:
        tensors["bias"] = bias
    if mask is not None:
        tensors["mask"] = mask
    return tensors


def _check(
    dims: int,
    tensors: Mapping[str, Shaped],
    autocasting: bool,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
) -> tuple[tuple[int, ...], ...]:
    """Returns the stride, the padding and the dilation along each axis."""
    op, input, weight = f"deform_conv{dims}d", tensors["input"], tensors["weight"]
    stride = _per_axis(op, "stride", stride, dims, least=1)
    padding = _per_axis(op, "padding", padding, dims, least=0)
    dilation = _per_axis(op, "dilation", dilation, dims, least=1)
    _check_filter(op, dims, input, weight, tensors.get("bias"))
    _dispatch.check_dtypes(op, tensors, ("offset", "mask"), autocasting)
    size = _output_size(op, input, weight, stride, padding, dilation)
    _check_offset(op, input, weight, tensors["offset"], tensors.get("mask"), size)
    return stride, padding, dilation


def _check_filter(op: str, dims: int, input: Shaped, weight: Shaped, bias: Shaped | None) -> None:
    axes = ["D", "H", "W"][-dims:]
    if input.ndim != dims + 2 or input.shape[1] == 0:
        raise ValueError(
            f"{op}: input must be (N, C, {', '.join(axes)}) with C > 0, not {tuple(input.shape)}."
        )
    if weight.ndim != dims + 2 or math.prod(weight.shape) == 0:
        raise ValueError(
            f"{op}: weight must be (C_out, C / groups, k{', k'.join(axes)}) and not empty, "
            f"but has shape {tuple(weight.shape)}."
        )
    channels, (out_channels, group_channels) = input.shape[1], weight.shape[:2]
    if channels % group_channels != 0 or out_channels % (channels // group_channels) != 0:
        raise ValueError(
            f"{op}: weight must be (C_out, {channels} / groups, ...) for an input of {channels} channels, "
            f"with groups dividing both {channels} and C_out, but has shape {tuple(weight.shape)}."
        )
    if bias is not None and bias.shape != (out_channels,):
        raise ValueError(f"{op}: bias must have shape ({out_channels},), not {tuple(bias.shape)}.")


def _output_size(
    op: str,
    input: Shaped,
    weight: Shaped,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> tuple[int, ...]:
    size = []
    for axis, (step, pad, gap) in enumerate(zip(stride, padding, dilation, strict=True)):
        padded, extent = input.shape[2 + axis] + 2 * pad, gap * (weight.shape[2 + axis] - 1) + 1
        if extent > padded:
            raise ValueError(
                f"{op}: along spatial axis {axis} the kernel spans {extent} pixels, but the padded input has "
                f"only {padded}. Add padding, or use a smaller kernel or dilation."
            )
        size.append((padded - extent) // step + 1)
    return tuple(size)


def _check_offset(
    op: str, input: Shaped, weight: Shaped, offset: Shaped, mask: Shaped | None, size: tuple[int, ...]
) -> None:
    (batch, channels), dims, taps = input.shape[:2], len(size), math.prod(weight.shape[2:])
    groups = offset.shape[1] // (dims * taps) if offset.ndim == input.ndim else 0
    if groups == 0 or offset.shape != (batch, groups * dims * taps, *size) or channels % groups != 0:
        raise ValueError(
            f"{op}: offset must have shape {(batch, dims * taps, *size)}, or G times as many channels for G "
            f"offset groups that divide the input's {channels} channels, but has shape {tuple(offset.shape)}."
        )
    if mask is not None and mask.shape != (batch, groups * taps, *size):
        raise ValueError(
            f"{op}: mask must have shape {(batch, groups * taps, *size)}, not {tuple(mask.shape)}."
        )


class _DeformConv(nn.Module):
    _dims: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if min(in_channels, out_channels, groups) < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: in_channels ({in_channels}) and out_channels ({out_channels}) must be positive "
                f"multiples of groups ({groups})."
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = _per_axis(name, "kernel_size", kernel_size, self._dims, least=1)
        self.stride = _per_axis(name, "stride", stride, self._dims, least=1)
        self.padding = _per_axis(name, "padding", padding, self._dims, least=0)
        self.dilation = _per_axis(name, "dilation", dilation, self._dims, least=1)
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(out_channels, device=device, dtype=dtype)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Uniform within 1 / sqrt(fan in), as in torch's plain convolutions."""
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        """Convolve `input` at the taps moved by `offset`. See `deform_conv2d` for the shapes."""
        convolve = deform_conv2d if self._dims == 2 else deform_conv3d
        return convolve(input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}, "
            f"padding={self.padding}, dilation={self.dilation}, groups={self.groups}, "
            f"bias={self.bias is not None}"
        )


class DeformConv2d(_DeformConv):
    """`deform_conv2d` with its own weight and bias, called as `layer(input, offset, mask=None)`.

    Its arguments and its `state_dict` are those of `torchvision.ops.DeformConv2d`.

    Examples:
        >>> layer = DeformConv2d(3, 5, kernel_size=3, padding=1)
        >>> layer(torch.randn(1, 3, 8, 8), offset=torch.zeros(1, 2 * 9, 8, 8)).shape
        torch.Size([1, 5, 8, 8])
    """

    _dims = 2


class DeformConv3d(_DeformConv):
    """`deform_conv3d` with its own weight and bias. It is built and called as `DeformConv2d` is."""

    _dims = 3
