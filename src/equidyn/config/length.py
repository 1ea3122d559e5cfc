"""A run's length, and when a config describes a stored run made longer."""

import math
from collections.abc import Mapping
from typing import Any

from equidyn.config.identity import differences

LENGTH_KEYS = ("trainer.max_steps", "trainer.max_epochs")

_NAMES = ("max_steps", "max_epochs")
_SCHEDULER_LENGTHS = ("T_max", "total_steps", "steps_per_epoch", "num_training_steps")


def length_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of `trainer` that say when the run ends."""
    return {name: config.get("trainer", {}).get(name) for name in _NAMES}


def with_length_of(config: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """`config`, but as long as `other`."""
    return {**config, "trainer": {**config.get("trainer", {}), **length_of(other)}}


def equal_but_for_length(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether both are the stored config of one run. Its earlier checkpoints have its earlier length."""
    return with_length_of(first, second) == with_length_of(second, second)


def is_longer(stored: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    """Whether `config` is the run `stored`, with a later end and nothing else changed.

    Examples:
        >>> is_longer({"trainer": {"max_steps": 100}}, {"trainer": {"max_steps": 300}})
        True
    """
    old, new = _limits(stored), _limits(config)
    has_grown = old != new and all(new[name] >= old[name] for name in _NAMES)
    return has_grown and not differences(with_length_of(stored, config), config)


def _limits(config: Mapping[str, Any]) -> dict[str, float]:
    return {name: n if isinstance(n, int) and n > 0 else math.inf for name, n in length_of(config).items()}


def depends_on_length(config: Mapping[str, Any]) -> bool:
    """Whether equidyn computes the run's learning rates from its length."""
    is_ours = not config.get("scheduler", {}).get("_target_")
    return is_ours and config["optimizer"]["schedule"] in ("cosine", "linear")


def why_not_longer(stored: Mapping[str, Any], config: Mapping[str, Any]) -> str | None:
    """Why the run `stored` cannot be given the other length that `config` has, or None if it can."""
    if not is_longer(stored, config):
        name, old = min(_limits(stored).items(), key=lambda item: item[1])
        return f"Its length can only be raised, from trainer.{name}={old}"
    if depends_on_length(config):
        return (
            f"With optimizer.schedule={config['optimizer']['schedule']} the rate falls to 0 at the planned "
            "end, so a longer run has other rates from its start; constant and exponential can be lengthened"
        )
    scheduler = config.get("scheduler", {})
    length = _limits(config)["max_epochs" if scheduler.get("interval") == "epoch" else "max_steps"]
    for key in _SCHEDULER_LENGTHS:
        if isinstance(planned := scheduler.get(key), int) and planned < length:
            return f"Its rates were planned for scheduler.{key}={planned}, and a longer run's would differ"
    return None
