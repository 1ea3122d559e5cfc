"""Trying a user's optimiser and scheduler on a made-up loss, so that what would fail is refused up front."""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from equidyn.config.schema import keys
from equidyn.errors import InputError, first_line, nearest
from equidyn.objective import forked_randomness
from equidyn.training._optimizers import bind_optimizer, build_optimizer, build_scheduler, sets_rates
from equidyn.training._probes import uses_batch_statistics
from equidyn.training._scheduling import interval_of
from equidyn.training._stepping import Stepping, is_averaging, parameters_of, set_parameters
from equidyn.training._tasks import Task


def check_optimizer(config: Mapping[str, Any]) -> None:
    """Refuse keys of `optimizer` and `scheduler` that nothing would read."""
    optimizer, scheduler = config["optimizer"], config.get("scheduler", {})
    for name, section, choice in (("optimizer", optimizer, "name"), ("scheduler", scheduler, "schedule")):
        if section.get("_target_"):
            continue
        if optimizer[choice] == "custom":
            raise InputError(
                f"optimizer.{choice}=custom stands for a class. Name it with {name}._target_=..."
            )
        for key in section.keys() - (keys(name) if name == "optimizer" else {"_target_"}):
            raise InputError(
                f"{name}.{key} is not read without {name}._target_.{nearest(key, keys(name).keys() - {key})} "
                "Name a class there, or leave the key out."
            )
    if optimizer.get("_target_"):
        bind_optimizer(optimizer)
    if scheduler.get("_target_") and optimizer["warmup_steps"]:
        raise InputError(
            "scheduler._target_ sets every rate. Set optimizer.warmup_steps=0, and warm up with SequentialLR."
        )
    monitor, is_classifier = scheduler.get("monitor"), config["task"]["name"] == "classify"
    if monitor not in (None, "val/loss") and (monitor == "val/accuracy") != is_classifier:
        raise InputError(f"This task has no {monitor}. Set scheduler.monitor=val/loss.")


def try_optimizer(task: Task, processes: int) -> Stepping:
    """Find out how the optimiser steps, and whether the run can use it. `task` is left as it was."""
    config = task.config
    names = [config.get(section, {}).get("_target_") for section in ("optimizer", "scheduler")]
    if not any(names) and config["optimizer"]["name"] != "muon":
        return Stepping()
    culprit = " with ".join(filter(None, names)) or "Muon"
    try:
        with _restoring(task.network), warnings.catch_warnings(action="ignore"):
            trial = _Trial(task, Stepping(needs_gradient_first=_needs_gradient_first(task)))
            trial.step()
            saved = trial.saved()
            is_exact = trial.resumes_exactly_from(saved)
    except InputError:
        raise
    except Exception as error:  # a user's class may raise anything
        hint = " For torch's Muon on filters, set optimizer.name=muon." if "Muon" in str(error) else ""
        raise InputError(
            f"{culprit} fails in a trial on this network. {type(error).__name__}: {first_line(error)}. "
            f"Correct the optimizer.* or scheduler.* keys.{hint}"
        ) from error
    if not is_exact:
        warnings.warn(
            f"{culprit} steps differently after load_state_dict, so a resumed or lengthened run will differ "
            "from an unbroken one. Keep all of its state in its state_dict.",
            stacklevel=1,
        )
    stepping = replace(trial.stepping, repeats_closure=trial.calls > 1, state_bytes=trial.state_bytes())
    if stepping.repeats_closure:
        _check_repeated_closure(config["trainer"], processes, culprit)
    if trial.scheduler is not None:
        _check_scheduler(config, trial.scheduler)
    if is_averaging(trial.optimizer) and uses_batch_statistics(task, "train"):
        warnings.warn(
            f"{culprit} is evaluated at averaged weights, with batch norm's running statistics of the "
            "trained ones, which distorts val/* and test/*. Prefer another norm.",
            stacklevel=1,
        )
    return stepping


@contextmanager
def _restoring(network: nn.Module) -> Iterator[None]:
    weights = parameters_of(network)
    try:
        with forked_randomness():
            yield
    finally:
        set_parameters(network, weights)
        network.zero_grad()


def _needs_gradient_first(task: Task) -> bool:
    trial = _Trial(task, Stepping())
    with _restoring(task.network), suppress(Exception):  # a fault of another kind shows again in the trial
        trial.step()
    return not trial.calls


