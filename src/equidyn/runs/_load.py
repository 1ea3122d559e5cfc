"""Reading run folders into one table."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from equidyn.config import completed, flatten
from equidyn.files import Location
from equidyn.runs._archive import Place
from equidyn.runs._csv_logger import read_csv_columns, read_hparams
from equidyn.runs._find import find_runs
from equidyn.runs._folder import measurement_file, read_json, read_settings
from equidyn.runs._logged import LOGGED
from equidyn.runs._metrics import METRICS, Columns, as_columns, read_columns
from equidyn.runs._nulls import reason_codes

if TYPE_CHECKING:
    import pandas as pd

_OWN_COLUMNS = {
    *("run", "step", "epoch", "metric", "value", "measurement", "null_reason"),
    *("status", "diverged", "processes", "fingerprint", "train_examples"),
}
_MAX_COPIED_CELLS = 20_000_000
_broadcast_blocks: list["pd.DataFrame"] = []


def load_runs(*paths: Location | Iterable[Location]) -> "pd.DataFrame":
    """Read every run in or below `paths` into one long table, with a row for each value of each metric.

    Args:
        *paths: Run folders, folders of Lightning's CSVLogger, packs from `equidyn pack`, folders of any of
            these, or lists. Links are followed, and folders whose names start with a dot are passed over.

    Returns:
        A pandas table with these columns:

            | Column | Meaning |
            |---|---|
            | `run` | The run folder. |
            | `step`, `epoch`, `metric`, `value` | One value. It is NaN where the run recorded null. |
            | `measurement` | 0 for what training recorded, and n for the n-th `equidyn measure`. |
            | `null_reason` | Why the value is null. It is empty for other values, and in older runs. |
            | `status`, `diverged` | How the run ended. An unfinished measurement's rows have its status. |
            | `model` | The model's name. |
            | `processes` | How many trained. |
            | `fingerprint`, `train_examples` | The data's hash, and the size of the training set. |
            | `init_from.sha256`, `init_from.recipe` | Hashes of any starting weights and their config. |
            | `seed`, `data.level`, ... | The config. A measurement's rows have its own `callbacks.*`. |

    Raises:
        InputError: A path holds no run, or a file of a run is damaged.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> from equidyn.runs import RunFolder
        >>> with TemporaryDirectory() as sweep:
        ...     for seed, loss in enumerate([0.25, 0.75]):
        ...         RunFolder(Path(sweep, str(seed)), {"seed": seed}, {}).append(10, 0, {"val/loss": loss})
        ...     runs = load_runs(sweep)
        >>> runs.query("metric == 'val/loss'")[["seed", "step", "value"]]
           seed  step  value
        0     0    10   0.25
        1     1    10   0.75
    """
    return read_runs(paths, keep_empty=False)


def read_runs(paths: Iterable[Location | Iterable[Location]], keep_empty: bool) -> "pd.DataFrame":
    """`load_runs`, but with `keep_empty` a run without metrics gets a row of the metric "", to be counted."""
    import pandas as pd

    # There is one row of settings for each run and each measurement. A line's owner is its index.
    parts, owners, settings, codes = [], [], list[dict[str, Any]](), dict[str, int]()
    reasons, texts = [], {"": 0}
    for folder in find_runs(paths):
        config, meta, found = _read_run(folder)
        if not len(found.value) and keep_empty:
            found = as_columns([{"step": 0, "epoch": 0, "": None}])
        elif not len(found.value):
            warnings.warn(f"{folder} has no metrics yet, so its run has no rows.", stacklevel=3)
        numbers = np.union1d([0], found.measurement[(found.measurement != 0) & (found.size > 0)])
        shared_codes = np.array([codes.setdefault(name, len(codes)) for name in found.names], np.int32)
        parts.append(found._replace(metric=shared_codes[found.metric])[:-1])
        reasons.append(reason_codes(folder, found, texts))
        owners.append(len(settings) + numbers.searchsorted(found.measurement))
        settings += [_settings_row(folder, config, meta, number) for number in numbers.tolist()]
    step, epoch, measurement, size, metric, value = map(np.concatenate, zip(*parts, strict=True))
    del parts
    table, owner = pd.DataFrame(settings), np.concatenate(owners).repeat(size)
    values = {
        "step": step.repeat(size),
        "epoch": epoch.repeat(size),
        "metric": pd.Series([*codes, ""]).array.take(metric),  # of text, even if there are no names
        "value": value,
        "measurement": measurement.repeat(size),
        "null_reason": pd.Categorical.from_codes(np.concatenate(reasons), list(texts)),
    }
    rows = pd.DataFrame({"run": table["run"].array.take(owner), **values}, copy=False)
    return pd.concat([rows, *_repeat_rows(table.drop(columns=rows.columns, errors="ignore"), owner)], axis=1)


def _read_run(folder: Place) -> tuple[dict[str, Any], dict[str, Any], Columns]:
    """Its config, its meta.json and its values."""
    if (folder / METRICS).is_file():
        return *read_settings(folder), read_columns(folder)
    return read_hparams(folder), {LOGGED: {}, "processes": None}, read_csv_columns(folder)


def _settings_row(
    folder: Place, config: Mapping[str, Any], meta: Mapping[str, Any], number: int
) -> dict[str, Any]:
    record = read_json(measurement_file(folder, number)) if number else meta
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
    flat = completed(config) if "model" in config and LOGGED not in meta else flatten(config)
    flat = {f"config.{key}" if key in _OWN_COLUMNS else key: value for key, value in flat.items()}
    if origin := meta.get("init_from"):
        flat |= {f"init_from.{key}": origin.get(key) for key in ("sha256", "recipe")}
    return flat | {
        "run": Path(folder).as_posix(),
        "status": status,
        # The first release said so in the error alone.
        "diverged": bool(meta.get("diverged", "Training diverged" in str(meta.get("error")))),
        "processes": meta.get("processes", 1),
        "model": _model_name(flat),
        "fingerprint": record.get("data", {}).get("fingerprint"),
        "train_examples": meta.get("data", {}).get("examples", {}).get("train"),
    }


def _model_name(flat: Mapping[str, Any]) -> str | None:
    names = (flat.get(key) for key in ("model.name", "model", "model._target_", "model.class_path"))
    return next((str(name) for name in names if name is not None), None)


def _repeat_rows(table: "pd.DataFrame", owner: np.ndarray) -> Iterator["pd.DataFrame"]:
    """`table.take(owner)`, in blocks of columns.

    A large sweep's config would take gigabytes, though nearly all its keys have one value. Those columns are
    views of a single cell.
    """
    import pandas as pd

    large = len(owner) * table.shape[1] > _MAX_COPIED_CELLS
    constant = table.loc[:, (table.nunique(dropna=False) == 1) & large].iloc[:1]
    yield table.drop(columns=constant.columns).take(owner).reset_index(drop=True)
    for _, kinds in constant.dtypes.groupby(constant.dtypes.astype(str)):
        cells = constant[kinds.index].to_numpy()
        view = np.broadcast_to(cells, (len(owner), len(kinds)))
        # While this frame lives, pandas copies a column before writing to it. It holds one row.
        _broadcast_blocks.append(pd.DataFrame(view, columns=kinds.index, dtype=cells.dtype, copy=False))
        yield _broadcast_blocks[-1]
