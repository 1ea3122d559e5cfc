"""The folder of a run that a user's own program trains: who may write in it, and where a resume goes on.

Its meta.json has a section `logged`, with the `run`'s random id and that of its latest `writer`. A checkpoint
holds a `Position`, which proves that it is of this run.
"""

import dataclasses
import re
import time
import warnings
import zlib
from argparse import Namespace
from collections.abc import Mapping, Sequence, Set
from contextlib import ExitStack
from enum import Enum
from os import PathLike, fspath
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import yaml

from equidyn.config import flatten
from equidyn.config.limits import check_content, check_depth
from equidyn.errors import InputError
from equidyn.files import replace_text
from equidyn.nulls import renamed
from equidyn.runs._folder import (
    CHECKPOINTS,
    CONFIG,
    META,
    RunFolder,
    holding,
    is_stub,
    read_settings,
    remove_stub,
)
from equidyn.runs._metrics import METRICS, START, Mark, escaped, training_rows

LOGGED = "logged"
"""The section of meta.json that only such a run has."""

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_LONGEST_REPR = 100
_NAMING_KEYS = ("model", "model.name", "seed")


class Position(TypedDict):
    """Where a run stood when a checkpoint was saved."""

    step: int
    mark: Mark


class LoggedRun:
    """Locks the folder `path` for `writer`, and starts a run in it or goes on with the one that it holds.

    Args:
        path: The run folder.
        config: Plain data, for config.yaml.
        facts: For meta.json.
        writer: A random id. The same writer may come back to its run, as for a test after a fit.
        positions: Those in the checkpoint that was loaded, by the run's id.
        trains_from: The step at which training starts, or None if this only adds values to the run.
        restart: Whether an unfinished run of the same config may start again from step 0.

    Attributes:
        step, epoch: Those of the latest line.

    Raises:
        InputError: The folder holds another run, or another process is writing in it.
    """

    def __init__(
        self,
        path: Path,
        config: dict[str, Any],
        facts: Mapping[str, Any],
        writer: str,
        positions: Mapping[str, Position],
        trains_from: int | None,
        restart: bool,
    ) -> None:
        self.path, self.step, self.epoch = path, trains_from or 0, 0
        self._id, self._start, self._owns_status = writer, time.monotonic(), True
        self._repeated: set[tuple[int, str]] = set()
        with ExitStack() as lock:
            lock.enter_context(holding(path))
            if self._clear_unless_used():
                meta = {**facts, LOGGED: {"run": writer, "writer": writer}, "resumes": []}
                self._folder = RunFolder(path, config, meta | {"first_step": self.step})
            else:
                self._reopen(config, facts, writer, positions, trains_from, restart)
            self._lock = lock.pop_all()

    def _clear_unless_used(self) -> bool:
        """Whether a run can start here. An attempt that ended before its first value leaves no claim."""
        path = self.path
        if (path / META).exists():
            has_lines = (path / METRICS).exists() and (path / METRICS).stat().st_size > 0
            if LOGGED not in read_settings(path)[1]:
                raise self._refusal("holds a run of `equidyn train`", "Choose another folder.")
            if has_lines or any(path.glob(f"{CHECKPOINTS}/*")) or (path / "set_aside").exists():
                return False
            (path / CHECKPOINTS).mkdir(exist_ok=True)
            (path / META).unlink()
        if is_stub(path) and (path / METRICS).exists():
            remove_stub(path)
        elif (path / CHECKPOINTS).is_dir() and not any((path / CHECKPOINTS).iterdir()):
            (path / CHECKPOINTS).rmdir()
        for name in (CONFIG, METRICS, CHECKPOINTS):
            if (path / name).exists():
                raise self._refusal(f"has another program's {name}", "Move that, or choose another folder.")
        return True

    def _reopen(
        self,
        config: dict[str, Any],
        facts: Mapping[str, Any],
        writer: str,
        positions: Mapping[str, Position],
        trains_from: int | None,
        restart: bool,
    ) -> None:
        stored, meta = read_settings(self.path)
        self._id, rows = meta[LOGGED]["run"], training_rows(self.path)
        changes, position = _changes(stored, config), positions.get(self._id)
        last_step = rows[-1][1]["step"] if rows else 0
        is_own = meta[LOGGED]["writer"] == writer and (trains_from is None or trains_from >= last_step)
        is_same_and_unfinished = not (changes or _changes(config, stored) or meta["status"] == "finished")
        if position is not None and (naming := [changes[key] for key in _NAMING_KEYS if key in changes]):
            raise self._refusal(f"holds another run ({'; '.join(naming)})", "Choose another folder.")
        if position is not None and trains_from is not None:
            rows = self._rows_until(position, rows)
        elif restart and trains_from == 0 and is_same_and_unfinished and not is_own:
            rows, is_own = [], False
        elif position is None and not is_own:
            how = "; ".join([f"{meta['status']}, at step {last_step}", *list(changes.values())[:4]])
            raise self._refusal(
                f"already holds a run ({how})",
                "For a new run, choose another folder. To go on with this one, load one of its checkpoints: "
                "by fit(ckpt_path=...), or in a loop by the logger's load_state_dict. With restart=True, an "
                "unfinished run of the same config starts again.",
            )

        self._owns_status, status = trains_from is not None, meta["status"]
        meta[LOGGED] = {"run": self._id, "writer": writer}
        if trains_from is not None:
            meta.pop("error", None)
        if trains_from is not None and (position is not None or not is_own):
            meta["resumes"].append({"step": trains_from, **facts, "changes": list(changes.values())})
            if changes:
                warnings.warn(
                    f"{self.path} goes on with other settings: {'; '.join(changes.values())}. Its {CONFIG} "
                    f"keeps the first ones, which label it in figures, and its {META} lists the changes.",
                    stacklevel=1,
                )
            at_start = (row for _, row in rows if row["step"] == trains_from)
            self._repeated = {(trains_from, name) for row in at_start for name in row}
        mark = rows[-1][0] if rows else START
        self._folder = RunFolder.reopen(self.path, meta, mark, self.path / "set_aside" / "lines.txt")
        if not self._owns_status:
            self._folder.record(status=status)
        self._start -= meta.get("seconds", 0)
        if rows:
            self.step, self.epoch = rows[-1][1]["step"], rows[-1][1]["epoch"]

    def _rows_until(
        self, position: Position, rows: list[tuple[Mark, dict[str, Any]]]
    ) -> list[tuple[Mark, dict[str, Any]]]:
        """A Trainer logs a step's values after it saves that step's checkpoint, so those stay too."""
        count, checksum = position["mark"]
        if count and (count > len(rows) or rows[count - 1][0] != (count, checksum)):
            raise self._refusal(
                f"no longer has the lines of {METRICS} that led to this checkpoint",
                "They were edited, or set aside by a resume from an earlier checkpoint. Load another "
                "checkpoint, or go on in another folder.",
            )
        while count < len(rows) and rows[count][1]["step"] == position["step"]:
            count += 1
        return rows[:count]

    def _refusal(self, cause: str, fix: str) -> InputError:
        return InputError(f"{self.path} {cause}, and was left as it is. {fix}")

    def append(self, step: int, epoch: int, values: Mapping[str, float | None]) -> None:
        """Add a line, without the values that the step of a resume had already."""
        line = renamed(values, escaped)
        self.step, self.epoch = step, epoch
        for name in [name for name in line if (step, name) in self._repeated]:
            del line[name]
        if line:
            self._folder.append(step, epoch, line)

    def add_settings(self, config: Mapping[str, Any]) -> None:
        """Give config.yaml those keys of `config` that it lacks."""
        stored = read_settings(self.path)[0]
        if added := {key: value for key, value in config.items() if key not in stored}:
            text = yaml.safe_dump(stored | added, sort_keys=False, allow_unicode=True)
            replace_text(self.path / CONFIG, text)

    def positions(self, step: int) -> dict[str, Position]:
        """For a checkpoint of this `step`."""
        return {self._id: {"step": step, "mark": self._folder.mark()}}

    def record(self, status: str, **facts: Any) -> None:
        """Set the status, unless this writer only adds values to a run that was trained before."""
        if self._owns_status:
            self._folder.mark()  # the lines reach the disk first
            self._folder.record(status=status, **facts, seconds=round(time.monotonic() - self._start, 1))

    def take_status(self) -> None:
        """Let `record` speak for a process that died in this run."""
        self._owns_status = True

    def release(self) -> None:
        """Let another writer have the folder."""
        self._lock.close()


