"""Packing a folder of runs into one zip file."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from equidyn.errors import InputError
from equidyn.files import Location, as_path, replacing
from equidyn.runs._archive import MARK, Place, is_pack, locate
from equidyn.runs._find import children, find_runs, is_first_visit
from equidyn.runs._folder import CHECKPOINTS, LOCK, is_held, is_stub

_CHECKPOINT = re.compile(rf"(.*/)?{CHECKPOINTS}/.*|.*\.(ckpt|pt|pth|safetensors)", re.DOTALL)
_TRANSIENT = re.compile(r"\..*\.(lock|part)")
_UNIX, _READABLE_FILE = 3, 0o100644 << 16  # as a zip entry spells them


class Pack(NamedTuple):
    """The file that `pack_runs` wrote, its number of runs, and the number of checkpoint files left out."""

    path: Path
    runs: int
    checkpoints: int


def pack_runs(folder: Location, out: Location | None = None) -> Pack:
    """Write all that is in and below `folder`, but for checkpoints, into a zip file. `folder` stays.

    The same names and contents give the same bytes, whatever the files' dates, owners and order.

    Args:
        folder: A sweep, or any folder of runs.
        out: The pack. The default is `<folder>.zip`. An earlier pack is replaced if that loses no run.

    Raises:
        InputError: `folder` holds no run, or `out` cannot be written or replaced.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> from equidyn.runs import RunFolder, load_runs
        >>> with TemporaryDirectory() as top:
        ...     RunFolder(Path(top, "sweep", "a"), {"seed": 0}, {}).append(10, 0, {"val/loss": 0.25})
        ...     load_runs(pack_runs(f"{top}/sweep").path)["value"].tolist()
        [0.25]
    """
    root = locate(folder)
    if not isinstance(root, Path):
        raise InputError(f"{root} is packed already. Name a folder of runs.")
    if out is None:
        out = f"{root.resolve() if root.name in ('', '..') else root}.zip"
    path = as_path(out)
    if path.suffix != ".zip":
        raise InputError(f"A pack is a zip file. Name it {path}.zip, not {path}.")
    runs = find_runs([root])
    _check_replaceable(path, root)
    if live := [run for run in runs if isinstance(run, Path) and is_held(run)]:
        warnings.warn(f"{len(live)} runs are still training, such as {live[0]}. Pack again.", stacklevel=2)
    files = {name: file for name, file in _files(root, "", set()) if not _is_within(file, path)}
    checkpoints = set(filter(_CHECKPOINT.fullmatch, files))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
            archive.comment = MARK
            for name in sorted(files.keys() - checkpoints):
                entry = zipfile.ZipInfo(name)  # with a fixed date
                entry.create_system, entry.external_attr = _UNIX, _READABLE_FILE
                archive.writestr(entry, files[name].read_bytes(), zipfile.ZIP_DEFLATED)
    except OSError as error:
        raise InputError(f"Cannot pack {root} into {path}: {error}. Mend that, and try again.") from None
    return Pack(path, len(runs), len(checkpoints))


def _check_replaceable(path: Path, root: Path) -> None:
    if not path.exists():
        return
    if not is_pack(path):
        raise InputError(f"{path} exists and is no pack, so it was left as it is. Choose another name.")
    kept = find_runs([root, path])  # a run stays in the pack here unless the folder has all of it
    if lost := [run for run in kept if _is_within(run, path)]:
        raise InputError(
            f"{path} has {len(lost)} runs that {root} does not hold in full, such as {lost[0]}, so it "
            "was left as it is. Choose another name, or delete it."
        )


def _is_within(place: Place, pack: Path) -> bool:
    return not isinstance(place, Path) and place.archive.file.resolve() == pack.resolve()


def _files(folder: Place, prefix: str, visited: set[Path]) -> Iterator[tuple[str, Place]]:
    if not is_first_visit(folder, visited):
        return
    folders, files = children(folder)
    if LOCK in files and is_stub(Path(folder)):
        return
    for name, file in files.items():
        if file.is_file() and not _TRANSIENT.fullmatch(name):  # a broken link or a socket is no file
            yield prefix + name, file
    # In the order of `find_runs`, so that a run which has several paths gets the one that is read.
    for name in sorted(folders, key=lambda name: name.startswith(".")):
        yield from _files(folders[name], f"{prefix}{name}/", visited)
