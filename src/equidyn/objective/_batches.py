"""Turning the batches that a user passes into a fixed measuring set."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from equidyn.errors import InputError, check_integer
from equidyn.objective._batch_objects import copy_batch, leaves, map_tensors
from equidyn.objective._randomness import forked_randomness

WeightFn = Callable[[Any], float | Tensor]

UNCLEAR_SIZE = (
    "A batch's number of examples is unclear: its tensors share no first axis, or their rows seem to be the "
    "nodes of graphs. Pass sizes=[...], one number a batch."
)
_INDEX_NAMES = "batch|graph|segment|mol|system|idx_m"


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
    """That of the mean of independent `values`, with `weights` that add up to 1; None for a single one."""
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
    return map_tensors(lambda tensor: tensor[: max(2, int(share * count))] if tensor.ndim else tensor, batch)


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
