"""The interface to the compiled extension, which sees tensors as addresses and strides (csrc/problem.h)."""

import math
from collections.abc import Mapping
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


class Problem:
    """One call of a kernel. It keeps alive any copy that had to be made for it.

    Here the directions are stacked: `operands` ends with all coordinate directions, then all mask directions.
    """

    def __init__(self, options: Options, operands: Operands, results: Mapping[int, Tensor]) -> None:
        input, weight = present(operands[INPUT]), operands[WEIGHT]
        directions, mask_directions = operands[FIRST_DIRECTION:]
        output = output_shape(operands)[2:]
        self._dims = dims = len(output)
        self._alive: list[Tensor] = []
        self.native: Any = extension.Problem(
            input.dtype == torch.float64,
            input.data_ptr(),
            _STORAGE[input.dtype],
            input.shape,
            input.stride(),
            math.prod(output),
            0 if directions is None else len(directions),
        )
        native = self.native

        if weight is None:
            width, padding, align_corners = options.integers
            native.set_sampling(width, padding, bool(align_corners), options.cubic_a)
            vectors = self._grid
        else:
            window = [options.integers[i * dims : (i + 1) * dims] for i in range(3)]
            groups = present(operands[COORDINATES]).shape[1] // (dims * math.prod(weight.shape[2:]))
            native.set_window(weight.shape, *window, output, groups)
            vectors = self._rows

        for setter, describe, tensor in (
            (native.set_cotangent, self._rows, operands[COTANGENT]),
            (native.set_weight, self._dense, weight),
            (native.set_bias, self._dense, operands[BIAS]),
            (native.set_coordinates, vectors, operands[COORDINATES]),
            (native.set_mask, self._rows, operands[MASK]),
            (native.set_directions, vectors, directions),
            (native.set_mask_directions, self._rows, mask_directions),
            (native.set_output, self._rows, results.get(COTANGENT)),
            (native.set_grad_input, self._dense, results.get(INPUT)),
            (native.set_grad_weight, self._dense, results.get(WEIGHT)),
            (native.set_grad_bias, self._dense, results.get(BIAS)),
            (native.set_grad_coordinates, vectors, results.get(COORDINATES)),
            (native.set_grad_mask, self._rows, results.get(MASK)),
        ):
            if tensor is not None:
                setter(describe(tensor))

    def _rows(self, tensor: Tensor) -> tuple[int, ...]:
        """([order,] batch, row, *points)"""
        tensor = tensor.flatten(-self._dims)
        self._alive.append(tensor)
        return describe_rows(tensor)

    def _grid(self, tensor: Tensor) -> tuple[int, ...]:
        """([order,] batch, *points, component), where the components run x, y, z: against the axes."""
        tensor = tensor.flatten(-self._dims - 1, -2)
        self._alive.append(tensor)
        order, batch, point, component = (0, *tensor.stride())[-4:]
        last = tensor.data_ptr() + (self._dims - 1) * component * tensor.element_size()
        return (last, order, batch, -component, point, _STORAGE[tensor.dtype])

    def _dense(self, tensor: Tensor) -> tuple[int, ...]:
        tensor = tensor.contiguous()
        self._alive.append(tensor)
        return tensor.data_ptr(), _STORAGE[tensor.dtype]


def solve_on_cpu(
    options: Options, operands: Operands, results: Mapping[int, Tensor], instruction_set: int = 0
) -> None:
    """Fills `results`. `instruction_set` indexes `extension.instruction_sets()`, widest first."""
    problem = Problem(options, operands, results)
    extension.solve_on_cpu(problem.native, torch.get_num_threads(), instruction_set)
