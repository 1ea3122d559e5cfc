"""The ranks of a distributed run, measuring one objective together.

Every rank holds the whole measuring set and runs the whole probe. Only the loops over batches are divided,
and each ends in an all-gather of a tag, which identifies the loop, and a payload. Tensors are all-reduced
only once the tags have shown that all ranks are in the same loop. A rank that has finished, or failed
anywhere, keeps joining the all-gathers until all have. So no rank ever waits for one that will not come.
"""

import math
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map_only

from equidyn.errors import InputError, MeasurementError
from equidyn.objective._loss import NonFiniteLoss
from equidyn.objective._objective import Objective
from equidyn.precision import swapped_tensors

S = TypeVar("S")
T = TypeVar("T")

_END = "end"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_SAMPLES = 1024
_DEPTH = 8  # of nested containers and objects, which may refer to each other


def world_size() -> int:
    """The number of ranks in the default process group; 1 without one."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def gathered(value: T) -> list[T]:
    """Every rank's `value`, by an all-gather that all ranks must call."""
    values: list[Any] = [None] * world_size()
    with torch.inference_mode(False):
        dist.all_gather_object(values, value)
    return values


def measure_together(objective: Objective, measure: Callable[[], T], divisible: bool) -> T:
    """What `measure()` gives on rank 0's weights, buffers and batches. It raises on all ranks or on none.

    Unless it is `divisible`, each rank does all of the work.
    """
    ranks, result, error = _RankGroup(objective), None, None
    try:
        with ranks.dividing() if divisible else nullcontext():
            result = measure()
    except Exception as caught:
        error = caught
    outcome = (_END, (result if ranks.rank == 0 else None, error and ranks.describe(error)))
    outcomes = gathered(outcome)
    while any(tag != _END for tag, _ in outcomes):
        outcomes = gathered(outcome)
    if error is not None:
        raise error
    _raise_failures(outcomes)
    if ranks.reason:
        warnings.warn(f"{ranks.reason} So each rank measures alone, and rank 0's values count.", stacklevel=1)
    return outcomes[0][1][0]  # type: ignore[return-value]


class _RankGroup:
    """The ranks, for one call of one probe. `reason` says why they stopped dividing the work."""

    def __init__(self, objective: Objective) -> None:
        self.rank, self.size = dist.get_rank(), world_size()
        self.reason: str | None = None
        self._objective = objective
        self._is_in_loop = False

    @contextmanager
    def dividing(self) -> Iterator[None]:
        """A block in which the objective divides its work, if it is the same function on all ranks."""
        workspace = self._objective._workspace
        with swapped_tensors(self._objective.model, self._rank_zero_buffers()):
            self._compare_losses()
            workspace.divide = self.divide
            try:
                yield
            finally:
                workspace.divide = None

    def divide(
        self, work: Callable[[S], T], items: Sequence[S], sums: Sequence[Tensor], inputs: object
    ) -> list[T]:
        """See `Objective.divide`."""
        if self._is_in_loop or self.reason:
            return [work(item) for item in items]
        if any(total.any() for total in sums):  # every rank would add what they hold
            raise InputError("The tensors in sums must start at zero. Add other terms after divide().")
        tag = fingerprint([len(items), [list(total.shape) for total in sums], inputs])
        done: dict[int, T] = {}
        error, report = None, None
        self._is_in_loop = True
        for i in range(self.rank, len(items), self.size):
            try:
                done[i] = work(items[i])
            except Exception as caught:
                error, report = caught, (i, isinstance(caught, NonFiniteLoss), self.describe(caught))
                break
        self._is_in_loop = False
        sent = [_for_sending(total) for total in sums]  # now, as nothing may fail after the all-gather
        done = tree_map_only(Tensor, Tensor.cpu, done)  # pickled, it would arrive on this rank's GPU

        parts = self._all_gather(tag, (done, report), "The ranks' arithmetic differs, as on unlike machines.")
        if parts is None:
            if error is not None:
                raise error
            return [done[i] if i in done else work(item) for i, item in enumerate(items)]
        if reports := [report for _, report in parts if report]:
            # All raise what one process would have, since a probe may catch it and go on.
            _, is_non_finite, text = first = min(reports)
            if error is not None and report == first:
                raise error
            raise (NonFiniteLoss if is_non_finite else MeasurementError)(text)
        for copy in sent:
            dist.all_reduce(copy)
        for total, copy in zip(sums, sent, strict=True):
            total.copy_(copy)
        return [parts[i % self.size][0][i] for i in range(len(items))]

    def describe(self, error: Exception) -> str:
        return f"On rank {self.rank}, {type(error).__name__}: {error}"

    def _all_gather(self, tag: object, payload: T, reason: str) -> list[T] | None:
        """Every rank's `payload` if all send this `tag`. Otherwise None, and each goes on alone."""
        if self.reason:
            return None
        messages = gathered((tag, payload))
        if all(other == tag for other, _ in messages):
            return [payload for _, payload in messages]
        self.reason = reason
        _raise_failures(messages)
        return None

    def _rank_zero_buffers(self) -> dict[int, Tensor]:
        """Those of rank 0's buffers that differ on another, by the id of this rank's own.

        DDP too gives all ranks these before a pass.
        """
        objective = self._objective
        if objective._workspace.mode is not None:  # that block would put its own buffers back
            self.reason = "The monitor was called inside objective.measuring(). Call it outside."
        buffers = dict(objective.model.named_buffers())
        self._all_gather(
            fingerprint([objective.batches, objective.weights, objective.mode, objective.seed]),
            None,
            "The ranks have different measuring sets. Give all of them the same batches and seed.",
        )
        checksums = self._all_gather(
            fingerprint([list(objective.model.parameters()), list(buffers)]),
            {name: fingerprint(buffer) for name, buffer in buffers.items()},
            "The ranks' weights differ.",
        )
        unequal = [name for name in buffers if len({own[name] for own in checksums or []}) > 1]
        if not unequal:
            return {}
        mine = {name: buffers[name].cpu() for name in unequal if self.rank == 0}
        by_rank = self._all_gather("buffers", mine, "The ranks' buffers differ.")
        theirs = by_rank[0] if by_rank else {}
        return {id(buffers[name]): value.to(buffers[name].device) for name, value in theirs.items()}

    def _compare_losses(self) -> None:
        """One batch's loss shows what no checksum can: other state of a rank's own, and collectives."""
        if self.reason:
            return
        group: Any = dist.group.WORLD
        before, loss = group._get_sequence_number_for_group(), 0.0
        with suppress(Exception):  # a probe that needs the loss meets the same error, and reports it
            loss = self._objective.on_batches([0]).loss()
        communicates = group._get_sequence_number_for_group() != before
        found = self._all_gather("loss", (loss, communicates), "The ranks' losses differ.") or []
        if any(communicates for _, communicates in found):
            self.reason = "The loss itself communicates among the ranks."
        elif not all(math.isclose(other, found[0][0], rel_tol=1e-4) for other, _ in found):
            self.reason = "One batch has different losses on different ranks."


