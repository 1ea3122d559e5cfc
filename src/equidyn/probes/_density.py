"""The whole spectrum of a curvature matrix, as a density."""

from dataclasses import dataclass

from equidyn.errors import check_integer
from equidyn.linalg import check_density, spectral_density
from equidyn.objective import Objective
from equidyn.probes._matrix import OfMatrix
from equidyn.probes._metrics import Metrics
from equidyn.probes._uncertainty import of_size


@dataclass(frozen=True)
class SpectralDensity(OfMatrix):
    """The density of eigenvalues, by stochastic Lanczos quadrature: `steps` products for each of `vectors`.

    `hessian_density/value_<i>` is its value at the i-th of `points` even steps from `hessian_density/low` to
    `hessian_density/high`, smoothed by a normal kernel whose `hessian_density/width` is one step. Its
    `_stderr` is over the random vectors. The other arguments are those of `HessianSpectrum`.
    """

    steps: int = 64
    vectors: int = 4
    points: int = 64
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_density(self.steps, self.vectors, self.points)
        check_integer("seed", self.seed, least=0)

    def __call__(self, objective: Objective) -> Metrics:
        with objective.measuring():
            operator = self._operator(self._view(objective))
            density = spectral_density(operator, self.steps, self.vectors, self.points, seed=self.seed)
        metrics: Metrics = {
            "low": density.grid[0].item(),
            "high": density.grid[-1].item(),
            "width": density.width,
            "matvecs": density.matvecs,
            "converged": int(density.converged),
        }
        for i, (value, error) in enumerate(
            zip(density.values.tolist(), density.stderrs.tolist(), strict=True)
        ):
            metrics[f"value_{i}"], metrics[f"value_{i}_stderr"] = (
                value,
                of_size(value, error, self.vectors - 1),
            )
        return {f"{self._area}_density/{name}": value for name, value in metrics.items()}
