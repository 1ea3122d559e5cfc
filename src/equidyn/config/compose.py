"""From `key=value` arguments and config files to a resolved config.

A key that nothing would read is refused, whether it was typed or is in a user's file. Hydra is slow to
import, so `hydra_api` is loaded only once something is composed.
"""

import copy
import inspect
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from equidyn.config.length import LENGTH_KEYS
from equidyn.config.limits import check_content, check_counts, check_text
from equidyn.config.optimizer_classes import settle_classes
from equidyn.config.schema import OFFERED, UNSET, dotted_keys
from equidyn.config.targets import bind, check_trusted
from equidyn.config.yaml_files import (
    as_written,
    choices,
    config_dir,
    entries,
    find_file,
    groups,
    is_name,
    put,
    read_config,
    search_path,
    with_plain_numbers,
)
from equidyn.errors import InputError, check_choice, nearest
from equidyn.schedules import DEFAULT_INTERVAL, RULES

_ORDER = ("data", "model", "callbacks", "logger", "experiment", "scale")  # as in train.yaml
_PATH_KEY = re.compile(r"(.*[._])?(dir|path|file|folder)s?|data\.labels|init_from")
_FOLLOWS_INTERVAL = re.compile(r"\$\{\s*(\.*callbacks\.|\.+)every_n_steps\s*\}")
# Keys that follow from another. Setting one would change a label and not the thing, or be ignored.
_DERIVED_KEYS = {
    "model.name": "model",
    "logger.name": "logger",
    "task.name": "experiment",
    "model.layer.kernel_size": "model.kernel_size",
    "data.data_dir": "data_dir",
}
# Keys that other programs built on Hydra have, and what to type instead.
_KEYS_OF_OTHER_PROGRAMS = {
    "ckpt_path": "To go on with a run, type run_dir=<its folder> resume=true. To start from stored weights, "
    "type init_from=<a run or a checkpoint>",
    "config_dir": "Type --config-dir DIR",
    "hydra.searchpath": "Type --config-dir DIR",
    "hydra.run.dir": "Set run_dir",
    "hparams_search": "To search, add -m",
    "optimized_metric": "To search, add -m hydra/sweeper=optuna",
}
_OWN_MODEL = ("model._target_", "model.layer._target_")
# By the typed options of groups.
_composed_from_shipped: dict[frozenset[tuple[str, str]], dict[str, Any]] = {}


def resolve_config(overrides: Sequence[str], own_folders: Sequence[Path] = ()) -> dict[str, Any]:
    """The config that `equidyn train` composes from these arguments, as plain data.

    No key needs Hydra's `+`, and a `+` does not excuse an unknown one. `validate` checks the values' ranges.

    Args:
        overrides: Arguments such as `model=group` and `optimizer.lr=1e-2`.
        own_folders: A user's config folders, which are searched before equidyn's.

    Examples:
        >>> config = resolve_config(["model=group", "optimizer.lr=1e-2"])
        >>> config["model"]["name"], config["optimizer"]["lr"]
        ('group', 0.01)
    """
    return Composer(own_folders).resolve(dict(map(split_override, overrides)))


