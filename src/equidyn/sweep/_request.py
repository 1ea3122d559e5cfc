"""Reading a sweep's arguments and its sweep file, and sorting their keys by whom they concern.

A sweep file holds the keys of the command line, and may add `grids` (several grids, or other sweep files),
`when` (overrides for the runs that meet a condition), `config_dir` and a Hydra defaults list.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from equidyn.config.compose import read_value, split_override, typed_path
from equidyn.config.limits import MOST_FILES, Budget, check_depth
from equidyn.config.yaml_files import SEARCHES, find_file, leaves, read_yaml, search_path
from equidyn.errors import InputError

Overrides = dict[str, str]
"""One value for each dotted key, as it would be typed."""

METRIC, SAMPLER = "optimized_metric", "hydra/sweeper/sampler"
_PARAMS, _SEARCH_SPACE = "hydra.sweeper.params", "hydra.sweeper.search_space"
_FILE_LEVEL_KEY = re.compile(r"(config_dir|when|grids)\b")


@dataclass(frozen=True)
class Request:
    """A sweep's arguments, before any value is expanded.

    Attributes:
        files: The sweep file, then those that it includes. Without a file, one that is empty.
        typed: The runs' keys on the command line. They replace the files'.
        launcher: The `hydra/launcher` and `hydra.launcher.*` overrides.
        sweeper: Those of `hydra/sweeper`, its sampler and its settings, and `optimized_metric`.
        folder: The sweep's folder, if one was named.
        own_folders: The user's config folders, with those that sweep files name.
    """

    files: list["SweepFile"]
    typed: Overrides
    launcher: Overrides
    sweeper: Overrides
    folder: Path | None
    own_folders: list[Path]

    @property
    def file_name(self) -> str | None:
        """What the sweep file calls the sweep."""
        if (path := self.files[0].path) is None:
            return None
        return path.resolve().parent.name if path.stem == "sweep" else path.stem


def read_request(arguments: Sequence[str], own_folders: Sequence[Path]) -> Request:
    """Read overrides and at most one sweep file."""
    names = [word for word in arguments if _is_sweep_file(word)]
    typed = _with_params(dict(split_override(word) for word in arguments if word not in names))
    if (search := typed.pop(SEARCHES, "null")) != "null":
        if (found := find_file(search_path(own_folders), f"{SEARCHES}/{search}")) is None:
            raise InputError(
                f"No config folder has {SEARCHES}/{search}.yaml. Name the folder with --config-dir, or "
                "give the file's path."
            )
        names.append(str(found))
    if len(names) > 1:
        raise InputError(f"A sweep has one file, not {' and '.join(names)}. Run them one after the other.")
    files = _read_sweep_files(Path(names[0]).expanduser()) if names else [SweepFile()]

    sweeper, typed_sweeper = files[0].sweeper, _pop_sweeper(typed)
    if sampler := typed_sweeper.get(SAMPLER):  # it replaces the file's, whose arguments are for another class
        named = sweeper.get("hydra.sweeper.sampler._target_", f"{sweeper.get(SAMPLER, 'tpe')}Sampler")
        if named.rpartition(".")[2].lower() != f"{sampler}sampler":
            sweeper = {k: v for k, v in sweeper.items() if ".sampler." not in k or k.endswith("sampler.seed")}
    launcher, typed_launcher = files[0].launcher, _pop_launcher(typed)
    if (name := launcher.get("hydra/launcher")) and typed_launcher.get("hydra/launcher", name) != name:
        launcher = {}  # the file's settings are for another launcher
    folder = _pop_folder(typed) or files[0].folder
    own_folders = [*own_folders, *(file.config_dir for file in files if file.config_dir)]
    return Request(files, typed, launcher | typed_launcher, sweeper | typed_sweeper, folder, own_folders)


# Sweep files


@dataclass(frozen=True)
class SweepFile:
    """One file's own content, by dotted key. The defaults describe a sweep without a file."""

    path: Path | None = None
    grids: list[dict[str, Any]] = field(default_factory=lambda: [{}])
    when: object = None
    config_dir: Path | None = None
    launcher: Overrides = field(default_factory=dict)
    sweeper: Overrides = field(default_factory=dict)
    folder: Path | None = None


