"""An objective as a function of the dense filters that reach the model's convolutions."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from equidyn.errors import InputError
from equidyn.objective import Objective, nodes_from, nodes_of
from equidyn.probes.layers import Overrides, named_modules, overridden

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_FIX = (
    "Give the module a method dense_filter() that its forward calls. To hold it fixed instead, measure "
    "objective.restricted(names of the other modules)."
)


def convolutions(model: nn.Module) -> dict[str, nn.Module]:
    """By name, the model's `FilterLayer`s, and its deformable, escnn, e2cnn and torch convolutions."""
    return {
        name: module
        for name, module in named_modules(model).items()
        if builds_its_filter(module)
        or isinstance(module, _CONVOLUTIONS + _TRANSPOSED)
        or any(map(_is_deformable, type(module).__mro__))
    }


def is_transposed(layer: nn.Module) -> bool:
    """Whether the filter's first axis is the input's channels."""
    if hasattr(layer, "dense_filter"):
        return False
    return isinstance(layer, _TRANSPOSED) or any("ConvTransposed" in c.__name__ for c in type(layer).__mro__)


def builds_its_filter(layer: nn.Module) -> bool:
    """Whether the layer has a map from its parameters to its filter."""
    return hasattr(layer, "dense_filter") or _is_steerable(layer)


def current_filters(objective: Objective) -> dict[str, Tensor]:
    """The filter of each convolution that is measured: its weights are the objective's, and it is used."""
    layers = convolutions(objective.model)
    traced = trace_filters(objective, layers)
    _refuse_other_filters(objective, layers, traced)
    if not traced.filters:
        raise InputError(
            "The model runs no trainable convolution, so it has no filter coordinates. Use HessianSpectrum."
        )
    return traced.filters


@dataclass
class Traced:
    """The filters that one forward pass used, by layer. The sets hold the parameters that it used."""

    filters: dict[str, Tensor] = field(default_factory=dict)
    sources: set[Tensor] = field(default_factory=set)
    """Those that `filters` are made of."""
    convolved: set[Tensor] = field(default_factory=set)
    """Those behind the filter of any of torch's convolution functions."""
    used: set[Tensor] = field(default_factory=set)


def trace_filters(objective: Objective, layers: Mapping[str, nn.Module]) -> Traced:
    """Run the first batch, and note the filters of those `layers` that are trained and used."""
    trained: set[Tensor] = set(objective.parameters)
    weights = {
        name: {p for own, p in layer.named_parameters() if p in trained and "bias" not in own}
        for name, layer in layers.items()
    }
    found: dict[str, Tensor] = {}

    def record(name: str, filter: Tensor) -> Tensor:
        found[name] = filter.clone(memory_format=torch.contiguous_format)
        return filter

    intercepts = _intercepts(
        objective.model, {name: partial(record, name) for name in layers if weights[name]}
    )
    with overridden(objective.on_batches([0]), intercepts) as view:
        nodes = nodes_of([view.loss_with_graph(0)])
    used = trained & _leaves(nodes)
    by_filter = [node.next_functions[1][0] for node in nodes if node.name() == "ConvolutionBackward0"]
    traced = Traced(convolved=used & _leaves(nodes_from(by_filter)), used=used)
    for name in layers:
        if name not in found and weights[name] & used:
            raise InputError(f"The layer {name} uses its weights in a way that hides its filter. {_FIX}")
        if name in found and (sources := used & _leaves(nodes_of([found[name]]))):
            traced.filters[name] = found[name].detach()
            traced.sources |= sources
    return traced


def _leaves(nodes: Iterable[Any]) -> set[Tensor]:
    return {node.variable for node in nodes if hasattr(node, "variable")}


