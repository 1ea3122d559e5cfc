"""An objective as a function of the dense filters that reach the model's convolutions."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from equidyn.errors import InputError
from equidyn.objective import Objective
from equidyn.probes._modules import named_modules
from equidyn.probes._overrides import Overrides, overridden

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def convolutions(model: nn.Module) -> dict[str, nn.Module]:
    """By name, the model's `FilterLayer`s, and its convolutions of escnn, e2cnn and torch."""
    return {
        name: module
        for name, module in named_modules(model).items()
        if hasattr(module, "dense_filter")
        or _is_steerable(module)
        or isinstance(module, _CONVOLUTIONS + _TRANSPOSED)
    }


def is_transposed(layer: nn.Module) -> bool:
    """Whether the filter's first axis is the input's channels."""
    if hasattr(layer, "dense_filter"):
        return False
    return isinstance(layer, _TRANSPOSED) or any("ConvTransposed" in c.__name__ for c in type(layer).__mro__)


def current_filters(objective: Objective) -> dict[str, Tensor]:
    """The filter of each convolution that is measured: its weights are the objective's, and it is used."""
    trained = {id(parameter) for parameter in objective.parameters}
    weights = {
        name: [p for own, p in layer.named_parameters() if id(p) in trained and "bias" not in own]
        for name, layer in convolutions(objective.model).items()
    }
    filters: dict[str, Tensor] = {}

    def record(name: str, found: Tensor) -> Tensor:
        filters.setdefault(name, found.detach().contiguous().clone())
        return found

    first, names = objective.on_batches([0]), [name for name in weights if weights[name]]
    with overridden(
        first, _intercepts(objective.model, {name: partial(record, name) for name in names})
    ) as view:
        view.loss()
    for name in names:
        if name in filters:
            continue
        own = {str(i): weight for i, weight in enumerate(weights[name])}
        if first.substituted(first.loss_fn, own).batch_gradient(0).any():
            raise InputError(
                f"The layer {name} uses its weights in a way that hides its filter. Give it a method "
                "dense_filter() that its forward calls, or leave it out with objective.restricted."
            )
    if not filters:
        raise InputError(
            "The model runs no trainable convolution, so it has no filter coordinates. Use HessianSpectrum."
        )
    return {name: filters[name] for name in names if name in filters}


@contextmanager
def filter_view(
    objective: Objective, changes: Mapping[str, Callable[[], Tensor]], parameters: Mapping[str, nn.Parameter]
) -> Iterator[Objective]:
    """The objective as a function of `parameters`, from which `changes` work out what each filter gains.

    Everything else is held fixed: biases, norms, other layers, and a penalty on the layers' own parameters.
    """

    def changed(name: str, found: Tensor) -> Tensor:
        return found.detach() + changes[name]().view(found.shape)

    intercepts = _intercepts(objective.model, {name: partial(changed, name) for name in changes})
    with overridden(objective, intercepts, parameters) as view:
        yield view


def unit(filter: Tensor, scaled: bool) -> float:
    """The length that is 1 in a layer's coordinates. Its own norm makes them blind to rescaling the layer."""
    return filter.norm().item() if scaled else 1.0


def origin(size: int, like: Tensor) -> nn.Parameter:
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
    # A transposed convolution has no method to step into, so only a plain one's weight can be replaced.
    is_plain = type(layer) in _TRANSPOSED and "weight" in layer._parameters
    return {"weight": change(layer.weight)} if is_plain else {}


def _is_steerable(module: nn.Module) -> bool:
    return hasattr(module, "expand_parameters") and hasattr(module, "kernel_size")
