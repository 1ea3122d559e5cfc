"""From a sweep's arguments, and its sweep file if it has one, to the config of each run.

As in Hydra's multirun, `model=cnn,group seed=0,1` is a grid: one run for each combination of values.
"""

import hashlib
import itertools
import json
import math
import re
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from equidyn.config.compose import Composer, is_path, respelled, split_override
from equidyn.config.hydra_api import expand, parse
from equidyn.config.identity import frozen, is_incidental
from equidyn.config.limits import check_runs
from equidyn.config.yaml_files import is_name, leaves, search_path
from equidyn.errors import InputError, nearest
from equidyn.sweep._request import Overrides, Request, SweepFile, as_typed, read_request, sets_whole_sweep

Axes = dict[str, list[str]]
"""The values that each dotted key is swept over, as they would be typed."""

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
    return expand_grid(read_request(arguments, own_folders))


def expand_grid(request: Request) -> Grid:
    """The runs of `request`, under Hydra's basic sweeper."""
    for key in sorted(request.sweeper.keys() - {"hydra/sweeper"}):
        raise InputError(f"{key} is a setting of a search. Add hydra/sweeper=optuna, or leave it out.")
    folders = search_path(request.own_folders)
    typed = read_axes(request.typed, folders)
    runs = _expand(request.files, typed, folders)
    folder = request.folder or _default_folder(request.file_name, typed)
    return Grid(runs, folder, request.launcher, request.own_folders)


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
        check_placeable(run, config)
        values.pop("seed", None)  # so that it comes last
        runs.append(
            (format_label({"model": config["model"]["name"], **values, "seed": config["seed"]}), config)
        )
    return runs


def check_placeable(run: Overrides, config: Mapping[str, Any]) -> None:
    """A sweep gives each run its folder, and resumes it there."""
    if "resume" in run and not config["resume"]:
        raise InputError("A sweep always resumes. To start afresh, choose another run_dir.")
    if config["run_dir"] is not None:
        warnings.warn("A sweep ignores the run_dir of config files. Type its own.", stacklevel=1)


def format_label(values: Mapping[str, Any], separator: str = ",") -> str:
    """Such as `model=cnn,seed=0`."""
    return separator.join(f"{key}={value}" for key, value in values.items())


def short_hash(content: object) -> str:
    """Six hexadecimal digits for JSON-like data, to keep folder names apart."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:6]


def _default_folder(file: str | None, typed: Axes) -> Path:
    """The same for the same command, and after seeds, models or values of a swept key have been added."""
    if file:
        name = file
    else:
        experiments = typed.get("experiment", ["quick"])
        name = f"sweep-{experiments[0]}" if len(experiments) == 1 else "sweep"
    ignored = ("seed", "model") if file else ("seed", "model", "experiment")
    others = {key: values for key, values in typed.items() if key not in ignored and not is_incidental(key)}
    fixed = sorted((key, values if len(values) == 1 else []) for key, values in others.items())
    return Path("runs", f"{name}-{short_hash(fixed)}" if fixed else name)


# Expanding grids into runs


class _Rule(NamedTuple):
    """An entry of `when`: a run with one of the `condition`'s values for each of its keys gets `axes`."""

    condition: dict[str, set[Hashable]]
    axes: Axes

    def applies_to(self, run: Overrides) -> bool:
        return all(key in run and _parsed(run[key]) in values for key, values in self.condition.items())


def _expand(files: Sequence[SweepFile], typed: Axes, folders: Sequence[Path]) -> list[Overrides]:
    """The runs are counted before they are listed: first without `when`, which can only add to them."""
    grids: list[tuple[Axes, list[_Rule]]] = []
    count = 0
    for file in files:
        own = []
        for written in file.grids:
            own.append(read_axes(written, folders))
            check_runs(count := count + _size(own[-1] | typed))
        rules = _rules(file.when, own, file.path, folders) if file.path and file.when else []
        grids += [(axes | typed, rules) for axes in own]

    runs: list[Overrides] = []
    seen: set[frozenset[tuple[str, str]]] = set()
    for axes, rules in grids:
        extended = []
        replaced: set[str] = set()
        for run in _combinations(axes):
            applying = (rule.axes for rule in rules if rule.applies_to(run))
            extra = {key: values for more in applying for key, values in more.items() if key not in typed}
            if run.keys() & extra.keys():  # `when` replaces a swept key once, and not for each old value
                if (outcome := repr(run | extra)) in replaced:
                    continue
                replaced.add(outcome)
            check_runs(count := count + _size(extra) - 1)
            extended.append((run, extra))
        grid = [run | more for run, extra in extended for more in _combinations(extra)]
        # Typed keys can make two grids' runs the same, which is no mistake to warn of.
        runs += [run for run in grid if frozenset(run.items()) not in seen]
        seen.update(frozenset(run.items()) for run in grid)
    return runs


def read_axes(values: Mapping[str, Any], folders: Sequence[Path]) -> Axes:
    """In a file, a list gives the values to sweep over, and text is read as on the command line."""
    axes = {}
    for key, value in values.items():
        text = as_typed(value)
        if isinstance(value, list):
            axes[key] = [as_typed(item) for item in value]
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
        condition = read_axes(dict(map(split_override, str(text).split())), folders)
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
        if sets_whole_sweep(written):
            raise InputError(f"In {file}, `when` sets the launcher or the folder. All runs share these.")
        parsed = {key: set(map(_parsed, values)) for key, values in condition.items()}
        rules.append(_Rule(parsed, read_axes(written, folders)))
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
