"""Curvature in filter space: as a whole, and split into the equivariant subspace and its complement."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from equidyn.curvature import Hessian
from equidyn.linalg import Eigenpairs, length, top_eigenpairs
from equidyn.nulls import explained
from equidyn.objective import Objective, standard_error
from equidyn.probes.curvature import HessianSpectrum
from equidyn.probes.eigen import WarmStarted, check_solver, eigen_metrics, lanczos_memory
from equidyn.probes.filter_space import (
    convolutions,
    current_filters,
    filter_unit,
    filter_view,
    in_filters,
    zero_parameter,
)
from equidyn.probes.kinks import warn_about_kinks
from equidyn.probes.layers import LayerTypes
from equidyn.probes.noise import noise_terms
from equidyn.probes.protocol import MemoryUse, Metrics, divisible
from equidyn.probes.symmetry._filter_actions import check_action, filter_types, split_filters
from equidyn.probes.uncertainty import (
    degrees_of_freedom,
    jackknife,
    logit_stderr,
    refuse_infinite,
    sqrt_stderr,
    student_quantile,
    too_few,
)
from equidyn.symmetry import (
    FilterSplit,
)


@dataclass(frozen=True, kw_only=True)
class FilterSpectrum(HessianSpectrum):
    """`HessianSpectrum` by the dense filters that reach the convolutions, as `filter/eig_1` and so on.

    That takes in the directions that a strict model cannot move in, and no longer depends on how a layer
    parametrises its filter. Biases, norms, other layers and a penalty on the parameters are held fixed.

    Args:
        scaled: Measure each layer's filter in units of its own norm, as `filter_scaled/eig_1` and so on.
    """

    scaled: bool = False

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        return replace(super().memory_use(batches), filter_space=True)

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        with objective.measuring(), in_filters(objective, self.scaled) as view:
            return super().__call__(view)

    @property
    def metric_prefix(self) -> str:
        """What the metrics' names start with, such as `filter`."""
        start = "filter_scaled" if self.scaled else "filter"
        return self.name or f"{start}_{super().metric_prefix}".replace("_hessian", "", 1)


_PARTS = ("equivariant", "breaking")
_JACKKNIFE_GROUPS = 4  # of batches, in the jackknife of the eigenvectors: each costs a solve


