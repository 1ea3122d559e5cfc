"""Estimating each probe's memory, and leaving out before training those that cannot fit."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, float64
from torch.utils.data import default_collate

from equidyn import memory as _memory
from equidyn import probes
from equidyn.errors import InputError
from equidyn.linalg import affordable_rows
from equidyn.objective import Objective, forked_randomness
from equidyn.probes import OfMatrix, OnInputs
from equidyn.training._measuring import Plan, plan_probes, total_loss, uses_batch_statistics
from equidyn.training._peak_memory import Pass, PassTracer
from equidyn.training._sizes import twins_note, weight_bytes
from equidyn.training._task import Task

_USABLE = 0.9  # of the memory. The rest is for libraries' workspaces and the allocator's gaps
_CACHE_BYTES = 2**30  # an Objective's
_WIDE_MARGIN = 16  # gradients. A product of any of our models takes fewer than 6
# An Objective checks its derivatives in float64, on the part of a batch with such a graph or on two examples.
_CHECKED_GRAPH_BYTES, _CHECKED_EXAMPLES, _CHECK_VECTORS = 2**26, 2, 12
_CHECK = ".check_derivatives"  # after a section's name: only that check is left out

_NO_DERIVATIVES = ("forward", "loss")
_SECOND_ORDER = (OfMatrix, probes.Stability, probes.BatchSharpness, probes.HessianNoise)
_FIRST_ORDER = (probes.Sharpness, probes.GradientNoise, probes.NoiseSpectrum, probes.LayerNorms)
_IN_FILTER_SPACE = (probes.FilterSpectrum, probes.SymmetrySplit, probes.LossLandscape)

Changes = dict[str, Any]
"""New values for keys of a probe's section."""


