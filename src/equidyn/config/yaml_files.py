"""Where config files lie. `equidyn --help` reads this, so it imports nothing heavy."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import yaml

from equidyn.config.limits import MOST_BYTES, check_content, check_depth, check_text, check_yaml, read_bounded
from equidyn.errors import InputError

OWN_FOLDERS = "EQUIDYN_CONFIG_DIR"


def config_dir() -> Path:
    """Inside the installed package, or else at the top of the checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"


def groups() -> list[str]:
    return sorted(path.name for path in config_dir().iterdir() if path.is_dir())


def search_path(own: Sequence[Path] = ()) -> list[Path]:
    """The folders that were typed, those in the environment, then equidyn's. The first file found wins."""
    named = [*own, *map(Path, filter(None, os.environ.get(OWN_FOLDERS, "").split(os.pathsep)))]
    folders = [folder.expanduser().resolve() for folder in named]
    for name, folder in zip(named, folders, strict=True):
        if not any((folder / group).is_dir() for group in groups()):
            raise InputError(
                f"The config folder {name} (from {'--config-dir' if name in own else OWN_FOLDERS}) "
                f"{'has none' if folder.is_dir() else 'does not exist. It needs one'} of the subfolders "
                f"{', '.join(groups())}. Put an experiment in {name / 'experiment' / 'NAME.yaml'}."
            )
    return list(dict.fromkeys([*folders, config_dir()]))


def find_file(folders: Sequence[Path], name: str) -> Path | None:
    """The file of a config such as `model/cnn`."""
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
INTEGER = rf"[-+]?(?:0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+|{_DIGITS})"
FLOAT = rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?{_DIGITS})?"

# Quoted text, or a number that is a whole value, an entry of a list or an argument.
_QUOTED_OR_NUMBER = re.compile(rf"""'[^']*'|"[^"]*"|(?<![^[(,]) *({INTEGER}|{FLOAT}) *(?![^]),])""")
_NAMES = {
    *("defaults", "experiment", "model", "data", "sweep", "name", "key", "labels"),
    *("path", "run_dir", "data_dir", "config_dir", "dir", "grids"),
    *("project", "entity", "group", "tags"),
    *("partition", "account", "qos", "comment", "constraint", "nodelist", "exclude", "reservation"),
}


def is_name(key: str) -> bool:
    """Whether this key's value names something, so that 007, 1.10 and `no` must stay as they are written."""
    return key.rpartition(".")[2] in _NAMES


def as_written(value: object, text: str) -> object:
    """For a name: `text`, unless `value`, which was read from it, is spelled the same."""
    return text if isinstance(value, int | float) and str(value).lower() != text.lower() else value


def read_integer(text: str) -> int:
    """Decimal, whatever zeros lead it, unless it starts with 0x, 0o or 0b."""
    return int(text, 0 if re.match(r"[-+]?0[xob]", text) else 10)


def with_plain_numbers(text: str) -> str:
    """A typed value, with numbers such as 010 and 0x10 spelled so that Hydra's grammar reads them."""

    def plain(match: re.Match[str]) -> str:
        if match[1] is None or not re.match(r"[-+]?0[\d_xob]", match[1]):
            return match[0]
        return str(read_integer(match[1]) if re.fullmatch(INTEGER, match[1]) else float(match[1]))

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


_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(f"{INTEGER}$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    f"{_TAG}float",
    re.compile(rf"({FLOAT}|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN))$"),
    list("-+.0123456789"),
)
_Loader.add_constructor(f"{_TAG}int", lambda _, node: read_integer(node.value))


def _invalid(problem: str, node: yaml.Node) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def read_yaml(path: Path) -> tuple[str, dict[str, Any]]:
    """A file's text and its mapping. A key that comes twice is refused, as is a file past the limits."""
    try:
        content = read_bounded(path, MOST_BYTES)
        check_yaml(yaml.parse(content, _Loader), path)
        loader = _Loader(content)  # which decodes it
        text = loader.prefix(len(content)).strip("\ufeff\0")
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
