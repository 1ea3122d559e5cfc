"""Batches of any kind (containers, dataclasses, graphs): their tensors, their sizes and their copies."""

import copy
import copyreg
import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torch.utils.data import Dataset

from equidyn.errors import InputError, check_integer
from equidyn.objective._randomness import forked_randomness

WeightFn = Callable[[Any], float | Tensor]
"""From a batch to the denominator of its mean loss."""

UNCLEAR_SIZE = (
    "A batch's number of examples is unclear: its tensors share no first axis, or their rows seem to be the "
    "nodes of graphs. Pass sizes=[...], one number a batch."
)
FEWEST_EXAMPLES = 2  # that batch norm can run on
_INDEX_NAMES = "batch|graph|segment|mol|system|idx_m"
_DEPTH = 8  # of containers and objects, which may refer to each other
# A batch may point to these, but they are not part of it.
_OUTSIDE = (type, ModuleType, FunctionType, MethodType, Enum, nn.Module, Dataset)


def fixed_batches(batches: Iterable[Any], seed: int) -> list[Any]:
    """Read `batches` once, leaving every random generator as it was."""
    if isinstance(batches, Tensor | Mapping) or not isinstance(batches, Iterable):
        raise InputError("batches must be a list or a loader of batches. For a single one, pass [batch].")
    if getattr(batches, "persistent_workers", False):
        raise InputError(
            "Reading a loader with persistent workers would restart the epoch that it is serving. "
            "Pass a loader without them, or a list of batches."
        )
    bare = isinstance(batches, tuple) and all(isinstance(part, Tensor) for part in batches)
    if bare and len({(part.shape[1:], part.dtype) for part in batches}) > 1:
        raise InputError("batches looks like one (inputs, targets) batch. For a single one, pass [batch].")
    with torch.inference_mode(False), forked_randomness([batches]) as generators:
        generators.seed(seed)
        fixed = [copy_batch(batch) for batch in batches]
    if not fixed:
        raise InputError("batches is empty, or is an iterator that was used up. Pass at least one batch.")
    return fixed


def sizes_and_weights(
    batches: list[Any], sizes: Sequence[int] | None, weight_fn: WeightFn | None
) -> tuple[list[int] | None, list[float]]:
    """Each batch's number of examples, if that is clear, and its share of the objective."""
    counts = [count_examples(batch) for batch in batches] if sizes is None else list(sizes)
    if len(counts) != len(batches):
        raise InputError(f"There are {len(counts)} sizes for {len(batches)} batches. Give one a batch.")
    known = [count for count in counts if count is not None]
    if weight_fn is None and len(known) < len(batches):
        raise InputError(UNCLEAR_SIZE)
    for count in known:
        check_integer("The size of a batch", count)
    weights = [float(w) for w in (known if weight_fn is None else map(weight_fn, batches))]
    for i, weight in enumerate(weights):
        if not 0 < weight < math.inf:
            raise InputError(f"Batch {i} has the weight {weight}. Leave out batches that count for nothing.")
    total = sum(weights)
    is_clear = len(known) == len(batches) and (sizes is not None or not _rows_may_be_nodes(batches, known))
    return known if is_clear else None, [weight / total for weight in weights]


def standard_error(weights: Sequence[float], values: Sequence[float]) -> float | None:
    """The plain standard error of the mean of independent `values`; None for a single one.

    That is sqrt(sum_i w_i^2 (x_i - mean)^2 / (1 - w_i)), for `weights` w that add up to 1.
    """
    if len(values) < 2:
        return None
    pairs = list(zip(weights, values, strict=True))
    mean = sum(weight * value for weight, value in pairs)
    return math.sqrt(sum((weight * (value - mean)) ** 2 / (1 - weight) for weight, value in pairs))


def count_examples(batch: Any) -> int | None:
    """A batch's number of graphs, or else the length that its tensors share along their first axis."""
    parts = list(leaves(batch, stop=_count_graphs))
    named = dict(parts)
    if isinstance(offsets := named.get("ptr"), Tensor) and _is_graph_index(named.get("batch")):
        return len(offsets) - 1  # torch_geometric's batch, as a dict
    lengths = {_count_graphs(part) or len(part) for _, part in parts if _count_graphs(part) or part.ndim}
    return lengths.pop() if len(lengths) == 1 else None


def first_examples(batch: Any, share: float) -> Any:
    """About this share of a batch's examples, and at least 2. A batch that cannot be cut stays whole."""
    count = count_examples(batch)
    if count is None or any(len(tensor) != count for _, tensor in leaves(batch) if tensor.ndim):
        return batch
    kept = max(FEWEST_EXAMPLES, int(share * count))
    return map_tensors(lambda tensor: tensor[:kept] if tensor.ndim else tensor, batch)


def _count_graphs(part: Any) -> int:
    """Of a batch or a graph of torch_geometric or DGL; 0 for anything else."""
    kind = type(part)
    if hasattr(kind, "num_graphs"):
        return int(part.num_graphs)
    if hasattr(kind, "batch_num_nodes"):
        return int(part.batch_size)
    return int(hasattr(kind, "num_nodes"))


def _rows_may_be_nodes(batches: list[Any], counts: list[int]) -> bool:
    """Whether in every batch a tensor seems to give the graph of each row that was counted."""

    def has_index(batch: Any, count: int) -> bool:
        parts = list(leaves(batch, stop=_count_graphs))
        # Beside the inputs alone, and without a telling name, it would be their labels.
        return any(
            re.search(_INDEX_NAMES, name) or (len(parts) > 2 and part[-1] > 0)
            for name, part in parts
            if _is_graph_index(part) and len(part) == count
        )

    return all(map(has_index, batches, counts))


def _is_graph_index(part: Any) -> bool:
    """Whether these are the integers 0, 1, 2 and so on in order, and some of them repeat."""
    if not isinstance(part, Tensor) or part.ndim != 1 or part.dtype not in (torch.int32, torch.int64):
        return False
    index = part.tolist()
    return len(index) > len(set(index)) == index[-1] + 1 and index == sorted(index) and index[0] == 0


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
