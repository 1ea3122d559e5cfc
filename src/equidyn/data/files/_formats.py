"""Readers of NumPy, torch, MATLAB 5, netCDF-3 and Zarr files, chosen by a file's content.

Each lists a file's arrays without loading them where the format allows, and runs no code from the file.
SciPy, xarray and Zarr are imported when a file needs them. HDF5 has a module of its own.
"""

import base64
import math
import pickle
import struct
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from equidyn.data.files._arrays import Array, Arrays, Axis, Index, Unreadable
from equidyn.data.files._conventions import PACKING, decoded, named_axis, netcdf_fills, with_coordinates
from equidyn.data.files._finding import File, reading, zarr_roots
from equidyn.data.files._hdf5 import read_hdf5
from equidyn.errors import InputError
from equidyn.files import check_archive
from equidyn.memory import check_fits

_FORMATS = ".npy, .npz, .pt, HDF5, netCDF, Zarr or MATLAB"

_REFUSED = {
    b"version https://git-lfs": "is only a Git LFS pointer. Fetch the file with `git lfs pull`.",
    b"CDF\x05": "is in netCDF's CDF-5 format, which is not read. Convert it with `nccopy -k nc4`.",
    b"\x0e\x03\x13\x01": "is an HDF4 file, which is not read. Convert it with `h4toh5`.",
    b"\x1f\x8b": "is compressed with gzip. Unpack it with `gunzip`.",
}


def arrays_in(file: File, data_dir: Path, legacy: bool = False) -> Arrays:
    """The arrays of `file`. `legacy` reads as `data.reader=1` does."""
    path = file.on_disk(data_dir).absolute()
    with reading(file.name):
        try:
            arrays = _read_any_format(path, file.name, data_dir.absolute(), legacy)
            arrays = arrays if legacy else with_coordinates(arrays)
        except pickle.UnpicklingError:
            raise InputError(
                f"{file.name} holds pickled objects other than tensors, and loading those could run code. "
                "Save a tensor, or a dict of tensors, with torch.save."
            ) from None
    return {
        key: replace(array, name=f"{file.name}:{key}" if key else str(file.name))
        for key, array in arrays.items()
    }


def _read_any_format(path: Path, name: Path, data_dir: Path, legacy: bool) -> Arrays:
    if path.is_dir():
        return _read_zarr(path, name, [""])
    with path.open("rb") as stream:
        start = stream.read(32)
    if start.startswith(b"\x93NUMPY"):
        return _read_npy(path)
    if start.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            if roots := zarr_roots(archive):
                return _read_zarr(path, name, roots)
            is_torch = any(member.endswith("/data.pkl") for member in archive.namelist())
        check_archive(path)
        return _read_pt(path) if is_torch else _read_npz(path, name, data_dir)
    if start.startswith(b"\x80"):  # a pickle, as torch wrote before version 1.6
        return _read_whole_pt(path)
    if start.startswith((b"CDF\x01", b"CDF\x02")):
        return _read_netcdf3(path)
    if start.startswith(b"MATLAB 5.0"):
        return _read_matlab5(path)
    for signature, cause in _REFUSED.items():
        if start.startswith(signature):
            raise InputError(f"{name} {cause}")

    if h5py.is_hdf5(path):
        return read_hdf5(path, legacy)
    cause = f"no {_FORMATS} file" if start else "empty"
    raise InputError(f"{name} is {cause}. Save the data as {_FORMATS}.")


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


def _read_npy(path: Path) -> Arrays:
    """Memory-mapped."""
    with path.open("rb") as stream:
        layout = _npy_layout(stream, path.stat().st_size)
    return {"": Array(layout.shape, layout.dtype, partial(layout.read, path))}


def _read_npz(path: Path, name: Path, data_dir: Path) -> Arrays:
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


