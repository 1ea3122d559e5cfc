"""From the config's `callbacks` section to one ProbeCallback a probe."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from equidyn.callbacks import ProbeCallback
from equidyn.errors import InputError, check_choice, check_integer
from equidyn.probes import GradientNoise, Probe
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
    coupled = task.config["model"]["norm"] == "batch" and settings["mode"] == "train"
    trained = task.config["batch_size"]
    callbacks = {}
    for name, section in settings.items():
        if not isinstance(section, Mapping):
            continue
        make_probe = bind(section, f"callbacks.{name}", skip=("enabled", *_SCHEDULE_KEYS))
        if not section.get("enabled", True):
            continue
        every_n_steps, examples, batch_size = (section.get(key, settings[key]) for key in _SCHEDULE_KEYS)
        try:
            probe = make_probe()
            examples, batch_size = _set_size(name, probe, examples, batch_size, trained, coupled)
            callbacks[name] = ProbeCallback(
                [probe],
                _LOSSES[settings["loss"]],
                every_n_steps,
                examples=examples,
                batch_size=batch_size,
                mode=settings["mode"],
                seed=settings["seed"],
            )
        except InputError as error:
            raise InputError(f"In callbacks.{name}: {error}") from None
    return callbacks


def _set_size(
    name: str, probe: Probe, examples: int, batch_size: int | None, trained: int, coupled: bool
) -> tuple[int, int]:
    """A probe's examples and batch size. `coupled` says that the loss uses batch statistics."""
    check_integer("examples", examples)
    fewest_batches = 3 if isinstance(probe, GradientNoise) else 1
    if batch_size is None and coupled:  # the batch size is part of the function that is trained
        batch_size, examples = trained, max(examples, fewest_batches * trained)
    elif batch_size is None:  # enough batches for a standard error
        batch_size = max(min(trained, examples // 4), 1)
    check_integer("batch_size", batch_size)
    if examples <= (fewest_batches - 1) * batch_size:
        raise InputError("Gradient noise compares batches. Make examples at least 3 times batch_size.")
    if coupled and batch_size != trained:
        warnings.warn(
            f"callbacks.{name} measures batch norm on batches of {batch_size}, and training uses "
            f"{trained}, so it measures another function than is trained.",
            stacklevel=1,
        )
    return examples, batch_size
