"""What both operations do between checking shapes and calling a kernel: devices, dtypes and tracing."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from equidyn.ops import _autograd, _library
from equidyn.ops._form import HALVES, Shaped, is_readable, working_dtype

_LONGEST_AXIS = {torch.float32: 2**24, torch.float64: 2**29}

_warned_devices: set[str] = set()
_meta_stands_for = ["cpu"]  # the last counts. torch.compile cannot trace a ContextVar


def is_autocasting(input: Tensor) -> bool:
    """Whether autocast is on for the device of `input`."""
    device = input.device.type
    # torch.compile cannot trace `is_autocast_available` in torch 2.11.
    available = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)
    return available and torch.is_autocast_enabled(device)


def without_autocast(input: Tensor) -> AbstractContextManager[object]:
    """A block in which autocast is off for the device of `input`, which need not have any."""
    return torch.autocast(input.device.type, enabled=False) if is_autocasting(input) else nullcontext()


def check_types(op: str, tensors: Mapping[str, object]) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, not {type(tensor).__name__}.")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{op}: {name} must be an ordinary dense tensor, not a sparse or nested one.")


def check_dtypes(
    op: str, tensors: Mapping[str, Shaped], may_be_float32: Collection[str], autocasting: bool
) -> None:
    """Checks devices and dtypes against those of `tensors["input"]`."""
    input = tensors["input"]
    if input.dtype not in (*HALVES, torch.float32, torch.float64):
        raise TypeError(f"{op}: input is {input.dtype}. Convert it to float16, bfloat16, float32 or float64.")
    working = working_dtype(input.dtype)
    for name, tensor in tensors.items():
        if tensor.device != input.device:
            raise ValueError(
                f"{op}: {name} is on {tensor.device} but input is on {input.device}. Use one device."
            )
        if tensor.dtype == input.dtype or (tensor.dtype == working and name in may_be_float32):
            continue
        if is_readable(tensor.dtype, working) and autocasting:
            continue
        raise TypeError(
            f"{op}: {name} is {tensor.dtype} but input is {input.dtype}. Use {name}.to({input.dtype})."
        )
    for length in input.shape[2:]:
        if length == 0:
            raise ValueError(
                f"{op}: input has an empty spatial axis in {tuple(input.shape)}: nothing to sample."
            )
        if length > _LONGEST_AXIS[working]:
            raise ValueError(
                f"{op}: {working} coordinates address up to {_LONGEST_AXIS[working]} pixels along an axis, "
                f"but input has {tuple(input.shape)}. Split that axis, or use float64 up to 2**29."
            )


@contextmanager
def meta_as(device_type: str) -> Iterator[None]:
    """A block in which meta tensors take this device's path: its kernels if it has any, or else the twins."""
    _meta_stands_for.append(device_type)
    try:
        yield
    finally:
        _meta_stands_for.pop()


def has_kernels(device_type: str) -> bool:
    """Whether this installation has compiled kernels for a kind of device, such as `"cuda"`."""
    return device_type in _library.SOLVERS


def uses_kernel(input: Tensor) -> bool:
    """Whether a compiled kernel serves the device of `input`. If not, warns the first time."""
    device = input.device.type
    if device == "meta":
        return has_kernels(_meta_stands_for[-1])
    if has_kernels(device):
        return True
    if not torch.compiler.is_compiling() and device not in _warned_devices:
        _warned_devices.add(device)
        fix = " Reinstall equidyn with nvcc on the PATH to build them." if device == "cuda" else ""
        warnings.warn(
            f"equidyn.ops has no kernels for {device} and uses plain torch there, which is much slower and "
            f"only as deterministic as torch is.{fix}",
            stacklevel=3,
        )
    return False


def kernel() -> Callable[..., Tensor]:
    if torch.compiler.is_dynamo_compiling():
        from equidyn.ops._compiled import evaluate

        return evaluate
    return _autograd.evaluate
