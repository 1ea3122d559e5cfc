"""The interface to the compiled extension, which sees tensors as addresses and strides (csrc/problem.h)."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from equidyn.ops._form import (
    BIAS,
    COORDINATES,
    COTANGENT,
    FIRST_DIRECTION,
    INPUT,
    MASK,
    WEIGHT,
    Operands,
    Options,
    output_shape,
    present,
)
from equidyn.ops._layout import Layout

# After torch, so that the extension binds to the OpenMP runtime that torch has loaded.
try:
    import equidyn._C as extension
except ImportError as error:
    raise ImportError(
        f"equidyn's compiled kernels did not load ({error}). Build them: run `pip install .` in a checkout, "
        "or `pip install -e .` to import the package from the checkout itself."
    ) from error

_VECTOR_BITS = {"avx512": 512, "avx2": 256, "baseline": 128}


def build_info() -> dict[str, str]:
    """Which kernels this installation has.

    Returns:
        Text under the keys `"cpu"` (the instruction set and its vector width), `"threading"`, and `"cuda"`
        (its version, or `"not built"`).
    """
    widest = extension.instruction_sets()[0]
    return {
        "cpu": f"{widest} ({_VECTOR_BITS[widest]}-bit vectors)",
        "threading": extension.threading(),
        "cuda": extension.cuda or "not built",
    }


_STORAGE = {torch.float64: 0, torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def describe_rows(tensor: Tensor) -> tuple[int, ...]:
    """([order,] batch, row, point)"""
    return (tensor.data_ptr(), *(0, *tensor.stride())[-4:], _STORAGE[tensor.dtype])


# How torch's compiled code allocates. It is quicker than `torch.empty`, but ignores the deterministic mode.
empty_on_cpu: Callable[..., Tensor] = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]

_NATIVE = extension.Problem
_SET_OPERAND = {
    COTANGENT: _NATIVE.set_cotangent,
    WEIGHT: _NATIVE.set_weight,
    BIAS: _NATIVE.set_bias,
    COORDINATES: _NATIVE.set_coordinates,
    MASK: _NATIVE.set_mask,
    FIRST_DIRECTION: _NATIVE.set_directions,
    FIRST_DIRECTION + 1: _NATIVE.set_mask_directions,
}
_SET_RESULT = {
    COTANGENT: _NATIVE.set_output,
    INPUT: _NATIVE.set_grad_input,
    WEIGHT: _NATIVE.set_grad_weight,
    BIAS: _NATIVE.set_grad_bias,
    COORDINATES: _NATIVE.set_grad_coordinates,
    MASK: _NATIVE.set_grad_mask,
}

# The bytes from a tensor's address to where the kernel starts, and the fields that follow that address.
Fields = tuple[int, tuple[int, ...]]


class Blueprint:
    """One call of a kernel, less the addresses. It never changes, so threads can share it.

    Here the directions are stacked: `operands` ends with all coordinate directions, then all mask directions.
    The caller makes the operands at the places `to_copy` contiguous, and keeps them alive.
    """

    def __init__(self, options: Options, operands: Sequence[Layout | None], results: Mapping[int, Layout]):
        input, weight, directions = present(operands[INPUT]), operands[WEIGHT], operands[FIRST_DIRECTION]
        output = output_shape(operands)[2:]
        self.options, is_double = options, input.dtype == torch.float64
        self._dims, self._samples = len(output), weight is None
        order = 0 if directions is None else directions.shape[0]
        self._image = (
            is_double,
            _STORAGE[input.dtype],
            tuple(input.shape),
            input.strides,
            math.prod(output),
            order,
        )

        self._settings: tuple[Any, ...]
        if weight is None:
            width, padding, align_corners = options.integers
            self._configure = _NATIVE.set_sampling
            self._settings = (width, padding, bool(align_corners), options.cubic_a)
        else:
            dims = self._dims
            window = [options.integers[i * dims : (i + 1) * dims] for i in range(3)]
            groups = present(operands[COORDINATES]).shape[1] // (dims * math.prod(weight.shape[2:]))
            self._configure = _NATIVE.set_window
            self._settings = (tuple(weight.shape), *window, output, groups)

        self.to_copy: list[int] = []
        self._operands = []
        for place, setter in _SET_OPERAND.items():
            if (layout := operands[place]) is not None:
                if (fields := self._fields(place, layout)) is None:
                    self.to_copy.append(place)
                    fields = present(self._fields(place, layout.made_contiguous()))
                self._operands.append((place, setter, *fields))
        self._results = [
            (place, _SET_RESULT[place], *present(self._fields(place, layout)))
            for place, layout in results.items()
        ]

    def problem(self, operands: Operands, results: Mapping[int, Tensor]) -> Any:
        """The extension's description of the call on these tensors."""
        tensors: Any = operands
        is_double, storage, shape, strides, points, order = self._image
        problem = _NATIVE(is_double, tensors[INPUT].data_ptr(), storage, shape, strides, points, order)
        self._configure(problem, *self._settings)
        for place, setter, start, fields in self._operands:
            setter(problem, (tensors[place].data_ptr() + start, *fields))
        for place, setter, start, fields in self._results:
            setter(problem, (results[place].data_ptr() + start, *fields))
        return problem

    def unrolled(self, output: Layout) -> Callable[[Tensor, Tensor], Tensor]:
        """The sampler's forward pass on the CPU, from input and grid to a new output, if it needs no copy.

        It makes the calls of `problem` and `solve_on_cpu` without their loops, which a tiny call would feel.
        """
        is_double, storage, shape, strides, points, order = self._image
        width, padding, align_corners, cubic_a = self._settings
        ((_, set_grid, start, grid_fields),) = self._operands
        ((_, set_output, _, output_fields),) = self._results
        configure, (size, steps, dtype, _) = self._configure, output

        def sample(input: Tensor, grid: Tensor) -> Tensor:
            result = empty_on_cpu(size, steps, dtype)
            problem = _NATIVE(is_double, input.data_ptr(), storage, shape, strides, points, order)
            configure(problem, width, padding, align_corners, cubic_a)
            set_grid(problem, (grid.data_ptr() + start, *grid_fields))
            set_output(problem, (result.data_ptr(), *output_fields))
            extension.solve_on_cpu(problem, torch.get_num_threads(), 0)
            return result

        return sample

    def _fields(self, place: int, layout: Layout) -> Fields | None:
        """None if the kernel cannot step through such a tensor."""
        if place in (INPUT, WEIGHT, BIAS):
            return self._dense(layout)
        is_grid = self._samples and place in (COORDINATES, FIRST_DIRECTION)
        return self._grid(layout) if is_grid else self._rows(layout)

    def _rows(self, layout: Layout) -> Fields | None:
        """([order,] batch, row, *points)"""
        first = layout.ndim - self._dims
        if (point := layout.merged_stride(first, layout.ndim)) is None:
            return None
        return 0, (*(0, *layout.strides[:first])[-3:], point, _STORAGE[layout.dtype])

    def _grid(self, layout: Layout) -> Fields | None:
        """([order,] batch, *points, component), where the components run x, y, z: against the axes."""
        first, component = layout.ndim - self._dims - 1, layout.strides[-1]
        if (point := layout.merged_stride(first, layout.ndim - 1)) is None:
            return None
        last = (self._dims - 1) * component * layout.dtype.itemsize
        return last, (*(0, *layout.strides[:first])[-2:], -component, point, _STORAGE[layout.dtype])

    def _dense(self, layout: Layout) -> Fields | None:
        is_contiguous = layout.merged_stride(0, layout.ndim) == 1 or math.prod(layout.shape) == 1
        return (0, (_STORAGE[layout.dtype],)) if is_contiguous else None


def solve_on_cpu(
    blueprint: Blueprint, operands: Operands, results: Mapping[int, Tensor], instruction_set: int = 0
) -> None:
    """Fills `results`. `instruction_set` indexes `extension.instruction_sets()`, widest first."""
    extension.solve_on_cpu(blueprint.problem(operands, results), torch.get_num_threads(), instruction_set)
