"""Estimating a run's memory: refusing a run that cannot fit, and leaving out the probes that cannot.

The estimates count tensors alone, so a run that passes may still run out. A pass is sized by running it on
meta tensors, which hold no data.
"""

import copy
import inspect
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import psutil
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import default_collate

from equidyn import memory
from equidyn.errors import InputError
from equidyn.launch.ranks import Ranks
from equidyn.memory import check_fits
from equidyn.objective import (
    DEFAULT_CACHE_BYTES,
    LossFn,
    Objective,
    derivative_check_size,
    forked_randomness,
    guarded,
)
from equidyn.ops import has_kernels, meta_as
from equidyn.probes.protocol import MemoryUse, Pass, ProbeInfo
from equidyn.training._optimizers import bind_optimizer
from equidyn.training._probes import ProbePlan, plan_probes, total_loss, uses_batch_statistics
from equidyn.training._tasks import Task

_PROCESS_BYTES = 200 * 2**20  # Python with torch and Lightning
_LAYER_BYTES = 5000  # a convolution's and an activation's Python objects
_USABLE = 0.9  # of the memory. The rest is for libraries' workspaces and the allocator's gaps
_WIDE_MARGIN = 16  # gradients. A Hessian-vector product of any of our models takes fewer than 6
_CHECK = ".check_derivatives"  # after a section's name: only that check is left out
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.eye)
_SMALLER_MODEL = "Lower model.width, model.depth, model.kernel_size or model.parameters."

TracedPass = Pass | Literal["step"]
"""A probe's pass, or the forward and backward pass of a training step."""

Changes = dict[str, Any]
"""New values for keys of a probe's section."""


def check_sizes(config: Mapping[str, Any]) -> None:
    """Refuse sizes in the config that no model could fit, before anything is allocated."""
    if isinstance(devices := config["trainer"]["devices"], int):
        size = devices * _PROCESS_BYTES
        check_fits(size, f"trainer.devices={devices}", "Each device has a process. Use fewer.")
    model = config["model"]
    names = ("width", "depth", "kernel_size") if model["parameters"] is None else ("parameters", "depth")
    sizes = {name: model[name] for name in names}
    if model.get("_target_"):
        return
    if (weights := sizes.get("parameters")) is None:
        taps = sizes["kernel_size"] ** (3 if config["task"].get("dimensions") == 3 else 2)
        weights = ((sizes["depth"] - 2) * sizes["width"] + 2) * sizes["width"] * taps
    # At equal width a network has fewer parameters than the plain one, but filters of that size.
    copies = _copies(config) if model["match"] == "parameters" or "parameters" in sizes else 1
    what = "A network of " + ", ".join(f"model.{name}={model[name]}" for name in names)
    check_fits(4 * copies * weights + _LAYER_BYTES * sizes["depth"], what, _smaller(config))


class BoundedTensors(TorchFunctionMode):
    """Refuses any one tensor beyond memory. This serves where only the model's code knows the sizes."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in _FACTORIES and args:
            shape = args[0] if isinstance(args[0], Sequence) else args
            if func is torch.eye:
                shape = (shape[0], shape[-1])
            if all(isinstance(size, int) for size in shape) and math.prod(shape) > 2**26:
                what = f"The model's tensor of shape {tuple(shape)}, with a gradient or a copy,"
                check_fits(8 * math.prod(shape), what, "Make the model smaller.")
        return func(*args, **(kwargs or {}))


def check_weights(task: Task, devices: Sequence[torch.device]) -> None:
    """Refuse a network whose training state does not fit on one node's `devices`."""
    what = f"Training a network of {sum(p.numel() for p in task.parameters()):,} parameters"
    _check_device(_weight_bytes(task), devices[0], len(devices), what, _smaller(task.config))


def _smaller(config: Mapping[str, Any]) -> str:
    target = config["optimizer"].get("_target_")
    return _SMALLER_MODEL + (f" The state of {target} counts too." if target else "")


def _weight_bytes(task: Task) -> int:
    """Of the weights, their gradients and the optimiser's state."""
    trained = sum(p.nbytes for p in task.parameters() if p.requires_grad)
    state = max((_copies(task.config) - 2) * trained, task.stepping.state_bytes or 0)
    return sum(p.nbytes for p in task.parameters()) + trained + state