class _Trial:
    """A new optimiser and scheduler for the task's network. `calls` counts the last step's closure calls."""

    def __init__(self, task: Task, stepping: Stepping) -> None:
        self.task, self.stepping, self.calls = task, stepping, 0
        self.optimizer = build_optimizer(task.config["optimizer"], task.network)
        stepping.prepare(self.optimizer)
        self._section = task.config.get("scheduler", {})
        self.scheduler = None
        if self._section.get("_target_"):
            self.scheduler = build_scheduler(self._section, self.optimizer)
        elif sets_rates(task.config) and any(g.get("lr") is None for g in self.optimizer.param_groups):
            raise InputError(
                f"{type(self.optimizer).__name__} has no learning rate to schedule. "
                "Set optimizer.schedule=constant optimizer.warmup_steps=0."
            )

    def step(self) -> None:
        self.calls = 0
        self.optimizer.step(closure=self._closure)  # type: ignore[arg-type]
        if self.scheduler is not None:
            self.scheduler.step(*[1.0] if interval_of(self._section, self.scheduler) == "validation" else [])

    @torch.enable_grad()
    def _closure(self) -> Tensor:
        self.calls += 1
        self.optimizer.zero_grad()
        weights = [p for p in self.task.network.parameters() if p.requires_grad]
        loss = torch.stack([((p - 1).abs().square() + 1).sqrt().mean() for p in weights]).sum()
        loss.backward()
        return loss.detach()

    def saved(self) -> dict[str, Any]:
        """The weights and all state, after a trip through a file as a checkpoint makes it."""
        state = {
            "weights": parameters_of(self.task.network),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler and self.scheduler.state_dict(),
        }
        file = io.BytesIO()
        try:
            torch.save(state, file)
            return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        except Exception as error:  # torch has no one type for these
            raise InputError(
                "The state_dict of the optimiser or the scheduler holds more than tensors and plain Python "
                f"data ({type(error).__name__}), so checkpoints could not be loaded. Store only those."
            ) from error

    def resumes_exactly_from(self, saved: Mapping[str, Any]) -> bool:
        resumed, ends = _Trial(self.task, self.stepping), []
        resumed.optimizer.load_state_dict(saved["optimizer"])
        if resumed.scheduler is not None:
            resumed.scheduler.load_state_dict(saved["scheduler"])
        calls = self.calls
        for trial in (self, resumed):
            set_parameters(self.task.network, saved["weights"])
            with forked_randomness():
                trial.step()
            ends.append([p.nan_to_num() for p in parameters_of(self.task.network).values()])
        self.calls = max(self.calls, calls)
        return all(map(torch.equal, *ends))

    def state_bytes(self) -> int:
        leaves = tree_leaves(self.optimizer.state_dict()["state"])
        return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))


def _check_repeated_closure(trainer: Mapping[str, Any], processes: int, culprit: str) -> None:
    start = f"{culprit} evaluates the loss several times in a step"
    if trainer.get("accumulate_grad_batches", 1) > 1:
        raise InputError(
            f"{start}, and would see only the last of the accumulated batches again. "
            "Set trainer.accumulate_grad_batches=1, and raise batch_size."
        )
    if processes > 1:
        raise InputError(f"{start}, and each process would decide by its own loss. Use one device.")
    if str(trainer.get("precision")) in ("16", "16-mixed"):
        raise InputError(f"{start}, which a gradient scaler cannot do. Set trainer.precision=bf16-mixed.")


def _check_scheduler(config: Mapping[str, Any], scheduler: Any) -> None:
    section, trainer = config["scheduler"], config["trainer"]
    interval = interval_of(section, scheduler)
    if interval == "validation" and "interval" in section:
        raise InputError(f"{section['_target_']} steps after each validation. Leave out scheduler.interval.")
    if interval == "validation" and trainer.get("limit_val_batches") == 0:
        raise InputError(
            f"{section['_target_']} follows a validation score. Raise trainer.limit_val_batches."
        )


def check_scheduler_length(task: Task, steps: int, epochs: int) -> None:
    """Refuse a scheduler that ends before the run, and warn of a cosine that rises again within it."""
    section = task.config.get("scheduler", {})
    if not section.get("_target_"):
        return
    with _restoring(task.network):
        scheduler = _Trial(task, task.stepping).scheduler
    unit = section.get("interval", "step")
    length = epochs if unit == "epoch" else steps
    if (total := getattr(scheduler, "total_steps", length)) < length:
        raise InputError(
            f"{section['_target_']} ends after {total} {unit}s, and the run has {length}. "
            f"Set scheduler.total_steps={length}."
        )
    if (period := getattr(scheduler, "T_max", length)) < length:
        warnings.warn(
            f"scheduler.T_max is {period} {unit}s, and the run has {length}, so its rate rises again. "
            "scheduler.interval chooses between steps and epochs.",
            stacklevel=1,
        )
