"""From a sweep's arguments, and its sweep file if it has one, to the config of each run.

As in Hydra's multirun, `model=cnn,group seed=0,1` is a grid: one run for each combination of values. A sweep
file holds the same keys, and may add `grids` (several grids, or other sweep files), `when` (overrides for the
runs that meet a condition) and `config_dir`.
"""

import hashlib
import itertools
import json
import math
import re
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from equidyn.config.compose import Composer, is_path, respelled, split_override, typed_path
from equidyn.config.hydra_api import expand, parse
from equidyn.config.identity import frozen, is_incidental
from equidyn.config.limits import MOST_FILES, Budget, check_depth, check_runs
from equidyn.config.yaml_files import is_name, leaves, read_yaml, search_path
from equidyn.errors import InputError, nearest

Overrides = dict[str, str]
"""One value for each dotted key, as it would be typed."""

Axes = dict[str, list[str]]
"""The values that each dotted key is swept over, as they would be typed."""

_FILE_LEVEL_KEY = re.compile(r"(config_dir|when|grids)\b")
_PATH_IN_LIST = re.compile(r"""\s*('[^']*'|"[^"]*"|[^,]+)""")
_LIST_OF_WORDS = re.compile(r"[\w.+-]+(,[\w.+-]+)*")


@dataclass(frozen=True)
class Grid:
    """What a sweep's arguments ask for.

    Attributes:
        runs: The overrides of each run.
        folder: The sweep's folder, which holds the run folders.
        launcher: The `hydra/launcher` and `hydra.launcher.*` overrides.
        own_folders: The user's config folders, with those that sweep files name.
    """

    runs: list[Overrides]
    folder: Path
    launcher: Overrides
    own_folders: list[Path]


def read_grid(arguments: Sequence[str], own_folders: Sequence[Path]) -> Grid:
    """Expand overrides and at most one sweep file. A typed key replaces the file's, in `when` too.

    Examples:
        >>> read_grid(["model=cnn", "seed=range(2)"], []).runs
        [{'model': 'cnn', 'seed': '0'}, {'model': 'cnn', 'seed': '1'}]
    """
    names = [word for word in arguments if _is_sweep_file(word)]
    if len(names) > 1:
        raise InputError(f"A sweep has one file, not {' and '.join(names)}. Run them one after the other.")
    path = Path(names[0]).expanduser() if names else None
    typed = dict(split_override(word) for word in arguments if word not in names)
    files = _read_sweep_files(path) if path else [_SweepFile()]
    own_folders = [*own_folders, *(file.config_dir for file in files if file.config_dir)]
    folders = search_path(own_folders)

    launcher, typed_launcher = files[0].launcher, _pop_launcher(typed)
    if (name := launcher.get("hydra/launcher")) and typed_launcher.get("hydra/launcher", name) != name:
        launcher = {}  # the file's settings are for another launcher
    folder = _pop_folder(typed) or files[0].folder
    typed_axes = _axes(typed, folders)
    runs = _expand(files, typed_axes, folders)
    return Grid(runs, folder or _default_folder(path, typed_axes), launcher | typed_launcher, own_folders)


def compose_runs(grid: Grid) -> list[tuple[str, dict[str, Any]]]:
    """Each run's label and resolved config. A label has the model, the swept values and the seed."""
    composer = Composer(grid.own_folders)
    keys = dict.fromkeys(key for run in grid.runs for key in run)
    swept = [key for key in keys if len({run.get(key) for run in grid.runs}) > 1]
    runs = []
    for run in grid.runs:
        values = {key: run[key] for key in swept if key in run}
        try:
            config = composer.resolve(run)
        except InputError as error:
            if not swept:
                raise
            raise InputError(f"In the run {format_label(values, ' ')}: {error}") from None
        if "resume" in run and not config["resume"]:
            raise InputError("A sweep always resumes. To start afresh, choose another run_dir.")
        if config["run_dir"] is not None:
            warnings.warn("A sweep ignores the run_dir of config files. Type its own.", stacklevel=1)
        values.pop("seed", None)  # so that it comes last
        runs.append(
            (format_label({"model": config["model"]["name"], **values, "seed": config["seed"]}), config)
        )
    return runs


def format_label(values: Mapping[str, Any], separator: str = ",") -> str:
    """Such as `model=cnn,seed=0`."""
    return separator.join(f"{key}={value}" for key, value in values.items())


