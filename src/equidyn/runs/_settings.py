"""Reading what a run was made with: its config.yaml and meta.json."""

import json
import pickle
import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from equidyn.errors import InputError
from equidyn.limits import MOST_STORED_BYTES, check_content, check_yaml, read_bounded
from equidyn.runs._folder import CONFIG, META, check_format

_TOP_LEVEL_KEY = re.compile(r"(?<=\n)(?=\w+:\s)")
_MOST_SECTIONS = 100
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_settings(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """A run's config.yaml and meta.json."""
    meta = read_mapping(folder / META)
    check_format(meta.get("format"), folder / META)
    return read_stored_yaml(folder / CONFIG), meta


def read_mapping(path: Path) -> dict[str, Any]:
    """Of a JSON file."""
    return _read(path, lambda: json.loads(path.read_text("utf-8-sig")))


def read_stored_yaml(path: Path) -> dict[str, Any]:
    """Of a YAML file that equidyn wrote. It is plain data, within the limits of any config."""

    def parse() -> Any:
        text = read_bounded(path, MOST_STORED_BYTES).decode("utf-8-sig")
        try:
            content = _parse_config(text)
            check_content(content, "it")
        except InputError as error:
            raise InputError(f"Cannot read {path}: {error}") from None
        return content

    return _read(path, parse)


def _read(path: Path, parse: Callable[[], Any]) -> dict[str, Any]:
    try:
        content = parse()
    except InputError:
        raise
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore the file, or leave this run out.") from None
    except (ValueError, RecursionError, yaml.YAMLError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged: it does not parse. Restore the file, or leave this run out.")
    return content


def _parse_yaml(text: str) -> Any:
    check_yaml(yaml.parse(text, _LOADER), "it")
    return yaml.load(text, _LOADER)


def _parse_config(text: str) -> Any:
    """YAML is slow to parse, and the runs of a sweep share most sections, so each is parsed once."""
    sections = _TOP_LEVEL_KEY.split(text)
    if "*" in text or len(sections) > _MOST_SECTIONS:  # aliases reach across them, and are counted together
        return _parse_yaml(text)
    config: dict[str, Any] = {}
    try:
        for section in sections:
            config |= pickle.loads(_parse_section(section))
    except (yaml.YAMLError, TypeError):  # such as a comment before the first key
        return _parse_yaml(text)
    return config


@lru_cache(maxsize=256)
def _parse_section(text: str) -> bytes:
    """Pickled here, so that each caller gets a copy of its own."""
    return pickle.dumps(_parse_yaml(text))
