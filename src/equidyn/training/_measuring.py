"""From the config's `callbacks` section to one ProbeCallback a probe."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from equidyn.callbacks import ProbeCallback
from equidyn.errors import InputError, check_choice, check_integer
from equidyn.probes import GradientNoise
from equidyn.targets import bind
from equidyn.training._tasks import Batch, Task

_SCHEDULE_KEYS = ("every_n_steps", "examples", "batch_size")  # a probe's own section may override these


def _total_loss(task: Task, batch: Batch) -> Tensor:
    return task.penalised_scores(batch)["loss"]


def _task_loss(task: Task, batch: Batch) -> Tensor:
    return task.training_scores(batch)["loss"]


def _penalty_loss(task: Task, batch: Batch) -> Tensor:
    penalty = task.penalty()
    assert penalty is not None, "refused when the callbacks were built"
    return penalty


_LOSSES = {"total": _total_loss, "task": _task_loss, "penalty": _penalty_loss}


def probe_callbacks(settings: Mapping[str, Any], task: Task) -> dict[str, ProbeCallback]:
    check_choice("callbacks.loss", settings["loss"], _LOSSES)
    if settings["loss"] == "penalty" and task.penalty() is None:
        raise InputError("callbacks.loss=penalty needs a relaxed model; this one has no penalty. Use total.")
    callbacks = {}
    for name, section in settings.items():
        if not isinstance(section, Mapping) or not section.get("enabled", True):
            continue
        schedule = {key: section.get(key, settings[key]) for key in _SCHEDULE_KEYS}
        make_probe = bind(section, f"callbacks.{name}", skip=("enabled", *_SCHEDULE_KEYS))
        try:
            for key, value in schedule.items():
                check_integer(key, value)
            probe = make_probe()
            if isinstance(probe, GradientNoise) and schedule["examples"] <= schedule["batch_size"]:
                raise InputError(
                    "Gradient noise compares batches. Make examples at least 3 times batch_size."
                )
            callbacks[name] = ProbeCallback(
                [probe], _LOSSES[settings["loss"]], mode=settings["mode"], seed=settings["seed"], **schedule
            )
        except InputError as error:
            raise InputError(f"In callbacks.{name}: {error}") from None
    return callbacks
