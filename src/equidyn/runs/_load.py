"""Reading run folders into one table."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from equidyn.config.identity import completed, flatten
from equidyn.errors import InputError
from equidyn.runs._folder import META, is_stub, read_mapping, read_settings, record_path
from equidyn.runs._metrics import METRICS, Columns, as_columns, read_columns, read_metrics

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["flatten", "load_runs", "read_metrics", "read_runs", "read_settings"]

Location = str | PathLike[str]

_MOST_COPIED_CELLS = 20_000_000
_shared: list["pd.DataFrame"] = []


def load_runs(*paths: Location | Iterable[Location]) -> "pd.DataFrame":
    """Every run in or below `paths`, one row a value. Folders whose names start with a dot are passed over.

    The columns are `run` (the folder), `step`, `epoch`, `metric`, `value` (NaN for null), `status`,
    `diverged`, `processes` (that trained), `model` (its name), `fingerprint` (of the data), and the config
    under names such as `data.level`. `measurement` is 0 for what training recorded, and n for the n-th
    `equidyn measure`; the `callbacks.*` columns of those rows are that command's, and so is the `status` of
    one that has not finished.
    """
    return read_runs(paths, keep_empty=False)


def read_runs(paths: Iterable[Location | Iterable[Location]], keep_empty: bool) -> "pd.DataFrame":
    """With `keep_empty`, a run without metrics has one row, whose metric is "", so that it can be counted."""
    import pandas as pd

    parts, owners, settings = [], [], list[dict[str, Any]]()
    for folder in _find_runs(paths):
        config, meta = read_settings(folder)
        found = read_columns(folder)
        if not len(found.value) and keep_empty:
            found = as_columns([{"step": 0, "epoch": 0, "": None}])
        elif not len(found.value):
            warnings.warn(f"{folder / METRICS} has no metrics yet, so its run has no rows.", stacklevel=3)
        numbers = np.union1d([0], found.measurement[found.measurement != 0])
        parts.append(found)
        owners.append(len(settings) + numbers.searchsorted(found.measurement))
        settings += [_settings_row(folder, config, meta, number) for number in numbers.tolist()]
    table, owner = pd.DataFrame(settings), np.concatenate(owners)
    values = dict(zip(Columns._fields, map(np.concatenate, zip(*parts, strict=True)), strict=True))
    rows = pd.DataFrame({"run": table["run"].array.take(owner), **values}, copy=False)
    return pd.concat([rows, *_spread(table.drop(columns=rows.columns, errors="ignore"), owner)], axis=1)


def _settings_row(
    folder: Path, config: Mapping[str, Any], meta: Mapping[str, Any], number: int
) -> dict[str, Any]:
    record = read_mapping(record_path(folder, number)) if number else meta
    status = meta.get("status")
    if number and (own := record.get("status", "finished")) != "finished":  # older records have none
        status = own
        warnings.warn(
            f"Measurement {number} of {folder} has not finished: its status is {own!r}, and so is that of "
            "its rows. If it was cut short, run it again.",
            stacklevel=1,
        )
    config = {**config, "callbacks": record["callbacks"]} if number else config
    # So that a run from before a key was added compares with newer ones.
    flat = completed(config) if "model" in config else flatten(config)
    return flat | {
        "run": folder.as_posix(),
        "status": status,
        # The first release said so in the error alone.
        "diverged": bool(meta.get("diverged", "Training diverged" in str(meta.get("error")))),
        "processes": meta.get("processes", 1),
        "model": flat.get("model.name"),
        "fingerprint": record.get("data", {}).get("fingerprint"),
    }


def _spread(table: "pd.DataFrame", owner: np.ndarray) -> Iterator["pd.DataFrame"]:
    """The rows `owner` of `table`, in blocks of columns.

    A large sweep's config would take gigabytes, though nearly all its keys have one value. Those columns are
    views of a single cell.
    """
    import pandas as pd

    large = len(owner) * table.shape[1] > _MOST_COPIED_CELLS
    constant = table.loc[:, (table.nunique(dropna=False) == 1) & large].iloc[:1]
    yield table.drop(columns=constant.columns).take(owner).reset_index(drop=True)
    for _, kinds in constant.dtypes.groupby(constant.dtypes.astype(str)):
        cells = constant[kinds.index].to_numpy()
        view = np.broadcast_to(cells, (len(owner), len(kinds)))
        # While this frame lives, pandas copies a column before writing to it. It holds one row.
        _shared.append(pd.DataFrame(view, columns=kinds.index, dtype=cells.dtype, copy=False))
        yield _shared[-1]


def _find_runs(paths: Iterable[Location | Iterable[Location]]) -> list[Path]:
    roots = [
        Path(p).expanduser() for item in paths for p in ([item] if isinstance(item, str | PathLike) else item)
    ]
    if not roots:
        raise InputError("No runs were named. Pass a run folder, or a folder of them.")
    found: dict[Path, Path] = {}
    for root in roots:
        if not root.is_dir():
            raise InputError(f"{root} is not a folder. Pass a run folder, or a folder of them.")
        folders = list(_runs_below(root, set()))
        if not folders:
            raise InputError(
                f"There is no run in {root}: no {METRICS} below it. Check the path, or train first."
            )
        for folder in folders:
            found.setdefault(folder.resolve(), folder)
    return list(found.values())


def _runs_below(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Unlike rglob, this follows links, which is how users gather runs."""
    if (real := folder.resolve()) in visited:
        return
    visited.add(real)
    with os.scandir(folder) as entries:
        is_folder = {entry.name: entry.is_dir() for entry in entries if not entry.name.startswith(".")}
    if is_folder.get(METRICS) is False:
        if META not in is_folder and is_stub(folder):
            warnings.warn(f"The run in {folder} has not begun, and is left out.", stacklevel=1)
            return
        yield folder
        is_folder |= dict.fromkeys(("checkpoints", "wandb", "tensorboard"), False)
    for name in sorted(is_folder):
        if is_folder[name]:
            yield from _runs_below(folder / name, visited)
