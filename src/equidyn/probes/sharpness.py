"""How much the loss changes near the current weights: sharpness, and slices of the loss landscape."""

import itertools
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from equidyn.curvature import Hessian
from equidyn.errors import InputError, check_choice, check_integer, check_number
from equidyn.linalg import inner, length
from equidyn.nulls import explained
from equidyn.objective import NonFiniteLoss, Objective, as_real, standard_error, world_size
from equidyn.probes._ascent import cold_peak, unit, warm_peak
from equidyn.probes.eigen import WarmStarted, check_solver, lanczos_memory
from equidyn.probes.filter_space import Traced, builds_its_filter, convolutions, filter_view, trace_filters
from equidyn.probes.kinks import warn_about_kinks
from equidyn.probes.protocol import MemoryUse, Metrics, Pass, Probe, divisible
from equidyn.probes.uncertainty import (
    degrees_of_freedom,
    log_stderr,
    mean_stderr,
    normal_stderr,
    refuse_infinite,
    too_few,
)
from equidyn.seeds import private_generator

_KINDS = ("random", "worst", "adaptive")


@dataclass(frozen=True)
class Sharpness:
    """Three kinds of sharpness of the loss L at the weights w.

    - `sharpness/random`: the mean of |L(w + t d) - L(w)| over `directions` random unit vectors d and t
      in `distances` (Zhao et al. 2024), with its `_stderr` over directions. `paired` averages the loss
      at +d and -d first, which cancels the gradient's part. Every call uses the same directions.
    - `sharpness/worst`: the largest L(w + e) - L(w) with ||e|| <= `radius` (Foret et al. 2021).
    - `sharpness/adaptive`: the same with ||e / |w||| <= `adaptive_radius` (Kwon et al. 2021).

    The last two come from projected ascent, so they are lower bounds. It takes `ascent_steps` steps
    from the gradient's direction, and as many again from the point opposite the best one. Their
    `_stderr` is over data, at the point that was found.

    Args:
        kinds: Which of `"random"`, `"worst"` and `"adaptive"` to measure.
        warm_start: After the first measurement, the ascents for `sharpness/worst` start from its last
            maximiser, and stop once they have settled. `ascent_steps` is then their limit.
        worst_only_between: Measure the other kinds only the first time, and in `finish`, which a monitor
            calls at the last step.

    Examples:
        >>> import torch
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> batches = [torch.tensor([[3.0, 0.0], [0.0, 1.0]])]
        >>> objective = Objective(model, lambda model, x: model(x).square().mean(), batches)
        >>> _ = torch.nn.init.zeros_(model.weight)
        >>> round(Sharpness(radius=0.1)(objective)["sharpness/worst"], 4)  # 9 * 0.1^2 / 2
        0.045
    """

    directions: int = 5
    distances: Sequence[float] = (0.1, 0.4, 0.7, 1.0)
    paired: bool = False
    radius: float = 0.05
    adaptive_radius: float = 0.5
    ascent_steps: int = 10
    seed: int = 0
    kinds: Sequence[str] = _KINDS
    warm_start: bool = False
    worst_only_between: bool = False
    _state: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_integer("directions", self.directions, most=10_000)
        check_integer("ascent_steps", self.ascent_steps, most=10_000)
        check_integer("seed", self.seed, least=0)
        check_number("radius", self.radius)
        check_number("adaptive_radius", self.adaptive_radius)
        if not isinstance(self.distances, Sequence) or not self.distances:
            raise InputError(f"distances is {self.distances!r}. Set it to a list such as [0.1, 0.4].")
        check_integer("The number of distances", len(self.distances), most=1000)
        for distance in self.distances:
            check_number("A distance", distance)
        if not isinstance(self.kinds, Sequence) or isinstance(self.kinds, str) or not self.kinds:
            raise InputError(f"kinds is {self.kinds!r}. Set it to a list such as ['worst'].")
        for kind in self.kinds:
            check_choice("kind", kind, _KINDS)
        for name in ("warm_start", "worst_only_between"):
            if not isinstance(value := getattr(self, name), bool):
                raise InputError(f"{name} is {value!r}. Set it to true or false.")

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        return MemoryUse("gradient")

    def state_dict(self) -> dict[str, Any]:
        """The last maximiser, and the kinds that the last measurement left to `finish`."""
        return dict(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state_dict()`."""
        self._state.clear()
        self._state.update(state)

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        if objective.step == 0:  # another run
            self._state.clear()
        is_between = self.worst_only_between and "owed" in self._state
        kinds = [kind for kind in self.kinds if kind == "worst" or not is_between]
        metrics = self._measure(objective, kinds)
        if self.worst_only_between:
            self._state["owed"] = [kind for kind in self.kinds if kind not in kinds]
        return metrics

    @property
    def finish(self) -> Probe:
        """Measures the kinds that the last call left out. It exists only with `worst_only_between`."""
        if not self.worst_only_between:  # a budget plans otherwise for a probe that has it
            raise AttributeError("Only Sharpness(worst_only_between=True) leaves anything to finish.")
        return self._measure_owed

    def _measure_owed(self, objective: Objective) -> Metrics:
        if not (owed := self._state.get("owed")):
            return {}
        self._state["owed"] = []
        return self._measure(objective, owed)

    def _measure(self, objective: Objective, kinds: Sequence[str]) -> Metrics:
        metrics: Metrics = {}
        with objective.measuring():
            weights, merged = objective.point(), objective.merged()
            start = self._state.get("maximiser") if self.warm_start else None
            if start is not None and len(start) != len(weights):
                start = None
            before, directions = cache(objective.batch_losses), self._directions(weights)
            if "adaptive" in kinds or ("worst" in kinds and start is None):
                base, gradient = merged.loss_and_gradient()
            else:
                base = objective.mean(before())
            if "random" in kinds:
                changes = [self._mean_change(merged, next(directions), base) for _ in range(self.directions)]
                mean, count = statistics.fmean(changes), len(changes)
                metrics["sharpness/random"] = mean
                metrics["sharpness/random_stderr"] = (
                    log_stderr(mean, statistics.stdev(changes) / count**0.5, count - 1) if count > 1 else None
                )
            # The nudge is the draw after the random directions, whether or not those are measured.
            skipped = 0 if "random" in kinds else self.directions
            nudge = cache(lambda: next(itertools.islice(directions, skipped, None)))
            for kind in (kind for kind in ("worst", "adaptive") if kind in kinds):
                is_worst, losses = kind == "worst", before()
                axes = (
                    torch.full_like(weights, self.radius)
                    if is_worst
                    else self.adaptive_radius * weights.abs()
                )
                if is_worst and start is not None:
                    peak = warm_peak(merged, axes, self.ascent_steps, start.to(weights), base)
                else:
                    peak = cold_peak(merged, axes, self.ascent_steps, gradient, nudge())
                if is_worst and self.warm_start:
                    self._state["maximiser"] = peak.point.cpu()
                with objective.displaced(axes * peak.point):
                    rises = [b - a for a, b in zip(losses, objective.batch_losses(), strict=True)]
                metrics[f"sharpness/{kind}"] = max(peak.loss - base, 0.0)
                metrics[f"sharpness/{kind}_stderr"] = mean_stderr(objective, rises)
        return explained(metrics, {"*/random_stderr": too_few(2, "directions"), "*_stderr": too_few(2)})

    def _directions(self, like: Tensor) -> Iterator[Tensor]:
        """Unit vectors, drawn in one dtype on one device, so that a seed means the same ones everywhere."""
        generator = private_generator(self.seed, "sharpness")
        while True:
            yield unit(
                torch.randn(len(like), generator=generator, dtype=torch.float32, device="cpu").to(like)
            )

    def _mean_change(self, objective: Objective, direction: Tensor, base: float) -> float:
        def loss_at(t: float) -> float:
            with objective.displaced(t * direction):
                return objective.loss()

        losses = [(loss_at(t) + loss_at(-t)) / 2 if self.paired else loss_at(t) for t in self.distances]
        return statistics.fmean(abs(loss - base) for loss in losses)


@dataclass(frozen=True)
class BatchSharpness:
    """`sharpness/batch`: the mean of g^T H g / g^T g, for each minibatch's own gradient g and Hessian H.

    Under SGD it is this that settles at 2 / lr (Andreyev and Beneventano, arXiv 2412.20553). It grows as the
    minibatch shrinks, so it must be taken at the optimiser's batch size. Batches of another size than the
    first, or that fill no minibatch, are left out, and so is a minibatch whose gradient is zero. Also gives
    `sharpness/batch_stderr`, over minibatches, and `sharpness/batch_size`.

    Args:
        batch_size: The examples in a minibatch, which is made of consecutive measuring batches. By default
            it is `objective.accumulate` of them.
        finite_difference: Take Hessian-vector products by differences of gradients; see `equidyn.Hessian`.
    """

    batch_size: int | None = None
    finite_difference: bool = False
    of_training_batches = True

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            check_integer("batch_size", self.batch_size)

    def at_optimizer_batch(self, examples: int) -> "BatchSharpness":
        """A copy whose minibatches have so many examples."""
        return replace(self, batch_size=examples)

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        return MemoryUse("gradient" if self.finite_difference else "hessian")

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        minibatches = self._minibatches(objective)

        def along_gradient(indices: list[int]) -> float | None:
            view = objective.on_batches(indices)
            gradient = view.loss_and_gradient()[1]
            if not gradient.any():
                return None
            gradient /= gradient.abs().max()  # or its square may underflow
            curved = Hessian(view, self.finite_difference) @ gradient
            return inner(gradient[None], curved).item() / length(gradient) ** 2

        with objective.measuring():
            warn_about_kinks(objective)
            found = list(zip(minibatches, objective.divide(along_gradient, minibatches), strict=True))
        values = [value for _, value in found if value is not None]
        weights = [sum(objective.weights[i] for i in own) for own, value in found if value is not None]
        refuse_infinite(torch.tensor(values, dtype=torch.float64, device="cpu"))
        shares = [weight / sum(weights) for weight in weights]
        freedom = degrees_of_freedom(shares or [1])
        metrics = {
            "sharpness/batch": sum(s * v for s, v in zip(shares, values, strict=True)) if values else None,
            "sharpness/batch_stderr": normal_stderr(standard_error(shares, values), freedom),
            "sharpness/batch_size": sum(objective.sizes[i] for i in minibatches[0]),
        }
        few = too_few(2, "minibatches whose gradient is not 0")
        return explained(metrics, {"*_stderr": few, "*/batch": "Every minibatch's gradient is 0."})

    def _minibatches(self, objective: Objective) -> list[list[int]]:
        size, each = objective.sizes[0], objective.accumulate
        full = [i for i, own in enumerate(objective.sizes) if own == size]
        if self.batch_size is not None:
            each, rest = divmod(self.batch_size, size)
            if rest:
                raise InputError(
                    f"Measuring batches of {size} examples do not add up to batch_size={self.batch_size}. "
                    "Measure with batches whose size divides it."
                )
        elif (ranks := world_size()) > 1:
            warnings.warn(
                f"BatchSharpness takes minibatches of {size * each}, one rank's part of a step. If all "
                f"{ranks} ranks train one model, pass batch_size={size * each * ranks}, the optimiser's.",
                stacklevel=1,
            )
        check_integer("accumulate", each)
        if each > len(full):
            raise InputError(
                f"One optimiser step takes {each} batches of {size}, and the measuring set has {len(full)}. "
                f"Give it at least {each}, and {2 * each} for a standard error."
            )
        return [full[start : start + each] for start in range(0, len(full) - each + 1, each)]


@dataclass(frozen=True)
class LossLandscape(WarmStarted):
    """L(w + s d), or L(w + s d + t e), for s and t in `linspace(-radius, radius, points)`.

    The metrics are `landscape/<kind>_<i>` or `landscape/<kind>_<i>_<j>`, counted from 0, and
    `landscape/<kind>_radius`. The kind is `directions`, with `2d` appended for a plane. A loss that is not
    finite is None.

    Args:
        directions: `"filter"` takes random directions in which each filter, a slice along the first axis of
            a parameter, has the norm of the weights' own; biases and other 1D parameters stay put (Li et al.
            2018). A layer with `dense_filter()`, or an escnn convolution, is moved in its dense filter, so
            the parametrisation does not matter. Every call scales the same draw. `"eigenvector"` takes the
            top Hessian eigenvectors, of unit length and pointing uphill, and adds
            `landscape/<kind>_converged`.
        dimensions: 1 for a line, 2 for a plane.
        points: Along each axis; by default 21 for a line and 11 for a plane.
        tol: As for `top_eigenpairs`.
    """

    directions: str = "filter"
    dimensions: int = 1
    points: int | None = None
    radius: float = 1.0
    tol: float = 1e-2
    seed: int = 0
    finite_difference: bool = False

    def __post_init__(self) -> None:
        check_choice("directions", self.directions, ("filter", "eigenvector"))
        check_integer("dimensions", self.dimensions, most=2)
        check_number("radius", self.radius)
        check_solver(self.dimensions, self.tol, None, self.seed)
        if self.points is not None:
            check_integer("points", self.points, least=2, most=(10_000, 1000)[self.dimensions - 1])

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        if self.directions == "filter":
            return MemoryUse("loss", filter_space=True)
        kind: Pass = "gradient" if self.finite_difference else "hessian"
        return lanczos_memory(MemoryUse(kind, filter_space=True), 1)

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        name = f"landscape/{self.directions}2d" if self.dimensions == 2 else f"landscape/{self.directions}"
        metrics: Metrics = {f"{name}_radius": self.radius}
        points = self.points or (21, 11)[self.dimensions - 1]
        with objective.measuring():
            merged = objective.merged()
            if self.directions == "filter":
                objective.loss()  # a loss that is not finite at the centre is an error
                axes, filter_axes = _filter_normalised(objective, self.dimensions, self.seed)
            else:
                hessian = Hessian(objective, self.finite_difference)
                top = self.warm_eigenpairs("top", hessian, self.dimensions, self.tol, seed=self.seed)
                metrics[f"{name}_converged"] = int(top.converged)
                # An eigenvector's sign is arbitrary, and would mirror the slice from one call to the next.
                downhill = inner(top.vectors.T, objective.loss_and_gradient()[1]) < 0
                axes = top.vectors.T * (1 - 2 * downhill[:, None]).to(top.vectors)
                filter_axes = {}
            steps = axes.new_zeros(self.dimensions)
            changes = {layer: partial(_along, steps, rows) for layer, rows in filter_axes.items()}
            with filter_view(merged, changes) if changes else nullcontext(merged) as view:
                for place in itertools.product(range(points), repeat=self.dimensions):
                    steps.copy_(axes.new_tensor([self.radius * (2 * i / (points - 1) - 1) for i in place]))
                    metrics["_".join([name, *map(str, place)])] = _loss_at(view, _along(steps, axes))
        return explained(metrics, "The loss is not finite there.")


def _filter_normalised(objective: Objective, dimensions: int, seed: int) -> tuple[Tensor, dict[str, Tensor]]:
    """The directions as rows: in the flat vector, and in the dense filter of each layer that builds one."""
    layers = {
        name: layer for name, layer in convolutions(objective.model).items() if builds_its_filter(layer)
    }
    traced = trace_filters(objective, layers) if layers else Traced()
    # escnn's other layers keep all their weights in one vector, which then counts as one filter.
    flat = {getattr(m, "weights", None) for m in objective.model.modules() if hasattr(m, "expand_parameters")}
    parameters = objective.parameters
    moved = {p for p in parameters if p.ndim > 1 or p in flat} - traced.sources
    if not moved and not traced.filters:
        raise InputError("Only parameters with 2 or more axes have filters. Use directions='eigenvector'.")
    generator = private_generator(seed, "landscape")

    def draw(weights: Tensor) -> Tensor:
        filters = as_real(torch.atleast_2d(weights.detach())).flatten(1)
        # Drawn in one dtype on one device, so that a seed means the same direction everywhere.
        noise = torch.randn(filters.shape, generator=generator, dtype=torch.float32, device="cpu").to(filters)
        return (torch.nn.functional.normalize(noise, dim=1) * filters.norm(dim=1, keepdim=True)).flatten()

    def zeros(weights: Tensor) -> Tensor:
        return torch.zeros_like(as_real(weights)).flatten()

    rows, filter_rows = [], defaultdict(list)
    for _ in range(dimensions):
        for name, filter in traced.filters.items():
            filter_rows[name].append(draw(filter))
        rows.append(torch.cat([draw(p) if p in moved else zeros(p) for p in parameters]))
    return torch.stack(rows), {name: torch.stack(own) for name, own in filter_rows.items()}


def _along(steps: Tensor, rows: Tensor) -> Tensor:
    return steps.to(rows) @ rows


def _loss_at(objective: Objective, delta: Tensor) -> float | None:
    with objective.displaced(delta):
        try:
            return objective.loss()
        except NonFiniteLoss:
            return None
