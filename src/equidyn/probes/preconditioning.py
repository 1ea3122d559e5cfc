"""The Hessian as an optimiser meets it, and the eigenvalue above which that optimiser is unstable."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim

from equidyn.curvature import Hessian
from equidyn.errors import InputError, check_number
from equidyn.objective import Objective, as_real
from equidyn.probes.protocol import Unmeasurable

_LinearMap = Callable[[Tensor], Tensor]

Preconditioner = Callable[[Any, nn.Parameter], Tensor | float | _LinearMap | None]
"""`preconditioner(optimizer, parameter)` gives that parameter's block of P; see `Stability`."""

Threshold = float | Callable[[Any], float]
"""The eigenvalue above which steps are unstable, or a function from the optimiser to it."""


class PreconditionedHessian:
    """S (H + decay) S for a symmetric S = P^-1/2. It is symmetric, with the eigenvalues of P^-1 (H + decay).

    `scale` multiplies the columns of an `[n, k]` matrix by S, and `decay` is a flat vector.
    """

    def __init__(self, hessian: Hessian, scale: _LinearMap, decay: Tensor) -> None:
        self._hessian, self._scale, self._decay = hessian, scale, decay[:, None]
        self.shape, self.dtype, self.device = hessian.shape, hessian.dtype, hessian.device
        self.weights, self.divide, self.measuring = hessian.weights, hessian.divide, hessian.measuring

    def batch_products(self, index: int, vectors: Tensor) -> Tensor:
        """The same matrix with one batch's Hessian, times `[n, k]` vectors."""
        scaled = self._scale(vectors)
        return self._scale(self._hessian.batch_products(index, scaled).addcmul_(self._decay, scaled))

    def __matmul__(self, vectors: Tensor) -> Tensor:
        scaled = self._scale(vectors)
        return self._scale((self._hessian @ scaled).addcmul_(self._decay, scaled))


def preconditioned_hessian(
    objective: Objective,
    finite_difference: bool = False,
    preconditioner: Preconditioner | None = None,
    threshold: Threshold | None = None,
) -> tuple[PreconditionedHessian | None, float | None]:
    """The matrix whose top eigenvalue `objective.optimizer` meets, and the threshold of its stability.

    The matrix is None while the optimiser has no preconditioner yet, or moves nothing. The threshold is None
    at a learning rate of 0, and for a `preconditioner` that comes without one. It raises `Unmeasurable` for
    an optimiser whose rule is not known.
    """
    scale: _LinearMap | None
    if preconditioner is None:
        limit, diagonal, decay = _scaling(objective, _known_optimizer(objective.optimizer))
        scale = diagonal[:, None].mul if diagonal.any() else None
    else:
        optimizer, decay = _unwrapped(objective.optimizer), torch.zeros_like(objective.point())
        scale, limit = _own_scale(objective, optimizer, preconditioner), _own_limit(optimizer, threshold)
    matrix = scale and PreconditionedHessian(Hessian(objective, finite_difference), scale, decay)
    return matrix, limit if limit < math.inf else None


def why_null(has_matrix: bool, has_threshold: bool, preconditioner: Preconditioner | None) -> str:
    """The reason for the values that are None, by what `preconditioned_hessian` gave."""
    if preconditioner is None and not has_threshold:
        return "The learning rate is 0, so there is no threshold of stability."
    if preconditioner is None:
        return "The optimiser has no preconditioner before its first step."
    return (
        "No finite threshold was given." if has_matrix else "The preconditioner leaves out every parameter."
    )


def check_optimizer(optimizer: Any, preconditioner: Preconditioner | None = None) -> None:
    """Raise `Unmeasurable` if `preconditioned_hessian` would for this optimiser."""
    if preconditioner is None:
        _known_optimizer(optimizer)


def check_preconditioner(preconditioner: Preconditioner | None, threshold: Threshold | None) -> None:
    """Refuse bad settings when a probe is made, not when it first runs."""
    if preconditioner is not None and not callable(preconditioner):
        raise InputError(f"preconditioner is {preconditioner!r}. Pass a function of (optimizer, parameter).")
    if threshold is not None and preconditioner is None:
        raise InputError("threshold belongs to a preconditioner. Pass one too, which returns 1 if P = 1.")
    if threshold is not None and not callable(threshold):
        check_number("threshold", threshold)


def _own_limit(optimizer: Any, threshold: Threshold | None) -> float:
    if threshold is None:
        return math.inf
    limit = float(threshold(optimizer) if callable(threshold) else threshold)
    if not limit > 0:
        raise InputError(f"threshold gave {limit}. Return a positive eigenvalue, such as 2 / lr.")
    return limit


