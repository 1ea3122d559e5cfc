"""Building the optimiser that the config's section `optimizer` describes, and its learning rates."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn, optim

from equidyn.config.schema import keys
from equidyn.config.targets import bind
from equidyn.errors import InputError
from equidyn.muon import Muon

_PASSED_ON = ("lr", "weight_decay", "momentum")  # the schema's other keys are equidyn's alone


def build_optimizer(settings: Mapping[str, Any], network: nn.Module) -> optim.Optimizer:
    """The optimiser of `network`'s parameters."""
    if settings.get("_target_"):
        return _build_target(settings, network)
    lr, momentum, decay = settings["lr"], settings["momentum"], settings["weight_decay"]
    if settings["name"] == "muon":
        return Muon(network, lr, decay, 0.95 if momentum is None else momentum)
    if settings["name"] == "sgd":
        return optim.SGD(network.parameters(), lr, momentum or 0, weight_decay=decay)
    kind = optim.Adam if settings["name"] == "adam" else optim.AdamW
    betas = (0.9 if momentum is None else float(momentum), 0.999)
    return kind(network.parameters(), lr, betas, weight_decay=decay)


def bind_optimizer(settings: Mapping[str, Any]) -> partial[Any]:
    """`optimizer._target_` with its arguments.

    Every config has a rate, a weight decay and a momentum. The class gets those that it takes, and one that
    it does not take is refused unless it is zero or unset.
    """
    own = keys("optimizer").keys() - {"_target_"}
    build = bind(settings, "optimizer", skip=own)
    taken = inspect.signature(build.func).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in taken.values())
    arguments = {key: _argument(value, f"optimizer.{key}") for key, value in build.keywords.items()}
    for key in _PASSED_ON:
        if key in taken or (takes_any and settings[key]):
            arguments |= {} if settings[key] is None else {key: settings[key]}
        elif settings[key] and key != "lr":
            fix = "Set optimizer.betas instead" if key == "momentum" and "betas" in taken else None
            raise InputError(
                f"{settings['_target_']} has no argument {key}. "
                f"{fix or f'Set optimizer.{key}=0'}, or choose another optimiser."
            )
    return partial(build.func, **arguments)


def _build_target(settings: Mapping[str, Any], network: nn.Module) -> optim.Optimizer:
    build = bind_optimizer(settings)
    takes_model = next(iter(inspect.signature(build.func).parameters), None) == "model"
    optimizer = build(network if takes_model else list(network.parameters()))
    if not isinstance(optimizer, optim.Optimizer):
        raise InputError(
            f"{settings['_target_']} gave a {type(optimizer).__name__}. Name a torch.optim.Optimizer."
        )
    return optimizer


def build_scheduler(section: Mapping[str, Any], optimizer: optim.Optimizer, name: str = "scheduler") -> Any:
    """The scheduler that the config's section `scheduler` describes, or one among its arguments."""
    build = bind(section, name, skip=keys("scheduler").keys() - {"_target_"} if name == "scheduler" else ())
    arguments = {key: _argument(value, f"{name}.{key}", optimizer) for key, value in build.keywords.items()}
    if "optimizer" in inspect.signature(build.func).parameters:  # ChainedScheduler has it second
        return build.func(optimizer=optimizer, **arguments)
    return build.func(optimizer, **arguments)


def _argument(value: Any, name: str, optimizer: optim.Optimizer | None = None) -> Any:
    """A `_target_` within an argument gives a scheduler of `optimizer`, or else the class or function."""
    if isinstance(value, list):
        return [_argument(item, f"{name}.{index}", optimizer) for index, item in enumerate(value)]
    if not (isinstance(value, Mapping) and value.get("_target_")):
        return value
    build = bind(value, name)
    if optimizer and isinstance(build.func, type) and issubclass(build.func, optim.lr_scheduler.LRScheduler):
        return build_scheduler(value, optimizer, name)
    return build if build.keywords else build.func


def learning_rate(settings: Mapping[str, Any], step: int, total_steps: int, epoch_steps: int) -> float:
    """The learning rate of the step that follows `step` others.

    The warm-up rises in equal parts to `lr`. `cosine` and `linear` then fall to 0 over the other steps.
    """
    lr, warmup = settings["lr"], settings["warmup_steps"]
    if step < warmup:
        return lr * (step + 1) / warmup
    if settings["schedule"] == "exponential":
        return lr * settings["decay"] ** (step // (epoch_steps * settings["decay_every_n_epochs"]))
    done = min((step - warmup) / max(total_steps - warmup, 1), 1)
    factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return lr * factors[settings["schedule"]]


def sets_rates(config: Mapping[str, Any]) -> bool:
    """Whether `learning_rate` applies. At a constant rate a user's optimiser is left to adapt its own."""
    settings = config["optimizer"]
    if config.get("scheduler", {}).get("_target_"):
        return False
    return not settings.get("_target_") or settings["schedule"] != "constant" or settings["warmup_steps"] > 0


class RateByStep(optim.lr_scheduler.LRScheduler):
    """Sets the rate to `rate(step)`. Its only state is that count, so it resumes anywhere in an epoch.

    A parameter group that starts at another rate than `lr` keeps its ratio to it.
    """

    def __init__(self, optimizer: optim.Optimizer, rate: Callable[[int], float], lr: float) -> None:
        self._rate, self._ratios = rate, [group["lr"] / lr for group in optimizer.param_groups]
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        return [self._rate(self.last_epoch) * ratio for ratio in self._ratios]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}  # torch's name for the number of steps

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
