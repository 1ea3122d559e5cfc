"""The losses of a model of points under random rotations and reflections, and of its mean over them."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from equidyn.objective import Objective, copy_batch, map_tensors
from equidyn.probes.layers import overridden
from equidyn.probes.symmetry._model_calls import as_a_pass
from equidyn.probes.symmetry._points import call_on_points, model_input
from equidyn.probes.symmetry._slots import (
    Call,
    Slot,
    Slots,
    Watched,
    are_close,
    check_slots,
    input_slots,
    output_slots,
    used_outputs,
)
from equidyn.seeds import private_generator
from equidyn.symmetry import Kind, Motion, Points, PointSymmetry, entries, with_entries

_VECTOR, _INVARIANT = Kind("vector"), Kind("invariant")


class _NeedsGraph(RuntimeError):
    """The loss differentiates the prediction, whose graph was not kept."""


@dataclass
class PointAveraging:
    """`NonEquivariantLoss` with a `PointSymmetry`. `module` is the one that is averaged."""

    symmetry: PointSymmetry
    input_fn: Callable[[Any], Any] | None
    forward_fn: Callable[[Any, Any], Any] | None
    module: nn.Module
    samples: int
    seed: int

    def losses(self, objective: Objective) -> tuple[list[float], list[float]]:
        """Each batch's mean loss under f_g = g^-1 f(g x) over the group, and its loss under the mean of f_g.

        Under MSE, the mean of K samples of f_g has the latter loss plus V / K, and one sample has it plus V,
        where V is the variance over the group. The two together give it without bias.
        """
        forward, keeps_graph = self.module.forward, False
        slots, points, motions = Slots([], []), None, list[Motion]()

        def predict(*args: Any, **kwargs: Any) -> Any:
            assert points is not None
            return _averaged(forward, Call(forward, args, kwargs), slots, points, motions, keeps_graph)

        def loss(index: int, chosen: Sequence[Motion]) -> float:
            nonlocal keeps_graph
            motions[:] = chosen
            objective.count(len(chosen) / 3, index)  # the view counts the call on the unmoved input
            try:
                return view.on_batches([index]).loss()
            except _NeedsGraph:
                keeps_graph = True
                return view.on_batches([index]).loss()

        def measure(index: int) -> tuple[float, float]:
            nonlocal slots, points, keeps_graph
            points, keeps_graph = model_input(self.symmetry, self.input_fn, objective.batches[index]), False
            locate = partial(self._slots, objective, index, points, forward)
            slots = as_a_pass(objective, index, locate)
            objective.count(2 / 3 if self.forward_fn is None else 4 / 3, index)
            drawn = points.draw(
                "linear", self.samples, private_generator(self.seed, f"loss of batch {index}")
            )
            augmented = sum(loss(index, [motion]) for motion in drawn) / self.samples
            of_mean = loss(index, drawn)
            return augmented, of_mean - (augmented - of_mean) / (self.samples - 1)

        with overridden(objective, lambda: {(self.module, "forward"): predict}) as view:
            found = view.divide(measure)
        return [augmented for augmented, _ in found], [averaged for _, averaged in found]

    def _slots(self, objective: Objective, index: int, points: Points, forward: Callable[..., Any]) -> Slots:
        model, batch = objective.model, objective.batches[index]

        def caller(x: Any) -> Any:
            if self.forward_fn:
                return self.forward_fn(model, x)
            if self.input_fn:
                return model(x)
            is_part = Points.is_first_item(self.symmetry, batch)
            return objective.loss_fn(model, with_entries(_copy(batch), {"0": x}) if is_part else x)

        def watch(x: Any) -> Watched:
            return Watched.of(self.module, forward, partial(call_on_points, caller, points, x))

        # A rotation times a reflection tells every kind from every other.
        generator = private_generator(0, "slots")
        matrix = points.draw("rotation", 1, generator)[0].matrix
        if points.reflects:
            matrix = matrix @ points.draw("reflection", 1, generator)[0].matrix
        motion = Motion.linear(matrix)
        move, back = _moves(points, motion)
        own, moved = watch(points.x), watch(points.moved(motion))
        declared = {k: x for k, x in points.read_inputs(points.x).items() if not points.inputs[k].is_constant}
        inputs = input_slots(own, moved, declared, move, partial(watch, points.x))
        if self.forward_fn is None:
            outputs, paths = points.read_outputs(own.result), points.output_paths(own.result)
            found = [Slot(paths[key], key, tuple(range(y.ndim))) for key, y in outputs.items()]
        else:
            found = output_slots(own.result, points.read_outputs(own.output))
        if not found and isinstance(own.result, Tensor):  # such as the atoms' energies, before their sum
            found = [Slot("", "<invariant>", tuple(range(own.result.ndim)))]
        slots = Slots(inputs, found)

        def run() -> dict[str, Tensor]:
            return points.read_outputs(call_on_points(caller, points, points.x))

        if self.forward_fn:
            check_slots(slots, self.module, forward, run, points.read_outputs(moved.output), move, back)
        if not index and (others := _other_moving_outputs(own, moved, slots)):
            loss = partial(objective.loss_fn, model, copy_batch(batch))
            if used := used_outputs(self.module, forward, loss, others):
                warnings.warn(
                    f"The loss uses the outputs {used}, which are not declared. They are not averaged, so "
                    "the non-equivariant loss leaves out their part. Add them to the symmetry's outputs.",
                    stacklevel=1,
                )
        return slots


def _other_moving_outputs(own: Watched, moved: Watched, slots: Slots) -> list[str]:
    """The paths in the module's result that have no slot, and change when the input is moved."""
    after, averaged = entries(moved.result), {slot.path for slot in slots.outputs}
    return [
        path
        for path, y in entries(own.result).items()
        if path not in averaged and isinstance(y, Tensor) and y.is_floating_point()
        if not are_close(y, after.get(path))
    ]


