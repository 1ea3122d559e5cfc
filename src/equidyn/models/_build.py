"""Building a network: from a config, at a matched width or parameter count, or from its checkpoint."""

import inspect
import warnings
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from equidyn.config import defaults, upgrade, validate
from equidyn.config.schema import OFFERED, PASSED_IF_SET
from equidyn.config.targets import bind, check_trusted
from equidyn.errors import InputError, check_choice, check_integer
from equidyn.files import Location, as_path, check_archive
from equidyn.models._convolution import Convolution, Layer, PlainConv, forked_rng
from equidyn.models._group import (
    GroupConv,
    RelaxedGroupConv,
    RelaxedScaleGroupConv,
    ScaleGroupConv,
    Separable,
)
from equidyn.models._networks import (
    Classifier,
    Forecaster,
    Network,
    SuperResolver,
    chain,
    count_parameters,
    outermost_layers,
    pyramid,
)
from equidyn.models._steerable import SteerableConv
from equidyn.runs import check_format, check_has_weights
from equidyn.symmetry import FieldType

_GROUPS = {2: ("c4", "d4", "c8", "c16"), 3: ("octahedral", "full_octahedral", "icosahedral")}
_ROTATION_LAYERS, _SCALE_LAYERS = (GroupConv, RelaxedGroupConv), (ScaleGroupConv, RelaxedScaleGroupConv)

# Every `model` section has these keys, so a user's module is never given them.
_RESERVED_KEYS = (
    "name",
    "layer",
    *(key for key in defaults("model") if key not in (*OFFERED, *PASSED_IF_SET)),
)


def build_network(model: Mapping[str, Any], task: Mapping[str, Any]) -> Network:
    """Build the network that a config describes, with weights from torch's global generator.

    Args:
        model: The config's `model` section. With a `_target_`, the layers are that module of the user's own.
            Otherwise they are the task's stack of convolutions, each made by `model.layer`.
        task: The config's `task` section.

    Returns:
        A `Forecaster`, `SuperResolver` or `Classifier`, as `task.name` says. It is not yet calibrated.
    """
    model, task = upgrade({"model": model})["model"], defaults("task") | dict(task)
    validate({"model": model, "task": task})
    _check_sections(model, task)
    frame = out_type = FieldType(model["group"], task["inputs"])
    in_type = FieldType(frame.group, frame.fields * task["frames"])
    if task["name"] == "classify":
        out_type = FieldType(frame.group, ["scalar"] * task["classes"])
    if model.get("_target_") is None:
        layers: nn.Module = _builtin_layers(model, task, in_type, out_type)
    else:
        layers = _user_module(model)
    if task["name"] == "super_resolve":
        return SuperResolver(layers, in_type, out_type, task["factor"], task["periodic"])
    return (Classifier if task["name"] == "classify" else Forecaster)(layers, in_type, out_type)


def _check_sections(model: Mapping[str, Any], task: Mapping[str, Any]) -> None:
    """The checks that involve several keys. The schema has checked each key by itself."""
    dim, groups = task["dimensions"], _GROUPS[task["dimensions"]]
    if model["group"] in _GROUPS[5 - dim]:
        raise InputError(
            f"model.group={model['group']} acts in {5 - dim}D, and the task is {dim}D. "
            f"Set model.group to one of: {', '.join(groups)}."
        )
    check_choice("model.group", model["group"], groups)
    if task["name"] == "classify":
        check_integer("task.classes", task.get("classes"), least=2)
    elif model["pool_after"]:
        what = "forecast has the size of" if task["name"] == "forecast" else "resolved field is larger than"
        raise InputError(f"A {what} its input, so it cannot pool. Set model.pool_after=[].")
    if task["name"] == "super_resolve":
        check_integer("task.factor", task.get("factor"), least=2, most=1024)
        if task["frames"] % 2 == 0:
            raise InputError(f"task.frames is {task['frames']}, so no frame is the middle one. Make it odd.")


