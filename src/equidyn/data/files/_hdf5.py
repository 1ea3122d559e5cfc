"""The reader of HDF5 files, among them those of netCDF-4 and MATLAB 7.3.

It follows links and virtual data sets, and refuses an array with a missing part, which HDF5 reads as zeros.
"""

import math
import os
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
from numpy.typing import NDArray

from equidyn.data.files._arrays import Array, Arrays, Axis, Index, Unreadable
from equidyn.data.files._conventions import (
    CF_ATTRIBUTES,
    NETCDF_FILLS,
    PACKING,
    declared_fills,
    decoded,
    named_axis,
    netcdf_fills,
    refuse,
    text,
    with_benchmark_axes,
)

_NO_COORDINATES = "This is a netCDF dimension but not a netCDF variable"
_FILTERS = {4: "SZIP", 307: "bzip2", 32001: "Blosc", 32004: "LZ4", 32008: "Bitshuffle", 32015: "Zstandard"}


def read_hdf5(path: Path, legacy: bool = False) -> Arrays:
    """With `legacy`, no link is followed, and only the scale and offset of an array are heeded."""
    with h5py.File(path, "r") as file:
        if legacy:
            return _legacy_arrays(path, file)
        arrays: Arrays = {}
        scales: dict[Hashable, Axis] = {}
        for key, item, is_linked in _walk(file, "", False, ()):
            if isinstance(item, str):
                arrays[key] = Array((), None, partial(_fetch, path, key), broken_link=item)
            elif "MATLAB_class" in item.attrs or _is_matlab(path, file):
                arrays.update(_matlab_arrays(path, key, item))
            else:
                attributes = _attributes(item)
                array = replace(
                    _stored(path, key, item),
                    axes=_axes(item, scales),
                    is_coordinate=item.is_scale,
                    identity=_identity(item),
                    is_linked=is_linked,
                )
                arrays[key] = decoded(array, attributes, [*_fills(item, attributes), *_source_fills(item)])
        return with_benchmark_axes(file, arrays)


def _walk(
    group: Any, prefix: str, is_linked: bool, above: tuple[Any, ...]
) -> Iterator[tuple[str, Any, bool]]:
    """Each key below `group`; its data set, or the target if it is a broken link; and whether it is linked.

    h5py's own `visit` passes over soft and external links.
    """
    above = (*above, _identity(group))
    for name in group:
        key, link = f"{prefix}{text(name)}", group.get(name, getlink=True)
        through_link = is_linked or not isinstance(link, h5py.HardLink)
        try:
            item = group[name]
        except (KeyError, OSError, RuntimeError):
            if isinstance(link, h5py.HardLink):
                raise
            yield key, f"{link.filename}:{link.path}" if hasattr(link, "filename") else link.path, True
            continue
        if isinstance(item, h5py.Group):
            if _identity(item) not in above and key not in ("#refs#", "#subsystem#"):  # MATLAB's own
                yield from _walk(item, f"{key}/", through_link, above)
        elif isinstance(item, h5py.Dataset) and item.shape is not None:
            yield key, item, through_link


def _identity(item: Any) -> Hashable:
    return Path(item.file.filename).resolve(), h5py.h5o.get_info(item.id).addr


def _attributes(dataset: Any, names: tuple[str, ...] = CF_ATTRIBUTES) -> dict[str, Any]:
    found = {name: dataset.attrs[name] for name in names if name in dataset.attrs}
    return {name: value for name, value in found.items() if not isinstance(value, h5py.Empty)}


def _stored(path: Path, key: str, dataset: Any) -> Array:
    fetch = partial(refuse, missing) if (missing := _missing_part(dataset)) else partial(_fetch, path, key)
    return Array(dataset.shape, dataset.dtype, fetch)


def _axes(dataset: Any, scales: dict[Hashable, Axis]) -> tuple[Axis, ...]:
    """From its dimension scales, which is how netCDF-4 names axes, or else from its labels."""
    axes = []
    for dimension in dataset.dims:
        try:
            scale = dimension[0] if len(dimension) else None
        except (RuntimeError, OSError):  # a data set that was copied from another file, without its scales
            scale = None
        if scale is None:
            axes.append(named_axis(dimension.label))
            continue
        if (identity := _identity(scale)) not in scales:
            title = text(scale.attrs.get("NAME", ""))
            has_points = not title.startswith(_NO_COORDINATES) and (scale.ndim == 1 or scale.dtype == "S1")
            points = scale[()] if has_points else None
            axis = named_axis((scale.name or "").rpartition("/")[2], _attributes(scale), points)
            letter = axis.letter or ("" if points is None else named_axis(title).letter)
            scales[identity] = replace(axis, letter=letter, size=_unlimited_size(scale))
        axis, label = scales[identity], named_axis(dimension.label)
        axes.append(replace(axis, name=label.name, letter=label.letter) if label.letter else axis)
    return tuple(axes)


