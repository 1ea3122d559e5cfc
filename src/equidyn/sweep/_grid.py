"""From a sweep's arguments, and its file if it has one, to the overrides of each run."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from equidyn.config.compose import is_path, respelled, split_override
from equidyn.config.folders import search_path
from equidyn.config.hydra_api import expand, parse
from equidyn.config.identity import frozen
from equidyn.config.yaml_files import is_name, leaves
from equidyn.errors import InputError, nearest
from equidyn.limits import check_runs
from equidyn.runs import is_incidental
from equidyn.sweep._file import SweepFile, as_typed, read_file, take_folder, take_launcher

Axes = dict[str, list[str]]  # the values of each key, as they would be typed
Case = tuple[dict[str, set[Hashable]], Axes]  # the values that a condition asks for, and what it sets
_PATHS = re.compile(r"""\s*('[^']*'|"[^"]*"|[^,]+)""")
_WORDS = re.compile(r"[\w.+-]+(,[\w.+-]+)*")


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
    runs = _runs(list(source.parts()), typed_axes, folders)
    return Grid(runs, folder or _default_folder(file, typed_axes), stored | given, own_folders)


def _runs(parts: Sequence[SweepFile], typed: Axes, folders: Sequence[Path]) -> list[dict[str, str]]:
    """The runs are counted before they are listed: first without `when`, which can only add to them."""
    grids: list[tuple[Axes, list[Case]]] = []
    count = 0
    for part in parts:
        own = []
        for written in part.grids:
            own.append(_axes(written, folders))
            check_runs(count := count + _size(own[-1] | typed))
        cases = _cases(part.when, own, part.file, folders) if part.file else []
        grids += [(axes | typed, cases) for axes in own]

    runs: list[dict[str, str]] = []
    earlier: set[frozenset[tuple[str, str]]] = set()
    for axes, cases in grids:
        extended = []
        for run in _product(axes):
            extra: Axes = {}
            for condition, settings in cases:
                if all(key in run and _meaning(run[key]) in values for key, values in condition.items()):
                    extra |= {key: values for key, values in settings.items() if key not in typed}
            check_runs(count := count + _size(extra) - 1)
            extended.append((run, extra))
        grid = [run | more for run, extra in extended for more in _product(extra)]
        # Typed keys can make two grids' runs the same, which is no slip to warn of.
        runs += [run for run in grid if frozenset(run.items()) not in earlier]
        earlier.update(frozenset(run.items()) for run in grid)
    return runs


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
        elif is_name(key) and _WORDS.fullmatch(text):
            axes[key] = text.split(",")  # Hydra would make 1.1 of 1.10
        else:
            axes[key] = expand(key, respelled(key, text), folders)
        check_runs(sum(map(len, axes.values())) - len(axes))  # there are at least so many
        if not axes[key]:
            raise InputError(f"{key} has no values. For one value that is an empty list, write [[]].")
    return axes


def _cases(when: object, grids: Sequence[Axes], file: Path, folders: Sequence[Path]) -> list[Case]:
    """Each condition, and what it sets. One that no run of the file meets is a slip of the pen."""
    if not isinstance(when, dict) or not all(isinstance(case, dict) for case in when.values()):
        raise InputError(f"In {file}, `when` needs entries such as `model=cnn: {{optimizer.lr: 1e-2}}`.")
    keys = {key for axes in grids for key in axes}

    @cache
    def meanings(key: str) -> dict[Hashable, str]:
        return {_meaning(value): value for axes in grids for value in axes.get(key, [])}

    cases = []
    for text, settings in when.items():
        condition = _axes(dict(map(split_override, str(text).split())), folders)
        for key, values in condition.items():
            if key not in keys:
                raise InputError(
                    f"In {file}, `when` asks for {key}, which it does not set.{nearest(key, keys)}"
                )
            for value in values:
                if _meaning(value) not in meanings(key):
                    hint = nearest(value, meanings(key).values())
                    raise InputError(f"In {file}, no run has {key}={value}.{hint}")
        written = leaves(settings, file)
        if take_launcher(written) or take_folder(written):
            raise InputError(f"In {file}, `when` sets the launcher or the folder. All runs share these.")
        asked = {key: set(map(_meaning, values)) for key, values in condition.items()}
        cases.append((asked, _axes(written, folders)))
    return cases


@cache
def _meaning(text: str) -> Hashable:
    """Equal for equal values, since 1e-3 is 0.001."""
    if re.fullmatch(r"0|[1-9][0-9]{0,17}", text):  # Hydra's parser takes long over a range of seeds
        return int(text)
    override = parse(text)
    return frozen(text if override is None or override.is_sweep_override() else override.value())


def _size(axes: Axes) -> int:
    return math.prod(map(len, axes.values()))


def _product(axes: Axes) -> Iterator[dict[str, str]]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
