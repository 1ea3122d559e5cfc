"""Reading a sweep file, and the files that it names."""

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

from equidyn.config.compose import is_path, respelled, split_override, typed_path
from equidyn.config.hydra_api import expand, parse
from equidyn.config.identity import frozen
from equidyn.config.limits import MOST_FILES, Budget, check_depth, check_runs
from equidyn.config.yaml_files import is_name, leaves, read_yaml, search_path
from equidyn.errors import InputError, nearest
from equidyn.runs import is_incidental

_FILE_KEY = re.compile(r"(config_dir|when|grids)\b")


@dataclass(frozen=True)
class SweepFile:
    """Its own grids by dotted key, and the files that it `includes`."""

    file: Path | None
    grids: list[dict[str, Any]]
    when: object
    includes: list["SweepFile"]
    config_dirs: list[Path]
    launcher: dict[str, str]
    folder: Path | None

    def parts(self) -> Iterator["SweepFile"]:
        yield self
        for included in self.includes:
            yield from included.parts()


def read_file(file: Path) -> SweepFile:
    return _read_file(file, (), [], Budget(f"{file}, with the files that it names,"))


def _read_file(file: Path, within: tuple[Path, ...], read: list[Path], budget: Budget) -> SweepFile:
    """`within` are the files that lead to this one. `read` and `budget` count all of the sweep's."""
    if file.resolve() in within:
        raise InputError(f"{file} includes itself. Take it out of `grids`.")
    check_depth(len(within), f"Through `grids`, {file}")
    read.append(file)
    if len(read) > MOST_FILES:
        raise InputError(f"{read[0]} names over {MOST_FILES:,} files, through `grids`. Name fewer.")
    content = read_yaml(file)[1]
    budget.add_content(content)
    beside, when = content.pop("config_dir", None), content.pop("when", None) or {}
    entries = content.pop("grids", [{}])
    if not (isinstance(entries, list) and entries and all(isinstance(e, str | dict) for e in entries)):
        raise InputError(
            f"In {file}, `grids` needs a list of entries such as `{{model: cnn}}` or `other.yaml`."
        )
    common = leaves(content, file)
    launcher, folder = take_launcher(common), take_folder(common)
    own = [leaves(entry, file) for entry in entries if isinstance(entry, dict)]
    for keys in own:
        if take_launcher(keys) or take_folder(keys) or any(_FILE_KEY.match(key) for key in keys):
            raise InputError(
                f"In {file}, an entry of `grids` sets the launcher, the folder, `config_dir`, `when` or "
                "`grids`. Put these at the top of the file."
            )
    if not own and (common or when):
        raise InputError(
            f"In {file}, {next(iter(common), '`when`')} would change nothing, since the files in `grids` "
            "keep their own keys. Set it there, or on the command line."
        )
    named = [file.parent / Path(entry).expanduser() for entry in entries if isinstance(entry, str)]
    includes = [_read_file(other, (*within, file.resolve()), read, budget) for other in named]
    config_dirs = [] if beside is None else [file.parent / Path(str(beside)).expanduser()]
    return SweepFile(file, [common | keys for keys in own], when, includes, config_dirs, launcher, folder)


def take_launcher(values: dict[str, Any]) -> dict[str, str]:
    keys = [key for key in values if key.startswith(("hydra.", "hydra/")) and key != "hydra.sweep.dir"]
    return {key: as_typed(values.pop(key)) for key in keys}


def take_folder(values: dict[str, Any]) -> Path | None:
    named = [values.pop(key) for key in ("run_dir", "hydra.sweep.dir") if key in values]
    if len(named) > 1 or any(isinstance(value, list) for value in named):
        raise InputError("A sweep has one folder, which holds its runs. Give one run_dir.")
    path = typed_path("run_dir", as_typed(named[0])) if named else None
    return Path(path) if path else None


def as_typed(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{json.dumps(item)}" for key, item in value.items()) + "}"
    if isinstance(value, float):
        return repr(value)  # JSON has other words for inf and nan
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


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
