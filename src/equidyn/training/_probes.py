"""From the config's `callbacks` section to a plan for each probe, and the callback that carries it out."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from lightning import LightningModule, Trainer
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from equidyn.callbacks import ProbeCallback, publish
from equidyn.config.targets import bind
from equidyn.errors import InputError, check_integer, check_number
from equidyn.nulls import renamed
from equidyn.objective import DEFAULT_CACHE_BYTES, LossFn
from equidyn.probes import TrackedSpectrum
from equidyn.probes.protocol import Metrics, Probe, ProbeInfo
from equidyn.schedules import DEFAULT_BUDGET, DEFAULT_INTERVAL, RULES, Schedule
from equidyn.training._callbacks import EarlyStopping
from equidyn.training._tasks import Batch, Task

# What a probe's section may hold besides its arguments.
_OWN_KEYS = (
    "enabled",
    "share",
    "budget",
    *RULES,
    "at_best",
    "examples",
    "batch_size",
    "auto",
    "audit_factor",
    "merge_batches",
)
_AUTO_KEYS = ("interval", "measurements")


def total_loss(task: Task, batch: Batch) -> Tensor:
    """The loss that is trained: the task's, plus the penalty."""
    return task.penalised_scores(batch)["loss"]


def _task_loss(task: Task, batch: Batch) -> Tensor:
    return task.training_scores(batch)["loss"]


def _penalty_loss(task: Task, batch: Batch) -> Tensor:
    penalty = task.penalty()
    assert penalty is not None, "refused when the probes were planned"
    return penalty


_LOSSES = {"total": total_loss, "task": _task_loss, "penalty": _penalty_loss}


