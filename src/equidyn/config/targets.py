"""Sections with a `_target_`: binding one to its arguments, and deciding whether to trust a stored one."""

import inspect
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from equidyn.config.limits import check_content
from equidyn.errors import InputError, nearest

# Data sets, and the classes of layers and probes. Not `load_model`, whose own arguments could grant trust.
_OWN_TARGET = re.compile(r"equidyn\.(data\.[a-z]|(models|probes)\.[A-Z])\w*|equidyn\.Muon", re.ASCII)
_TORCH_OPTIMIZER = re.compile(r"torch\.optim\.(lr_scheduler\.)?[A-Z]\w*", re.ASCII)


def bind(section: Mapping[str, Any], name: str, skip: Collection[str] = ()) -> partial[Any]:
    """The callable that `section["_target_"]` names, with the section's other keys as its arguments.

    Unlike Hydra's `instantiate`, this runs nothing yet and does not look into the arguments.
    The keys in `skip` are the caller's own, and are not passed on.
    """
    arguments = {key: value for key, value in section.items() if key not in skip}
    path = arguments.pop("_target_", None)
    try:
        target = _resolve(str(path))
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
            known = list(dict.fromkeys([*signature.parameters, *skip]))
            raise InputError(
                f"Unknown key '{name}.{key}'.{nearest(key, known)} Known: {', '.join(known) or 'none'}."
            ) from None
    return partial(target, **arguments)


def _resolve(name: str) -> Any:
    """`python -m` finds a user's module in the working folder, and the `equidyn` script should too."""
    try:
        return resolve_name(name)
    except ModuleNotFoundError as error:
        top, here = re.split(r"[.:]", name)[0], str(Path.cwd())
        if error.name != top or here in sys.path or PathFinder.find_spec(top, [here]) is None:
            raise
    sys.path.append(here)
    return resolve_name(name)


def check_trusted(
    config: Mapping[str, Any],
    source: object,
    trust: bool,
    *,
    typed: Collection[str] = (),
    fix: str = "add trust=true",
) -> None:
    """Refuse a stored config that would import code from outside equidyn, unless the caller says `trust`.

    torch's own optimisers and schedulers need none, in their sections.
    The config's own `trust` key counts for nothing. Stored configs are plain data and must never go through
    OmegaConf, so `${...}` in them is text, and in a `_target_` is refused like any foreign name.

    Args:
        config: Read from a checkpoint or a run folder; all of it, or the sections that will be built.
        source: The file, for the message.
        typed: Dotted keys that the user has just given, which need no trust.
        fix: How the caller's user grants trust.
    """
    check_content(config, f"The config in {source}")
    if trust:
        return
    for key, target in _targets(config, ""):
        if key not in typed and not _is_own(target) and not _is_torchs(key, target):
            raise InputError(f"{source} asks to import {target} (in {key}). If you trust it, {fix}.")


def _targets(node: object, prefix: str) -> Iterator[tuple[str, object]]:
    if isinstance(node, Mapping | list | tuple):
        for key, value in node.items() if isinstance(node, Mapping) else enumerate(node):
            if key == "_target_" and value is not None:
                yield f"{prefix}{key}", value
            else:
                yield from _targets(value, f"{prefix}{key}.")


def _is_torchs(key: str, target: object) -> bool:
    if not key.startswith(("optimizer.", "scheduler.")) or not _TORCH_OPTIMIZER.fullmatch(str(target)):
        return False
    from torch import optim

    *_, module, name = str(target).split(".")
    found = getattr(optim if module == "optim" else optim.lr_scheduler, name, None)
    return isinstance(found, type) and issubclass(found, optim.Optimizer | optim.lr_scheduler.LRScheduler)


def _is_own(target: object) -> bool:
    if not isinstance(target, str) or not _OWN_TARGET.fullmatch(target):
        return False
    try:
        found = resolve_name(target)
    except AttributeError:
        return True  # perhaps of a later version; `bind` says that it does not import
    return str(getattr(found, "__module__", "")).startswith("equidyn.")  # not one that equidyn only imports
