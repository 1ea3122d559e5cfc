"""Finding the files of a data set: in a folder, in a zip archive, or by a pattern."""

import glob
import hashlib
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath

from equidyn.data._cache import made_once
from equidyn.data.files._numbering import natural
from equidyn.errors import InputError

_LEGACY_SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".h5", ".hdf5", ".hdf", ".nc", ".mat")
SUFFIXES = (*_LEGACY_SUFFIXES, ".nc3", ".nc4", ".cdf", ".zarr")
_ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")


@dataclass(frozen=True)
class File:
    """A file called `name`, which may be the `member` of a zip `archive`."""

    name: Path
    archive: zipfile.ZipFile | None = None
    member: str = ""

    def on_disk(self, data_dir: Path) -> Path:
        """Where it can be read. A member is unpacked once, under a name that changes with its content."""
        if self.archive is None:
            return self.name
        archive, entry = self.archive, self.archive.getinfo(self.member)

        def unpack(scratch: Path) -> None:
            with archive.open(entry) as source, scratch.open("wb") as target:  # checks the CRC
                shutil.copyfileobj(source, target)

        identity = f"{Path(str(archive.filename)).name} {self.member} {entry.CRC} {entry.file_size}"
        digest = hashlib.sha256(identity.encode(errors="replace")).hexdigest()
        with reading(self.name):
            return made_once(data_dir / ".unpacked" / digest[:2] / digest[2:], unpack)


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Name the file in whatever goes wrong. The readers have too many types of error to list."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except (PermissionError, FileNotFoundError) as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the file.") from None
    except Exception as error:
        raise InputError(f"{name} is truncated or damaged ({error}). Replace it with a good copy.") from None


def matches(pattern: object) -> list[Path]:
    """What the value of `data.path` names. This reads no file."""
    if not isinstance(pattern, str | Path) or not str(pattern):
        raise InputError(f"data.path is {pattern!r}. Set it to a file, a folder, a zip or a pattern with *.")
    path = Path(pattern).expanduser()
    found = [path] if path.exists() else [*map(Path, glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if not found:
        raise InputError(f"data.path={pattern} names nothing, seen from {Path.cwd()}. Correct it.")
    return found


def files_in(paths: Sequence[Path], legacy: bool = False) -> list[File]:
    """The files among `paths`, and the array files at any depth of its folders and zips, in natural order.

    A Zarr store counts as one file. `legacy` finds and sorts as `data.reader=1` does.
    """
    files, suffixes = set(), _LEGACY_SUFFIXES if legacy else SUFFIXES
    for path in paths:
        if _is_zarr_folder(path):
            files.add(File(path))
        elif path.is_dir():
            files |= {
                File(one)
                for one in _below(path)
                if _is_data(one.relative_to(path), suffixes) or (one.is_dir() and not legacy)
            }
        elif path.suffix.lower() == ".zip":
            with reading(path):
                archive = zipfile.ZipFile(path)  # closed with the last of its files
            # Some Windows archivers write backslashes.
            members = {member: PurePath(member.replace("\\", "/")) for member in archive.namelist()}
            found = {
                File(path / name, archive, member)
                for member, name in members.items()
                if _is_data(name, suffixes) and not member.endswith("/")
            }
            files |= found or ({File(path)} if zarr_roots(archive) else set())
        else:
            files.add(File(path))
    if not files:
        raise InputError(f"{paths[0]} holds no file that ends in {', '.join(SUFFIXES)}. Correct the path.")
    return sorted(files, key=lambda file: natural(str(file.name), signed=not legacy))


def zarr_roots(archive: zipfile.ZipFile) -> list[str]:
    """The folders of `archive` at which Zarr stores begin; "" stands for the archive itself."""
    nodes = {path.parent for path in map(PurePath, archive.namelist()) if path.name in _ZARR_MARKERS}
    return sorted("/".join(node.parts) for node in nodes if nodes.isdisjoint(node.parents))


def _is_zarr_folder(path: Path) -> bool:
    with reading(path):
        return path.is_dir() and any((path / marker).is_file() for marker in _ZARR_MARKERS)


def _below(folder: Path) -> Iterator[Path]:
    """Unlike `rglob`, this follows links and passes over no folder that it cannot read."""
    with reading(folder):
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    for entry in entries:
        yield from _below(entry) if entry.is_dir() and not _is_zarr_folder(entry) else [entry]


def _is_data(name: PurePath, suffixes: Sequence[str]) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in name.parts)
    return name.suffix.lower() in suffixes and not hidden
