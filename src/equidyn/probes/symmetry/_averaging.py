"""The non-equivariant loss (after Shen et al. 2025)."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from equidyn.errors import InputError, MeasurementError, check_choice, check_integer
from equidyn.nulls import explained
from equidyn.objective import Objective, copy_batch, map_tensors
from equidyn.probes.layers import named_modules, overridden, own_types
from equidyn.probes.protocol import MemoryUse, Metrics, divisible
from equidyn.probes.symmetry._equivariance import check_symmetry, first_item, gap_metrics
from equidyn.probes.symmetry._model_calls import as_a_pass
from equidyn.probes.symmetry._point_averaging import PointAveraging
from equidyn.probes.symmetry._slots import Call, Slots, Watched, check_slots, input_slots, output_slots
from equidyn.probes.uncertainty import loss_stderr, mean_stderr, too_few
from equidyn.symmetry import (
    Declared,
    EquivarianceGap,
    FieldMap,
    Group,
    PointSymmetry,
    check_given,
    declared_types,
    group_average,
    named_group,
    plain_tensor,
)

_REASONS = {"*_stderr": too_few(2), "*_relative": "The loss is 0.", "*_centred": "The loss is 0."}


@dataclass(frozen=True)
class NonEquivariantLoss:
    """`equivariance/loss`: the loss, minus that of the predictor x -> mean over g of g^-1 f(g x).

    The predictor takes f's place inside `loss_fn`, in every call, so rollouts roll it out. Its own loss is
    `equivariance/averaged_loss`. The suffixes are those of `Equivariance`; `_relative` divides by the loss,
    and `_stderr` is over batches. `_centred` differs from `_relative` only off the grid, where its mask fades
    the input to its mean. The model runs in eval mode. The measure follows Shen et al. (2025).

    With a `symmetry`, the mean is over random rotations and reflections, `equivariance/loss_samples` of them
    for each graph, and is extrapolated to the whole group. That has no bias under MSE. There is also
    `equivariance/augmented_loss`, the mean loss of x -> g^-1 f(g x), and `equivariance/loss_on_orbits`, which
    is that minus the averaged predictor's loss: under MSE, the prediction's variance over the group. Its
    `_relative` is the non-equivariant share of the loss under data augmentation.

    Args:
        in_type: As for `Equivariance`.
        out_type: As for `Equivariance`.
        input_fn: As for `Equivariance`.
        forward_fn: As for `Equivariance`. It shows where the declared input and output lie in the call of
            `module`, whose result it may reshape, rescale or differentiate.
        group: As for `Equivariance`.
        module: The name of the module that is f. By default it is the model or, if `loss_fn` does not call
            that, the one module that it does call. On a grid without `forward_fn`, that needs field types.
        symmetry: For points, graphs and molecules, in place of the types and the group.
        samples: With a `symmetry`, the number of random elements for each graph.
        seed: Fixes those elements.
    """

    in_type: Declared = None
    out_type: Declared = None
    input_fn: Callable[[Any], Any] | None = None
    _: KW_ONLY
    forward_fn: Callable[[Any, Any], Any] | None = None
    group: str | None = None
    module: str | None = None
    symmetry: PointSymmetry | None = None
    samples: int = 8
    seed: int = 0

    def __post_init__(self) -> None:
        check_symmetry(self.symmetry, in_type=self.in_type, out_type=self.out_type, group=self.group)
        check_given(self.in_type, self.out_type)
        check_integer("samples", self.samples, least=2)
        check_integer("seed", self.seed, least=0)
        if self.group is not None:
            named_group(self.group)

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        return MemoryUse(vectors=0)

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        with objective.measuring("eval"):
            module = self._predictor(objective)
            if self.symmetry is not None:
                return self._on_points(objective, self.symmetry, module)
            owner = objective.model if self.forward_fn and not own_types(module) else module
            types = declared_types(owner, self.in_type, self.out_type)
            own = objective.batch_losses()
            losses = partial(self._losses, objective, module, types)
            averaged, interpolates = losses()
            gap = centred = _gain(objective, own, averaged, losses(floor=True)[0] if interpolates else own)
            if interpolates:
                centred = _gain(objective, own, losses(to_mean=True)[0], losses(floor=True, to_mean=True)[0])
        gap = replace(
            gap,
            centred=centred.relative,
            centred_stderr=centred.relative_stderr,
            floor_centred=centred.floor_relative,
        )
        metrics = gap_metrics("equivariance/loss", gap, {}) | {
            "equivariance/averaged_loss": objective.mean(averaged),
            "equivariance/averaged_loss_stderr": loss_stderr(objective, averaged),
        }
        return explained(metrics, _REASONS)

    def _on_points(self, objective: Objective, symmetry: PointSymmetry, module: nn.Module) -> Metrics:
        own = objective.batch_losses()
        averaging = PointAveraging(symmetry, self.input_fn, self.forward_fn, module, self.samples, self.seed)
        augmented, averaged = averaging.losses(objective)
        # The group is sampled too, so the errors do not vanish when the set holds every example.
        sampled = objective.on_batches(range(len(own)))
        sampled.population = None
        metrics: Metrics = {"equivariance/loss_samples": self.samples}
        for name, losses in (("loss", own), ("loss_on_orbits", augmented)):
            gap = _gain(sampled, losses, averaged, losses)
            gap = replace(
                gap,
                centred=gap.relative,
                centred_stderr=gap.relative_stderr,
                floor_centred=gap.floor_relative,
            )
            metrics |= gap_metrics(f"equivariance/{name}", gap, {})
        for name, losses in (("averaged_loss", averaged), ("augmented_loss", augmented)):
            metrics[f"equivariance/{name}"] = sampled.mean(losses)
            metrics[f"equivariance/{name}_stderr"] = loss_stderr(sampled, losses)
        return explained(metrics, _REASONS)

    def _predictor(self, objective: Objective) -> nn.Module:
        modules = named_modules(objective.model)
        if self.module is not None:
            check_choice("module", self.module, modules)
            return modules[self.module]
        called = _outermost_calls(objective)
        is_declared = self.symmetry is not None or self.forward_fn is not None
        typed = [name for name in called if not name or is_declared or own_types(modules[name])]
        if len(called) != 1 or not typed:
            raise InputError(
                f"loss_fn calls {called or 'no module'}, so it is unclear what to average. "
                "Pass module=<the name of the one that maps an input to a prediction>."
            )
        return modules[typed[0]]

    def _losses(
        self,
        objective: Objective,
        module: nn.Module,
        types: Sequence[Declared],
        floor: bool = False,
        to_mean: bool = False,
    ) -> tuple[list[float], bool]:
        """Each batch's loss under the averaged predictor, and whether that had to interpolate."""
        forward, group = module.forward, named_group(self.group) if self.group else None
        forwards_per_call: list[float] = []
        interpolates, slots = False, None

        def predict(*args: Any, **kwargs: Any) -> Any:
            nonlocal interpolates
            if slots is None:
                x, run, result_with = _first_argument(forward, args, kwargs)
            else:
                x, run, result_with = _in_slots(slots, forward, Call(forward, args, kwargs))
            f = FieldMap(run, types, group, x)
            y = group_average(f, x, floor, to_mean)
            f.refuse_trivial_action(x)
            forwards_per_call.append(f.examples / len(x))
            interpolates = not f.group.keeps_grid
            return result_with(y)

        def measure(index: int) -> tuple[float, bool]:
            nonlocal slots
            if self.input_fn or self.forward_fn:
                locate = partial(self._slots, objective, index, module, forward, types, group)
                slots = as_a_pass(objective, index, locate)
            forwards_per_call.clear()
            loss = _loss_without_activations(view.on_batches([index]))
            if not forwards_per_call:
                raise InputError(f"loss_fn never calls the module {self.module!r}. Name one that it calls.")
            objective.count((forwards_per_call[0] - 1) / 3, index)  # the view has counted one
            return loss, interpolates

        with overridden(objective, lambda: {(module, "forward"): predict}) as view:
            found = view.divide(measure)
        return [loss for loss, _ in found], any(interpolated for _, interpolated in found)

    def _slots(
        self,
        objective: Objective,
        index: int,
        module: nn.Module,
        forward: Callable[..., Any],
        types: Sequence[Declared],
        group: Group | None,
    ) -> Slots:
        x = (self.input_fn or first_item)(copy_batch(objective.batches[index]))
        caller = partial(self.forward_fn, objective.model) if self.forward_fn else objective.model
        f = FieldMap(caller, types, group, x)
        f.source.check(x)
        matrix = f.group.matrix(f.group.grid_elements[min(1, len(f.group.grid_elements) - 1)])

        def move(key: str, values: Tensor) -> Tensor:
            if key:
                raise InputError("Only the declared input is moved.")
            return f.source.apply(values, matrix)

        def back(_: str, values: Tensor) -> Tensor:
            return f.target.apply(values, matrix.T)

        own, moved = (Watched.of(module, forward, partial(f, at)) for at in (x, move("", x)))
        slots = Slots(input_slots(own, moved, {"": x}, move), output_slots(own.result, {"": own.output}))
        if len(slots.inputs) > 1:
            raise InputError(
                "The module gets its input in several arguments. Pass module=<the name of one that takes "
                "it as one tensor>."
            )
        check_slots(slots, module, forward, lambda: {"": f(x)}, {"": moved.output}, move, back)
        objective.count(4 / 3, index)
        return slots


