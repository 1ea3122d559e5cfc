"""What a plan may know of its tensors, and which calls are plain enough to go straight to one."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import (
    DispatchKey,
    DispatchKeySet,
    _dispatch_keys,
    _dispatch_tls_local_include_set,
    _has_torch_function,
)
from torch.autograd import _profiler_enabled
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode, _get_current_function_mode

# The fields of a `Layout` for each operand, in bare tuples, which are quicker to make. It keys the caches.
Signature = tuple[tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device] | None, ...]


class Layout(NamedTuple):
    """A tensor without its address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def made_contiguous(self) -> "Layout":
        return self._replace(strides=contiguous_strides(self.shape))

    def merged_stride(self, start: int, stop: int) -> int | None:
        """The one stride that steps through the axes from `start` to `stop` in order, if there is one."""
        first = expected = None
        for axis in reversed(range(start, stop)):
            if self.shape[axis] != 1:
                if first is None:
                    first = self.strides[axis]
                elif self.strides[axis] != expected:
                    return None
                expected = self.strides[axis] * self.shape[axis]
        return self.strides[stop - 1] if first is None else first


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for length in reversed(shape[1:]):
        strides.append(strides[-1] * max(length, 1))
    return tuple(reversed(strides))


def layouts_in(signature: Signature) -> list[Layout | None]:
    return [None if fields is None else Layout(*fields) for fields in signature]


def signature_of(operands: Sequence[Tensor | None]) -> Signature:
    return tuple(
        None if one is None else (one.shape, one.stride(), one.dtype, one.device) for one in operands
    )


# The dispatch keys that do nothing to our operator below autograd. Any other key needs the dispatcher.
_PASSIVE_KEYS = (
    "CPU",
    "CUDA",
    "AutogradCPU",
    "AutogradCUDA",
    "AutocastCPU",
    "AutocastCUDA",
    "ADInplaceOrView",
    "BackendSelect",
)
_ACTIVE_KEYS = ~reduce(or_, (DispatchKeySet(getattr(DispatchKey, name)).raw_repr() for name in _PASSIVE_KEYS))
_PLAIN_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)
_bits = DispatchKeySet.raw_repr


def plain_signature(operands: Sequence[Any]) -> Signature | None:
    """`signature_of(operands)`, if below autograd the dispatcher would only hand them to the kernel.

    That rules out transforms, modes, tracing, subclasses, negated views and tensors without storage.
    """
    if (
        is_compiling()
        or _has_torch_function(operands)
        or _profiler_enabled()
        or _bits(_dispatch_tls_local_include_set()) & _ACTIVE_KEYS
    ):
        return None
    signature: list[Any] = []
    for one in operands:
        if one is None:
            signature.append(None)
        elif type(one) in _PLAIN_TENSOR_TYPES and not _bits(_dispatch_keys(one)) & _ACTIVE_KEYS:
            signature.append((one.shape, one.stride(), one.dtype, one.device))
        else:
            return None
    return tuple(signature)


class LiftableMode(TorchFunctionMode):
    """A mode that changes nothing inside our operations. They lift it, so that their calls stay plain."""


def can_lift_mode() -> bool:
    return (
        not is_compiling()
        and torch._C._is_torch_function_mode_enabled()
        and isinstance(_get_current_function_mode(), LiftableMode)
    )
