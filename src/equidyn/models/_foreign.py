"""A module of the user's own, named by `model._target_`."""

import inspect
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from equidyn.config.targets import bind
from equidyn.errors import InputError
from equidyn.models._sizing import nearest_size

# Every config has these. The module gets those of the second list that its signature names, and no others.
_OURS = ("name", "layer", "match", "parameters", "init", "separable", "alpha", "penalty")
_OFFERED = ("group", "width", "depth", "kernel_size", "pool_after", "activation", "norm", "dropout")


def foreign_module(model: Mapping[str, Any]) -> nn.Module:
    """`model._target_`, called with the section's other keys. `model.parameters` picks its `width`."""
    if model["init"] != "default":
        raise InputError(f"equidyn cannot set the filters of {model['_target_']}. Set model.init=default.")
    build = bind(model, "model", skip=(*_OURS, *_OFFERED))
    signature = inspect.signature(build.func)
    build = partial(build, **_shared_arguments(model, signature))
    try:
        signature.bind(**build.keywords)
    except TypeError as error:
        raise InputError(
            f"{model['_target_']} cannot be called: {error}. Add model.<name>=<value>. "
            f"These names are equidyn's own, and are not passed on: {', '.join(_OURS)}."
        ) from None

    def module(**arguments: int) -> nn.Module:
        if not isinstance(built := build(**arguments), nn.Module):
            raise InputError(f"{model['_target_']} gave a {type(built).__name__}. Name a torch.nn.Module.")
        if any(map(nn.parameter.is_lazy, built.parameters())):
            raise InputError(f"{model['_target_']} has lazy layers. Give every layer its input's size.")
        if not any(parameter.requires_grad for parameter in built.parameters()):
            raise InputError(f"{model['_target_']} has no parameters to train. Name a module that has.")
        return built

    if model["parameters"] is None:
        return module()
    if "width" not in signature.parameters:
        raise InputError(
            f"model.parameters picks a width, and {model['_target_']} has no argument of that name. "
            "Give it one, or set model.parameters=null."
        )
    return module(width=nearest_size(lambda width: module(width=width), model["parameters"]))


def _shared_arguments(model: Mapping[str, Any], signature: inspect.Signature) -> dict[str, Any]:
    """The offered keys that the module takes. They have values unasked, so a clash of names is announced."""
    arguments, replaced, withheld = {}, [], []
    for key, parameter in signature.parameters.items():
        default, has_default = parameter.default, parameter.default is not parameter.empty
        # A config's "silu" cannot stand for a default such as nn.ReLU.
        if has_default and (key in _OURS or (key in _OFFERED and callable(default))):
            withheld.append(f"model.{key}")
        elif key in _OFFERED:
            arguments[key] = model[key]
            is_picked = key == "width" and model["parameters"] is not None
            if has_default and default != model[key] and not is_picked:
                replaced.append(f"model.{key}={model[key]} in place of its default {default!r}")
    if replaced:
        warnings.warn(f"{model['_target_']} gets {', and '.join(replaced)}.", stacklevel=1)
    if withheld:
        warnings.warn(
            f"{model['_target_']} keeps its defaults whatever is in {', '.join(withheld)}. "
            "To set such an argument, give it another name.",
            stacklevel=1,
        )
    return arguments
