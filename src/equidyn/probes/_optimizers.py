"""What torch's optimisers do to a quadratic: their preconditioners, and the curvature that they can bear."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim

from equidyn.errors import InputError
from equidyn.objective import as_real

Group = dict[str, Any]

_KNOWN = (optim.Adam, optim.SGD, optim.RMSprop)  # AdamW is an Adam with one more setting
_WRAPPERS = {"LightningOptimizer", "AcceleratedOptimizer"}


@dataclass(frozen=True)
class Rule:
    """An optimiser with its preconditioner P frozen, for the parameters of one group.

    It oscillates ever wider once P^-1 (H + `decay`) has an eigenvalue above `threshold`.
    """

    threshold: float
    decay: float


def known_optimizer(optimizer: Any) -> optim.Optimizer:
    if optimizer is None:
        raise InputError(
            "Stability depends on the optimiser. Pass Objective(..., optimizer=optimizer). Several "
            "optimisers have no single threshold; use HessianSpectrum there."
        )
    while _WRAPPERS & {kind.__name__ for kind in type(optimizer).__mro__}:
        optimizer = optimizer.optimizer
    step = inspect.unwrap(getattr(type(optimizer), "step", type))
    if not any(isinstance(optimizer, kind) and step is inspect.unwrap(kind.step) for kind in _KNOWN):
        raise InputError(
            f"The stability threshold of {type(optimizer).__name__} is not known. Use torch's SGD, Adam, "
            "AdamW or RMSprop, or measure the plain eigenvalue with HessianSpectrum."
        )
    if any(group["maximize"] for group in optimizer.param_groups):
        raise InputError("The optimiser has maximize=True. Negate the loss instead.")
    return optimizer


def rule_of(optimizer: optim.Optimizer, group: Group) -> Rule:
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
    return Rule((2 - shrink) / (rate * gain) if rate * gain else math.inf, decay)


def preconditioner(optimizer: optim.Optimizer, group: Group, parameter: Tensor) -> Tensor | None:
    """What the last step divided this parameter's momentum by. None if it has yet to be set.

    torch steps a complex parameter as pairs of reals, and so the result is real.
    """
    if isinstance(optimizer, optim.SGD):
        return torch.ones_like(as_real(parameter.detach()))
    state = optimizer.state.get(parameter)  # indexing would add an entry
    if not state or not (steps := float(state["step"])):
        return None
    if isinstance(optimizer, optim.RMSprop):
        variance = as_real(state["square_avg"]) - (
            as_real(state["grad_avg"]) ** 2 if group["centered"] else 0
        )
        return variance.clamp(min=0).sqrt() + group["eps"]
    first, second = (1 - float(beta) ** steps for beta in group["betas"])
    squares = as_real(state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"])
    return first * ((squares / second).sqrt() + group["eps"])
