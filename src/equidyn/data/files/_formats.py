"""Telling a file's format by its content. Each format's library is imported when a file needs it."""

import pickle
import zipfile
from dataclasses import replace
from pathlib import Path

from equidyn.data.files._array import Arrays
from equidyn.data.files._finding import File, reading, zarr_roots
from equidyn.data.files._matlab import in_matlab5
from equidyn.data.files._netcdf3 import in_netcdf3
from equidyn.data.files._numpy import in_npy, in_npz
from equidyn.data.files._torch import in_pt, in_whole_pt
from equidyn.errors import InputError
from equidyn.files import check_archive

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
            arrays = _in_any_format(path, file.name, data_dir.absolute(), legacy)
        except pickle.UnpicklingError:
            raise InputError(
                f"{file.name} holds pickled objects other than tensors, and loading those could run code. "
                "Save a tensor, or a dict of tensors, with torch.save."
            ) from None
    return {
        key: replace(array, name=f"{file.name}:{key}" if key else str(file.name))
        for key, array in arrays.items()
    }


def _in_any_format(path: Path, name: Path, data_dir: Path, legacy: bool) -> Arrays:
    if path.is_dir():
        return _in_zarr(path, name, [""])
    with path.open("rb") as stream:
        start = stream.read(32)
    if start.startswith(b"\x93NUMPY"):
        return in_npy(path)
    if start.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            if roots := zarr_roots(archive):
                return _in_zarr(path, name, roots)
            is_torch = any(member.endswith("/data.pkl") for member in archive.namelist())
        check_archive(path)
        return in_pt(path) if is_torch else in_npz(path, name, data_dir)
    if start.startswith(b"\x80"):  # a pickle, as torch wrote before version 1.6
        return in_whole_pt(path)
    if start.startswith((b"CDF\x01", b"CDF\x02")):
        return in_netcdf3(path)
    if start.startswith(b"MATLAB 5.0"):
        return in_matlab5(path)
    for signature, cause in _REFUSED.items():
        if start.startswith(signature):
            raise InputError(f"{name} {cause}")

    from equidyn.data.files._hdf5 import in_hdf5, is_hdf5

    if is_hdf5(path):
        return in_hdf5(path, legacy)
    cause = f"no {_FORMATS} file" if start else "empty"
    raise InputError(f"{name} is {cause}. Save the data as {_FORMATS}.")


def _in_zarr(path: Path, name: Path, roots: list[str]) -> Arrays:
    if len(roots) > 1:
        raise InputError(f"{name} holds {len(roots)} Zarr stores. Unpack it, and name the folder.")
    try:
        from equidyn.data.files._zarr import in_zarr
    except ImportError:
        raise InputError(f"{name} is a Zarr store. Install its library: pip install 'zarr>=3.1'.") from None
    return in_zarr(path, name, roots[0])
