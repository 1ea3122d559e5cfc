""".npy and .npz files, mapped into memory a piece at a time."""

import math
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from equidyn.data.files._array import Array, Arrays, Index
from equidyn.data.files._finding import File


@dataclass(frozen=True)
class Layout:
    """Where an array lies in a file. Strides are in bytes."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    bfloat16: bool = False  # which NumPy lacks: the upper half of a float32

    def read(self, path: Path | Callable[[], Path], index: Index) -> NDArray[Any]:
        content = np.memmap(path() if callable(path) else path, mode="r")
        values: NDArray[Any] = np.ndarray(self.shape, self.dtype, content, self.offset, self.strides)[index]
        return (values.astype(np.uint32) << 16).view(np.float32) if self.bfloat16 else values


def _npy_layout(stream: IO[bytes], size: int, start: int = 0) -> Layout:
    """The layout of the `size` bytes of .npy content in `stream`, which lie at `start` in their file."""
    old = np.lib.format.read_magic(stream) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read_header(stream)
    promised = stream.tell() + math.prod(shape) * dtype.itemsize
    if size != promised and not dtype.hasobject:
        raise ValueError(f"its header promises {promised:,} bytes, and it has {size:,}")
    strides = [
        dtype.itemsize * math.prod(shape[:i] if fortran else shape[i + 1 :]) for i in range(len(shape))
    ]
    return Layout(start + stream.tell(), shape, tuple(strides), dtype)


def in_npy(path: Path) -> Arrays:
    with path.open("rb") as stream:
        layout = _npy_layout(stream, path.stat().st_size)
    return {"": Array(layout.shape, layout.dtype, partial(layout.read, path))}


def in_npz(path: Path, name: Path, data_dir: Path) -> Arrays:
    arrays = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as raw:
        for entry in archive.infolist():
            if not entry.filename.endswith(".npy"):
                continue
            source: Path | Callable[[], Path]
            if entry.compress_type == zipfile.ZIP_STORED:
                # The lengths of the two fields that end the entry's header.
                raw.seek(entry.header_offset + 26)
                source, start = path, entry.header_offset + 30 + sum(struct.unpack("<2H", raw.read(4)))
            else:
                source, start = partial(_unpacked, path, entry.filename, name, data_dir), 0
            with archive.open(entry) as stream:
                layout = _npy_layout(stream, entry.file_size, start)
            key = entry.filename.removesuffix(".npy")
            arrays[key] = Array(layout.shape, layout.dtype, partial(layout.read, source))
    return arrays


def _unpacked(path: Path, member: str, name: Path, data_dir: Path) -> Path:
    with zipfile.ZipFile(path) as archive:
        return File(name, archive, member).on_disk(data_dir)
