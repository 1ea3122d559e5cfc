"""Users' own fields, from NumPy, torch, HDF5, netCDF, Zarr or MATLAB files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from equidyn.data._splits import Splits
from equidyn.data._staged import Load, staged
from equidyn.data._windows import check_fractions
from equidyn.data.files._axes import check_order
from equidyn.data.files._cutting import Cutting, check_series, field_sizes
from equidyn.data.files._finding import files_in, matches
from equidyn.data.files._labelled import labelled_sets, read_labels
from equidyn.data.files._simulations import Wanted, find_series
from equidyn.data.files._units import check_precision, units_of
from equidyn.errors import InputError, check_choice, check_integer

READER = 2
"""The version of how files are read. Version 1 heeds no names of axes, links, or signs in names."""


@staged
def fields(
    data_dir: Path,
    path: str | Path,
    task: Mapping[str, Any],
    key: str | Sequence[str] | None = None,
    axes: str | None = None,
    channels: Sequence[int] | None = None,
    labels: str | None = None,
    split: str = "time",
    val_fraction: float = 0.15,
    test_fraction: float = 0.15,
    rollout: int = 1,
    train_rollout: int = 1,
    patch: int | None = None,
    stride: int | None = None,
    offset: float | Sequence[float] | None = None,
    scale: float | Sequence[float] | None = None,
    reader: int = READER,
) -> Load:
    """The arrays at `path`, as examples for the config's section `task`. docs/own-data.md explains the keys.

    Only archives need `data_dir`, to be unpacked in.
    """
    check_choice("task.name", task["name"], ("forecast", "super_resolve", "classify"))
    sizes, dimensions = field_sizes(task), task.get("dimensions", 2)
    successive = task["name"] == "forecast" or task.get("frames", 1) != 1
    check_integer("data.reader", reader, most=READER)
    units, legacy = units_of(offset, scale, task["inputs"], sizes), reader < READER
    keys = None if key is None else [*map(str, key)] if isinstance(key, list | tuple) else [str(key)]
    if keys == []:
        raise InputError("data.key is an empty list. Name the arrays, or set it to null.")
    if axes is not None:
        check_order(axes, dimensions)
        if "n" in axes and "t" not in axes:
            if successive:
                raise InputError(
                    f"data.axes={axes} has no time axis t, and the task needs successive frames."
                )
            axes = axes.replace("n", "t")  # single frames in a row
    if channels is not None:
        if not isinstance(channels, list | tuple) or len(channels) != sum(sizes):
            raise InputError(
                f"data.channels is {channels!r}. List the {sum(sizes)} channel(s) of task.inputs, "
                "and set data.axes unless the file names its axes."
            )
        for channel in channels:
            check_integer("An entry of data.channels", channel, least=0)
    if task["name"] == "classify":
        check_integer("task.classes", task.get("classes"), least=2)
        check_fractions(val_fraction, test_fraction)
        if labels is None:
            raise InputError(
                "data.labels is not set. Name the array, or the file, that has the class indices."
            )
        check_choice("data.split", split, ("time", "name"))
        if patch is not None:
            raise InputError("A class belongs to a whole example. Set data.patch=null.")
    elif labels is not None:
        raise InputError(f"task.name={task['name']} takes no data.labels. Set task.name=classify.")
    else:
        cutting = Cutting(task, val_fraction, test_fraction, patch, stride, split, rollout, train_rollout)
    paths, chosen = matches(path), channels and list(channels)
    wanted = Wanted(task["inputs"], sizes, dimensions, successive, keys, axes, chosen, units, legacy)

    def load() -> Splits:
        own = labels and Path(str(labels)).expanduser().resolve()
        files = [file for file in files_in(paths, legacy) if not own or file.name.resolve() != own]
        if not files:
            raise InputError(f"data.path={path} has only the labels. Name the fields with it.")
        stored = find_series(files, data_dir, wanted)
        check_series(stored, task)
        if not legacy:
            check_precision(stored, successive)
        facts = {"source": str(path), "axes": stored[0].axes, "reader": reader}
        if stored[0].flipped:
            facts["flipped"] = stored[0].flipped
        if labels is None:
            return cutting.splits(stored, facts | {"simulations": len(stored)})
        classes = read_labels(str(labels), files, keys, data_dir, task["classes"], legacy)
        train, val, test = labelled_sets(stored, classes, split, val_fraction, test_fraction)
        return Splits(train, val, test, facts)

    return load
