"""Whether two configs describe the same run."""

import re
from collections.abc import Mapping
from typing import Any

from equidyn.config.schema import dotted_keys, upgrade

DATA_PLACES = ("data_dir", "data.path", "data.labels", "data.mirror")
"""The keys that say where the data is. Its fingerprint says whether it is the same data."""

ADDED_WITH_DENSE_CURVES = (
    "auto_interval",
    "tracked",
    "tracked_stability",
    "tracked_filter",
    "update",
    "irreps",
    "attribution",
)
"""The entries of `callbacks` that runs stored before `every_n_steps: auto` lack."""

_INCIDENTAL = {*DATA_PLACES, *(name for name, spec in dotted_keys() if spec.incidental)}
_PROBE = re.compile(r"callbacks\.[^.]+\._target_")
_ENABLED = re.compile(r"callbacks\.[^.]+\.enabled")
_AUTO = re.compile(r"callbacks\.(auto_interval|[^.]+\.auto(\..*)?)")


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
    if flat.get("model.winograd") is False and not flat.get("model._target_"):
        flat["model.winograd"] = None
    return flat


def in_effect(config: Mapping[str, Any]) -> dict[str, Any]:
    """`completed`, without the keys that nothing reads: of probes that are off, and of an unused `auto`."""
    flat = completed(config)
    off = tuple(key.removesuffix("enabled") for key in flat if _ENABLED.fullmatch(key) and flat[key] is False)
    flat = {key: value for key, value in flat.items() if not key.startswith(off)}
    if flat.get("callbacks.every_n_steps") == "auto":
        if any(key.endswith(".auto.measurements") and value is not None for key, value in flat.items()):
            return flat
        flat["callbacks.every_n_steps"] = flat.get("callbacks.auto_interval")
    return {key: value for key, value in flat.items() if not _AUTO.fullmatch(key)}


def before_dense_curves(config: Mapping[str, Any]) -> dict[str, Any]:
    """What the same arguments composed before the defaults had `every_n_steps: auto` and the cheap probes.

    A run that was stored so is still the run that these arguments name.
    """
    callbacks = {
        name: {key: v for key, v in value.items() if key != "auto"} if isinstance(value, Mapping) else value
        for name, value in config["callbacks"].items()
        if name not in ADDED_WITH_DENSE_CURVES
    }
    if callbacks.get("every_n_steps") == "auto":
        callbacks["every_n_steps"] = config["callbacks"].get("auto_interval")
    return {**config, "callbacks": callbacks}


def differences(stored: Mapping[str, Any], config: Mapping[str, Any]) -> list[str]:
    """A phrase for each key that makes `config` another run than `stored`.

    Examples:
        >>> differences({"seed": 0, "data_dir": "here"}, {"seed": 1, "data_dir": "there"})
        ['seed was 0 and is now 1']
    """
    old, new = in_effect(stored), in_effect(config)
    probes = [{key.removesuffix("_target_") for key in flat if _PROBE.fullmatch(key)} for flat in (old, new)]
    for section in sorted(probes[0] ^ probes[1]):  # that it is on or off says it all
        old, new = (
            {key: value for key, value in flat.items() if not key.startswith(section)}
            | {f"{section}enabled": section in own}
            for flat, own in zip((old, new), probes, strict=True)
        )
    return [
        f"{key} was {_shown(old.get(key))} and is now {_shown(new.get(key))}"
        for key in new | old
        if old.get(key) != new.get(key) and not is_incidental(key)
    ]


def _shown(value: object) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(list(value) if isinstance(value, tuple) else value)
