"""How much the loss changes near the current weights."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from equidyn.errors import InputError, check_integer, check_number
from equidyn.linalg import length
from equidyn.objective import Objective
from equidyn.probes._metrics import Metrics
from equidyn.probes._uncertainty import of_mean, of_size
from equidyn.seeds import private_generator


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
    """

    directions: int = 5
    distances: Sequence[float] = (0.1, 0.4, 0.7, 1.0)
    paired: bool = False
    radius: float = 0.05
    adaptive_radius: float = 0.5
    ascent_steps: int = 10
    seed: int = 0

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

    def __call__(self, objective: Objective) -> Metrics:
        generator = private_generator(self.seed, "sharpness")
        with objective.measuring():
            weights = objective.point()

            def direction() -> Tensor:
                # Drawn in one dtype on one device, so that a seed means the same direction everywhere.
                draw = torch.randn(len(weights), generator=generator, dtype=torch.float32, device="cpu")
                return _unit(draw.to(weights))

            base, gradient = objective.loss_and_gradient()
            changes = [self._mean_change(objective, direction(), base) for _ in range(self.directions)]
            mean, count = statistics.fmean(changes), len(changes)
            stderr = of_size(mean, statistics.stdev(changes) / count**0.5, count - 1) if count > 1 else None
            metrics = {"sharpness/random": mean, "sharpness/random_stderr": stderr}

            nudge, before = direction(), objective.batch_losses()
            balls = {
                "worst": torch.full_like(weights, self.radius),
                "adaptive": self.adaptive_radius * weights.abs(),
            }
            for name, axes in balls.items():
                highest, point = self._highest_loss(objective, axes, gradient, nudge)
                with objective.displaced(axes * point):
                    rises = [b - a for a, b in zip(before, objective.batch_losses(), strict=True)]
                metrics[f"sharpness/{name}"] = max(highest - base, 0.0)
                metrics[f"sharpness/{name}_stderr"] = of_mean(objective, rises)
        return metrics

    def _mean_change(self, objective: Objective, direction: Tensor, base: float) -> float:
        def loss_at(t: float) -> float:
            with objective.displaced(t * direction):
                return objective.loss()

        losses = [(loss_at(t) + loss_at(-t)) / 2 if self.paired else loss_at(t) for t in self.distances]
        return statistics.fmean(abs(loss - base) for loss in losses)

    def _highest_loss(
        self, objective: Objective, axes: Tensor, gradient: Tensor, nudge: Tensor
    ) -> tuple[float, Tensor]:
        """The highest L(w + axes * u) found with ||u|| <= 1, and its u."""
        # The random part gives a start at a stationary point, and a way out of a symmetric subspace.
        start = _unit(_unit(axes * gradient) + 0.3 * nudge)
        first = self._ascend(objective, axes, start)
        # Near a minimum there is a peak at each end of the steepest axis, and either may be the higher.
        return max(first, self._ascend(objective, axes, -first[1]), key=lambda peak: peak[0])

    def _ascend(self, objective: Objective, axes: Tensor, candidate: Tensor) -> tuple[float, Tensor]:
        best, best_point, slope = -math.inf, candidate, candidate
        step = 100.0  # so long that it lands on the gradient's direction: on a quadratic, power iteration
        for _ in range(self.ascent_steps):
            with objective.displaced(axes * candidate):
                loss, gradient = objective.loss_and_gradient()
            if loss > best:
                best, best_point, slope = loss, candidate, _unit(axes * gradient)
            else:
                step = min(step, 2.0) / 2
            candidate = best_point + step * slope
            candidate = candidate / max(length(candidate), 1)
        return best, best_point


def _unit(vector: Tensor) -> Tensor:
    norm = length(vector)
    return vector / norm if norm > 0 else vector
