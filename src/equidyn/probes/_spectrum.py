"""The ends of a curvature matrix's spectrum, on the whole measuring set and on each batch."""

import statistics
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from equidyn.errors import check_integer
from equidyn.linalg import Eigenpairs, inner, length, top_eigenpairs
from equidyn.objective import Objective
from equidyn.probes._eigen import WarmStarted, check_solver, eigen_metrics
from equidyn.probes._matrix import OfMatrix
from equidyn.probes._metrics import Metrics
from equidyn.probes._uncertainty import of_normal


@dataclass(frozen=True)
class HessianSpectrum(OfMatrix, WarmStarted):
    """The k largest eigenvalues, from where the last measurement ended; see `equidyn.top_eigenpairs`.

    Gives `hessian/eig_1` ... `hessian/eig_k`, each with its `_residual`, the solver's uncertainty, and its
    `_stderr`, the one over data; `hessian/matvecs`; and `hessian/converged`, 1 or 0.

    Args:
        bottom: Also give `hessian/eig_min`, which has its own `_converged`.
        gradient_share: Also give `hessian/gradient_share`, ||V^T g||^2 / ||g||^2 for the k vectors V and
            the gradient g (Gur-Ari et al. 2018).
        layers: Give the same for each layer's diagonal block, as `hessian/<layer>/eig_1` and so on, with
            at most `layer_k` eigenvalues.
        matrix, parameters, outputs, finite_difference, name: Choose Gauss-Newton or a subset of the
            parameters, whose metrics have other names.
    """

    k: int = 5
    tol: float = 1e-2
    max_matvecs: int | None = None
    bottom: bool = False
    seed: int = 0
    _: KW_ONLY
    gradient_share: bool = False
    layers: bool = False
    layer_k: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_solver(self.k, self.tol, self.max_matvecs, self.seed)
        check_integer("layer_k", self.layer_k, most=min(self.max_matvecs or 1000, 1000))

    def __call__(self, objective: Objective) -> Metrics:
        with objective.measuring():
            view = self._view(objective)
            metrics = self._measure(view, self._area, self.k)
            for name, span in view.layers.items() if self.layers else ():
                k = min(self.layer_k, span.stop - span.start)
                metrics |= self._measure(view.layer(name), f"{self._area}/{name}", k)
        return metrics

    def _measure(self, view: Objective, area: str, k: int) -> Metrics:
        operator, most = self._operator(view), self.max_matvecs
        top = self._solve(f"{area}/top", operator, k, self.tol, max_matvecs=most, seed=self.seed)
        metrics = eigen_metrics(top, [f"{area}/eig_{i + 1}" for i in range(k)], view)
        matvecs = top.matvecs
        if self.bottom:
            key = f"{area}/bottom"
            low = self._solve(key, operator, 1, self.tol, max_matvecs=most, seed=self.seed, bottom=True)
            metrics |= eigen_metrics(low, [f"{area}/eig_min"], view)
            metrics[f"{area}/eig_min_converged"] = int(low.converged)
            matvecs += low.matvecs
        if self.gradient_share:
            metrics[f"{area}/gradient_share"] = _gradient_share(view, top)
        return metrics | {f"{area}/matvecs": matvecs, f"{area}/converged": int(top.converged)}


@dataclass(frozen=True)
class BatchSpectra(OfMatrix):
    """The k largest eigenvalues of each batch's own matrix, and how they spread over the batches.

    Gives `hessian_batches/eig_<i>_<b>` for batch b, from 0; `hessian_batches/eig_<i>_mean`, with its
    `_stderr`, and `hessian_batches/eig_<i>_std`; `hessian_batches/converged`, 1 if all did; and
    `hessian_batches/matvecs`, each on one batch. The other arguments are those of `HessianSpectrum`.

    Smaller batches have larger eigenvalues, so only those of the first one's size, which is
    `hessian_batches/batch_size`, count. Where the objective knows no sizes, that is None and all count.
    """

    k: int = 5
    tol: float = 1e-2
    max_matvecs: int | None = None
    seed: int = 0
    of_training_batches = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_solver(self.k, self.tol, self.max_matvecs, self.seed)

    def __call__(self, objective: Objective) -> Metrics:
        area = f"{self._area}_batches"
        sizes: Sequence[int | None] = objective._sizes or [None] * len(objective.batches)
        full = [index for index, size in enumerate(sizes) if size == sizes[0]]

        def solve(index: int) -> tuple[list[float], int, bool]:
            operator = self._operator(view.on_batches([index]))
            top = top_eigenpairs(operator, self.k, self.tol, max_matvecs=self.max_matvecs, seed=self.seed)
            return top.values.tolist(), top.matvecs, top.converged

        with objective.measuring():
            view = self._view(objective)
            spectra, matvecs, converged = zip(*view._divide(solve, full), strict=True)
        metrics: Metrics = {f"{area}/batch_size": sizes[0]}
        for i, values in enumerate(zip(*spectra, strict=True), start=1):
            name, std = f"{area}/eig_{i}", statistics.stdev(values) if len(values) > 1 else None
            metrics |= {f"{name}_{index}": value for index, value in enumerate(values)}
            metrics[f"{name}_mean"], metrics[f"{name}_std"] = statistics.fmean(values), std
            metrics[f"{name}_mean_stderr"] = of_normal(std and std / len(values) ** 0.5, len(values) - 1)
        return metrics | {f"{area}/matvecs": sum(matvecs), f"{area}/converged": int(all(converged))}


def _gradient_share(objective: Objective, top: Eigenpairs) -> float | None:
    gradient = objective.loss_and_gradient()[1]
    if not (largest := gradient.abs().max()):
        return None
    gradient = gradient / largest  # so that its squares do not vanish near a minimum
    return min(inner(top.vectors.T, gradient).square().sum().item() / length(gradient) ** 2, 1.0)
