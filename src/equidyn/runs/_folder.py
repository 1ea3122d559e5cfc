"""Writing a run folder."""

import json
import math
import os
import warnings
from collections.abc import Mapping
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import yaml
from filelock import FileLock

from equidyn.errors import InputError
from equidyn.files import replacing

FORMAT = 1
CONFIG, META, METRICS, CHECKPOINTS = "config.yaml", "meta.json", "metrics.jsonl", "checkpoints"


class RunFolder:
    """Starts a run in `path`, which must not hold one, with the status "running"."""

    def __init__(self, path: Path, config: Mapping[str, Any], meta: Mapping[str, Any]) -> None:
        check_unused(path)
        self.path, self.checkpoints = path, path / CHECKPOINTS
        try:
            self.checkpoints.mkdir(parents=True)  # of two processes that race here, exactly one succeeds
        except OSError as error:
            check_unused(path)
            raise InputError(f"Cannot create {path}: {error.strerror}. Choose another run_dir.") from None
        with replacing(path / CONFIG) as scratch:
            scratch.write_text(yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True), "utf-8")
        (path / METRICS).touch()
        self._meta: dict[str, Any] = {}
        self.record(format=FORMAT, status="running", **meta)

    def record(self, **facts: Any) -> None:
        """Add to meta.json."""
        self._meta |= facts
        with replacing(self.path / META) as scratch:
            scratch.write_text(json.dumps(self._meta, indent=1, allow_nan=False) + "\n", "utf-8")

    def append(self, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        append_metrics(self.path, {"step": step, "epoch": epoch, **metrics})


def append_metrics(folder: Path, row: Mapping[str, float | None]) -> None:
    """Add one line to metrics.jsonl, beside any other writer. Strict JSON has null for NaN and infinity."""
    strict = {name: v if v is not None and math.isfinite(v) else None for name, v in row.items()}
    with FileLock(folder / f".{METRICS}.lock"), (folder / METRICS).open("a+b") as file:
        _end_last_line(file, folder / f"{METRICS}.unfinished")
        file.write(json.dumps(strict).encode() + b"\n")


def _end_last_line(file: BinaryIO, aside: Path) -> None:
    """A writer that was killed may have left part of a line, which would spoil the next one too."""
    file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
    if file.read() in (b"", b"\n"):
        return
    file.seek(0)
    content = file.read()
    start = content.rfind(b"\n") + 1
    try:
        json.loads(content[start:])
    except ValueError:
        with aside.open("ab") as kept:
            kept.write(content[start:] + b"\n")
        file.truncate(start)
        warnings.warn(f"The last line of {file.name} was unfinished, and was moved to {aside}.", stacklevel=1)
    else:
        file.write(b"\n")


def fresh_folder(config: Mapping[str, Any]) -> Path:
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{config['experiment']}-{config['model']['name']}"
    for attempt in count(1):
        path = Path("runs", name if attempt == 1 else f"{name}-{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"Cannot create {path}: {error.strerror}. Choose a run_dir.") from None
        break
    return path


def check_unused(path: Path) -> None:
    if path.is_file():
        raise InputError(f"run_dir {path} is a file. Choose a folder.")
    for name in (META, METRICS, CONFIG, CHECKPOINTS):
        if (path / name).exists():
            raise InputError(
                f"run_dir {path} already holds a run (it has {name}), which was left as it is. "
                "Choose another run_dir, or leave run_dir out to get a fresh folder."
            )


def check_format(found: object, source: Path) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise InputError(f"{source} has format {found}; this equidyn reads up to {FORMAT}. Upgrade equidyn.")
    if found != FORMAT:
        raise InputError(f"{source} was not written by equidyn: it has no format number. Check the path.")
