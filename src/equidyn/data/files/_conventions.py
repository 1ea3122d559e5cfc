"""What the attributes of netCDF, HDF5 and Zarr arrays say, by the CF conventions (cfconventions.org).

xarray decodes the values. It is told here of the fill values that it would not know by itself.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from equidyn.data.files._arrays import Array, Arrays, Axis, Index, Unreadable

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


_WELL_FIELD = re.compile(r"t([012])_fields/[^/]+")
_SEED = re.compile(r"(\d+)/data")


def with_benchmark_axes(file: Any, arrays: Arrays) -> Arrays:
    """The `arrays` of the open HDF5 `file`, with their axes named if it has one of these layouts."""
    if "dimensions" in file and "spatial_dims" in getattr(file.get("dimensions"), "attrs", ()):
        return _well(file, arrays)
    described = {key: _pdebench_order(key, arrays) for key in arrays}
    return arrays | {
        key: replace(arrays[key], axes=tuple(Axis(letter, letter) for letter in order))
        for key, order in described.items()
        if order and not any(axis.letter for axis in arrays[key].axes)
    }


def evident_keys(arrays: Arrays, inputs: Sequence[str]) -> list[str] | None:
    """The keys of the fields `inputs` in a benchmark's file, if it has just one field of each such kind."""
    named = [key for key, array in arrays.items() if any(axis.letter == "t" for axis in array.axes)]
    if any(_SEED.fullmatch(key) for key in named):
        return ["*/data"]
    is_incompressible = _is_incompressible(arrays)
    fields = {
        "vector": [[key] for key in named if key.startswith("t1_fields/")],
        "scalar": [[key] for key in named if key.startswith("t0_fields/")],
    }
    if "x-coordinate" in arrays and "Vx" in named:
        fields["vector"].append([key for key in ("Vx", "Vy", "Vz") if key in named])
        fields["scalar"] += [[key] for key in ("density", "pressure") if key in named]
    elif is_incompressible:
        fields = {"vector": [["velocity"]], "scalar": [[key] for key in named if key == "particles"]}
    if all(len(fields[kind]) == inputs.count(kind) == 1 for kind in inputs):
        return [key for kind in inputs for key in fields[kind][0]]
    return None


def _well(file: Any, arrays: Arrays) -> Arrays:
    """Fields are `[simulation, time, *spatial_dims]`, less the axes that they do not vary along.

    Vectors add an axis, whose components are in the order of `spatial_dims`.
    """
    names = [text(name) for name in np.ravel(file["dimensions"].attrs["spatial_dims"])]
    letters = [named_axis(name).letter for name in names]
    if len(set(letters) & {*"xyz"}) < len(names):
        letters = [*"xyz"[: len(names)]]
    if (grid := text(file.attrs.get("grid_type", "cartesian"))) != "cartesian":
        warnings.warn(
            f"{file.filename} has a {grid} grid, so turning the arrays does not turn the flow.", stacklevel=1
        )

    def axis(name: str, letter: str) -> Axis:
        points = arrays.get(f"dimensions/{name}")
        is_shared = points is not None and len(points.shape) == 1
        return Axis(name, letter, file["dimensions"][name][()].astype(np.float64) if is_shared else None)

    space, found = list(map(axis, names, letters)), {}
    for key, array in arrays.items():
        if not (field := _WELL_FIELD.fullmatch(key)) or array.broken_link:
            found[key] = replace(array, is_coordinate=True)
            continue
        attributes, rank = file[key].attrs, int(field[1])
        varies = np.broadcast_to(attributes.get("dim_varying", True), len(space))
        axes = [Axis("simulation", "n")] if attributes.get("sample_varying", True) else []
        axes += [axis("time", "t")] if attributes.get("time_varying", True) else []
        axes += [one for one, is_there in zip(space, varies, strict=True) if is_there]
        axes += [Axis("component", "c")] if rank else []
        if rank == 1 and letters != sorted(letters):
            array = replace(array, fetch=_Components(array.fetch, np.argsort(letters)))
        if rank == 2:
            array = replace(array, fetch=_refuse_tensor)
        found[key] = replace(array, axes=tuple(axes)) if len(axes) == len(array.shape) else array
    return found


@dataclass(frozen=True)
class _Components:
    """Puts the last axis in the order `order`."""

    fetch: Callable[[Index], NDArray[Any]]
    order: NDArray[Any]

    def __call__(self, index: Index) -> NDArray[Any]:
        return self.fetch((*index[:-1], slice(None)))[..., self.order[index[-1]]]


def _refuse_tensor(index: Index) -> NDArray[Any]:
    raise Unreadable("is a tensor field, which turns unlike scalars and vectors. Leave it out of data.key.")


def _pdebench_order(key: str, arrays: Arrays) -> str | None:
    shape = arrays[key].shape
    if seed := _SEED.fullmatch(key):  # shallow water and diffusion-reaction: a group for each simulation
        space, sizes = _grid(arrays, seed[1] + "/grid/{}")
        if len(space) > 1 and shape[1:-1] == sizes:
            return f"t{space}c"
        # The diffusion-reaction solver writes y first, which shows only where the sides differ.
        return f"t{space[::-1]}c" if len(space) > 1 and shape[1:-1] == sizes[::-1] else None
    space, sizes = _grid(arrays, "{}-coordinate")  # compressible flow and Darcy flow
    if len(space) > 1 and shape[-len(space) :] == sizes:
        return {1: "n" + space, 2: "nt" + space}.get(len(shape) - len(space))
    if _is_incompressible(arrays):
        return {("velocity", 5): "ntxyc", ("particles", 5): "ntxyc", ("force", 4): "nxyc"}.get(
            (key, len(shape))
        )
    return None


def _grid(arrays: Arrays, pattern: str) -> tuple[str, tuple[int, ...]]:
    """The letters that have coordinates under the key `pattern`, and their numbers of points."""
    found: dict[str, Array] = {x: arrays[pattern.format(x)] for x in "xyz" if pattern.format(x) in arrays}
    return "".join(found), tuple(size for array in found.values() for size in array.shape)


def _is_incompressible(arrays: Arrays) -> bool:
    """Whether this is a file of PDEBench's incompressible flow, which has no coordinates in space."""
    if not {"velocity", "t"} <= arrays.keys() or arrays.keys().isdisjoint({"particles", "force"}):
        return False
    return len(shape := arrays["velocity"].shape) == 5 and shape[:2] == arrays["t"].shape and shape[4] == 2
