"""What `optimizer._target_` and `scheduler._target_` mean for the keys that every config has."""

import inspect
import warnings
from collections.abc import Collection
from typing import Any

from equidyn.config.targets import bind
from equidyn.errors import InputError


def settle_classes(config: dict[str, Any], typed: Collection[str], in_own_files: Collection[str]) -> None:
    """Edit a composed config, so that it names no optimiser or schedule that a class has replaced.

    Args:
        typed: The keys of the command line.
        in_own_files: Those that the user's config files set. The others have equidyn's defaults.
    """
    optimizer, scheduler = config["optimizer"], config.get("scheduler", {})
    if not isinstance(scheduler, dict):
        raise InputError(f"scheduler is a section, but is set to {scheduler!r}. Set scheduler._target_.")
    for name, section, key in (("optimizer", optimizer, "name"), ("scheduler", scheduler, "schedule")):
        if not section.get("_target_"):
            continue
        if f"optimizer.{key}" in typed and optimizer[key] != "custom":
            raise InputError(f"{name}._target_ takes the place of optimizer.{key}. Set only one of them.")
        optimizer[key] = "custom"
    if not (target := optimizer.get("_target_")) or "${" in str(target):
        return
    kind, chosen = bind({"_target_": target}, "optimizer").func, {*typed, *in_own_files}
    is_schedule_free = hasattr(kind, "train") and hasattr(kind, "eval")
    if is_schedule_free and optimizer["schedule"] != "custom" and "optimizer.schedule" not in chosen:
        optimizer["schedule"] = "constant"
    taken = inspect.signature(kind).parameters
    if "lr" not in taken and not any(one.kind is one.VAR_KEYWORD for one in taken.values()):
        warnings.warn(f"{target} has no argument lr, so optimizer.lr changes nothing.", stacklevel=1)
    for key in ("lr", "weight_decay"):
        ours, theirs = optimizer[key], taken[key].default if key in taken else None
        if not (isinstance(ours, int | float) and isinstance(theirs, int | float)):
            continue
        if f"optimizer.{key}" not in chosen and max(ours, theirs) > 10 * min(ours, theirs):
            warnings.warn(
                f"{target} gets the experiment's optimizer.{key}={ours} in place of its default {theirs}. "
                "Type the value that you want.",
                stacklevel=1,
            )
