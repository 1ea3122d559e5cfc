"""Whether two configs describe the same run."""

from collections.abc import Mapping
from typing import Any

from equidyn.config.schema import dotted_keys, upgrade

DATA_PLACES = ("data_dir", "data.path", "data.labels", "data.mirror")
"""The keys that say where the data is. Its fingerprint says whether it is the same data."""

_INCIDENTAL = {*DATA_PLACES, *(name for name, spec in dotted_keys() if spec.incidental)}


def is_incidental(key: str) -> bool:
    """Whether this dotted key changes no result, so that a run may be resumed with another value of it."""
    return key in _INCIDENTAL or key.partition(".")[0] == "logger"


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted ones. Lists become tuples, so that every value can be grouped by."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = frozen(value)
    return flat


def frozen(value: Any) -> Any:
    """`value` with tuples for its lists and mappings, so that it can be hashed."""
    if isinstance(value, dict):
        value = [list(pair) for pair in value.items()]
    return tuple(map(frozen, value)) if isinstance(value, list) else value


def completed(config: Mapping[str, Any]) -> dict[str, Any]:
    """The upgraded config by dotted key, with one spelling for settings that mean the same."""
    flat = flatten(upgrade(config))
    if flat.get("model.norm") == "auto" and flat.get("task.dimensions", 2) == 2:
        flat["model.norm"] = "none"
    return flat


def differences(stored: Mapping[str, Any], config: Mapping[str, Any]) -> list[str]:
    """A phrase for each key that makes `config` another run than `stored`.

    Examples:
        >>> differences({"seed": 0, "data_dir": "here"}, {"seed": 1, "data_dir": "there"})
        ['seed was 0 and is now 1']
    """
    old, new = completed(stored), completed(config)
    return [
        f"{key} was {_shown(old.get(key))} and is now {_shown(new.get(key))}"
        for key in new | old
        if old.get(key) != new.get(key) and not is_incidental(key)
    ]


def _shown(value: object) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(list(value) if isinstance(value, tuple) else value)
