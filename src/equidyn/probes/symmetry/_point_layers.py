"""The layers of a model of points that declare irreps, each with the arguments that it gets."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from equidyn.errors import InputError, nearest
from equidyn.objective import copy_batch
from equidyn.probes.layers import named_modules
from equidyn.probes.symmetry._slots import Call, are_close
from equidyn.seeds import private_generator
from equidyn.symmetry import Graphs, Kind, Points, entries, parse_kinds

LayerKinds = Mapping[str, Any]
"""From a module's name, or a glob, to `(inputs, outputs)`. Each is a kind, or a dict of kinds: the inputs by
the names of `forward`'s arguments. One kind is that of the first argument."""

LayerCall = tuple[Callable[[Any], Any], Points]
"""A layer as a function of the dict of its arguments, and those arguments."""

_INPUT_NAMES = (("irreps_in",), ("irreps_in1", "irreps_in2"), ("irreps_node_input",), ("irreps",))
_OUTPUT_NAMES = ("irreps_out", "irreps_node_output", "irreps")


def check_layer_kinds(layers: object, dim: int) -> None:
    """Raise `InputError` unless `layers` is a valid `LayerKinds`."""
    pairs = list(layers.values()) if isinstance(layers, Mapping) else []
    if not pairs or any(type(pair) not in (tuple, list) or len(pair) != 2 for pair in pairs):
        raise InputError(
            f"layers is {layers!r}. Map module names to (inputs, outputs), as in "
            "{'mix': ('4x1o', '2x1o'), 'blocks.*': ({'x': 'position'}, {'h': 'invariant', 'x': 'position'})}."
        )
    for inputs, outputs in pairs:
        parse_kinds(inputs, "layer's input", dim)
        parse_kinds(outputs, "layer's output", dim)


def layer_calls(
    model: nn.Module, layers: bool | LayerKinds, run: Callable[[Any], Any], points: Points
) -> dict[str, LayerCall | None]:
    """The first call of each layer in `run(points.x)`. None, with a warning, where its kinds are unclear."""
    modules = {name: module for name, module in named_modules(model).items() if name}
    declared = _own_irreps(modules) if isinstance(layers, bool) else _matching(modules, layers)
    chosen = {name: modules[name] for name in declared}
    rotated = points.moved(points.draw("rotation", 1, private_generator(0, "layers"))[0])
    calls, after_rotation = (_first_calls(chosen, run, x) for x in (points.x, rotated))
    found: dict[str, LayerCall | None] = {}
    for name, call in calls.items():
        try:
            found[name] = _, own = _layer_call(chosen[name], call, declared[name], points)
            if isinstance(layers, bool):
                _refuse_undeclared(own, after_rotation.get(name, call).arguments)
        except InputError as error:
            if not isinstance(layers, bool):
                raise InputError(f"In the layer {name}: {error}") from error
            warnings.warn(
                f"The layer {name} is not measured. Declare it in layers={{...}}. {error}", stacklevel=1
            )
            found[name] = None
    return found


def _own_irreps(modules: Mapping[str, nn.Module]) -> dict[str, tuple[Any, Any]]:
    found = {}
    for name, module in modules.items():
        inputs = [[getattr(module, key, None) for key in keys] for keys in _INPUT_NAMES]
        inputs = [irreps for irreps in inputs if all(map(_is_irreps, irreps))]
        outputs = [irreps for key in _OUTPUT_NAMES if _is_irreps(irreps := getattr(module, key, None))]
        if inputs and outputs and not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
            found[name] = inputs[0], outputs[0]
    if not found:
        raise InputError(
            "No layer has irreps_in and irreps_out. Pass them, as in layers={'mix': ('1o', '1o')}."
        )
    return found


def _is_irreps(thing: object) -> bool:
    return (isinstance(thing, str) or type(thing).__name__ in ("Irreps", "Irrep")) and bool(str(thing))


def _matching(modules: Mapping[str, nn.Module], layers: LayerKinds) -> dict[str, tuple[Any, Any]]:
    found: dict[str, tuple[Any, Any]] = {}
    for pattern, (inputs, outputs) in layers.items():
        names = [name for name in modules if fnmatchcase(name, pattern)]
        if not names:
            raise InputError(
                f"No module matches {pattern!r}.{nearest(pattern, modules)} See named_modules()."
            )
        found = dict.fromkeys(names, (inputs if isinstance(inputs, Mapping) else [inputs], outputs)) | found
    return found


def _first_calls(layers: Mapping[str, nn.Module], run: Callable[[Any], Any], x: Any) -> dict[str, Call]:
    calls: dict[str, Call] = {}

    def record(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if name not in calls:
            calls[name] = Call(module.forward, *copy_batch((args, kwargs)))

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(record, name), with_kwargs=True))
        run(x)
    return calls


def _layer_call(layer: nn.Module, call: Call, declared: tuple[Any, Any], points: Points) -> LayerCall:
    inputs, outputs = declared
    if not isinstance(inputs, Mapping):  # the first arguments', and then any that has irreps_<its name>
        named = {name: getattr(layer, f"irreps_{name}", None) for name in call.arguments}
        named = {name: irreps for name, irreps in named.items() if _is_irreps(irreps)}
        inputs = dict(zip(call.arguments, inputs, strict=False)) | named
    result = call(layer, copy_batch(call.arguments))
    in_kinds, out_kinds = (
        {key: _for_layout(kind, found.get(key)) for key, kind in parse_kinds(kinds, side, points.dim).items()}
        for side, kinds, found in (
            ("input", inputs, entries(call.arguments)),
            ("output", outputs, entries(result)),
        )
    )
    own = Points(points.symmetry, call.arguments, in_kinds, out_kinds, Graphs())
    own.read_inputs(own.x)
    own.read_outputs(result)
    return partial(call, layer), own


def _for_layout(kind: Kind, values: Any) -> Kind:
    """MACE gives irreps of equal multiplicity an axis for it, before one that holds each irrep once."""
    counts = {count for count, _, _ in kind.irreps}
    once = replace(kind, irreps=tuple((1, degree, is_odd) for _, degree, is_odd in kind.irreps))
    has_axis = len(counts) == 1 and getattr(values, "shape", ())[-2:] == (*counts, *once.last_axes(3))
    return once if has_axis else kind


def _refuse_undeclared(layer: Points, after_rotation: Mapping[str, Any]) -> None:
    """An argument without irreps stays. That is wrong if it changes when the model's input is rotated."""
    rotated = entries(after_rotation)
    for name, values in entries(layer.x).items():
        is_real = isinstance(values, Tensor) and values.is_floating_point()
        is_undeclared = is_real and name not in layer.inputs and name not in ("weight", "bias")
        if is_undeclared and not are_close(values, rotated.get(name)):
            raise InputError(f"Its argument {name!r} changes under rotations, and has no irreps.")
