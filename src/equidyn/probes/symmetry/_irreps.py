"""Which symmetry breaks: weights, gradient and curvature by irreducible representation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from equidyn.curvature import Hessian
from equidyn.errors import InputError, check_number
from equidyn.linalg import to_host, top_eigenpairs
from equidyn.linalg.blocks import BASIS, block_extremes
from equidyn.nulls import explained
from equidyn.objective import Objective
from equidyn.precision import widest_float
from equidyn.probes.eigen import check_solver, eigen_metrics
from equidyn.probes.filter_space import (
    convolutions,
    current_filters,
    filter_unit,
    filter_view,
    zero_parameter,
)
from equidyn.probes.kinks import warn_about_kinks
from equidyn.probes.layers import LayerTypes
from equidyn.probes.protocol import MemoryUse, Metrics, Pass, divisible
from equidyn.probes.symmetry._filter_actions import check_action, filter_types, split_filters
from equidyn.probes.uncertainty import (
    degrees_of_freedom,
    jackknife,
    mean_stderr,
    refuse_infinite,
    student_quantile,
    too_few,
)
from equidyn.symmetry import IrrepSplit, PointGroup, exact_tensor

_MAX_STEPS = 400
_REASONS = {
    "*_share_stderr": too_few(3),
    "*_stderr": too_few(2),
    "*/weight_share": "The filters are 0.",
    "*/gradient_share": "The gradient is 0.",
    "*/subgroup_next_distance": "The whole group survives.",
    "*/coupling": "The Hessian is 0.",
    "*/eig_*": "The filters have too few dimensions in this irrep.",
}


@dataclass(frozen=True)
class IrrepSpectrum:
    """Filter space, split by the real irreducible representations (irreps) of the grid's symmetries.

    It refines `SymmetrySplit`, whose equivariant subspace is the trivial irrep. For the projector P on an
    irrep, named by its Mulliken symbol, `irreps/<irrep>/weight_share` and `gradient_share` are
    ||P x||^2 / ||x||^2, and `eig_1` and `eig_min` are the outermost eigenvalues of the Hessian's block P H P.
    At equivariant weights on whole orbits of data the blocks make up the whole Hessian, and
    `irreps/coupling` is 0.

    `irreps/subgroup/<name>` is 1 for the subgroup that survives and 0 for the others, by their Schoenflies
    symbols. It is the largest one over which averaging moves no layer's filter by more than `subgroup_tol`
    times its norm.

    Args:
        k: The number of top eigenvalues in each irrep, repeated ones as often as they occur. At equivariant
            weights on whole orbits, each occurs d times in an irrep of dimension d.
        tol: The eigenvalues' relative error.
        max_matvecs: The most Lanczos steps in one irrep; by default 400.
        bottom: Also give `eig_min`, which can take more steps.
        curvature: Without it the whole model has no eigenvalues, and the cost is one gradient.
        layers: Also give the shares and the subgroup of each layer, as `irreps/<irrep>/<layer>/...`.
        layer_curvature: Also give the eigenvalues of each layer's own block of the Hessian.
        scaled: As in `FilterSpectrum`. The metrics are then `irreps_scaled/...`.
        subgroup_tol: The relative distance from a subgroup's fixed filters within which it survives.
        finite_difference: Take Hessian-vector products by differences of gradients; see `equidyn.Hessian`.
        types: For convolutions that carry none, `(in_type, out_type)` by module name or glob.
        group: By default that of the field types, or else the rotations of the grid.
        seed: Fixes the solver's random vectors.

    Examples:
        >>> model = nn.Sequential(nn.Conv2d(1, 1, 3, bias=False))
        >>> model[0].weight.data[0, 0] = torch.tensor([[0.0, 0.0, 0.0], [1.0, 0.0, 1.0], [0.0, 0.0, 0.0]])
        >>> objective = Objective(model, lambda model, x: model(x).square().mean(), [torch.ones(1, 1, 3, 3)])
        >>> metrics = IrrepSpectrum(types={"0": ("scalar", "scalar")}, group="d4")(objective)
        >>> round(metrics["irreps/B1/weight_share"], 6), IrrepSpectrum.subgroup(metrics)
        (0.5, 'D2(x)')
    """

    k: int = 1
    tol: float = 1e-2
    _: KW_ONLY
    max_matvecs: int | None = None
    bottom: bool = True
    curvature: bool = True
    layers: bool = True
    layer_curvature: bool = False
    scaled: bool = False
    subgroup_tol: float = 1e-3
    finite_difference: bool = False
    types: LayerTypes | None = None
    group: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_solver(self.k, self.tol, self.max_matvecs, self.seed)
        check_number("subgroup_tol", self.subgroup_tol, below=1)
        check_action(self.types, self.group)

    @staticmethod
    def subgroup(metrics: Mapping[str, float | None], layer: str | None = None) -> str:
        """The name of the subgroup that survives in the whole model, or in one layer.

        Args:
            metrics: Those of one measurement, by name.
            layer: The name of a convolution.
        """
        scope = "subgroup" if layer is None else f"subgroup/{layer}"
        areas = (f"irreps/{scope}", f"irreps_scaled/{scope}")
        flagged = (name.rpartition("/") for name, value in metrics.items() if value == 1)
        if len(names := {name for area, _, name in flagged if area in areas}) != 1:
            raise InputError(
                f"{len(names)} of the metrics {areas[0]}/<name> are 1. Pass those of one measurement by "
                "IrrepSpectrum, and only a layer that it measured."
            )
        return names.pop()

    def check_model(self, model: nn.Module) -> None:
        """Raise InputError now if a convolution of `model` has no declared action."""
        filter_types(model, list(convolutions(model)), self.types)

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        vectors = 16  # the filters, their coordinates and index tables, and the vectors of one product
        if not (self.curvature or self.layer_curvature):
            return MemoryUse("gradient", vectors, basis=(0, batches), filter_space=True)
        basis = BASIS if self.k == 1 else (max(3 * self.k + 5, BASIS[0]), 3 * self.k + 65)
        costliest: Pass = "gradient" if self.finite_difference else "hessian"
        return MemoryUse(costliest, vectors + self.k, basis=basis, filter_space=True)

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        with objective.measuring():
            filters = current_filters(objective)
            splits = split_filters(IrrepSplit, objective.model, filters, self.types, self.group)
            group, *others = {split.group for split in splits.values()}
            if others:
                raise InputError(
                    "The model has both 2D and 3D convolutions, and irreps are those of one group. Measure "
                    "one kind, with objective.restricted."
                )
            irreps = [irrep.name for irrep in group.irreps]
            scopes = ["", *(f"{name}/" for name in filters if self.layers)]
            units = {name: filter_unit(filter, self.scaled) for name, filter in filters.items()}
            # Tables have a row for each irrep and a column for each layer, and flat vectors go row by row.
            sizes = exact_tensor([split.sizes for split in splits.values()]).T
            weights = [splits[name].parts(filter / (units[name] or 1)) for name, filter in filters.items()]
            parts = list(chain.from_iterable(zip(*weights, strict=True)))
            leaves = {
                f"{i // len(filters)}.{i % len(filters)}": zero_parameter(len(part), part)
                for i, part in enumerate(parts)
            }
            changes = {
                name: partial(_change, splits[name], units[name], list(leaves.values())[i :: len(filters)])
                for i, name in enumerate(filters)
            }
            named = partial(_named, irreps, scopes)
            metrics = named("dimension_share", _shares(sizes))
            metrics |= named("weight_share", _shares(_squares(torch.cat(parts), sizes)))
            with filter_view(objective, changes, leaves) as view:
                shares, stderrs = _gradient_shares(view, sizes)
                metrics |= named("gradient_share", shares) | named("gradient_share_stderr", stderrs)
                metrics |= self._curvature(view, irreps, list(filters), sizes)
            distances = torch.stack([splits[name].distances(filter) for name, filter in filters.items()])
        for scope, own in zip(scopes, [distances.amax(0), *distances], strict=False):
            metrics |= self._subgroup(group, scope, own.tolist())
        metrics["subgroup_tol"] = self.subgroup_tol
        prefix = "irreps_scaled" if self.scaled else "irreps"
        return explained({f"{prefix}/{name}": value for name, value in metrics.items()}, _REASONS)

    def _subgroup(self, group: PointGroup, scope: str, distances: Sequence[float]) -> Metrics:
        """The elements that are within a tolerance need not form a group, so whole subgroups are tested."""
        candidates = [(len(one.elements), d, one) for one, d in zip(group.subgroups, distances, strict=True)]
        within = (candidate for candidate in candidates if candidate[1] <= self.subgroup_tol)
        order, distance, survivor = max(within, key=lambda candidate: (candidate[0], -candidate[1]))
        return {
            f"{scope}subgroup_order": order,
            f"{scope}subgroup_distance": distance,
            f"{scope}subgroup_next_distance": min(
                (d for size, d, _ in candidates if size > order), default=None
            ),
            **{f"subgroup/{scope}{one.name}": int(one is survivor) for one in group.subgroups},
        }

    def _curvature(
        self, view: Objective, irreps: Sequence[str], layers: Sequence[str], sizes: Tensor
    ) -> Metrics:
        blocks = [("", "*", sizes.sum(1))] if self.curvature else []
        if self.layer_curvature:
            blocks += [(f"{name}/", str(i), sizes[:, i]) for i, name in enumerate(layers)]
        if blocks:
            warn_about_kinks(view)
        metrics: Metrics = {}
        matvecs = 0
        for scope, column, own in blocks:
            found, products = self._eigenvalues(view, irreps, scope, column, own.long().tolist())
            metrics |= found
            matvecs += products
        return metrics | {"matvecs": matvecs}

    def _eigenvalues(
        self, view: Objective, irreps: Sequence[str], scope: str, column: str, sizes: Sequence[int]
    ) -> tuple[Metrics, int]:
        """Those of each irrep in the layers that the glob `column` names, and the products that they took."""
        hessian = Hessian(view.restricted(f"*.{column}"), self.finite_difference)
        steps = self.max_matvecs or _MAX_STEPS
        extremes, matvecs = block_extremes(hessian, sizes, self.tol, steps, self.bottom, self.seed)
        metrics: Metrics = {}
        for row, (irrep, size, pairs) in enumerate(zip(irreps, sizes, extremes, strict=True)):
            top = [f"{irrep}/{scope}eig_{i + 1}" for i in range(self.k)]
            ends = [top[0], f"{irrep}/{scope}eig_min"] if self.bottom else top[:1]
            metrics |= dict.fromkeys([*top, *ends])
            if (count := min(self.k, size)) > 1:  # one chain sees one copy of a repeated eigenvalue
                block = Hessian(view.restricted(f"{row}.{column}"), self.finite_difference)
                solve = partial(top_eigenpairs, max_matvecs=self.max_matvecs, seed=self.seed)
                leading = solve(block, count, self.tol, start=pairs[0].vector)
                metrics |= eigen_metrics(leading, top[:count], view)
                metrics |= {f"{name}_converged": int(leading.converged) for name in top[:count]}
                matvecs += leading.matvecs
            for name, pair in zip(ends, pairs, strict=False):
                metrics |= {
                    name: pair.value,
                    f"{name}_residual": pair.residual,
                    f"{name}_stderr": mean_stderr(view, pair.batch_values),
                    f"{name}_leakage": pair.leakage,
                    f"{name}_converged": int(pair.converged),
                }
        every = list(chain.from_iterable(extremes))
        largest = max(math.hypot(pair.value, pair.residual, pair.leakage) for pair in every)
        metrics[f"{scope}coupling"] = max(pair.leakage for pair in every) / largest if largest else None
        metrics[f"{scope}coupling_converged"] = int(all(pair.converged for pair in every))
        return metrics, matvecs


def _change(split: IrrepSplit, unit: float, parts: Sequence[Tensor]) -> Tensor:
    return unit * split.filter(*parts)


def _squares(vector: Tensor, sizes: Tensor) -> Tensor:
    """The squared norm of each part of a flat vector, as a table like `sizes`."""
    parts = vector.to(widest_float(vector.device)).square().split(sizes.flatten().long().tolist())
    return to_host([torch.stack([part.sum() for part in parts])])[0].view(sizes.shape)


def _with_whole(table: Tensor) -> Tensor:
    """From `[irreps, layers, ...]`, a first column for all layers together and then the others."""
    return torch.cat([table.sum(1, keepdim=True), table], dim=1)


def _shares(squares: Tensor) -> Tensor:
    squares = _with_whole(squares)
    return squares / squares.sum(0)


def _gradient_shares(view: Objective, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The shares of the measuring set's gradient, and their `_stderr` by the jackknife over batches."""
    gradient_of, mean = view.cached_gradients(), torch.zeros_like(view.point())

    def add(index: int) -> None:
        mean.add_(gradient_of(index), alpha=view.weights[index])

    def without(index: int) -> Tensor:
        weight = view.weights[index]
        return _squares(mean.sub(gradient_of(index), alpha=weight), sizes) / (1 - weight) ** 2

    view.divide(add, sums=[mean])
    squares = _squares(mean, sizes)
    refuse_infinite(squares)
    shares = _shares(squares)
    if len(view.batches) < 3:
        return shares, torch.full_like(shares, math.nan)
    left_out = _with_whole(torch.stack(view.divide(without), dim=2))
    # A ratio's error is that of `part - share * total`, which stays finite if a total nears 0.
    linearised = (left_out - shares[..., None] * left_out.sum(0)).flatten(0, 1)
    errors = exact_tensor([jackknife(row) for row in linearised]).view(shares.shape)
    widening = math.sqrt(1 - view.sampled_fraction) * student_quantile(degrees_of_freedom(view.weights)) / 2
    return shares, widening * errors / _with_whole(squares).sum(0)


def _named(irreps: Sequence[str], scopes: Sequence[str], name: str, table: Tensor) -> Metrics:
    return {
        f"{irrep}/{scope}{name}": value if math.isfinite(value) else None
        for irrep, row in zip(irreps, table.tolist(), strict=True)
        for scope, value in zip(scopes, row, strict=False)
    }