@dataclass(frozen=True)
class _Shares:
    """For flat vectors that hold each layer's equivariant part and then its breaking part, of these `sizes`.

    Each share is given for the whole, and within each of `layers`, which names all of them or none.
    """

    sizes: Sequence[int]
    layers: Sequence[str]

    def dimension_shares(self) -> Metrics:
        return self._named("dimension_share", self._shares(torch.tensor(self.sizes, device="cpu").double()))

    def vector_shares(self, name: str, vectors: Tensor) -> Metrics:
        """Of the columns together. For orthonormal ones it depends only on the space that they span."""
        return self._named(name, self._shares(self._squares(vectors)))

    def gradient_shares(self, objective: Objective) -> Metrics:
        """Of the measuring set's gradient, of the true gradient and of the noise; see `GradientNoise`."""
        squares = self._squares(objective.loss_and_gradient()[1])
        refuse_infinite(squares)
        unknown = squares.new_full((2, len(squares), 3), math.nan)
        whole, left_out = unknown[..., 0], None
        if len(objective.batches) > 1:
            whole, left_out = noise_terms(objective, lambda gradient: gradient.split(list(self.sizes)))
        (true, noise), (true_left, noise_left) = whole, unknown if left_out is None else left_out

        squares_left, shrink = true_left, math.sqrt(1 - objective.sampled_fraction)
        if left_out is not None:  # put back the noise that the unbiased estimate took out
            remaining = sum(objective.sizes) - squares.new_tensor(objective.sizes)
            squares_left = true_left + (1 / remaining - 1 / (objective.population or math.inf)) * noise_left
        freedom = degrees_of_freedom(objective.weights)
        signal = self._totals(true)[1]
        signal_errors = shrink * _jackknives(self._totals(true_left)[1])
        is_signal = signal > 2 * _stderrs(sqrt_stderr, signal, signal_errors, freedom)

        measured, measured_errors = self._estimate(squares, squares_left)
        debiased, debiased_errors = self._estimate(true, true_left, is_signal)
        noisy, noisy_errors = self._estimate(noise, noise_left)
        widening = shrink * student_quantile(freedom) / 2
        return (
            self._with_stderr("gradient_share", measured, widening * measured_errors)
            | self._with_stderr("gradient_share_debiased", debiased, widening * debiased_errors)
            | self._with_stderr("noise_share", noisy, _stderrs(logit_stderr, noisy, noisy_errors, freedom))
        )

    def eigenvector_shares(
        self, vectors: Tensor, left_out: Iterable[tuple[float, Tensor]], shrink: float
    ) -> Metrics:
        """`left_out` gives each group of batches' weight, and the vectors without it, for the jackknife.

        If a group is missing, there is no `_stderr`.
        """
        shares = self._shares(self._squares(vectors))
        groups = [(weight, self._shares(self._squares(others))) for weight, others in left_out]
        errors = torch.full_like(shares, math.nan)
        if groups and math.isclose(sum(weights := [weight for weight, _ in groups]), 1):
            # What each group alone would add to the share, if that were a mean over the groups.
            pseudo = torch.stack([(shares - own) * (1 - weight) / weight for weight, own in groups], 1)
            errors = shrink * shares.new_tensor([standard_error(weights, row) for row in pseudo.tolist()])
            # Near either end, the distance from it is the square of the angle to a subspace.
            errors = _stderrs(sqrt_stderr, shares.minimum(1 - shares), errors, degrees_of_freedom(weights))
        return self._with_stderr("eigenvector_share", shares, errors)

    def _estimate(
        self, squares: Tensor, left_out: Tensor, known: Tensor | bool = True
    ) -> tuple[Tensor, Tensor]:
        """A ratio's error is that of `breaking - share * total`, which stays finite if a total nears 0."""
        shares = self._shares(squares).where(torch.as_tensor(known, device="cpu"), math.nan)
        breaking, total = self._totals(left_out)
        return shares, _jackknives(breaking - shares[:, None] * total) / self._totals(squares)[1]

    def _with_stderr(self, name: str, shares: Tensor, stderrs: Tensor) -> Metrics:
        return self._named(name, shares) | self._named(f"{name}_stderr", stderrs)

    def _squares(self, vectors: Tensor) -> Tensor:
        return torch.stack([part.cpu().double().square().sum() for part in vectors.split(list(self.sizes))])

    def _totals(self, squares: Tensor) -> tuple[Tensor, Tensor]:
        """From `[2 * layers, ...]`, the complement's and both parts', for the whole and then each layer."""
        by_layer = squares.unflatten(0, (-1, 2))
        both = torch.cat([by_layer.sum(0, keepdim=True), by_layer[: len(self.layers)]])
        return both[:, 1], both.sum(1)

    def _shares(self, squares: Tensor) -> Tensor:
        breaking, total = self._totals(squares)
        return breaking / total

    def _named(self, name: str, values: Tensor) -> Metrics:
        names = [name, *(f"{layer}/{name}" for layer in self.layers)]
        return {key: v if math.isfinite(v) else None for key, v in zip(names, values.tolist(), strict=True)}


def _stderrs(
    stderr: Callable[[float, float, float], float], values: Tensor, errors: Tensor, freedom: float
) -> Tensor:
    pairs = zip(values.tolist(), errors.tolist(), strict=True)
    return values.new_tensor([stderr(value, error, freedom) for value, error in pairs])


def _jackknives(left_out: Tensor) -> Tensor:
    return left_out.new_tensor([jackknife(row) for row in left_out])


