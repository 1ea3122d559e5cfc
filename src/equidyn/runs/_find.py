"""Finding the runs in folders and packs."""

import os
import warnings
import zlib
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path

from equidyn.errors import InputError
from equidyn.files import Location
from equidyn.runs._archive import Packed, Place, is_pack, locate
from equidyn.runs._csv_logger import CSV_METRICS, HPARAMS, is_csv_run
from equidyn.runs._folder import CHECKPOINTS, CONFIG, META, is_stub, read_json
from equidyn.runs._logged import LOGGED
from equidyn.runs._metrics import METRICS

_HOLD_NO_RUNS = (CHECKPOINTS, "wandb", "tensorboard")  # in a run's folder


def find_runs(paths: Iterable[Location | Iterable[Location]]) -> list[Place]:
    """Each run in or below `paths`, once."""
    named = [path for item in paths for path in ([item] if isinstance(item, str | os.PathLike) else item)]
    if not named:
        raise InputError("No runs were named. Pass a run folder, or a folder of them.")
    found: dict[Path, Place] = {}
    for root in map(locate, named):
        if not (root.entries() if isinstance(root, Packed) else root.is_dir()):
            raise InputError(f"{root} is not a folder. Pass a run folder, a folder of them, or a pack.")
        runs = list(_runs_below(root, set()))
        if not runs:
            raise InputError(
                f"There is no run in {root}: no {METRICS} below it, nor a CSVLogger's {CSV_METRICS}. "
                "Check the path, or train first."
            )
        for run in runs:
            found.setdefault(Path(run).resolve(), run)
    return _without_copies(list(found.values()))


def check_repeatable(path: Location) -> None:
    """Raise InputError unless `path` is one run of `equidyn train`, in a folder or in a pack."""
    folder = locate(path)
    if not (folder / META).is_file():
        inside = next(_runs_below(folder, set()), None) if isinstance(folder, Packed) else None
        raise InputError(
            f"{path} holds no run to repeat: it has no {META}. Name the folder of one run"
            + (f", such as {inside}." if inside else ".")
        )
    if LOGGED in read_json(folder / META):
        raise InputError(f"{path} was trained by a program of your own. To repeat it, run that program.")


def check_has_weights(path: Path) -> None:
    """Raise InputError if `path` is of a kind that never has checkpoints of `equidyn train`."""
    if any(map(is_pack, (path, *path.parents))):
        raise InputError(f"{path} is packed, and a pack has no checkpoints. Name the folder that was packed.")
    if (path / META).is_file() and LOGGED in read_json(path / META):
        raise InputError(
            f"{path} was trained by a program of your own. Load its checkpoints with that program."
        )


def children(folder: Place) -> tuple[dict[str, Place], dict[str, Place]]:
    """The subfolders, packs among them, and the files, each in the order of their names."""
    if isinstance(folder, Packed):
        is_folder = folder.entries()
    else:
        with os.scandir(folder) as entries:
            is_folder = {entry.name: entry.is_dir() for entry in entries}
    folders: dict[str, Place] = {}
    files: dict[str, Place] = {}
    for name in sorted(is_folder):
        child = folder / name
        if is_folder[name]:
            folders[name] = child
        elif name.endswith(".zip") and isinstance(child, Path) and is_pack(child):
            folders[name] = locate(child)
        else:
            files[name] = child
    return folders, files


def is_first_visit(folder: Place, visited: set[Path]) -> bool:
    """Links are followed, since that is how users gather runs, and may form a loop."""
    if isinstance(folder, Packed):
        return True
    real = folder.resolve()
    is_new = real not in visited
    visited.add(real)
    return is_new


def _runs_below(folder: Place, visited: set[Path]) -> Iterator[Place]:
    if not is_first_visit(folder, visited):
        return
    folders, files = children(folder)
    if METRICS in files and META not in files and isinstance(folder, Path) and is_stub(folder):
        warnings.warn(f"The run in {folder} has not begun, and is left out.", stacklevel=1)
        return
    if is_run := METRICS in files or is_csv_run(folder, files):
        yield folder
    for name, child in folders.items():
        if not name.startswith(".") and not (is_run and name in _HOLD_NO_RUNS):
            yield from _runs_below(child, visited)


def _without_copies(runs: list[Place]) -> list[Place]:
    """A run that is both in a folder and in a pack, or in two packs, counts where it has most values."""
    sources = [run.archive if isinstance(run, Packed) else None for run in runs]
    if len(set(sources)) == 1:
        return runs
    keys, copies = [], dict[Hashable, list[tuple[int, bool, int]]]()
    for i, run in enumerate(runs):
        key, size = _identity(run)
        keys.append(key)
        copies.setdefault(key, []).append((size, sources[i] is None, i))
    best = {key: sources[max(found)[2]] for key, found in copies.items()}
    return [run for run, key, source in zip(runs, keys, sources, strict=True) if source is best[key]]


def _identity(run: Place) -> tuple[Hashable, int]:
    """What a run's copies share, and the size of this one's metrics."""
    is_ours = (run / METRICS).is_file()
    metrics, settings = (run / METRICS, run / CONFIG) if is_ours else (run / CSV_METRICS, run / HPARAMS)
    meta = read_json(run / META) if is_ours else {}
    size = metrics.size() if isinstance(metrics, Packed) else metrics.stat().st_size
    if LOGGED in meta:
        return meta[LOGGED]["run"], size
    origin = str(meta.get("started") or zlib.crc32(metrics.read_bytes()))
    return (settings.read_bytes() if settings.is_file() else None, origin), size
