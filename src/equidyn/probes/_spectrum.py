"""The ends of the Hessian's spectrum."""

import math
from dataclasses import dataclass

from torch import Tensor

from equidyn.curvature import Hessian
from equidyn.errors import check_integer, check_number
from equidyn.linalg import bottom_eigenpairs, top_eigenpairs
from equidyn.objective import Objective
from equidyn.probes._metrics import Metrics


@dataclass(frozen=True)
class HessianSpectrum:
    """The k largest Hessian eigenvalues, by block Lanczos; see `equidyn.top_eigenpairs`.

    Gives `hessian/eig_1` ... `hessian/eig_k`, each with its `_residual`; `hessian/eig_1_stderr`, the
    uncertainty over data; `hessian/matvecs`; and `hessian/converged`, 1 or 0. With `bottom`, also
    `hessian/eig_min` with its `_residual` and its own `_converged`.
    """

    k: int = 5
    tol: float = 1e-2
    max_matvecs: int | None = None
    bottom: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        check_integer("k", self.k)
        check_number("tol", self.tol, below=1)
        check_integer("seed", self.seed, least=0)
        if self.max_matvecs is not None:
            check_integer("max_matvecs", self.max_matvecs, least=self.k)

    def __call__(self, objective: Objective) -> Metrics:
        hessian = Hessian(objective)
        with objective.measuring():
            top = top_eigenpairs(hessian, self.k, self.tol, max_matvecs=self.max_matvecs, seed=self.seed)
            metrics: Metrics = {}
            for i in range(self.k):
                metrics[f"hessian/eig_{i + 1}"] = top.values[i].item()
                metrics[f"hessian/eig_{i + 1}_residual"] = top.residuals[i].item()
            stderr = _stderr_over_batches(objective, top.vectors[:, 0])
            metrics["hessian/eig_1_stderr"] = stderr
            matvecs = top.matvecs + (stderr is not None)
            if self.bottom:
                low = bottom_eigenpairs(hessian, 1, self.tol, max_matvecs=self.max_matvecs, seed=self.seed)
                metrics["hessian/eig_min"] = low.values.item()
                metrics["hessian/eig_min_residual"] = low.residuals.item()
                metrics["hessian/eig_min_converged"] = int(low.converged)
                matvecs += low.matvecs
        return metrics | {"hessian/matvecs": matvecs, "hessian/converged": int(top.converged)}


def _stderr_over_batches(objective: Objective, vector: Tensor) -> float | None:
    """To first order an eigenvalue is the mean of the batches' v^T H v, so it has that mean's error."""
    weights = objective.weights
    if len(weights) < 2:
        return None
    values = [
        (objective.batch_hessian_products(i, vector[None])[0] @ vector).item() for i in range(len(weights))
    ]
    mean = sum(w * value for w, value in zip(weights, values, strict=True))
    scatter = sum((w * (value - mean)) ** 2 / (1 - w) for w, value in zip(weights, values, strict=True))
    return math.sqrt(scatter * (1 - objective.sampled_fraction))
