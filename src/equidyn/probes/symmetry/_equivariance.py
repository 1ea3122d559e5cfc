"""How a model's output changes when its input is transformed: equivariance errors."""

import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor, nn

from equidyn.errors import InputError, check_integer
from equidyn.nulls import explained, first_sentence, merged
from equidyn.objective import Objective, copy_batch
from equidyn.probes.layers import LayerTypes, check_layer_types, has_action, named_modules, typed_layers
from equidyn.probes.protocol import MemoryUse, Metrics, divisible
from equidyn.probes.symmetry._model_calls import as_a_pass
from equidyn.probes.symmetry._point_layers import LayerKinds, check_layer_kinds
from equidyn.probes.symmetry._points import BatchGaps, PointMeasurement
from equidyn.probes.uncertainty import log_stderr, too_few
from equidyn.seeds import private_generator
from equidyn.symmetry import (
    Declared,
    EquivarianceGap,
    FieldMap,
    Gaps,
    Group,
    PointSymmetry,
    Undefined,
    averaged,
    call_on_copy,
    check_given,
    declared_types,
    exact_tensor,
    group_gaps,
    is_one_example,
    mean_gap,
    motion_gaps,
    named_group,
    plain_tensor,
    random_rotations,
    rotation,
    rows_interact,
)

Estimators = dict[tuple[str, ...], Callable[[Tensor, int], Sequence[Gaps | str | None]]]
"""For the names of some quantities, the function that gives them on one batch of inputs. It is also told how
many inputs came before. In place of a quantity that is undefined, it may give the reason."""


@dataclass
class _Measured:
    """The whole model or one layer. `undefined` has the reason for each quantity that it lacks."""

    f: FieldMap
    estimators: Estimators
    undefined: dict[str, str] = field(default_factory=dict)

    def gaps(self, x: Tensor, before: int, is_layer: bool) -> BatchGaps:
        found: BatchGaps = {}
        for names, estimate in self.estimators.items():
            try:
                if not self.undefined.keys() >= set(names):
                    found.update(zip(names, estimate(x, before), strict=True))
            except Undefined as error:
                if not is_layer:
                    raise
                self.undefined |= dict.fromkeys(names, first_sentence(error))
            found |= {name: self.undefined[name] for name in names if name not in found}
        known = {name: gaps for name, gaps in found.items() if isinstance(gaps, Gaps)}
        if known and is_one_example(self.f, x):
            return found | {name: replace(gaps, is_one_example=True) for name, gaps in known.items()}
        return found


_REASONS = {
    "*_stderr": too_few(2, "independent inputs"),
    "*_relative": "The output is 0.",
    "*_centred": "The output is constant.",
}


def gap_metrics(name: str, gap: EquivarianceGap | None, reasons: str | Mapping[str, str]) -> Metrics:
    parts: tuple[str, ...] = ("stderr", "relative", "relative_stderr", "floor", "floor_relative")
    parts += ("centred", "centred_stderr", "floor_centred")
    names = {"absolute": name} | {part: f"{name}_{part}" for part in parts}
    values = {metric: None if gap is None else getattr(gap, part) for part, metric in names.items()}
    return explained(values, reasons)


def mean_metrics(by_batch: Sequence[BatchGaps]) -> Metrics:
    """Each name's mean over all batches, with its suffixes. It is None if any batch's is."""
    parts = []
    for name in dict.fromkeys(name for found in by_batch for name in found):
        every = [found[name] for found in by_batch if name in found]
        known = [gaps for gaps in every if isinstance(gaps, Gaps)]
        is_whole, why = len(known) == len(every), next((text for text in every if isinstance(text, str)), "")
        parts.append(
            gap_metrics(name, _gap_with_stderr(known), _REASONS) if is_whole else gap_metrics(name, None, why)
        )
        if largest := [gaps.largest for gaps in known if gaps.largest is not None]:
            parts.append(explained({f"{name}_max": max(largest) if is_whole else None}, why))
    return merged(*parts)