@dataclass(frozen=True)
class Room:
    """Where probes run. `ranks` train together, and `processes` of them share this machine."""

    tracer: PassTracer
    training_examples: int
    ranks: int = 1
    processes: int = 1

    @property
    def limit(self) -> float:
        """The bytes that one process's tensors may take."""
        own = _memory.device_memory(self.tracer.device)
        return _USABLE * (own or _memory.memory_limit() / self.processes)

    def estimate(self, plan: Plan, others: Sequence[Plan] = (), with_check: bool = False) -> int:
        """The most bytes that a measurement takes, with the run's weights and all its measuring sets.

        `with_check` counts the first measurement's check of derivatives too.
        """
        tracer, probe, kind = self.tracer, plan.probe, _costliest_pass(plan.probe)
        batch_size, batches = self.batches(plan)
        by = _chosen_parameters(plan, tracer)
        loss_fn, mode = (_prediction, "eval") if isinstance(probe, OnInputs) else (plan.loss_fn, plan.mode)
        usage_of = partial(tracer.usage, loss_fn=loss_fn, examples=batch_size, mode=mode, by=by)
        usage = usage_of(kind)
        work = usage.peak + self._vector_bytes(plan, by)
        if isinstance(probe, probes.LieDerivative):  # each activation has a tangent
            work += usage.peak
        if isinstance(probe, OnInputs) and probe.layers:  # each layer's input is kept
            work += usage_of("gradient").peak
        if usage.graph and not isinstance(probe, probes.BatchSpectra):  # the other batches' graphs
            work += min(batches - 1, _CACHE_BYTES // usage.graph) * usage.graph
        if with_check and kind not in _NO_DERIVATIVES:
            affordable = batch_size * _CHECKED_GRAPH_BYTES // max(usage_of("gradient").peak, 1)
            checked = min(batch_size, max(affordable, _CHECKED_EXAMPLES))
            precise = usage_of(
                "gradient" if kind == "gradient" else "hessian", examples=checked, dtype=float64
            )
            vectors = _CHECK_VECTORS * _vector_length(probe, tracer.task, by) * float64.itemsize
            work = max(work, precise.peak + vectors)
        return self._held_bytes([plan, *others]) + work

    def is_ample(self, plans: Sequence[Plan]) -> bool:
        """Whether all fit by so wide a margin that one small pass shows it. That spares a small run time."""
        one = self.tracer.usage("gradient", total_loss, 1).peak
        work = (_WIDE_MARGIN * one * self.batches(plan)[0] + self._vector_bytes(plan, None) for plan in plans)
        return self._held_bytes(plans) + _CACHE_BYTES + 2 * max(work) < self.limit

    def _held_bytes(self, plans: Sequence[Plan]) -> int:
        """Training's state, the two copies of the weights that measuring keeps, and the measuring sets."""
        tracer = self.tracer
        weights = sum(p.numel() for p in tracer.task.parameters()) * tracer.dtype.itemsize
        return weight_bytes(tracer.task) + 2 * weights + sum(map(self.set_bytes, plans))

    def set_bytes(self, plan: Plan) -> int:
        return math.prod(self.batches(plan)) * self.tracer.example_bytes

    def _vector_bytes(self, plan: Plan, by: frozenset[str] | None) -> int:
        length, dtype = _vector_length(plan.probe, self.tracer.task, by), self.tracer.dtype
        return length * dtype.itemsize * _vectors(plan.probe, length, dtype, self.batches(plan)[1])

    def batches(self, plan: Plan) -> tuple[int, int]:
        """The size of a measuring batch, and their number."""
        examples = min(plan.examples, self.training_examples * (plan.turns or 1))
        size = min(plan.batch_size, examples)
        return size, math.ceil(examples / size)


def fit_probes(
    plans: Sequence[Plan], task: Task, examples: Any, device: torch.device, ranks: int = 1
) -> tuple[list[Plan], dict[str, str]]:
    """For measuring a run of so many `ranks` afterwards, in one process: `fitted` and `misfits`."""
    with forked_randomness([examples]):
        pair = default_collate([examples[0], examples[0]])
    tracer = PassTracer(task, pair, device, next(task.parameters()).dtype)
    reasons = misfits(plans, Room(tracer, len(examples), ranks))
    return fitted(plans, reasons), reasons


def fitted(plans: Sequence[Plan], reasons: Mapping[str, str]) -> list[Plan]:
    """The `plans` without what `misfits` has found `reasons` against."""
    return [
        replace(plan, check_derivatives=False) if plan.name + _CHECK in reasons else plan
        for plan in plans
        if plan.name not in reasons
    ]


def misfits(plans: Sequence[Plan], room: Room) -> dict[str, str]:
    """What cannot fit, each with a message that says what would.

    A key is a section's name, or `<name>.check_derivatives` where the probe fits without that check.
    """
    if not plans or room.is_ample(plans):
        return {}
    limit, held, oversized = room.limit, list(plans), []
    # All measuring sets are held throughout. One that crowds out the others goes first. The rest are counted
    # even if their probe is left out, so that it has room when it comes back with smaller batches.
    while held and sum(map(room.set_bytes, held)) > limit / 2 and not _fit(held, held, room):
        oversized.append(max(held, key=room.set_bytes))
        held = _without(held, oversized[-1])
    kept = [plan for plan in held if _fit([plan], held, room)]
    usable, reasons = f"and {_readable(limit)} can be used on {room.tracer.device}", {}
    for plan in kept:
        if plan.check_derivatives and (need := room.estimate(plan, _without(held, plan), True)) > limit:
            reasons[plan.name + _CHECK] = (
                f"callbacks.{plan.name} runs without its check of derivatives in float64: that needs about "
                f"{_readable(need)} of memory, {usable}. A run on smaller examples checks the same layers."
            )
    for plan in [*oversized, *(plan for plan in held if not _fit([plan], held, room))]:
        others = _without(held, plan)
        need = max(room.estimate(one, _without([*others, plan], one)) for one in (*kept, plan))
        advice = "No setting of its own makes it fit. Use fewer probes, a smaller model or smaller examples."
        for changes in _candidates(plan, room):
            changed = _replanned(plan, changes, room)
            if changed is not None and _fit([changed, *kept], [changed, *others], room):
                advice, kept, held = (
                    _advice(plan, changes, changed, room),
                    [*kept, changed],
                    [*others, changed],
                )
                break
        reasons[plan.name] = (
            f"callbacks.{plan.name} is left out: it needs about {_readable(need)} of memory, {usable}. "
            f"{advice}{twins_note(room.tracer)}"
        )
    return reasons


def _fit(plans: Sequence[Plan], held: Sequence[Plan], room: Room) -> bool:
    """Whether each of `plans` fits beside the measuring sets of those `held`."""
    limit = room.limit
    return all(room.estimate(plan, _without(held, plan)) <= limit for plan in plans)


def _without(plans: Sequence[Plan], plan: Plan) -> list[Plan]:
    return [other for other in plans if other is not plan]


def _advice(plan: Plan, changes: Changes, changed: Plan, room: Room) -> str:
    config = room.tracer.task.config
    keys = " ".join(f"callbacks.{plan.name}.{key}={str(value).lower()}" for key, value in changes.items())
    advice = f"It fits with: {keys}"
    size, trained = changed.batch_size, config["batch_size"]
    if size != plan.batch_size and uses_batch_statistics(room.tracer.task, plan.mode):
        advice += ". Batch norm then sees other batches than in training"
        if plan.batch_size == trained and trained % size == 0:
            steps = config["trainer"].get("accumulate_grad_batches", 1) * trained // size
            advice += f", unless you add: batch_size={size} trainer.accumulate_grad_batches={steps}"
    return f"{advice}."


def _candidates(plan: Plan, room: Room) -> Iterator[Changes]:
    """Smaller batches; then the same with fewer examples, one eigenvalue, or first derivatives alone."""
    settings, probe = room.tracer.task.config["callbacks"], plan.probe
    largest, _ = room.batches(plan)
    sizes = [largest]
    while sizes[-1] > 1:  # each divides the one before, so that the set is still cut evenly
        sizes.append(next(sizes[-1] // n for n in range(2, sizes[-1] + 1) if sizes[-1] % n == 0))
    savings: list[Changes] = [{}]
    if getattr(probe, "k", 1) > 1:
        savings.append({"k": 1})
    if _costliest_pass(probe) == "hessian" and hasattr(probe, "finite_difference"):
        savings += [saving | {"finite_difference": True} for saving in savings]
    given = settings[plan.name].get("examples", settings["examples"])
    for saving in savings:
        for size in sizes:
            # A batch size of the section's own turns off the rule that raised its examples.
            raised = {"examples": plan.examples} if plan.examples != given else {}
            if changes := saving | ({"batch_size": size, **raised} if size != plan.batch_size else {}):
                yield changes
        for size in sizes:
            if (fewest := size * max(4, getattr(probe, "fewest_batches", 1))) < plan.examples:
                yield saving | {"batch_size": size, "examples": fewest}


def _replanned(plan: Plan, changes: Changes, room: Room) -> Plan | None:
    """As a run with these `changes` would plan it, or None if that would refuse them."""
    settings = room.tracer.task.config["callbacks"]
    shared = {key: value for key, value in settings.items() if not isinstance(value, Mapping)}
    try:
        with warnings.catch_warnings(action="ignore"), forked_randomness():
            section = {plan.name: {**settings[plan.name], **changes}}
            return plan_probes(shared | section, room.tracer.task, room.ranks)[0]
    except InputError:
        return None


def _costliest_pass(probe: Any) -> Pass:
    """Of a user's probe nothing is known, but that it will hardly need less than a forward pass."""
    if isinstance(probe, probes.SymmetrySplit):
        curvature = probe.curvature or probe.layer_curvature
        return "hessian" if curvature and not probe.finite_difference else "gradient"
    if isinstance(probe, probes.LossLandscape) and probe.directions == "filter":
        return "loss"
    if isinstance(probe, (*_SECOND_ORDER, probes.LossLandscape)):
        return "gradient" if probe.finite_difference else getattr(probe, "matrix", "hessian")
    return "gradient" if isinstance(probe, _FIRST_ORDER) else "forward"


def _vectors(probe: Any, length: int, dtype: torch.dtype, batches: int) -> int:
    """How many flat vectors of this `length` the probe holds beside a pass."""
    affordable = affordable_rows(length, dtype)
    if isinstance(probe, probes.GradientNoise | probes.NoiseSpectrum):
        return 8 + min(batches, affordable)  # sums in float64, and the batches' gradients
    if isinstance(probe, probes.HessianNoise):
        return 4 + 3 * min(batches, probe.groups)
    if isinstance(probe, probes.HessianTrace):
        return 8 + min(probe.matvecs // 3, max(16, affordable))
    if _costliest_pass(probe) not in _NO_DERIVATIVES and hasattr(
        probe, "tol"
    ):  # a Lanczos basis, and its result
        k = getattr(probe, "k", 1)
        return 4 + k + max(3 * k + 5, min(3 * k + 65, affordable))
    return 0 if isinstance(probe, (OnInputs, probes.NonEquivariantLoss)) else 10


def _vector_length(probe: Any, task: Task, names: frozenset[str] | None) -> int:
    trained = {name: p for name, p in task.named_parameters() if p.requires_grad}
    weights = sum(trained[name].numel() for name in names or trained)
    if isinstance(probe, _IN_FILTER_SPACE):
        return max(weights, sum(math.prod(layer.filter_shape) for layer in task.network.convolutions))
    return weights


def _chosen_parameters(plan: Plan, tracer: PassTracer) -> frozenset[str] | None:
    """The names of the parameters that the probe is restricted to, if it is."""
    if not isinstance(plan.probe, OfMatrix) or plan.probe.parameters is None:
        return None
    try:
        view = Objective(tracer.task, plan.loss_fn, [tracer.pair]).restricted(plan.probe.parameters)
    except InputError:  # the probe will say so
        return None
    chosen = set(view.parameters)
    return frozenset(name for name, p in tracer.task.named_parameters() if p in chosen)


def _prediction(task: Task, batch: Sequence[Tensor]) -> Tensor:
    return task(batch[0]).sum()


def _readable(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
