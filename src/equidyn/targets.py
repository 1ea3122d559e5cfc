"""Turning a config section with a `_target_` into a call."""

import inspect
from collections.abc import Collection, Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any

from equidyn.errors import InputError, nearest


def bind(section: Mapping[str, Any], name: str, skip: Collection[str] = ()) -> partial[Any]:
    """The callable that `section["_target_"]` names, with the section's other keys as its arguments.

    Unlike Hydra's `instantiate`, this runs nothing yet and does not look into the arguments.
    The keys in `skip` are the caller's own, and are not passed on.
    """
    arguments = {key: value for key, value in section.items() if key not in skip}
    path = arguments.pop("_target_", None)
    try:
        target = resolve_name(str(path))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"{name}._target_={path} does not import ({error}). Give a dotted Python name."
        ) from None
    if not callable(target):
        raise InputError(f"{name}._target_={path} cannot be called. Name a class or a function.")
    signature = inspect.signature(target)
    for key in arguments:
        try:
            signature.bind_partial(**{key: None})
        except TypeError:
            known = [*signature.parameters, *skip]
            raise InputError(
                f"Unknown key '{name}.{key}'.{nearest(key, known)} Known: {', '.join(known) or 'none'}."
            ) from None
    return partial(target, **arguments)
