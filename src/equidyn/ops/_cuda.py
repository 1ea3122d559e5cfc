"""The CUDA back end: our kernels (csrc/cuda) between torch's stable sort and matrix products.

Work goes chunk by chunk, so scratch memory is bounded. Chunks depend on the shapes alone, and so do the sums.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from equidyn.ops._build import extension
from equidyn.ops._form import (
    BIAS,
    COORDINATES,
    COTANGENT,
    INPUT,
    MASK,
    WEIGHT,
    Operands,
    Options,
    output_shape,
    present,
)
from equidyn.ops._problem import Problem, describe_rows

SCRATCH_BYTES = 256 * 2**20
NARROW_KEYS = 2**31  # fewer keys than this fit int32, which sorts faster
_BYTES_PER_ENTRY = 48  # a key and a weight, the sorted key and its origin, and the sort's own copies

Launch = Callable[[Any, Any, Any], None]  # (step, problem, chunk)


def solve(options: Options, operands: Operands, results: Mapping[int, Tensor]) -> None:
    """Fills `results`, on the tensors' device and its current stream."""
    device = present(operands[INPUT]).device
    with torch.cuda.device(device):
        stream = torch.cuda.current_stream().cuda_stream
        solve_with(lambda *step: extension.launch(*step, device.index, stream), options, operands, results)


def solve_with(launch: Launch, options: Options, operands: Operands, results: Mapping[int, Tensor]) -> None:
    with torch.autocast(present(operands[INPUT]).device.type, enabled=False):
        _Solver(launch, options, operands, results).run()


class _Solver:
    def __init__(self, launch: Launch, options: Options, operands: Operands, results: Mapping[int, Tensor]):
        self.launch, self.results = launch, results
        self.problem = Problem(options, operands, results)
        self.input, self.weight, self.bias = present(operands[INPUT]), operands[WEIGHT], operands[BIAS]
        cotangent = operands[COTANGENT]
        self.cotangent = None if cotangent is None else cotangent.flatten(2)
        self.differentiates = COORDINATES in results or MASK in results

        self.batch, self.out_channels, *output = output_shape(operands)
        self.points, dims = math.prod(output), len(output)
        if self.weight is None:
            self.sites, self.rows, width = 1, 0, options.integers[0]
        else:
            self.sites, width = present(operands[COORDINATES]).shape[1] // dims, 2
            self.rows = self.input.shape[1] * math.prod(self.weight.shape[2:])
        self.entries_per_point = self.sites * width**dims

    def run(self) -> None:
        for place in self.results.keys() & {INPUT, WEIGHT, BIAS}:
            self.results[place].zero_()
        for images, points in self._chunks():
            chunk = extension.Chunk(images.start, len(images), points.start, len(points))
            where = (slice(images.start, images.stop), slice(None), slice(points.start, points.stop))
            cotangent = None if self.cotangent is None else self.cotangent[where]
            output = self.results[COTANGENT].flatten(2)[where] if COTANGENT in self.results else None
            if self.weight is None:
                self._sample(chunk, len(images), len(points), output, cotangent)
            else:
                self._convolve(chunk, len(images), len(points), output, cotangent)

    def _chunks(self) -> Iterator[tuple[range, range]]:
        size = self.input.element_size()
        per_point = per_image = 0
        if self.weight is not None:
            per_point += 2 * (self.rows + self.out_channels) * size
            per_image += self.weight.numel() * size
        if INPUT in self.results:
            per_point += self.entries_per_point * _BYTES_PER_ENTRY
        points = min(self.points, max(1, SCRATCH_BYTES // per_point)) if per_point else self.points
        images = max(1, SCRATCH_BYTES // max(1, points * per_point + per_image))
        for n in range(0, self.batch, images):
            for p in range(0, self.points, points):
                yield range(n, min(n + images, self.batch)), range(p, min(p + points, self.points))

    def _sample(
        self, chunk: Any, images: int, points: int, samples: Tensor | None, cotangent: Tensor | None
    ) -> None:
        if samples is not None:
            chunk.set_samples(describe_rows(samples))
        if cotangent is not None:
            chunk.set_cotangent(describe_rows(cotangent))
        if samples is not None or self.differentiates:
            self.launch(extension.Step.read, self.problem.native, chunk)
        if INPUT in self.results:
            self._scatter(chunk, images, points)

    def _scatter(self, chunk: Any, images: int, points: int) -> None:
        wide = images * self.sites * math.prod(self.input.shape[2:]) >= NARROW_KEYS
        weights = self.input.new_empty(images * points * self.entries_per_point)
        keys = torch.empty_like(weights, dtype=torch.int64 if wide else torch.int32)
        chunk.set_entries(keys.data_ptr(), wide, weights.data_ptr(), 0)
        self.launch(extension.Step.list, self.problem.native, chunk)
        keys, sorted_from = keys.sort(stable=True)
        chunk.set_entries(keys.data_ptr(), wide, weights.data_ptr(), sorted_from.data_ptr())
        self.launch(extension.Step.sum, self.problem.native, chunk)

    def _convolve(
        self, chunk: Any, images: int, points: int, output: Tensor | None, cotangent: Tensor | None
    ) -> None:
        weight = present(self.weight)
        groups = self.input.shape[1] // weight.shape[1]
        filters = weight.flatten(1).unflatten(0, (groups, -1))

        def grouped(rows: Tensor | None) -> Tensor:
            return present(rows).unflatten(1, (groups, -1))

        samples = pulled = None
        if output is not None or WEIGHT in self.results:
            samples = self.input.new_empty(images, self.rows, points)
        if self.differentiates or INPUT in self.results:
            pulled = (filters.mT @ grouped(cotangent)).flatten(1, 2)
        self._sample(chunk, images, points, samples, pulled)

        if output is not None:
            output.copy_((filters @ grouped(samples)).flatten(1, 2))
            if self.bias is not None:
                output.add_(self.bias[:, None])
        if WEIGHT in self.results:
            self.results[WEIGHT].add_((grouped(cotangent) @ grouped(samples).mT).sum(0).view(weight.shape))
        if BIAS in self.results:
            self.results[BIAS].add_(present(cotangent).sum((0, 2)))