def _read_pt(path: Path) -> Arrays:
    """The tensors that `torch.save` wrote, memory-mapped if they are stored as plain bytes."""
    with zipfile.ZipFile(path) as archive:
        packed = any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist())
        orders = {archive.read(name).decode() for name in archive.namelist() if name.endswith("/byteorder")}
    if packed or (orders or {"little"}) != {sys.byteorder}:
        return _read_whole_pt(path)
    # torch's own mmap=True asks for a private, writable map, which Linux refuses beyond its memory.
    # This is its documented way to learn where the storages lie.
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode(), path.open("rb") as stream:
        content = torch.load(stream, "cpu", weights_only=True)
    if any(tensor.is_neg() for _, tensor in _tensors(content)):  # such a view stores the opposite numbers
        return _read_whole_pt(path)
    arrays = {}
    for key, tensor in _tensors(content):
        width, bfloat16 = tensor.element_size(), tensor.dtype == torch.bfloat16
        dtype = np.dtype(np.uint16) if bfloat16 else torch.empty(0, dtype=tensor.dtype).numpy().dtype
        offset = tensor.untyped_storage()._checkpoint_offset + width * tensor.storage_offset()
        strides = tuple(width * stride for stride in tensor.stride())
        layout = _Layout(offset, tuple(tensor.shape), strides, dtype, bfloat16)
        arrays[key] = Array(layout.shape, dtype, partial(layout.read, path))
    return arrays


def _read_whole_pt(path: Path) -> Arrays:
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


def _read_matlab5(path: Path) -> Arrays:
    """MATLAB up to version 7, read whole. Struct fields and cell indices are joined to keys by `/`."""
    from scipy.io import loadmat

    check_fits(path.stat().st_size, f"Reading {path} at once", "Save it again with save(..., '-v7.3').")
    with path.open("rb") as stream:
        variables = loadmat(stream)
    return {
        key: Array(values.shape, values.dtype, values.__getitem__)
        for name, content in variables.items()
        if not name.startswith("__")
        for key, values in _matlab5_arrays(name, content)
    }


def _matlab5_arrays(key: str, content: object) -> Iterator[tuple[str, NDArray[Any]]]:
    if not isinstance(content, np.ndarray):  # a sparse matrix
        return
    if content.dtype.names:
        for (i, record), field in product(enumerate(content.ravel("F")), content.dtype.names):
            parent = f"{key}/{i}" if content.size > 1 else key
            yield from _matlab5_arrays(f"{parent}/{field}", record[field])
    elif content.dtype.hasobject:
        for i, cell in enumerate(content.ravel("F")):
            yield from _matlab5_arrays(f"{key}/{i}", cell)
    else:
        yield key, content


def _read_netcdf3(path: Path) -> Arrays:
    """Classic and 64-bit-offset netCDF. netCDF-4 files are HDF5."""
    with _open_netcdf3(path) as dataset:
        variables, arrays = dataset.variables, {}
        axes = {
            name: named_axis(name, variables[name].attrs, variables[name].values)
            if name in variables
            else named_axis(name)
            for name in dataset.sizes
        }
        for key, variable in variables.items():
            fetch, own = partial(_fetch_netcdf3, path, key), tuple(axes[name] for name in variable.dims)
            array = Array(variable.shape, variable.dtype, fetch, axes=own, is_coordinate=key in axes)
            arrays[key] = decoded(array, variable.attrs, netcdf_fills(variable.dtype, variable.attrs))
        return arrays


def _open_netcdf3(path: Path) -> Any:
    import xarray

    # SciPy refuses a truncated file, for whose lost end the netCDF library gives zeros.
    return xarray.open_dataset(path, engine="scipy", decode_cf=False, cache=False)


def _fetch_netcdf3(path: Path, key: str, index: Index) -> NDArray[Any]:
    with _open_netcdf3(path) as dataset:
        return dataset.variables[key][index].values


