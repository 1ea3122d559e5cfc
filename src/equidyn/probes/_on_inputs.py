"""What the probes that move a model's inputs share: the declarations, the layers and the metrics' names."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from equidyn.errors import InputError, check_integer
from equidyn.objective import Objective, copy_batch
from equidyn.probes._metrics import Metrics
from equidyn.probes._modules import LayerTypes, check_layer_types, has_action, named_modules, typed_layers
from equidyn.probes._uncertainty import of_size
from equidyn.symmetry import (
    Declared,
    EquivarianceGap,
    FieldMap,
    Gaps,
    Group,
    Undefined,
    call_on_copy,
    check_given,
    declared_types,
    is_one_example,
    mean_gap,
    plain_tensor,
)

Estimators = dict[tuple[str, ...], Callable[[Tensor, int], Sequence[Gaps | None]]]
"""For the names of some quantities, the function that gives them on one batch of inputs. It is also told how
many inputs came before."""


@dataclass
class Measured:
    """The whole model or one layer. `undefined` names the quantities that it lacks."""

    f: FieldMap
    estimators: Estimators
    undefined: set[str] = field(default_factory=set)

    def gaps(self, x: Tensor, before: int, is_layer: bool) -> dict[str, Gaps | None]:
        found: dict[str, Gaps | None] = {}
        for names, estimate in self.estimators.items():
            found |= dict.fromkeys(names)
            if self.undefined.issuperset(names):
                continue
            try:
                found.update(zip(names, estimate(x, before), strict=True))
            except Undefined:
                if not is_layer:
                    raise
                self.undefined.update(names)
        if any(found.values()) and is_one_example(self.f, x):
            return {name: gaps and replace(gaps, is_one_example=True) for name, gaps in found.items()}
        return found


def gap_metrics(name: str, gap: EquivarianceGap | None) -> Metrics:
    parts: tuple[str, ...] = ("stderr", "relative", "relative_stderr", "floor", "floor_relative")
    parts += ("centred", "centred_stderr", "floor_centred")
    names = {"absolute": name} | {part: f"{name}_{part}" for part in parts}
    return {metric: None if gap is None else getattr(gap, part) for part, metric in names.items()}


@dataclass(frozen=True)
class OnInputs:
    """The model runs in eval mode whatever the objective's mode, since a dropout mask has no symmetry.

    Args:
        in_type, out_type: How the model's input and output transform: a `FieldType`, ours or escnn's; a list
            of kinds of field; one kind for all channels; or, for the output, `"invariant"`. They default to
            the model's attributes of these names.
        input_fn: Takes the model's input out of a batch. By default it is the batch, or its first item.
        forward_fn: `forward_fn(model, x)` gives the output, where `model(x)` does not.
        layers: Also measure each layer by itself, on the inputs that it gets. `True` takes the layers that
            carry field types, and gives None for those of a plain network that did not start equivariant.
            A dict gives `(in_type, out_type)` for module names or globs.
        margin: The output's pixels next to the border that are left out, as padding reaches them.
    """

    in_type: Declared = None
    out_type: Declared = None
    input_fn: Callable[[Any], Tensor] | None = None
    _: KW_ONLY
    forward_fn: Callable[[Any, Tensor], Tensor] | None = None
    layers: bool | LayerTypes = False
    margin: int = 0

    def __post_init__(self) -> None:
        check_given(self.in_type, self.out_type)
        if not isinstance(self.layers, bool):
            check_layer_types("layers", self.layers)
        check_integer("margin", self.margin, least=0)

    def _measure(
        self,
        objective: Objective,
        estimators: Callable[[FieldMap, bool], Estimators],
        group: Group | None = None,
    ) -> Metrics:
        """`estimators(f, is_layer)` is called once for the model and once for each layer."""
        model, modules = objective.model, named_modules(objective.model)
        run = partial(self.forward_fn, model) if self.forward_fn else model
        types = {"": declared_types(model, self.in_type, self.out_type), **self._layer_types(model)}
        layers = {name: modules[name] for name in types if name}
        measured: dict[str, Measured] = {}

        def input_of(index: int) -> Tensor:
            return (self.input_fn or _first_item)(copy_batch(objective.batches[index]))

        def measure(index: int) -> dict[str, Gaps | None]:
            nonlocal group
            whole, found = input_of(index), dict[str, Gaps | None]()
            inputs = {"": whole, **_layer_inputs(layers, run, whole)}
            for name, x in inputs.items():
                if name not in measured:
                    f = FieldMap(layers.get(name, run), types[name], group, x)
                    if not name:
                        f.refuse_trivial_action(x)
                    measured[name] = Measured(f, estimators(f, bool(name)))
                    group = group or f.group  # layers that declare no group take the model's
                    if name and self.layers is True and not has_action(layers[name]):
                        measured[name].undefined.update(*measured[name].estimators)
                one, prefix = measured[name], f"equivariance/{name}/" if name else "equivariance/"
                examples, before = one.f.examples, starts[index] * len(x) // len(whole)
                found |= {prefix + key: gaps for key, gaps in one.gaps(x, before, bool(name)).items()}
                # The layers together are about one pass through the model.
                objective.count((one.f.examples - examples) / (len(inputs) - 1 if name else 1) / 3)
            if self.layers:
                objective.count(len(whole) / 3)
            return found

        with objective.measuring("eval"), torch.no_grad():
            starts = [0, *accumulate(len(input_of(index)) for index in range(len(objective.batches) - 1))]
            by_batch = objective._divide(measure)
        metrics: Metrics = {}
        for name in dict.fromkeys(name for found in by_batch for name in found):
            every = [found[name] for found in by_batch if name in found]
            known = [gaps for gaps in every if gaps is not None]
            metrics |= gap_metrics(name, _stated_gap(known) if len(known) == len(every) else None)
        return metrics

    def _layer_types(self, model: nn.Module) -> dict[str, Sequence[Declared]]:
        if not self.layers:
            return {}
        found = typed_layers(model, None if self.layers is True else self.layers)
        if not found:
            raise InputError(
                "No layer has in_type and out_type. Pass them, as in layers={'conv1': ('vector', 'scalar')}."
            )
        return found


def _stated_gap(batches: Sequence[Gaps]) -> EquivarianceGap:
    gap, freedom = mean_gap(batches), sum(gaps.examples for gaps in batches) - 1
    stderr = gap.stderr and of_size(gap.absolute, gap.stderr, freedom)
    relative = gap.relative_stderr and of_size(gap.relative or 0.0, gap.relative_stderr, freedom)
    centred = gap.centred_stderr and of_size(gap.centred or 0.0, gap.centred_stderr, freedom)
    return replace(gap, stderr=stderr, relative_stderr=relative, centred_stderr=centred)


def _first_item(batch: Any) -> Tensor:
    item = batch[0] if isinstance(batch, tuple | list) else batch
    if not isinstance(item, Tensor):
        raise InputError("It is unclear which part of a batch is the input. Pass input_fn=lambda batch: ...")
    return item


def _layer_inputs(layers: Mapping[str, nn.Module], run: Callable[[Any], Any], x: Tensor) -> dict[str, Tensor]:
    """What each of these layers gets in its first call. A layer that is not called is left out."""
    inputs: dict[str, Tensor] = {}

    def record(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(args) != 1 or kwargs or not isinstance(plain_tensor(args[0]), Tensor):
            raise InputError(f"The layer {name} is not called with one tensor. Name its parent in layers.")
        inputs.setdefault(name, plain_tensor(args[0]).detach().clone())

    if layers:
        with ExitStack() as hooks:
            for name, layer in layers.items():
                hooks.enter_context(layer.register_forward_pre_hook(partial(record, name), with_kwargs=True))
            call_on_copy(run, x)
    return inputs
