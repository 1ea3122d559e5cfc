"""Noticing vectors whose components do not point along the axes that they are taken for."""

import re
import warnings
from collections.abc import Sequence
from itertools import permutations, product

import torch
from torch import Tensor

from equidyn.data._windows import Series
from equidyn.data.files._array import Array
from equidyn.errors import InputError

_COMPONENT = re.compile(r"([uvw])\d*|(?:.*[^a-z]|[a-z])?([xyz])")  # such as u10, Vx and velocity_y


def check_components(array: Array, order: str, sizes: Sequence[int]) -> None:
    """Refuse fields of `sizes` channels if the file lists the components of a vector out of order."""
    labels = array.axes[order.index("c")].labels if array.axes and "c" in order else ()
    if len(labels) != sum(sizes):
        return
    hits = [_COMPONENT.fullmatch(label.lower()) for label in labels]
    directions = [-1 if hit is None else "uvwxyz".index(hit[1] or hit[2]) % 3 for hit in hits]
    channels: list[int] = []
    for size in sizes:
        own = range(len(channels), len(channels) + size)
        is_vector = sorted(directions[i] for i in own) == list(range(size))
        channels += sorted(own, key=directions.__getitem__) if is_vector else own
    if channels != sorted(channels):
        raise InputError(
            f"{array.name} has the channels {', '.join(labels)}, and a vector's must begin with x. "
            f"Set 'data.channels=[{','.join(map(str, channels))}]'."
        )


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