def _copies(config: Mapping[str, Any]) -> int:
    """Of each weight: itself, its gradient, and the optimiser's state as far as it is known untried."""
    if not (settings := config["optimizer"]).get("_target_"):
        return {"sgd": 2, "muon": 3}.get(settings["name"], 4)
    # L-BFGS keeps two vectors for each step of its history, which a trial is too short to fill.
    history = inspect.signature(bind_optimizer(settings)).parameters.get("history_size")
    return 2 + (2 * history.default if history and isinstance(history.default, int) else 0)


def _check_device(size: int, device: torch.device, processes: int, what: str, fix: str) -> None:
    own = memory.device_memory(device)
    if own is None and processes > 1:  # they share the machine's memory
        size, what = size * processes, f"{what} in each of {processes} processes"
    check_fits(size, what, fix, own)


@dataclass(frozen=True)
class Usage:
    """In bytes: the most that a pass's tensors take at once, and the graph that is kept for later passes."""

    peak: int
    graph: int = 0


class PassTracer:
    """Sizes passes through `task`, as they would run on `device`. It changes nothing.

    Tensors are counted from their allocation until they are freed. What a library allocates within one
    operation is not seen. A model that cannot be copied, or reads its tensors' values, runs for real on one
    example and on two instead, and the bytes are extrapolated.

    Args:
        pair: A batch of two examples.
        dtype: That of the weights while they are trained or measured.
    """

    def __init__(self, task: Task, pair: Sequence[Tensor], device: torch.device, dtype: torch.dtype) -> None:
        self.task, self.device, self.dtype, self.pair = task, device, dtype, pair
        self._known: dict[tuple[Any, ...], Usage] = {}

    @cached_property
    def example_bytes(self) -> int:
        return sum(_on_meta(part[:1], self.dtype).nbytes for part in self.pair)

    def usage(
        self,
        kind: TracedPass,
        loss_fn: LossFn,
        examples: int,
        mode: str = "train",
        *,
        dtype: torch.dtype | None = None,
        by: frozenset[str] | None = None,
    ) -> Usage:
        """Of a pass on so many `examples`, with derivatives `by` the parameters of these names, or by all.

        A pass that fails has no size. It will fail again, and say why, when it is run for real.
        """
        dtype = dtype or self.dtype
        if (key := (kind, loss_fn, examples, mode, dtype, by)) not in self._known:
            trace, self._known[key] = partial(self._trace, kind, loss_fn, mode, by), Usage(0)
            for method in (self._simulated, self._extrapolated):
                with suppress(Exception), warnings.catch_warnings(action="ignore"):  # from a user's code
                    self._known[key] = method(trace, examples, dtype)
                    break
        return self._known[key]

    def _simulated(self, trace: "_Trace", examples: int, dtype: torch.dtype) -> Usage:
        # A copy, since a module may keep what it computes.
        stand_ins: dict[int, Any] = {id(buffer): _on_meta(buffer, dtype) for buffer in self.task.buffers()}
        stand_ins |= {
            id(p): nn.Parameter(_on_meta(p, dtype), p.requires_grad) for p in self.task.parameters()
        }
        task = copy.deepcopy(self.task, stand_ins | {id(self.task.config): self.task.config})
        batch = [_on_meta(part[:1], dtype).expand(examples, *part.shape[1:]) for part in self.pair]
        with meta_as(self.device.type):
            return trace(task, batch)

    def _extrapolated(self, trace: "_Trace", examples: int, dtype: torch.dtype) -> Usage:
        pair, itemsize = self.task.converted(self.pair), self.task.scale.itemsize
        try:
            one, two = (trace(self.task, [part[:count] for part in pair]) for count in (1, min(examples, 2)))
        except MemoryError:
            return Usage(memory.memory_limit())  # at least

        def scaled(of_one: int, of_two: int) -> int:
            return (of_one + (examples - 1) * max(of_two - of_one, 0)) * dtype.itemsize // itemsize

        return Usage(scaled(one.peak, two.peak), scaled(one.graph, two.graph))

    def _trace(
        self,
        kind: TracedPass,
        loss_fn: LossFn,
        mode: str,
        by: frozenset[str] | None,
        task: Task,
        batch: list[Tensor],
    ) -> Usage:
        named = [(name, p) for name, p in task.named_parameters() if p.requires_grad]
        weights = [p for name, p in named if by is None or name in by]
        is_step = kind == "step"
        with (
            _left_unchanged(task, mode),
            sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]) if is_step else nullcontext(),
            _Allocations(refuses_attention=is_step) as allocations,
        ):
            graph = _run(kind, lambda: loss_fn(task, [part.clone() for part in batch]), weights, allocations)
        return Usage(allocations.peak, graph)