class Composer:
    """Resolves any number of configs. Hydra, which is slow, composes each choice of files once."""

    def __init__(self, own_folders: Sequence[Path] = ()) -> None:
        self.folders = search_path(own_folders)
        self._options = choices(self.folders)
        self._has_own = self.folders != [config_dir()]
        self._composed = {} if self._has_own else _composed_from_shipped  # own files may change
        self._given: dict[frozenset[tuple[str, str]], dict[Path, dict[str, Any]]] = {}  # by own files

    def resolve(self, overrides: Mapping[str, str], interpolated: bool = True) -> dict[str, Any]:
        """The config for these `overrides`, which map each key or config group to its text as typed.

        Without `interpolated` it is only fit to be shown: each `${...}` and `???` stays as it is written.
        """
        from equidyn.config.hydra_api import interpolate

        typed = {key: text for key, text in overrides.items() if key not in self._options}
        selection = {key: _unquoted(overrides[key]) for key in overrides if key not in typed}
        config = self._compose(selection)
        if "data" in overrides and "experiment" not in overrides:
            self._check_data_fits(config, _unquoted(overrides["data"]))
        defaults = dict(entries(config))
        for key in typed:
            _check_typed_key(key, defaults, typed)
        given = self._given.get(frozenset(selection.items()), {})
        _warn_of_replaced(given, defaults, _implied(typed) | typed)
        for key, text in (_implied(typed) | typed).items():
            put(config, key, read_value(key, text, defaults.get(key)))
        check_content(config, "The config")
        _settle_followed_interval(config)
        config = interpolate(config) if interpolated else config
        settle_classes(config, typed, {key for keys in given.values() for key in keys})
        if not interpolated:
            return config
        check_counts(config)
        for key, value in list(entries(config)):
            if value == "???":
                raise InputError(f"{key} has no default. Add {key}=...")
            if key in typed and key in defaults:
                _check_type(key, value, defaults[key])
            elif key in ("run_dir", "data_dir", "init_from") and value is not None:
                config[key] = str(Path(str(value)).expanduser())
        _warn_of_unread(config["model"], typed)
        return config

    def resolve_stored(
        self, stored: Mapping[str, Any], source: Path, overrides: Mapping[str, str]
    ) -> dict[str, Any]:
        """A copy of the config that is `stored` in the file `source`, with the `overrides` set.

        It is refused if it names code from outside equidyn, unless the overrides have `trust=true`.
        """
        fresh = self.resolve({"logger": stored["logger"]["name"], **overrides})  # it has the logger.* keys
        check_trusted(stored, source, fresh["trust"])
        config, values = copy.deepcopy(dict(stored)), dict(entries(fresh))
        for key in _implied(overrides) | dict(overrides):
            put(config, key, values[key])
        check_counts(config)
        return config

    def _compose(self, selection: dict[str, str]) -> dict[str, Any]:
        from equidyn.config.hydra_api import compose

        if (chosen := frozenset(selection.items())) not in self._composed:
            for group, name in selection.items():
                if "/" not in name or find_file(self.folders, f"{group}/{name}") is None:
                    check_choice(group, name, self._options[group])
            config, options = compose(self.folders, selection)
            if self._has_own:
                self._given[chosen] = self._check_own_files(config, options)
            self._composed[chosen] = config
        return copy.deepcopy(self._composed[chosen])

    def _check_data_fits(self, config: Mapping[str, Any], data: str) -> None:
        """Refuse `data=NAME` if the default experiment sets a key that this data set lacks."""
        for key in (
            config["data"].keys() - self._compose({"data": data, "experiment": "custom"})["data"].keys()
        ):
            raise InputError(
                f"The default experiment sets data.{key}, which data={data} lacks. Add experiment=custom."
            )

    def _check_own_files(
        self, config: dict[str, Any], options: Mapping[str, str]
    ) -> dict[Path, dict[str, Any]]:
        """Returns what each of the user's chosen files sets, in the order in which they are composed."""

        names = {"": "train"} | {group: f"{group}/{options[group]}" for group in _ORDER if group in options}
        files = {group: find_file(self.folders, name) for group, name in names.items()}
        own = {group: file for group, file in files.items() if file and not file.is_relative_to(config_dir())}
        composed = dict(entries(config))
        try:
            for key in composed:
                _check_composed_key(key, composed)
            _check_model_name(composed, options["model"] if "model" in own else None)
            _check_logger_name(composed)
        except InputError as error:
            where = " or ".join(map(str, own.values())) or "your config folder"
            raise InputError(f"In {where}: {error}") from None
        return {file: _keys_of(file, group) for group, file in own.items() if group}


def _warn_of_replaced(
    given: Mapping[Path, Mapping[str, Any]], composed: Mapping[str, Any], typed: Mapping[str, str]
) -> None:
    """Warn where a later file replaces a user's setting, as an experiment may a model's width."""
    settled = set(typed)
    for file, values in reversed(list(given.items())):
        replaced = [
            f"{key} is {composed.get(key)}"
            for key, value in values.items()
            if key not in settled and not isinstance(value, Mapping) and composed.get(key) != value
        ]
        settled |= values.keys()
        if replaced:
            warnings.warn(
                f"The experiment or the scale replaces settings of {file}: {'; '.join(replaced)}. "
                "To keep yours, type them.",
                stacklevel=1,
            )


def _implied(typed: Mapping[str, str]) -> dict[str, str]:
    """What a typed key means for others, unless they are typed too."""
    implied: dict[str, str] = {}
    if typed.keys() & LENGTH_KEYS:  # or the experiment's own limit would cut the run short
        implied |= dict.fromkeys(LENGTH_KEYS, "-1")
    if "model.width" in typed:  # or the experiment's budget would pick another
        implied["model.parameters"] = "null"
    if typed.get("trainer.check_val_every_n_epoch", "null") != "null":
        implied["trainer.val_check_interval"] = "1.0"
    rules = [f"callbacks.{rule}" for rule in RULES]
    if any(typed.get(key, "null") != "null" for key in rules):  # a typed schedule holds, without a budget
        implied |= dict.fromkeys([*rules, "callbacks.budget"], "null")
    if _unquoted(typed.get("callbacks.every_n_steps", "")) == "auto":  # a budget of null would undo it
        implied["callbacks.budget"] = "auto"
    return implied