def check_symmetry(symmetry: object, **of_grids: object) -> None:
    """Raise `InputError` unless `symmetry` is a `PointSymmetry` or None, and is given without `of_grids`."""
    if any(isinstance(value, PointSymmetry) for value in of_grids.values()):
        raise InputError("Pass a PointSymmetry by name, as symmetry=...")
    if not isinstance(symmetry, PointSymmetry | None):
        raise InputError(f"symmetry is {symmetry!r}. Pass equidyn.PointSymmetry(group, inputs, outputs).")
    for name, value in of_grids.items():
        if symmetry is not None and value is not None:
            raise InputError(f"{name} is for grids, and symmetry describes points. Leave out one of them.")


@dataclass(frozen=True)
class InputProbe:
    """The base of a probe that transforms the model's inputs, and needs no loss.

    The model runs in eval mode whatever the objective's mode, since a dropout mask has no symmetry.

    Args:
        in_type: How the model's input transforms: a `FieldType`, ours or escnn's; a list of kinds of field;
            or one kind for all channels. By default, the model's attribute of this name.
        out_type: The same for the output, which may also be `"invariant"`.
        input_fn: Takes the model's input out of a batch. By default it is the batch, or its first item.
        forward_fn: `forward_fn(model, x)` gives the output, where `model(x)` does not.
        layers: Also measure each layer by itself, on the inputs that it gets. `True` takes the layers that
            carry field types, and gives None for those of a plain network that did not start equivariant.
            A dict gives `(in_type, out_type)` for module names or globs.
        margin: The output's pixels next to the border that are left out, as padding reaches them.
        symmetry: For points, graphs and molecules, in place of the types. The input is then the whole
            batch, and `layers=True` takes the layers that carry irreps; see the guide to points.
    """

    in_type: Declared = None
    out_type: Declared = None
    input_fn: Callable[[Any], Any] | None = None
    _: KW_ONLY
    forward_fn: Callable[[Any, Any], Any] | None = None
    layers: bool | LayerTypes | LayerKinds = False
    margin: int = 0
    symmetry: PointSymmetry | None = None

    def __post_init__(self) -> None:
        check_symmetry(
            self.symmetry, in_type=self.in_type, out_type=self.out_type, margin=self.margin or None
        )
        check_given(self.in_type, self.out_type)
        if self.symmetry is not None and not isinstance(self.layers, bool):
            check_layer_kinds(self.layers, int(self.symmetry.group[-1]))
        elif not isinstance(self.layers, bool):
            check_layer_types("layers", self.layers)
        check_integer("margin", self.margin, least=0)

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        # Each layer's input is kept, as it is for a gradient.
        return MemoryUse(vectors=0, other_passes=("gradient",) if self.layers else (), model_only=True)

    def measure_gaps(
        self,
        objective: Objective,
        estimators: Callable[[FieldMap, bool], Estimators],
        group: Group | None = None,
    ) -> Metrics:
        """The metrics `equivariance/<name>` and `equivariance/<layer>/<name>`, with their suffixes.

        `estimators(f, is_layer)` is called once for the model and once for each layer.
        """
        model, modules = objective.model, named_modules(objective.model)
        run = partial(self.forward_fn, model) if self.forward_fn else model
        types = {"": declared_types(model, self.in_type, self.out_type), **self._layer_types(model)}
        layers = {name: modules[name] for name in types if name}
        measured: dict[str, _Measured] = {}

        def input_of(index: int) -> Tensor:
            return (self.input_fn or first_item)(copy_batch(objective.batches[index]))

        @torch.no_grad()
        def measure(index: int) -> BatchGaps:
            nonlocal group
            whole, found = input_of(index), BatchGaps()
            inputs = {"": whole, **_layer_inputs(layers, run, whole)}
            for name, x in inputs.items():
                if name not in measured:
                    f = FieldMap(layers.get(name, run), types[name], group, x)
                    if not name:
                        f.refuse_trivial_action(x)
                    measured[name] = _Measured(f, estimators(f, bool(name)))
                    group = group or f.group  # layers that declare no group take the model's
                    if name and self.layers is True and not has_action(layers[name]):
                        plain = "No group acts on this layer's channels."
                        measured[name].undefined = dict.fromkeys(chain(*measured[name].estimators), plain)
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
            by_batch = objective.divide(lambda index: as_a_pass(objective, index, partial(measure, index)))
        return mean_metrics(by_batch)

    def _on_points(self) -> PointMeasurement:
        assert self.symmetry is not None
        return PointMeasurement(self.symmetry, self.input_fn, self.forward_fn, self.layers)

    def _layer_types(self, model: nn.Module) -> dict[str, Sequence[Declared]]:
        if not self.layers:
            return {}
        found = typed_layers(model, None if self.layers is True else self.layers)
        if not found:
            raise InputError(
                "No layer has in_type and out_type. Pass them, as in layers={'conv1': ('vector', 'scalar')}."
            )
        return found


