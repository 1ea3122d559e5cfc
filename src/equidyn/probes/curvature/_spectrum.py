"""The choice of a curvature matrix, which the probes on spectra share."""

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

from torch import Tensor, nn

from equidyn.curvature import GaussNewton, Hessian
from equidyn.errors import InputError, check_choice, check_integer
from equidyn.linalg import (
    FEWEST_TRACE_MATVECS,
    Eigenpairs,
    check_density,
    estimate_trace,
    inner,
    length,
    spectral_density,
    top_eigenpairs,
)
from equidyn.objective import Objective
from equidyn.probes.eigen import WarmStarted, check_solver, eigen_metrics, lanczos_memory
from equidyn.probes.kinks import warn_about_kinks
from equidyn.probes.protocol import MemoryUse, Metrics, Pass, divisible
from equidyn.probes.uncertainty import degrees_of_freedom, of_normal, of_size


@dataclass(frozen=True, kw_only=True)
class OfMatrix:
    """The base of a probe that measures one curvature matrix.

    Args:
        matrix: `"hessian"` or `"gauss_newton"`. The metrics' names start with it.
        parameters: Names or globs of the parameters or modules to measure; by default all. The names
            then start with, for `["conv1", "*.bias"]`, `hessian_of_conv1_bias`.
        outputs: Where Gauss-Newton splits the loss; see `equidyn.GaussNewton`.
        finite_difference: Take Hessian products by differences of gradients; see `equidyn.Hessian`.
        name: Another start for the names.
    """

    matrix: str = "hessian"
    parameters: str | Sequence[str] | None = None
    outputs: nn.Module | str | None = None
    finite_difference: bool = False
    name: str | None = None

    def __post_init__(self) -> None:
        check_choice("matrix", self.matrix, ("hessian", "gauss_newton"))
        if self.matrix == "hessian" and self.outputs is not None:
            raise InputError("The Hessian has no outputs. Pass matrix='gauss_newton', or leave them out.")
        if self.matrix != "hessian" and self.finite_difference:
            raise InputError("Finite differences give only the Hessian. Leave out one of the two settings.")
        if self.parameters is not None and not (
            isinstance(self.parameters, Sequence)
            and self.parameters
            and all(isinstance(pattern, str) for pattern in self.parameters)
        ):
            raise InputError(f"parameters is {self.parameters!r}. Pass names or globs, such as ['conv1'].")
        if self.name is not None and not re.fullmatch(r"[\w.-]+", str(self.name)):
            raise InputError(f"name is {self.name!r}. Use letters, digits, '_', '.' and '-'.")

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        kind: Pass = "hessian" if self.matrix == "hessian" else "gauss_newton"
        return MemoryUse("gradient" if self.finite_difference else kind, parameters=self.parameters)

    @property
    def _area(self) -> str:
        if self.name is not None or self.parameters is None:
            return self.name or self.matrix
        patterns = self.parameters if isinstance(self.parameters, str) else " ".join(self.parameters)
        return "_".join([self.matrix, "of", *re.findall(r"\w+(?:\.\w+)*", patterns)])

    def _view(self, objective: Objective) -> Objective:
        """The objective over the chosen parameters, once it has been checked for kinks."""
        view = objective if self.parameters is None else objective.restricted(self.parameters)
        warn_about_kinks(objective)
        return view

    def _operator(self, view: Objective) -> Hessian | GaussNewton:
        if self.matrix == "hessian":
            return Hessian(view, self.finite_difference)
        return GaussNewton(view, self.outputs)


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

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        return lanczos_memory(super().memory_use(batches), self.k)

    @divisible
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

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        return replace(lanczos_memory(super().memory_use(batches), self.k), keeps_graphs=False)

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        area = f"{self._area}_batches"
        sizes: Sequence[int | None] = objective.known_sizes or [None] * len(objective.batches)
        full = [index for index, size in enumerate(sizes) if size == sizes[0]]

        def solve(index: int) -> tuple[list[float], int, bool]:
            operator = self._operator(view.on_batches([index]))
            top = top_eigenpairs(operator, self.k, self.tol, max_matvecs=self.max_matvecs, seed=self.seed)
            return top.values.tolist(), top.matvecs, top.converged

        with objective.measuring():
            view = self._view(objective)
            spectra, matvecs, converged = zip(*view.divide(solve, full), strict=True)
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


@dataclass(frozen=True)
class HessianTrace(OfMatrix):
    """An unbiased `hessian/trace` from `matvecs` products, with the large eigenvalues taken exactly.

    `_solver_stderr` is the error of the random vectors, and `_data_stderr` the one over data (None for a
    single batch). `_stderr` is both together. `layers` adds `hessian/<layer>/trace` from the same products.
    The other arguments are those of `HessianSpectrum`.
    """

    matvecs: int = 48
    seed: int = 0
    _: KW_ONLY
    layers: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("matvecs", self.matvecs, least=FEWEST_TRACE_MATVECS, most=100_000)
        check_integer("seed", self.seed, least=0)

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        rank = self.matvecs // 3
        return replace(super().memory_use(batches), vectors=8, basis=(min(16, rank), rank))

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        with objective.measuring():
            view, blocks = self._view(objective), {self._area: slice(None)}
            if self.layers:
                blocks |= {f"{self._area}/{name}": span for name, span in view.layers.items()}
            trace = estimate_trace(
                self._operator(view), self.matvecs, blocks=[*blocks.values()], seed=self.seed
            )
        metrics: Metrics = {}
        for i, area in enumerate(blocks):
            samples = trace.batch_samples[:, :, i]
            solver = of_normal(trace.stderrs[i].item(), max(len(samples) - 1, 1)) or 0.0
            data = of_normal(_error_over_data(view, samples), degrees_of_freedom(view.weights))
            metrics[f"{area}/trace"] = trace.values[i].item()
            metrics[f"{area}/trace_stderr"] = math.hypot(solver, data or 0)
            metrics[f"{area}/trace_solver_stderr"], metrics[f"{area}/trace_data_stderr"] = solver, data
        return metrics | {f"{self._area}/trace_matvecs": trace.matvecs}


def _error_over_data(objective: Objective, samples: Tensor) -> float | None:
    """From `[samples, batches]` estimates of the batches' traces, whose own noise is taken out."""
    means = samples.mean(0)
    apparent = objective.standard_error(means.tolist())
    if apparent is None or len(samples) == 1:
        return apparent
    noise = statistics.fmean((objective.standard_error(row) or 0) ** 2 for row in (samples - means).tolist())
    return math.sqrt(max(apparent**2 - noise / (len(samples) - 1), 0))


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

    @divisible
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
