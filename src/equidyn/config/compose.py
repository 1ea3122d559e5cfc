"""From `key=value` arguments to a resolved config, with errors that say what to type."""

import copy
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from equidyn.config.folders import choices, config_dir, find_file, search_path
from equidyn.config.yaml_files import as_written, entries, is_name, put, with_plain_numbers
from equidyn.errors import InputError, check_choice
from equidyn.limits import check_content, check_counts, check_text
from equidyn.schedules import RULES

_LENGTH_KEYS = ("trainer.max_steps", "trainer.max_epochs")
_ORDER = ("data", "model", "callbacks", "logger", "experiment", "scale")  # as in train.yaml
_PATH_KEY = re.compile(r"(.*[._])?(dir|path|file|folder)s?|data\.labels")
_shipped: dict[frozenset[tuple[str, str]], dict[str, Any]] = {}  # by the typed options of groups


def resolve_config(overrides: Sequence[str], own_folders: Sequence[Path] = ()) -> dict[str, Any]:
    """The config as plain data. No key needs Hydra's `+`, and a `+` does not excuse an unknown one."""
    return Composer(own_folders).resolve(dict(map(split_override, overrides)))


def config_to_train(overrides: Sequence[str], own_folders: Sequence[Path] = ()) -> dict[str, Any]:
    """Like `resolve_config`, but `run_dir=... resume=true` alone goes on with the config stored there."""
    typed, composer = dict(map(split_override, overrides)), Composer(own_folders)
    named = typed_path("run_dir", typed.get("run_dir", "null"))
    if named is None or read_value("resume", typed.get("resume", "false")) is not True:
        return composer.resolve(typed)
    from equidyn.runs import META, is_incidental

    if not all(map(is_incidental, typed)):
        return composer.resolve(typed)
    if not ((folder := Path(named)) / META).is_file():  # or a mistyped path would train the default run
        raise InputError(
            f"{folder} holds no run to resume: it has no {META}. "
            "Check the path, or add experiment=... to start a run there."
        )
    return stored_with(folder, typed, composer)


def stored_with(folder: Path, typed: dict[str, str], composer: "Composer") -> dict[str, Any]:
    """The config of the run in `folder`, with the `typed` keys, which must change no result."""
    from equidyn.runs import read_settings
    from equidyn.targets import check_trusted

    stored = read_settings(folder)[0]
    config = composer.resolve({"logger": stored["logger"]["name"]} | typed)  # which has the logger.* keys
    check_trusted(stored, folder / "config.yaml", config["trust"])
    values = dict(entries(config))
    for key in typed:
        put(stored, key, values[key])
    check_counts(stored)
    return stored


class Composer:
    """Resolves any number of configs. Hydra, which is slow, composes each choice of files once."""

    def __init__(self, own_folders: Sequence[Path] = ()) -> None:
        self.folders = search_path(own_folders)
        self._options = choices(self.folders)
        self._has_own = self.folders != [config_dir()]
        self._composed = {} if self._has_own else _shipped  # a user's files may be edited meanwhile
        self._given: dict[frozenset[tuple[str, str]], dict[Path, dict[str, Any]]] = {}  # by own files

    def resolve(self, overrides: Mapping[str, str]) -> dict[str, Any]:
        from equidyn.config._keys import check_type, check_typed_key, warn_of_unread
        from equidyn.config.hydra_api import interpolate

        typed = {key: text for key, text in overrides.items() if key not in self._options}
        selection = {key: _unquoted(overrides[key]) for key in overrides if key not in typed}
        config = self._compose(selection)
        if "data" in overrides and "experiment" not in overrides:
            self._check_data_fits(config, _unquoted(overrides["data"]))
        defaults = dict(entries(config))
        for key in typed:
            check_typed_key(key, defaults, typed)
        _warn_of_replaced(
            self._given.get(frozenset(selection.items()), {}), defaults, _implied(typed) | typed
        )
        for key, text in (_implied(typed) | typed).items():
            put(config, key, read_value(key, text, defaults.get(key)))
        check_content(config, "The config")
        config = interpolate(config)
        check_counts(config)
        for key, value in list(entries(config)):
            if value == "???":
                raise InputError(f"{key} has no default. Add {key}=...")
            if key in typed and key in defaults:
                check_type(key, value, defaults[key])
            elif key in ("run_dir", "data_dir") and value is not None:
                config[key] = str(Path(str(value)).expanduser())
        warn_of_unread(config["model"], typed)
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
        from equidyn.config._keys import check_composed_key, check_logger_name, check_model_name, keys_of

        names = {"": "train"} | {group: f"{group}/{options[group]}" for group in _ORDER if group in options}
        files = {group: find_file(self.folders, name) for group, name in names.items()}
        own = {group: file for group, file in files.items() if file and not file.is_relative_to(config_dir())}
        composed = dict(entries(config))
        try:
            for key in composed:
                check_composed_key(key, composed)
            check_model_name(composed, options["model"] if "model" in own else None)
            check_logger_name(composed)
        except InputError as error:
            where = " or ".join(map(str, own.values())) or "your config folder"
            raise InputError(f"In {where}: {error}") from None
        return {file: keys_of(file, group) for group, file in own.items() if group}


