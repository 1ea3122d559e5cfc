"""Zarr stores of versions 2 and 3, as folders or zips."""

import base64
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.errors import UnknownCodecError
from zarr.storage import LocalStore, ZipStore

from equidyn.data.files._array import Array, Arrays, Axis, Index, Unreadable
from equidyn.data.files._conventions import PACKING, coordinates_named_by, decoded, named_axis
from equidyn.errors import InputError


def in_zarr(path: Path, name: Path, root: str = "") -> Arrays:
    """The arrays of the store at `path`, or in the folder `root` of that zip."""
    with _store(path) as store:
        try:
            top = zarr.open(store, mode="r", path=root)
            if isinstance(top, zarr.Group):
                # Without the consolidated metadata, which is not kept up when an array grows.
                top = zarr.open_group(store, mode="r", path=root, use_consolidated=False)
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
        grid: set[str] = set()
        for key, one in stored.items():
            group, attributes = key[: key.rfind("/") + 1], _attributes(one)
            names = getattr(one.metadata, "dimension_names", None) or attributes.get("_ARRAY_DIMENSIONS", ())
            keys = [group + (dimension or "") for dimension in names]
            for own in set(keys) - axes.keys():
                scale = stored.get(own) if own else None
                described = () if scale is None or scale.ndim != 1 else (_attributes(scale), scale[:])
                axes[own] = named_axis(own.removeprefix(group), *described)
            grid |= {*keys, *(group + other for other in coordinates_named_by(attributes))}
            array = Array(
                one.shape, one.dtype, partial(_fetch, path, one.path), axes=tuple(axes[own] for own in keys)
            )
            arrays[key] = decoded(array, attributes, _fills(one, attributes))
    return arrays | {key: replace(arrays[key], is_coordinate=True) for key in grid & arrays.keys()}


@contextmanager
def _store(path: Path) -> Iterator[Any]:
    with LocalStore(path, read_only=True) if path.is_dir() else ZipStore(path, mode="r") as store:
        yield store


def _attributes(array: Any) -> dict[str, Any]:
    attributes = dict(array.attrs)
    fill = attributes.get("_FillValue")
    if isinstance(fill, str) and len(fill) == 12 and fill.endswith("="):  # xarray's form of a float in JSON
        (attributes["_FillValue"],) = struct.unpack("<d", base64.b64decode(fill))
    return attributes


def _fills(array: Any, attributes: dict[str, Any]) -> list[Any]:
    """Zarr's default is zero, which is also data. But version 2 keeps a packed array's `_FillValue` here."""
    if array.dtype.kind not in "fiu" or array.fill_value is None:
        return []
    is_declared = array.metadata.zarr_format == 2 and any(key in attributes for key in PACKING)
    return [array.fill_value] if array.fill_value or is_declared else []


def _fetch(path: Path, key: str, index: Index) -> NDArray[Any]:
    with _store(path) as store:
        array = zarr.open_array(store, path=key, mode="r")
        values, fill = np.asarray(array[index]), array.fill_value or 0
        if (np.isnan(values) if np.isnan(fill) else values == fill).any():
            # Zarr fills in an absent chunk, even within a shard. Only that changes with the fill value.
            other = array.dtype.type(not fill)
            again = zarr.Array(zarr.AsyncArray(replace(array.metadata, fill_value=other), array.store_path))
            if not np.array_equal(again[index], values, equal_nan=True):
                raise Unreadable(
                    f"is missing a chunk, which would read as its fill value {fill}. Restore it. If its "
                    "writer left it out for holding nothing else, save it with write_empty_chunks=True."
                )
        return values
