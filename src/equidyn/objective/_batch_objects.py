"""The tensors in a batch of any kind: containers, dataclasses, graph batches and other objects."""

import copy
import copyreg
from collections import deque
from collections.abc import Callable, Iterator
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torch.utils.data import Dataset

_DEPTH = 8  # of containers and objects, which may refer to each other
# A batch may point to these, but they are not part of it.
_OUTSIDE = (type, ModuleType, FunctionType, MethodType, Enum, nn.Module, Dataset)


def copy_batch(batch: Any) -> Any:
    """A copy that autograd can use, and through which no change reaches the original.

    Tensors, arrays, containers and the objects that hold them are copied. Anything else is shared.
    """
    return map_tensors(_copy_tensor, batch)


def map_tensors(convert: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """A copy of `batch` as by `copy_batch`, with `convert(tensor)` in the place of each tensor."""
    return _Copier(convert).tree(batch)


class _Copier:
    """What a batch holds twice, its copy holds twice."""

    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._convert = convert
        self._copies: dict[int, tuple[Any, Any]] = {}  # with the original, so that its id is not used again

    def tree(self, value: Any) -> Any:
        return tree_map(self._leaf, value)

    def _leaf(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, Tensor | np.ndarray):
            twin: Any = self._convert(value) if isinstance(value, Tensor) else value.copy()
        elif next(leaves(value, (Tensor, np.ndarray)), None) is None:
            return value
        elif isinstance(value, tuple):
            twin = type(value)(self.tree(list(value)))
        else:
            twin = _shallow_copy(value)
            self._copies[id(value)] = value, twin  # first, since its parts may refer back to it
            self._fill(twin)
        self._copies[id(value)] = value, twin
        return twin

    def _fill(self, twin: Any) -> None:
        for key, item in _items(twin):
            twin[key] = self.tree(item)
        if type(twin).__dictoffset__:
            vars(twin).update({name: self.tree(attribute) for name, attribute in vars(twin).items()})
        for name, attribute in _slots(twin):
            object.__setattr__(twin, name, self.tree(attribute))  # a frozen dataclass refuses setattr


def leaves(
    batch: Any, kinds: tuple[type, ...] = (Tensor,), stop: Callable[[Any], object] = lambda _: False
) -> Iterator[tuple[str, Any]]:
    """Each part that is of these `kinds`, or at which `stop` is true, with its key or attribute's name."""
    pending, seen = deque([("", batch, _DEPTH)]), set()
    while pending:
        name, value, depth = pending.popleft()
        if isinstance(value, str | int | float | None) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, kinds) or stop(value):
            yield name, value
        elif depth and not isinstance(value, _OUTSIDE):
            pending += [(str(key), part, depth - 1) for key, part in (*_items(value), *_attributes(value))]


def _copy_tensor(tensor: Tensor) -> Tensor:
    """A loss may differentiate by an input that the data set marked as requiring a gradient."""
    twin = tensor.detach().clone()
    if not tensor.requires_grad:
        return twin
    with torch.enable_grad():
        return twin.requires_grad_() if tensor.is_leaf else twin.requires_grad_().clone()


def _shallow_copy(value: Any) -> Any:
    kind = type(value)
    if kind.__new__ is not object.__new__ or hasattr(kind, "__copy__"):
        return copy.copy(value)
    # copy.copy would call __getattr__ on an empty object, and keep only what __getstate__ gives.
    twin = object.__new__(kind)
    if kind.__dictoffset__:
        vars(twin).update(vars(value))
    for name, attribute in _slots(value):
        object.__setattr__(twin, name, attribute)
    return twin


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple | deque) else []


def _attributes(value: Any) -> list[tuple[str, Any]]:
    return [*(vars(value).items() if type(value).__dictoffset__ else ()), *_slots(value)]


def _slots(value: Any) -> list[tuple[str, Any]]:
    names = copyreg._slotnames(type(value))  # type: ignore[attr-defined]
    return [(name, getattr(value, name)) for name in names if hasattr(value, name)]
