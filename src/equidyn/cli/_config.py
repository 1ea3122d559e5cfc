"""From `key=value` arguments to a resolved config, by Hydra, with errors that say what to type."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from equidyn.errors import InputError, check_choice, nearest
from equidyn.schedules import RULES

_PATH_KEYS = ("run_dir", "data_dir")  # taken as typed: Hydra's grammar refuses many a valid path
_LENGTH_KEYS = ("trainer.max_steps", "trainer.max_epochs")
# Keys that follow from another. Typing one would change a label and not the thing, or be ignored.
_DERIVED_KEYS = {
    "model.name": "model",
    "logger.name": "logger",
    "task.name": "experiment",
    "model.layer.kernel_size": "model.kernel_size",
    "data.data_dir": "data_dir",
}


def config_dir() -> Path:
    """Inside the installed package, or else at the top of the checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"


def choices() -> dict[str, list[str]]:
    """The options of each config group."""
    groups = sorted(path for path in config_dir().iterdir() if path.is_dir())
    return {group.name: sorted(file.stem for file in group.glob("*.yaml")) for group in groups}


def resolve_config(overrides: Sequence[str]) -> dict[str, Any]:
    """The config as plain data. No key needs Hydra's `+`, and a `+` does not excuse an unknown one."""
    typed = dict(map(split_override, overrides))
    groups = choices()
    selection = []
    for group in groups.keys() & typed.keys():
        check_choice(group, typed[group], groups[group])
        selection.append(f"{group}={typed.pop(group)}")
    paths = {key: typed_path(key, typed.pop(key)) for key in _PATH_KEYS if key in typed}

    defaults = dict(entries(_compose(selection)))
    for key in typed:
        _check_key(key, defaults, groups, typed)
    if len(typed.keys() & set(_LENGTH_KEYS)) == 1:  # or the experiment's own limit would cut the run short
        typed = dict.fromkeys(_LENGTH_KEYS, "-1") | typed
    if typed.get("trainer.check_val_every_n_epoch", "null") != "null":
        typed.setdefault("trainer.val_check_interval", "1.0")
    rules = [f"callbacks.{rule}" for rule in RULES]
    if any(typed.get(key, "null") != "null" for key in rules):  # it is kept to, however long the run
        typed = dict.fromkeys([*rules, "callbacks.budget"], "null") | typed
    config = _compose([*selection, *(f"++{key}={value}" for key, value in typed.items())])
    values = dict(entries(config))
    for key in typed.keys() & defaults.keys():
        _check_type(key, values[key], defaults[key])
    return config | paths


def split_override(override: str) -> tuple[str, str]:
    if override in ("-m", "--multirun"):
        raise InputError("A command trains one run. For several, loop over them in the shell.")
    key, equals, value = override.partition("=")
    if not equals or key.startswith(("-", "~")):
        raise InputError(f"Cannot read the argument {override!r}. Write key=value, such as experiment=smoke.")
    return key.lstrip("+"), value


def typed_path(key: str, value: str) -> str | None:
    if (key, value) == ("run_dir", "null"):
        return None
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":  # quoted for Hydra, out of habit
        value = value[1:-1]
    if not value:
        raise InputError(f"{key} is empty. Give a path, or leave the key out.")
    return str(Path(value).expanduser())


def _compose(overrides: list[str]) -> dict[str, Any]:
    from hydra import compose, initialize_config_dir
    from hydra.errors import HydraException, OverrideParseException
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        with initialize_config_dir(str(config_dir()), version_base="1.3"):
            config: Any = OmegaConf.to_container(compose("train", overrides), resolve=True)
    except OverrideParseException as error:
        raise InputError(
            f"Cannot read the value in {error.override.lstrip('+')!r}. "
            "Quote text that has spaces or punctuation, as in \"key='a b'\"."
        ) from None
    except (HydraException, OmegaConfBaseException) as error:
        cause = str(error).splitlines()[0].replace("++", "")
        raise InputError(f"{cause}. Give each key one value; --print-config shows them all.") from None
    return config


def entries(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key with its value, those of sections too."""
    for key, value in config.items():
        yield prefix + key, value
        if isinstance(value, Mapping):
            yield from entries(value, f"{prefix}{key}.")


def _check_key(
    key: str, defaults: Mapping[str, Any], groups: Mapping[str, Any], typed: Mapping[str, str]
) -> None:
    if {"model.name", "model.layer._target_"} <= typed.keys() and key == "model.name":
        return  # a layer of the user's own, under a name of its own
    if key == "model.layer._target_" and "model.name" not in typed:
        raise InputError("A layer of your own needs a name for the reports. Add model.name=<name>.")
    if key in _DERIVED_KEYS:
        raise InputError(f"{key} follows from another key. Set {_DERIVED_KEYS[key]}=... instead.")
    section = key.rpartition(".")[0]
    if isinstance(defaults.get(key), Mapping):
        inside = ", ".join(f"{key}.{name}" for name in defaults[key] if name != "_target_")
        raise InputError(f"{key} is a section, not a value. Set one of: {inside}.")
    # Other keys of these sections are arguments, and are checked against what receives them.
    is_new_probe = section.rpartition(".")[0] == "callbacks" and f"{section}._target_" in typed
    if key in defaults or section == "trainer" or f"{section}._target_" in defaults or is_new_probe:
        return
    same_ending = [known for known in defaults if known.endswith(f".{key}")]
    hint = nearest(key, [*defaults, *groups]) if not same_ending else f" Did you mean {same_ending[0]!r}?"
    raise InputError(f"Unknown key {key!r}.{hint} --print-config lists the keys.")


def _check_type(key: str, value: object, default: object) -> None:
    """Ranges, and numbers, are checked where they are used. This catches what would pass there unnoticed."""
    if isinstance(default, bool) and not isinstance(value, bool) and key != "trainer.deterministic":
        raise InputError(f"{key} is {value!r}. Set it to true or false.")
    if isinstance(default, list) and not isinstance(value, list):
        raise InputError(f"{key} is {value!r}. Set it to a list, such as '{key}=[{value}]'.")
