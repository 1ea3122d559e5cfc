"""Files that `torch.save` wrote, read without running anything in them."""

import sys
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from equidyn.data.files._array import Array, Arrays
from equidyn.data.files._numpy import Layout
from equidyn.memory import check_fits


def in_pt(path: Path) -> Arrays:
    with zipfile.ZipFile(path) as archive:
        packed = any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist())
        orders = {archive.read(name).decode() for name in archive.namelist() if name.endswith("/byteorder")}
    if packed or (orders or {"little"}) != {sys.byteorder}:
        return in_whole_pt(path)
    # torch's own mmap=True asks for a private, writable map, which Linux refuses beyond its memory.
    # This is its documented way to learn where the storages lie.
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode(), path.open("rb") as stream:
        content = torch.load(stream, "cpu", weights_only=True)
    if any(tensor.is_neg() for _, tensor in _tensors(content)):  # such a view stores the opposite numbers
        return in_whole_pt(path)
    arrays = {}
    for key, tensor in _tensors(content):
        width, bfloat16 = tensor.element_size(), tensor.dtype == torch.bfloat16
        dtype = np.dtype(np.uint16) if bfloat16 else torch.empty(0, dtype=tensor.dtype).numpy().dtype
        offset = tensor.untyped_storage()._checkpoint_offset + width * tensor.storage_offset()
        strides = tuple(width * stride for stride in tensor.stride())
        layout = Layout(offset, tuple(tensor.shape), strides, dtype, bfloat16)
        arrays[key] = Array(layout.shape, dtype, partial(layout.read, path))
    return arrays


def in_whole_pt(path: Path) -> Arrays:
    check_fits(path.stat().st_size, f"Reading {path} at once", "Save it again with a recent torch.")
    with path.open("rb") as stream:
        content = torch.load(stream, "cpu", weights_only=True)
    arrays = {}
    for key, tensor in _tensors(content):
        values = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
        arrays[key] = Array(values.shape, values.dtype, values.__getitem__)
    return arrays


def _tensors(content: object, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(content, torch.Tensor) and content.layout == torch.strided:
        yield key, content
    elif isinstance(content, Mapping | list | tuple):
        for name, part in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from _tensors(part, f"{key}/{name}" if key else str(name))
