"""Running a float32 model and its loss in float64, without changing the model's own tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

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
def in_float64(model: nn.Module, others: Iterable[Tensor]) -> Iterator[Callable[[Tensor], Tensor]]:
    """A block in which float64 copies stand in for the model's weights and buffers, and for `others`.

    It gives the function from a tensor to its copy. Converting the weights themselves would detach DDP's
    hooks from them. Other float32 tensors are converted where they are used, and casts keep float64.
    """
    originals = [*model.parameters(), *model.buffers(), *others]
    copies = {id(tensor): widened(tensor) for tensor in originals if not is_lazy(tensor)}
    with ExitStack() as stack:
        for module in model.modules():
            tables: tuple[Any, ...] = (module._parameters, module._buffers)
            for table in tables:
                for name, tensor in list(table.items()):
                    if id(tensor) in copies:
                        stack.callback(table.__setitem__, name, tensor)
                        table[name] = copies[id(tensor)]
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