def _moves(points: Points, motion: Motion) -> tuple[Callable[[str, Tensor], Tensor], ...]:
    """The motion's action on the inputs, and its inverse's on the outputs."""
    inverse = motion.inverse()

    def move(key: str, x: Tensor) -> Tensor:
        kind = points.inputs.get(key, _VECTOR)
        kind.check(x, f"The argument {key!r}", points.dim)
        return points.act(key, kind, x, motion)

    return move, lambda key, y: points.act(key, points.outputs.get(key, _INVARIANT), y, inverse)


def _copy(arguments: Any) -> Any:
    """Tensors keep their graphs, since the loss may differentiate by them."""
    return map_tensors(Tensor.clone, arguments)


def _averaged(
    forward: Callable[..., Any],
    call: Call,
    slots: Slots,
    points: Points,
    motions: Sequence[Motion],
    keeps_graph: bool,
) -> Any:
    """The module's result, with its declared outputs replaced by their mean of g^-1 f(g x)."""
    given, arguments = entries(call.arguments), _copy(call.arguments)
    result = call(forward, call.arguments)
    # The module may be what marks the positions by which the loss then differentiates.
    marked = {s.path: given[s.path] for s in slots.inputs if s.path in given and given[s.path].requires_grad}
    arguments = with_entries(arguments, marked)
    own = slots.read_outputs(result)
    totals = [torch.zeros_like(y) for y in own]  # of differences from f(x), so an offset costs no digits
    for motion in motions:
        values = slots.pulled_back(partial(call, forward), arguments, *_moves(points, motion))
        with torch.set_grad_enabled(keeps_graph):  # unlike detach(), this keeps forward-mode tangents
            totals = [total + (value - y) for total, value, y in zip(totals, values, own, strict=True)]
        del values  # and their graphs with them, before the next is built
    means = [y + total / len(motions) for y, total in zip(own, totals, strict=True)]
    for mean in means:
        if mean.requires_grad and not keeps_graph:
            mean.register_hook(_ask_for_graph)
    return slots.with_outputs(result, means, call)


def _ask_for_graph(_: Tensor) -> None:
    raise _NeedsGraph
