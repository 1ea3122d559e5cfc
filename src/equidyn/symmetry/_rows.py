"""Whether the rows of a batch are separate examples, or the points or nodes of one."""

from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from equidyn.symmetry._action import Undefined
from equidyn.symmetry._declared import FieldMap
from equidyn.symmetry._groups import exact_tensor, rotation
from equidyn.symmetry._spread import as_reals

_BATCH_NORM = signature(functional.batch_norm)


def rows_interact(f: FieldMap, x: Tensor) -> bool:
    """Whether rotating some rows of `x` changes the output of others.

    Rows are split by each binary digit of their index, so that for every two rows there is a pass that moves
    one and not the other. Batch statistics and dropout masks are held fixed, and so do not count.
    """
    if len(x) < 2 or (moved := _rotated(f, x)) is None:
        return False
    statistics: list[tuple[Tensor, Tensor]] = []

    def run(inputs: Tensor) -> Tensor:
        devices = [] if x.device.type == "cpu" else [x.device]
        with torch.random.fork_rng(devices, device_type=x.device.type), _FixedStatistics(statistics):
            return f(inputs).detach()

    first = run(x)
    y, eps = as_reals(first), torch.finfo(first.dtype if first.is_floating_point() else torch.float32).eps
    noise = 10 * (as_reals(run(x)) - y).norm() + eps * (100 * (y - y.mean(0)).norm() + 4 * y.norm())
    for digit in range((len(x) - 1).bit_length()):
        ones = (torch.arange(len(x), device="cpu") >> digit & 1).bool()
        for stays in (ones, ~ones):
            mixed = as_reals(run(x.where(stays.to(x.device).view(-1, *[1] * (x.ndim - 1)), moved)))
            if mixed.shape != y.shape or (mixed - y)[stays].norm() > noise:
                return True
    return False


def _rotated(f: FieldMap, x: Tensor) -> Tensor | None:
    """Points by an odd angle if their type allows it; fields by half a turn, which keeps any grid's shape."""
    dim = f.group.dim
    if f.source.has_pixels(x):
        matrices = [exact_tensor([-1, -1, 1][:dim]).diag()]
    else:
        matrices = [f.group.matrix(min(1, len(f.group) - 1))]
        if x.is_floating_point():
            matrices.insert(0, rotation(exact_tensor([1.0, 0.7, 0.4] if dim == 3 else [1.0])))
    for matrix in matrices:
        try:
            return f.source.apply(x, matrix)
        except Undefined:
            continue
    return None


class _FixedStatistics(TorchFunctionMode):
    """Batch norms use `statistics`, one entry a call. The first pass fills it; no running mean is updated."""

    def __init__(self, statistics: list[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.statistics, self.calls = statistics, 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is not functional.batch_norm:
            return func(*args, **kwargs or {})
        given = _BATCH_NORM.bind(*args, **kwargs or {}).arguments
        if given.get("training"):
            if self.calls == len(self.statistics):
                values = given["input"].detach().transpose(0, 1).flatten(1)
                self.statistics.append((values.mean(1), values.var(1, correction=0)))
            mean, variance = self.statistics[self.calls]
            given |= {"running_mean": mean, "running_var": variance, "training": False}
            self.calls += 1
        return func(**given)