_Trace = Callable[[Task, list[Tensor]], Usage]


def _on_meta(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.detach().to("meta", dtype if tensor.is_floating_point() else None)


@contextmanager
def _left_unchanged(task: Task, mode: str) -> Iterator[None]:
    if next(task.parameters()).is_meta:  # it is a copy, but the generators are the run's
        with forked_randomness(), torch.inference_mode(False):
            task.train(mode == "train")
            yield
    else:
        with guarded(task, mode):
            yield


def _run(
    kind: TracedPass, forward: Callable[[], Tensor], weights: Sequence[Tensor], allocations: "_Allocations"
) -> int:
    """Returns the bytes of the graph that matrix-vector products share."""
    with torch.set_grad_enabled(kind != "forward"):
        loss = forward()
    if kind == "loss" or not loss.requires_grad:
        return 0
    if kind in ("gradient", "step"):
        torch.autograd.grad(loss, weights, allow_unused=True)
        return 0
    seed = torch.ones_like(loss, requires_grad=kind == "gauss_newton")
    gradient = torch.autograd.grad(loss, weights, seed, create_graph=True, allow_unused=True)
    parts, graph = [part for part in gradient if part is not None and part.requires_grad], allocations.live
    # Gauss-Newton differentiates the gradient by its seed, for J v, and then takes a plain backward pass.
    sweeps = [(parts, weights)] if kind == "hessian" else [(parts, [seed]), ([loss], weights)]
    for outputs, inputs in sweeps if parts else ():
        vectors = [torch.ones_like(output) for output in outputs]
        torch.autograd.grad(outputs, inputs, vectors, retain_graph=True, allow_unused=True)
    return graph


class _Allocations(TorchDispatchMode):
    """Follows the bytes of the storages that operations return: those that are `live`, and their `peak`."""

    def __init__(self, refuses_attention: bool) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._refuses_attention, self._max_live = refuses_attention, psutil.virtual_memory().available / 2

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _dense_tensors((args, kwargs))
        on_meta = [tensor.is_meta for tensor in given]
        if any(on_meta) and self._refuses_attention and func is torch.ops.aten._safe_softmax.default:
            raise NotImplementedError("Training fuses attention, and on meta tensors it is written out.")
        if any(on_meta) and not all(on_meta):  # a module may hold constants that are not buffers
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
            given = _dense_tensors((args, kwargs))
        result = func(*args, **(kwargs or {}))
        known = {tensor.untyped_storage() for tensor in given}
        for storage in {tensor.untyped_storage() for tensor in _dense_tensors(result)} - known:
            if storage.device.type == "cpu" and self.live > self._max_live:
                raise MemoryError  # before the system ends the process
            self.live += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, size: int) -> None:
        self.live -= size


def _dense_tensors(tree: Any) -> list[Tensor]:
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
    return [tensor for tensor in tensors if tensor.layout == torch.strided and not tensor._is_zerotensor()]


def fit_training(
    task: Task, plans: Sequence[ProbePlan], examples: Any, ranks: Ranks, left_out: Mapping[str, str]
) -> tuple[list[ProbePlan], dict[str, str]]:
    """Refuse a training step that cannot fit. Returns the plans that can, and why the others cannot.

    What one rank cannot fit, all leave out. What was `left_out` before a resume stays out, or its curve would
    start in the middle of the run.
    """
    precision = str(task.config["trainer"].get("precision"))
    with forked_randomness():
        pair = default_collate([examples[0], examples[0]])
    tracer = PassTracer(
        task, pair, ranks.device, torch.float64 if precision.startswith("64") else torch.float32
    )
    _check_step(tracer, len(examples), ranks, is_half=precision.startswith(("16", "bf16")))
    budget = MemoryBudget(tracer, len(examples), ranks.size, len(ranks.devices.local))
    reasons = dict(left_out)
    for found in ranks.all_gather(find_oversized(_remaining(plans, reasons), budget)):
        reasons |= {name: reason for name, reason in found.items() if name not in reasons}
    return _remaining(plans, reasons), reasons


