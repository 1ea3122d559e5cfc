"""How near the optimiser is to the edge of stability (Cohen et al. 2021, 2022)."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim

from equidyn.curvature import Hessian
from equidyn.errors import InputError
from equidyn.objective import Objective, as_real
from equidyn.probes.eigen import WarmStarted, check_solver, eigen_metrics, lanczos_memory
from equidyn.probes.kinks import warn_about_kinks
from equidyn.probes.protocol import MemoryUse, Metrics, divisible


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
    (2021, 2022), and the arguments those of `HessianSpectrum`.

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
    needs_optimizer = True

    def __post_init__(self) -> None:
        check_solver(1, self.tol, self.max_matvecs, self.seed)

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        return lanczos_memory(MemoryUse("gradient" if self.finite_difference else "hessian"), 1)

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        threshold, scale, decay = _scaling(objective, _known_optimizer(objective.optimizer))
        names = ("eig", "eig_residual", "eig_stderr", "ratio", "converged")
        metrics: Metrics = {f"stability/{name}": None for name in names}
        metrics["stability/threshold"] = threshold if threshold < math.inf else None
        metrics["stability/matvecs"] = 0
        if not scale.any():
            return metrics
        warn_about_kinks(objective)
        operator = _Preconditioned(Hessian(objective, self.finite_difference), scale, decay)
        top = self.warm_eigenpairs("top", operator, 1, self.tol, max_matvecs=self.max_matvecs, seed=self.seed)
        return metrics | {
            **eigen_metrics(top, ["stability/eig"], objective),
            "stability/ratio": top.values.item() / threshold,
            "stability/converged": int(top.converged),
            "stability/matvecs": top.matvecs,
        }


def _scaling(objective: Objective, optimizer: optim.Optimizer) -> tuple[float, Tensor, Tensor]:
    """The lowest threshold, and flat vectors of P^-1/2 and of the weight decay."""
    groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    parameters = objective.parameters
    limits = {p: _stability_limit(optimizer, groups[p]) for p in parameters if p in groups}
    if not limits:
        raise InputError(
            "The optimiser holds none of the measured parameters. Pass the one that trains them."
        )
    threshold = min(limit.threshold for limit in limits.values())
    if threshold <= 0:
        raise InputError("The learning rate times the weight decay is 2 or more, which is never stable.")
    scale, decay = torch.zeros_like(objective.point()), torch.zeros_like(objective.point())
    sizes = [as_real(p).numel() for p in parameters]
    for p, own_scale, own_decay in zip(parameters, scale.split(sizes), decay.split(sizes), strict=True):
        moves = p in limits and limits[p].threshold < math.inf
        if moves and (divisor := _preconditioner(optimizer, groups[p], p)) is not None:
            own_scale.copy_((divisor.flatten() * (limits[p].threshold / threshold)).rsqrt())
            own_decay.fill_(limits[p].decay)
    return threshold, scale, decay


class _Preconditioned:
    """S (H + decay) S for a diagonal S. It is symmetric, and has the eigenvalues of S^2 (H + decay)."""

    def __init__(self, hessian: Hessian, scale: Tensor, decay: Tensor) -> None:
        self._hessian, self._scale, self._decay = hessian, scale[:, None], decay[:, None]
        self.shape, self.dtype, self.device = hessian.shape, hessian.dtype, hessian.device
        self.weights, self.divide, self.measuring = hessian.weights, hessian.divide, hessian.measuring

    def batch_products(self, index: int, vectors: Tensor) -> Tensor:
        scaled = self._scale * vectors
        return self._scale * self._hessian.batch_products(index, scaled).addcmul_(self._decay, scaled)

    def __matmul__(self, vectors: Tensor) -> Tensor:
        scaled = self._scale * vectors
        return self._scale * (self._hessian @ scaled).addcmul_(self._decay, scaled)


_ParamGroup = dict[str, Any]

_KNOWN_OPTIMIZERS = (optim.Adam, optim.SGD, optim.RMSprop)  # AdamW is an Adam with one more setting
_WRAPPERS = {"LightningOptimizer", "AcceleratedOptimizer"}


@dataclass(frozen=True)
class _StabilityLimit:
    """An optimiser with its preconditioner P frozen, for the parameters of one group.

    It oscillates ever wider once P^-1 (H + `decay`) has an eigenvalue above `threshold`.
    """

    threshold: float
    decay: float


def _known_optimizer(optimizer: Any) -> optim.Optimizer:
    if optimizer is None:
        raise InputError(
            "Stability depends on the optimiser. Pass Objective(..., optimizer=optimizer). Several "
            "optimisers have no single threshold; use HessianSpectrum there."
        )
    while _WRAPPERS & {kind.__name__ for kind in type(optimizer).__mro__}:
        optimizer = optimizer.optimizer
    step = inspect.unwrap(getattr(type(optimizer), "step", type))
    if not any(
        isinstance(optimizer, kind) and step is inspect.unwrap(kind.step) for kind in _KNOWN_OPTIMIZERS
    ):
        raise InputError(
            f"The stability threshold of {type(optimizer).__name__} is not known. Use torch's SGD, Adam, "
            "AdamW or RMSprop, or measure the plain eigenvalue with HessianSpectrum."
        )
    if any(group["maximize"] for group in optimizer.param_groups):
        raise InputError("The optimiser has maximize=True. Negate the loss instead.")
    return optimizer


def _stability_limit(optimizer: optim.Optimizer, group: _ParamGroup) -> _StabilityLimit:
    """At the threshold the gradient flips its sign each step, and momentum multiplies it by `gain`."""
    rate, decay = float(group["lr"]), float(group["weight_decay"])
    if isinstance(optimizer, optim.Adam):
        beta = float(group["betas"][0])
        gain = (1 - beta) / (1 + beta)
    elif beta := float(group["momentum"]):
        gain = (1 + 2 * beta if group.get("nesterov") else 1 - group.get("dampening", 0)) / (1 + beta)
    else:
        gain = 1
    shrink, decay = (rate * decay, 0.0) if group.get("decoupled_weight_decay") else (0.0, decay)
    return _StabilityLimit((2 - shrink) / (rate * gain) if rate * gain else math.inf, decay)


def _preconditioner(optimizer: optim.Optimizer, group: _ParamGroup, parameter: Tensor) -> Tensor | None:
    """What the last step divided this parameter's momentum by. None if it has yet to be set.

    torch steps a complex parameter as pairs of reals, and so the result is real.
    """
    if isinstance(optimizer, optim.SGD):
        return torch.ones_like(as_real(parameter.detach()))
    state = optimizer.state.get(parameter)  # indexing would add an entry
    if not state or not (steps := float(state["step"])):
        return None
    if isinstance(optimizer, optim.RMSprop):
        squared_mean = as_real(state["grad_avg"]) ** 2 if group["centered"] else 0
        return (as_real(state["square_avg"]) - squared_mean).clamp(min=0).sqrt() + group["eps"]
    first, second = (1 - float(beta) ** steps for beta in group["betas"])
    squares = as_real(state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"])
    return first * ((squares / second).sqrt() + group["eps"])
