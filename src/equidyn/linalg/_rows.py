"""Arithmetic on a few very long vectors, the rows of one tensor, with no temporary as long as a row.

Small results are float64 tensors on the CPU. Each read makes the host wait until a GPU has finished all its
work, so what one step needs is read together.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from equidyn.linalg._operator import check_finite
from equidyn.precision import widest_float

_CHUNK = 2**17


def affordable_rows(n: int, dtype: torch.dtype) -> int:
    """The rows that fit in 1 GiB. A basis larger than the least that works saves products, up to this."""
    return 2**30 // (n * dtype.itemsize)


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Small tensors as float64 on the CPU, in one wait for the device that holds some or all of them."""
    remote = [tensor for tensor in tensors if not tensor.is_cpu]
    if not remote:
        return [tensor.double() for tensor in tensors]
    joined = torch.cat([tensor.flatten() for tensor in remote]).cpu().double()
    parts = iter(joined.split([tensor.numel() for tensor in remote]))
    return [tensor.double() if tensor.is_cpu else next(parts).view(tensor.shape) for tensor in tensors]


def to_device(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor.to(like)`, without a wait. MPS would read the source later, when it may have been freed."""
    return tensor.to(like, non_blocking=tensor.is_cpu and not like.is_mps)


def inner(rows: Tensor, vector: Tensor) -> Tensor:
    """`rows @ vector`. One float32 sum of 1e8 terms would lose four digits, so chunks add up in float64."""
    return inner_on_device(rows, vector).cpu().double()


def inner_on_device(rows: Tensor, vector: Tensor) -> Tensor:
    """`inner`, left where it was computed. A device without float64 adds the chunks in float32."""
    if len(vector) <= _CHUNK:
        return rows @ vector
    chunks = zip(rows.split(_CHUNK, dim=1), vector.split(_CHUNK), strict=True)
    return torch.stack([left @ right for left, right in chunks]).to(widest_float(vector.device)).sum(0)


def length(vector: Tensor) -> float:
    """The Euclidean norm of a flat vector, with the accuracy of `inner`."""
    return inner(vector[None], vector).sqrt().item()


def recombine(rows: Tensor, mixing: Tensor) -> None:
    """Overwrite the first rows with `mixing.T @ rows`."""
    mixing = to_device(mixing.T, rows)
    for chunk in rows.split(_CHUNK, dim=1):
        chunk[: len(mixing)] = mixing @ chunk


class Orthonormalised(NamedTuple):
    """A vector's former `coordinates` along some rows, and the length of the `rest`: 0 if there was none."""

    coordinates: Tensor
    rest: float
    also_read: list[Tensor]


def orthonormalise(vector: Tensor, rows: Tensor, also_read: Sequence[Tensor] = ()) -> Orthonormalised:
    """Make `vector`, which must be finite, a unit vector orthogonal to the orthonormal `rows`, in place.

    Two passes suffice; if the second still halves the vector, only rounding was left (Kahan). The host waits
    for the device once, and fetches the tensors in `also_read` with that.
    """
    largest = torch.stack(vector.aminmax()).abs().max()
    vector /= largest.masked_fill(largest == 0, 1)  # so that squares neither overflow nor vanish
    overlaps, squares = [], []
    for _ in range(2):
        overlaps.append(inner_on_device(rows, vector) if len(rows) else vector.new_empty(0))
        if len(rows):
            vector.addmv_(rows.T, overlaps[-1].to(vector), alpha=-1)
        squares.append(inner_on_device(vector[None], vector))
    scale, overlap, correction, first, second, *others = to_host([largest, *overlaps, *squares, *also_read])
    check_finite(scale)
    coordinates, rest = (overlap + correction) * scale, second.sqrt().item()
    if len(rows) == len(vector) or rest <= first.sqrt().item() / 2:
        return Orthonormalised(coordinates, 0.0, others)
    vector /= rest
    return Orthonormalised(coordinates, rest * scale.item(), others)