def short_hash(content: object) -> str:
    """Six hexadecimal digits for JSON-like data, to keep folder names apart."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:6]


def _default_folder(file: Path | None, typed: Axes) -> Path:
    """The same for the same command, and after seeds, models or values of a swept key have been added."""
    if file:
        name = file.resolve().parent.name if file.stem == "sweep" else file.stem
    else:
        experiments = typed.get("experiment", ["quick"])
        name = f"sweep-{experiments[0]}" if len(experiments) == 1 else "sweep"
    ignored = ("seed", "model") if file else ("seed", "model", "experiment")
    others = {key: values for key, values in typed.items() if key not in ignored and not is_incidental(key)}
    fixed = sorted((key, values if len(values) == 1 else []) for key, values in others.items())
    return Path("runs", f"{name}-{short_hash(fixed)}" if fixed else name)


# Sweep files


@dataclass(frozen=True)
class _SweepFile:
    """One file's own content, by dotted key. The defaults describe a sweep without a file."""

    path: Path | None = None
    grids: list[dict[str, Any]] = field(default_factory=lambda: [{}])
    when: object = None
    config_dir: Path | None = None
    launcher: Overrides = field(default_factory=dict)
    folder: Path | None = None


def _is_sweep_file(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml")) and ("=" not in word or Path(word).is_file())


def _read_sweep_files(top: Path) -> list[_SweepFile]:
    """`top`, then the files that it includes through `grids`, depth first."""
    files: list[_SweepFile] = []
    budget = Budget(f"{top}, with the files that it names,")

    def read(path: Path, parents: tuple[Path, ...]) -> None:
        if path.resolve() in parents:
            raise InputError(f"{path} includes itself. Take it out of `grids`.")
        check_depth(len(parents), f"Through `grids`, {path}")
        if len(files) >= MOST_FILES:
            raise InputError(f"{top} names over {MOST_FILES:,} files, through `grids`. Name fewer.")
        content = read_yaml(path)[1]
        budget.add_content(content)
        file, includes = _parse_sweep_file(path, content)
        files.append(file)
        for included in includes:
            read(included, (*parents, path.resolve()))

    read(top, ())
    return files


def _parse_sweep_file(path: Path, content: dict[str, Any]) -> tuple[_SweepFile, list[Path]]:
    """Also returns the files that it includes."""
    config_dir, when = content.pop("config_dir", None), content.pop("when", None)
    entries = content.pop("grids", [{}])
    if not (isinstance(entries, list) and entries and all(isinstance(e, str | dict) for e in entries)):
        raise InputError(
            f"In {path}, `grids` needs a list of entries such as `{{model: cnn}}` or `other.yaml`."
        )
    common = leaves(content, path)
    launcher, folder = _pop_launcher(common), _pop_folder(common)
    grids = [leaves(entry, path) for entry in entries if isinstance(entry, dict)]
    for grid in grids:
        if _pop_launcher(grid) or _pop_folder(grid) or any(map(_FILE_LEVEL_KEY.match, grid)):
            raise InputError(
                f"In {path}, an entry of `grids` sets the launcher, the folder, `config_dir`, `when` or "
                "`grids`. Put these at the top of the file."
            )
    if not grids and (common or when):
        raise InputError(
            f"In {path}, {next(iter(common), '`when`')} would change nothing, since the files in `grids` "
            "keep their own keys. Set it there, or on the command line."
        )
    if config_dir is not None:
        config_dir = path.parent / Path(str(config_dir)).expanduser()
    includes = [path.parent / Path(entry).expanduser() for entry in entries if isinstance(entry, str)]
    return _SweepFile(path, [common | grid for grid in grids], when, config_dir, launcher, folder), includes


def _pop_launcher(values: dict[str, Any]) -> Overrides:
    keys = [key for key in values if key.startswith(("hydra.", "hydra/")) and key != "hydra.sweep.dir"]
    return {key: _as_typed(values.pop(key)) for key in keys}


def _pop_folder(values: dict[str, Any]) -> Path | None:
    named = [values.pop(key) for key in ("run_dir", "hydra.sweep.dir") if key in values]
    if len(named) > 1 or any(isinstance(value, list) for value in named):
        raise InputError("A sweep has one folder, which holds its runs. Give one run_dir.")
    path = typed_path("run_dir", _as_typed(named[0])) if named else None
    return Path(path) if path else None


def _as_typed(value: object) -> str:
    """A value from a YAML file, in Hydra's override grammar."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{json.dumps(item)}" for key, item in value.items()) + "}"
    if isinstance(value, float):
        return repr(value)  # JSON has other words for inf and nan
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


# Expanding grids into runs


class _Rule(NamedTuple):
    """An entry of `when`: a run with one of the `condition`'s values for each of its keys gets `axes`."""

    condition: dict[str, set[Hashable]]
    axes: Axes

    def applies_to(self, run: Overrides) -> bool:
        return all(key in run and _parsed(run[key]) in values for key, values in self.condition.items())


def _expand(files: Sequence[_SweepFile], typed: Axes, folders: Sequence[Path]) -> list[Overrides]:
    """The runs are counted before they are listed: first without `when`, which can only add to them."""
    grids: list[tuple[Axes, list[_Rule]]] = []
    count = 0
    for file in files:
        own = []
        for written in file.grids:
            own.append(_axes(written, folders))
            check_runs(count := count + _size(own[-1] | typed))
        rules = _rules(file.when, own, file.path, folders) if file.path and file.when else []
        grids += [(axes | typed, rules) for axes in own]

    runs: list[Overrides] = []
    seen: set[frozenset[tuple[str, str]]] = set()
    for axes, rules in grids:
        extended = []
        for run in _combinations(axes):
            applying = (rule.axes for rule in rules if rule.applies_to(run))
            extra = {key: values for more in applying for key, values in more.items() if key not in typed}
            check_runs(count := count + _size(extra) - 1)
            extended.append((run, extra))
        grid = [run | more for run, extra in extended for more in _combinations(extra)]
        # Typed keys can make two grids' runs the same, which is no mistake to warn of.
        runs += [run for run in grid if frozenset(run.items()) not in seen]
        seen.update(frozenset(run.items()) for run in grid)
    return runs


def _axes(values: Mapping[str, Any], folders: Sequence[Path]) -> Axes:
    """In a file, a list gives the values to sweep over, and text is read as on the command line."""
    axes = {}
    for key, value in values.items():
        text = _as_typed(value)
        if isinstance(value, list):
            axes[key] = [_as_typed(item) for item in value]
        elif key == "data_dir" or (is_path(key, text) and Path(text).expanduser().exists()):
            axes[key] = [text]
        elif is_path(key, text) and not re.fullmatch(r"\w+\(.*\)", text):
            # Hydra would escape a space, and make 0.1 of 0.10.
            axes[key] = _PATH_IN_LIST.findall(text) or [text]
        elif is_name(key) and _LIST_OF_WORDS.fullmatch(text):
            axes[key] = text.split(",")  # Hydra would make 1.1 of 1.10
        else:
            axes[key] = expand(key, respelled(key, text), folders)
        check_runs(sum(map(len, axes.values())) - len(axes))  # a lower bound on the number of runs
        if not axes[key]:
            raise InputError(f"{key} has no values. For one value that is an empty list, write [[]].")
    return axes


def _rules(when: object, grids: Sequence[Axes], file: Path, folders: Sequence[Path]) -> list[_Rule]:
    """A condition on a key or value that none of the file's `grids` has is refused as a typing mistake."""
    if not isinstance(when, dict) or not all(isinstance(settings, dict) for settings in when.values()):
        raise InputError(f"In {file}, `when` needs entries such as `model=cnn: {{optimizer.lr: 1e-2}}`.")
    keys = {key for axes in grids for key in axes}

    @cache
    def swept_values(key: str) -> dict[Hashable, str]:
        return {_parsed(value): value for axes in grids for value in axes.get(key, [])}

    rules = []
    for text, settings in when.items():
        condition = _axes(dict(map(split_override, str(text).split())), folders)
        for key, values in condition.items():
            if key not in keys:
                raise InputError(
                    f"In {file}, `when` asks for {key}, which it does not set.{nearest(key, keys)}"
                )
            for value in values:
                if _parsed(value) not in swept_values(key):
                    hint = nearest(value, swept_values(key).values())
                    raise InputError(f"In {file}, no run has {key}={value}.{hint}")
        written = leaves(settings, file)
        if _pop_launcher(written) or _pop_folder(written):
            raise InputError(f"In {file}, `when` sets the launcher or the folder. All runs share these.")
        parsed = {key: set(map(_parsed, values)) for key, values in condition.items()}
        rules.append(_Rule(parsed, _axes(written, folders)))
    return rules


@cache
def _parsed(text: str) -> Hashable:
    """The value that `text` stands for, so that 1e-3 equals 0.001."""
    if re.fullmatch(r"0|[1-9][0-9]{0,17}", text):  # Hydra's parser takes long over a range of seeds
        return int(text)
    override = parse(text)
    return frozen(text if override is None or override.is_sweep_override() else override.value())


def _size(axes: Axes) -> int:
    return math.prod(map(len, axes.values()))


def _combinations(axes: Axes) -> Iterator[Overrides]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
