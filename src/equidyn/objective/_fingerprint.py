"""A checksum by which processes tell whether they hold the same tensors, without sending them."""

import zlib
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_SAMPLES = 1024
_DEPTH = 8  # of nested containers and objects, which may refer to each other


def fingerprint(value: object) -> int:
    """Of the tensors, arrays, numbers and strings in `value`, on whichever device they lie."""
    parts = list(_parts(value, _DEPTH))
    digests = [part for part in parts if isinstance(part, Tensor)]
    checksum = zlib.crc32(b"".join(part for part in parts if isinstance(part, bytes)))
    if digests:  # joined where they lie, so that the host waits for the device once
        device = next((digest.device for digest in digests if not digest.is_cpu), digests[0].device)
        joined = torch.cat([digest.view(torch.uint8).to(device) for digest in digests])
        checksum = zlib.crc32(joined.cpu().numpy().tobytes(), checksum)
    return checksum


def _parts(value: object, depth: int) -> Iterator[bytes | Tensor]:
    if is_lazy(value):
        yield b"lazy"
    elif isinstance(value, Tensor):
        yield f"{value.shape} {value.dtype}".encode()
        yield _digest(value.detach())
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