def _check_step(tracer: PassTracer, example_count: int, ranks: Ranks, is_half: bool) -> None:
    task = tracer.task
    batch_size = min(task.config["batch_size"], math.ceil(example_count / ranks.size))
    # A user's module is sized without dropout, which keeps torch from fusing attention on the CPU alone.
    mode = "eval" if task.config["model"].get("_target_") else "train"
    step = tracer.usage("step", total_loss, batch_size, mode).peak // (2 if is_half else 1)
    gradients = sum(p.nbytes for p in task.parameters() if p.requires_grad)  # which both terms count
    size, what = _weight_bytes(task) + max(step - gradients, 0), f"A training step on {batch_size:,} examples"
    fix = "Lower batch_size (trainer.accumulate_grad_batches makes up for it), or make the model smaller."
    try:
        _check_device(size, ranks.device, len(ranks.devices.local), what, fix)
    except InputError as error:
        raise InputError(f"{error}{_kernels_note(tracer)}") from None


def _kernels_note(tracer: PassTracer) -> str:
    """A sentence, after a space, if compiled kernels would save much of a pass's memory."""
    if has_kernels(tracer.device.type):
        return ""
    kernels = PassTracer(tracer.task, tracer.pair, torch.device("cpu"), tracer.dtype)
    here, compiled = (one.usage("gradient", total_loss, 1).peak for one in (tracer, kernels))
    if not compiled or here < 1.5 * compiled:
        return ""
    return (
        f" equidyn.ops has no kernels for {tracer.device.type}, and their plain torch versions "
        f"make a pass take {here / compiled:.0f} times the memory."
        + (" Reinstall equidyn with nvcc on the PATH to build them." if tracer.device.type == "cuda" else "")
    )


