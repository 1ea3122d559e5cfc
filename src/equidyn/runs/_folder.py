"""Creating, locking and writing a run folder, and reading its config.yaml and meta.json."""

import json
import pickle
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml
from filelock import FileLock, Timeout

from equidyn.config.limits import MOST_STORED_BYTES, MOST_VALUES, check_content, check_yaml, read_bounded
from equidyn.errors import InputError
from equidyn.files import SCRATCH, Location, as_path, flush, is_disk_full, replace_text
from equidyn.runs._archive import Place, locate
from equidyn.runs._metrics import METRICS, START, Mark, append_metrics, next_mark, truncate_metrics
from equidyn.runs._nulls import NullWriter

FORMAT = 1
"""The version of the run format, stored in meta.json and in checkpoints."""

CONFIG, META, CHECKPOINTS, LOCK = "config.yaml", "meta.json", "checkpoints", ".training.lock"

_Place = TypeVar("_Place", bound=Place)
_LOCK_TIMEOUT = 0.5  # seconds; `is_held` takes the lock for an instant
_TOP_LEVEL_KEY = re.compile(r"(?<=\n)(?=\w+:\s)")
_MAX_SECTIONS = 100
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class RunFolder:
    """Writes a run folder. Constructing one starts a run, with the status "running".

    Args:
        path: The folder, which must not hold a run yet.
        config: What config.yaml gets.
        meta: The first entries of meta.json.

    Raises:
        InputError: The folder holds a run, or cannot be written.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> from equidyn import load_runs
        >>> with TemporaryDirectory() as path:
        ...     run = RunFolder(path, {"seed": 0}, {})
        ...     run.append(step=10, epoch=0, metrics={"val/loss": 0.5})
        ...     run.record(status="finished")
        ...     load_runs(path)[["step", "metric", "value", "seed", "status"]]
           step    metric  value  seed    status
        0    10  val/loss    0.5     0  finished
    """

    def __init__(self, path: Location, config: Mapping[str, Any], meta: Mapping[str, Any]) -> None:
        path = as_path(path)
        check_unused(path)
        self._open(path, {}, START)
        try:
            self.checkpoints.mkdir(parents=True)  # of two processes that race here, exactly one succeeds
        except OSError as error:
            check_unused(path)
            raise InputError(f"Cannot create {path}: {error.strerror}. Choose another run_dir.") from None
        try:
            replace_text(path / CONFIG, yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True))
            (path / METRICS).touch()
            self.record(format=FORMAT, status="running", **meta)
        except OSError as error:
            remove_stub(path)
            raise InputError(f"Cannot write into {path}: {error.strerror}. Choose another run_dir.") from None

    @classmethod
    def reopen(cls, path: Location, meta: Mapping[str, Any], mark: Mark, aside: Location) -> "RunFolder":
        """Resume at a checkpoint's `mark`, with `meta` as meta.json. Later metrics move to `aside`."""
        path, aside = as_path(path), as_path(aside)
        folder = cls.__new__(cls)
        folder._open(path, meta, mark)
        folder.checkpoints.mkdir(exist_ok=True)
        for scratch in (*path.glob(SCRATCH), *folder.checkpoints.glob(SCRATCH)):
            scratch.unlink()
        if (row := truncate_metrics(path, mark, aside)) is not None:
            folder._step, folder._epoch = row["step"], row["epoch"]
        folder.record(status="running")
        return folder

    def _open(self, path: Path, meta: Mapping[str, Any], mark: Mark) -> None:
        self.path, self.checkpoints = path, path / CHECKPOINTS
        self._meta, self._mark, self._meta_lock = dict(meta), mark, threading.Lock()
        self._step, self._epoch, self._nulls = -1, 0, NullWriter(path)

    def record(self, **facts: Any) -> None:
        """Add entries to meta.json, atomically and from any thread."""
        with self._meta_lock:
            self._meta |= facts
            replace_text(self.path / META, json.dumps(self._meta, indent=1, allow_nan=False) + "\n")

    def append(self, step: int, epoch: int, metrics: Mapping[str, float | None]) -> None:
        """Add a line of metrics. All lines of a step keep its first epoch, though the next may have begun."""
        if step != self._step:
            self._step, self._epoch = step, epoch
        self._nulls.note(step, metrics)
        line = append_metrics(self.path, {"step": step, "epoch": self._epoch, **metrics})
        self._mark = next_mark(self._mark, line)

    def mark(self) -> Mark:
        """Flush the metrics to the disk, and return their position, for a checkpoint to store."""
        flush(self.path / METRICS)
        return self._mark


