"""All that equidyn asks of Hydra and OmegaConf: composing files, parsing values, and resolving `${...}`.

No other module imports either, and this one uses only their public and plugin interfaces. It works around:

- `hydra.compose` has one global state, which a user's own Hydra program may be using (`_initialized`).
- Hydra reads only UTF-8 files that end in `.yaml`, with the numbers of YAML 1.1 (`_Folders`).
- It merges a file again for each mention in a defaults list, without a bound (`_count_extended`).
- Its grammar refuses accents (`parse`), and it lists all of a range in order to shuffle it (`expand`).
- OmegaConf resolves a reference afresh at each use, so ten lines can ask for billions of copies
  (`interpolate`).

tests/config/test_hydra_api.py has a test for each, which fails once the workaround is not needed.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

import hydra
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException

from equidyn.config.limits import (
    MOST_FILES,
    MOST_RUNS,
    Budget,
    check_content,
    check_depth,
    check_runs,
    check_text,
)
from equidyn.config.yaml_files import choices, config_dir, find_file, read_config, read_yaml
from equidyn.errors import InputError, nearest

_RESOLVER = "equidyn.counted"
_folders: ContextVar[Sequence[Path]] = ContextVar("folders", default=())  # set while equidyn composes


def compose(folders: Sequence[Path], selection: dict[str, str]) -> tuple[dict[str, Any], dict[str, str]]:
    """Compose `train.yaml` from the files in `folders`.

    Args:
        folders: The search path.
        selection: The options that were chosen for config groups, such as `{"model": "group"}`.

    Returns:
        The config, with its `${...}` unresolved, and the option that each group ended up with.
    """
    overrides = [f"{group}={json.dumps(name, ensure_ascii=False)}" for group, name in selection.items()]
    files = ", ".join(f"{group}/{name}" for group, name in selection.items()) or "train"
    try:
        with _initialized(folders):
            composed = hydra.compose("train", overrides, return_hydra_config=True)
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        hint = nearest(name, choices(folders).get(group, [])) or " Check the defaults lists."
        raise InputError(f"Cannot compose {files}: there is no {error.missing_cfg_file}.{hint}") from None
    except InputError:
        raise
    except RecursionError:
        raise InputError(
            f"Cannot compose {files}: a file extends itself. Check the defaults lists."
        ) from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise InputError(f"Cannot compose {files}: {_cause(error)}. Check the keys and defaults.") from None
    config: Any = OmegaConf.to_container(composed)
    return config, config.pop("hydra")["runtime"]["choices"]


@contextmanager
def _initialized(folders: Sequence[Path]) -> Iterator[None]:
    """Point Hydra at `folders`, and afterwards give it back to any program that was using it."""
    Plugins.instance().register(_Folders)
    Plugins.instance().register(_SearchPath)
    previous, token = GlobalHydra.instance().hydra, _folders.set(folders)
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(config_dir()), JobRuntime().get("name"), version_base="1.3"):
            yield
    finally:
        _folders.reset(token)
        if previous is not None:
            GlobalHydra.instance().initialize(previous)


class _SearchPath(SearchPathPlugin):
    """Puts `_Folders` ahead of Hydra's own reader of files, but only while equidyn composes."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if _folders.get():
            search_path.prepend("equidyn", "equidyn://", SearchPathQuery(provider="main"))


class _Folders(ConfigSource):
    """Gives Hydra the files of equidyn's search path, as `read_config` reads them."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self.folders = _folders.get()

    @staticmethod
    def scheme() -> str:
        return "equidyn"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return any((folder / config_path).is_dir() for folder in self.folders)

    def is_config(self, config_path: str) -> bool:
        return find_file(self.folders, config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        file = find_file(self.folders, config_path)
        assert file is not None, "Hydra has asked is_config"
        package, content = read_config(file, config_path.rpartition("/")[0])
        if not file.is_relative_to(config_dir()):
            _count_extended(self.folders, config_path, {}, ())
        try:
            config = OmegaConf.create(content)
        except OmegaConfBaseException as error:
            raise InputError(f"In {file}, cannot read {error.full_key}: {_cause(error)}.") from None
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return choices(self.folders).get(config_path, [])


def _count_extended(
    folders: Sequence[Path], name: str, known: dict[Path, int], within: tuple[Path, ...]
) -> int:
    """How many files Hydra merges for the config `name`. It follows every mention, also of the same file."""
    if (file := find_file(folders, name)) is None:
        return 0  # Hydra says so, unless it is optional or an override
    if file in within:
        raise InputError(f"{file} extends itself. Take it out of the defaults lists.")
    check_depth(len(within), f"Through defaults lists, {file}")
    if file not in known:
        listed, paths = read_yaml(file)[1].get("defaults"), []
        for entry in listed if isinstance(listed, list) else []:
            for group, options in entry.items() if isinstance(entry, dict) else [(".", entry)]:
                folder = str(group).removeprefix("optional ").partition("@")[0]
                for option in options if isinstance(options, list) else [options]:
                    paths.append(PurePosixPath(name).parent / folder / str(option).partition("@")[0])
        counts = (_count_extended(folders, str(path).lstrip("/"), known, (*within, file)) for path in paths)
        known[file] = 1 + sum(counts)
        if known[file] > MOST_FILES:
            raise InputError(f"{file} extends over {MOST_FILES:,} files, through defaults lists. Name fewer.")
    return known[file]


@cache
def parse(text: str) -> Override | None:
    """A value in Hydra's grammar, or None if it is not one."""
    check_text(text, f"The value {text[:40]}...")
    try:
        return OverridesParser.create().parse_overrides([f"key={text}"])[0]
    except (HydraException, ValueError):  # Python refuses an integer of thousands of digits
        return None