def _unlimited_size(scale: Any) -> int:
    """The length of a netCDF unlimited dimension, that of its longest variable; 0 for any other scale."""
    is_netcdf = "_NCProperties" in scale.file.attrs or "_Netcdf4Dimid" in scale.attrs
    if not is_netcdf or scale.maxshape[:1] != (None,):
        return 0
    users = scale.attrs.get("REFERENCE_LIST", ())
    return max([len(scale), *(scale.file[reference].shape[axis] for reference, axis in users)])


def _fills(dataset: Any, attributes: dict[str, Any]) -> list[Any]:
    """The fill values that no attribute declares. HDF5's own default is zero, which is also data."""
    if dataset.dtype.kind not in "fiu":
        return []
    is_netcdf = "_NCProperties" in dataset.file.attrs or "DIMENSION_LIST" in dataset.attrs
    own = dataset.fillvalue
    is_default = dataset.dtype.itemsize == 1 and own in (-127, 255)
    if is_default or own == NETCDF_FILLS.get(dataset.dtype.str[1:]):
        return netcdf_fills(dataset.dtype, attributes)
    return [*([own] if own else []), *(netcdf_fills(dataset.dtype, attributes) if is_netcdf else [])]


def _source_fills(dataset: Any) -> list[Any]:
    """A virtual data set has none of its sources' attributes, but it has their fill values among its data."""
    fills = []
    for source in _sources_of(dataset) if dataset.is_virtual and not _missing_part(dataset) else ():
        attributes = _attributes(source)
        fills += [*declared_fills(attributes), *_fills(source, attributes), *_source_fills(source)]
    return list(dict.fromkeys(fills))


def _is_matlab(path: Path, file: Any) -> bool:
    if not file.userblock_size:
        return False
    with path.open("rb") as stream:
        return stream.read(10) == b"MATLAB 7.3"


def _matlab_arrays(
    path: Path, key: str, item: Any, above: tuple[Any, ...] = ()
) -> Iterator[tuple[str, Array]]:
    """As MATLAB shows them: it writes column by column, so HDF5 has the axes in reverse."""
    if item in above or "MATLAB_empty" in item.attrs or text(item.attrs.get("MATLAB_class")) == "char":
        return
    if isinstance(item, h5py.Group):  # a struct in a cell
        for name, field in item.items():
            yield from _matlab_arrays(path, f"{key}/{name}", field, (*above, item))
    elif h5py.check_ref_dtype(item.dtype) is h5py.Reference:
        # A cell array; or, without a class, one field of an array of structs, whose index goes first.
        parent, slash, field = key.rpartition("/")
        for i, reference in enumerate(item[()].ravel()):
            own = f"{key}/{i}" if "MATLAB_class" in item.attrs else f"{parent}{slash}{i}/{field}"
            yield from _matlab_arrays(path, own, item.file[reference], (*above, item))
    else:
        array = _stored(path, item.name if above else key, item).transposed()
        yield key, replace(array, is_matlab73=not above)  # HDF5 tools do not show cells under these keys


def _legacy_arrays(path: Path, file: Any) -> Arrays:
    keys: list[str] = []
    file.visit(keys.append)
    return {
        key: decoded(Array(item.shape, item.dtype, partial(_fetch, path, key)), _attributes(item, PACKING))
        for key in keys
        if isinstance(item := file[key], h5py.Dataset) and item.shape is not None
    }


def _fetch(path: Path, key: str, index: Index) -> NDArray[Any]:
    with h5py.File(path, "r") as file:
        try:
            return file[key][index]
        except OSError:
            if not _missing_filters(file[key]):
                raise
    try:
        import hdf5plugin  # noqa: F401  (importing it registers its filters)
    except ImportError:
        fix = "Run `pip install hdf5plugin`, which has the usual ones"
    else:
        fix = "Point HDF5_PLUGIN_PATH to the filter"
    with h5py.File(path, "r") as file:
        if filters := _missing_filters(file[key]):
            raise Unreadable(
                f"needs the compression filter {' and '.join(filters)}, which is not installed. "
                f"{fix}, or save the file again with gzip."
            )
        return file[key][index]


def _missing_filters(dataset: Any) -> list[str]:
    return [
        f"{_FILTERS.get(number) or text(name) or 'of number'} ({number})"
        for number, name in _filters_of(dataset).items()
        if not h5py.h5z.filter_avail(number)
    ]


_DEEPEST = 16  # virtual data sets within each other


def _missing_part(dataset: Any, depth: int = 0) -> str | None:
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


def _filters_of(dataset: Any) -> dict[int, bytes]:
    """The names of the filters that reading `dataset` needs, by their numbers."""
    plist = dataset.id.get_create_plist()
    filters = {number: name for number, *_, name in map(plist.get_filter, range(plist.get_nfilters()))}
    for source in _sources_of(dataset):
        filters |= _filters_of(source)
    return filters


def _sources_of(dataset: Any) -> Iterator[Any]:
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
            for key, value in _attributes(part, (*PACKING, "_Unsigned")).items():
                if value != dataset.attrs.get(key):
                    return f"{name} has a {key} of its own, which HDF5 drops. Read the sources themselves."
            if missing := _missing_part(part, depth + 1):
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
