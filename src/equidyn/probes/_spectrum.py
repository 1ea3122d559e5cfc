"""The ends of the Hessian's spectrum."""

from dataclasses import dataclass

from equidyn.curvature import Hessian
from equidyn.errors import check_integer, check_number
from equidyn.linalg import Eigenpairs, bottom_eigenpairs, top_eigenpairs
from equidyn.objective import Objective
from equidyn.probes._metrics import Metrics


@dataclass(frozen=True)
class HessianSpectrum:
    """The k largest Hessian eigenvalues, by block Lanczos; see `equidyn.top_eigenpairs`.

    Gives `hessian/eig_1` ... `hessian/eig_k`, each with its `_residual`, the solver's uncertainty, and its
    `_stderr`, the one over data; `hessian/matvecs`; and `hessian/converged`, 1 or 0. With `bottom`, also
    `hessian/eig_min`, which has its own `_converged`.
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
            metrics, matvecs = _describe(objective, top, [f"hessian/eig_{i + 1}" for i in range(self.k)])
            if self.bottom:
                low = bottom_eigenpairs(hessian, 1, self.tol, max_matvecs=self.max_matvecs, seed=self.seed)
                lowest, more = _describe(objective, low, ["hessian/eig_min"])
                metrics |= lowest | {"hessian/eig_min_converged": int(low.converged)}
                matvecs += more
        return metrics | {"hessian/matvecs": matvecs, "hessian/converged": int(top.converged)}


def _describe(objective: Objective, pairs: Eigenpairs, names: list[str]) -> tuple[Metrics, int]:
    """The pairs' metrics, and the products that they took in all.

    To first order an eigenvalue is the mean of the batches' v^T H v, so it has that mean's standard error.
    """
    vectors, several = pairs.vectors.T, len(objective.batches) > 1
    by_batch = [
        (objective.batch_hessian_products(i, vectors) * vectors).sum(1).tolist()
        for i in range(len(objective.batches) if several else 0)
    ]
    metrics: Metrics = {}
    for j, name in enumerate(names):
        metrics[name] = pairs.values[j].item()
        metrics[f"{name}_residual"] = pairs.residuals[j].item()
        metrics[f"{name}_stderr"] = objective.standard_error([values[j] for values in by_batch])
    return metrics, pairs.matvecs + several * len(names)
