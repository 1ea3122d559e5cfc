"""The arrays in .npy, .npz, .pt and HDF5 files, read piece by piece and without running anything in them.

An array keeps no file open, so any number of them work, in any process.
"""

import math
import pickle
import struct
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray

from equidyn.data._files import File, reading
from equidyn.data._memory import check_fits
from equidyn.errors import InputError
from equidyn.files import check_archive

Index = tuple[int | slice, ...]

_NETCDF_FILL = 9.969209968386869e36  # marks missing floats where no attribute names another value


@dataclass(frozen=True)
class Array:
    """The array called `name` in messages. `dtype` is None if it holds no real numbers."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None
    _read: Callable[[Index], NDArray[Any]]

    def read(self, index: Index) -> NDArray[np.float32]:
        """`array[index]`, with one entry of `index` an axis, as finite float32 numbers."""
        if self.dtype is None:
            raise InputError(f"{self.name} holds objects, text or complex numbers. Save it as real numbers.")
        with reading(self.name), np.errstate(over="ignore"):
            stored = self._read(index)
            values = np.array(stored, np.float32)
        if not (finite := np.isfinite(values)).all():
            first = np.unravel_index(finite.argmin(), finite.shape)
            value, offsets = stored[first], iter(first)
            place = [int((at.start or 0) + next(offsets)) if isinstance(at, slice) else at for at in index]
            cause = "NaN" if np.isnan(value) else f"{value}, which is beyond float32,"
            raise InputError(
                f"{self.name} holds {cause} at index {place}. Fill, rescale or drop such values."
            )
        return values


def arrays_in(file: File, data_dir: Path) -> dict[str, Array]:
    """A file's arrays by key, which is "" if the file is just one array. Its content says what it is."""
    path = file.on_disk(data_dir).absolute()
    with reading(file.name):
        with path.open("rb") as stream:
            start = stream.read(32)
        reader: Callable[[Path], Iterator[_Entry]]
        if start.startswith(b"\x93NUMPY"):
            reader = _in_npy
        elif start.startswith(b"PK"):
            check_archive(path)
            with zipfile.ZipFile(path) as archive:
                is_torch = any(name.endswith("/data.pkl") for name in archive.namelist())
            reader = _in_pt if is_torch else partial(_in_npz, name=file.name, data_dir=data_dir.absolute())
        elif start.startswith(b"\x80"):  # a pickle, as torch wrote before version 1.6
            reader = _in_whole_pt
        elif start.startswith(b"version https://git-lfs"):
            raise InputError(f"{file.name} is only a Git LFS pointer. Fetch the file with `git lfs pull`.")
        elif _h5py().is_hdf5(path):
            reader = _in_hdf5
        else:
            raise InputError(
                f"{file.name} is {'no .npy, .npz, .pt or HDF5 file' if start else 'empty'}. "
                "Save the data in one of the formats .npy, .npz, .pt and HDF5."
            )
        try:
            return {
                key: Array(f"{file.name}:{key}" if key else str(file.name), tuple(shape), _real(dtype), read)
                for key, shape, dtype, read in reader(path)
            }
        except pickle.UnpicklingError:
            raise InputError(
                f"{file.name} holds pickled objects other than tensors, and loading those could run code. "
                "Save a tensor, or a dict of tensors, with torch.save."
            ) from None


_Entry = tuple[str, tuple[int, ...], Any, Callable[[Index], NDArray[Any]]]


def _real(dtype: Any) -> np.dtype[Any] | None:
    return dtype if dtype is not None and dtype.kind in "fiub" else None


@dataclass(frozen=True)
class _Layout:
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


def _npy_layout(stream: IO[bytes], size: int, start: int = 0) -> _Layout:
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
    return _Layout(start + stream.tell(), shape, tuple(strides), dtype)


def _in_npy(path: Path) -> Iterator[_Entry]:
    with path.open("rb") as stream:
        layout = _npy_layout(stream, path.stat().st_size)
    yield "", layout.shape, layout.dtype, partial(layout.read, path)


