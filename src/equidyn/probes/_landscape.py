"""The loss along a line or over a plane through the current weights."""

import itertools
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from equidyn.curvature import Hessian
from equidyn.errors import InputError, check_choice, check_integer, check_number
from equidyn.linalg import inner
from equidyn.objective import NonFiniteLoss, Objective, as_real
from equidyn.probes._eigen import WarmStarted, check_solver
from equidyn.probes._filter_space import Traced, builds_its_filter, convolutions, filter_view, trace_filters
from equidyn.probes._metrics import Metrics
from equidyn.seeds import private_generator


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

    def __call__(self, objective: Objective) -> Metrics:
        name = f"landscape/{self.directions}{'2d' * (self.dimensions == 2)}"
        metrics: Metrics = {f"{name}_radius": self.radius}
        points = self.points or (21, 11)[self.dimensions - 1]
        with objective.measuring():
            if self.directions == "filter":
                objective.loss()  # a loss that is not finite at the centre is an error
                axes, filter_axes = _filter_normalised(objective, self.dimensions, self.seed)
            else:
                hessian = Hessian(objective, self.finite_difference)
                top = self._solve("top", hessian, self.dimensions, self.tol, seed=self.seed)
                metrics[f"{name}_converged"] = int(top.converged)
                # An eigenvector's sign is arbitrary, and would mirror the slice from one call to the next.
                downhill = inner(top.vectors.T, objective.loss_and_gradient()[1]) < 0
                axes = top.vectors.T * (1 - 2 * downhill[:, None]).to(top.vectors)
                filter_axes = {}
            steps = axes.new_zeros(self.dimensions)
            changes = {layer: partial(_along, steps, rows) for layer, rows in filter_axes.items()}
            with filter_view(objective, changes) if changes else nullcontext(objective) as view:
                for place in itertools.product(range(points), repeat=self.dimensions):
                    steps.copy_(axes.new_tensor([self.radius * (2 * i / (points - 1) - 1) for i in place]))
                    metrics["_".join([name, *map(str, place)])] = _loss_at(view, _along(steps, axes))
        return metrics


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