def _raise_failures(messages: Sequence[tuple[object, Any]]) -> None:
    for tag, payload in messages:
        if tag == _END and payload[1]:
            raise MeasurementError(payload[1])


def _for_sending(tensor: Tensor) -> Tensor:
    """On a device that the process group serves. NCCL takes no CPU tensors, and gloo none from MPS."""
    # As "cpu:gloo,cuda:nccl". The back end's name is "undefined" after a plain init_process_group().
    served = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    if tensor.device.type not in served:
        tensor = tensor.to("cpu" if "cpu" in served else served[0])
    return tensor.contiguous()


def fingerprint(value: object) -> int:
    """A checksum of the tensors, arrays, numbers and strings in `value`, on whichever device they lie."""
    parts = list(_parts(value, _DEPTH))
    digests = [part for part in parts if isinstance(part, Tensor)]
    checksum = zlib.crc32(b"".join(part for part in parts if isinstance(part, bytes)))
    if digests:  # joined where they lie, so that the host waits for the device once
        device = next((digest.device for digest in digests if not digest.is_cpu), digests[0].device)
        joined = torch.cat([digest.view(torch.uint8).to(device) for digest in digests])
        checksum = zlib.crc32(joined.cpu().numpy().tobytes(), checksum)
    return checksum


def _parts(value: object, depth: int) -> Iterator[bytes | Tensor]:
    if isinstance(value, Tensor) and is_lazy(value):
        yield b"lazy"
    elif isinstance(value, Tensor):
        yield f"{value.shape} {value.dtype}".encode()
        yield _digest(value.detach())
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, str | bytes | int | float | np.generic | None):
        yield repr(value).encode()
    elif depth:
        if not isinstance(value, Mapping | list | tuple):
            value = getattr(value, "__dict__", {})
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _parts(item, depth - 1)


def _digest(tensor: Tensor) -> Tensor:
    """The sum of the bits sees a change in any entry, and the sample sees entries that changed places."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce().values()
    bits = tensor.flatten().contiguous().view(_INTEGERS.get(tensor.itemsize, torch.int64))
    return torch.cat([bits.sum(dtype=bits.dtype)[None], bits[:: len(bits) // _SAMPLES + 1]])