def _refuse_other_filters(objective: Objective, layers: Mapping[str, nn.Module], traced: Traced) -> None:
    """Holding a filter fixed by mistake would give the spectrum of one block as that of the whole."""
    others = traced.used - {p for layer in layers.values() for p in layer.parameters()}
    for prefix, module in named_modules(objective.model).items():
        # escnn gives the biases of its non-linearities the axes of an image.
        has_filters = type(module).__module__.partition(".")[0] not in ("escnn", "e2cnn")
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if parameter in others and (
                parameter in traced.convolved or (has_filters and parameter.ndim > 2)
            ):
                raise InputError(
                    f"The parameter {name}, of shape {tuple(parameter.shape)}, looks like part of a filter, "
                    f"but its module is no convolution that equidyn knows. {_FIX}"
                )


@contextmanager
def filter_view(
    objective: Objective,
    changes: Mapping[str, Callable[[], Tensor]],
    parameters: Mapping[str, nn.Parameter] | None = None,
) -> Iterator[Objective]:
    """The objective as a function of `parameters`, from which `changes` work out what each filter gains.

    Everything else is held fixed: biases, norms, other layers, and a penalty on the layers' own parameters.
    """

    def changed(name: str, found: Tensor) -> Tensor:
        return found.detach() + changes[name]().view(found.shape)

    intercepts = _intercepts(objective.model, {name: partial(changed, name) for name in changes})
    with overridden(objective, intercepts, parameters) as view:
        yield view


@contextmanager
def in_filters(objective: Objective, scaled: bool) -> Iterator[Objective]:
    """The objective as a function of all its filters, each in its `filter_unit`. It needs `measuring()`."""
    filters = current_filters(objective)
    leaves = {name: zero_parameter(filter.numel(), filter) for name, filter in filters.items()}
    changes = {name: partial(torch.mul, leaves[name], filter_unit(filters[name], scaled)) for name in filters}
    parameters = {f"{name}.weight".lstrip("."): leaf for name, leaf in leaves.items()}
    with filter_view(objective, changes, parameters) as view:
        yield view


def filter_unit(filter: Tensor, scaled: bool) -> float:
    """The length that is 1 in a layer's coordinates. Its own norm makes them blind to rescaling the layer."""
    return filter.norm().item() if scaled else 1.0


def zero_parameter(size: int, like: Tensor) -> nn.Parameter:
    """A flat parameter of `size` zeros, with the dtype and device of `like`."""
    return nn.Parameter(torch.zeros(size, dtype=like.dtype, device=like.device))


def _intercepts(
    model: nn.Module, changes: Mapping[str, Callable[[Tensor], Tensor]]
) -> Callable[[], Overrides]:
    """What makes each named layer pass its filter through its entry of `changes`."""
    layers = named_modules(model)
    return lambda: {
        (layers[name], attribute): value
        for name, change in changes.items()
        for attribute, value in _intercept(layers[name], change).items()
    }


def _intercept(layer: Any, change: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    if hasattr(layer, "dense_filter"):
        dense_filter = layer.dense_filter
        return {"dense_filter": lambda: change(dense_filter())}
    if _is_steerable(layer):
        expand = layer.expand_parameters

        def expand_parameters() -> tuple[Tensor, Tensor | None]:
            filter, bias = expand()
            return change(filter), bias

        return {"expand_parameters": expand_parameters}
    if isinstance(layer, _CONVOLUTIONS):
        convolve = layer._conv_forward
        return {"_conv_forward": lambda x, weight, bias: convolve(x, change(weight), bias)}
    # The others have no method to step into, so only a plain one's weight can be replaced.
    is_plain = (type(layer) in _TRANSPOSED or _is_deformable(type(layer))) and "weight" in layer._parameters
    return {"weight": change(layer.weight)} if is_plain else {}


def _is_deformable(kind: type) -> bool:
    """By name, since importing ours loads the compiled kernels, and torchvision is optional."""
    is_known = kind.__module__.startswith(("equidyn.ops.", "torchvision.ops."))
    return is_known and kind.__name__ in ("DeformConv2d", "DeformConv3d")


def _is_steerable(module: nn.Module) -> bool:
    return hasattr(module, "expand_parameters") and hasattr(module, "kernel_size")
