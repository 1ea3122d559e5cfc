"""Filling a task's skeleton with one kind of layer, at a matched size."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from equidyn.config.targets import bind
from equidyn.errors import InputError, check_choice, check_integer
from equidyn.models._convolution import Convolution, Layer, PlainConv
from equidyn.models._group import GroupConv, RelaxedGroupConv
from equidyn.models._networks import count_parameters, outermost_layers
from equidyn.models._scale import RelaxedScaleGroupConv, ScaleGroupConv
from equidyn.models._separable import Separable
from equidyn.models._sizing import nearest_size
from equidyn.models._skeleton import chain, check_units, pyramid
from equidyn.models._steerable import SteerableConv
from equidyn.symmetry import FieldType

_TURNED, _STRETCHED = (GroupConv, RelaxedGroupConv), (ScaleGroupConv, RelaxedScaleGroupConv)


def own_layers(
    model: Mapping[str, Any], task: Mapping[str, Any], in_type: FieldType, out_type: FieldType
) -> nn.Sequential:
    """`model.width` is the number of hidden channels of the plain CNN, and `model.parameters` overrules it.

    With `match: width` every model has that many. With `match: parameters` it has the number of fields that
    comes nearest to the budget, or else to the plain CNN's parameter count. Hidden layers then differ by at
    most one field, and not at all where residual connections join them.

    With `init: equivariant` the network starts with the filters of a strict one of its own widths. That one
    is drawn first, so at equal widths and seeds all start alike. It is a group network, unless the layer is
    steerable or `init: steerable` asks for the smaller span that every layer has.
    """
    check_choice("model.init", model["init"], ("default", "equivariant", "steerable"))
    check_choice("model.match", model["match"], ("parameters", "width"))
    check_integer("model.width", model["width"])
    check_integer("model.depth", model["depth"], least=2)
    check_units(model)
    if model["separable"] != "auto" and not isinstance(model["separable"], bool):
        raise InputError(f"model.separable is {model['separable']!r}. Set it to true, false or auto.")
    layer = bind(model["layer"], "model.layer")
    if not (isinstance(layer.func, type) and issubclass(layer.func, Layer)):
        raise InputError("model.layer._target_ must name a subclass of equidyn.models.Convolution.")

    if model["norm"] == "auto":
        # Instance norm hides an input's amplitude from all that follows, so it needs residual paths past it.
        is_pyramid = task["name"] == "super_resolve" and task["dimensions"] == 3
        model = {**model, "norm": "instance" if is_pyramid else "none"}
    skeleton = _Skeleton(model, task, in_type, out_type)
    unit = skeleton.unit(layer)
    n_units = skeleton.matched(layer, unit)
    if model["init"] == "default":
        layers = skeleton.filled(layer, unit, n_units)
    else:
        strict = skeleton.filled(skeleton.strict_twin(layer), ["regular"], n_units)
        layers = skeleton.filled(layer, unit, n_units)
        with torch.no_grad():
            for own, twin in zip(outermost_layers(layers), outermost_layers(strict), strict=True):
                _start_from(own, twin)
    return layers


@dataclass(frozen=True)
class _Skeleton:
    """A `unit` lists the fields that a hidden layer grows by, and `n_units` counts those of all `slots`."""

    model: Mapping[str, Any]
    task: Mapping[str, Any]
    in_type: FieldType
    out_type: FieldType

    @property
    def slots(self) -> int:
        """The number of hidden widths that may differ."""
        return 1 if self.task["name"] == "super_resolve" else self.model["depth"] - 1

    def filled(self, layer: partial[Any], unit: list[str], n_units: int) -> nn.Sequential:
        counts = [n_units // self.slots + (i < n_units % self.slots) for i in range(self.slots)]
        types = [self.in_type, *(FieldType(self.in_type.group, unit * n) for n in counts), self.out_type]
        make = partial(self._make, layer)
        if self.task["name"] == "super_resolve":
            layers = pyramid(make, types, self.model, self.task["factor"], self.task["periodic"])
        else:
            layers = chain(make, types, self.model)
        for module in layers.modules():
            if isinstance(module, Convolution):
                module.periodic = self.task["periodic"]
        return layers

    def unit(self, layer: partial[Any]) -> list[str]:
        kind: Any = layer.func
        if issubclass(kind, _STRETCHED):
            if self.model["init"] != "default":
                raise InputError("No rotation acts on a field of scales. Set model.init=default.")
            check_integer("model.layer.scales", layer.keywords.get("scales"), least=2)
            return ["scalar"] * layer.keywords["scales"]
        if self.model["init"] == "default":
            return [kind.hidden_field]
        return [kind.hidden_field] * (len(self.in_type.group) // self._size([kind.hidden_field]))

    def matched(self, layer: partial[Any], unit: list[str]) -> int:
        """`n_units`."""
        width, budget, plain = self.model["width"], self.model["parameters"], partial(PlainConv)
        is_the_plain_cnn = self.model["init"] != "default" and layer.func is PlainConv and budget is None
        if self.model["match"] == "parameters" and not is_the_plain_cnn:
            if budget is None:
                with torch.random.fork_rng(devices=[]):
                    budget = count_parameters(self.filled(plain, ["scalar"], self.slots * width))
            is_given = self.model["parameters"] is not None
            return nearest_size(partial(self.filled, layer, unit), budget, self.slots, warn=is_given)
        if budget is not None:  # in whole regular fields, so that every model gets the same width
            field = ["scalar"] * len(self.in_type.group)
            width = len(field) * nearest_size(lambda n: self.filled(plain, field, self.slots * n), budget)
        if width % self._size(unit):
            raise InputError(
                f"model.width={width} cannot be matched by fields of {self._size(unit)} channels. "
                f"Make it a multiple of {self._size(unit)}"
                + (", with model.parameters=null." if budget else ".")
            )
        return self.slots * width // self._size(unit)

    def strict_twin(self, layer: partial[Any]) -> partial[Any]:
        kind: Any = layer.func
        if self.model["init"] == "equivariant" and not issubclass(kind, SteerableConv):
            return partial(GroupConv)
        if issubclass(kind, _TURNED) and not self.in_type.group.keeps_grid:
            raise InputError(
                f"Under {self.model['group']} a group model resamples its filters, so it cannot start with "
                "steerable ones. Set model.init=equivariant."
            )
        if self._is_separable(layer):
            raise InputError(
                "Steerable filters are not separable. Set model.init=equivariant, or model.separable=false."
            )
        return partial(SteerableConv)

    def _make(self, layer: partial[Any], in_type: FieldType, out_type: FieldType, place: str) -> Layer:
        kind: Any = layer.func
        if place != "first" and self._is_separable(layer):
            return Separable(layer, in_type, out_type, self.model["kernel_size"])
        placed = {"place": place} if issubclass(kind, _STRETCHED) else {}
        return layer(in_type, out_type, kernel_size=self.model["kernel_size"], **placed)

    def _is_separable(self, layer: partial[Any]) -> bool:
        kind: Any = layer.func
        wanted = self.in_type.group.dim == 3 if self.model["separable"] == "auto" else self.model["separable"]
        return wanted and issubclass(kind, _TURNED)

    def _size(self, fields: list[str]) -> int:
        return FieldType(self.in_type.group, fields).size


def _start_from(own: Layer, twin: Any) -> None:
    if isinstance(own, Separable):
        own.spatial.start_from(twin.spatial)
        own.pointwise.start_from(twin.pointwise)
    else:
        own.start_from(twin.multiplied_out() if isinstance(twin, Separable) else twin)
