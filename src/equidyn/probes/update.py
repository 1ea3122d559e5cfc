"""The loss's curvature along the step that the optimiser really took."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from equidyn.errors import MeasurementError, check_number, first_line
from equidyn.linalg import length
from equidyn.nulls import explained, renamed
from equidyn.objective import Objective, as_real
from equidyn.precision import is_narrow
from equidyn.probes.protocol import MemoryUse, Metrics, divisible, read_only
from equidyn.probes.uncertainty import mean_stderr, ratio_stderr, too_few

NO_STEP = "No step has been taken yet."
UNSEEN = "It needs the weights before the step, which only a monitor during training sees."
CHANGED = "The set of trainable parameters changed at this step."

_NAMES = ("curvature", "curvature_stderr", "slope", "slope_stderr", "ratio", "ratio_stderr", "norm")

# The derivatives at 0 of the cubic through four points. With three, the third derivative would spoil the
# slope, by over 100% late in training.
_NODES = (-1, -1 / 2, 1 / 2, 1)
_FIRST = (1 / 6, -4 / 3, 4 / 3, -1 / 6)
_SECOND = (4 / 3, -4 / 3, -4 / 3, 4 / 3)
_MOST_ROUNDING = 0.01  # as a share of a derivative
_LEAST_SCALE = 0.125  # a smaller loss still has the rounding of its terms, as a cross-entropy near 0 does


class _Seen(NamedTuple):
    step: int
    weights: dict[str, Tensor] | None  # None if they were not those that are trained


@dataclass(frozen=True)
class _Derivative:
    value: float
    by_batch: list[float]
    is_resolved: bool  # whether it stands well above the losses' rounding


@dataclass(frozen=True)
class UpdateCurvature:
    """The loss along the last step d, at the weights w from which it started. It serves any optimiser.

    - `update/curvature`: d^T H d / d^T d.
    - `update/slope`: g^T d / ||d||, which is negative if the step points downhill on the measuring set.
    - `update/ratio`: d^T H d / (-2 g^T d). To second order, 1/2 is a step to the lowest point of its line,
      and 1 is one that no longer lowers the loss. It is None unless the slope is negative.
    - `update/norm`: ||d||. If that is 0, as for a step that a gradient scaler skipped, the others are None.

    The first three have a `_stderr` over data. They come from four forward passes on the line through w,
    which are repeated in float64 where float32's rounding could reach 1% of a value. Unlike autograd, they
    count the kinks within `distance`, such as a ReLU's, as curvature.

    d is the change in the weights between two calls of `observe`, which a monitor makes. So all is None at
    step 0, and, with a warning, for a checkpoint that is measured afterwards.

    Args:
        distance: How far from w the passes reach.

    Examples:
        >>> from equidyn import Monitor
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> objective = Objective(model, lambda model, x: model(x).square().mean(), [torch.tensor([[3.0]])])
        >>> monitor = Monitor(objective, [UpdateCurvature()], every_n_steps=1)
        >>> _ = monitor.step(0)
        >>> model.weight.data *= -1  # across the valley, to the same height
        >>> metrics = monitor.step(1)
        >>> round(metrics["update/curvature"]), round(metrics["update/ratio"], 1)
        (18, 1.0)
    """

    distance: float = 0.01
    # The last two steps, since one may be measured after it is seen.
    _seen: list[_Seen] = field(default_factory=list, init=False, repr=False, compare=False)
    of_few_batches = True
    looks_back = 1

    def __post_init__(self) -> None:
        check_number("distance", self.distance)

    @read_only
    def observe(self, objective: Objective, step: int) -> None:
        """Keep a copy of the weights after this `step`."""
        self._seen[:] = [seen for seen in self._seen if seen.step < step][-1:]
        self._seen.append(_Seen(step, _trained_weights(objective, step)))

    def state_dict(self) -> dict[str, Any]:
        """The weights of the last two steps."""
        return {"seen": [list(seen) for seen in self._seen]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state_dict()`."""
        self._seen[:] = [_Seen(*seen) for seen in state["seen"]]

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`. In float64 a pass takes twice its memory."""
        return MemoryUse("loss", vectors=20, other_passes=("loss",))

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        return renamed(self._measure(objective), "update/{}".format)

    def _measure(self, objective: Objective) -> Metrics:
        metrics: Metrics = dict.fromkeys(_NAMES)
        if isinstance(ends := self._last_step(objective), str):
            return explained(metrics, ends)
        start, update = ends[0], ends[1] - ends[0]
        if not math.isfinite(norm := length(update)):
            raise MeasurementError("The weights are not finite. Has training diverged?")
        metrics["norm"] = norm
        if norm == 0:
            return explained(metrics, "The step did not move the weights, as at a learning rate of 0.")
        found = self._derivatives(objective, start, update / norm)
        for name, derivative in found.items():
            metrics[name] = derivative.value
            metrics[f"{name}_stderr"] = mean_stderr(objective, derivative.by_batch)
        slope, curvature = found.get("slope"), found.get("curvature")
        if slope and curvature and slope.value < 0 and slope.is_resolved:
            scaled = [-norm / 2 * value for value in curvature.by_batch]
            metrics["ratio"] = objective.mean(scaled) / slope.value
            metrics["ratio_stderr"] = ratio_stderr(objective, scaled, slope.by_batch)
        reasons = dict.fromkeys(
            ("slope", "curvature", "ratio"), "The loss changes too little for its precision."
        )
        if slope and curvature and slope.is_resolved:
            reasons["ratio"] = "The step does not point downhill on the measuring set."
        if len(objective.batches) > 1:
            return explained(
                metrics, reasons | {"*_stderr": "The slope cannot be told from 0 over the batches."}
            )
        return explained(metrics, reasons | {"*_stderr": too_few(2)})

    def _last_step(self, objective: Objective) -> tuple[Tensor, Tensor] | str:
        """The flat weights before and after it, or the reason why they are not known."""
        named, step = objective.named_parameters(), objective.step
        if step == 0:
            return NO_STEP
        seen = [seen for seen in self._seen if step is None or seen.step <= step]
        # A step that was seen is taken as it was then: validation may have swapped the weights since.
        if not seen or seen[-1].step != step:
            step = step or (seen[-1].step + 1 if seen else 0)
            seen.append(_Seen(step, _trained_weights(objective, step)))
        before, after = seen[-2:] if len(seen) > 1 else (None, seen[0])
        if before is None:
            reason = UNSEEN
        elif after.step - before.step > 1 and not objective.step_may_jump:
            reason = "The monitor has missed steps. Call it after each, and count one for all optimisers."
        elif before.weights is None or after.weights is None:
            reason = "The schedule-free optimiser was in eval mode. Call the monitor before optimizer.eval()."
        elif not _shapes(before.weights) == _shapes(after.weights) == _shapes(named):
            reason = CHANGED
        else:
            return _flat(before.weights, named), _flat(after.weights, named)
        warnings.warn(f"UpdateCurvature gives no values. {reason}", stacklevel=1)
        return reason

    def _derivatives(self, objective: Objective, start: Tensor, direction: Tensor) -> dict[str, _Derivative]:
        """The slope and the curvature, without what the available precision cannot give."""
        with objective.measuring():
            found = _differences(objective, start, direction, self.distance)
            resolved = {name: derivative for name, derivative in found.items() if derivative.is_resolved}
            if len(resolved) == len(found) or not is_narrow(start.dtype):
                return found
            try:
                with objective.in_float64():
                    return _differences(objective, start.double(), direction.double(), self.distance)
            except (RuntimeError, TypeError) as error:  # Apple's GPUs have no float64
                warnings.warn(
                    f"UpdateCurvature leaves values out. Within distance={self.distance} the loss changes "
                    f"too little for float32, and it does not run in float64: {first_line(error)}. "
                    "Raise distance.",
                    stacklevel=1,
                )
                return resolved


def _differences(
    objective: Objective, start: Tensor, direction: Tensor, distance: float
) -> dict[str, _Derivative]:
    """The first and second derivative of the loss along the unit vector `direction`, at `start`."""
    back, losses = start - objective.point(), []
    for node in _NODES:
        with objective.displaced(back + node * distance * direction):
            losses.append(objective.batch_losses())
    scale = max(_LEAST_SCALE, objective.mean([abs(loss) for loss in losses[0]]))
    rounding = torch.finfo(start.dtype).eps * scale

    def derivative(coefficients: Sequence[float], order: int) -> _Derivative:
        factors = [coefficient / distance**order for coefficient in coefficients]
        by_batch = [
            math.fsum(factor * loss for factor, loss in zip(factors, own, strict=True))
            for own in zip(*losses, strict=True)
        ]
        value = objective.mean(by_batch)
        return _Derivative(value, by_batch, rounding * math.hypot(*factors) < _MOST_ROUNDING * abs(value))

    return {"slope": derivative(_FIRST, 1), "curvature": derivative(_SECOND, 2)}


def _trained_weights(objective: Objective, step: int) -> dict[str, Tensor] | None:
    """A copy by name. None while a schedule-free optimiser has put its average in their place."""
    if step > 0 and (optimizer := objective.optimizer) is not None:
        flag = getattr(optimizer, "train_mode", None)
        if any(group.get("train_mode", flag) is False for group in optimizer.param_groups):
            return None
    named = objective.named_parameters()
    with torch.no_grad():  # it runs at every step, so it copies in one call
        return dict(zip(named, torch._foreach_mul(list(named.values()), 1), strict=True))


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}


def _flat(weights: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> Tensor:
    return torch.cat([as_real(weights[name].to(parameter)).flatten() for name, parameter in like.items()])
