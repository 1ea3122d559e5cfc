"""Refusing keys that nothing would read, whether they were typed or are in a user's file."""

import inspect
import warnings
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from equidyn.config.folders import config_dir, groups
from equidyn.config.hydra_api import read_config
from equidyn.config.yaml_files import entries
from equidyn.errors import InputError, nearest
from equidyn.targets import bind

# Keys that follow from another. Setting one would change a label and not the thing, or be ignored.
_DERIVED_KEYS = {
    "model.name": "model",
    "logger.name": "logger",
    "task.name": "experiment",
    "model.layer.kernel_size": "model.kernel_size",
    "data.data_dir": "data_dir",
}
# Keys that other programs built on Hydra have.
_ELSEWHERE = {
    "ckpt_path": "To go on with a run, type run_dir=<its folder> resume=true",
    "config_dir": "Type --config-dir DIR",
    "hydra.searchpath": "Type --config-dir DIR",
    "hydra.run.dir": "Set run_dir",
}
_OWN_MODEL = ("model._target_", "model.layer._target_")


@cache
def shipped_keys() -> dict[str, Any]:
    """Every key in any of equidyn's own files, with one of its values."""
    found: dict[str, Any] = {}
    for file in sorted(config_dir().rglob("*.yaml"), key=lambda file: -len(file.parts)):
        found |= keys_of(file, "/".join(file.relative_to(config_dir()).parts[:-1]))
    return found


def keys_of(file: Path, group: str) -> dict[str, Any]:
    """What the file itself sets, by dotted key from the top."""
    package, content = read_config(file, group)
    content.pop("defaults", None)
    package = package or group.replace("/", ".")
    return dict(entries(content if package in ("", "_global_") else {package: content}))


def check_typed_key(key: str, defaults: Mapping[str, Any], typed: Mapping[str, str]) -> None:
    """`defaults` has the dotted keys of the composed files."""
    if key in _OWN_MODEL and "model.name" not in typed:
        raise InputError("A model of your own needs a name for the reports. Add model.name=<name>.")
    if key in _OWN_MODEL or (key == "model.name" and typed.keys() & _OWN_MODEL):
        return
    if key == "task.name" and defaults.get("data.task") == "${task}":  # such data serves any task
        return
    default = defaults.get(key)
    follows = default[2:-1] if isinstance(default, str) and default.startswith("${task.") else None
    if other := _DERIVED_KEYS.get(key, follows):
        raise InputError(f"{key} follows from another key. Set {other}=... instead.")
    if isinstance(default, Mapping):
        inside = ", ".join(f"{key}.{name}" for name in default if name != "_target_")
        raise InputError(f"{key} is a section, not a value. Set one of: {inside}.")
    if key in _ELSEWHERE:
        raise InputError(f"train has no key {key!r}. {_ELSEWHERE[key]}.")
    if key.startswith(("hydra.", "hydra/")):
        raise InputError(f"{key} has no meaning outside a sweep. Add -m, also for a single run.")
    if key in defaults or _is_argument(key, {**defaults, **typed}):
        return
    if not key.startswith("task."):
        raise _unknown(key, defaults)
    if key not in shipped_keys():  # a data set's file leaves out those that it does not need
        raise _unknown(key, shipped_keys())


def check_composed_key(key: str, composed: Mapping[str, Any]) -> None:
    """A key of the composed files, some of which are the user's."""
    shipped, value = shipped_keys(), composed[key]
    if key in groups() and isinstance(shipped.get(key), Mapping) and isinstance(value, str):
        raise InputError(f"{key} is a section. Choose its file with `defaults: [override /{key}: {value}]`.")
    if isinstance(shipped.get(key), Mapping) and not isinstance(value, Mapping):
        raise InputError(f"{key} is a section, but is set to {value!r}. Indent keys below it, or remove it.")
    if key in shipped:
        check_type(key, value, shipped[key])
    elif key in _DERIVED_KEYS:
        raise InputError(f"{key} follows from another key. Set {_DERIVED_KEYS[key]} instead.")
    elif key != "model._target_" and not _is_argument(key, composed):
        is_new_probe = key.rpartition(".")[0] == "callbacks" and f"{key}._target_" in composed
        if not is_new_probe:
            raise _unknown(key, shipped)


def _is_argument(key: str, known: Mapping[str, Any]) -> bool:
    """Such keys are checked against the signature of what receives them."""
    parts = key.split(".")
    sections = [".".join(parts[:depth]) for depth in range(1, len(parts))]
    return bool(sections) and (
        sections[-1] == "trainer"
        or any(known.get(f"{section}._target_") for section in sections if _takes_target(section))
    )


def _takes_target(section: str) -> bool:
    return section in ("data", "model", "model.layer") or section.rpartition(".")[0] == "callbacks"


def _unknown(key: str, known: Mapping[str, Any]) -> InputError:
    same_ending = [name for name in known if name.endswith(f".{key}")]
    hint = f" Did you mean {same_ending[0]!r}?" if same_ending else nearest(key, [*known, *groups()])
    return InputError(f"Unknown key {key!r}.{hint} --print-config lists the keys.")


def check_type(key: str, value: object, default: object) -> None:
    """Ranges, and numbers, are checked where they are used. This catches what would pass there unnoticed."""
    if isinstance(value, str) and (
        value.startswith("${") or (value, key.split(".")[-1]) == ("if_possible", "enabled")
    ):
        return
    if isinstance(default, bool) and not isinstance(value, bool) and key != "trainer.deterministic":
        raise InputError(f"{key} is {value!r}. Set it to true or false.")
    if isinstance(default, list) and not isinstance(value, list):
        raise InputError(f"{key} is {value!r}. Set it to a list, such as '{key}=[{value}]'.")


def check_model_name(composed: Mapping[str, Any], own: str | None) -> None:
    """Runs must not bear the name of another model, unless the user's `own` model file replaces that one."""
    name, shipped = composed["model.name"], config_dir() / "model" / f"{composed['model.name']}.yaml"
    if name != own and shipped.is_file():
        layer = read_config(shipped, "model")[1].get("layer", {}).get("_target_")
        if composed.get("model._target_") or composed.get("model.layer._target_") != layer:
            raise InputError(
                f"model.name is {name}, which this model is not. Give it a name of its own, or write "
                f"`defaults: [override /model: {name}]`."
            )


def warn_of_unread(model: Mapping[str, Any], typed: Collection[str]) -> None:
    """Or `-m model.width=16,64` would train one module twice, under two labels."""
    names = [name for name in model if f"model.{name}" in typed and f"model.{name}" in shipped_keys()]
    if not (names and model.get("_target_")):
        return
    from equidyn.models._foreign import _OFFERED

    taken = inspect.signature(bind({"_target_": model["_target_"]}, "model").func).parameters
    # The group also turns the examples, and the probes' inputs.
    if unread := [f"model.{name}" for name in names if name in {*_OFFERED} - {"group", *taken}]:
        warnings.warn(
            f"{', '.join(unread)} will change nothing for {model['_target_']}, which has no such argument.",
            stacklevel=1,
        )


def check_logger_name(composed: Mapping[str, Any]) -> None:
    """The name alone brings none of that logger's keys."""
    name = composed.get("logger.name")
    shipped = config_dir() / "logger" / f"{name}.yaml"
    for key in sorted(keys_of(shipped, "logger").keys() - composed.keys()) if shipped.is_file() else ():
        raise InputError(
            f"logger.name is {name}, but {key} is not set. In an experiment, write "
            f"`defaults: [override /logger: {name}]`; in a logger's file, `defaults: [{name}]`."
        )