def _in_npz(path: Path, name: Path, data_dir: Path) -> Iterator[_Entry]:
    with zipfile.ZipFile(path) as archive, path.open("rb") as raw:
        for entry in archive.infolist():
            if not entry.filename.endswith(".npy"):
                continue
            source: Path | Callable[[], Path]
            if entry.compress_type == zipfile.ZIP_STORED:
                raw.seek(
                    entry.header_offset + 26
                )  # the lengths of the two fields that end the entry's header
                source, start = path, entry.header_offset + 30 + sum(struct.unpack("<2H", raw.read(4)))
            else:
                source, start = partial(_unpacked, path, entry.filename, name, data_dir), 0
            with archive.open(entry) as stream:
                layout = _npy_layout(stream, entry.file_size, start)
            yield (
                entry.filename.removesuffix(".npy"),
                layout.shape,
                layout.dtype,
                partial(layout.read, source),
            )


def _unpacked(path: Path, member: str, name: Path, data_dir: Path) -> Path:
    with zipfile.ZipFile(path) as archive:
        return File(name, archive, member).on_disk(data_dir)


def _in_pt(path: Path) -> Iterator[_Entry]:
    with zipfile.ZipFile(path) as archive:
        packed = any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist())
        orders = {archive.read(name).decode() for name in archive.namelist() if name.endswith("/byteorder")}
    if packed or (orders or {"little"}) != {sys.byteorder}:
        yield from _in_whole_pt(path)
        return
    # torch's own mmap=True asks for a private, writable map, which Linux refuses beyond its memory.
    # This is its documented way to learn where the storages lie.
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode(), path.open("rb") as stream:
        content = torch.load(stream, "cpu", weights_only=True)
    if any(tensor.is_neg() for _, tensor in _tensors(content)):  # such a view stores the opposite numbers
        yield from _in_whole_pt(path)
        return
    for key, tensor in _tensors(content):
        width, bfloat16 = tensor.element_size(), tensor.dtype == torch.bfloat16
        dtype = np.dtype(np.uint16) if bfloat16 else torch.empty(0, dtype=tensor.dtype).numpy().dtype
        offset = tensor.untyped_storage()._checkpoint_offset + width * tensor.storage_offset()
        strides = tuple(width * stride for stride in tensor.stride())
        layout = _Layout(offset, tuple(tensor.shape), strides, dtype, bfloat16)
        yield key, layout.shape, dtype, partial(layout.read, path)


def _in_whole_pt(path: Path) -> Iterator[_Entry]:
    check_fits(path.stat().st_size, f"Reading {path} at once", "Save it again with a recent torch.")
    with path.open("rb") as stream:
        content = torch.load(stream, "cpu", weights_only=True)
    for key, tensor in _tensors(content):
        values = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
        yield key, values.shape, values.dtype, values.__getitem__


def _tensors(content: object, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(content, torch.Tensor) and content.layout == torch.strided:
        yield key, content
    elif isinstance(content, Mapping | list | tuple):
        for name, part in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from _tensors(part, f"{key}/{name}" if key else str(name))


@cache
def _h5py() -> Any:
    import h5py  # only now, since most runs need none

    return h5py


def _in_hdf5(path: Path) -> Iterator[_Entry]:
    with _h5py().File(path, "r") as file:
        keys: list[str] = []
        file.visit(keys.append)
        for key in keys:
            if isinstance(dataset := file[key], _h5py().Dataset) and dataset.shape is not None:
                yield key, dataset.shape, dataset.dtype, partial(_read_hdf5, path, key, _unwritten(dataset))


def _unwritten(dataset: Any) -> int:
    """The number of chunks that are not in the file. HDF5 would read them as zeros."""
    if dataset.chunks is None:
        return 0
    chunks = math.prod(-(-size // side) for size, side in zip(dataset.shape, dataset.chunks, strict=True))
    return chunks - dataset.id.get_num_chunks()


def _read_hdf5(path: Path, key: str, unwritten: int, index: Index) -> NDArray[Any]:
    """With netCDF's conventions for missing and packed values."""
    if unwritten > 0:
        raise ValueError(f"{unwritten:,} of its chunks were never written")
    with _h5py().File(path, "r") as file:
        dataset = file[key]
        values, notes = dataset[index], dataset.attrs
        if float(dataset.fillvalue) == _NETCDF_FILL:
            values = np.where(values == dataset.fillvalue, np.nan, values)
        for name in ("_FillValue", "missing_value"):
            if name in notes:
                values = np.where(np.isin(values, notes[name]), np.nan, values)
        if "scale_factor" in notes or "add_offset" in notes:
            values = values.astype(np.float64) * notes.get("scale_factor", 1) + notes.get("add_offset", 0)
        return values
