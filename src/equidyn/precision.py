"""How precisely a device computes: turning TF32 off for a while, and whether it has float64."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

Switch = tuple[str, str]
"""One of torch's `fp32_precision` settings, as (back end, operation)."""

_ROOT = ("generic", "all")
_PARENTS = {
    ("cuda", "all"): _ROOT,
    ("mkldnn", "all"): _ROOT,
    **{(name, op): (name, "all") for name in ("cuda", "mkldnn") for op in ("conv", "rnn", "matmul")},
}
_get, _set = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter


class _Setting(NamedTuple):
    value: str  # while no parent is set
    follows_parent: bool


def widest_float(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that has none, such as Apple's GPUs."""
    try:
        return torch.empty(0, dtype=torch.float64, device=device).dtype
    except TypeError:
        return torch.float32


@contextmanager
def full_float32() -> Iterator[None]:
    """A block in which convolutions, recurrent layers and matrix products use all of float32.

    TF32, the default of cuDNN's convolutions, keeps three digits: too few for differences of losses, or to
    tell whether a layer is equivariant.

    A switch that follows its parent is not written to, since torch has no way to set cuDNN's back to their
    default, which is TF32 unless `torch.backends.fp32_precision` says otherwise.
    """
    settings = _settings()
    with ExitStack() as stack:
        stack.callback(_restore, settings, _allows_cudnn_tf32())
        for switch, setting in settings.items():
            if not setting.follows_parent:
                _set(*switch, "ieee")
        # torch raises on reading one of its two older switches if it disagrees with the ones above.
        if (older := torch.get_float32_matmul_precision()) != "highest":
            stack.callback(torch.set_float32_matmul_precision, older)
            torch.set_float32_matmul_precision("highest")
        # Setting cuDNN's would write to those that follow their parent, so only its readers are redirected.
        readers: list[tuple[Any, str]] = [
            (vars(type(torch.backends.cudnn))["allow_tf32"], "getter"),
            (torch._C, "_get_cudnn_allow_tf32"),
        ]
        for owner, name in readers:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, lambda: _get("cuda", "conv") == "tf32")
        yield


def _settings() -> dict[Switch, _Setting]:
    """What each switch itself is set to. torch only tells the value in effect, so the parents are varied."""
    settings = {_ROOT: _Setting(_get(*_ROOT), follows_parent=False)}
    for switch, parent in _PARENTS.items():
        values = []
        for value in ("ieee", "tf32", "none"):
            _set(*parent, value)
            values.append(_get(*switch))
        settings[switch] = _Setting(values[2], follows_parent=values[0] != values[1])
    for parent in set(_PARENTS.values()):
        _set(*parent, settings[parent].value)
    return settings


def _allows_cudnn_tf32() -> bool | None:
    with suppress(RuntimeError):
        return torch.backends.cudnn.allow_tf32
    return None


def _restore(settings: dict[Switch, _Setting], allows_cudnn_tf32: bool | None) -> None:
    for switch, setting in _settings().items():
        if setting != settings[switch]:
            _set(*switch, settings[switch].value)
    if allows_cudnn_tf32 not in (None, _allows_cudnn_tf32()):  # code in the block has set it
        torch._C._set_cudnn_allow_tf32(bool(allows_cudnn_tf32))
        _restore(settings, None)


_WIDER = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64) | {
    torch.complex64: torch.complex128
}
_CASTS = {Tensor.float, Tensor.half, Tensor.bfloat16}
_TENSOR_TYPES = ("FloatTensor", "HalfTensor", "BFloat16Tensor")
_BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_IN_PLACE = {"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}
_redispatch = getattr(torch.overrides, "redispatch_function", None)


def is_narrow(dtype: torch.dtype) -> bool:
    """Whether this is a floating or complex type of less than double precision."""
    return dtype in _WIDER


def widened(tensor: Tensor) -> Tensor:
    """A copy in double precision. A leaf stays a leaf, and integers stay integers."""
    wide = tensor.detach().to(_WIDER.get(tensor.dtype, tensor.dtype), copy=True)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(wide, tensor.requires_grad)
    wide.requires_grad_(tensor.requires_grad)
    return wide if tensor.is_leaf else wide.clone()


@contextmanager
def swapped_tensors(model: nn.Module, stand_ins: Mapping[int, Tensor]) -> Iterator[None]:
    """A block in which the weights and buffers with these ids give way. They are not written to."""
    with ExitStack() as stack:
        for module in model.modules():
            tables: tuple[Any, ...] = (module._parameters, module._buffers)
            for table in tables:
                for name, tensor in list(table.items()):
                    if id(tensor) in stand_ins:
                        stack.callback(table.__setitem__, name, tensor)
                        table[name] = stand_ins[id(tensor)]
        yield


@contextmanager
def in_float64(model: nn.Module, others: Iterable[Tensor]) -> Iterator[Callable[[Tensor], Tensor]]:
    """A block in which float64 copies stand in for the model's weights and buffers, and for `others`.

    It gives the function from a tensor to its copy. Converting the weights themselves would detach DDP's
    hooks from them. Other float32 tensors are converted where they are used, and casts keep float64.
    """
    originals = [*model.parameters(), *model.buffers(), *others]
    copies = {id(tensor): widened(tensor) for tensor in originals if not is_lazy(tensor)}
    with swapped_tensors(model, copies), ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        with _Promoting(copies):
            yield lambda tensor: copies.get(id(tensor), tensor)


class _Promoting(TorchFunctionMode):
    def __init__(self, copies: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._copies = copies

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func in _BACKWARD_PASSES:
            args = self._promoted(args, convert=False)
            if _redispatch is None:
                return func(*args, **kwargs)
            with self:  # torch lifts a mode while it handles a call, but checkpointing reruns the model there
                return _redispatch(func, types, args, kwargs)
        if func is Tensor.cfloat:  # type: ignore[attr-defined]
            func = Tensor.cdouble  # type: ignore[attr-defined]
        if func in _CASTS or (name == "type" and any(kind in str(args[1:]) for kind in _TENSOR_TYPES)):
            func, args, kwargs = Tensor.double, args[:1], {}
        # What is written to must stay the tensor that it is, and so must what is only asked about.
        kept = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        kept |= name in ("__hash__", "untyped_storage", "data_ptr", "register_hook")
        args = [self._promoted(arg, convert=i > 0 or not kept) for i, arg in enumerate(args)]
        return func(*args, **{key: self._promoted(arg, convert=key != "out") for key, arg in kwargs.items()})

    def _promoted(self, value: Any, convert: bool) -> Any:
        if isinstance(value, Tensor):
            value = self._copies.get(id(value), value)
            return value.to(_WIDER[value.dtype]) if convert and value.dtype in _WIDER else value
        if type(value) in (list, tuple):
            return type(value)(self._promoted(item, convert) for item in value)
        return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value