def _changes(stored: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, str]:
    """A phrase for each key of `config` that has another value than the run began with."""
    old, new = flatten(stored), flatten(config)
    return {
        key: f"{key} was {old.get(key)} and is now {value}"
        for key, value in new.items()
        if old.get(key) != value and repr(old.get(key)) != repr(value)  # NaN equals itself here
    }


def plain_config(config: object) -> dict[str, Any]:
    """A mapping, dataclass or Namespace as data that YAML can hold, the same in every process."""
    content = _plain({} if config is None else config, 0)
    if not isinstance(content, dict):
        raise InputError(f"config must be a dict, a dataclass or a Namespace, not {type(config).__name__}.")
    check_content(content, "The config")
    return content


def _plain(value: Any, depth: int) -> Any:
    check_depth(depth, "The config")
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, np.generic):
        return _plain(value.item(), depth + 1)
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if value is None or isinstance(value, PathLike):
        return value and fspath(value)
    if hasattr(value, "__qualname__"):  # a class or a function
        return value.__qualname__
    if isinstance(value, Namespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(part, depth + 1) for key, part in value.items()}
    if isinstance(value, Set):
        return sorted((_plain(part, depth + 1) for part in value), key=repr)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_plain(part, depth + 1) for part in value]
    if hasattr(value, "tolist") and np.prod(getattr(value, "shape", ())) <= _LONGEST_REPR:
        return _plain(value.tolist(), depth + 1)
    return short_text(type(value).__name__, _ADDRESS.sub("", repr(value)))


def short_text(name: str, text: str) -> str:
    """`text` if it fits in a label, or else `name` and a checksum that tells different texts apart."""
    is_short = len(text) <= _LONGEST_REPR and "\n" not in text
    return text if is_short else f"{name} #{zlib.crc32(text.encode()):08x}"