def _settle_followed_interval(config: dict[str, Any]) -> None:
    """A key that follows `callbacks.every_n_steps` needs a number, and the probes to keep to it."""
    values = dict(entries(config))
    if values.get("callbacks.every_n_steps") == "auto" and _FOLLOWS_INTERVAL.search(str(values)):
        put(config, "callbacks.every_n_steps", values.get("callbacks.auto_interval", DEFAULT_INTERVAL))


def read_value(key: str, text: str, default: object = None) -> Any:
    """The value of a typed `key=text`, as it would stand in a config file.

    Where Hydra's grammar cannot read `text`, it is taken as it is, unless `default` is a number or a list.
    """
    from equidyn.config.hydra_api import literal, parse

    if is_path(key, text) and not isinstance(default, int | float | list):
        path = typed_path(key, text)
        return path and literal(path)
    override = parse(respelled(key, text))
    if override is None and not isinstance(default, int | float | list) and not text.startswith("["):
        return literal(text)  # Hydra's grammar has no accents, and few signs
    if override is None:
        raise InputError(
            f"Cannot read the value in {f'{key}={text}'!r}. "
            "Quote text that has spaces or punctuation, as in \"key='a b'\"."
        )
    if override.is_sweep_override():
        raise InputError(f"{key}={text} is several values. Give each key one value, or add -m to sweep.")
    return as_written(override.value(), text) if is_name(key) else override.value()


def respelled(key: str, text: str) -> str:
    """`text` with 010 spelled as 10, unless `key` is a name or an argument of a user's own code."""

    if is_name(key):
        return text
    check_text(text, f"The value of {key}")
    try:
        plain = with_plain_numbers(text)
    except ValueError:
        raise InputError(f"{key} has a number with thousands of digits. Shorten it.") from None
    is_theirs = plain != text and key.startswith(("data.", "model.")) and key not in _shipped_keys()
    return text if is_theirs else plain


def is_path(key: str, text: str) -> bool:
    """Whether to take the value as typed: Hydra's grammar refuses many a valid path, and misreads others."""
    if key in ("run_dir", "data_dir"):
        return True
    return bool(_PATH_KEY.fullmatch(key)) and text != "null" and not text.startswith(("[", "{", "${"))


def split_override(override: str) -> tuple[str, str]:
    """The key, without any `+`, and the text of an argument `key=text`."""
    key, equals, value = override.partition("=")
    if not equals or key.startswith(("-", "~")):
        fix = "Write key=value, such as experiment=smoke"
        if override.endswith((".yaml", ".yml")):
            fix = "For a sweep file add -m; for a config file, name its folder with --config-dir"
        raise InputError(f"Cannot read the argument {override!r}. {fix}.")
    return key.lstrip("+"), value


def typed_path(key: str, value: str) -> str | None:
    """A path as it was typed, without its quotes and with `~` expanded. `run_dir=null` gives None."""
    if (key, value) == ("run_dir", "null"):
        return None
    if not (value := _unquoted(value)):
        raise InputError(f"{key} is empty. Give a path, or leave the key out.")
    return str(Path(value).expanduser())


def _unquoted(text: str) -> str:
    """People quote for Hydra out of habit."""
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


@cache
def _shipped_keys() -> dict[str, Any]:
    """Every key of the schema or of any of equidyn's own files, with one of its values."""
    found = {name: None if spec.default is UNSET else spec.default for name, spec in dotted_keys()}
    for file in sorted(config_dir().rglob("*.yaml"), key=lambda file: -len(file.parts)):
        found |= _keys_of(file, "/".join(file.relative_to(config_dir()).parts[:-1]))
    return found


def _keys_of(file: Path, group: str) -> dict[str, Any]:
    """What the file itself sets, by dotted key from the top."""
    package, content = read_config(file, group)
    content.pop("defaults", None)
    package = package or group.replace("/", ".")
    return dict(entries(content if package in ("", "_global_") else {package: content}))


def _check_typed_key(key: str, defaults: Mapping[str, Any], typed: Mapping[str, str]) -> None:
    """Refuse what is no switch or no list where the default is one, also for keys outside the schema."""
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
    if key in _KEYS_OF_OTHER_PROGRAMS:
        raise InputError(f"train has no key {key!r}. {_KEYS_OF_OTHER_PROGRAMS[key]}.")
    if key.startswith(("hydra.", "hydra/")):
        raise InputError(f"{key} has no meaning outside a sweep. Add -m, also for a single run.")
    if key in defaults or _is_argument(key, {**defaults, **typed}):
        return
    # The composed files may lack a key of the schema, such as task.periodic.
    if key.startswith("logger.") or key not in dict(dotted_keys()):
        raise _unknown(key, _shipped_keys() if key.startswith("task.") else defaults)