class Measurement:
    """Adds one `equidyn measure` to a run. What the run holds already is never rewritten.

    Args:
        folder: The run folder.
        record: The measurement's settings. They go in `measurements/<number>.json`, with the status "running"
            until `end` is called.

    Attributes:
        number: The run's next free number, counted from 1. Each of its lines of metrics carries it.
    """

    def __init__(self, folder: Location, record: Mapping[str, Any]) -> None:
        folder = as_path(folder)
        self.folder, self._record = folder, dict(record)
        try:
            measurement_file(folder, 1).parent.mkdir(exist_ok=True)
            self.number = next(
                number for number in count(1) if _create_exclusively(measurement_file(folder, number))
            )
            self._nulls = NullWriter(folder, self.number)
            self._write(status="running")
        except OSError as error:
            fix = "Make room, or name" if is_disk_full(error) else "Name"
            raise InputError(
                f"Cannot write into {folder}: {error.strerror}. {fix} another folder with run_dir=..."
            ) from None

    def end(self, status: str = "finished", **facts: Any) -> None:
        """Record the final status. The metrics reach the disk before it says "finished"."""
        if status == "finished" and (self.folder / METRICS).exists():
            flush(self.folder / METRICS)
        self._write(status=status, **facts)

    def _write(self, **facts: Any) -> None:
        text = json.dumps(self._record | facts, indent=1) + "\n"
        replace_text(measurement_file(self.folder, self.number), text)

    def append(self, step: int, epoch: int, metrics: Mapping[str, float | None]) -> None:
        """Add a line of metrics, for the checkpoint of this `step`."""
        self._nulls.note(step, metrics)
        append_metrics(self.folder, {"step": step, "epoch": epoch, "measurement": self.number, **metrics})


def _create_exclusively(path: Path) -> bool:
    """Of several processes that race here, exactly one succeeds."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def measurement_file(folder: _Place, number: int) -> _Place:
    """Where the settings and status of a run's measurement are."""
    return cast(_Place, folder / "measurements" / f"{number}.json")


# Choosing a folder


def fresh_folder(config: Mapping[str, Any]) -> Path:
    """Create `runs/<date>-<time>-<experiment>-<model>`, with a number added if that exists."""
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


def check_unused(path: Location) -> None:
    """Raise InputError if `path` is a file, or holds any part of a run."""
    path = as_path(path)
    if path.is_file():
        raise InputError(f"run_dir {path} is a file. Choose a folder.")
    for name in (META, METRICS, CONFIG, CHECKPOINTS):
        if (path / name).exists():
            raise InputError(
                f"run_dir {path} already holds a run (it has {name}), which was left as it is. "
                "Add resume=true to go on with it, choose another run_dir, or leave run_dir out."
            )


def is_stub(path: Path) -> bool:
    """Whether `path` is all that is left of a run that was killed while it made its folder."""
    if (path / META).exists() or not (path / LOCK).exists() or not (path / CHECKPOINTS).is_dir():
        return False
    has_lines = (path / METRICS).exists() and (path / METRICS).stat().st_size > 0
    return not has_lines and not any((path / CHECKPOINTS).iterdir())


def remove_stub(path: Path) -> None:
    """Clear a folder for which `is_stub` holds, so that a run can start in it."""
    for file in (path / CONFIG, path / METRICS, *path.glob(SCRATCH)):
        file.unlink(missing_ok=True)
    (path / CHECKPOINTS).rmdir()


# One training process to a folder. The system frees the lock when its holder dies, however it dies.