def _gap_with_stderr(batches: Sequence[Gaps]) -> EquivarianceGap:
    gap, freedom = mean_gap(batches), sum(gaps.examples for gaps in batches) - 1
    stderr = gap.stderr and log_stderr(gap.absolute, gap.stderr, freedom)
    relative = gap.relative_stderr and log_stderr(gap.relative or 0.0, gap.relative_stderr, freedom)
    centred = gap.centred_stderr and log_stderr(gap.centred or 0.0, gap.centred_stderr, freedom)
    return replace(gap, stderr=stderr, relative_stderr=relative, centred_stderr=centred)


def first_item(batch: Any) -> Tensor:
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


_MAX_ANGLES = 10_000


@dataclass(frozen=True, kw_only=True)
class Equivariance(InputProbe):
    """`equivariance/error`: the mean of ||f(g x) - g f(x)||; see `equidyn.equivariance_error`.

    It has a `_stderr` over inputs, and the `_floor` that interpolation causes. `_centred` divides it by the
    output's spread about its mean, which no offset in the data changes, and `_relative` by the output's norm.
    Both have a standard error and a floor too. `InputProbe` describes the other arguments.

    If the types' own group leaves the grid, `error_on_grid` is the error under the subgroup that keeps it.
    `error` is then None for inputs that are too small to be rotated by interpolation.

    With a `symmetry`, `error` is under its whole group, and `rotation_error`, `reflection_error`,
    `translation_error` and `permutation_error` are under one kind of motion each. Each output has all of them
    too, as `equivariance/<output>/error`. `_max` is the largest entry of any difference.

    Args:
        group: By default that of the field types, or else the rotations of the grid.
        name: Takes the place of `error` in the metrics, so that several groups can be measured together.
        samples: With a `symmetry`, the number of random elements for each graph and kind of motion.
        seed: Fixes those elements.

    Examples:
        >>> model = nn.Conv2d(1, 1, 1)  # a 1x1 convolution commutes with rotations
        >>> objective = Objective(model, lambda model, x: model(x).mean(), [torch.randn(4, 1, 8, 8)])
        >>> Equivariance("scalar", "scalar")(objective)["equivariance/error"] < 1e-5
        True
    """

    group: str | None = None
    name: str = "error"
    samples: int = 4
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_symmetry(self.symmetry, group=self.group)
        check_integer("samples", self.samples, most=_MAX_ANGLES)
        check_integer("seed", self.seed, least=0)
        if self.group is not None:
            named_group(self.group)
        if not isinstance(self.name, str) or not re.fullmatch(r"\w+", self.name):
            raise InputError(f"name is {self.name!r}. Set it to one word, such as error_c8.")

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        if self.symmetry is not None:
            return mean_metrics(self._on_points().errors(objective, self.name, self.samples, self.seed))

        def estimators(f: FieldMap, is_layer: bool) -> Estimators:
            if self.group or is_layer or f.group.keeps_grid:
                return {(self.name,): lambda x, _: [group_gaps(f, x, self.margin)]}
            return {(self.name, f"{self.name}_on_grid"): lambda x, _: self._with_subgroup(f, x)}

        return self.measure_gaps(objective, estimators, named_group(self.group) if self.group else None)

    def _with_subgroup(self, f: FieldMap, x: Tensor) -> list[Gaps | str]:
        matrices = [f.group.matrix(g) for g in f.group.grid_elements]
        on_grid = averaged(motion_gaps(f, x, matrices, self.margin, masked=False))
        try:
            return [group_gaps(f, x, self.margin), on_grid]
        except Undefined as error:
            name = f"equivariance/{self.name}"
            warnings.warn(f"{name} is null; {name}_on_grid is measured. {error}", stacklevel=1)
            return [first_sentence(error), on_grid]


