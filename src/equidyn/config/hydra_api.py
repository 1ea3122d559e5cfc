"""Resolving `${...}` by OmegaConf, within the limits of a config.

Left to itself, OmegaConf resolves a reference afresh at each use, so ten short lines can ask for billions of
copies. Here each interpolated value is resolved once, through a resolver that counts what it hands out.
"""

import json
import re
from collections.abc import Sequence
from functools import cache
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode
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
from equidyn.config.schema import defaults
from equidyn.config.yaml_files import choices, config_dir, find_file, leaves, put, read_yaml
from equidyn.errors import InputError, nearest

_RESOLVER = "equidyn.counted"


def interpolate(config: dict[str, Any]) -> dict[str, Any]:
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


def literal(text: str) -> str:
    """What `interpolate` turns into `text`."""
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
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    return InputError(f"In {getattr(error, 'full_key', '')}: {cause}. --print-config lists the keys.")


class _Folders(ConfigSource):
    """The files of a search path, which `path` gives as a JSON list."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self.folders = [Path(folder) for folder in json.loads(self.path)]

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
    """The files that Hydra merges for this one. It follows each mention, however often a file comes."""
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


def read_config(file: Path, group: str) -> tuple[str | None, dict[str, Any]]:
    """A config file's package, if it is not its group, and its content with dotted keys nested."""
    text, written = read_yaml(file)
    try:
        package = ConfigSource._get_header_dict(text)["package"]
    except ValueError:
        raise InputError(f"Cannot read the `# @` line of {file}. Write `# @package _global_`.") from None
    content: dict[str, Any] = {}
    for key, value in leaves(written, file).items():
        put(content, key, value)
    check_content(content, file)
    if "hydra" in content:
        raise InputError(
            f"{file} has a hydra section, which nothing reads. Put a sweep's values and its launcher in a "
            "sweep file, and run that with `equidyn train -m FILE`."
        )
    # Hydra would file the keys under the group's name, where they would change nothing.
    names_sections = isinstance(content.get(group), dict) or (group == "data" and "task" in content)
    if package is None and (group in ("experiment", "scale") or names_sections):
        package = "_global_"
    if not file.is_relative_to(config_dir()):
        _complete(content, file, group, package == "_global_")
    if (group, file.stem) == ("", "train"):
        content = _merged(defaults(), content)
    elif file == config_dir() / "callbacks" / "default.yaml":
        content |= _merged(defaults("callbacks"), content)
    return package, content


def _merged(base: Any, content: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(content, dict)):
        return content
    return base | {key: _merged(base.get(key), value) for key, value in content.items()}


def _complete(content: dict[str, Any], file: Path, group: str, is_global: bool) -> None:
    """Give a user's file its own name, or its runs would bear that of the file that it extends."""
    if group in ("experiment", "scale") and is_global:
        content.setdefault(group, file.stem)
    model = content.setdefault("model", {}) if group == "model" and is_global else content
    if group == "model" and isinstance(model, dict):
        model.setdefault("name", file.stem)
    _lift_limits(content if is_global else {group: content})
    chooses_scale = content.get("scale", "laptop") != "laptop" or "override /scale" in str(
        content.get("defaults")
    )
    if group == "experiment" and chooses_scale:
        raise InputError(
            f"{file} chooses a scale, but scales come after experiments. Type scale=... instead."
        )


def _lift_limits(content: dict[str, Any]) -> None:
    """As on the command line. Or the file that this one extends would end the run, or pick the width."""
    trainer, model, lengths = content.get("trainer"), content.get("model"), ("max_steps", "max_epochs")
    if isinstance(trainer, dict) and any(trainer.get(key) not in (None, -1) for key in lengths):
        trainer.update(dict.fromkeys(lengths, -1) | trainer)
    if isinstance(model, dict) and "width" in model:
        model.setdefault("parameters", None)


def _loader(folders: Sequence[Path]) -> ConfigLoaderImpl:
    version.setbase("1.3")
    setup_globals()
    Plugins.instance().register(_Folders)
    search = ConfigSearchPathImpl()
    search.append("hydra", "pkg://hydra.conf")
    search.append("main", f"equidyn://{json.dumps([str(folder) for folder in folders])}")
    search.append("schema", "structured://")
    return ConfigLoaderImpl(search)


def compose(folders: Sequence[Path], selection: dict[str, str]) -> tuple[dict[str, Any], dict[str, str]]:
    """The config of these options of groups, with its `${...}` unresolved, and the option of every group."""
    overrides = [f"{group}={json.dumps(name, ensure_ascii=False)}" for group, name in selection.items()]
    files = ", ".join(f"{group}/{name}" for group, name in selection.items()) or "train"
    try:
        composed = _loader(folders).load_configuration(
            "train", [*overrides, "hydra.job.name=equidyn"], RunMode.RUN
        )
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
        override = OverridesParser.create(_loader(folders)).parse_overrides([f"{key}={text}"])[0]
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


def _cause(error: BaseException) -> str:
    return (str(error) or str(error.__cause__)).strip().partition("\n")[0].rstrip(".")