def _read_zarr(path: Path, name: Path, roots: list[str]) -> Arrays:
    """The arrays of the Zarr 2 or 3 store at `path`, or in the one folder `roots` of that zip."""
    if len(roots) > 1:
        raise InputError(f"{name} holds {len(roots)} Zarr stores. Unpack it, and name the folder.")
    try:
        import zarr
        from zarr.errors import UnknownCodecError
    except ImportError:
        raise InputError(f"{name} is a Zarr store. Install its library: pip install 'zarr>=3.1'.") from None
    with _open_zarr(path) as store:
        try:
            top = zarr.open(store, mode="r", path=roots[0])
            if isinstance(top, zarr.Group):
                # Without the consolidated metadata, which is not kept up when an array grows.
                top = zarr.open_group(store, mode="r", path=roots[0], use_consolidated=False)
            members = top.members(max_depth=None) if isinstance(top, zarr.Group) else [("", top)]
        except ValueError as error:
            if not isinstance(error, UnknownCodecError) and "codec not available" not in str(error):
                raise
            raise InputError(
                f"{name} needs a compression filter that is not installed ({error}). "
                "Install the package that has this codec, or save the data again with Zarr's default."
            ) from None
        stored = {key: one for key, one in sorted(members, key=lambda m: m[0]) if isinstance(one, zarr.Array)}
        arrays: Arrays = {}
        axes: dict[str, Axis] = {}
        for key, one in stored.items():
            group, attributes = key[: key.rfind("/") + 1], _zarr_attributes(one)
            names = getattr(one.metadata, "dimension_names", None) or attributes.get("_ARRAY_DIMENSIONS", ())
            keys = [group + (dimension or "") for dimension in names]
            for own in set(keys) - axes.keys():
                scale = stored.get(own) if own else None
                described = () if scale is None or scale.ndim != 1 else (_zarr_attributes(scale), scale[:])
                axis = named_axis(own.removeprefix(group), *described)
                axes[own] = replace(axis, size=len(described[1])) if described else axis
            fetch = partial(_fetch_zarr, path, one.path)
            array = Array(one.shape, one.dtype, fetch, axes=tuple(axes[own] for own in keys))
            arrays[key] = decoded(array, attributes, _zarr_fills(one, attributes))
    return arrays | {key: replace(arrays[key], is_coordinate=True) for key in axes.keys() & arrays.keys()}


def _open_zarr(path: Path) -> Any:
    from zarr.storage import LocalStore, ZipStore

    return LocalStore(path, read_only=True) if path.is_dir() else ZipStore(path, mode="r")


def _zarr_attributes(array: Any) -> dict[str, Any]:
    attributes = dict(array.attrs)
    fill = attributes.get("_FillValue")
    if isinstance(fill, str) and len(fill) == 12 and fill.endswith("="):  # xarray's form of a float in JSON
        (attributes["_FillValue"],) = struct.unpack("<d", base64.b64decode(fill))
    return attributes


def _zarr_fills(array: Any, attributes: dict[str, Any]) -> list[Any]:
    """Zarr's default is zero, which is also data. But version 2 keeps a packed array's `_FillValue` here."""
    if array.dtype.kind not in "fiu" or array.fill_value is None:
        return []
    is_declared = array.metadata.zarr_format == 2 and any(key in attributes for key in PACKING)
    return [array.fill_value] if array.fill_value or is_declared else []


def _fetch_zarr(path: Path, key: str, index: Index) -> NDArray[Any]:
    import zarr

    with _open_zarr(path) as store:
        array = zarr.open_array(store, path=key, mode="r")
        values, fill = np.asarray(array[index]), array.fill_value or 0
        may_be_absent = array.size > 1 and values.dtype.kind in "fiub"  # a time of 0 is stored as no chunk
        if may_be_absent and (np.isnan(values) if np.isnan(fill) else values == fill).any():
            # Zarr fills in an absent chunk, even within a shard. Only that changes with the fill value.
            other = array.dtype.type(not fill)
            again = zarr.Array(zarr.AsyncArray(replace(array.metadata, fill_value=other), array.store_path))
            if not np.array_equal(again[index], values, equal_nan=True):
                raise Unreadable(
                    f"is missing a chunk, which would read as its fill value {fill}. Restore it. If its "
                    "writer left it out for holding nothing else, save it with write_empty_chunks=True."
                )
        return values
