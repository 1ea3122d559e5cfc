"""YAML files as people save them, and dotted keys."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from equidyn.errors import InputError

_KEY = re.compile(r"[^\W\d][\w/-]*(\.[^\W\d][\w-]*)*")


def read_yaml(path: Path) -> tuple[str, dict[str, Any]]:
    """A file's text and its mapping. `1e-3` is a number, and a key that comes twice is refused."""
    from omegaconf._utils import get_yaml_loader

    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))  # YAML allows the encodings that JSON does
        mapping = yaml.load(text, get_yaml_loader())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise InputError(f"{path} is neither UTF-8 nor UTF-16. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"Line {line} of {path} is not valid YAML: {error.problem}. "
            "Write `key: value` once for each key, indented with spaces."
        ) from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not text: {str(error).splitlines()[0]}. Save it as UTF-8.") from None
    if not isinstance(mapping, dict):
        raise InputError(f"{path} does not hold keys. Write `key: value` on each line, with the space.")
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
    for depth, section in enumerate(sections, start=1):
        config = config.setdefault(section, {})
        if not isinstance(config, dict):
            raise InputError(f"Cannot set {key}, because {'.'.join(sections[:depth])} is a value. Keep one.")
    config[last] = value
