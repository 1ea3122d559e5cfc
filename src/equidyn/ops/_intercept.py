"""Reroutes calls of torch's and torchvision's operations to ours."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from equidyn.ops._convolution import deform_conv2d
from equidyn.ops._layout import LiftableMode
from equidyn.ops._sampler import grid_sample


@contextmanager
def intercept() -> Iterator[None]:
    """Makes this thread's calls of torch's sampler and torchvision's deformable convolution use ours.

    That covers `torch.nn.functional.grid_sample`, `torch.grid_sampler`, `torch.grid_sampler_2d`,
    `torch.grid_sampler_3d` and `torchvision.ops.deform_conv2d`, however they were imported. Derivatives of a
    result made in the block are ours too, even if they are taken after it, unless the model uses activation
    checkpointing: then call `backward` in the block. TorchScript is not reached.

    Examples:
        >>> image, grid = torch.ones(1, 1, 2, 2), torch.full((1, 1, 1, 2), torch.inf)
        >>> with intercept():
        ...     torch.nn.functional.grid_sample(image, grid, padding_mode="border", align_corners=False)
        tensor([[[[1.]]]])
    """
    with _Rerouting():
        yield


def _grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    if interpolation_mode not in (0, 1, 2) or padding_mode not in (0, 1, 2):
        raise ValueError(
            f"grid_sampler: both modes must be 0, 1 or 2, not {interpolation_mode} and {padding_mode}."
        )
    mode = ("bilinear", "nearest", "bicubic")[interpolation_mode]
    return grid_sample(input, grid, mode, ("zeros", "border", "reflection")[padding_mode], align_corners)


def _torchvision_deform_conv2d(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Tensor:
    window = (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    return deform_conv2d(input, offset, weight, bias, *window, mask if use_mask else None)


_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    torch.nn.functional.grid_sample: grid_sample,
    torch.grid_sampler: _grid_sampler,
    torch.grid_sampler_2d: _grid_sampler,
    torch.grid_sampler_3d: _grid_sampler,
}
# Operators go by name, since torchvision may be imported later or never.
_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "aten::grid_sampler": _grid_sampler,
    "aten::grid_sampler_2d": _grid_sampler,
    "aten::grid_sampler_3d": _grid_sampler,
    "torchvision::deform_conv2d": _torchvision_deform_conv2d,
}
_BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_redispatch = getattr(torch.overrides, "redispatch_function", None)


class _Rerouting(LiftableMode):
    def __torch_function__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FUNCTIONS:
            func = _FUNCTIONS[func]
        elif isinstance(func, torch._ops.OpOverloadPacket):
            func = _OPERATORS.get(func._qualified_op_name, func)
        elif isinstance(func, torch._ops.OpOverload):
            func = _OPERATORS.get(func.name(), func)
        elif func in _BACKWARD_PASSES and _redispatch is not None:
            # torch lifts a mode while the mode handles a call, but checkpointing reruns the model in there.
            with self:
                return _redispatch(func, types, args, kwargs)
        return func(*args, **kwargs)
