"""Equivariance errors and Lie derivatives of a model of points, and of its layers, over a measuring set."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from equidyn.errors import InputError
from equidyn.nulls import first_sentence
from equidyn.objective import Objective, copy_batch, leaves, map_tensors
from equidyn.precision import is_narrow, widened
from equidyn.probes.symmetry._model_calls import as_a_pass
from equidyn.probes.symmetry._point_layers import LayerKinds, layer_calls
from equidyn.seeds import private_generator
from equidyn.symmetry import (
    Gaps,
    PointMap,
    Points,
    PointSymmetry,
    UnclearRows,
    entries,
    per_graph,
    with_entries,
)

BatchGaps = dict[str, Gaps | str | None]
"""One batch's gaps by the metric's name, or the reason why it has none."""

_Estimate = Callable[[PointMap, bool, int], Iterator[tuple[str, Mapping[str, Gaps] | str]]]
"""From a function, whether it is a layer, and the batch's index, to each quantity's gaps by output."""


def model_input(symmetry: PointSymmetry, input_fn: Callable[[Any], Any] | None, batch: Any) -> Points:
    """The model's input in a copy of the batch."""
    batch = copy_batch(batch)
    if input_fn:
        return Points.of(symmetry, input_fn(batch))
    return Points.of(symmetry, batch[0] if Points.is_first_item(symmetry, batch) else batch)


def call_on_points(f: Callable[[Any], Any], points: Points, x: Any) -> Any:
    """f on a copy of x, which it may change, or differentiate by as a force field does."""
    try:
        return f(copy_batch(x))
    except RuntimeError as error:
        if "require grad" not in str(error):
            raise
    x = copy_batch(x)
    found = entries(x)
    moving = [name for name, kind in points.inputs.items() if not kind.is_constant]
    return f(with_entries(x, {name: found[name].requires_grad_() for name in moving}))


@dataclass(frozen=True)
class PointMeasurement:
    """What `Equivariance` and `LieDerivative` measure with a `PointSymmetry`. The arguments are theirs."""

    symmetry: PointSymmetry
    input_fn: Callable[[Any], Any] | None
    forward_fn: Callable[[Any, Any], Any] | None
    layers: bool | LayerKinds

    def errors(self, objective: Objective, name: str, samples: int, seed: int) -> list[BatchGaps]:
        """The error under the whole group, as `name`, and under each kind of motion, as `<kind>_<name>`."""

        def estimate(f: PointMap, is_layer: bool, index: int) -> Iterator[Any]:
            parts = {"group": True, "rotation": True, "reflection": f.points.reflects}
            parts["translation"] = f.points.translates
            parts["permutation"] = self.symmetry.permutations and not is_layer
            for part in filter(parts.get, parts):
                quantity = name if part == "group" else f"{part}_{name}"
                generator = private_generator(seed, f"{part} of batch {index}")
                motions = f.points.draw(part, samples, generator)
                try:
                    yield quantity, f.errors(motions)
                except UnclearRows as error:
                    if part != "permutation":
                        raise
                    warnings.warn(f"equivariance/{quantity} is null. {error}", stacklevel=1)
                    yield quantity, first_sentence(error)

        return self._measure(objective, estimate, in_float64=False)

    def lie_derivatives(self, objective: Objective, names: Mapping[str, str]) -> list[BatchGaps]:
        """Under "rotation" and "translation", as far as `names` gives them a name and the group has them."""

        def estimate(f: PointMap, is_layer: bool, index: int) -> Iterator[Any]:
            if not is_layer and not f.points.translates and "rotation" not in names:
                raise InputError("Translations need a group such as 'e3', and an input that is a 'position'.")
            for part, name in names.items():
                if part == "rotation" or f.points.translates:
                    yield name, f.lie_derivatives(part)

        return self._measure(objective, estimate, in_float64=True)

    def _measure(self, objective: Objective, estimate: _Estimate, in_float64: bool) -> list[BatchGaps]:
        run = partial(self.forward_fn, objective.model) if self.forward_fn else objective.model

        def measure(index: int) -> BatchGaps:
            points = model_input(self.symmetry, self.input_fn, objective.batches[index])
            precision: AbstractContextManager[Any] = nullcontext()
            if in_float64 and _has_narrow_tensors([points.x, *objective.model.parameters()]):
                points, precision = replace(points, x=map_tensors(widened, points.x)), objective.in_float64()
            with precision:
                return dict(self._of_batch(objective, run, points, estimate, index))

        with objective.measuring("eval"):
            return objective.divide(lambda index: as_a_pass(objective, index, partial(measure, index)))

    def _of_batch(
        self, objective: Objective, run: Callable[[Any], Any], points: Points, estimate: _Estimate, index: int
    ) -> Iterator[tuple[str, Gaps | str]]:
        graphs, model = points.graphs.count, partial(call_on_points, run, points)
        f, quantities = PointMap(model, points), []
        for quantity, gaps in estimate(f, False, index):
            quantities.append(quantity)
            for output in dict.fromkeys(["", *points.outputs]):
                yield _metric(output, quantity), gaps if isinstance(gaps, str) else gaps[output]
        objective.count(f.calls * graphs / 3)
        if not self.layers:
            return
        calls = layer_calls(objective.model, self.layers, model, points)
        objective.count(2 * graphs / 3)
        for layer, call in calls.items():
            if layer in points.outputs:
                raise InputError(f"An output and a layer are both named {layer!r}. Rename the output.")
            if call is None:
                linear = [name for name in quantities if "translation" not in name and "permut" not in name]
                reason = "It is unclear how the layer's inputs and outputs transform."
                yield from ((_metric(layer, quantity), reason) for quantity in linear)
                continue
            f = PointMap(partial(call_on_points, *call), call[1])
            for quantity, gaps in estimate(f, True, index):
                yield _metric(layer, quantity), gaps if isinstance(gaps, str) else per_graph(gaps[""], graphs)
            objective.count(f.calls * graphs / 3 / len(calls))  # together they are about one pass


def _metric(owner: str, quantity: str) -> str:
    return f"equivariance/{owner}/{quantity}" if owner else f"equivariance/{quantity}"


def _has_narrow_tensors(things: Sequence[Any]) -> bool:
    return any(is_narrow(tensor.dtype) for _, tensor in leaves(list(things)))
