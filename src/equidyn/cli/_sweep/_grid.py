"""From a sweep's arguments, and its file if it has one, to the overrides of each run."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from equidyn.cli._config import is_path, split_override
from equidyn.cli._folders import search_path
from equidyn.cli._hydra import MOST_RUNS, expand, parse
from equidyn.cli._sweep._file import SweepFile, as_typed, read_file, take_folder, take_launcher
from equidyn.cli._yaml import leaves
from equidyn.errors import InputError, nearest
from equidyn.runs import is_incidental

Axes = dict[str, list[str]]  # the values of each key, as they would be typed
_PATHS = re.compile(r"""\s*('[^']*'|"[^"]*"|[^,]+)""")


@dataclass(frozen=True)
class Grid:
    """`runs` has the overrides of each run, and `launcher` the `hydra*` keys as typed."""

    runs: list[dict[str, str]]
    folder: Path
    launcher: dict[str, str]
    own_folders: list[Path]


def read_grid(arguments: Sequence[str], own_folders: Sequence[Path]) -> Grid:
    """A typed key takes the place of the file's, in its `when` sections too."""
    names = [word for word in arguments if _is_file(word)]
    if len(names) > 1:
        raise InputError(f"A sweep has one file, not {' and '.join(names)}. Run them one after the other.")
    file = Path(names[0]).expanduser() if names else None
    typed = dict(split_override(word) for word in arguments if word not in names)
    source = read_file(file) if file else SweepFile(None, [{}], {}, [], [], {}, None)
    own_folders = [*own_folders, *(folder for part in source.parts() for folder in part.config_dirs)]
    folders = search_path(own_folders)

    stored, given = source.launcher, take_launcher(typed)
    if given.get("hydra/launcher", chosen := stored.get("hydra/launcher")) != chosen and chosen:
        stored = {}  # they are the settings of the other launcher
    folder = take_folder(typed) or source.folder
    typed_axes = _axes(typed, folders)
    # Typed keys can make two grids' runs the same, which is no slip to warn of.
    runs: list[dict[str, str]] = []
    for grid in (grid for part in source.parts() for grid in _runs(part, typed_axes, folders)):
        earlier = {frozenset(run.items()) for run in runs}
        runs += [run for run in grid if frozenset(run.items()) not in earlier]
    return Grid(runs, folder or _default_folder(file, typed_axes), stored | given, own_folders)


def _runs(source: SweepFile, typed: Axes, folders: Sequence[Path]) -> Iterator[list[dict[str, str]]]:
    """Those of each of the file's own grids."""
    grids = [_axes(written, folders) for written in source.grids]
    values = {key: [value for axes in grids for value in axes.get(key, [])] for axes in grids for key in axes}
    cases = _cases(source.when, values, source.file, folders) if source.file else []
    for grid in grids:
        runs = []
        for run in _product(grid | typed):
            extra: Axes = {}
            for condition, axes in cases:
                if all(_among(run.get(key), values) for key, values in condition.items()):
                    extra |= {key: values for key, values in axes.items() if key not in typed}
            runs += [run | more for more in _product(extra)]
        yield runs


def _is_file(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml")) and ("=" not in word or Path(word).is_file())


def _default_folder(file: Path | None, typed: Axes) -> Path:
    """The same for the same command, and after seeds, models or values of a swept key have been added."""
    if file:
        name = file.resolve().parent.name if file.stem == "sweep" else file.stem
    else:
        experiments = typed.get("experiment", ["quick"])
        name = f"sweep-{experiments[0]}" if len(experiments) == 1 else "sweep"
    free = ("seed", "model") if file else ("seed", "model", "experiment")
    others = {key: values for key, values in typed.items() if key not in free and not is_incidental(key)}
    fixed = sorted((key, values if len(values) == 1 else []) for key, values in others.items())
    return Path("runs", f"{name}-{digest(fixed)}" if fixed else name)


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:6]


def _axes(values: Mapping[str, Any], folders: Sequence[Path]) -> Axes:
    """In a file, a list gives the values to sweep over, and text is read as on the command line."""
    axes = {}
    for key, value in values.items():
        text = as_typed(value)
        if isinstance(value, list):
            axes[key] = [as_typed(item) for item in value]
        elif key == "data_dir" or (is_path(key, text) and Path(text).expanduser().exists()):
            axes[key] = [text]
        elif is_path(key, text) and not re.fullmatch(r"\w+\(.*\)", text):
            axes[key] = _PATHS.findall(text) or [text]  # Hydra would escape a space, and make 0.1 of 0.10
        else:
            axes[key] = expand(key, text, folders)
        if not axes[key]:
            raise InputError(f"{key} has no values. For one value that is an empty list, write [[]].")
    return axes


def _cases(when: object, grid: Axes, file: Path, folders: Sequence[Path]) -> list[tuple[Axes, Axes]]:
    """Each condition, and what it sets. One that no run of the file meets is a slip of the pen."""
    if not isinstance(when, dict) or not all(isinstance(case, dict) for case in when.values()):
        raise InputError(f"In {file}, `when` needs entries such as `model=cnn: {{optimizer.lr: 1e-2}}`.")
    cases = []
    for text, settings in when.items():
        condition = _axes(dict(map(split_override, str(text).split())), folders)
        for key, values in condition.items():
            if key not in grid:
                raise InputError(
                    f"In {file}, `when` asks for {key}, which it does not set.{nearest(key, grid)}"
                )
            for value in values:
                if not _among(value, grid[key]):
                    raise InputError(f"In {file}, no run has {key}={value}.{nearest(value, grid[key])}")
        written = leaves(settings, file)
        if take_launcher(written) or take_folder(written):
            raise InputError(f"In {file}, `when` sets the launcher or the folder. All runs share these.")
        cases.append((condition, _axes(written, folders)))
    return cases


def _among(text: str | None, values: Sequence[str]) -> bool:
    """By value, since 1e-3 is 0.001."""

    def meaning(text: str) -> object:
        override = parse(text)
        return text if override is None or override.is_sweep_override() else override.value()

    return text is not None and meaning(text) in map(meaning, values)


def _product(axes: Axes) -> Iterator[dict[str, str]]:
    if math.prod(map(len, axes.values())) > MOST_RUNS:
        raise InputError(f"This sweep has over {MOST_RUNS:,} runs. Give fewer values, or split it.")
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