_AsFieldMap = tuple[Tensor, Callable[[Tensor], Any], Callable[[Tensor], Any]]
"""A call's input field, the module as a function of it, and the module's result with another output field."""


def _first_argument(forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> _AsFieldMap:
    x, output = _only_field(args, kwargs), None
    unused, untouched = [(args[1:], kwargs)], _copies(args[1:], kwargs)

    def run(moved: Tensor) -> Any:
        nonlocal output
        # `forward` may change its other arguments. The caller sees what the first call does to them.
        others, named = unused.pop() if unused else _copies(*untouched)
        output = forward(_like(args[0], moved), *others, **named)
        return output

    return x, run, lambda y: _like(output, y)


def _in_slots(slots: Slots, forward: Callable[..., Any], call: Call) -> _AsFieldMap:
    arguments = map_tensors(Tensor.clone, call.arguments)
    results: list[Any] = []  # the first and the latest

    def run(moved: Tensor) -> Tensor:
        results[1:] = [call(forward, slots.with_inputs(arguments, [moved]))]
        return slots.read_outputs(results[-1])[0]

    return slots.read_inputs(arguments)[0], run, lambda y: slots.with_outputs(results[0], [y], call)


def _loss_without_activations(objective: Objective) -> float:
    """Each group element would add its activations, so they are dropped unless the loss calls autograd."""

    def refuse(_: None) -> Tensor:
        raise RuntimeError("The activations were not kept.")

    try:
        with saved_tensors_hooks(lambda _: None, refuse):
            return objective.loss()
    except MeasurementError:
        raise
    except RuntimeError:  # an error with another cause is raised again
        return objective.loss()


def _gain(
    objective: Objective, own: Sequence[float], averaged: Sequence[float], blurred: Sequence[float]
) -> EquivarianceGap:
    """From each batch's loss: under f, under the averaged predictor, and under interpolation alone."""
    gains = [a - b for a, b in zip(own, averaged, strict=True)]
    gain, loss = objective.mean(gains), objective.mean(own)
    floor, stderr = abs(loss - objective.mean(blurred)), mean_stderr(objective, gains)
    if not loss:
        return EquivarianceGap(gain, None, stderr, None, floor, None)
    linearised = [(d - gain / loss * a) / loss for d, a in zip(gains, own, strict=True)]
    relative_stderr = mean_stderr(objective, linearised)
    return EquivarianceGap(gain, gain / abs(loss), stderr, relative_stderr, floor, floor / abs(loss))


def _copies(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Tensors keep their graphs, since the loss may differentiate by them."""

    def copy(value: Any) -> Any:
        return value.clone() if isinstance(value, Tensor) else copy_batch(value)

    return tuple(map(copy, args)), {name: copy(value) for name, value in kwargs.items()}


def _outermost_calls(objective: Objective) -> list[str]:
    """The names of the modules with parameters that `loss_fn` itself calls."""
    called, depth = set(), 0

    def record(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if not depth:
            called.add(name)
        depth += 1
        try:
            return forward(*args, **kwargs)
        finally:
            depth -= 1

    recorders = {
        (module, "forward"): partial(record, name, module.forward)
        for name, module in named_modules(objective.model).items()
        if any(True for _ in module.parameters())
    }

    def run(_: int) -> list[str]:
        view.loss()
        return sorted(called)

    with overridden(objective.on_batches([0]), lambda: recorders) as view:
        return view.divide(run)[0]


def _only_field(args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    x, *others = [plain_tensor(value) for value in (*(args or [None]), *kwargs.values())]
    if not isinstance(x, Tensor) or any(isinstance(other, Tensor) and other.ndim > 2 for other in others):
        raise InputError(
            "Only the first positional argument is transformed, and this module gets its fields otherwise. "
            "Pass module=<the name of one that takes them as one tensor>."
        )
    return x


def _like(original: Any, values: Tensor) -> Any:
    """`values`, with the escnn type that `original` may have."""
    return values if isinstance(original, Tensor) else original.type(values)
