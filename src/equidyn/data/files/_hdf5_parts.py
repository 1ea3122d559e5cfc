"""The parts that an HDF5 data set is made of. For one that is missing, HDF5 gives zeros without a word."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from equidyn.data.files._conventions import PACKING

_DEEPEST = 16  # virtual data sets within each other


def missing_part(dataset: Any, depth: int = 0) -> str | None:
    """What `dataset` lacks and how to mend that, as words to follow its name; None if it is whole."""
    if not dataset.size or dataset.external:
        return None
    if dataset.is_virtual:
        return _missing_source(dataset, depth)
    if dataset.chunks is None:
        return None if dataset.id.get_storage_size() else "is missing its values, which were never written."
    chunks = math.prod(-(-size // side) for size, side in zip(dataset.shape, dataset.chunks, strict=True))
    if (unwritten := chunks - dataset.id.get_num_chunks()) > 0:
        return (
            f"is truncated or damaged ({unwritten:,} of its chunks were never written). "
            "Write the missing part, or cut it off."
        )
    return None


def filters_of(dataset: Any) -> dict[int, bytes]:
    """The names of the filters that reading `dataset` needs, by their numbers."""
    plist = dataset.id.get_create_plist()
    filters = {number: name for number, *_, name in map(plist.get_filter, range(plist.get_nfilters()))}
    for source in sources_of(dataset):
        filters |= filters_of(source)
    return filters


def sources_of(dataset: Any) -> Iterator[Any]:
    """The data sets that a whole virtual `dataset` is made of, each open until the next is asked for."""
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        if path := _locate(source.file_name, dataset):
            with h5py.File(path, "r") as file:
                if source.dset_name in file:
                    yield file[source.dset_name]


def _missing_source(dataset: Any, depth: int) -> str | None:
    if depth > _DEEPEST:
        return "is a virtual data set that is its own source. Map it to the real data."
    mapped = 0
    for source in dataset.virtual_sources():
        if _is_unlimited(source.vspace):  # HDF5 ends such a data set where its sources end
            mapped = dataset.size
            continue
        mapped += source.vspace.get_select_npoints()
        name = f"is a virtual data set whose source {source.file_name}:{source.dset_name}"
        if (path := _locate(source.file_name, dataset)) is None:
            return f"{name} is missing. Put that file in its place, seen from this one."
        with h5py.File(path, "r") as file:
            if not isinstance(part := file.get(source.dset_name), h5py.Dataset):
                return f"{name} is missing from its file. Restore it."
            if _is_too_small(part, source):
                return f"{name} is missing a part: its shape is only {part.shape}. Restore it."
            if unheeded := [key for key in (*PACKING, "_Unsigned") if _differs(key, part, dataset)]:
                return (
                    f"{name} has a {unheeded[0]} of its own, which HDF5 drops. Read the sources themselves."
                )
            if missing := missing_part(part, depth + 1):
                return f"{name} {missing}"
    if mapped < dataset.size:
        return (
            f"is a virtual data set, and a source is missing for {dataset.size - mapped:,} of its values. "
            "Map all of it, or make it smaller."
        )
    return None


def _is_unlimited(space: Any) -> bool:
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    _, _, count, block = space.get_regular_hyperslab()
    return h5py.h5s.UNLIMITED in (*count, *block)


def _is_too_small(part: Any, source: Any) -> bool:
    if source.src_space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return part.size < source.vspace.get_select_npoints()
    _, last = source.src_space.get_select_bounds()
    return any(at >= size for at, size in zip(last, part.shape, strict=False))


def _differs(key: str, part: Any, whole: Any) -> bool:
    return key in part.attrs and bool(part.attrs[key] != whole.attrs.get(key))


def _locate(name: str, dataset: Any) -> Path | None:
    """Where HDF5 looks for a source file, in its order."""
    own = Path(dataset.file.filename)
    if name == ".":
        return own
    path = Path(name.replace("%%", "%"))
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(own.parent)).split(os.pathsep)
    folders = [*map(Path, filter(None, prefixes)), own.parent, Path(), own.resolve().parent]
    places = [path, *(f / path.name for f in folders)] if path.is_absolute() else [f / path for f in folders]
    return next((place for place in places if place.is_file()), None)