def _check_composed_key(key: str, composed: Mapping[str, Any]) -> None:
    """Refuse a key of the composed files, some of which are the user's, that nothing would read."""
    shipped, value = _shipped_keys(), composed[key]
    if key in groups() and isinstance(shipped.get(key), Mapping) and isinstance(value, str):
        raise InputError(f"{key} is a section. Choose its file with `defaults: [override /{key}: {value}]`.")
    if isinstance(shipped.get(key), Mapping) and not isinstance(value, Mapping):
        raise InputError(f"{key} is a section, but is set to {value!r}. Indent keys below it, or remove it.")
    if key in shipped:
        _check_type(key, value, shipped[key])
    elif key in _DERIVED_KEYS:
        raise InputError(f"{key} follows from another key. Set {_DERIVED_KEYS[key]} instead.")
    elif key not in ("model._target_", "scheduler") and not _is_argument(key, composed):
        is_new_probe = key.rpartition(".")[0] == "callbacks" and f"{key}._target_" in composed
        if not is_new_probe:
            raise _unknown(key, shipped)


def _is_argument(key: str, known: Mapping[str, Any]) -> bool:
    """Whether `key` is an argument of a `_target_` or of the Trainer, whose signature checks it."""
    parts = key.split(".")
    sections = [".".join(parts[:depth]) for depth in range(1, len(parts))]
    return bool(sections) and (
        sections[-1] == "trainer"
        or any(known.get(f"{section}._target_") for section in sections if _takes_target(section))
    )


def _takes_target(section: str) -> bool:
    is_probe = section.rpartition(".")[0] == "callbacks"
    return is_probe or section in ("data", "model", "model.layer", "optimizer", "scheduler")


def _unknown(key: str, known: Mapping[str, Any]) -> InputError:
    same_ending = [name for name in known if name.endswith(f".{key}")]
    hint = f" Did you mean {same_ending[0]!r}?" if same_ending else nearest(key, [*known, *groups()])
    if (section := key.partition(".")[0]) in ("optimizer", "scheduler"):
        hint += f" The arguments of a class need {section}._target_."
    return InputError(f"Unknown key {key!r}.{hint} --print-config lists the keys.")


def _check_type(key: str, value: object, default: object) -> None:
    """Ranges, and numbers, are checked where they are used. This catches what would pass there unnoticed."""
    if isinstance(value, str) and (
        value.startswith("${") or (value, key.split(".")[-1]) == ("if_possible", "enabled")
    ):
        return
    if isinstance(default, bool) and not isinstance(value, bool) and key != "trainer.deterministic":
        raise InputError(f"{key} is {value!r}. Set it to true or false.")
    if isinstance(default, list) and not isinstance(value, list):
        raise InputError(f"{key} is {value!r}. Set it to a list, such as '{key}=[{value}]'.")


def _check_model_name(composed: Mapping[str, Any], own: str | None) -> None:
    """Runs must not bear the name of another model, unless the user's `own` model file replaces that one."""
    name, shipped = composed["model.name"], config_dir() / "model" / f"{composed['model.name']}.yaml"
    if name != own and shipped.is_file():
        layer = read_config(shipped, "model")[1].get("layer", {}).get("_target_")
        if composed.get("model._target_") or composed.get("model.layer._target_") != layer:
            raise InputError(
                f"model.name is {name}, which this model is not. Give it a name of its own, or write "
                f"`defaults: [override /model: {name}]`."
            )


def _warn_of_unread(model: Mapping[str, Any], typed: Collection[str]) -> None:
    """Warn of typed keys that a user's module does not take: sweeping one would repeat the same run."""
    names = [name for name in model if f"model.{name}" in typed and f"model.{name}" in _shipped_keys()]
    if not (names and model.get("_target_")):
        return
    taken = inspect.signature(bind({"_target_": model["_target_"]}, "model").func).parameters
    # model.group is always read: augmentation and the equivariance probes use it.
    if unread := [f"model.{name}" for name in names if name in {*OFFERED} - {"group", *taken}]:
        warnings.warn(
            f"{', '.join(unread)} will change nothing for {model['_target_']}, which has no such argument.",
            stacklevel=1,
        )


def _check_logger_name(composed: Mapping[str, Any]) -> None:
    """Refuse a logger that was chosen by `logger.name` alone, which brings none of its other keys."""
    name = composed.get("logger.name")
    shipped = config_dir() / "logger" / f"{name}.yaml"
    for key in sorted(_keys_of(shipped, "logger").keys() - composed.keys()) if shipped.is_file() else ():
        raise InputError(
            f"logger.name is {name}, but {key} is not set. In an experiment, write "
            f"`defaults: [override /logger: {name}]`; in a logger's file, `defaults: [{name}]`."
        )