def _builtin_layers(
    model: Mapping[str, Any], task: Mapping[str, Any], in_type: FieldType, out_type: FieldType
) -> nn.Sequential:
    """The task's stack of layers, made of `model.layer`.

    `model.width` is the number of hidden channels of the plain CNN, and `model.parameters` overrides it. With
    `match: width` every model has that many channels. With `match: parameters` it has the number of fields
    that comes nearest to the budget, or else to the plain CNN's parameter count. Hidden layers then differ by
    at most one field, and not at all where residual connections join them.

    With `init: equivariant` the network starts with the filters of a strictly equivariant one of the same
    widths. That one is drawn first, so at equal widths and seeds all models start alike. It is a group CNN,
    unless the layer is steerable or `init: steerable` asks for steerable filters, whose span is smaller.
    """
    layer = bind(model["layer"], "model.layer")
    if not (isinstance(layer.func, type) and issubclass(layer.func, Layer)):
        raise InputError("model.layer._target_ must name a subclass of equidyn.models.Convolution.")

    if model["norm"] == "auto":
        # Instance norm hides an input's amplitude from all that follows, so it needs residual paths past it.
        is_pyramid = task["name"] == "super_resolve" and task["dimensions"] == 3
        model = {**model, "norm": "instance" if is_pyramid else "none"}
    architecture = _Architecture(model, task, in_type, out_type)
    unit = architecture.unit(layer)
    n_units = architecture.matched_units(layer, unit)
    if model["init"] == "default":
        layers = architecture.build(layer, unit, n_units)
    else:
        strict_layers = architecture.build(architecture.strict_layer(layer), ["regular"], n_units)
        layers = architecture.build(layer, unit, n_units)
        with torch.no_grad():
            for own, strict in zip(outermost_layers(layers), outermost_layers(strict_layers), strict=True):
                _start_from(own, strict)
    if model["winograd"]:
        _use_winograd(layers)
    return layers


def _use_winograd(layers: nn.Module) -> None:
    for layer in layers.modules():
        if isinstance(layer, Convolution):
            is_usual = type(layer).forward is Convolution.forward and layer.groups == 1
            if not is_usual or layer.filter_shape[2:] != (3, 3):
                raise InputError(
                    "model.winograd is for plain, group and steerable layers with dense 3x3 filters in 2D. "
                    f"This model has {type(layer).__name__}({layer.extra_repr()}). Set model.winograd=false."
                )
            layer._by_winograd = True


