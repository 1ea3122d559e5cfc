"""What probes of eigenvalues share: warm starts, checks of the settings, and the metrics of a solve."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from equidyn.errors import check_integer, check_number
from equidyn.linalg import Eigenpairs, Operator, bottom_eigenpairs, to_host, top_eigenpairs
from equidyn.objective import Objective
from equidyn.probes.protocol import MemoryUse, Metrics
from equidyn.probes.uncertainty import mean_stderr


@dataclass(frozen=True)
class WarmStarted:
    """The base of a probe that starts each solve from the eigenvectors of its last measurement.

    They only save matrix-vector products. If they are stale, or another model's, the answer is still right.
    A subclass with arguments is a `@dataclass(frozen=True)`, or calls `super().__init__()`.
    """

    _starts: dict[str, Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    def state_dict(self) -> dict[str, Any]:
        """The start vectors, for a checkpoint."""
        return {"starts": dict(self._starts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the start vectors from `state_dict()`."""
        self._starts.clear()
        self._starts.update(state["starts"])

    def warm_eigenpairs(
        self,
        key: str,
        operator: Operator,
        k: int,
        tol: float,
        *,
        max_matvecs: int | None = None,
        seed: int = 0,
        bottom: bool = False,
    ) -> Eigenpairs:
        """`top_eigenpairs`, or `bottom_eigenpairs`, started where the last solve under this `key` ended."""
        start = self._starts.get(key)
        if start is not None and len(start) != operator.shape[0]:
            start = None
        solve = bottom_eigenpairs if bottom else top_eigenpairs
        pairs = solve(operator, k, tol, max_matvecs=max_matvecs, seed=seed, start=start)
        self._starts[key] = pairs.next_start().cpu()
        return pairs


def lanczos_memory(use: MemoryUse, k: int) -> MemoryUse:
    """`use`, with the vectors that a solve for `k` eigenpairs holds: the Lanczos basis and the result."""
    return replace(use, vectors=4 + k, basis=(3 * k + 5, 3 * k + 65))


def check_solver(k: int, tol: float, max_matvecs: int | None, seed: int) -> None:
    """Refuse bad settings when a probe is made, not when it first runs."""
    check_integer("k", k, most=1000)
    check_number("tol", tol, below=1)
    check_integer("seed", seed, least=0)
    if max_matvecs is not None:
        check_integer("max_matvecs", max_matvecs, least=k, most=1_000_000)


def eigen_metrics(pairs: Eigenpairs, names: Sequence[str], objective: Objective | None = None) -> Metrics:
    """Each value under its name, with its `_residual` and, given the objective, its `_stderr` over data.

    To first order an eigenvalue is the mean of the batches' v^T A v, so it has that mean's standard error.
    It is None for an operator that has no `batch_products`.
    """
    metrics: Metrics = {}
    values, residuals = to_host([pairs.values, pairs.residuals])
    for i, name in enumerate(names):
        metrics[name] = values[i].item()
        metrics[f"{name}_residual"] = residuals[i].item()
        if objective is not None and pairs.batch_values is not None:
            metrics[f"{name}_stderr"] = mean_stderr(objective, pairs.batch_values[:, i].tolist())
    return metrics
