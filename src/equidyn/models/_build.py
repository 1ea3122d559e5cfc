"""From a config to a network of matched size."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from equidyn.errors import InputError, check_choice, check_integer
from equidyn.models._convolution import Convolution, PlainConv
from equidyn.models._networks import Classifier, Forecaster, Network
from equidyn.models._skeleton import skeleton
from equidyn.symmetry import FieldType
from equidyn.targets import bind


def build_network(model: Mapping[str, Any], task: Mapping[str, Any]) -> Network:
    """The network that the config's `model` and `task` sections describe, from torch's global generator.

    `model.width` is the number of hidden channels of the plain CNN. With `match: width` every model has
    that many. With `match: parameters` it has the number of fields that comes nearest to the plain CNN's
    parameter count; hidden layers then differ by at most one field.
    """
    check_choice("task", task["name"], ("forecast", "classify"))
    check_choice("model.match", model["match"], ("parameters", "width"))
    check_integer("model.width", model["width"])
    check_integer("model.depth", model["depth"], least=2)
    in_type = out_type = FieldType(model["group"], task["inputs"])
    if task["name"] == "classify":
        check_integer("task.classes", task["classes"], least=2)
        out_type = FieldType(model["group"], ["scalar"] * task["classes"])
    elif model["pool_after"]:
        raise InputError("A forecast has the size of its input, so it cannot pool. Set model.pool_after=[].")
    n_hidden = model["depth"] - 1

    def layers(convolution: partial[Any], n_fields: int) -> nn.Sequential:
        counts = [n_fields // n_hidden + (i < n_fields % n_hidden) for i in range(n_hidden)]
        hidden = [FieldType(in_type.group, [_hidden_field(convolution)] * count) for count in counts]
        return skeleton(
            partial(convolution, kernel_size=model["kernel_size"]),
            [in_type, *hidden, out_type],
            **{key: model[key] for key in ("activation", "norm", "dropout", "pool_after")},
        )

    convolution = bind(model["layer"], "model.layer")
    if model["match"] == "width":
        field_size = FieldType(in_type.group, [_hidden_field(convolution)]).size
        if model["width"] % field_size:
            raise InputError(
                f"model.width={model['width']} cannot be matched by fields of {field_size} channels. "
                f"Make it a multiple of {field_size}."
            )
        n_fields = n_hidden * model["width"] // field_size
    else:
        with torch.random.fork_rng(devices=[]):
            budget = _count(layers(partial(PlainConv), n_hidden * model["width"]))
            n_fields = _nearest(lambda n: _count(layers(convolution, n)), budget, least=n_hidden)
    network = Classifier if task["name"] == "classify" else Forecaster
    return network(layers(convolution, n_fields), in_type, out_type)


def _hidden_field(convolution: partial[Any]) -> str:
    if not (isinstance(convolution.func, type) and issubclass(convolution.func, Convolution)):
        raise InputError("model.layer._target_ must name a subclass of equidyn.models.Convolution.")
    return convolution.func.hidden_field


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _nearest(count: Callable[[int], int], budget: int, least: int) -> int:
    """The n >= least at which the growing function `count` is nearest to `budget`."""
    most = least
    while count(most) < budget:
        most *= 2
    above = bisect_left(range(most), budget, lo=least, key=count)
    return min(max(above - 1, least), above, key=lambda n: abs(count(n) - budget))
