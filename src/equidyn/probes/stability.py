"""How near the optimiser is to the edge of stability (Cohen et al. 2021, 2022)."""

from dataclasses import dataclass
from typing import Any

from equidyn.nulls import explained
from equidyn.objective import Objective
from equidyn.probes.eigen import WarmStarted, check_solver, eigen_metrics, lanczos_memory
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

_NAMES = ("eig", "eig_residual", "eig_stderr", "ratio", "converged", "threshold", "matvecs")


@dataclass(frozen=True)
class Stability(WarmStarted):
    """The top eigenvalue that `objective.optimizer` meets, and the largest at which it is stable.

    - `stability/eig`, with its `_residual` and `_stderr`: the top eigenvalue of P^-1 (H + decay). P is 1 for
      SGD, and what the last step of Adam or RMSprop divided by, bias corrections included. `decay` is a
      weight decay that is added to the gradient, so not AdamW's.
    - `stability/threshold`: the value above which full-batch steps oscillate ever wider on a quadratic, with
      P held fixed. It is 2 / lr for plain SGD, and 38 / lr for Adam with beta1 = 0.9.
    - `stability/ratio`: the first over the second. 1 is the edge.

    With several parameter groups the threshold is the lowest of theirs, and each group's block of P is
    scaled by its own threshold over that one, so that a ratio of 1 is still the edge. Parameters that the
    optimiser does not move take no part. Before Adam's or RMSprop's first step there is no P, and with a
    learning rate of 0 no threshold; the eigenvalue is then None. The thresholds are those of Cohen et al.
    (2021, 2022), and the first four arguments those of `HessianSpectrum`.

    Any other optimiser needs a `preconditioner`. Without one, a monitor warns once and gives None.

    Args:
        preconditioner: `preconditioner(optimizer, parameter)` gives the parameter's block of P: its diagonal,
            as a number or a tensor of the parameter's shape; or a function that multiplies such a tensor by
            the symmetric P^-1/2; or None, which leaves the parameter out. `decay` is then 0.
        threshold: The threshold that goes with `preconditioner`: a number, or a function of the optimiser.
            Without it there is no ratio.

    Examples:
        >>> import torch
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> batches = [torch.tensor([[3.0, 0.0], [0.0, 1.0]])]
        >>> objective = Objective(model, lambda model, x: model(x).square().mean(), batches)
        >>> objective.optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> round(Stability()(objective)["stability/ratio"], 3)  # 9 / (2 / 0.1)
        0.45
    """

    tol: float = 1e-2
    max_matvecs: int | None = None
    seed: int = 0
    finite_difference: bool = False
    preconditioner: Preconditioner | None = None
    threshold: Threshold | None = None
    needs_optimizer = True
    null_metrics = tuple(f"stability/{name}" for name in _NAMES)

    def __post_init__(self) -> None:
        check_solver(1, self.tol, self.max_matvecs, self.seed)
        check_preconditioner(self.preconditioner, self.threshold)

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        return lanczos_memory(MemoryUse("gradient" if self.finite_difference else "hessian"), 1)

    def check_optimizer(self, optimizer: Any) -> None:
        """See `ProbeInfo.check_optimizer`."""
        check_optimizer(optimizer, self.preconditioner)

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        with objective.measuring():
            operator, threshold = preconditioned_hessian(
                objective, self.finite_difference, self.preconditioner, self.threshold
            )
            metrics: Metrics = dict.fromkeys(self.null_metrics)
            metrics |= {"stability/threshold": threshold, "stability/matvecs": 0}
            reason = why_null(operator is not None, threshold is not None, self.preconditioner)
            if operator is None:
                return explained(metrics, reason)
            warn_about_kinks(objective)
            top = self.warm_eigenpairs(
                "top", operator, 1, self.tol, max_matvecs=self.max_matvecs, seed=self.seed
            )
        metrics |= {
            **eigen_metrics(top, ["stability/eig"], objective),
            "stability/ratio": threshold and top.values.item() / threshold,
            "stability/converged": int(top.converged),
            "stability/matvecs": top.matvecs,
        }
        return explained(metrics, {"*_stderr": too_few(2), "*/threshold": reason, "*/ratio": reason})
