"""Classic and 64-bit-offset netCDF files. netCDF-4 files are HDF5."""

from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from equidyn.data.files._array import Array, Arrays, Index
from equidyn.data.files._conventions import coordinates_named_by, decoded, named_axis, netcdf_fills


def in_netcdf3(path: Path) -> Arrays:
    with _open(path) as dataset:
        variables, arrays = dataset.variables, {}
        axes = {
            name: named_axis(name, variables[name].attrs, variables[name].values)
            if name in variables
            else named_axis(name)
            for name in dataset.sizes
        }
        grid = {name for variable in variables.values() for name in coordinates_named_by(variable.attrs)}
        for key, variable in variables.items():
            array = Array(
                variable.shape,
                variable.dtype,
                partial(_fetch, path, key),
                axes=tuple(axes[name] for name in variable.dims),
                is_coordinate=key in grid or key in axes,
            )
            arrays[key] = decoded(array, variable.attrs, netcdf_fills(variable.dtype, variable.attrs))
        return arrays


def _open(path: Path) -> Any:
    import xarray

    # SciPy refuses a truncated file, for whose lost end the netCDF library gives zeros.
    return xarray.open_dataset(path, engine="scipy", decode_cf=False, cache=False)


def _fetch(path: Path, key: str, index: Index) -> NDArray[Any]:
    with _open(path) as dataset:
        return dataset.variables[key][index].values