@dataclass(frozen=True)
class ProbePlan:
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
    group_order: int | None  # if the examples are augmented; the same in all plans of a run
    measurements: int | None = None  # the most after step 0; the interval grows to keep to that
    merge_batches: bool = False
    cache_bytes: int = DEFAULT_CACHE_BYTES
    check_derivatives: bool = True  # false where the objective's check in float64 cannot fit

    def describe_set(self, indices: list[list[int]] | None) -> dict[str, Any]:
        """The measuring set for meta.json: each batch's examples, and the group elements applied to them."""
        if self.group_order is None or indices is None:
            return {"mode": self.mode, "indices": indices}
        return {
            "mode": self.mode,
            "indices": [[index // self.group_order for index in batch] for batch in indices],
            "elements": [[index % self.group_order for index in batch] for batch in indices],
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
        return renamed(metrics, lambda name: f"{self.name}/{name}")


def plan_probes(settings: Mapping[str, Any], task: Task, ranks: int = 1) -> list[ProbePlan]:
    """A plan for each probe that is enabled. `ranks` is the number of devices that train."""
    if settings["loss"] == "penalty" and task.penalty() is None:
        raise InputError("callbacks.loss=penalty needs a relaxed model; this one has no penalty. Use total.")
    if settings["augment"] and not task.augment:
        raise InputError(
            "callbacks.augment is True. Set it to false, or to null to measure as the run trains."
        )
    probes, settings = {}, _with_auto_resolved(settings)
    for name, section in settings.items():
        if isinstance(section, Mapping) and (probe := _build_probe(name, section, task)) is not None:
            probes[name] = probe
    shares = {name: settings[name].get("share", 1) for name in probes}
    # The default budget thins a schedule that was asked for. The cheap probes must not thin it further.
    is_default = settings["budget"] == "auto"
    on_top = {name for name, probe in probes.items() if is_default and ProbeInfo(probe).of_few_batches}
    plans, owners = [], dict[str, str]()
    for name, probe in probes.items():
        share = shares[name] / sum(shares[other] for other in probes if name in on_top or other not in on_top)
        if "measurements" in settings[name]["auto"]:  # that limits its work, and the budget is only a ceiling
            share = 1
        try:
            plans.append(_plan(name, probe, settings, task, share, owners, ranks))
        except InputError as error:
            raise InputError(f"In callbacks.{name}: {error}") from None
    return plans


def _is_auto(settings: Mapping[str, Any]) -> bool:
    """Whether the user has left both the common schedule and the budget to equidyn."""
    given = [settings[rule] for rule in RULES if settings.get(rule) is not None]
    return given == ["auto"] and settings["budget"] == "auto"


def _with_auto_resolved(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings without `every_n_steps: auto`.

    Where a section's `auto` applies, its probe's arguments join the section, and `_AUTO_KEYS` stay in it.
    Elsewhere it is emptied.
    """
    resolved = dict(settings)
    if settings.get("every_n_steps") == "auto":
        has_other = any(settings.get(rule) is not None for rule in RULES if rule != "every_n_steps")
        resolved["every_n_steps"] = None if has_other else settings.get("auto_interval", DEFAULT_INTERVAL)
    for name, section in settings.items():
        if not isinstance(section, Mapping):
            continue
        if not isinstance(auto := section.get("auto") or {}, Mapping):
            raise InputError(f"callbacks.{name}.auto is {auto!r}. Set the keys inside it, or set it to null.")
        has_schedule = "budget" in section or any(section.get(rule) is not None for rule in RULES)
        if has_schedule or not _is_auto(settings) or auto.get("measurements") is None:
            auto = {}
        spacing = {key: auto[key] for key in _AUTO_KEYS if auto.get(key) is not None}
        for key, count in spacing.items():
            check_integer(f"callbacks.{name}.auto.{key}", count)
        arguments = {key: value for key, value in auto.items() if key not in _AUTO_KEYS}
        if section.get("at_best", settings["at_best"]):  # they assume weights near the last ones
            arguments = {}
        resolved[name] = {**arguments, **section, "auto": spacing}
    return resolved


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
        ProbeInfo(probe).check_model(task)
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
) -> ProbePlan:
    section, trained = settings[name], task.config["batch_size"]
    examples, batch_size = (section.get(key, settings[key]) for key in ("examples", "batch_size"))
    examples = trained if examples is None and ProbeInfo(probe).of_few_batches else examples
    check_integer("examples", examples)
    stepped = trained * ranks * task.config["trainer"].get("accumulate_grad_batches", 1)
    if (adapted := ProbeInfo(probe).at_optimizer_batch(stepped)) is not None:
        probe, examples = adapted, max(examples, 4 * stepped)
    if ProbeInfo(probe).of_training_batches and batch_size is None:
        batch_size, examples = trained, max(examples, 4 * trained)
    uses_batch_norm = uses_batch_statistics(task, settings["mode"])
    if uses_batch_norm and task.config["trainer"].get("sync_batchnorm"):
        trained *= ranks  # the statistics are of all ranks' batches
    examples, batch_size = _set_size(name, probe, examples, batch_size, trained, uses_batch_norm)
    if isinstance(probe, TrackedSpectrum) and probe.audits:
        check_integer("audit_factor", factor := section.get("audit_factor", 1))
        if factor > 1:
            examples = math.ceil(examples / batch_size) * batch_size
            probe, examples = replace(probe, examples=examples), factor * examples
    return ProbePlan(
        name,
        probe,
        _LOSSES[settings["loss"]],
        examples,
        batch_size,
        settings["mode"],
        settings["seed"],
        *_schedule(section, settings, share),
        _at_best(section.get("at_best", settings["at_best"]), probe, task),
        owners,
        len(task.in_type.group) if task.augment and settings["augment"] is not False else None,
        section["auto"].get("measurements"),
        _merges(section, settings, task),
        DEFAULT_CACHE_BYTES if settings.get("cache_bytes") is None else settings["cache_bytes"],
    )


def _merges(section: Mapping[str, Any], settings: Mapping[str, Any], task: Task) -> bool:
    """A given batch size may be a limit of memory, and a user's network or layer may couple its examples."""
    if not isinstance(wanted := section.get("merge_batches", False), bool):
        raise InputError(f"merge_batches is {wanted!r}. Set it to true or false.")
    model = task.config["model"]
    is_ours = not model.get("_target_") and model["layer"]["_target_"].startswith("equidyn.")
    return wanted and is_ours and section.get("batch_size", settings["batch_size"]) is None


def _schedule(
    section: Mapping[str, Any], settings: Mapping[str, Any], share: float
) -> tuple[Schedule, float | None]:
    """A probe's schedule, and its budget in a long run. With a rule of its own it has no common budget."""
    own = {rule: section[rule] for rule in RULES if section.get(rule) is not None}
    rules = own or {rule: settings.get(rule) for rule in RULES}
    if "interval" in section["auto"]:
        rules["every_n_steps"] = section["auto"]["interval"]
    if own or "budget" in section:
        return Schedule(**rules, budget=section.get("budget")), None
    if (budget := settings["budget"]) == "auto":
        return Schedule(**rules), share * DEFAULT_BUDGET
    return Schedule(**rules, budget=budget and share * budget), None


def _at_best(wanted: object, probe: Probe, task: Task) -> bool:
    if not isinstance(wanted, bool | None):
        raise InputError(f"at_best is {wanted!r}. Set it to true or false.")
    if wanted and task.config["early_stopping"]["patience"] is None:
        raise InputError(
            "at_best measures the weights that early stopping keeps. Set early_stopping.patience."
        )
    if wanted and (ProbeInfo(probe).needs_optimizer or ProbeInfo(probe).observes):
        raise InputError(
            "This probe needs the optimiser or the steps before, and only the best weights are kept. "
            "Set its at_best to false."
        )
    return bool(wanted)


def _set_size(
    name: str, probe: Probe, examples: int, batch_size: int | None, trained: int, uses_batch_norm: bool
) -> tuple[int, int]:
    """A probe's examples and batch size."""
    fewest_batches = ProbeInfo(probe).fewest_batches
    if batch_size is None and uses_batch_norm:  # the batch size is part of the function that is trained
        batch_size, examples = trained, max(examples, fewest_batches * trained)
    elif batch_size is None and ProbeInfo(probe).of_few_batches:
        batch_size = min(trained, examples)
    elif batch_size is None:  # enough batches for a standard error
        batch_size = max(min(trained, examples // max(4, fewest_batches)), 1)
    check_integer("batch_size", batch_size)
    if examples <= (fewest_batches - 1) * batch_size:
        raise InputError(
            f"This probe compares batches. Make examples at least {fewest_batches} times batch_size."
        )
    if uses_batch_norm and batch_size != trained:
        warnings.warn(
            f"callbacks.{name} measures batch norm on batches of {batch_size}, and training uses "
            f"{trained}, so it measures another function than is trained.",
            stacklevel=1,
        )
    return examples, batch_size


class SectionCallback(ProbeCallback):
    """Carries out one plan during training. With `at_best`, it measures the weights that `stopping` keeps."""

    measures_final_weights = False
    # Lightning passes over a hook that is None. Six callbacks' empty ones cost a small model 1% of its step.
    on_before_zero_grad = on_before_backward = None  # type: ignore[assignment]
    on_after_backward = on_before_optimizer_step = None  # type: ignore[assignment]

    def __init__(self, plan: ProbePlan, stopping: EarlyStopping | None) -> None:
        super().__init__(
            [plan.probe],
            plan.loss_fn,
            **plan.schedule.given(),
            examples=plan.examples,
            batch_size=plan.batch_size,
            mode=plan.mode,
            seed=plan.seed,
            check_derivatives=plan.check_derivatives,
            merge_batches=plan.merge_batches,
            cache_bytes=plan.cache_bytes,
        )
        self.plan, self.long_run_budget, self._stopping = plan, plan.long_budget, stopping
        self._is_best_due = plan.at_best
        self._latest: Metrics = {}  # what this process measured last, as the probe named it

    @property
    def state_key(self) -> str:
        """Two sections may hold probes of one class."""
        return f"callbacks.{self.plan.name}"

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"owners": dict(self.plan.owners), "owes_best": self._is_best_due}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.plan.owners.update(state_dict.get("owners", {}))
        self._is_best_due = state_dict.get("owes_best", False)

    def measuring_set(self) -> dict[str, Any]:
        """The drawn examples, for meta.json."""
        return self.plan.describe_set(self.state_dict()["indices"])

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        has_timer = cast(Task, pl_module).config["trainer"].get("max_time") is not None
        self.runs_as_planned = self._stopping is None and not has_timer

    def schedule_for(self, steps: int | None) -> Schedule:
        schedule = super().schedule_for(steps)
        if steps and self.plan.measurements and schedule.every_n_steps:
            spaced = math.ceil(steps / self.plan.measurements)
            return replace(schedule, every_n_steps=max(schedule.every_n_steps, spaced))
        return schedule

    def measuring_loader(self, trainer: Any) -> Any:
        augment = self.plan.group_order is not None
        return trainer.lightning_module.measuring_loader(trainer.train_dataloader.dataset, augment)

    def name_metrics(self, metrics: Metrics) -> Metrics:
        self._latest = metrics
        return self.plan.named(metrics)

    def after_last_measurement(self, trainer: Trainer) -> None:
        """Like the test's scores, the best weights' metrics are logged at the last step."""
        if self._is_best_due and self._stopping and (step := self._stopping.best_step) is not None:
            metrics: Metrics | None = self._latest
            if not (metrics and step == trainer.global_step == self.last_measured):
                with self._stopping.best_weights(trainer.lightning_module):
                    metrics = self.measure_now(step)
            named = self.plan.named(metrics or {})
            publish(
                trainer, renamed(named, lambda name: name if name.startswith("failed/") else f"best/{name}")
            )
        self._is_best_due = False