def expand(key: str, text: str, folders: Sequence[Path]) -> list[str]:
    """The values that Hydra's sweeper would give `key`: of `a,b`, `range(5)`, `glob(*)` and the like."""
    override = parse(text)
    if override is None:  # its grammar has no accents, and few signs
        return [text] if re.match(r"""['"[{]|\w+\(""", text) else text.split(",")
    if not override.is_sweep_override():
        return [text]
    if not override.is_discrete_sweep():
        raise InputError(f"{key}={text} is no list of values. Write them as a,b,c or range(start,stop,step).")
    if "glob(" in text:
        with _initialized(folders):
            parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        override = parser.parse_overrides([f"{key}={text}"])[0]
    try:
        # Hydra lists all of a range in order to shuffle it.
        if isinstance(sweep := override.value(), RangeSweep):
            check_runs(sum(1 for _ in islice(sweep.range(), MOST_RUNS + 1)))
        values = list(override.sweep_string_iterator())
    except InputError:
        raise
    except (HydraException, ValueError, ArithmeticError) as error:
        raise InputError(f"Cannot list the values of {key}={text}: {_cause(error)}.") from None
    if not values:
        raise InputError(f"{key}={text} has no values. Give at least one.")
    return values


def interpolate(config: dict[str, Any]) -> dict[str, Any]:
    """A copy of `config` with every `${...}` resolved, as OmegaConf would, within the limits of a config.

    Each interpolated value is resolved once, through a resolver that counts what it hands out.
    """
    if "${" not in repr(config):
        return config
    references = _References()
    OmegaConf.register_new_resolver(_RESOLVER, references.resolve, replace=True)
    try:
        resolved = references.plain(OmegaConf.create(references.routed(config)))
    except (OmegaConfBaseException, RecursionError) as error:
        raise references.refusal or _explained(error) from None
    finally:
        OmegaConf.clear_resolver(_RESOLVER)
    check_content(resolved, "The config")
    return _unshared(resolved)


def as_omegaconf(config: dict[str, Any]) -> DictConfig:
    """For a user's function that was written for Hydra."""
    return OmegaConf.create(config)


def literal(text: str) -> str:
    """`text`, escaped so that `interpolate` leaves any `${` in it as it is."""
    return re.sub(r"(\\*)\$\{", lambda match: 2 * match[1] + "\\${", text)


class _References:
    """The values of one config that hold a `${...}`, by number."""

    def __init__(self) -> None:
        self.refusal: InputError | None = None  # OmegaConf would reword it
        self._written: list[tuple[Any, str]] = []  # the key within its section, and the text
        self._resolved: dict[int, Any] = {}
        self._plain: dict[int, tuple[Any, Any]] = {}  # by id: a section or a list, and its plain data
        self._budget = Budget("The config")

    def routed(self, content: Any, key: object = None) -> Any:
        """A copy in which each such value is a call of `resolve`."""
        if isinstance(content, dict):
            return {name: self.routed(value, name) for name, value in content.items()}
        if isinstance(content, list):
            return [self.routed(value, index) for index, value in enumerate(content)]
        if not (isinstance(content, str) and "${" in content):
            return content
        self._written.append((key, content))
        return _call(len(self._written) - 1)

    def resolve(self, number: int, *, _parent_: Any) -> Any:
        if number not in self._resolved:
            key, text = self._written[number]
            try:
                _parent_[key] = text  # in its own place, from which relative references count
                self._resolved[number] = _parent_[key]
            finally:
                _parent_[key] = _call(number)
        value = self._resolved[number]
        plain = self.plain(value)
        try:
            self._budget.add_content(plain)
        except InputError as error:
            self.refusal = error
            raise InterpolationResolutionError(str(error)) from None
        return value

    def plain(self, value: Any) -> Any:
        """Resolved, as dicts and lists. All references to one section share its dict."""
        if not OmegaConf.is_config(value):
            return value
        if id(value) not in self._plain:
            keys = list(value if isinstance(value, DictConfig) else range(len(value)))
            parts = {
                key: "???" if OmegaConf.is_missing(value, key) else self.plain(value[key]) for key in keys
            }
            self._plain[id(value)] = value, parts if isinstance(value, DictConfig) else list(parts.values())
        return self._plain[id(value)][1]


def _unshared(content: Any) -> Any:
    if isinstance(content, dict):
        return {key: _unshared(value) for key, value in content.items()}
    return list(map(_unshared, content)) if isinstance(content, list) else content


def _call(number: int) -> str:
    return f"${{{_RESOLVER}:{number}}}"


def _explained(error: Exception) -> InputError:
    if isinstance(error, RecursionError) or "RecursionError" in str(error):
        return InputError("The config's `${...}` go round in a circle, or form a long chain. Use fewer.")
    return InputError(f"In {getattr(error, 'full_key', '')}: {_cause(error)}. --print-config lists the keys.")


def _cause(error: BaseException) -> str:
    return (str(error) or str(error.__cause__)).strip().partition("\n")[0].rstrip(".")