@dataclass(frozen=True)
class SymmetrySplit(WarmStarted):
    """Filter space, split into the equivariant subspace and its symmetry-breaking complement.

    It gives the curvature within each part, and the shares of the complement (Nordenfors, Ohlsson and Flinth
    2023).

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
        finite_difference: Take Hessian-vector products by differences of gradients; see `equidyn.Hessian`.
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
        check_action(self.types, self.group)

    def check(self, model: nn.Module) -> None:
        """Raise InputError now if a convolution of `model` has no declared action."""
        filter_types(model, list(convolutions(model)), self.types)

    def check_model(self, model: nn.Module) -> None:
        """`check`, under its name in the probe protocol."""
        self.check(model)

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        is_exact = (self.curvature or self.layer_curvature) and not self.finite_difference
        return lanczos_memory(MemoryUse("hessian" if is_exact else "gradient", filter_space=True), self.k)

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        with objective.measuring():
            filters = current_filters(objective)
            splits = split_filters(FilterSplit, objective.model, filters, self.types, self.group)
            leaves: dict[str, nn.Parameter] = {}
            weights, changes = [], {}
            for i, (name, filter) in enumerate(filters.items()):
                scale, parts = filter_unit(filter, self.scaled), splits[name].parts(filter)
                weights += [part / (scale or 1) for part in parts]
                own = {
                    f"{i}.{kind}": zero_parameter(len(part), filter)
                    for kind, part in zip(_PARTS, parts, strict=True)
                }
                leaves |= own
                changes[name] = partial(_change, splits[name], scale, *own.values())
            shares = _Shares([len(part) for part in weights], list(filters) if self.layers else [])
            metrics = shares.dimension_shares() | shares.vector_shares(
                "weight_share", torch.cat(weights)[:, None]
            )
            with filter_view(objective, changes, leaves) as view:
                metrics |= shares.gradient_shares(view)
                metrics |= self._curvature(view, leaves, list(filters), shares)
        prefix = "split_scaled" if self.scaled else "split"
        named = {f"{prefix}/{name}": value for name, value in metrics.items()}
        return explained(named, _reasons(len(objective.batches)))

    def _curvature(
        self, view: Objective, leaves: Mapping[str, Tensor], layers: Sequence[str], shares: _Shares
    ) -> Metrics:
        blocks = {"": "*"} if self.curvature else {}
        if self.layer_curvature:
            blocks |= {f"{name}/": str(i) for i, name in enumerate(layers)}
        metrics: Metrics = {}
        matvecs = 0
        solve = partial(self.warm_eigenpairs, tol=self.tol, max_matvecs=self.max_matvecs, seed=self.seed)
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
                    metrics |= eigen_metrics(pairs, [name], part)
                    metrics[f"{name}_converged"] = int(pairs.converged)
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

            found = shares.eigenvector_shares(top.vectors, left_out(), math.sqrt(1 - view.sampled_fraction))
            names = [name for name in found if not name.endswith("_stderr")]
            metrics |= found | {f"{name}_converged": int(top.converged) for name in names}
        return metrics | {"matvecs": matvecs}

    def _without_each_group(self, view: Objective, top: Eigenpairs) -> Iterator[tuple[float, Eigenpairs]]:
        """A group's weight, and the others' eigenpairs. No first-order formula would be cheaper."""
        batches = range(len(view.batches))
        count = min(len(batches), _JACKKNIFE_GROUPS) if len(batches) > 2 and top.converged else 0
        solve = partial(top_eigenpairs, max_matvecs=self.max_matvecs, seed=self.seed)
        for group in range(count):
            others = view.on_batches(i for i in batches if i % count != group)
            hessian = Hessian(others, self.finite_difference)
            yield sum(view.weights[group::count]), solve(hessian, self.k, self.tol, start=top.next_start())


def _reasons(batches: int) -> dict[str, str]:
    """Why a metric of `SymmetrySplit` is None, on so many batches."""
    empty, is_few = "The filters have no such part.", batches < 3
    unresolved = "The true gradient cannot be told from 0 on so few examples."
    return {
        "*/eigenvector_share_stderr": too_few(3) if is_few else "A solve for eigenvectors did not converge.",
        "*_share*_stderr": too_few(3),
        "*_stderr": too_few(2),
        "*/weight_share": "The filters are 0.",
        "*/gradient_share": "The gradient is 0.",
        "*/gradient_share_debiased": "Taking out the noise needs at least 3 batches."
        if is_few
        else unresolved,
        "*/noise_share": "The gradient is the same on all batches."
        if batches > 1
        else "Noise needs 2 batches.",
        "*/eigenvector_share": "The top eigenvectors have no part in this layer.",
        "*/coupling": "The Hessian maps the top equivariant eigenvector to 0.",
        "*_max": empty,
        "*_min": empty,
    }


def _change(split: FilterSplit, scale: float, equivariant: Tensor, breaking: Tensor) -> Tensor:
    return scale * split.filter(equivariant, breaking)


def _coupling(hessian: Hessian, leaves: Mapping[str, Tensor], vector: Tensor) -> float | None:
    masks = [torch.full_like(x, name.endswith("equivariant"), dtype=torch.bool) for name, x in leaves.items()]
    inside = torch.cat(masks)
    image = hessian @ vector.new_zeros(len(inside)).masked_scatter(inside, vector)
    return length(image[~inside]) / length(image) if image.any() else None
