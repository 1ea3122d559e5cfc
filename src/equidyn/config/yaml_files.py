"""Config files: finding them, and reading them as people write and save them.

A word or a number means the same in a file and on the command line. The libraries disagree on that: PyYAML
follows YAML 1.1, which reads 010 as 8, 1:30 as 90 and 1e-3 as text, and Hydra's grammar reads 010 as text.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, ClassVar

import yaml

from equidyn.config.limits import MOST_BYTES, check_content, check_depth, check_text, check_yaml, read_bounded
from equidyn.config.schema import defaults
from equidyn.errors import InputError

OWN_FOLDERS = "EQUIDYN_CONFIG_DIR"
"""The environment variable that lists a user's config folders."""

SEARCHES = "hparams_search"
"""The subfolder of a config folder whose sweep files are chosen by name, as in lightning-hydra-template."""


def config_dir() -> Path:
    """The folder of equidyn's own config files: in the installed package, or at the top of the checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"


def groups() -> list[str]:
    """The names of the config groups, such as `model` and `experiment`."""
    return sorted(path.name for path in config_dir().iterdir() if path.is_dir())


def search_path(own: Sequence[Path] = ()) -> list[Path]:
    """The folders that were typed, those in the environment, then equidyn's. The first file found wins."""
    named = [*own, *map(Path, filter(None, os.environ.get(OWN_FOLDERS, "").split(os.pathsep)))]
    folders = [folder.expanduser().resolve() for folder in named]
    for name, folder in zip(named, folders, strict=True):
        if not any((folder / group).is_dir() for group in (*groups(), SEARCHES)):
            raise InputError(
                f"The config folder {name} (from {'--config-dir' if name in own else OWN_FOLDERS}) "
                f"{'has none' if folder.is_dir() else 'does not exist. It needs one'} of the subfolders "
                f"{', '.join(groups())}. Put an experiment in {name / 'experiment' / 'NAME.yaml'}."
            )
    return list(dict.fromkeys([*folders, config_dir()]))


def find_file(folders: Sequence[Path], name: str) -> Path | None:
    """The first file in `folders` for a config such as `model/cnn`, or None."""
    stem = name.removesuffix(".yaml").removesuffix(".yml")
    files = (folder / f"{stem}{suffix}" for folder in folders for suffix in (".yaml", ".yml"))
    return next(filter(Path.is_file, files), None)


def choices(folders: Sequence[Path] | None = None) -> dict[str, list[str]]:
    """The options of each config group."""
    folders = search_path() if folders is None else folders

    def options(group: str) -> set[str]:
        files = (file for folder in folders for file in (folder / group).glob("[!.]*"))
        return {file.stem for file in files if file.suffix in (".yaml", ".yml")}

    return {group: sorted(options(group)) for group in groups()}


_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = rf"[-+]?(?:0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+|{_DIGITS})"
_FLOAT = rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?{_DIGITS})?"

# Quoted text, or a number that is a whole value, an entry of a list or an argument.
_QUOTED_OR_NUMBER = re.compile(rf"""'[^']*'|"[^"]*"|(?<![^[(,]) *({_INTEGER}|{_FLOAT}) *(?![^]),])""")
_NAMES = {
    *("defaults", "experiment", "model", "data", "sweep", "name", "key", "labels"),
    *("path", "run_dir", "data_dir", "config_dir", "dir", "grids", "init_from"),
    *("project", "entity", "group", "tags"),
    *("partition", "account", "qos", "comment", "constraint", "nodelist", "exclude", "reservation"),
}


def is_name(key: str) -> bool:
    """Whether this key's value names something, so that 007, 1.10 and `no` must stay as they are written."""
    return key.rpartition(".")[2] in _NAMES


def as_written(value: object, text: str) -> object:
    """Keep a name as text if reading it as a number would respell it, as with 007 and 1.10."""
    return text if isinstance(value, int | float) and str(value).lower() != text.lower() else value


def _read_integer(text: str) -> int:
    """Decimal, whatever zeros lead it, unless it starts with 0x, 0o or 0b."""
    return int(text, 0 if re.match(r"[-+]?0[xob]", text) else 10)


def with_plain_numbers(text: str) -> str:
    """A typed value, with numbers such as 010 and 0x10 spelled so that Hydra's grammar reads them."""

    def plain(match: re.Match[str]) -> str:
        if match[1] is None or not re.match(r"[-+]?0[\d_xob]", match[1]):
            return match[0]
        return str(_read_integer(match[1]) if re.fullmatch(_INTEGER, match[1]) else float(match[1]))

    return _QUOTED_OR_NUMBER.sub(plain, text)


