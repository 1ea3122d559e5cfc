"""HDF5 cutouts of the Johns Hopkins Turbulence Databases.

The layout is that of the database's own client, github.com/sciserver/giverny: a data set
`velocity_<time index>` of shape `[z, y, x, (x, y, z)]` for each frame, beside `xcoor`, `ycoor` and `zcoor`.
"""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from equidyn.data._splits import Splits
from equidyn.data._staged import Load, staged
from equidyn.data.files._array import Array
from equidyn.data.files._cutting import Cutting, field_sizes
from equidyn.data.files._finding import files_in, matches
from equidyn.data.files._formats import arrays_in
from equidyn.data.files._keys import check_link
from equidyn.data.files._numbering import check_consecutive
from equidyn.data.files._series import Part, StoredSeries
from equidyn.errors import InputError

_VELOCITY = re.compile(r"[Vv]elocity_(\d+)")


@staged
def jhtdb_cutouts(
    data_dir: Path,
    path: str | Path,
    task: Mapping[str, Any],
    val_fraction: float = 0.15,
    test_fraction: float = 0.15,
    patch: int | None = 16,
    stride: int | None = None,
) -> Load:
    """The velocities in the cutouts at `path`, all of one region, as one series in order of time index."""
    if field_sizes(task) != [3]:
        raise InputError("Cutouts hold one 3D velocity. Set task.inputs=[vector] and task.dimensions=3.")
    cutting = Cutting(task, val_fraction, test_fraction, patch, stride)
    paths = matches(path)

    def load() -> Splits:
        frames: dict[int, Array] = {}
        first: tuple[Path, list[NDArray[np.float32]]] | None = None
        for file in files_in(paths):
            arrays = arrays_in(file, data_dir)
            velocities = {int(hit[1]): arrays[key] for key in arrays if (hit := _VELOCITY.fullmatch(key))}
            if not velocities or not {"zcoor", "ycoor", "xcoor"} <= arrays.keys():
                raise InputError(
                    f"{file.name} is no velocity cutout: it lacks Velocity_<time>, xcoor, ycoor or zcoor. "
                    "Leave it out of data.path, or read it with data=fields."
                )
            points = [arrays[f"{axis}coor"].read((slice(None),)) for axis in "zyx"]
            first = first or (file.name, points)
            if not all(map(np.array_equal, points, first[1])):
                raise InputError(
                    f"{file.name} and {first[0]} cover different points. Use cutouts of one region."
                )
            for time, array in velocities.items():
                check_link(array)
                if array.shape != (expected := (*map(len, points), 3)):
                    raise InputError(
                        f"{array.name} has the shape {array.shape}, where its zcoor, ycoor and xcoor call "
                        f"for {expected}. If it was rearranged, read it with data=fields and data.axes."
                    )
                if frames.setdefault(time, array) is not array:
                    raise InputError(f"{array.name} and {frames[time].name} are the same frame. Remove one.")
        assert first is not None
        _warn_if_uneven(*first)
        times = sorted(frames)
        check_consecutive([f"time index {time} in {path}" for time in times])
        series = StoredSeries(str(path), [[Part(frames[time], "zyxc")] for time in times])
        return cutting.splits([series], {"source": str(path), "time_indices": [times[0], times[-1]]})

    return load


def _warn_if_uneven(name: Path, points: list[NDArray[np.float32]]) -> None:
    spacings = np.concatenate([np.diff(axis) for axis in points])
    if spacings.size and spacings.max() > 1.02 * spacings.min():
        warnings.warn(
            f"The points of {name} are {spacings.min():.3g} to {spacings.max():.3g} apart. "
            "Its cells are not cubes, so turning the grid does not turn the flow.",
            stacklevel=1,
        )
