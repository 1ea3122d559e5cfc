"""A checksum by which processes tell whether they hold the same tensors, without sending them."""

import zlib
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_SAMPLES = 1024
_DEPTH = 8  # of nested containers and objects, which may refer to each other


def fingerprint(value: object) -> int:
    """Of the tensors, arrays, numbers and strings in `value`, on whichever device they lie."""
    checksum = 0
    for part in _parts(value, _DEPTH):
        checksum = zlib.crc32(part, checksum)
    return checksum


def _parts(value: object, depth: int) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        yield f"{value.shape} {value.dtype}".encode()
        yield _digest(value.detach()).cpu().numpy().tobytes()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, str | bytes | int | float | np.generic | None):
        yield repr(value).encode()
    elif depth:
        if not isinstance(value, Mapping | list | tuple):
            value = getattr(value, "__dict__", {})
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _parts(item, depth - 1)


def _digest(tensor: Tensor) -> Tensor:
    """The sum of the bits sees a change in any entry, and the sample sees entries that changed places."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce().values()
    bits = tensor.flatten().contiguous().view(_INTEGERS.get(tensor.itemsize, torch.int64))
    return torch.cat([bits.sum(dtype=bits.dtype)[None], bits[:: len(bits) // _SAMPLES + 1]])