@contextmanager
def holding(path: Path) -> Iterator[None]:
    """Create the folder if need be, and keep other training processes out of it."""
    lock = FileLock(path / LOCK, timeout=_LOCK_TIMEOUT)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise in_use(path) from None
    except OSError as error:
        raise InputError(f"Cannot create {path}: {error.strerror}. Choose another run_dir.") from None
    try:
        yield
    finally:
        lock.release()


def is_held(path: Location) -> bool:
    """Whether a live process is training in `path`."""
    path = as_path(path)
    try:
        if (path / LOCK).exists():
            with FileLock(path / LOCK, timeout=_LOCK_TIMEOUT):
                pass
    except OSError as error:  # in a folder that is read-only to us, there is no telling
        return isinstance(error, Timeout)
    return False


def in_use(path: Path) -> InputError:
    """The error for a folder that another process holds."""
    return InputError(
        f"Another process is training in {path}, which was left as it is. "
        "Wait for it, stop it, or choose another run_dir."
    )


# Reading


def read_settings(folder: Location) -> tuple[dict[str, Any], dict[str, Any]]:
    """A run's config.yaml and meta.json, as they are stored. The run may be in a pack."""
    folder = locate(folder)
    meta = read_json(folder / META)
    check_format(meta.get("format"), folder / META)
    return read_stored_yaml(folder / CONFIG), meta


def check_format(found: object, source: Location) -> None:
    """Raise InputError unless `found`, the format number in the file `source`, can be read."""
    if isinstance(found, int) and found > FORMAT:
        raise InputError(f"{source} has format {found}; this equidyn reads up to {FORMAT}. Upgrade equidyn.")
    if found != FORMAT:
        raise InputError(f"{source} was not written by equidyn: it has no format number. Check the path.")


def read_json(path: Place) -> dict[str, Any]:
    """The mapping in a JSON file. Raises InputError if it is missing or damaged."""
    return read_mapping(path, lambda: json.loads(path.read_bytes().decode("utf-8-sig")))


def read_stored_yaml(path: Place) -> dict[str, Any]:
    """The mapping in a YAML file that equidyn wrote: plain data, within the size limits of any config."""

    def parse() -> Any:
        text = read_bounded(cast(Path, path), MOST_STORED_BYTES).decode("utf-8-sig")
        try:
            content = _parse_by_section(text)
            # Each section has been checked. Only a long text adds up to too much, or aliases nest too deep.
            if len(text) > MOST_VALUES // 2 or "*" in text:
                check_content(content, "it")
        except InputError as error:
            raise InputError(f"Cannot read {path}: {error}") from None
        return content

    return read_mapping(path, parse)


def read_mapping(path: Place, parse: Callable[[], Any]) -> dict[str, Any]:
    """What `parse` makes of the file `path`, or an InputError that names the file."""
    try:
        content = parse()
    except InputError:
        raise
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore the file, or leave this run out.") from None
    except (ValueError, RecursionError, yaml.YAMLError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged: it does not parse. Restore the file, or leave this run out.")
    return content


def parse_yaml(text: str, loader: Any = _LOADER) -> Any:
    """The document, once its size has been checked."""
    check_yaml(yaml.parse(text, _LOADER), "it")
    return yaml.load(text, loader)


def _parse_by_section(text: str) -> Any:
    """YAML is slow to parse, and the runs of a sweep share most sections, so each is parsed once."""
    sections = _TOP_LEVEL_KEY.split(text)
    if "*" in text or len(sections) > _MAX_SECTIONS:  # aliases reach across them, and are counted together
        return parse_yaml(text)
    config: dict[str, Any] = {}
    try:
        for section in sections:
            config |= pickle.loads(_parse_section(section))
    except (yaml.YAMLError, TypeError):  # such as a comment before the first key
        return parse_yaml(text)
    return config


@lru_cache(maxsize=256)
def _parse_section(text: str) -> bytes:
    """Pickled here, so that each caller gets a copy of its own."""
    return pickle.dumps(parse_yaml(text))
