"""Reading inside a pack, a zip file of run folders, as if it were a folder: `sweep.zip/cnn,seed=0`."""

import errno
import io
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Literal, Self, TypeAlias

from equidyn.errors import InputError
from equidyn.files import Location, as_path

MARK = b"equidyn runs"
"""The comment of a zip file that `pack_runs` wrote."""


class _Archive:
    def __init__(self, file: Path) -> None:
        try:
            self.zip = zipfile.ZipFile(file)
        except (OSError, zipfile.BadZipFile) as error:
            raise InputError(
                f"{file} is not a folder, nor a whole pack of runs ({error}). Pass a run folder, a folder of "
                "them, or a file from `equidyn pack`."
            ) from None
        self.file = file
        self.folders: dict[tuple[str, ...], dict[str, bool]] = defaultdict(dict)
        for entry in self.zip.infolist():
            parts = PurePosixPath(entry.filename).parts
            for depth, name in enumerate(parts):
                self.folders[parts[:depth]][name] = entry.is_dir() or depth + 1 < len(parts)


@dataclass(frozen=True)
class Packed:
    """A path inside a pack, with those of `Path`'s methods that reading a run needs."""

    archive: _Archive
    parts: tuple[str, ...] = ()

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.archive, (*self.parts, name))

    def __fspath__(self) -> str:
        return str(self)

    def __str__(self) -> str:
        return str(self.archive.file.joinpath(*self.parts))

    def entries(self) -> dict[str, bool]:
        """For each name in this folder, whether it is a folder."""
        return self.archive.folders.get(self.parts, {})

    def is_file(self) -> bool:
        return bool(self.parts) and self.archive.folders.get(self.parts[:-1], {}).get(self.parts[-1]) is False

    def size(self) -> int:
        return self.archive.zip.getinfo("/".join(self.parts)).file_size

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read()

    @contextmanager
    def open(self, mode: Literal["rb"]) -> Iterator[IO[bytes]]:
        if not self.is_file():
            raise FileNotFoundError(errno.ENOENT, "No such file in the pack")
        try:
            with self.archive.zip.open("/".join(self.parts)) as file:
                yield file
        except MemoryError:
            raise
        except Exception as error:  # a damaged entry can make zipfile raise nearly anything
            raise InputError(f"{self} is damaged ({error}). Copy or pack the runs again.") from None


Place: TypeAlias = Path | Packed
"""A file or a folder, on the disk or in a pack."""


def locate(path: Location) -> Place:
    """The folder `path`, which may be a pack or lie in one."""
    if isinstance(path, Packed):
        return path
    path = as_path(path)
    if path.is_dir() or (file := next(filter(Path.is_file, (path, *path.parents)), None)) is None:
        return path
    return Packed(_Archive(file), path.relative_to(file).parts)


def is_pack(file: Path) -> bool:
    """Whether `pack_runs` wrote `file`. A zip file's comment is its end."""
    if not file.is_file() or file.stat().st_size < len(MARK):
        return False
    with file.open("rb") as content:
        content.seek(-len(MARK), io.SEEK_END)
        return content.read() == MARK
