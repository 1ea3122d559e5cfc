"""The top eigenvalue at hundreds of steps of a run, with full solves that audit it."""

import itertools
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from equidyn.errors import InputError, check_choice, check_integer, check_number
from equidyn.linalg import Eigenpairs, Operator, Track, affordable_rows, follow_top_eigenpair, top_eigenpairs
from equidyn.nulls import explained
from equidyn.objective import Objective
from equidyn.probes.curvature import MatrixProbe
from equidyn.probes.eigen import eigen_metrics, lanczos_memory
from equidyn.probes.filter_space import in_filters
from equidyn.probes.kinks import warn_about_kinks
from equidyn.probes.preconditioning import (
    Preconditioner,
    Threshold,
    check_optimizer,
    check_preconditioner,
    preconditioned_hessian,
    why_null,
)
from equidyn.probes.protocol import MemoryUse, Metrics, divisible
from equidyn.probes.uncertainty import too_few

_AUDIT_TOL = 1e-2
_LARGE_AUDIT_TOL = 5e-2  # it leaves the value about 0.25% off, far less than its error over data
_LEAST_ROWS = 16  # of a point's basis, however long they are; 4 of them take no product
_REASONS = {
    "*_stderr": too_few(2),
    "*audit_error": "The audit's eigenvalue is 0.",
    "*set_bias": "The eigenvalue on the whole set is 0.",
}


@dataclass
class _History:
    """What the probe keeps from one point to the next. Work is in products on the tracked batches."""

    track: Track | None = None
    step: int | None = None
    latest: float | None = None  # the last point's value
    earned: float = 0.0  # all the work that tracking has set aside for audits
    small_due: float = 0.0  # the value of `earned` at which the next audit is affordable
    large_due: float = 0.0  # the same for the whole measuring set
    large_passes: float = 0.0  # the expected cost of one audit on that set
    owes_small: bool = False  # whether the last point has had no such audit
    owes_large: bool = False


