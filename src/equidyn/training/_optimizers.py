"""From the config's `optimizer` section to an optimiser and its learning rates."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, optim

from equidyn.errors import InputError, check_choice, check_integer, check_number


@dataclass(frozen=True)
class OptimizerSettings:
    """The section, checked. The defaults are for stored configs, which lack those keys."""

    lr: float
    weight_decay: float
    schedule: str
    name: str = "adam"
    momentum: float | None = None
    decay: float = 0.9
    decay_every_n_epochs: int = 1
    warmup_steps: int = 0

    def __post_init__(self) -> None:
        check_choice("optimizer.name", self.name, ("adam", "adamw", "sgd"))
        check_number("optimizer.lr", self.lr)
        check_number("optimizer.weight_decay", self.weight_decay, zero=True)
        if self.momentum is not None:
            check_number("optimizer.momentum", self.momentum, zero=True, below=1)
        check_choice("optimizer.schedule", self.schedule, ("cosine", "constant", "linear", "exponential"))
        check_number("optimizer.decay", self.decay)
        if self.decay > 1:
            raise InputError(f"optimizer.decay is {self.decay}, which would raise the rate. Set at most 1.")
        check_integer("optimizer.decay_every_n_epochs", self.decay_every_n_epochs)
        check_integer("optimizer.warmup_steps", self.warmup_steps, least=0)
        defaults = (OptimizerSettings.decay, OptimizerSettings.decay_every_n_epochs)
        if self.schedule != "exponential" and (self.decay, self.decay_every_n_epochs) != defaults:
            warnings.warn(
                f"optimizer.schedule={self.schedule} does not use optimizer.decay or decay_every_n_epochs. "
                "For those, set optimizer.schedule=exponential.",
                stacklevel=1,
            )

    def build(self, parameters: Iterable[Tensor]) -> optim.Optimizer:
        if self.name == "sgd":
            return optim.SGD(parameters, self.lr, self.momentum or 0, weight_decay=self.weight_decay)
        betas = (0.9 if self.momentum is None else float(self.momentum), 0.999)
        kind = optim.Adam if self.name == "adam" else optim.AdamW
        return kind(parameters, self.lr, betas, weight_decay=self.weight_decay)

    def rate(self, step: int, total_steps: int, epoch_steps: int) -> float:
        """The learning rate of the step that follows `step` others.

        The warm-up rises in equal parts to `lr`. `cosine` and `linear` then fall to 0 over the other steps.
        """
        if step < self.warmup_steps:
            return self.lr * (step + 1) / self.warmup_steps
        if self.schedule == "exponential":
            return self.lr * self.decay ** (step // (epoch_steps * self.decay_every_n_epochs))
        done = min((step - self.warmup_steps) / max(total_steps - self.warmup_steps, 1), 1)
        factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.lr * factors[self.schedule]


class RateByStep(optim.lr_scheduler.LRScheduler):
    """Sets the rate to `rate(step)`. Its only state is that count, so it resumes anywhere in an epoch."""

    def __init__(self, optimizer: optim.Optimizer, rate: Callable[[int], float]) -> None:
        self._rate = rate
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        return [self._rate(self.last_epoch)] * len(self.optimizer.param_groups)

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}  # torch's name for the number of steps

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
