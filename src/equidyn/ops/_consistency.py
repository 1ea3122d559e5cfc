"""The operator's own check of its tensors, since the kernels trust the addresses that they are given.

The public functions check first and say more. A graph from `torch.jit.trace` calls the operator without them.
"""

import math
from functools import lru_cache

from equidyn.ops._form import INPUT, Operands, is_readable, present, working_dtype

Shape = tuple[int, ...]


def check(operands: Operands, integers: tuple[int, ...]) -> None:
    """`operands` ends with the stacked coordinate directions and the stacked mask directions."""
    input = present(operands[INPUT])
    working, device = working_dtype(input.dtype), input.device
    if not all(one is None or (is_readable(one.dtype, working) and one.device == device) for one in operands):
        raise TypeError(
            "equidyn.ops: the tensors need one floating-point dtype and one device. Convert them."
        )
    shapes = tuple(None if one is None else one.shape for one in operands)
    if not _fit(integers, *shapes):
        found = [tuple(shape) for shape in shapes if shape is not None]
        raise ValueError(
            f"equidyn.ops: tensors of the shapes {found} do not fit together. "
            "Call the model untraced to see which is wrong."
        )


@lru_cache(maxsize=256)
def _fit(
    integers: tuple[int, ...],
    cotangent: Shape | None,
    input: Shape,
    weight: Shape | None,
    bias: Shape | None,
    coordinates: Shape,
    mask: Shape | None,
    directions: Shape | None,
    mask_directions: Shape | None,
) -> bool:
    dims = len(input) - 2
    if dims not in (2, 3) or len(coordinates) != len(input) or coordinates[0] != input[0] or 0 in input[2:]:
        return False
    if weight is None:
        output = (*input[:2], *coordinates[1:-1])
        fits = coordinates[-1] == dims
    elif len(weight) != len(input) or len(integers) != 3 * dims or 0 in weight[1:]:
        return False
    else:
        axes = zip(
            input[2:], weight[2:], *(integers[i * dims : (i + 1) * dims] for i in range(3)), strict=True
        )
        size = [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes]
        output = (input[0], weight[0], *size)
        offset_groups, rest = divmod(coordinates[1], dims * math.prod(weight[2:]))
        fits = (
            coordinates[2:] == output[2:]
            and rest == 0
            and _divides(offset_groups, input[1])
            and _divides(weight[1], input[1])
            and _divides(input[1] // weight[1], weight[0])
            and bias in (None, weight[:1])
            and mask in (None, (input[0], coordinates[1] // dims, *size))
        )
    return (
        fits
        and cotangent in (None, output)
        and (directions is None or directions[1:] == coordinates)
        and (mask_directions is None or mask_directions[1:] == mask)
    )


def _divides(part: int, whole: int) -> bool:
    return whole % part == 0 if part else whole == 0
