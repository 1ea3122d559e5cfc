"""Which axis of a user's array is which.

An order is a string of letters: n for simulations or examples, t for time, c for channels, and z, y, x.
"""

import warnings
from collections.abc import Sequence
from itertools import permutations, product

import torch
from torch import Tensor

from equidyn.data._arrays import Array
from equidyn.data._windows import Series
from equidyn.errors import InputError


def space_of(dimensions: int) -> str:
    return "zyx"[-dimensions:]


def check_order(axes: object, dimensions: int) -> None:
    space = space_of(dimensions)
    if not (
        isinstance(axes, str) and len(set(axes)) == len(axes) and {*space} <= {*axes} <= {*"ntc", *space}
    ):
        raise InputError(
            f"data.axes is {axes!r}, and task.dimensions is {dimensions}. Give one letter an axis, such as "
            f"t{space}c: each of {', '.join(space)}, and any of n (simulation or example), t (time) "
            "and c (channel)."
        )


def evident_order(array: Array, channels: int, dimensions: int) -> str:
    """The one usual order that fits this many `channels`: n, t, then space, with c on either side of it."""
    space, shape = space_of(dimensions), array.shape
    usual = [lead + rest for lead in ("", "t", "nt") for rest in ("c" + space, space + "c")]
    orders = [order for order in usual if len(order) == len(shape) and shape[order.index("c")] == channels]
    if not orders and channels == 1:
        orders = [order for order in (space, "t" + space) if len(order) == len(shape)]
    for order in tuple(orders):
        if (at := order.find("t" + space)) >= 0:
            *sides, last = shape[at : at + dimensions + 1]
            if len(set(sides)) == 1 and last != sides[0]:  # the equal sides come first, so time may be last
                orders.append(order.replace("t" + space, space + "t"))
    if len(orders) > 1:
        raise InputError(
            f"{array.name} has the shape {shape}, which is ambiguous. "
            f"Set data.axes={' or data.axes='.join(orders)}."
        )
    if not orders:
        raise InputError(
            f"{array.name} has the shape {shape}, which is no usual layout of {channels} channel(s) in "
            f"{dimensions}D. Correct task.inputs and task.dimensions, or name the axes, "
            f"as in data.axes=tc{space}."
        )
    return orders[0]


def warn_if_misoriented(series: Series, name: str, fields: Sequence[str]) -> None:
    """Warn of a vector field that is nearly free of divergence only once its components are rearranged.

    No shape tells `[x, y]` from `[y, x]`, and the wrong choice makes every equivariant network turn the
    vectors the wrong way.
    """
    frames, _, *space = series.shape
    if min(space) < 6:
        return
    dimensions, middle = len(space), [slice(max(0, size // 2 - 32), size // 2 + 32) for size in space]
    frame = series[(slice(frames // 2, frames // 2 + 1), slice(None), *middle)][0].double()
    inner = (slice(None),) * 2 + (slice(1, -1),) * dimensions
    for kind, field in zip(
        fields, frame.split([dimensions if k == "vector" else 1 for k in fields]), strict=True
    ):
        if kind != "vector":
            continue
        if _is_misoriented(torch.stack([torch.stack(torch.gradient(part)[::-1]) for part in field])[inner]):
            warnings.warn(
                f"A vector field in {name} has a far smaller divergence with its components swapped or "
                "negated. If the flow is incompressible, check data.axes and data.channels: the components "
                "must be (x, y) or (x, y, z), each pointing along its growing index.",
                stacklevel=1,
            )


def _is_misoriented(slopes: Tensor) -> bool:
    """`slopes[i, j]` is the derivative of component i along coordinate j."""
    axes = list(range(len(slopes)))
    slopes = slopes.flatten(2)
    divergences = [
        (slopes.new_tensor(signs) @ slopes[list(order), axes]).norm()
        for order in permutations(axes)
        for signs in product((1, -1), repeat=len(axes))
    ]
    # Any field that is constant along an axis can be rid of its divergence like this.
    varies = slopes.any(2).any(0).all()
    return bool(varies and divergences[0] > max(3 * min(divergences), slopes.norm() / 10))
