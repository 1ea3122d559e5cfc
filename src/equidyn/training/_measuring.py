"""From the config's `callbacks` section to a plan for each probe, during training or after it."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from equidyn.config.targets import bind
from equidyn.errors import InputError, check_choice, check_integer, check_number
from equidyn.objective import LossFn
from equidyn.probes import BatchSharpness, Metrics, Probe, Stability, SymmetrySplit
from equidyn.schedules import DEFAULT_BUDGET, RULES, Schedule
from equidyn.training._augmentation import Batch
from equidyn.training._task import Task

# What a probe's section may hold besides its arguments.
_OWN_KEYS = ("enabled", "share", "budget", *RULES, "at_best", "examples", "batch_size")


def total_loss(task: Task, batch: Batch) -> Tensor:
    return task.penalised_scores(batch)["loss"]


def _task_loss(task: Task, batch: Batch) -> Tensor:
    return task.training_scores(batch)["loss"]


def _penalty_loss(task: Task, batch: Batch) -> Tensor:
    penalty = task.penalty()
    assert penalty is not None, "refused when the probes were planned"
    return penalty


_LOSSES = {"total": total_loss, "task": _task_loss, "penalty": _penalty_loss}


@dataclass(frozen=True)
class Plan:
    """One section of `callbacks`, checked. `long_budget` replaces the schedule's in a long run."""

    name: str
    probe: Probe
    loss_fn: LossFn
    examples: int
    batch_size: int
    mode: str
    seed: int
    schedule: Schedule
    long_budget: float | None
    at_best: bool
    owners: dict[str, str]  # the section that first gave each metric; all plans of a run share it
    turns: int | None  # if the examples are turned, the order of the group; the same in all plans of a run
    check_derivatives: bool = True  # false where the objective's check in float64 cannot fit

    def record(self, indices: list[list[int]] | None) -> dict[str, Any]:
        """The measuring set for meta.json: each batch's examples, and the elements that turn them."""
        if self.turns is None or indices is None:
            return {"mode": self.mode, "indices": indices}
        return {
            "mode": self.mode,
            "indices": [[index // self.turns for index in batch] for batch in indices],
            "elements": [[index % self.turns for index in batch] for batch in indices],
        }

    def named(self, metrics: Metrics) -> Metrics:
        """`metrics`, under the section's name if another section gives any of them too."""
        others = {self.owners.get(name, self.name) for name in metrics if not name.startswith("failed/")}
        if others <= {self.name}:
            self.owners.update(dict.fromkeys(metrics, self.name))
            return metrics
        warnings.warn(
            f"callbacks.{self.name} gives the same metrics as callbacks.{min(others - {self.name})}, "
            f"so its own start with '{self.name}/'.",
            stacklevel=1,
        )
        return {f"{self.name}/{name}": value for name, value in metrics.items()}


def plan_probes(settings: Mapping[str, Any], task: Task, ranks: int = 1) -> list[Plan]:
    """A plan for each probe that is enabled. `ranks` is the number of devices that train."""
    check_choice("callbacks.loss", settings["loss"], _LOSSES)
    check_choice("callbacks.mode", settings["mode"], ("train", "eval"))
    check_integer("callbacks.seed", settings["seed"], least=0)
    if settings["loss"] == "penalty" and task.penalty() is None:
        raise InputError("callbacks.loss=penalty needs a relaxed model; this one has no penalty. Use total.")
    if (
        (augment := settings.get("augment")) is not None
        and augment is not False
        and augment is not task.augment
    ):
        raise InputError(
            f"callbacks.augment is {augment!r}. Set it to false, or to null to measure as the run trains."
        )
    probes = {}
    for name, section in settings.items():
        if isinstance(section, Mapping) and (probe := _build_probe(name, section, task)) is not None:
            probes[name] = probe
    shares = sum(settings[name].get("share", 1) for name in probes)
    plans, owners = [], dict[str, str]()
    for name, probe in probes.items():
        share = settings[name].get("share", 1) / shares
        try:
            plans.append(_plan(name, probe, settings, task, share, owners, ranks))
        except InputError as error:
            raise InputError(f"In callbacks.{name}: {error}") from None
    return plans


def uses_batch_statistics(task: Task, mode: str) -> bool:
    """Whether the batch size is part of the function that is measured in this `mode`."""
    return mode == "train" and any(isinstance(module, _BatchNorm) for module in task.modules())


def _build_probe(name: str, section: Mapping[str, Any], task: Task) -> Probe | None:
    make_probe = bind(section, f"callbacks.{name}", skip=_OWN_KEYS)
    enabled = section.get("enabled", True)
    if not enabled:
        return None
    check_number(f"callbacks.{name}.share", section.get("share", 1))
    try:
        probe = make_probe()
    except InputError as error:
        raise InputError(f"In callbacks.{name}: {error}") from None
    try:
        if isinstance(probe, SymmetrySplit):
            probe.check(task)
    except InputError as error:
        if enabled != "if_possible":
            raise InputError(f"In callbacks.{name}: {error}") from None
        warnings.warn(f"callbacks.{name} is left out. {error}", stacklevel=1)
        return None
    return probe


def _plan(
    name: str,
    probe: Probe,
    settings: Mapping[str, Any],
    task: Task,
    share: float,
    owners: dict[str, str],
    ranks: int,
) -> Plan:
    section, trained = settings[name], task.config["batch_size"]
    examples, batch_size = (section.get(key, settings[key]) for key in ("examples", "batch_size"))
    check_integer("examples", examples)
    if isinstance(probe, BatchSharpness):  # it is defined at the optimiser's batch
        stepped = trained * ranks * task.config["trainer"].get("accumulate_grad_batches", 1)
        probe, examples = replace(probe, batch_size=stepped), max(examples, 4 * stepped)
    if getattr(probe, "of_training_batches", False) and batch_size is None:
        batch_size, examples = trained, max(examples, 4 * trained)
    coupled = uses_batch_statistics(task, settings["mode"])
    if coupled and task.config["trainer"].get("sync_batchnorm"):  # the statistics are of all ranks' batches
        trained *= ranks
    return Plan(
        name,
        probe,
        _LOSSES[settings["loss"]],
        *_set_size(name, probe, examples, batch_size, trained, coupled),
        settings["mode"],
        settings["seed"],
        *_schedule(section, settings, share),
        _at_best(section.get("at_best", settings.get("at_best")), probe, task),
        owners,
        len(task.in_type.group) if task.augment and settings.get("augment") is not False else None,
    )


def _schedule(
    section: Mapping[str, Any], settings: Mapping[str, Any], share: float
) -> tuple[Schedule, float | None]:
    """A probe's schedule, and its budget in a long run. With a rule of its own it has no common budget."""
    own = {rule: section[rule] for rule in RULES if section.get(rule) is not None}
    rules = own or {rule: settings.get(rule) for rule in RULES}
    if own or "budget" in section:
        return Schedule(**rules, budget=section.get("budget")), None
    if (budget := settings.get("budget")) == "auto":
        return Schedule(**rules), share * DEFAULT_BUDGET
    Schedule(budget=budget)
    return Schedule(**rules, budget=budget and share * budget), None


def _at_best(wanted: object, probe: Probe, task: Task) -> bool:
    if not isinstance(wanted, bool | None):
        raise InputError(f"at_best is {wanted!r}. Set it to true or false.")
    if wanted and task.stopping is None:
        raise InputError(
            "at_best measures the weights that early stopping keeps. Set early_stopping.patience."
        )
    if wanted and (isinstance(probe, Stability) or hasattr(probe, "observe")):
        raise InputError(
            "This probe needs the optimiser or the steps before, and only the best weights are kept. "
            "Set its at_best to false."
        )
    return bool(wanted)


def _set_size(
    name: str, probe: Probe, examples: int, batch_size: int | None, trained: int, coupled: bool
) -> tuple[int, int]:
    """A probe's examples and batch size. `coupled` says that the loss uses batch statistics."""
    fewest_batches = getattr(probe, "fewest_batches", 1)
    if batch_size is None and coupled:  # the batch size is part of the function that is trained
        batch_size, examples = trained, max(examples, fewest_batches * trained)
    elif batch_size is None:  # enough batches for a standard error
        batch_size = max(min(trained, examples // max(4, fewest_batches)), 1)
    check_integer("batch_size", batch_size)
    if examples <= (fewest_batches - 1) * batch_size:
        raise InputError(
            f"Gradient noise compares batches. Make examples at least {fewest_batches} times batch_size."
        )
    if coupled and batch_size != trained:
        warnings.warn(
            f"callbacks.{name} measures batch norm on batches of {batch_size}, and training uses "
            f"{trained}, so it measures another function than is trained.",
            stacklevel=1,
        )
    return examples, batch_size
