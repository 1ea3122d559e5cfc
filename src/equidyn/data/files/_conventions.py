"""What a file says of its arrays: by the CF conventions, or by the layout of a known benchmark.

CF attributes (cfconventions.org) name the axes and give coordinates, packing and fill values in netCDF, HDF5
and Zarr files. xarray decodes the values. Two collections of simulations have layouts of their own:

- The Well: github.com/PolymathicAI/the_well, docs/data_format.md.
- PDEBench: github.com/pdebench/PDEBench, by the writers in pdebench/data_gen.
"""

import math
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from equidyn.data.files._arrays import Array, Arrays, Axis, Fetch, Index, Unreadable

PACKING = ("scale_factor", "add_offset")
_MEANING = ("axis", "units", "calendar", "standard_name")
CF_ATTRIBUTES = (*PACKING, *_MEANING, "_Unsigned", "_FillValue", "missing_value", "coordinates", "bounds")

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
_SPATIAL_PREFIX = re.compile(r"(?!xy|xz|yx|yz|zy|year|yr|zon|latent)n?([xyz]|lon|lat)")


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
    if points is not None and points.ndim == 2 and points.dtype == "S1":  # netCDF-3 has no strings
        points = np.array([row.tobytes().strip(b"\0 ") for row in points])
    if points is None or points.ndim != 1:
        return Axis(name, letter)
    if points.dtype.kind not in "fiu":
        return Axis(name, letter, labels=tuple(map(text, points)) if points.dtype.kind in "OSUT" else ())
    values = decoded(Array(points.shape, points.dtype, points.__getitem__), attributes).fetch((slice(None),))
    units, calendar = (text(attributes.get(key, "")) for key in ("units", "calendar"))
    return Axis(name, letter, values.astype(np.float64), units=(units, calendar))


def _letter(name: str) -> str:
    words = re.findall("[a-z]+", name.lower())
    if len(words) > 1 and words[0] == "n":  # a count, as in n_steps
        words = words[1:]
    letters = {_LETTERS.get(word) or _LETTERS.get(word.removesuffix("s"), "") for word in words} - {""}
    return letters.pop() if len(letters) == 1 else ""


def with_coordinates(arrays: Arrays) -> Arrays:
    """`arrays`, with what the file's other variables say of each: auxiliary and scalar coordinates.

    Arrays that are shorter than one of their dimensions become unreadable.
    """

    def siblings(key: str, names: Iterable[str]) -> list[str]:
        return [other for name in names if (other := key[: key.rfind("/") + 1] + name) in arrays]

    def named_by(key: str, attribute: str) -> list[str]:
        return siblings(key, text(arrays[key].attributes.get(attribute, "")).split())

    @cache
    def coordinate(key: str) -> tuple[str | None, Axis]:
        return _auxiliary_coordinate(key.rpartition("/")[2], arrays[key])

    grid = {other for key in arrays for name in ("coordinates", "bounds") for other in named_by(key, name)}
    described = {}
    for key, array in arrays.items():
        if array.is_coordinate or key in grid or len(array.shape) < 2:
            described[key] = replace(array, is_coordinate=array.is_coordinate or key in grid)
            continue
        keys = named_by(key, "coordinates")
        keys += [other for other in siblings(key, ("time", "t")) if math.prod(arrays[other].shape) == 1]
        # A weather forecast has several times, of which the one that it is valid at has this standard name.
        keys.sort(key=lambda other: text(arrays[other].attributes.get("standard_name")) != "time")
        axes, time = list(array.axes), None
        for dimension, auxiliary in map(coordinate, keys):
            if dimension is None and auxiliary.letter == "t" and auxiliary.points is not None:
                time = time or auxiliary
            axes = [_merged(axis, auxiliary) if axis.name == dimension else axis for axis in axes]
        for axis, size in zip(axes, array.shape, strict=False):
            if size < axis.size:
                cause = f"is missing a part: only {size} of the {axis.size} records along {axis.name} were"
                array = replace(array, fetch=partial(refuse, f"{cause} written. Add the rest."))
        described[key] = replace(array, axes=_with_spatial_letters(axes), time=time)
    return described


def refuse(cause: str, index: Index) -> NDArray[Any]:
    """The `fetch` of an array that cannot be read."""
    raise Unreadable(cause)


def _auxiliary_coordinate(name: str, array: Array) -> tuple[str | None, Axis]:
    """The one dimension along which a coordinate varies, or None for a scalar; and its values as an axis."""
    attributes = {key: value for key, value in array.attributes.items() if key in _MEANING}
    dimensions, rank = [axis.name for axis in array.axes], len(array.shape)
    if array.broken_link or (not array.is_real and not dimensions):
        return None, Axis()
    with suppress(Unreadable):
        if array.dtype == "S1" and rank == 2:
            return dimensions[0], named_axis(name, attributes, array.fetch((slice(None),) * 2))
        if array.is_real and math.prod(array.shape) == 1:
            return None, named_axis(name, attributes, np.ravel(array.fetch((slice(None),) * rank)))
        # The lines through one corner tell a mesh, as from meshgrid, from a curvilinear grid.
        lines = {
            dimension: array.fetch(tuple(slice(None) if j == i else 0 for j in range(rank)))
            for i, dimension in enumerate(dimensions if all(array.shape) else ())
        }
        varying = [dimension for dimension, line in lines.items() if dimension and (line != line[0]).any()]
        if len(varying) == 1:
            return varying[0], named_axis(name, attributes, lines[varying[0]])
    return None, Axis()


