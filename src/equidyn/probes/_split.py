"""The split of filter space into the equivariant subspace and its symmetry-breaking complement."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial

import torch
from torch import Tensor, nn

from equidyn.curvature import Hessian
from equidyn.errors import InputError
from equidyn.linalg import Eigenpairs, length, top_eigenpairs
from equidyn.objective import Objective
from equidyn.probes._eigen import WarmStarted, check_solver, eigen_metrics
from equidyn.probes._filter_space import (
    convolutions,
    current_filters,
    filter_view,
    is_transposed,
    origin,
    unit,
)
from equidyn.probes._kinks import warn_about_kinks
from equidyn.probes._metrics import Metrics
from equidyn.probes._modules import LayerTypes, check_layer_types, has_action, own_types, typed_layers
from equidyn.probes._shares import Shares
from equidyn.symmetry import (
    Declared,
    FilterSplit,
    declared_action,
    declared_group,
    default_group,
    named_group,
)

_PARTS = ("equivariant", "breaking")
_GROUPS = 4  # of batches, in the jackknife of the eigenvectors: each costs a solve


@dataclass(frozen=True)
class SymmetrySplit(WarmStarted):
    """Curvature within each part, and how much lies in the complement (Nordenfors, Ohlsson and Flinth 2023).

    The space is that of `FilterSpectrum`, and the group is the part of the layers' own that keeps the grid.
    `split/weight_share`, `gradient_share`, `noise_share` and `eigenvector_share` are shares of the squared
    norm; `split/dimension_share` is that of a random vector. `split/equivariant_max`, `equivariant_min`,
    `breaking_max` and `breaking_min` are the outermost eigenvalues of the Hessian within a part.
    `split/coupling` is the fraction of H v, by norm, that leaves the subspace, for its top eigenvector v.

    Args:
        k: The number of the whole Hessian's top eigenvectors whose share is given.
        curvature: Without it there are no eigenvalues or eigenvectors, and the cost is two gradients.
        layers: Also give the shares within each layer, as `split/<layer>/...`.
        layer_curvature: Also give the four eigenvalues of each layer's own block of the Hessian.
        scaled: As in `FilterSpectrum`. The metrics are then `split_scaled/...`.
        finite_difference: Take Hessian products by differences of gradients; see `equidyn.Hessian`.
        types: For convolutions that carry none, `(in_type, out_type)` by module name or glob.
        group: By default that of the field types, or else the rotations of the grid.
    """

    k: int = 5
    tol: float = 1e-2
    _: KW_ONLY
    max_matvecs: int | None = None
    curvature: bool = True
    layers: bool = True
    layer_curvature: bool = False
    scaled: bool = False
    finite_difference: bool = False
    types: LayerTypes | None = None
    group: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_solver(self.k, self.tol, self.max_matvecs, self.seed)
        if self.types is not None:
            check_layer_types("types", self.types)
        if self.group is not None:
            named_group(self.group)

    def check(self, model: nn.Module) -> None:
        """Raise InputError now if a convolution of `model` has no declared action."""
        self._declared(model, list(convolutions(model)))

    def __call__(self, objective: Objective) -> Metrics:
        with objective.measuring():
            filters = current_filters(objective)
            splits = self._splits(objective.model, filters)
            leaves: dict[str, nn.Parameter] = {}
            weights, changes = [], {}
            for i, (name, filter) in enumerate(filters.items()):
                scale, parts = unit(filter, self.scaled), splits[name].parts(filter)
                weights += [part / (scale or 1) for part in parts]
                own = {
                    f"{i}.{kind}": origin(len(part), filter) for kind, part in zip(_PARTS, parts, strict=True)
                }
                leaves |= own
                changes[name] = partial(_change, splits[name], scale, *own.values())
            shares = Shares([len(part) for part in weights], list(filters) if self.layers else [])
            metrics = shares.of_dimensions() | shares.of_vectors("weight_share", torch.cat(weights)[:, None])
            with filter_view(objective, changes, leaves) as view:
                metrics |= shares.of_gradients(view)
                metrics |= self._curvature(view, leaves, list(filters), shares)
        area = "split_scaled" if self.scaled else "split"
        return {f"{area}/{name}": value for name, value in metrics.items()}

    def _declared(self, model: nn.Module, names: Sequence[str]) -> dict[str, Sequence[Declared]]:
        layers, given = convolutions(model), typed_layers(model, self.types) if self.types else {}
        declared = {}
        for name in names:
            if name not in given and not has_action(layers[name]):
                raise InputError(
                    "The split needs a group action on every layer's channels, and a plain network has one "
                    "only if it starts equivariant. Train cnn or deformable with model.init=equivariant, or "
                    "use FilterSpectrum."
                )
            types = given.get(name) or own_types(layers[name])
            if types is None or any(isinstance(one, str) and one == "invariant" for one in types):
                raise InputError(
                    f"The split needs a group action on the channels of the layer {name!r}. If the network "
                    f"started equivariant, declare it, as in types={{{name!r}: ('scalar', 'regular')}}."
                )
            declared[name] = types
        return declared

    def _splits(self, model: nn.Module, filters: Mapping[str, Tensor]) -> dict[str, FilterSplit]:
        layers, declared = convolutions(model), self._declared(model, list(filters))
        every = [one for types in declared.values() for one in types]
        shared = named_group(self.group) if self.group else declared_group(every)
        splits = {}
        for name, filter in filters.items():
            if filter.is_complex():
                raise InputError(
                    f"The layer {name!r} has a complex filter, and the split is of real ones. Use "
                    "FilterSpectrum, or leave the layer out with objective.restricted."
                )
            group = shared or default_group(filter.ndim - 2)
            types = declared[name][:: -1 if is_transposed(layers[name]) else 1]
            source, target = (declared_action(one, group) for one in types)
            try:
                splits[name] = FilterSplit(filter, source, target, group, getattr(layers[name], "groups", 1))
            except InputError as error:
                raise InputError(f"In the layer {name!r}: {error}") from None
        return splits

    def _curvature(
        self, view: Objective, leaves: Mapping[str, Tensor], layers: Sequence[str], shares: Shares
    ) -> Metrics:
        blocks = {"": "*"} if self.curvature else {}
        if self.layer_curvature:
            blocks |= {f"{name}/": str(i) for i, name in enumerate(layers)}
        metrics: Metrics = {}
        matvecs = 0
        solve = partial(self._solve, tol=self.tol, max_matvecs=self.max_matvecs, seed=self.seed)
        hessian = partial(Hessian, finite_difference=self.finite_difference)
        if blocks:
            warn_about_kinks(view)
        for prefix, index in blocks.items():
            for kind in _PARTS:
                part = view.restricted(f"{index}.{kind}")
                for end in ("max", "min"):
                    name = f"{prefix}{kind}_{end}"
                    if not len(part.point()):  # as the complement is for 1x1 filters between scalars
                        metrics[name] = None
                        continue
                    pairs = solve(name, hessian(part), 1, bottom=end == "min")
                    metrics |= eigen_metrics(pairs, [name], part) | {
                        f"{name}_converged": int(pairs.converged)
                    }
                    matvecs += pairs.matvecs
                    if name == "equivariant_max":
                        metrics["coupling"] = _coupling(hessian(view), leaves, pairs.vectors[:, 0])
                        metrics["coupling_converged"] = int(pairs.converged)
                        matvecs += 1
        if self.curvature:
            top = solve("whole", hessian(view), self.k)
            matvecs += top.matvecs

            def left_out() -> Iterator[tuple[float, Tensor]]:
                nonlocal matvecs
                for weight, others in self._without_each_group(view, top):
                    matvecs += others.matvecs
                    if not others.converged:
                        return
                    yield weight, others.vectors

            found = shares.of_eigenvectors(top.vectors, left_out(), math.sqrt(1 - view.sampled_fraction))
            names = [name for name in found if not name.endswith("_stderr")]
            metrics |= found | {f"{name}_converged": int(top.converged) for name in names}
        return metrics | {"matvecs": matvecs}

    def _without_each_group(self, view: Objective, top: Eigenpairs) -> Iterator[tuple[float, Eigenpairs]]:
        """A group's weight, and the others' eigenpairs. No first-order formula would be cheaper."""
        batches = range(len(view.batches))
        count = min(len(batches), _GROUPS) if len(batches) > 2 and top.converged else 0
        for group in range(count):
            hessian = Hessian(
                view.on_batches(i for i in batches if i % count != group), self.finite_difference
            )
            pairs = top_eigenpairs(
                hessian,
                self.k,
                self.tol,
                max_matvecs=self.max_matvecs,
                seed=self.seed,
                start=top.next_start(),
            )
            yield sum(view.weights[group::count]), pairs


def _change(split: FilterSplit, scale: float, equivariant: Tensor, breaking: Tensor) -> Tensor:
    return scale * split.filter(equivariant, breaking)


def _coupling(hessian: Hessian, leaves: Mapping[str, Tensor], vector: Tensor) -> float | None:
    inside = torch.cat(
        [
            torch.full_like(leaf, name.endswith("equivariant"), dtype=torch.bool)
            for name, leaf in leaves.items()
        ]
    )
    image = hessian @ vector.new_zeros(len(inside)).masked_scatter(inside, vector)
    return length(image[~inside]) / length(image) if image.any() else None
