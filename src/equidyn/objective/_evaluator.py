"""Running a loss under the guard."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from equidyn.errors import InputError, MeasurementError
from equidyn.linalg import to_host
from equidyn.objective._batches import copy_batch
from equidyn.objective._graph import UNKEEPABLE
from equidyn.objective._guard import Guard, guarded

if TYPE_CHECKING:
    from equidyn.objective._distributed import Team

LossFn = Callable[[Any, Any], Tensor]
NumberedLoss = tuple[int, Tensor]


class NonFiniteLoss(MeasurementError):
    """The one refusal that is to be expected far from the weights."""


class Identity:
    """Stands for one function of the weights, through all views of it."""

    is_known_to_repeat = False


class Evaluator:
    """What an objective shares with its views: the open block, the cache, the count of work and the team."""

    def __init__(self, context: Callable[[], AbstractContextManager[Any]] | None) -> None:
        self.cache, self.passes = Cache(), 0.0
        self.vouched: dict[Hashable, object] = {}  # the passes in this block that need no self-check
        self.needs_gradients = False  # whether the model's forward pass fails under no_grad
        self._context = context or nullcontext
        self.team: Team | None = None
        self._guard: Guard | None = None
        # Reading a loss to see that it is finite makes the host wait for the device, so that can be put off.
        self._unread: list[NumberedLoss] | None = None
        self._put_off: list[NumberedLoss] | None = None

    @property
    def mode(self) -> str | None:
        """The mode of the innermost open block."""
        return self._guard.mode if self._guard else None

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
                    self.vouched.clear()

    @contextmanager
    def reading_together(self) -> Iterator[None]:
        """A block at whose end the losses that `reading_later` has put off are checked, in one wait."""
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
    def reading_later(self, is_checked_elsewhere: bool) -> Iterator[None]:
        """A block whose losses are checked by an open `reading_together`, unless that is done elsewhere."""
        outer = self._put_off
        losses = self._put_off = []
        try:
            yield
        except Exception:
            read_finite(losses)  # that would be the first cause
            raise
        finally:
            self._put_off = outer
        if is_checked_elsewhere:
            return
        if self._unread is None:
            read_finite(losses)
        else:
            self._unread += losses

    def rewind(self, seed: int) -> None:
        assert self._guard is not None, "only inside measuring()"
        self._guard.rewind(seed)

    def loss(
        self, model: nn.Module, loss_fn: LossFn, batch: Any, seed: int, number: int, twice: bool
    ) -> Tensor:
        """The loss of the batch with this `number`. `twice` checks that a pass repeats."""
        if twice:
            earlier = self._run(model, loss_fn, batch, seed, number).detach().clone()
            loss = self._run(model, loss_fn, batch, seed, number)
            first, second = read_finite([(number, earlier), (number, loss)])
            if not math.isclose(first, second, rel_tol=100 * torch.finfo(loss.dtype).eps):
                raise MeasurementError(
                    f"Two passes over one batch gave the losses {first!r} and {second!r}. Draw random "
                    "numbers from the global generators of torch, NumPy or Python; keep state in buffers."
                )
            return loss
        loss = self._run(model, loss_fn, batch, seed, number)
        if self._put_off is None:
            read_finite([(number, loss)])
        else:
            self._put_off.append((number, loss.detach()))
        return loss

    def draws_numbers(self, model: nn.Module, loss_fn: LossFn, batch: Any, seed: int) -> bool:
        assert self._guard is not None, "only inside measuring()"
        self._guard.rewind(seed)
        before = self._guard.generators.states()
        self._call(model, loss_fn, batch)
        return self._guard.generators.states() != before

    def _call(self, model: nn.Module, loss_fn: LossFn, batch: Any) -> Any:
        """With gradients on, as in training: the loss may differentiate, or take another path without."""
        assert self._guard is not None, "only inside measuring()"
        with torch.enable_grad(), self._guard.running(), self._context():
            return loss_fn(model, copy_batch(batch))

    def _run(self, model: nn.Module, loss_fn: LossFn, batch: Any, seed: int, number: int) -> Tensor:
        self.rewind(seed + number)
        loss = self._call(model, loss_fn, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise InputError(f"loss_fn returned {got}. Return the batch's mean loss as a one-element tensor.")
        return loss.reshape(())


def read_finite(losses: list[NumberedLoss]) -> list[float]:
    """The losses' values, in one wait for the device."""
    values = [value.item() for value in to_host([loss.detach() for _, loss in losses])]
    for (number, _), value in zip(losses, values, strict=True):
        if not math.isfinite(value):
            raise NonFiniteLoss(f"The loss of measuring batch {number} is {value}. Has training diverged?")
    return values


T = TypeVar("T")


class Cache:
    """Values that hold for one set of weights.

    A sweep visits the batches in a cycle, where dropping the least recently used would keep nothing until
    its next use. So the first that fit stay, and only what the sweep does not visit is dropped.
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
        sweep: Collection[Hashable],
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
        if size + sum(taken for other, (_, taken) in self._entries.items() if other in sweep) <= limit:
            excess = size + sum(taken for _, taken in self._entries.values()) - limit
            for other in [other for other in self._entries if other not in sweep]:
                if excess > 0:
                    excess -= self._entries.pop(other)[1]
            self._entries[key] = value, size
            self._weights |= {
                p: (p._version, p.detach().clone()) for p in weights() if p not in self._weights
            }
        return value