@dataclass(frozen=True, kw_only=True)
class TrackedSpectrum(MatrixProbe):
    """The Hessian's top eigenvalue in a few Hessian-vector products, to measure every few steps.

    It keeps the top two eigenvectors, and refines them at each point by Rayleigh-Ritz. It gives
    `tracked/eig_1` with its `_residual` and `_stderr` (None on one batch), and `tracked/matvecs`. The first
    point is a full solve, and so is one that `max_matvecs` cannot reach. After a jolt, and where several
    eigenvalues crowd at the top, a point also searches from a random vector, in 5 to 30 products.

    A small residual does not show that no other eigenvalue has risen above the tracked ones. So full solves
    audit the first point, the last, and others as `audit_share` allows, and tracking restarts from them:

    - `tracked/audit`: the top eigenvalue on the same batches, with `_residual` and `_converged`.
    - `tracked/audit_error`: `eig_1` minus that, over its magnitude.
    - `tracked/audit_large`, with `examples`: the same on the whole measuring set, with its `_stderr` too.
      The first point has none, unless it is also the last.
    - `tracked/set_bias`: `audit` over `audit_large`. A small set's top eigenvalue tends to be higher.
    - `tracked/audit_matvecs`: the audits' products, those on the whole set counted in proportion.

    `MatrixProbe` describes the arguments that choose Gauss-Newton or a subset of the parameters.

    Args:
        examples: Track on the first batches of the measuring set that hold so many. By default, on all.
        preconditioned: Track the eigenvalue of `Stability`. The names are then `tracked/stability_eig`,
            `tracked/stability_audit` and so on, with `tracked/stability_threshold` and
            `tracked/stability_ratio`, which is 1 at the edge of stability.
        preconditioner, threshold: As for `Stability`, with `preconditioned`.
        coordinates: `"filter"` or `"filter_scaled"` tracks the eigenvalue of `FilterSpectrum`, as
            `tracked_filter/eig_1` or `tracked_filter_scaled/eig_1`.
        tol: The largest residual of a point, relative to its value. The value's error is about its square.
        max_matvecs: The most products of a point, before a full solve takes its place. Each holds a vector,
            so beyond 12 they are also limited to 1 GiB.
        audits: False turns them off.
        audit_share: The work of the audits between the first and the last, as a share of the tracking's.
            Those on the whole measuring set get as much again.
        warn_above: An `audit_error` of this size gives a warning.
        seed: Fixes the random vectors of the searches and the full solves.

    Examples:
        >>> import torch
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> batches = [torch.tensor([[3.0, 0.0], [0.0, 1.0]])]
        >>> objective = Objective(model, lambda model, x: model(x).square().mean(), batches)
        >>> probe = TrackedSpectrum()
        >>> [round(probe(objective)["tracked/eig_1"], 3) for _ in range(2)]
        [9.0, 9.0]
    """

    examples: int | None = None
    preconditioned: bool = False
    preconditioner: Preconditioner | None = None
    threshold: Threshold | None = None
    coordinates: str = "parameters"
    tol: float = 0.05
    max_matvecs: int = 40
    audits: bool = True
    audit_share: float = 0.1
    warn_above: float = 0.02
    seed: int = 0
    _history: _History = field(default_factory=_History, init=False, repr=False, compare=False)
    of_few_batches = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.examples is not None:
            check_integer("examples", self.examples)
        check_choice("coordinates", self.coordinates, ("parameters", "filter", "filter_scaled"))
        check_number("tol", self.tol, below=1)
        check_integer("max_matvecs", self.max_matvecs, least=2, most=100)
        check_number("audit_share", self.audit_share, zero=True)
        check_number("warn_above", self.warn_above)
        check_integer("seed", self.seed, least=0)
        check_preconditioner(self.preconditioner, self.threshold)
        if self.preconditioner is not None and not self.preconditioned:
            raise InputError("A preconditioner needs preconditioned=True. Pass that too, or leave it out.")
        if self.preconditioned and (self.matrix, self.coordinates) != ("hessian", "parameters"):
            raise InputError(
                "The optimiser meets the Hessian by its own parameters. With preconditioned=True, leave out "
                "matrix and coordinates."
            )

    @property
    def metric_prefix(self) -> str:
        """What the metrics' names start with, such as `tracked`."""
        start = "tracked" if self.coordinates == "parameters" else f"tracked_{self.coordinates}"
        return self.name or f"{start}_{super().metric_prefix}".replace("_hessian", "", 1)

    @property
    def needs_optimizer(self) -> bool:
        """See `ProbeInfo.needs_optimizer`."""
        return self.preconditioned

    @property
    def extra_last_passes(self) -> float:
        """See `ProbeInfo.extra_last_passes`."""
        return self._history.large_passes

    @property
    def null_metrics(self) -> list[str]:
        """See `ProbeInfo.null_metrics`."""
        names = [self._eigenvalue + suffix for suffix in ("", "_residual", "_stderr")]
        others = ("matvecs", "threshold", "ratio") if self.preconditioned else ("matvecs",)
        return [*names, *map(self._named, others)]

    def check_optimizer(self, optimizer: Any) -> None:
        """See `ProbeInfo.check_optimizer`."""
        if self.preconditioned:
            check_optimizer(optimizer, self.preconditioner)

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        use = lanczos_memory(super().memory_use(batches), 2)
        rows = self.max_matvecs + 4
        basis = max(use.basis[0], min(rows, _LEAST_ROWS)), max(use.basis[1], rows)
        return replace(use, basis=basis, filter_space=self.coordinates != "parameters")

    def state_dict(self) -> dict[str, Any]:
        """The tracked vectors and the audits' accounts, for a checkpoint."""
        track = self._history.track
        return vars(self._history) | {"track": track and dict(vars(track))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state_dict()`."""
        track = state["track"] and Track(**state["track"] | {"vectors": state["track"]["vectors"].cpu()})
        vars(self._history).update(state, track=track)

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        history, step = self._history, objective.step
        if step is not None and (step == 0 or step < (history.step or 0)):  # another run has begun
            vars(history).update(vars(_History()))
        history.step, history.owes_small, history.owes_large = step, False, False
        metrics: Metrics = dict.fromkeys(self.null_metrics) | {self._named("matvecs"): 0}
        with self._view(objective) as whole:
            part = self._tracked_part(whole)
            operator, threshold = self._operator(part)
            if self.preconditioned:
                metrics[self._named("threshold")] = threshold
            reason = why_null(operator is not None, threshold is not None, self.preconditioner)
            if operator is None:
                return explained(metrics, reason)
            with operator.measuring():
                is_first, passes = history.track is None, part.passes
                top, matvecs, is_solved = self._point(part, operator)
                if is_first and self.audits and part is not whole:
                    self._postpone_large_audit(whole, part, matvecs, part.passes - passes)
                metrics |= eigen_metrics(top, [self._eigenvalue], part) | {self._named("matvecs"): matvecs}
                history.latest = value = metrics[self._eigenvalue]
                if self.preconditioned and threshold and value is not None:
                    metrics[self._named("ratio")] = value / threshold
                history.owes_small, history.owes_large = self.audits, self.audits and part is not whole
                if self.audits and (is_solved or history.earned >= history.small_due):
                    is_large_due = history.earned >= history.large_due
                    metrics |= self._audit(whole, part, operator, top if is_solved else None, is_large_due)
        return explained(metrics, _REASONS | {"*_threshold": reason, "*_ratio": reason})

    def finish(self, objective: Objective) -> Metrics:
        """The audits that the latest point has not had. The weights must be that point's."""
        if not (self._history.owes_small or self._history.owes_large):
            return {}
        with self._view(objective) as whole:
            part = self._tracked_part(whole)
            metrics = self._audit(whole, part, self._operator(part)[0], None, with_large=True)
        return explained(metrics, _REASONS)

    def _point(self, part: Objective, operator: Any) -> tuple[Eigenpairs, int, bool]:
        """The top pair, the products that it took, and whether it is from a full solve."""
        history, wasted = self._history, 0
        if history.track is not None and history.track.vectors.shape[1] != operator.shape[0]:
            history.track = None
        if history.track is not None:
            rows = max(_LEAST_ROWS, affordable_rows(operator.shape[0], operator.dtype))
            most = min(self.max_matvecs, rows - 4)
            if followed := follow_top_eigenpair(operator, history.track, self.tol, most, self.seed):
                top, history.track = followed
                history.earned += self.audit_share * top.matvecs
                return top, top.matvecs, False
            wasted = most
        top = self._restart(part, operator)
        return top, wasted + top.matvecs, True

    def _postpone_large_audit(self, whole: Objective, part: Objective, matvecs: int, passes: float) -> None:
        """The set's bias says least before any training. `matvecs` and `passes` are the first solve's."""
        history, factor = self._history, sum(whole.sizes) / sum(part.sizes)
        history.large_due = history.earned + factor * matvecs
        history.large_passes = factor * passes / 2  # it is warm, and solves for one pair of the two

    def _restart(self, part: Objective, operator: Operator) -> Eigenpairs:
        """A full solve, from whose vectors tracking goes on."""
        warn_about_kinks(part)
        history = self._history
        start = None if history.track is None else history.track.vectors.T
        pairs = top_eigenpairs(operator, min(2, operator.shape[0]), _AUDIT_TOL, seed=self.seed, start=start)
        history.track = Track(pairs.vectors.T.cpu().contiguous())
        history.small_due = history.earned + pairs.matvecs
        return pairs

    def _audit(
        self, whole: Objective, part: Objective, operator: Any, solved: Eigenpairs | None, with_large: bool
    ) -> Metrics:
        """`solved` is the point itself, if that was a full solve."""
        history, name, metrics, matvecs = self._history, self._named("audit"), Metrics(), 0.0
        if history.owes_small:
            pairs = solved or self._restart(part, operator)
            metrics |= eigen_metrics(pairs, [name]) | {f"{name}_converged": int(pairs.converged)}
            tracked, history.latest, history.owes_small = history.latest, metrics[name], False
            if solved is None:
                matvecs += pairs.matvecs
                metrics[f"{name}_error"] = self._disagreement(tracked, history.latest, whole.step)
        if history.owes_large and with_large:
            assert history.track is not None
            start, name = history.track.vectors[0], f"{name}_large"
            pairs = top_eigenpairs(self._operator(whole)[0], 1, _LARGE_AUDIT_TOL, seed=self.seed, start=start)
            metrics |= eigen_metrics(pairs, [name], whole) | {f"{name}_converged": int(pairs.converged)}
            small, large = history.latest, metrics[name]
            metrics[self._named("set_bias")] = small / large if large and small is not None else None
            work = pairs.matvecs * sum(whole.sizes) / sum(part.sizes)
            matvecs, history.large_due, history.owes_large = matvecs + work, history.earned + work, False
        return metrics | {self._named("audit_matvecs"): matvecs}

    def _disagreement(self, tracked: float | None, solved: float | None, step: int | None) -> float | None:
        if tracked is None or solved is None or (not solved and tracked):
            return None
        error = (tracked - solved) / abs(solved) if solved else 0.0
        if abs(error) > self.warn_above:
            warnings.warn(
                f"{self._eigenvalue} is {tracked:.4g}{'' if step is None else f' at step {step}'}, where a "
                f"full solve gives {solved:.4g}. Tracking goes on from the solve, but the points since the "
                "audit before may be as far off. Measure more often, or raise audit_share.",
                stacklevel=1,
            )
        return error

    @contextmanager
    def _view(self, objective: Objective) -> Iterator[Objective]:
        """A `measuring()` block, with the objective in the chosen coordinates."""
        with objective.measuring(), ExitStack() as stack:
            if self.coordinates != "parameters":
                objective = stack.enter_context(in_filters(objective, self.coordinates == "filter_scaled"))
            yield objective if self.parameters is None else objective.restricted(self.parameters)

    def _tracked_part(self, whole: Objective) -> Objective:
        if self.examples is None:
            return whole
        count = 1 + sum(total < self.examples for total in itertools.accumulate(whole.sizes))
        return whole.on_batches(range(count)) if count < len(whole.batches) else whole

    def _operator(self, view: Objective) -> tuple[Any, float | None]:
        """The matrix and the threshold of stability, as `preconditioned_hessian` gives them."""
        if self.preconditioned:
            return preconditioned_hessian(view, self.finite_difference, self.preconditioner, self.threshold)
        return self.curvature_operator(view), None

    @property
    def _eigenvalue(self) -> str:
        return self._named("eig" if self.preconditioned else "eig_1")

    def _named(self, metric: str) -> str:
        return f"{self.metric_prefix}/{'stability_' if self.preconditioned else ''}{metric}"