def _own_scale(objective: Objective, optimizer: Any, preconditioner: Preconditioner) -> _LinearMap | None:
    """P^-1/2 on the columns of a matrix. None if no parameter has a block."""
    with torch.no_grad():
        named = objective.named_parameters()
        blocks = [_own_block(name, p, preconditioner(optimizer, p)) for name, p in named.items()]
    if all(block is None for block in blocks):
        return None
    shapes = [as_real(p).shape for p in named.values()]

    @torch.no_grad()
    def scale(vectors: Tensor) -> Tensor:
        result = torch.zeros_like(vectors)
        sizes = [shape.numel() for shape in shapes]
        for block, shape, rows, own in zip(
            blocks, shapes, vectors.split(sizes), result.split(sizes), strict=True
        ):
            if block is not None:
                columns = (column.clone(memory_format=torch.contiguous_format) for column in rows.T)
                own.copy_(torch.stack([block(column.view(shape)).flatten() for column in columns], 1))
        return result

    return scale


def _own_block(name: str, parameter: Tensor, block: Tensor | float | _LinearMap | None) -> _LinearMap | None:
    """P^-1/2 on a tensor in the parameter's shape."""
    if block is None:
        return None
    if callable(block):
        return partial(_keeping_shape, name, block)
    like = as_real(parameter)
    diagonal = torch.as_tensor(block, dtype=like.dtype, device=like.device)
    if diagonal.ndim and (
        diagonal.ndim != like.ndim
        or any(n not in (1, m) for n, m in zip(diagonal.shape, like.shape, strict=True))
    ):
        raise InputError(
            f"preconditioner gave the shape {tuple(diagonal.shape)} for {name}, not {tuple(like.shape)}. "
            "Return the diagonal of P in that shape, or a function that multiplies by P^-1/2."
        )
    if not (diagonal > 0).all():
        raise InputError(
            f"preconditioner gave entries that are not positive for {name}. Return what the step divides "
            "the gradient by, with its epsilon."
        )
    return diagonal.rsqrt().mul


def _keeping_shape(name: str, multiply: _LinearMap, tensor: Tensor) -> Tensor:
    result = multiply(tensor)
    if not isinstance(result, Tensor) or result.shape != tensor.shape:
        raise InputError(f"P^-1/2 of {name} must return a tensor of the shape {tuple(tensor.shape)}.")
    return result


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
        if moves and (divisor := _divisor(optimizer, groups[p], p)) is not None:
            own_scale.copy_((divisor.flatten() * (limits[p].threshold / threshold)).rsqrt())
            own_decay.fill_(limits[p].decay)
    return threshold, scale, decay


_ParamGroup = dict[str, Any]

_KNOWN_OPTIMIZERS = (optim.Adam, optim.SGD, optim.RMSprop)  # AdamW is an Adam with one more setting
_WRAPPERS = {"LightningOptimizer", "AcceleratedOptimizer"}
_ALTERNATIVES = (
    "probes.UpdateCurvature (callbacks.update) measures the step of any optimiser, and Stability takes "
    "your own preconditioner and threshold."
)


@dataclass(frozen=True)
class _StabilityLimit:
    """An optimiser with its preconditioner P frozen, for the parameters of one group.

    It oscillates ever wider once P^-1 (H + `decay`) has an eigenvalue above `threshold`.
    """

    threshold: float
    decay: float


def _known_optimizer(optimizer: Any) -> optim.Optimizer:
    if optimizer is None:
        raise Unmeasurable(
            "The edge of stability depends on the optimiser. Pass Objective(..., optimizer=optimizer). "
            f"Several optimisers have no single threshold. {_ALTERNATIVES}"
        )
    optimizer = _unwrapped(optimizer)
    step = inspect.unwrap(getattr(type(optimizer), "step", type))
    if not any(
        isinstance(optimizer, kind) and step is inspect.unwrap(kind.step) for kind in _KNOWN_OPTIMIZERS
    ):
        raise Unmeasurable(
            f"The stability threshold of {type(optimizer).__name__} is not known, only those of torch's SGD, "
            f"Adam, AdamW and RMSprop. {_ALTERNATIVES}"
        )
    if any(group["maximize"] for group in optimizer.param_groups):
        raise Unmeasurable(f"The optimiser has maximize=True. Negate the loss instead. {_ALTERNATIVES}")
    return optimizer


def _unwrapped(optimizer: Any) -> Any:
    while _WRAPPERS & {kind.__name__ for kind in type(optimizer).__mro__}:
        optimizer = optimizer.optimizer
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


def _divisor(optimizer: optim.Optimizer, group: _ParamGroup, parameter: Tensor) -> Tensor | None:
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
