"""The memory that a pass through a task takes, found by running it on meta tensors, which hold no data."""

import copy
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import psutil
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from equidyn.memory import memory_limit
from equidyn.objective import LossFn, forked_randomness, guarded
from equidyn.ops import meta_as
from equidyn.training._task import Task

Pass = Literal["forward", "loss", "gradient", "step", "hessian", "gauss_newton"]
"""A forward pass without a graph, or with one; a gradient in a probe, or in training; a matrix's product."""


@dataclass(frozen=True)
class Usage:
    """In bytes: the most that a pass's tensors take at once, and what a product keeps for the next one."""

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
        kind: Pass,
        loss_fn: LossFn,
        examples: int,
        mode: str = "train",
        *,
        dtype: torch.dtype | None = None,
        by: frozenset[str] | None = None,
    ) -> Usage:
        """Of a pass on so many `examples`, with derivatives `by` the parameters of these names, or by all.

        A pass that fails has no size. It will fail again, and say why, when its turn comes.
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
        weights = next(self.task.parameters())
        pair = [part.to(weights if part.is_floating_point() else weights.device) for part in self.pair]
        try:
            one, two = (trace(self.task, [part[:count] for part in pair]) for count in (1, min(examples, 2)))
        except MemoryError:
            return Usage(memory_limit())  # at least

        def scaled(of_one: int, of_two: int) -> int:
            return (of_one + (examples - 1) * max(of_two - of_one, 0)) * dtype.itemsize // weights.itemsize

        return Usage(scaled(one.peak, two.peak), scaled(one.graph, two.graph))

    def _trace(
        self,
        kind: Pass,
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
    kind: Pass, forward: Callable[[], Tensor], weights: Sequence[Tensor], allocations: "_Allocations"
) -> int:
    """Returns the bytes of the graph that products share."""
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
        self._refuses_attention, self._room = refuses_attention, psutil.virtual_memory().available / 2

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
            if storage.device.type == "cpu" and self.live > self._room:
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
