"""The HDF5 layouts of two collections of simulations, whose arrays do not name their own axes.

The Well: github.com/PolymathicAI/the_well, docs/data_format.md.
PDEBench: github.com/pdebench/PDEBench, by the writers in pdebench/data_gen.
"""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from equidyn.data.files._array import Array, Arrays, Axis, Index, Unreadable
from equidyn.data.files._conventions import named_axis, text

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
