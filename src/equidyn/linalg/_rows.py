"""Arithmetic on a few very long vectors, the rows of one tensor, with no temporary as long as a row.

Small results are float64 tensors on the CPU.
"""

import torch
from torch import Tensor

_CHUNK = 2**17


def affordable_rows(n: int, dtype: torch.dtype) -> int:
    """The rows that fit in 1 GiB. A basis larger than the least that works saves products, up to this."""
    return 2**30 // (n * dtype.itemsize)


def inner(rows: Tensor, vector: Tensor) -> Tensor:
    """`rows @ vector`. One float32 sum of 1e8 terms would lose four digits, so chunks add up in float64."""
    if len(vector) <= _CHUNK:
        return (rows @ vector).cpu().double()
    chunks = zip(rows.split(_CHUNK, dim=1), vector.split(_CHUNK), strict=True)
    return torch.stack([left @ right for left, right in chunks]).cpu().double().sum(0)


def length(vector: Tensor) -> float:
    return inner(vector[None], vector).sqrt().item()


def recombine(rows: Tensor, mixing: Tensor) -> None:
    """Overwrite the first rows with `mixing.T @ rows`."""
    mixing = mixing.T.to(rows)
    for chunk in rows.split(_CHUNK, dim=1):
        chunk[: len(mixing)] = mixing @ chunk


def orthonormalise(vector: Tensor, rows: Tensor) -> tuple[Tensor, float]:
    """Make `vector` a unit vector orthogonal to the orthonormal `rows`, in place.

    Returns its former coordinates along them, and the length of the rest: 0 if there was none. Two passes
    suffice; if the second still halves the vector, only rounding was left (Kahan).
    """
    coordinates, lengths = torch.zeros(len(rows), dtype=torch.float64, device="cpu"), []
    for _ in range(2):
        if len(rows):
            overlap = inner(rows, vector)
            vector.addmv_(rows.T, overlap.to(vector), alpha=-1)
            coordinates += overlap
        lengths.append(length(vector))
    if len(rows) == len(vector) or lengths[1] <= lengths[0] / 2:
        return coordinates, 0.0
    vector /= lengths[1]
    return coordinates, lengths[1]
