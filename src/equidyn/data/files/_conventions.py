"""What the attributes of netCDF, HDF5 and Zarr arrays say, by the CF conventions (cfconventions.org).

xarray decodes the values. It is told here of the fill values that it would not know by itself.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from equidyn.data.files._array import Array, Axis, Index

PACKING = ("scale_factor", "add_offset")

# What netCDF writes where no value was given. Bytes are left out, since any of their values may be data.
NETCDF_FILLS = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}

_WORDS = {
    "n": "n sample simulation sim run trajectory traj member ensemble realization realisation batch example",
    "t": "t nt time timestep step frame snapshot date",
    "c": "c nc channel component comp variable var field vector",
    "z": "z nz zc zt depth height altitude level lev plev",
    "y": "y ny yc yt lat latitude rlat north",
    "x": "x nx xc xt width lon longitude rlon east",
}
_LETTERS = {word: letter for letter, words in _WORDS.items() for word in words.split()}


def text(value: object) -> str:
    """An attribute as text, whether it was stored as a string, as bytes or as an array of one of them."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def named_axis(name: str, attributes: Mapping[str, Any] | None = None, points: Any = None) -> Axis:
    """The axis `name`, whose coordinate variable has these `attributes` and the stored values `points`.

    >>> [named_axis(name).letter for name in ("Time", "n_x", "south_north", "samples", "dim_0")]
    ['t', 'x', 'y', 'n', '']
    """
    attributes = attributes or {}
    declared, units = (text(attributes.get(key, "")).lower() for key in ("axis", "units"))
    if declared in ("t", "z", "y", "x"):
        letter = declared
    elif " since " in units:
        letter = "t"
    else:
        letter = _letter(name) or _letter(text(attributes.get("standard_name", "")))
        if not letter and units.startswith("degree"):
            letter = _letter(units)
    if points is not None and points.ndim == 1 and points.dtype.kind in "OSUT":
        return Axis(name, letter, labels=tuple(map(text, points)))
    if points is None or points.ndim != 1 or points.dtype.kind not in "fiu":
        return Axis(name, letter)
    coordinates = decoded(Array(points.shape, points.dtype, points.__getitem__), attributes)
    return Axis(name, letter, coordinates.fetch((slice(None),)).astype(np.float64))


def _letter(name: str) -> str:
    words = re.findall("[a-z]+", name.lower())
    if len(words) > 1 and words[0] == "n":  # a count, as in n_steps
        words = words[1:]
    letters = {_LETTERS.get(word) or _LETTERS.get(word.removesuffix("s"), "") for word in words} - {""}
    return letters.pop() if len(letters) == 1 else ""


def coordinates_named_by(attributes: Mapping[str, Any]) -> list[str]:
    """The variables that, by these attributes of another, describe its grid."""
    return [name for key in ("coordinates", "bounds") for name in text(attributes.get(key, "")).split()]


def declared_fills(attributes: Mapping[str, Any]) -> list[Any]:
    return [value for key in ("_FillValue", "missing_value") for value in np.ravel(attributes.get(key, []))]


def netcdf_fills(dtype: np.dtype[Any], attributes: Mapping[str, Any]) -> list[float]:
    """netCDF's default fill value, where it applies. Read as unsigned, it would lie amid the data."""
    if "_FillValue" in attributes or _is_unsigned(attributes) or dtype.str[1:] not in NETCDF_FILLS:
        return []
    return [NETCDF_FILLS[dtype.str[1:]]]


def decoded(array: Array, attributes: Mapping[str, Any], fills: Iterable[Any] = ()) -> Array:
    """`array` with its signedness, scale and offset applied, and NaN for its declared and other `fills`."""
    if array.dtype is None or array.dtype.kind not in "fiu":
        return array
    dtype = array.dtype.newbyteorder("=")
    # As float64, or xarray would unpack in float32, before anyone could tell what that loses.
    encoding: dict[str, Any] = {
        key: np.float64(np.ravel(attributes[key])[0]) for key in PACKING if key in attributes
    }
    meant = dtype
    if "_Unsigned" in attributes and dtype.kind in "iu":
        encoding["_Unsigned"] = "true" if _is_unsigned(attributes) else "false"
        meant = np.dtype(f"{'u' if _is_unsigned(attributes) else 'i'}{dtype.itemsize}")
    if missing := _as_stored([*declared_fills(attributes), *fills], dtype, meant):
        encoding["missing_value"] = np.array(missing, meant)
    if not encoding:
        return array
    is_packed = any(key in encoding for key in PACKING)
    return replace(array, dtype=np.dtype("f8") if is_packed else meant, fetch=_Decoder(array.fetch, encoding))


def _is_unsigned(attributes: Mapping[str, Any]) -> bool:
    return text(attributes.get("_Unsigned", "")).lower() in ("true", "1")


def _as_stored(fills: Iterable[Any], dtype: np.dtype[Any], meant: np.dtype[Any]) -> list[Any]:
    """Writers give fill values in other types than the data's: 1e20 as a double, or 65535 as -1."""
    values = []
    for fill in fills:
        with suppress(ValueError, OverflowError, TypeError), np.errstate(over="ignore"):  # none of the type
            if dtype.kind == "f":
                if not np.isnan(value := dtype.type(float(fill))):
                    values.append(value)
            elif float(fill).is_integer() and any(
                np.iinfo(kind).min <= int(fill) <= np.iinfo(kind).max for kind in (dtype, meant)
            ):
                values.append(np.array(int(fill)).astype(meant))
    return values


@dataclass(frozen=True)
class _Decoder:
    fetch: Callable[[Index], NDArray[Any]]
    encoding: dict[str, Any]

    def __call__(self, index: Index) -> NDArray[Any]:
        import xarray

        stored = np.asarray(self.fetch(index))
        variable = xarray.Variable([f"axis_{i}" for i in range(stored.ndim)], stored, self.encoding)
        with warnings.catch_warnings(action="ignore", category=xarray.SerializationWarning):  # several fills
            dataset = xarray.decode_cf(xarray.Dataset({"array": variable}), decode_times=False)
            return dataset.variables["array"].values