@dataclass(frozen=True, kw_only=True)
class RotationEquivariance(InputProbe):
    """`equivariance/rotation_error`: the mean of ||f(R x) - R f(x)|| over rotations R, with corners masked.

    The suffixes are those of `Equivariance`, and `InputProbe` describes the other arguments.

    Args:
        angles: A count, or a list in degrees. With a count, each example gets that many uniformly random
            rotations of its own, so `_stderr` covers their choice too; rows that interact, such as the
            points of one cloud, are then refused. An angle of a list rotates the whole batch, and also gives
            `equivariance/rotation_error_at_<angle>`.
        axis: In 3D, the `(x, y, z)` about which listed angles rotate.
    """

    angles: int | Sequence[float] = 8
    axis: Sequence[float] = (0, 0, 1)
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.symmetry is not None:
            raise InputError("Pass symmetry to Equivariance, which then gives equivariance/rotation_error.")
        check_integer("seed", self.seed, least=0)
        if not isinstance(self.angles, Sequence):
            check_integer("angles (a count, or a list of degrees)", self.angles, most=_MAX_ANGLES)
        elif len(self.angles) > _MAX_ANGLES:
            raise InputError(f"angles lists {len(self.angles)} angles. List at most {_MAX_ANGLES}.")
        elif not _are_numbers(self.angles) or len(set(self._names())) != len(self.angles):
            raise InputError(f"angles is {self.angles!r}. Set it to a count, or a list of distinct degrees.")
        if not _are_numbers(self.axis) or len(self.axis) != 3 or not any(self.axis):
            raise InputError(f"axis is {self.axis!r}. Set it to a direction (x, y, z), such as [0, 0, 1].")

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        return self.measure_gaps(objective, self._estimators)

    def _estimators(self, f: FieldMap, is_layer: bool) -> Estimators:
        generator, dim = private_generator(self.seed, "rotations"), f.group.dim
        drawn: list[Tensor] = []  # for every example so far, whichever rank measures it

        def estimate(x: Tensor, before: int) -> list[Gaps]:
            if isinstance(self.angles, int):
                _refuse_interacting_rows(f, x, is_first=not before, is_layer=is_layer)
                while len(drawn) < before + len(x):
                    drawn.append(random_rotations(self.angles, dim, generator))
                matrices = list(torch.stack(drawn[before : before + len(x)], dim=1))
                return [averaged(motion_gaps(f, x, matrices, self.margin, masked=True))]
            axis = exact_tensor(self.axis if dim == 3 else [1])
            matrices = [rotation(math.radians(angle) * axis / axis.norm()) for angle in self.angles]
            gaps = motion_gaps(f, x, matrices, self.margin, masked=True)
            return [averaged(gaps), *gaps]

        return {("rotation_error", *self._names()): estimate}

    def _names(self) -> list[str]:
        return [] if isinstance(self.angles, int) else [f"rotation_error_at_{a:g}" for a in self.angles]


def _refuse_interacting_rows(f: FieldMap, x: Tensor, is_first: bool, is_layer: bool) -> None:
    """Fields are checked on the first batch alone. Which points interact depends on the batch."""
    f.source.check(x)
    if (is_first or not f.source.has_pixels(x)) and rows_interact(f, x):
        raise (Undefined if is_layer else InputError)(
            f"The rows of an input of shape {tuple(x.shape)} interact, as the points of one cloud or the "
            "nodes of a graph do, so they cannot have rotations of their own. List the angles, as in "
            "angles=[30, 100], to rotate each batch as a whole, or use Equivariance with a PointSymmetry."
        )


def _are_numbers(values: object) -> bool:
    if not isinstance(values, Sequence) or not values:
        return False
    return all(isinstance(v, int | float) and not isinstance(v, bool) and math.isfinite(v) for v in values)
