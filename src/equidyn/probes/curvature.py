"""The spectrum of the Hessian or Gauss-Newton matrix: its ends, its trace and its density."""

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
from equidyn.nulls import explained
from equidyn.objective import Objective
from equidyn.probes.eigen import WarmStarted, check_solver, eigen_metrics, lanczos_memory
from equidyn.probes.kinks import warn_about_kinks
from equidyn.probes.protocol import MemoryUse, Metrics, Pass, divisible
from equidyn.probes.uncertainty import degrees_of_freedom, log_stderr, normal_stderr, too_few


@dataclass(frozen=True, kw_only=True)
class MatrixProbe:
    """The base of a probe that measures one curvature matrix.

    Args:
        matrix: `"hessian"` or `"gauss_newton"`. The metrics' names start with it.
        parameters: Names or globs of the parameters or modules to measure; by default all. The names
            then start with, for `["conv1", "*.bias"]`, `hessian_of_conv1_bias`.
        outputs: Where Gauss-Newton splits the loss; see `equidyn.GaussNewton`.
        finite_difference: Take Hessian-vector products by differences of gradients; see `equidyn.Hessian`.
        name: Another prefix for the metrics' names.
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
    def metric_prefix(self) -> str:
        """What the metrics' names start with, such as `hessian`."""
        if self.name is not None or self.parameters is None:
            return self.name or self.matrix
        patterns = self.parameters if isinstance(self.parameters, str) else " ".join(self.parameters)
        return "_".join([self.matrix, "of", *re.findall(r"\w+(?:\.\w+)*", patterns)])

    def restrict(self, objective: Objective) -> Objective:
        """The objective over the chosen `parameters`. It warns if the loss has kinks."""
        view = objective if self.parameters is None else objective.restricted(self.parameters)
        warn_about_kinks(objective)
        return view

    def curvature_operator(self, view: Objective) -> Hessian | GaussNewton:
        """The chosen `matrix` of this view of the objective."""
        if self.matrix == "hessian":
            return Hessian(view, self.finite_difference)
        return GaussNewton(view, self.outputs)


