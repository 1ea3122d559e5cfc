"""The loss along a line or over a plane through the current weights."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from equidyn.curvature import Hessian
from equidyn.errors import InputError, check_choice, check_integer, check_number
from equidyn.linalg import inner
from equidyn.objective import NonFiniteLoss, Objective
from equidyn.probes._eigen import WarmStarted, check_solver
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
            2018). Every call scales the same draw. `"eigenvector"` takes the top Hessian eigenvectors, of
            unit length and pointing uphill, and adds `landscape/<kind>_converged`.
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
            check_integer("points", self.points, least=2)

    def __call__(self, objective: Objective) -> Metrics:
        name = f"landscape/{self.directions}{'2d' * (self.dimensions == 2)}"
        metrics: Metrics = {f"{name}_radius": self.radius}
        points = self.points or (21, 11)[self.dimensions - 1]
        with objective.measuring():
            if self.directions == "filter":
                objective.loss()  # a loss that is not finite at the centre is an error
                generator = private_generator(self.seed, "landscape")
                axes = torch.stack([_filter_normalised(objective, generator) for _ in range(self.dimensions)])
            else:
                hessian = Hessian(objective, self.finite_difference)
                top = self._solve("top", hessian, self.dimensions, self.tol, seed=self.seed)
                metrics[f"{name}_converged"] = int(top.converged)
                # An eigenvector's sign is arbitrary, and would mirror the slice from one call to the next.
                downhill = inner(top.vectors.T, objective.loss_and_gradient()[1]) < 0
                axes = top.vectors.T * (1 - 2 * downhill[:, None]).to(top.vectors)
            for place in itertools.product(range(points), repeat=self.dimensions):
                steps = axes.new_tensor([self.radius * (2 * i / (points - 1) - 1) for i in place])
                metrics["_".join([name, *map(str, place)])] = _loss_at(objective, steps @ axes)
        return metrics


def _filter_normalised(objective: Objective, generator: torch.Generator) -> Tensor:
    # escnn keeps all of a layer's filters in one vector, which then counts as one filter.
    flat = {getattr(m, "weights", None) for m in objective.model.modules() if hasattr(m, "expand_parameters")}
    parameters, parts = objective.parameters, []
    if all(parameter.ndim < 2 and parameter not in flat for parameter in parameters):
        raise InputError("Only parameters with 2 or more axes have filters. Use directions='eigenvector'.")
    for parameter in parameters:
        if parameter.ndim < 2 and parameter not in flat:
            parts.append(parameter.new_zeros(parameter.numel()))
            continue
        filters = torch.atleast_2d(parameter.detach()).flatten(1)
        # Drawn in one dtype on one device, so that a seed means the same direction everywhere.
        draw = torch.randn(filters.shape, generator=generator, dtype=torch.float32, device="cpu").to(filters)
        unit = torch.nn.functional.normalize(draw, dim=1)
        parts.append((unit * filters.norm(dim=1, keepdim=True)).flatten())
    return torch.cat(parts)


def _loss_at(objective: Objective, delta: Tensor) -> float | None:
    with objective.displaced(delta):
        try:
            return objective.loss()
        except NonFiniteLoss:
            return None
