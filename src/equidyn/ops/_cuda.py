"""The CUDA back end: our kernels (csrc/cuda), and torch's matrix products for the convolution.

Work goes chunk by chunk, so scratch memory is bounded. Chunks depend on the shapes alone, and so do the sums.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from equidyn.ops._extension import Blueprint, describe_rows, extension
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

SCRATCH_BYTES = 256 * 2**20
_MAX_SAMPLES = 2**30  # of a chunk that scatters, which numbers them in 32 bits
_SORT_BYTES = 32  # for a sample: two keys, two indices, and its share of the table of cells

Launch = Callable[[Any, Any], None]  # (problem, chunk)


def solve(blueprint: Blueprint, operands: Operands, results: Mapping[int, Tensor]) -> None:
    """Fills `results`, on the tensors' device and its current stream."""
    input = present(operands[INPUT])
    device = input.get_device()
    stream = torch._C._cuda_getCurrentRawStream(device)

    def launch(problem: Any, chunk: Any) -> None:
        # torch's allocator gives this memory only to later work on the same stream.
        scratch = input.new_empty(extension.scratch_to_launch(problem, chunk, device), dtype=torch.uint8)
        extension.launch(problem, chunk, scratch.data_ptr(), device, stream)

    solve_with(launch, blueprint, operands, results)


def solve_with(
    launch: Launch, blueprint: Blueprint, operands: Operands, results: Mapping[int, Tensor]
) -> None:
    # The kernels never touch weight, bias or their gradients, so widening those leaves `problem` right.
    options, problem = blueprint.options, blueprint.problem(operands, results)
    if operands[WEIGHT] is None:
        _Solver(launch, problem, options, operands, results).run()
        return
    with (
        torch.autocast(present(operands[INPUT]).device.type, enabled=False),
        _widened((WEIGHT, BIAS), options, operands, results) as (operands, results),
    ):
        _Solver(launch, problem, options, operands, results).run()


class _Solver:
    def __init__(
        self,
        launch: Launch,
        problem: Any,
        options: Options,
        operands: Operands,
        results: Mapping[int, Tensor],
    ):
        self.launch, self.operands, self.results, self.dtype = launch, operands, results, options.dtype
        self.problem = problem
        self.input, self.weight = present(operands[INPUT]), operands[WEIGHT]
        self.batch, self.out_channels, *output = output_shape(operands)
        self.points, dims = math.prod(output), len(output)
        if self.weight is None:
            self.sites, self.taps = 1, options.integers[0] ** dims
        else:
            self.sites, self.taps = present(operands[COORDINATES]).shape[1] // dims, 2**dims
            self.rows = self.input.shape[1] * math.prod(self.weight.shape[2:])

    def run(self) -> None:
        gradient, sums = self.results.get(INPUT), None
        for images, points in self._chunks():
            chunk = extension.Chunk(images.start, len(images), points.start, len(points))
            # A half-precision gradient that several chunks add to is rounded once, after the last.
            if gradient is not None and gradient.dtype != self.dtype and len(points) < self.points:
                if points.start == 0:
                    sums = gradient.new_empty((len(images), *gradient.shape[1:]), dtype=self.dtype)
                chunk.set_sums(present(sums).data_ptr())
            if self.weight is None:
                self.launch(self.problem, chunk)
            else:
                self._convolve(chunk, images, points)
            if sums is not None and points.stop == self.points:
                present(gradient)[images.start : images.stop].copy_(sums)

    def _chunks(self) -> Iterator[tuple[range, range]]:
        size = self.dtype.itemsize
        image = self.input.numel() // self.batch * size  # the gather may pack a copy of it
        per_point, per_image, most = 0, image, self.batch * self.points
        if self.weight is not None:
            per_point += (self.rows + 2 * self.out_channels) * size
            per_image += self.weight.numel() * size
        if INPUT in self.results:
            per_point += self.sites * (_SORT_BYTES + (self.taps + 8) * size)
            most = max(1, _MAX_SAMPLES // self.sites)
        # Each chunk of points passes over the whole image, so smaller ones would make the time quadratic.
        budget = max(SCRATCH_BYTES, image)
        points = min(self.points, most, max(1, budget // per_point) if per_point else most)
        images = (
            1 if points < self.points else min(most // points, budget // (points * per_point + per_image))
        )
        images = max(1, images)
        for n in range(0, self.batch, images):
            for p in range(0, self.points, points):
                yield range(n, min(n + images, self.batch)), range(p, min(p + points, self.points))

    def _convolve(self, chunk: Any, images: range, points: range) -> None:
        weight, results = present(self.weight), self.results
        groups = self.input.shape[1] // weight.shape[1]
        filters = weight.reshape(groups, self.out_channels // groups, -1)
        grouped = (len(images), groups, -1, len(points))

        def own_part(tensor: Tensor) -> Tensor:
            whole = tensor.flatten(2)
            if len(images) == self.batch and len(points) == self.points:
                return whole
            return whole[images.start : images.stop, :, points.start : points.stop]

        def accumulate(place: int, term: Tensor) -> None:
            first = images.start == points.start == 0
            (results[place].copy_ if first else results[place].add_)(term.view_as(results[place]))

        if results.keys() - {COTANGENT}:
            # Contiguous, since the layout picks the matrix product's kernel, and so its rounding.
            cotangent = own_part(present(self.operands[COTANGENT])).to(self.dtype).contiguous()
        if results.keys() & {INPUT, COORDINATES, MASK}:
            columns = (filters.mT @ cotangent.view(grouped)).flatten(1, 2)
            chunk.set_cotangent(describe_rows(columns))
        else:
            columns = self.input.new_empty((len(images), self.rows, len(points)), dtype=self.dtype)
        if results.keys() & {COTANGENT, WEIGHT}:
            chunk.set_samples(describe_rows(columns))
        self.launch(self.problem, chunk)

        if COTANGENT in results:
            output, bias = (filters @ columns.view(grouped)).flatten(1, 2), self.operands[BIAS]
            if bias is None:
                own_part(results[COTANGENT]).copy_(output)
            else:
                torch.add(output, bias[:, None], out=own_part(results[COTANGENT]))
        if WEIGHT in results:
            accumulate(WEIGHT, (cotangent.view(grouped) @ columns.view(grouped).mT).sum(0))
        if BIAS in results:
            accumulate(BIAS, cotangent.sum((0, 2)))


@contextmanager
def _widened(
    places: Collection[int], options: Options, operands: Operands, results: Mapping[int, Tensor]
) -> Iterator[tuple[Operands, Mapping[int, Tensor]]]:
    """Operands and results in the working dtype at `places`, where the kernels cannot use half precision.

    The results are rounded to their own dtype when the block ends.
    """
    wide_operands = [
        one.to(options.dtype) if one is not None and place in places else one
        for place, one in enumerate(operands)
    ]
    stand_ins = {
        place: torch.empty_like(result, dtype=options.dtype)
        for place, result in results.items()
        if place in places and result.dtype != options.dtype
    }
    yield wide_operands, {**results, **stand_ins}
    for place, result in stand_ins.items():
        results[place].copy_(result)