def _is_sweep_file(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml")) and ("=" not in word or Path(word).is_file())


def _read_sweep_files(top: Path) -> list[SweepFile]:
    """`top`, then the files that it includes through `grids`, depth first."""
    files: list[SweepFile] = []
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


def _parse_sweep_file(path: Path, content: dict[str, Any]) -> tuple[SweepFile, list[Path]]:
    """Also returns the files that it includes."""
    config_dir, when = content.pop("config_dir", None), content.pop("when", None)
    entries = content.pop("grids", [{}])
    if not (isinstance(entries, list) and entries and all(isinstance(e, str | dict) for e in entries)):
        raise InputError(
            f"In {path}, `grids` needs a list of entries such as `{{model: cnn}}` or `other.yaml`."
        )
    common = _with_params(_chosen_by(content.pop("defaults", []), path) | leaves(content, path))
    sweeper, launcher, folder = _pop_sweeper(common), _pop_launcher(common), _pop_folder(common)
    grids = [leaves(entry, path) for entry in entries if isinstance(entry, dict)]
    for grid in grids:
        if sets_whole_sweep(grid) or any(map(_FILE_LEVEL_KEY.match, grid)):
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
    grids = [common | grid for grid in grids]
    return SweepFile(path, grids, when, config_dir, launcher, sweeper, folder), includes


def _chosen_by(defaults: object, path: Path) -> dict[str, Any]:
    """The options that a Hydra defaults list chooses, by config group."""
    chosen: dict[str, Any] = {}
    for entry in defaults if isinstance(defaults, list) else [defaults]:
        if isinstance(entry, dict):
            chosen |= {str(group).removeprefix("override ").lstrip("/"): entry[group] for group in entry}
        elif entry != "_self_":
            raise InputError(
                f"In {path}, `defaults` needs entries such as `- override /hydra/sweeper: optuna`."
            )
    return chosen


# Hydra's own keys


def _with_params(values: Mapping[str, Any]) -> dict[str, Any]:
    """With the entries of `hydra.sweeper.params` as keys of their own, which is what they mean to Hydra."""
    params: dict[str, Any] = {}
    described: dict[str, dict[str, Any]] = {}
    others = {}
    for key, value in values.items():
        if key in (_PARAMS, _SEARCH_SPACE):
            whole = read_value(key, value) if isinstance(value, str) else value
            if not isinstance(whole, dict | None):
                raise InputError(f"{key} is {value!r}. Give it keys, as in {_PARAMS}.seed=0,1.")
            (params if key == _PARAMS else described).update(whole or {})
        elif key.startswith(f"{_PARAMS}."):
            params[key.removeprefix(f"{_PARAMS}.")] = value
        elif key.startswith(f"{_SEARCH_SPACE}."):
            name, _, fact = key.removeprefix(f"{_SEARCH_SPACE}.").rpartition(".")
            is_text = isinstance(value, str)
            described.setdefault(name, {})[fact] = read_value(key, value) if is_text else value
        elif (key, value) != ("hydra.mode", "MULTIRUN"):
            others[key] = value
    params = {name: _in_grammar(name, facts) for name, facts in described.items()} | params
    return others | {str(key).lstrip("+"): as_typed(value) for key, value in params.items()}


def _in_grammar(key: str, facts: object) -> str:
    """An entry of `search_space`, the Optuna plugin's older way to describe a key's values."""
    match facts:
        case {"type": "categorical", "choices": list(choices), **rest} if not rest:
            return f"choice({','.join(map(as_typed, choices))})"
        case {"type": "int" | "float" as kind, "low": low, "high": high, **rest}:
            log, step = rest.pop("log", False), rest.pop("step", None)
            if not rest and log:
                return f"tag(log,{kind}(interval({low},{high})))"
            if not rest:
                return f"{kind}({f'range({low},{high},{step})' if step else f'interval({low},{high})'})"
    raise InputError(
        f"Cannot read {_SEARCH_SPACE}.{key}. Give it `type: categorical` with `choices`, or `type: int` or "
        "`float` with `low` and `high`, and perhaps `log` or `step`."
    )


def sets_whole_sweep(values: Mapping[str, Any]) -> bool:
    """Whether one of the keys sets the launcher, the sweeper or the folder."""
    return any(key.startswith(("hydra.", "hydra/")) or key in ("run_dir", METRIC) for key in values)


def _pop_sweeper(values: dict[str, Any]) -> Overrides:
    keys = [key for key in values if key.startswith(("hydra.sweeper", "hydra/sweeper")) or key == METRIC]
    return {key: as_typed(values.pop(key)) for key in keys}


def _pop_launcher(values: dict[str, Any]) -> Overrides:
    keys = [key for key in values if key.startswith(("hydra.", "hydra/")) and key != "hydra.sweep.dir"]
    return {key: as_typed(values.pop(key)) for key in keys}


def _pop_folder(values: dict[str, Any]) -> Path | None:
    named = [values.pop(key) for key in ("run_dir", "hydra.sweep.dir") if key in values]
    if len(named) > 1 or any(isinstance(value, list) for value in named):
        raise InputError("A sweep has one folder, which holds its runs. Give one run_dir.")
    path = typed_path("run_dir", as_typed(named[0])) if named else None
    return Path(path) if path else None


def as_typed(value: object) -> str:
    """A value from a YAML file or from Optuna, in Hydra's override grammar."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{json.dumps(item)}" for key, item in value.items()) + "}"
    if isinstance(value, float):
        return repr(value)  # JSON has other words for inf and nan
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