def _merged(axis: Axis, auxiliary: Axis) -> Axis:
    """`axis`, completed by an auxiliary coordinate. Its own coordinates win, unless they are mere indices."""
    if auxiliary.labels:
        return replace(axis, labels=axis.labels or auxiliary.labels)
    if not auxiliary.letter or axis.letter not in ("", auxiliary.letter):
        return axis
    points = axis.points
    is_index = points is None or (not any(axis.units) and points[0] in (0, 1) and all(np.diff(points) == 1))
    return replace(auxiliary if is_index else axis, name=axis.name, letter=auxiliary.letter, size=axis.size)


def _with_spatial_letters(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """Recognise spatial axes whose names tell their direction only as a set: xF and yC, posx and posy."""
    names, letters = [axis.name.lower() for axis in axes], [axis.letter for axis in axes]
    guesses = ["" if (hit := _SPATIAL_PREFIX.match(name)) is None else _LETTERS[hit[1]] for name in names]
    for family in direction_families(names, ("x y z", "x1 x2 x3", "x0 x1 x2")):
        for direction, i in family.items() if 0 in family else ():
            guesses[i] = "xyz"[direction]
    taken = {letter for letter in letters if letters.count(letter) == 1} - {""}
    for i, guess in enumerate(guesses):
        if guess and taken.isdisjoint({guess, letters[i]}):
            letters[i] = guess
    if len({*letters} & {*"xyz"}) < 2:
        return tuple(axes)
    return tuple(replace(axis, letter=letter) for axis, letter in zip(axes, letters, strict=True))


def direction_families(names: Sequence[str], spellings: Iterable[str]) -> list[dict[int, int]]:
    """The sets of `names` that differ only in a direction, each as {direction: index in `names`}.

    Each of `spellings` lists the words for the directions 0, 1 and 2.

    >>> direction_families(["p", "vel_y", "vel_x"], ["x y z"])
    [{0: 2, 1: 1}]
    """
    families: dict[tuple[str, str, str], dict[int, int]] = {}
    for spelling in spellings:
        for (direction, word), (i, name) in product(enumerate(spelling.split()), enumerate(names)):
            for hit in re.finditer(word, name := name.lower()):
                families.setdefault((name[: hit.start()], spelling, name[hit.end() :]), {})[direction] = i
    return [family for family in families.values() if len(family) > 1]


def times_of(axes: Sequence[Axis]) -> NDArray[np.float64]:
    """The points of time `axes` in a row: as stored if they share their units, and else in days.

    Raises:
        ValueError, TypeError: If the units are not all dates, or all durations.
    """
    if len({axis.units for axis in axes}) == 1:
        return np.concatenate([np.ravel(axis.points) for axis in axes])  # type: ignore[arg-type]
    import xarray

    dates = []
    for axis in axes:  # xarray gives each file that it writes an origin and a unit of its own
        attributes = {"units": axis.units[0], "calendar": axis.units[1] or "standard"}
        variable = xarray.Variable("point", axis.points, attributes)
        dates += list(xarray.decode_cf(xarray.Dataset({"t": variable}), decode_timedelta=True)["t"].values)
    return np.array([np.timedelta64(date - dates[0]) / np.timedelta64(1, "D") for date in dates])


def declared_fills(attributes: Mapping[str, Any]) -> list[Any]:
    return [value for key in ("_FillValue", "missing_value") for value in np.ravel(attributes.get(key, []))]


def netcdf_fills(dtype: np.dtype[Any], attributes: Mapping[str, Any]) -> list[float]:
    """netCDF's default fill value, where it applies. Read as unsigned, it would lie amid the data."""
    if "_FillValue" in attributes or _is_unsigned(attributes) or dtype.str[1:] not in NETCDF_FILLS:
        return []
    return [NETCDF_FILLS[dtype.str[1:]]]


def decoded(array: Array, attributes: Mapping[str, Any], fills: Iterable[Any] = ()) -> Array:
    """`array` with its signedness, scale and offset applied, and NaN for its declared and other `fills`."""
    array = replace(array, attributes=attributes)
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
    dtype = np.dtype("f8") if any(key in encoding for key in PACKING) else meant
    return replace(array, dtype=dtype, fetch=partial(_fetch_decoded, array.fetch, encoding))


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


def _fetch_decoded(fetch: Fetch, encoding: dict[str, Any], index: Index) -> NDArray[Any]:
    import xarray

    stored = np.asarray(fetch(index))
    variable = xarray.Variable([f"axis_{i}" for i in range(stored.ndim)], stored, encoding)
    with warnings.catch_warnings(action="ignore", category=xarray.SerializationWarning):  # several fills
        return xarray.decode_cf(xarray.Dataset({"array": variable}), decode_times=False)["array"].values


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


def default_keys(arrays: Arrays, inputs: Sequence[str]) -> list[str] | None:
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
            f"{file.filename} has a {grid} grid, so rotating the arrays does not rotate the flow.",
            stacklevel=1,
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
            array = replace(array, fetch=partial(_fetch_reordered, array.fetch, np.argsort(letters)))
        if rank == 2:
            cause = "is a tensor field, which rotates unlike scalars and vectors. Leave it out of data.key."
            array = replace(array, fetch=partial(refuse, cause))
        found[key] = replace(array, axes=tuple(axes)) if len(axes) == len(array.shape) else array
    return found


def _fetch_reordered(fetch: Fetch, components: NDArray[Any], index: Index) -> NDArray[Any]:
    return fetch((*index[:-1], slice(None)))[..., components[index[-1]]]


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
        order = {"velocity": "ntxyc", "particles": "ntxyc", "force": "nxyc"}.get(key, "")
        return order if len(order) == len(shape) else None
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
