"""From a config to a network of matched size."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from equidyn.errors import InputError, check_choice, check_integer
from equidyn.models._convolution import Convolution, PlainConv
from equidyn.models._group import GroupConv
from equidyn.models._networks import Classifier, Forecaster, Network
from equidyn.models._skeleton import skeleton
from equidyn.models._steerable import SteerableConv
from equidyn.symmetry import FieldType
from equidyn.targets import bind


def build_network(model: Mapping[str, Any], task: Mapping[str, Any]) -> Network:
    """The network that the config's `model` and `task` sections describe, from torch's global generator.

    `model.width` is the number of hidden channels of the plain CNN. With `match: width` every model has
    that many. With `match: parameters` it has the number of fields that comes nearest to the plain CNN's
    parameter count; hidden layers then differ by at most one field.

    With `init: equivariant` the network starts with the filters of a strict one of its own widths. That one
    is drawn first, so at equal widths and seeds all start alike. It is a group network, unless the layer is
    steerable or `init: steerable` asks for the smaller span that every layer has.
    """
    init = model.get("init", "default")  # stored configs may lack the key
    check_choice("model.init", init, ("default", "equivariant", "steerable"))
    check_choice("model.group", model["group"], ("c4", "d4"))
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

    def layers(convolution: partial[Any], unit: FieldType, n_units: int) -> nn.Sequential:
        counts = [n_units // n_hidden + (i < n_units % n_hidden) for i in range(n_hidden)]
        hidden = [FieldType(unit.group, unit.fields * count) for count in counts]
        return skeleton(
            partial(convolution, kernel_size=model["kernel_size"]),
            [in_type, *hidden, out_type],
            **{key: model[key] for key in ("activation", "norm", "dropout", "pool_after")},
        )

    convolution = bind(model["layer"], "model.layer")
    kind = _layer_class(convolution)
    scalar, regular = (FieldType(in_type.group, [field]) for field in ("scalar", "regular"))
    unit = FieldType(in_type.group, [kind.hidden_field])  # what a hidden layer grows by
    if init != "default":
        unit = FieldType(unit.group, unit.fields * (regular.size // unit.size))
    if model["match"] == "width" or (init != "default" and kind is PlainConv):
        if model["width"] % unit.size:
            raise InputError(
                f"model.width={model['width']} cannot be matched by fields of {unit.size} channels. "
                f"Make it a multiple of {unit.size}."
            )
        n_units = n_hidden * model["width"] // unit.size
    else:
        with torch.random.fork_rng(devices=[]):
            budget = _count(layers(partial(PlainConv), scalar, n_hidden * model["width"]))
            n_units = _nearest(lambda n: _count(layers(convolution, unit, n)), budget, least=n_hidden)
    network = Classifier if task["name"] == "classify" else Forecaster
    if init == "default":
        return network(layers(convolution, unit, n_units), in_type, out_type)

    is_steerable = init == "steerable" or issubclass(kind, SteerableConv)
    strict = layers(partial(SteerableConv if is_steerable else GroupConv), regular, n_units)
    own = layers(convolution, unit, n_units)
    with torch.no_grad():
        for layer, twin in zip(own, strict, strict=True):
            if isinstance(layer, Convolution) and isinstance(twin, Convolution):
                layer.start_from(twin)
    return network(own, in_type, out_type)


def _layer_class(convolution: partial[Any]) -> type[Convolution]:
    if not (isinstance(convolution.func, type) and issubclass(convolution.func, Convolution)):
        raise InputError("model.layer._target_ must name a subclass of equidyn.models.Convolution.")
    return convolution.func


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _nearest(count: Callable[[int], int], budget: int, least: int) -> int:
    """The n >= least at which the growing function `count` is nearest to `budget`."""
    most = least
    while count(most) < budget:
        most *= 2
    above = bisect_left(range(most), budget, lo=least, key=count)
    return min(max(above - 1, least), above, key=lambda n: abs(count(n) - budget))
