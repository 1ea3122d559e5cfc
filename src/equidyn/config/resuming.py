"""The config of a command that says `resume=true`, where `run_dir` holds a run."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from equidyn.config.compose import Composer
from equidyn.config.identity import ADDED_WITH_DENSE_CURVES, before_dense_curves, differences, is_incidental
from equidyn.config.length import LENGTH_KEYS, with_length_of
from equidyn.errors import InputError

_MOST_LISTED = 8
_SHOWN_BY = {"model": "model.name", "data": "data._target_"}  # the key by which a config group's choice shows


def describes_no_run(typed: Collection[str]) -> bool:
    """Whether these keys leave it to the stored config to say what is trained."""
    return all(is_incidental(key) or key in LENGTH_KEYS for key in typed)


def resolve_resumed(
    stored: Mapping[str, Any], source: Path, typed: Mapping[str, str], composer: Composer
) -> dict[str, Any]:
    """The config to go on with. A command that describes another run is refused in terms of what was typed.

    Args:
        stored: The run's upgraded config.
        source: Its file.
        typed: Each key of the command, with its text.
    """
    if describes_no_run(typed):
        return composer.resolve_stored(stored, source, typed)
    config = composer.resolve(typed)
    entries = {key.split(".")[1] for key in typed if key.startswith("callbacks.")}
    if "auto_interval" not in stored["callbacks"] and entries.isdisjoint(ADDED_WITH_DENSE_CURVES):
        config = before_dense_curves(config)
    has_length = bool(typed.keys() & LENGTH_KEYS)  # whether the run can take that, training will say
    if not (changed := differences(with_length_of(stored, config) if has_length else stored, config)):
        return config
    if conflicts := [phrase for phrase in changed if _was_typed(phrase.partition(" ")[0], typed)]:
        raise another_run(source.parent, conflicts)
    raise InputError(
        f"{source.parent} was left as it is. The keys that you typed agree with its run, but it has other "
        "settings too, which this command leaves out. To go on with that run, give only run_dir and "
        "resume=true, and perhaps a greater length; add --cfg job to see its settings. For a new run, choose "
        "another run_dir."
    )


def _was_typed(key: str, typed: Collection[str]) -> bool:
    if key.startswith("callbacks.") and key.endswith(".enabled") and "callbacks" in typed:
        return True
    return any(key == _SHOWN_BY.get(name, name) for name in typed)


def another_run(folder: Path, changed: list[str]) -> InputError:
    """The refusal to resume the run in `folder` with these `differences`."""
    more = f"; and {len(changed) - _MOST_LISTED} more" if len(changed) > _MOST_LISTED else ""
    return InputError(
        f"{folder} holds another run, which was left as it is: {'; '.join(changed[:_MOST_LISTED])}{more}. "
        "To go on with that run, give only run_dir and resume=true. For a new one, choose another run_dir; "
        f"init_from={folder} starts it from this run's weights."
    )