@dataclass(frozen=True)
class MemoryBudget:
    """The memory that probes have. `ranks` train together, and `processes` of them share this machine."""

    tracer: PassTracer
    training_examples: int
    ranks: int = 1
    processes: int = 1

    @property
    def limit(self) -> float:
        """The bytes that one process's tensors may take."""
        own = memory.device_memory(self.tracer.device)
        return _USABLE * (own or memory.memory_limit() / self.processes)

    def estimate(self, plan: ProbePlan, others: Sequence[ProbePlan] = (), with_check: bool = False) -> int:
        """The most bytes that a measurement takes, with the run's weights and all its measuring sets.

        `with_check` counts the first measurement's check of derivatives too.
        """
        (batch_size, batches), use = self.batches(plan), self.memory_use(plan)
        kind, by = use.costliest_pass, _chosen_parameters(plan, use, self.tracer)
        loss_fn, mode = (_prediction, "eval") if use.model_only else (plan.loss_fn, plan.mode)
        usage_of = partial(self.tracer.usage, loss_fn=loss_fn, examples=batch_size, mode=mode, by=by)
        usage = usage_of(kind)
        work = (
            usage.peak
            + self._vector_bytes(plan, by)
            + sum(usage_of(other).peak for other in use.other_passes)
        )
        if usage.graph and use.keeps_graphs:  # those of the other batches
            work += min(batches - 1, plan.cache_bytes // usage.graph) * usage.graph
        if with_check and kind not in ("forward", "loss"):
            length = _vector_length(use, self.tracer.task, by)
            checked, vector_bytes = derivative_check_size(batch_size, usage_of("gradient").peak, length)
            precise = usage_of(
                "gradient" if kind == "gradient" else "hessian", examples=checked, dtype=torch.float64
            )
            work = max(work, precise.peak + vector_bytes)
        return self._held_bytes([plan, *others]) + work

    def is_ample(self, plans: Sequence[ProbePlan]) -> bool:
        """Whether all fit by so wide a margin that one small pass shows it. That spares a small run time."""
        one = self.tracer.usage("gradient", total_loss, 1).peak
        work = (_WIDE_MARGIN * one * self.batches(plan)[0] + self._vector_bytes(plan, None) for plan in plans)
        cache = max(plan.cache_bytes for plan in plans)
        return self._held_bytes(plans) + cache + 2 * max(work) < self.limit

    def _held_bytes(self, plans: Sequence[ProbePlan]) -> int:
        """Training's state, the two copies of the weights that measuring keeps, and the measuring sets."""
        tracer = self.tracer
        weights = sum(p.numel() for p in tracer.task.parameters()) * tracer.dtype.itemsize
        return _weight_bytes(tracer.task) + 2 * weights + sum(map(self.set_bytes, plans))

    def set_bytes(self, plan: ProbePlan) -> int:
        """The size of its measuring set."""
        return math.prod(self.batches(plan)) * self.tracer.example_bytes

    def _vector_bytes(self, plan: ProbePlan, by: frozenset[str] | None) -> int:
        use, dtype = self.memory_use(plan), self.tracer.dtype
        length = _vector_length(use, self.tracer.task, by)
        return length * dtype.itemsize * use.count_vectors(length, dtype)

    def memory_use(self, plan: ProbePlan) -> MemoryUse:
        """What the probe declares that it holds."""
        return ProbeInfo(plan.probe).memory_use(self.batches(plan)[1])

    def batches(self, plan: ProbePlan) -> tuple[int, int]:
        """The size of a measuring batch, and their number."""
        examples = min(plan.examples, self.training_examples * (plan.group_order or 1))
        size = min(plan.batch_size, examples)
        return size, math.ceil(examples / size)


def fit_probes(
    plans: Sequence[ProbePlan], task: Task, examples: Any, device: torch.device, ranks: int = 1
) -> tuple[list[ProbePlan], dict[str, str]]:
    """The plans that fit when one process measures a run of so many `ranks`, and why the others do not."""
    with forked_randomness([examples]):
        pair = default_collate([examples[0], examples[0]])
    tracer = PassTracer(task, pair, device, task.scale.dtype)
    reasons = find_oversized(plans, MemoryBudget(tracer, len(examples), ranks))
    return _remaining(plans, reasons), reasons


def _remaining(plans: Sequence[ProbePlan], reasons: Mapping[str, str]) -> list[ProbePlan]:
    """The `plans` without the probes and checks that `reasons` names."""
    return [
        replace(plan, check_derivatives=False) if plan.name + _CHECK in reasons else plan
        for plan in plans
        if plan.name not in reasons
    ]


def find_oversized(plans: Sequence[ProbePlan], budget: MemoryBudget) -> dict[str, str]:
    """What cannot fit, each with a message that says what would.

    A key is a section's name, or `<name>.check_derivatives` where the probe fits without that check.
    """
    if not plans or budget.is_ample(plans):
        return {}
    limit, held, oversized = budget.limit, list(plans), []
    # All measuring sets are held throughout. One that crowds out the others goes first. The rest are counted
    # even if their probe is left out, so that it has budget when it comes back with smaller batches.
    while held and sum(map(budget.set_bytes, held)) > limit / 2 and not _fit(held, held, budget):
        oversized.append(max(held, key=budget.set_bytes))
        held = _without(held, oversized[-1])
    kept = [plan for plan in held if _fit([plan], held, budget)]
    usable, reasons = f"and {_readable(limit)} can be used on {budget.tracer.device}", {}
    for plan in kept:
        if plan.check_derivatives and (need := budget.estimate(plan, _without(held, plan), True)) > limit:
            reasons[plan.name + _CHECK] = (
                f"callbacks.{plan.name} runs without its check of derivatives in float64: that needs about "
                f"{_readable(need)} of memory, {usable}. A run on smaller examples checks the same layers."
            )
    for plan in [*oversized, *(plan for plan in held if not _fit([plan], held, budget))]:
        others = _without(held, plan)
        need = max(budget.estimate(one, _without([*others, plan], one)) for one in (*kept, plan))
        advice = "No setting of its own makes it fit. Use fewer probes, a smaller model or smaller examples."
        for changes in _candidates(plan, budget):
            changed = _replanned(plan, changes, budget)
            if changed is not None and _fit([changed, *kept], [changed, *others], budget):
                advice = _advice(plan, changes, changed, budget)
                kept, held = [*kept, changed], [*others, changed]
                break
        reasons[plan.name] = (
            f"callbacks.{plan.name} is left out: it needs about {_readable(need)} of memory, {usable}. "
            f"{advice}{_kernels_note(budget.tracer)}"
        )
    return reasons


def _fit(plans: Sequence[ProbePlan], held: Sequence[ProbePlan], budget: MemoryBudget) -> bool:
    """Whether each of `plans` fits beside the measuring sets of those `held`."""
    limit = budget.limit
    return all(budget.estimate(plan, _without(held, plan)) <= limit for plan in plans)


def _without(plans: Sequence[ProbePlan], plan: ProbePlan) -> list[ProbePlan]:
    return [other for other in plans if other is not plan]


def _advice(plan: ProbePlan, changes: Changes, changed: ProbePlan, budget: MemoryBudget) -> str:
    config = budget.tracer.task.config
    keys = " ".join(
        f"callbacks.{key if key in _USUAL_CACHE else f'{plan.name}.{key}'}={str(value).lower()}"
        for key, value in changes.items()
    )
    advice = f"It fits with: {keys}"
    size, trained = changed.batch_size, config["batch_size"]
    if size != plan.batch_size and uses_batch_statistics(budget.tracer.task, plan.mode):
        advice += ". Batch norm then sees other batches than in training"
        if plan.batch_size == trained and trained % size == 0:
            steps = config["trainer"].get("accumulate_grad_batches", 1) * trained // size
            advice += f", unless you add: batch_size={size} trainer.accumulate_grad_batches={steps}"
    return f"{advice}."


_USUAL_CACHE = {"cache_bytes": DEFAULT_CACHE_BYTES}  # a key that all probes share


def _candidates(plan: ProbePlan, budget: MemoryBudget) -> Iterator[Changes]:
    """A cache that was raised is given up first, since that changes no value."""
    if plan.cache_bytes <= DEFAULT_CACHE_BYTES:
        return _own_candidates(plan, budget)
    return (_USUAL_CACHE | changes for changes in ({}, *_own_candidates(plan, budget)))


def _own_candidates(plan: ProbePlan, budget: MemoryBudget) -> Iterator[Changes]:
    """Smaller batches; then the same with fewer examples, one eigenvalue, or first derivatives alone."""
    settings, probe = budget.tracer.task.config["callbacks"], plan.probe
    largest, _ = budget.batches(plan)
    sizes = [largest]
    while sizes[-1] > 1:  # each divides the one before, so that the set is still cut evenly
        sizes.append(next(sizes[-1] // n for n in range(2, sizes[-1] + 1) if sizes[-1] % n == 0))
    savings: list[Changes] = [{}]
    if getattr(probe, "k", 1) > 1:
        savings.append({"k": 1})
    if budget.memory_use(plan).costliest_pass == "hessian" and hasattr(probe, "finite_difference"):
        savings += [saving | {"finite_difference": True} for saving in savings]
    given = settings[plan.name].get("examples", settings["examples"])
    for saving in savings:
        for size in sizes:
            # A batch size of the section's own turns off the rule that raised its examples.
            raised = {"examples": plan.examples} if plan.examples != given else {}
            if changes := saving | ({"batch_size": size, **raised} if size != plan.batch_size else {}):
                yield changes
        for size in sizes:
            if (fewest := size * max(4, ProbeInfo(probe).fewest_batches)) < plan.examples:
                yield saving | {"batch_size": size, "examples": fewest}


def _replanned(plan: ProbePlan, changes: Changes, budget: MemoryBudget) -> ProbePlan | None:
    """As a run with these `changes` would plan it, or None if that would refuse them."""
    settings = budget.tracer.task.config["callbacks"]
    shared = {key: value for key, value in settings.items() if not isinstance(value, Mapping)}
    shared |= {key: value for key, value in changes.items() if key in _USUAL_CACHE}
    own = {key: value for key, value in changes.items() if key not in _USUAL_CACHE}
    try:
        with warnings.catch_warnings(action="ignore"), forked_randomness():
            section = {plan.name: {**settings[plan.name], **own}}
            return plan_probes(shared | section, budget.tracer.task, budget.ranks)[0]
    except InputError:
        return None


def _vector_length(use: MemoryUse, task: Task, names: frozenset[str] | None) -> int:
    trained = {name: p for name, p in task.named_parameters() if p.requires_grad}
    weights = sum(trained[name].numel() for name in names or trained)
    if use.filter_space:
        return max(weights, sum(math.prod(layer.filter_shape) for layer in task.network.convolutions))
    return weights


def _chosen_parameters(plan: ProbePlan, use: MemoryUse, tracer: PassTracer) -> frozenset[str] | None:
    """The names of the parameters that the probe is restricted to, if it is."""
    if use.parameters is None:
        return None
    try:
        view = Objective(tracer.task, plan.loss_fn, [tracer.pair]).restricted(use.parameters)
    except InputError:  # the probe will say so
        return None
    chosen = set(view.parameters)
    return frozenset(name for name, p in tracer.task.named_parameters() if p in chosen)


def _prediction(task: Task, batch: Sequence[Tensor]) -> Tensor:
    return task(batch[0]).sum()


def _readable(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
