"""The scalar form whose partial derivatives are both operations and all their derivatives.

With S(input; point) the interpolated value times the point's mask, and D the derivative by the point,

    F = <cotangent, weight * D^k S[direction_1, ..., direction_k] + bias>.

The sampler has no weight, bias or mask. dF/dcotangent at k = 0 is the forward pass, and the other partial
derivatives are the backward pass. F is linear in everything but the point, where a derivative appends a
direction, so a derivative of F along any operand is again such a form.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from equidyn.ops._layout import Layout

# Places in the flat list of operands. Each direction follows as a pair, shaped like (coordinates, mask).
COTANGENT, INPUT, WEIGHT, BIAS, COORDINATES, MASK = range(6)
FIRST_DIRECTION = 6

WIDTHS = {"nearest": 1, "bilinear": 2, "trilinear": 2, "bicubic": 4, "tricubic": 4}
PADDING_MODES = ("zeros", "border", "reflection", "periodic")
HALVES = (torch.float16, torch.bfloat16)

Operands = Sequence[Tensor | None]
Shaped = Tensor | Layout
T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    """Everything about a call that is not a tensor.

    `integers` is (pixels read per axis, index of the padding mode, align_corners) for the sampler, and the
    strides, paddings and dilations, one after the other, for the convolution. `dtype` is the working
    one, which sums are computed in.
    """

    integers: tuple[int, ...]
    cubic_a: float
    dtype: torch.dtype


@dataclass(frozen=True)
class Request:
    """The derivatives by the places `wanted`. Those also in `wide` come unrounded, in the working dtype."""

    options: Options
    wanted: tuple[int, ...]
    wide: tuple[int, ...]

    def dtype(self, operands: Sequence[Shaped | None], place: int) -> torch.dtype:
        return self.options.dtype if place in self.wide else partial_dtype(operands, place)


def forward_request(dtype: torch.dtype, integers: Sequence[int], cubic_a: float, wide: bool) -> Request:
    """The forward pass of an input of `dtype`. Its result has that dtype, unless `wide`."""
    options = Options(tuple(integers), cubic_a, working_dtype(dtype))
    return Request(options, (COTANGENT,), (COTANGENT,) if wide else ())


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_readable(dtype: torch.dtype, working: torch.dtype) -> bool:
    """Whether a kernel that computes in `working` reads and writes tensors of `dtype` as they are."""
    return dtype == working or (working == torch.float32 and dtype in HALVES)


def present(operand: T | None) -> T:
    assert operand is not None
    return operand


def output_shape(operands: Sequence[Shaped | None]) -> tuple[int, ...]:
    input, weight, coordinates = present(operands[INPUT]), operands[WEIGHT], present(operands[COORDINATES])
    if weight is None:
        return (*input.shape[:2], *coordinates.shape[1:-1])
    return (input.shape[0], weight.shape[0], *coordinates.shape[2:])


def partial_shape(operands: Sequence[Shaped | None], place: int) -> tuple[int, ...]:
    return output_shape(operands) if place == COTANGENT else tuple(present(operands[place]).shape)


def partial_dtype(operands: Sequence[Shaped | None], place: int) -> torch.dtype:
    """What the derivative by `place` is rounded to, unless it is asked for in the working dtype."""
    if place >= FIRST_DIRECTION:
        place = COORDINATES + (place - FIRST_DIRECTION) % 2
    return present(operands[INPUT if place == COTANGENT else place]).dtype
