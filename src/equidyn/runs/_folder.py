"""One training process to a run folder. The system frees the lock when its holder dies, however it dies."""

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
from typing import Any

import yaml
from filelock import FileLock, Timeout

from equidyn.config.limits import MOST_STORED_BYTES, check_content, check_yaml, read_bounded
from equidyn.errors import InputError
from equidyn.files import SCRATCH, flush, is_disk_full, replacing
from equidyn.runs._metrics import METRICS, START, Mark, advanced, append_metrics, take_back

LOCK = ".training.lock"
_PATIENCE = 0.5  # seconds; `is_held` takes the lock for an instant


@contextmanager
def holding(path: Path) -> Iterator[None]:
    """Create the folder if need be, and keep other training processes out of it."""
    lock = FileLock(path / LOCK, timeout=_PATIENCE)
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


def is_held(path: Path) -> bool:
    """Whether a live process is training in `path`."""
    try:
        if (path / LOCK).exists():
            with FileLock(path / LOCK, timeout=_PATIENCE):
                pass
    except OSError as error:  # in a folder that is read-only to us, there is no telling
        return isinstance(error, Timeout)
    return False


def in_use(path: Path) -> InputError:
    return InputError(
        f"Another process is training in {path}, which was left as it is. "
        "Wait for it, stop it, or choose another run_dir."
    )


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


def record_path(folder: Path, number: int) -> Path:
    return folder / "measurements" / f"{number}.json"


class Measurement:
    """Takes the run's next free `number`, and stores `record`, the settings, under it.

    Its `status` there is "running" until `end` gives it another.
    """

    def __init__(self, folder: Path, record: Mapping[str, Any]) -> None:
        self.folder, self._record = folder, dict(record)
        try:
            record_path(folder, 1).parent.mkdir(exist_ok=True)
            self.number = next(number for number in count(1) if _claim(record_path(folder, number)))
            self._write(status="running")
        except OSError as error:
            fix = "Make room, or name" if is_disk_full(error) else "Name"
            raise InputError(
                f"Cannot write into {folder}: {error.strerror}. {fix} another folder with run_dir=..."
            ) from None

    def end(self, status: str = "finished", **facts: Any) -> None:
        """The lines reach the disk before the record says that they are all there."""
        if status == "finished" and (self.folder / METRICS).exists():
            flush(self.folder / METRICS)
        self._write(status=status, **facts)

    def _write(self, **facts: Any) -> None:
        with replacing(record_path(self.folder, self.number)) as scratch:
            scratch.write_text(json.dumps(self._record | facts, indent=1) + "\n", "utf-8")

    def append(self, step: int, epoch: int, metrics: Mapping[str, float | None]) -> None:
        append_metrics(self.folder, {"step": step, "epoch": epoch, "measurement": self.number, **metrics})


def _claim(path: Path) -> bool:
    """Of several processes that race here, exactly one succeeds."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


_TOP_LEVEL_KEY = re.compile(r"(?<=\n)(?=\w+:\s)")
_MOST_SECTIONS = 100
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_settings(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """A run's config.yaml and meta.json."""
    meta = read_mapping(folder / META)
    check_format(meta.get("format"), folder / META)
    return read_stored_yaml(folder / CONFIG), meta


def read_mapping(path: Path) -> dict[str, Any]:
    """Of a JSON file."""
    return _read(path, lambda: json.loads(path.read_text("utf-8-sig")))


def read_stored_yaml(path: Path) -> dict[str, Any]:
    """Of a YAML file that equidyn wrote. It is plain data, within the limits of any config."""

    def parse() -> Any:
        text = read_bounded(path, MOST_STORED_BYTES).decode("utf-8-sig")
        try:
            content = _parse_config(text)
            check_content(content, "it")
        except InputError as error:
            raise InputError(f"Cannot read {path}: {error}") from None
        return content

    return _read(path, parse)


def _read(path: Path, parse: Callable[[], Any]) -> dict[str, Any]:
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


def _parse_yaml(text: str) -> Any:
    check_yaml(yaml.parse(text, _LOADER), "it")
    return yaml.load(text, _LOADER)


def _parse_config(text: str) -> Any:
    """YAML is slow to parse, and the runs of a sweep share most sections, so each is parsed once."""
    sections = _TOP_LEVEL_KEY.split(text)
    if "*" in text or len(sections) > _MOST_SECTIONS:  # aliases reach across them, and are counted together
        return _parse_yaml(text)
    config: dict[str, Any] = {}
    try:
        for section in sections:
            config |= pickle.loads(_parse_section(section))
    except (yaml.YAMLError, TypeError):  # such as a comment before the first key
        return _parse_yaml(text)
    return config


@lru_cache(maxsize=256)
def _parse_section(text: str) -> bytes:
    """Pickled here, so that each caller gets a copy of its own."""
    return pickle.dumps(_parse_yaml(text))
