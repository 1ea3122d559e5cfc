"""Reading what a run was made with: its config.yaml and meta.json."""

import json
import pickle
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from equidyn.errors import InputError
from equidyn.runs._folder import CONFIG, META, check_format
from equidyn.runs._lines import read_text

_TOP_LEVEL_KEY = re.compile(r"(?<=\n)(?=\w+:\s)")


def read_settings(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """A run's config.yaml and meta.json."""
    meta = read_mapping(folder / META)
    check_format(meta.get("format"), folder / META)
    return read_mapping(folder / CONFIG, _parse_config), meta


def read_mapping(path: Path, parse: Callable[[str], Any] = json.loads) -> dict[str, Any]:
    text = read_text(path)
    try:
        content = parse(text)
    except (ValueError, yaml.YAMLError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged: it does not parse. Restore the file, or leave this run out.")
    return content


def parse_yaml(text: str) -> Any:
    """Plain data only, by libyaml where PyYAML has it."""
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted ones. Lists become tuples, so that every value can be grouped by."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = _frozen(value)
    return flat


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):  # inside a list
        value = [list(pair) for pair in value.items()]
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _parse_config(text: str) -> Any:
    """YAML is slow to parse, and the runs of a sweep share most sections, so each is parsed once."""
    config: dict[str, Any] = {}
    try:
        for section in _TOP_LEVEL_KEY.split(text):
            config |= pickle.loads(_parse_section(section))
    except (yaml.YAMLError, TypeError, ValueError):  # such as an alias into another section
        return parse_yaml(text)
    return config


@lru_cache(maxsize=256)
def _parse_section(text: str) -> bytes:
    """Pickled here, so that each caller gets a copy of its own."""
    return pickle.dumps(parse_yaml(text))