@dataclass(frozen=True)
class _Architecture:
    """The stack of layers that a task needs, for any class of layer and any width.

    A `unit` lists the fields by which a hidden layer grows. `n_units` counts the units of all `slots`.
    """

    model: Mapping[str, Any]
    task: Mapping[str, Any]
    in_type: FieldType
    out_type: FieldType

    @property
    def slots(self) -> int:
        """The number of hidden widths that may differ."""
        return 1 if self.task["name"] == "super_resolve" else self.model["depth"] - 1

    def build(self, layer: partial[Any], unit: list[str], n_units: int) -> nn.Sequential:
        """The layers, with `n_units` spread as evenly as possible over the slots."""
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
        if issubclass(kind, _SCALE_LAYERS):
            if self.model["init"] != "default":
                raise InputError("No rotation acts on a field of scales. Set model.init=default.")
            check_integer("model.layer.scales", layer.keywords.get("scales"), least=2)
            return ["scalar"] * layer.keywords["scales"]
        if self.model["init"] == "default":
            return [kind.hidden_field]
        return [kind.hidden_field] * (len(self.in_type.group) // self._size([kind.hidden_field]))

    def matched_units(self, layer: partial[Any], unit: list[str]) -> int:
        """The number of units that gives the width or the parameter count that `model.match` asks for."""
        width, budget, plain = self.model["width"], self.model["parameters"], partial(PlainConv)
        is_plain_cnn = self.model["init"] != "default" and layer.func is PlainConv and budget is None
        if self.model["match"] == "parameters" and not is_plain_cnn:
            if budget is None:
                with forked_rng():
                    budget = count_parameters(self.build(plain, ["scalar"], self.slots * width))
            is_given = self.model["parameters"] is not None
            return _nearest_size(partial(self.build, layer, unit), budget, self.slots, warn=is_given)
        if budget is not None:  # in whole regular fields, so that every model gets the same width
            field = ["scalar"] * len(self.in_type.group)
            width = len(field) * _nearest_size(lambda n: self.build(plain, field, self.slots * n), budget)
        if width % self._size(unit):
            raise InputError(
                f"model.width={width} cannot be matched by fields of {self._size(unit)} channels. "
                f"Make it a multiple of {self._size(unit)}"
                + (", with model.parameters=null." if budget else ".")
            )
        return self.slots * width // self._size(unit)

    def strict_layer(self, layer: partial[Any]) -> partial[Any]:
        """The strictly equivariant layer whose filters `layer` is initialised with."""
        kind: Any = layer.func
        if self.model["init"] == "equivariant" and not issubclass(kind, SteerableConv):
            return partial(GroupConv)
        if issubclass(kind, _ROTATION_LAYERS) and not self.in_type.group.keeps_grid:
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
        placed = {"place": place} if issubclass(kind, _SCALE_LAYERS) else {}
        return layer(in_type, out_type, kernel_size=self.model["kernel_size"], **placed)

    def _is_separable(self, layer: partial[Any]) -> bool:
        kind: Any = layer.func
        wanted = self.in_type.group.dim == 3 if self.model["separable"] == "auto" else self.model["separable"]
        return wanted and issubclass(kind, _ROTATION_LAYERS)

    def _size(self, fields: list[str]) -> int:
        return FieldType(self.in_type.group, fields).size


def _start_from(own: Layer, strict: Any) -> None:
    if isinstance(own, Separable):
        own.spatial.start_from(strict.spatial)
        own.pointwise.start_from(strict.pointwise)
    else:
        own.start_from(strict.multiplied_out() if isinstance(strict, Separable) else strict)


def _user_module(model: Mapping[str, Any]) -> nn.Module:
    """`model._target_`, called with the section's other keys. `model.parameters` picks its `width`."""
    if model["init"] != "default":
        raise InputError(f"equidyn cannot set the filters of {model['_target_']}. Set model.init=default.")
    unset = [key for key in PASSED_IF_SET if model[key] is None]
    build = bind(model, "model", skip=(*_RESERVED_KEYS, *OFFERED, *unset))
    signature = inspect.signature(build.func)
    build = partial(build, **_shared_arguments(model, signature))
    try:
        signature.bind(**build.keywords)
    except TypeError as error:
        raise InputError(
            f"{model['_target_']} cannot be called: {error}. Add model.<name>=<value>. "
            f"These names are equidyn's own, and are not passed on: {', '.join(_RESERVED_KEYS)}."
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
    return module(width=_nearest_size(lambda width: module(width=width), model["parameters"]))


def _shared_arguments(model: Mapping[str, Any], signature: inspect.Signature) -> dict[str, Any]:
    """The offered keys that the module takes. Every config sets them, so warn where they meet a default."""
    arguments, replaced, ignored = {}, [], []
    for key, parameter in signature.parameters.items():
        default, has_default = parameter.default, parameter.default is not parameter.empty
        # A config's "silu" cannot stand for a default such as nn.ReLU.
        if has_default and (key in _RESERVED_KEYS or (key in OFFERED and callable(default))):
            ignored.append(f"model.{key}")
        elif key in OFFERED:
            arguments[key] = model[key]
            is_picked = key == "width" and model["parameters"] is not None
            if has_default and default != model[key] and not is_picked:
                replaced.append(f"model.{key}={model[key]} in place of its default {default!r}")
    if replaced:
        warnings.warn(f"{model['_target_']} gets {', and '.join(replaced)}.", stacklevel=1)
    if ignored:
        warnings.warn(
            f"{model['_target_']} keeps its defaults whatever is in {', '.join(ignored)}. "
            "To set such an argument, give it another name.",
            stacklevel=1,
        )
    return arguments


def _nearest_size(build: Callable[[int], nn.Module], budget: int, least: int = 1, warn: bool = True) -> int:
    """The n >= least at which `build(n)`, which grows with n, is nearest to `budget` parameters."""

    @cache
    def count(n: int) -> int:
        with forked_rng():
            return count_parameters(build(n))

    most = least
    while count(most) < budget:
        if most > least and count(most) <= count(least):
            raise InputError("The model does not grow with its width. Set model.parameters=null.")
        most *= 2
    above = bisect_left(range(most), budget, lo=max(least, most // 2), key=count)
    size = min(max(above - 1, least), above, key=lambda n: abs(count(n) - budget))
    if warn and abs(count(size) - budget) > 0.1 * budget:
        warnings.warn(
            f"model.parameters is {budget:,}, but the nearest width gives {count(size):,}. "
            "Widths come in whole fields, so a larger budget is met more closely.",
            stacklevel=2,
        )
    return size


# Unlike `Module.to`, these leave complex tensors complex.
_CONVERSIONS: dict[torch.dtype, Callable[[nn.Module], nn.Module]] = {
    torch.float64: nn.Module.double,
    torch.float32: nn.Module.float,
    torch.float16: nn.Module.half,
    torch.bfloat16: nn.Module.bfloat16,
}


def load_model(run_dir: str | PathLike[str], checkpoint: str = "last", *, trust: bool = False) -> Network:
    """Load the trained network of a run, on the CPU and in eval mode.

    Args:
        run_dir: A run folder, or a checkpoint file.
        checkpoint: `"last"`, `"best"` (lowest validation loss) or a scheduled one such as `"step_500"`.
        trust: Allow a module or a layer class from outside equidyn. Importing it runs its code.

    Returns:
        The network, with every tensor in the dtype that it was saved in. It takes and returns tensors in the
        data's own units.

    Raises:
        InputError: The checkpoint is missing or damaged, or it needs `trust`.
    """
    check_has_weights(path := as_path(run_dir))
    if not path.is_file():
        saved = sorted(file.stem for file in path.glob("checkpoints/*.ckpt"))
        if not saved:
            raise InputError(f"{path} has no checkpoints. Pass the folder of one run, or a .ckpt file.")
        check_choice("checkpoint", checkpoint, saved)
        path = path / "checkpoints" / f"{checkpoint}.ckpt"
    return restore_network(read_checkpoint(path), path, trust)


def restore_network(content: Mapping[str, Any], path: Location, trust: bool) -> Network:
    """Rebuild a checkpoint's network in eval mode, without advancing torch's generators.

    Args:
        content: What `read_checkpoint` returned.
        path: The checkpoint's file, to name in messages.
        trust: As in `load_model`.
    """
    path = as_path(path)
    config = content["config"]
    check_trusted({"model": config["model"]}, path, trust, fix="pass trust=True")
    with forked_rng():
        network = build_network(config["model"], config["task"])
    state = {key.removeprefix("network."): value for key, value in content["state_dict"].items()}
    if state["scale"].dtype != network.get_buffer("scale").dtype:
        _CONVERSIONS[state["scale"].dtype](network)
    network.train()
    if network.state_dict().keys() != state.keys():
        network.eval()  # in which escnn's layers have more entries: their cached filters
    for name, tensor in network.state_dict(keep_vars=True).items():
        if isinstance(stored := state.get(name), Tensor) and stored.dtype != tensor.dtype:
            tensor.data = tensor.data.to(stored.dtype)  # loading would cast the stored values
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(
            f"The weights in {path} do not fit the model that its config describes. "
            f"If the model's code has changed since, restore it.\n{error}"
        ) from None
    return network.train().eval()  # so that those filters are of the loaded weights


def read_checkpoint(path: Location, lazy: bool = False) -> Any:
    """Read a checkpoint's dict of plain data and CPU tensors. No code in the file is run.

    Args:
        path: A `.ckpt` file that equidyn wrote.
        lazy: Memory-map the tensors, so that only those that are used are read.
    """
    path = as_path(path)
    try:
        check_archive(path)
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=lazy)
    except Exception as error:  # torch has no one type for a file that it cannot read
        raise InputError(
            f"{path} is damaged, or is not a checkpoint ({type(error).__name__}). Use another of the run's."
        ) from None
    check_format(content.get("format") if isinstance(content, dict) else None, path)
    return content
