"""Joining neighbouring batches into larger ones, which take fewer calls for the same arithmetic."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

MERGED_GRAPH_BYTES = 32 * 2**20
"""The largest graph of a joined batch. A larger pass spends its time on arithmetic, and would gain little."""


def joinable_groups(batches: Sequence[Any], sizes: Sequence[int], most: int) -> list[list[int]]:
    """Runs of consecutive batches that can be concatenated, with at most `most` examples unless alone."""
    groups: list[list[int]] = []
    last, count = None, 0
    for index, (batch, size) in enumerate(zip(batches, sizes, strict=True)):
        layout = _layout(batch, size)
        if layout is None or layout != last or count + size > most:
            groups.append([])
            count = 0
        groups[-1].append(index)
        last, count = layout, count + size
    return groups


def joined(batches: Sequence[Any]) -> Any:
    """One batch with the examples of a group."""
    return batches[0] if len(batches) == 1 else tree_map(lambda *parts: torch.cat(parts), *batches)


def _layout(batch: Any, size: int) -> object:
    """None unless the batch holds only dense tensors with a row for each example."""
    parts, structure = tree_flatten(batch)
    if not all(type(p) is Tensor and p.layout == torch.strided and p.shape[:1] == (size,) for p in parts):
        return None
    return structure, [(part.shape[1:], part.dtype, part.device, part.requires_grad) for part in parts]
