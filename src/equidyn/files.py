"""Writing a file so that readers see all of it or none of it, and noticing one that was damaged later."""

import errno
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

Location: TypeAlias = str | os.PathLike[str]
"""A path as a public function takes it."""

SCRATCH = ".*.part"
"""Matches what a writer leaves behind if it is killed."""

_DIRECTORY_FLAG = 0x10  # of a zip entry's attributes


def as_path(location: Location) -> Path:
    """With `~` expanded, as a shell would."""
    return Path(location).expanduser()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`; it takes the place of `path` if the block succeeds.

    The content reaches the disk before the name does, so not even a power cut leaves half a file.
    """
    scratch = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        yield scratch
        flush(scratch)
        scratch.replace(path)
        with suppress(OSError):  # not every file system can flush a folder
            flush(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def replace_text(path: Path, text: str) -> None:
    """Write `text` as UTF-8 through `replacing`, with its line ends as they are."""
    with replacing(path) as scratch:
        scratch.write_text(text, "utf-8", newline="")


def is_disk_full(error: BaseException) -> bool:
    """Also if a quota or a limit on a file's size was reached."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def flush(path: Path) -> None:
    """Wait until `path` is on the disk. A network file system may report only now that it is full."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_archive(path: Path) -> None:
    """Raise ValueError unless `path` is a zip archive, as torch.save writes, whose checksums hold.

    torch.load ignores them, and hands back changed weights.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            # For an entry flagged as a folder, torch reads nothing and returns whatever was in memory.
            flagged = (
                entry.filename for entry in archive.infolist() if entry.external_attr & _DIRECTORY_FLAG
            )
            damaged = next(flagged, None) or archive.testzip()
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # a damaged header can make zipfile raise nearly anything
        raise ValueError(f"{path} is not a whole archive: {error}") from None
    if damaged is not None:
        raise ValueError(f"The entry {damaged} of {path} has changed since it was written.")
