"""Running a loss under the guard, and the state that an objective's views share while they do."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from equidyn.errors import InputError, MeasurementError
from equidyn.linalg import to_host
from equidyn.objective._batches import copy_batch
from equidyn.objective._graph import UNKEEPABLE
from equidyn.objective._guard import Guard, guarded
from equidyn.objective._parameters import Selection
from equidyn.precision import in_float64

T = TypeVar("T")

LossFn = Callable[[Any, Any], Tensor]
"""`loss_fn(model, batch)` gives the batch's mean loss, as a tensor with one element."""

NumberedLoss = tuple[int, Tensor]


class NonFiniteLoss(MeasurementError):
    """The loss is infinite or NaN. A probe that moves the weights far may expect that, and catch it."""


class Identity:
    """Stands for one function of the weights, through all views of it."""

    is_known_to_repeat = False


@dataclass(frozen=True)
class Loss:
    """The loss of any batch as a function of the selected weights. It counts no passes.

    A batch's `number` is its place in the whole measuring set, and fixes its dropout masks.
    """

    workspace: "Workspace"
    model: nn.Module
    loss_fn: LossFn
    selection: Selection
    seed: int
    identity: Identity

    def __call__(self, batch: Any, number: int) -> Tensor:
        loss = self._run(batch, number)
        self.workspace.finite.check(number, loss)
        return loss

    def repeatable(self, batch: Any, number: int) -> Tensor:
        """The same, but the first call runs twice, to see that a pass repeats."""
        if self.identity.is_known_to_repeat:
            return self(batch, number)
        earlier, loss = self._run(batch, number).detach().clone(), self._run(batch, number)
        first, second = read_finite([(number, earlier), (number, loss)])
        if not math.isclose(first, second, rel_tol=100 * torch.finfo(loss.dtype).eps):
            raise MeasurementError(
                f"Two passes over one batch gave the losses {first!r} and {second!r}. Draw random "
                "numbers from the global generators of torch, NumPy or Python; keep state in buffers."
            )
        self.identity.is_known_to_repeat = True
        return loss

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return self.selection.named(self.model)

    def draws_random_numbers(self, batch: Any) -> bool:
        guard = self.workspace.guard
        guard.rewind(self.seed)
        before = guard.generators.states()
        self._call(batch)
        return guard.generators.states() != before

    @contextmanager
    def in_float64(self) -> Iterator[Callable[[Tensor], Tensor]]:
        guard = self.workspace.guard
        guard.rewind(self.seed)
        with (
            in_float64(self.model, (self.selection.substitutes or {}).values()) as wide,
            self.workspace.measuring(self.model, guard.mode, self.seed, False, afresh=True),
        ):
            yield wide

    def _call(self, batch: Any) -> Any:
        """With gradients on, as in training: the loss may differentiate, or take another path without."""
        with torch.enable_grad(), self.workspace.guard.running(), self.workspace.context():
            return self.loss_fn(self.model, copy_batch(batch))

    def _run(self, batch: Any, number: int) -> Tensor:
        self.workspace.guard.rewind(self.seed + number)
        loss = self._call(batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise InputError(f"loss_fn returned {got}. Return the batch's mean loss as a one-element tensor.")
        return loss.reshape(())


class Workspace:
    """What an objective shares with its views: the open `measuring()` block, the cache and the work count."""

    def __init__(self, context: Callable[[], AbstractContextManager[Any]] | None) -> None:
        self.cache, self.finite, self.passes = Cache(), FiniteCheck(), 0.0
        self.context = context or nullcontext
        self.checked: set[Hashable] = set()  # the passes in this block that need no check of derivatives
        self.divide: Callable[..., list[Any]] | None = None  # while ranks measure together
        self._guard: Guard | None = None

    @property
    def mode(self) -> str | None:
        """The mode of the innermost open block."""
        return self._guard.mode if self._guard else None

    @property
    def guard(self) -> Guard:
        if self._guard is None:
            raise InputError(
                "This needs the model to be protected. Call it in `with objective.measuring():`."
            )
        return self._guard

    @contextmanager
    def measuring(
        self, model: nn.Module, mode: str, seed: int, intercept: bool, afresh: bool = False
    ) -> Iterator[None]:
        """With `afresh`, each pass starts from the model as it is here, even within an open block."""
        outer = self._guard
        if mode == self.mode and not afresh and not torch.is_inference_mode_enabled():
            yield
            return
        with guarded(model, mode, intercept) as guard:
            self._guard = guard
            try:
                guard.rewind(seed)
                yield
            finally:
                self._guard = outer
                if outer is None:
                    self.cache.clear()
                    self.checked.clear()


class FiniteCheck:
    """Refuses a loss that is not finite. Reading one makes the host wait for a GPU, so reads are batched."""

    def __init__(self) -> None:
        self._unread: list[NumberedLoss] | None = None
        self._deferred: list[NumberedLoss] | None = None

    def check(self, number: int, loss: Tensor) -> None:
        if self._deferred is None:
            read_finite([(number, loss)])
        else:
            self._deferred.append((number, loss.detach()))

    @contextmanager
    def batched(self) -> Iterator[None]:
        """A block at whose end the losses that `deferred` has collected are checked, in one wait."""
        if self._unread is not None:
            yield
            return
        unread = self._unread = []
        try:
            yield
        finally:
            self._unread = None
            read_finite(unread)

    @contextmanager
    def deferred(self, is_checked_elsewhere: bool) -> Iterator[None]:
        """A block whose losses are checked by an open `batched`, unless that is done elsewhere."""
        outer = self._deferred
        losses = self._deferred = []
        try:
            yield
        except Exception:
            read_finite(losses)  # that would be the first cause
            raise
        finally:
            self._deferred = outer
        if is_checked_elsewhere:
            return
        if self._unread is None:
            read_finite(losses)
        else:
            self._unread += losses


def read_finite(losses: list[NumberedLoss]) -> list[float]:
    """The losses' values, in one wait for the device."""
    values = [value.item() for value in to_host([loss.detach() for _, loss in losses])]
    for (number, _), value in zip(losses, values, strict=True):
        if not math.isfinite(value):
            raise NonFiniteLoss(f"The loss of measuring batch {number} is {value}. Has training diverged?")
    return values


class Cache:
    """Graphs and gradients that hold for one set of weights, within a limit of bytes.

    A solver visits the batches in a cycle, where dropping the least recently used would keep nothing until
    its next use. So the first that fit stay, and only what the cycle does not visit is dropped.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Any, int]] = {}
        self._weights: dict[Tensor, tuple[int, Tensor]] = {}

    def clear(self) -> None:
        self._entries.clear()
        self._weights.clear()

    def forget_if_moved(self) -> None:
        if any(p._version != version for p, (version, _) in self._weights.items()) or self._values_differ():
            self.clear()

    def _values_differ(self) -> bool:
        """A change through .data leaves the version as it was. The host waits once for each device."""
        changes: defaultdict[torch.device, list[Tensor]] = defaultdict(list)
        for p, (_, kept) in self._weights.items():
            if (p.shape, p.dtype, p.device) != (kept.shape, kept.dtype, kept.device):
                return True
            changes[p.device].append((p != kept).any())
        return any(torch.stack(flags).any() for flags in changes.values())

    def get(
        self,
        key: Hashable,
        build: Callable[[], tuple[T, int]],
        weights: Callable[[], Iterable[Tensor]],
        cycle: Collection[Hashable],
        limit: int,
    ) -> T:
        """The value under `key`. If there is none, `build` gives it and its size in bytes.

        It holds until one of the `weights` moves.
        """
        if key in self._entries:
            return self._entries[key][0]
        value, size = build()
        if size >= UNKEEPABLE:
            return value
        if size + sum(taken for other, (_, taken) in self._entries.items() if other in cycle) <= limit:
            excess = size + sum(taken for _, taken in self._entries.values()) - limit
            for other in [other for other in self._entries if other not in cycle]:
                if excess > 0:
                    excess -= self._entries.pop(other)[1]
            self._entries[key] = value, size
            self._weights |= {
                p: (p._version, p.detach().clone()) for p in weights() if p not in self._weights
            }
        return value