@dataclass(frozen=True)
class HessianSpectrum(MatrixProbe, WarmStarted):
    """The k largest eigenvalues of the Hessian, by warm-started Lanczos; see `equidyn.top_eigenpairs`.

    Gives `hessian/eig_1` ... `hessian/eig_k`, each with its `_residual`, the solver's uncertainty, and its
    `_stderr`, the one over data; `hessian/matvecs`; and `hessian/converged`, 1 or 0.
    `MatrixProbe` describes the arguments that choose Gauss-Newton or a subset of the parameters.

    Args:
        k: The number of eigenvalues.
        tol: The largest residual, relative to its eigenvalue, that counts as converged.
        max_matvecs: The most matrix-vector products of one solve.
        seed: Fixes the solver's random vectors.
        bottom: Also give `hessian/eig_min`, which has its own `_converged`.
        gradient_share: Also give `hessian/gradient_share`, ||V^T g||^2 / ||g||^2 for the k vectors V and
            the gradient g (Gur-Ari et al. 2018).
        layers: Give the same for each layer's diagonal block, as `hessian/<layer>/eig_1` and so on, with
            at most `layer_k` eigenvalues.

    Examples:
        >>> import torch
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> batches = [torch.tensor([[3.0, 0.0], [0.0, 1.0]])]
        >>> objective = Objective(model, lambda model, x: model(x).square().mean(), batches)
        >>> round(HessianSpectrum(k=1)(objective)["hessian/eig_1"], 3)
        9.0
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
            view = self.restrict(objective)
            metrics = self._measure(view, self.metric_prefix, self.k)
            for name, span in view.layers.items() if self.layers else ():
                k = min(self.layer_k, span.stop - span.start)
                metrics |= self._measure(view.layer(name), f"{self.metric_prefix}/{name}", k)
        return explained(metrics, {"*_stderr": too_few(2), "*/gradient_share": "The gradient is 0."})

    def _measure(self, view: Objective, prefix: str, k: int) -> Metrics:
        operator, most = self.curvature_operator(view), self.max_matvecs
        top = self.warm_eigenpairs(f"{prefix}/top", operator, k, self.tol, max_matvecs=most, seed=self.seed)
        metrics = eigen_metrics(top, [f"{prefix}/eig_{i + 1}" for i in range(k)], view)
        matvecs = top.matvecs
        if self.bottom:
            key = f"{prefix}/bottom"
            low = self.warm_eigenpairs(
                key, operator, 1, self.tol, max_matvecs=most, seed=self.seed, bottom=True
            )
            metrics |= eigen_metrics(low, [f"{prefix}/eig_min"], view)
            metrics[f"{prefix}/eig_min_converged"] = int(low.converged)
            matvecs += low.matvecs
        if self.gradient_share:
            metrics[f"{prefix}/gradient_share"] = _gradient_share(view, top)
        return metrics | {f"{prefix}/matvecs": matvecs, f"{prefix}/converged": int(top.converged)}


@dataclass(frozen=True)
class BatchSpectra(MatrixProbe):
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
        prefix = f"{self.metric_prefix}_batches"
        sizes: Sequence[int | None] = objective.known_sizes or [None] * len(objective.batches)
        full = [index for index, size in enumerate(sizes) if size == sizes[0]]

        def solve(index: int) -> tuple[list[float], int, bool]:
            operator = self.curvature_operator(view.on_batches([index]))
            top = top_eigenpairs(operator, self.k, self.tol, max_matvecs=self.max_matvecs, seed=self.seed)
            return top.values.tolist(), top.matvecs, top.converged

        with objective.measuring():
            view = self.restrict(objective)
            spectra, matvecs, converged = zip(*view.divide(solve, full), strict=True)
        metrics: Metrics = {f"{prefix}/batch_size": sizes[0]}
        for i, values in enumerate(zip(*spectra, strict=True), start=1):
            name, std = f"{prefix}/eig_{i}", statistics.stdev(values) if len(values) > 1 else None
            metrics |= {f"{name}_{index}": value for index, value in enumerate(values)}
            metrics[f"{name}_mean"], metrics[f"{name}_std"] = statistics.fmean(values), std
            metrics[f"{name}_mean_stderr"] = normal_stderr(std and std / len(values) ** 0.5, len(values) - 1)
        metrics |= {f"{prefix}/matvecs": sum(matvecs), f"{prefix}/converged": int(all(converged))}
        alone = "A spread needs at least 2 batches of the first one's size."
        unsized = "The sizes of the batches are not known."
        return explained(metrics, {"*_std": alone, "*_stderr": alone, "*/batch_size": unsized})


def _gradient_share(objective: Objective, top: Eigenpairs) -> float | None:
    gradient = objective.loss_and_gradient()[1]
    if not (largest := gradient.abs().max()):
        return None
    gradient = gradient / largest  # so that its squares do not vanish near a minimum
    return min(inner(top.vectors.T, gradient).square().sum().item() / length(gradient) ** 2, 1.0)


@dataclass(frozen=True)
class HessianTrace(MatrixProbe):
    """An unbiased `hessian/trace` from `matvecs` Hessian-vector products, as in Hutch++ (Meyer et al. 2021).

    `_solver_stderr` is the error of the random vectors, and `_data_stderr` the one over data (None for a
    single batch). `_stderr` is both together. `layers` adds `hessian/<layer>/trace` at no further cost.
    The other arguments are those of `HessianSpectrum`.

    Examples:
        >>> import torch
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> batches = [torch.tensor([[3.0, 0.0], [0.0, 1.0]])]
        >>> objective = Objective(model, lambda model, x: model(x).square().mean(), batches)
        >>> round(HessianTrace()(objective)["hessian/trace"], 3)
        10.0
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
            view, blocks = self.restrict(objective), {self.metric_prefix: slice(None)}
            if self.layers:
                blocks |= {f"{self.metric_prefix}/{name}": span for name, span in view.layers.items()}
            trace = estimate_trace(
                self.curvature_operator(view), self.matvecs, blocks=[*blocks.values()], seed=self.seed
            )
        metrics: Metrics = {}
        for i, prefix in enumerate(blocks):
            samples = trace.batch_samples[:, :, i]
            solver = normal_stderr(trace.stderrs[i].item(), max(len(samples) - 1, 1)) or 0.0
            data = normal_stderr(_error_over_data(view, samples), degrees_of_freedom(view.weights))
            metrics[f"{prefix}/trace"] = trace.values[i].item()
            metrics[f"{prefix}/trace_stderr"] = math.hypot(solver, data or 0)
            metrics[f"{prefix}/trace_solver_stderr"], metrics[f"{prefix}/trace_data_stderr"] = solver, data
        metrics[f"{self.metric_prefix}/trace_matvecs"] = trace.matvecs
        return explained(metrics, {"*_data_stderr": too_few(2)})


def _error_over_data(objective: Objective, samples: Tensor) -> float | None:
    """From `[samples, batches]` estimates of the batches' traces, whose own noise is taken out."""
    means = samples.mean(0)
    apparent = objective.standard_error(means.tolist())
    if apparent is None or len(samples) == 1:
        return apparent
    noise = statistics.fmean((objective.standard_error(row) or 0) ** 2 for row in (samples - means).tolist())
    return math.sqrt(max(apparent**2 - noise / (len(samples) - 1), 0))


@dataclass(frozen=True)
class SpectralDensity(MatrixProbe):
    """The density of eigenvalues, by stochastic Lanczos quadrature (Ubaru et al. 2017).

    It takes `steps` Hessian-vector products for each of `vectors` random vectors.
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
            operator = self.curvature_operator(self.restrict(objective))
            density = spectral_density(operator, self.steps, self.vectors, self.points, seed=self.seed)
        metrics: Metrics = {
            "low": density.grid[0].item(),
            "high": density.grid[-1].item(),
            "width": density.width,
            "matvecs": density.matvecs,
            "converged": int(density.converged),
        }
        errors = density.stderrs.tolist()
        for i, value in enumerate(density.values.tolist()):
            metrics[f"value_{i}"] = value
            metrics[f"value_{i}_stderr"] = log_stderr(value, errors[i], self.vectors - 1)
        return {f"{self.metric_prefix}_density/{name}": value for name, value in metrics.items()}
