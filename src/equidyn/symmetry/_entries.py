"""The named entries of a batch or an output: a dict, a tuple, a dataclass or a torch_geometric batch."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset


def entries(container: Any) -> dict[str, Any]:
    """All that is not itself a container, by its path: "pos", "0" or "graph.pos". A bare tensor's is ""."""
    if isinstance(container, Tensor):
        return {"": container}
    found: dict[str, Any] = {}
    for key, value in _children(container).items():
        if _children(value):
            found |= {f"{key}.{path}": inner for path, inner in entries(value).items()}
        elif value is not None:
            found[str(key)] = value
    return found


def with_entries(container: Any, changes: Mapping[str, Any], in_place: bool = False) -> Any:
    """A shallow copy of `container`, or with `in_place` itself, with other values at these paths."""
    if isinstance(container, Tensor) or not changes:
        return changes.get("", container)
    children, changed = _children(container), {}
    for key, value in children.items():
        prefix = f"{key}."
        inner = {path.removeprefix(prefix): new for path, new in changes.items() if path.startswith(prefix)}
        if str(key) in changes or (inner and _children(value)):
            changed[key] = changes[str(key)] if str(key) in changes else with_entries(value, inner)
    if isinstance(container, tuple | list):
        values = list((children | changed).values())
        return type(container)(*values) if hasattr(container, "_fields") else type(container)(values)
    twin: Any = container if in_place else copy.copy(container)
    for key, value in changed.items():
        if isinstance(container, Mapping) or _is_graph(container):
            twin[key] = value
        else:
            object.__setattr__(twin, key, value)  # a frozen dataclass refuses setattr
    return twin


def _children(value: Any) -> dict[Any, Any]:
    """Empty for what is no container. A plain object is one if it holds a tensor."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if _is_graph(value):
        return value.to_dict()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    attributes = {} if isinstance(value, Tensor | nn.Module | Dataset) else getattr(value, "__dict__", {})
    return dict(attributes) if any(isinstance(part, Tensor) for part in attributes.values()) else {}


def _is_graph(value: Any) -> bool:
    """Whether it is torch_geometric's `Data` or `Batch`, or those of a library that carries a copy."""
    return all(hasattr(type(value), name) for name in ("to_dict", "num_nodes", "__setitem__"))