def _warn_of_replaced(
    given: Mapping[Path, Mapping[str, Any]], composed: Mapping[str, Any], typed: Mapping[str, str]
) -> None:
    """The default experiment's width would take the place of a user's model's, and nothing would say so."""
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
    if typed.keys() & _LENGTH_KEYS:  # or the experiment's own limit would cut the run short
        implied |= dict.fromkeys(_LENGTH_KEYS, "-1")
    if "model.width" in typed:  # or the experiment's budget would pick another
        implied["model.parameters"] = "null"
    if typed.get("trainer.check_val_every_n_epoch", "null") != "null":
        implied["trainer.val_check_interval"] = "1.0"
    rules = [f"callbacks.{rule}" for rule in RULES]
    if any(typed.get(key, "null") != "null" for key in rules):  # it is kept to, however long the run
        implied |= dict.fromkeys([*rules, "callbacks.budget"], "null")
    return implied


def read_value(key: str, text: str, default: object = None) -> Any:
    """As it would stand in a config file. `default` tells whether text may do."""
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
    """With 010 as 10, unless `key` is a name, or an argument of the user's own code, which may be one."""
    from equidyn.config._keys import shipped_keys

    if is_name(key):
        return text
    check_text(text, f"The value of {key}")
    try:
        plain = with_plain_numbers(text)
    except ValueError:
        raise InputError(f"{key} has a number with thousands of digits. Shorten it.") from None
    is_theirs = plain != text and key.startswith(("data.", "model.")) and key not in shipped_keys()
    return text if is_theirs else plain


def is_path(key: str, text: str) -> bool:
    """Whether to take the value as typed: Hydra's grammar refuses many a valid path, and misreads others."""
    if key in ("run_dir", "data_dir"):
        return True
    return bool(_PATH_KEY.fullmatch(key)) and text != "null" and not text.startswith(("[", "{", "${"))


def split_override(override: str) -> tuple[str, str]:
    key, equals, value = override.partition("=")
    if not equals or key.startswith(("-", "~")):
        fix = "Write key=value, such as experiment=smoke"
        if override.endswith((".yaml", ".yml")):
            fix = "For a sweep file add -m; for a config file, name its folder with --config-dir"
        raise InputError(f"Cannot read the argument {override!r}. {fix}.")
    return key.lstrip("+"), value


def typed_path(key: str, value: str) -> str | None:
    if (key, value) == ("run_dir", "null"):
        return None
    if not (value := _unquoted(value)):
        raise InputError(f"{key} is empty. Give a path, or leave the key out.")
    return str(Path(value).expanduser())


def _unquoted(text: str) -> str:
    """People quote for Hydra out of habit."""
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
