"""Reading run folders into one table."""

import json
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from equidyn.errors import InputError
from equidyn.runs._folder import CONFIG, META, METRICS, check_format
from equidyn.runs._measurement import record_path

if TYPE_CHECKING:
    import pandas as pd

Location = str | PathLike[str]


def load_runs(*paths: Location | Iterable[Location]) -> "pd.DataFrame":
    """Every run in or below `paths`, one row a value.

    The columns are `run` (the folder), `step`, `epoch`, `metric`, `value` (NaN for null), `status`,
    `model` (its name), `fingerprint` (of the data), and the config under names such as `data.level`.
    `measurement` is 0 for what training recorded, and n for the n-th `equidyn measure`; the `callbacks.*`
    columns of those rows are that command's.
    """
    import pandas as pd

    rows: list[tuple[str, int, int, str, float, int]] = []
    settings = []
    for folder in _find_runs(paths):
        config, meta = read_settings(folder)
        run, found = folder.as_posix(), list(read_metrics(folder))
        for number in sorted({0, *(row[-1] for row in found)}):
            record = _read_mapping(record_path(folder, number), json.loads) if number else meta
            flat = flatten(config | {"callbacks": record["callbacks"]} if number else config)
            if "model.name" in flat:
                flat.setdefault("model.init", "default")  # older runs lack the key
            facts = {"run": run, "measurement": number, "status": meta.get("status")}
            fingerprint = record.get("data", {}).get("fingerprint")
            settings.append({**flat, **facts, "model": flat.get("model.name"), "fingerprint": fingerprint})
        rows += [(run, *row) for row in found]
    types = {"run": str, "step": int, "epoch": int, "value": float, "measurement": int}
    values = pd.DataFrame(rows, columns=["run", "step", "epoch", "metric", "value", "measurement"])
    values = values.astype(types)
    return values.merge(pd.DataFrame(settings), on=["run", "measurement"])


def read_settings(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """A run's config.yaml and meta.json."""
    meta = _read_mapping(folder / META, json.loads)
    check_format(meta.get("format"), folder / META)
    return _read_mapping(folder / CONFIG, yaml.safe_load), meta


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted ones. Lists become tuples, so that every value can be grouped by."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = tuple(value) if isinstance(value, list) else value
    return flat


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
    if folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    if (folder / METRICS).is_file():
        yield folder
    for child in sorted(filter(Path.is_dir, folder.iterdir())):
        yield from _runs_below(child, visited)


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore the file, or leave this run out.") from None


def _read_mapping(path: Path, parse: Callable[[str], Any]) -> dict[str, Any]:
    text = _read_text(path)
    try:
        content = parse(text)
    except (ValueError, yaml.YAMLError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged: it does not parse. Restore the file, or leave this run out.")
    return content


def read_metrics(folder: Path) -> Iterator[tuple[int, int, str, float, int]]:
    """(step, epoch, metric, value, measurement)"""
    path = folder / METRICS
    lines = _read_text(path).split("\n")
    if not any(lines):
        warnings.warn(f"{path} has no metrics yet, so its run has no rows.", stacklevel=3)
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            step, epoch = int(row.pop("step")), int(row.pop("epoch"))
            measurement = int(row.pop("measurement", 0))
            values = {name: math.nan if value is None else float(value) for name, value in row.items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            if number < len(lines):
                raise InputError(f"Line {number} of {path} is damaged. Mend or delete that line.") from None
            warnings.warn(f"The last line of {path} is unfinished, and was left out.", stacklevel=3)
            return
        yield from ((step, epoch, name, value, measurement) for name, value in values.items())
