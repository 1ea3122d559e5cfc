"""Writing a run folder."""

import json
import threading
from collections.abc import Mapping
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from equidyn.errors import InputError
from equidyn.files import SCRATCH, flush, replacing
from equidyn.runs._journal import METRICS, START, Mark, advanced, append_metrics, take_back
from equidyn.runs._lock import LOCK

FORMAT = 1
CONFIG, META, CHECKPOINTS = "config.yaml", "meta.json", "checkpoints"


class RunFolder:
    """Starts a run in `path`, which must not hold one, with the status "running"."""

    def __init__(self, path: Path, config: Mapping[str, Any], meta: Mapping[str, Any]) -> None:
        check_unused(path)
        self._open(path, {}, START)
        try:
            self.checkpoints.mkdir(parents=True)  # of two processes that race here, exactly one succeeds
        except OSError as error:
            check_unused(path)
            raise InputError(f"Cannot create {path}: {error.strerror}. Choose another run_dir.") from None
        try:
            with replacing(path / CONFIG) as scratch:
                scratch.write_text(yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True), "utf-8")
            (path / METRICS).touch()
            self.record(format=FORMAT, status="running", **meta)
        except OSError as error:
            remove_stub(path)
            raise InputError(f"Cannot write into {path}: {error.strerror}. Choose another run_dir.") from None

    @classmethod
    def reopen(cls, path: Path, meta: Mapping[str, Any], mark: Mark, aside: Path) -> "RunFolder":
        """Go on from `mark`, with `meta` as all of meta.json. Training's later lines move to `aside`."""
        folder = cls.__new__(cls)
        folder._open(path, meta, mark)
        folder.checkpoints.mkdir(exist_ok=True)
        for scratch in (*path.glob(SCRATCH), *folder.checkpoints.glob(SCRATCH)):
            scratch.unlink()
        if (row := take_back(path, mark, aside)) is not None:
            folder._step, folder._epoch = row["step"], row["epoch"]
        folder.record(status="running")
        return folder

    def _open(self, path: Path, meta: Mapping[str, Any], mark: Mark) -> None:
        self.path, self.checkpoints = path, path / CHECKPOINTS
        self._meta, self._mark, self._recording = dict(meta), mark, threading.Lock()
        self._step, self._epoch = -1, 0

    def record(self, **facts: Any) -> None:
        """Add to meta.json, from any thread."""
        with self._recording, replacing(self.path / META) as scratch:
            self._meta |= facts
            scratch.write_text(json.dumps(self._meta, indent=1, allow_nan=False) + "\n", "utf-8")

    def append(self, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        """Add a line. A step keeps the epoch that it was taken in, though the next one may have begun."""
        if step != self._step:
            self._step, self._epoch = step, epoch
        line = append_metrics(self.path, {"step": step, "epoch": self._epoch, **metrics})
        self._mark = advanced(self._mark, line)

    def mark(self) -> Mark:
        """Where the lines stand, for a checkpoint. They are on the disk when this returns."""
        flush(self.path / METRICS)
        return self._mark


def is_stub(path: Path) -> bool:
    """Whether `path` is all that is left of a run that was killed while it made its folder."""
    if (path / META).exists() or not (path / LOCK).exists() or not (path / CHECKPOINTS).is_dir():
        return False
    has_lines = (path / METRICS).exists() and (path / METRICS).stat().st_size > 0
    return not has_lines and not any((path / CHECKPOINTS).iterdir())


def remove_stub(path: Path) -> None:
    for file in (path / CONFIG, path / METRICS, *path.glob(SCRATCH)):
        file.unlink(missing_ok=True)
    (path / CHECKPOINTS).rmdir()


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
                "Add resume=true to go on with it, choose another run_dir, or leave run_dir out."
            )


def check_format(found: object, source: Path) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise InputError(f"{source} has format {found}; this equidyn reads up to {FORMAT}. Upgrade equidyn.")
    if found != FORMAT:
        raise InputError(f"{source} was not written by equidyn: it has no format number. Check the path.")
