"""Finding the files of a data set, and reading their names: the order of frames, and users' own splits."""

import glob
import hashlib
import re
import shutil
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import reduce
from itertools import pairwise
from pathlib import Path, PurePath

from equidyn.data._cache import write_once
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
            return write_once(data_dir / ".unpacked" / digest[:2] / digest[2:], unpack)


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
    return sorted(files, key=lambda file: natural_key(str(file.name), signed=not legacy))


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


_UNSIGNED = re.compile(r"(\d+(?:\.\d+)?)")
_SIGNED = re.compile(r"((?:(?<![^\W_])[-+])?\d+(?:\.\d+)?)")  # no sign directly after a letter or digit
_SCIENTIFIC = re.compile(r"((?:(?<![^\W_])[-+])?\d+(?:\.\d+(?:[eE][-+]?\d+)?|[eE][-+]\d+)?)")
_DATE = re.compile(  # year and month, then perhaps day, hour, minute and second
    r"(?<!\d)((?:1[89]|2[01])\d\d)([-_.]?)(\d\d)"
    r"(?:\2(\d\d)(?:[-_.T ]?(\d\d)(?:[-_:h]?(\d\d)(?:[-_:m]?(\d\d))?)?)?)?(?!\d)"
)


def natural_key(name: str, signed: bool = True) -> tuple[list[str | float], str]:
    """A key that sorts by the numbers in `name`. A hyphen after a letter or digit is no sign.

    >>> sorted(["t_10", "t_-1", "t_0.5", "t_2", "t_-2"], key=natural_key)
    ['t_-2', 't_-1', 't_0.5', 't_2', 't_10']
    >>> sorted(["t-10", "t-1", "t-2"], key=natural_key)
    ['t-1', 't-2', 't-10']
    """
    return _split_numbers(name, _SIGNED if signed else _UNSIGNED), name


def frame_order(names: Sequence[str], legacy: bool = False) -> list[int]:
    """The indices of the frames `names` in order of time. Refuses names that do not count up evenly.

    Unless `legacy`, a number may be signed, have an exponent, or be a date.

    >>> frame_order(["u_1.0e-01", "u_5.0e-02", "u_1.5e-01"])
    [1, 0, 2]
    """
    number = _UNSIGNED if legacy else _SCIENTIFIC
    order = sorted(range(len(names)), key=lambda i: _split_numbers(names[i], number))
    names = [names[i] for i in order]
    try:
        _check_consecutive(names, [_split_numbers(name, number) for name in names])
    except InputError:
        dated = [_split_numbers(_DATE.sub(_as_days, name), number) for name in names]
        if legacy or len({tuple(parts[::2]) for parts in dated}) > 1:
            raise
    else:
        return order
    _check_consecutive(names, dated)
    return order


def _split_numbers(name: str, number: re.Pattern[str]) -> list[str | float]:
    return [float(part) if i % 2 else part for i, part in enumerate(number.split(name))]


def _as_days(match: re.Match[str]) -> str:
    year, _, month, day, *clock = match.groups()
    try:
        date = datetime(int(year), int(month), int(day or 1), *(int(part or 0) for part in clock))  # type: ignore[arg-type]
    except ValueError:
        return match[0]
    return f"day {(date - datetime.min) / timedelta(days=1):.7f} "


def _check_consecutive(names: Sequence[str], parts: Sequence[list[str | float]]) -> None:
    for (name, a), (other, b) in pairwise(zip(names, parts, strict=True)):
        if a[::2] != b[::2] or a == b:
            raise InputError(
                f"{name} and {other} would be successive frames, but their names do not count up. "
                "Choose one series with a pattern, such as data.path='flow/velocity_*.npy'."
            )
    counters = [column for column in zip(*parts, strict=True) if len(set(column)) > 1]
    for steps in ([float(b) - float(a) for a, b in pairwise(column)] for column in counters):
        if min(steps) <= 0:
            at = steps.index(min(steps))
            raise InputError(
                f"{names[at]} and {names[at + 1]} may belong to different simulations: the names hold more "
                "than one counter. Give each simulation a folder of its own, with frames that count up."
            )
        if max(steps) > 1.5 * min(steps):  # leaves room for times that were rounded
            at = steps.index(max(steps))
            raise InputError(
                f"Frames are missing between {names[at]} and {names[at + 1]}: elsewhere the numbers are "
                f"{min(steps):g} apart. Add the frames, or renumber them if they are evenly spaced in time."
            )


_SPLIT_WORDS = ({"train", "training"}, {"val", "valid", "validation"}, {"test", "testing"})


def splits_by_name(names: Sequence[str], split: str) -> list[list[int]] | None:
    """With `split="name"`, the indices of `names` for training, validation (perhaps none) and test."""
    words = [Counter(re.findall("[a-z]+", name.lower())) for name in names]
    shared = reduce(Counter.__and__, words)  # such as the folders above
    own = [set(counts - shared) for counts in words]
    train, val, test = ([i for i, found in enumerate(own) if found & role] for role in _SPLIT_WORDS)
    if split != "name":
        if train and (val or test):
            warnings.warn(
                f"{names[train[0]]} and {names[(test or val)[0]]} are pooled and split afresh. "
                "To keep your own splits, set data.split=name.",
                stacklevel=1,
            )
        return None
    if not train or not test:
        raise InputError(
            "data.split=name needs files, folders or keys with the words train and test. Rename them."
        )
    places = Counter(train + val + test)
    for i, name in enumerate(names):
        if places[i] != 1:
            raise InputError(f"{name} names no one split. Put just one of train, val and test in its name.")
    return [train, val, test]