_KEY = re.compile(r"[^\W\d][\w/-]*(\.[^\W\d][\w-]*)*")
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """With the numbers of YAML 1.2, and no dates."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in rules if tag.endswith((":bool", ":null", ":merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def plain(self, node: yaml.Node, key: str = "") -> Any:
        """The content of `node`, which is the value of `key`. Each use of an alias gets a copy."""
        if isinstance(node, yaml.SequenceNode):
            return [self.plain(item, key) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            self.flatten_mapping(node)
            # The entries of a defaults list name files, whatever their keys are.
            return {
                self._key(name): self.plain(value, key if key == "defaults" else str(name.value))
                for name, value in node.value
            }
        try:
            value = self.construct_object(node)
        except (ValueError, KeyError, AttributeError):
            raise _invalid(f"cannot read {node.value[:40]!r} as {node.tag.split(':')[-1]}", node) from None
        if not isinstance(value, str | int | float | None):
            raise _invalid("only text, numbers, true, false and null are values", node)
        if isinstance(value, str) and "${" in value:
            check_text(value, f"The value of {key}")
        return as_written(value, node.value) if is_name(key) else value

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for name, _ in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise _invalid("a list or a mapping cannot be a key", name)
            if name.value in seen and name.value != "<<":
                raise _invalid(f"found duplicate key {name.value}", name)
            seen.add(name.value)
        return node

    def _key(self, node: yaml.Node) -> Any:
        """`on` and `no` are words here."""
        value = self.plain(node)
        return as_written(value, node.value) if isinstance(value, bool) else value


_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(f"{_INTEGER}$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    f"{_TAG}float",
    re.compile(rf"({_FLOAT}|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN))$"),
    list("-+.0123456789"),
)
_Loader.add_constructor(f"{_TAG}int", lambda _, node: _read_integer(node.value))


def _invalid(problem: str, node: yaml.Node) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def read_yaml(path: Path) -> tuple[str, dict[str, Any]]:
    """A file's text and its mapping. A key that comes twice is refused, as is a file past the limits."""
    try:
        content = read_bounded(path, MOST_BYTES)
        text = yaml.reader.Reader(content).prefix(len(content)).strip("\ufeff\0")  # PyYAML decodes it
        check_yaml(yaml.parse(text, _Loader), path)
        loader = _Loader(text)
        root = loader.get_single_node()
        mapping = root and loader.plain(root)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except RecursionError:
        raise InputError(f"{path} has a chain of aliases that nests too deeply. Flatten it.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"Line {line} of {path} is not valid YAML: {error.problem}. "
            "Write `key: value` once for each key, indented with spaces."
        ) from None
    except yaml.YAMLError as error:
        raise InputError(
            f"{path} is not UTF-8 or UTF-16 text: {str(error).splitlines()[0]}. Save it as UTF-8."
        ) from None
    if not isinstance(mapping, dict):
        raise InputError(f"{path} does not hold keys. Write `key: value` on each line, with the space.")
    check_content(mapping, path)  # aliases can nest it further than it is written
    return text, mapping


def read_config(file: Path, group: str) -> tuple[str | None, dict[str, Any]]:
    """A file of the config group `group`, or of none for `train.yaml`.

    Returns:
        Its Hydra package, or None if that is its group; and its content, with dotted keys nested. The
        schema's defaults lie beneath the files that every config starts from.
    """
    text, written = read_yaml(file)
    package = _package(text, file)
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
    elif file in (config_dir() / "callbacks/default.yaml", config_dir() / "logger/wandb.yaml"):
        content |= defaults(group) | content
    return package, content


def _package(text: str, file: Path) -> str | None:
    """What a leading `# @package NAME` line says, read as Hydra reads it."""
    lines = filter(None, map(str.strip, text.splitlines()))
    header = [line.lstrip("#").split() for line in takewhile(re.compile(r"#\s*@").match, lines)]
    if any(len(words) != 2 for words in header):
        raise InputError(f"Cannot read the `# @` line of {file}. Write `# @package _global_`.")
    return dict(header).get("@package")


def _merged(base: Any, content: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(content, dict)):
        return content
    return base | {key: _merged(base.get(key), value) for key, value in content.items()}


def _complete(content: dict[str, Any], file: Path, group: str, is_global: bool) -> None:
    """Name a user's experiment or model after its file, so that it does not inherit the name of another."""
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
    """Let a length or a width in this file replace the length or parameter count of those that it extends."""
    trainer, model, lengths = content.get("trainer"), content.get("model"), ("max_steps", "max_epochs")
    if isinstance(trainer, dict) and any(trainer.get(key) not in (None, -1) for key in lengths):
        trainer.update(dict.fromkeys(lengths, -1) | trainer)
    if isinstance(model, dict) and "width" in model:
        model.setdefault("parameters", None)


def entries(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key with its value, those of sections too."""
    for key, value in config.items():
        yield f"{prefix}{key}", value
        if isinstance(value, Mapping):
            yield from entries(value, f"{prefix}{key}.")


def leaves(config: Mapping[str, Any], source: Path) -> dict[str, Any]:
    """The values of a file by dotted key, whether it nests its keys or writes them with dots."""
    found: dict[str, Any] = {}

    def walk(section: Mapping[Any, Any], prefix: str) -> None:
        for name, value in section.items():
            # A mapping with other keys, such as {0: a}, is somebody's argument, and stays as it is.
            if isinstance(value, Mapping) and value and all(_KEY.fullmatch(str(inner)) for inner in value):
                walk(value, f"{prefix}{name}.")
            elif (key := f"{prefix}{name}") in found:
                raise InputError(f"{source} sets {key} twice. Keep one.")
            else:
                found[key] = value

    walk(config, "")
    return found


def put(config: dict[str, Any], key: str, value: object) -> None:
    """Set a dotted key, and make the sections on the way."""
    *sections, last = key.split(".")
    check_depth(len(sections) + 1, f"The key {key[:40]}...")
    for depth, section in enumerate(sections, start=1):
        config = config.setdefault(section, {})
        if not isinstance(config, dict):
            raise InputError(f"Cannot set {key}, because {'.'.join(sections[:depth])} is a value. Keep one.")
    config[last] = value
