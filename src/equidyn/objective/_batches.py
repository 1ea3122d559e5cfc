"""Turning the batches that a user passes into a fixed measuring set."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from equidyn.errors import InputError, check_integer
from equidyn.objective._randomness import forked_randomness

WeightFn = Callable[[Any], float | Tensor]

UNCLEAR_SIZE = (
    "A batch's tensors share no first axis, so its number of examples is unclear. "
    "Pass sizes=[...], one number a batch."
)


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


def copy_batch(batch: Any) -> Any:
    """A copy that in-place changes cannot reach the original through, and that autograd can use."""
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), batch)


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
    return known if len(known) == len(batches) else None, [weight / total for weight in weights]


def standard_error(weights: Sequence[float], values: Sequence[float]) -> float | None:
    """That of the mean of independent `values`, with `weights` that add up to 1; None for a single one."""
    if len(values) < 2:
        return None
    pairs = list(zip(weights, values, strict=True))
    mean = sum(weight * value for weight, value in pairs)
    return math.sqrt(sum((weight * (value - mean)) ** 2 / (1 - weight) for weight, value in pairs))


def count_examples(batch: Any) -> int | None:
    """The length that the batch's tensors share along their first axis, if there is one."""
    lengths = {len(tensor) for tensor in _tensors(batch) if tensor.ndim}
    return lengths.pop() if len(lengths) == 1 else None


def _tensors(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping | tuple | list):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors(part)
