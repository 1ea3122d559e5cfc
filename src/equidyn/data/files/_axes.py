"""Which axis of a user's array is which, and which channels are a vector's components.

An order is a string of letters: n for simulations or examples, t for time, c for channels, and z, y, x.
`_` stands for an axis of length 1 that has no part in the task, such as the one level of a 2D field.
"""

import warnings
from collections.abc import Sequence
from itertools import accumulate, combinations, permutations, product

import torch
from torch import Tensor

from equidyn.data._windows import Series
from equidyn.data.files._arrays import Array
from equidyn.data.files._conventions import direction_families
from equidyn.errors import InputError

_DIRECTIONS = ("x y z", "u v w", "east north up", "zonal meridional vertical")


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


def given_order(array: Array, axes: str, dimensions: int) -> str:
    """The order of `array` by `data.axes`, with a warning if its file says otherwise."""
    if len(axes) != len(array.shape):
        raise InputError(f"{array.name} has the shape {array.shape}. Give data.axes one letter an axis.")
    named = _named_letters(array, dimensions)
    if any(
        own not in ("", "_", given) and {own, given} != {"n", "t"}
        for own, given in zip(named, axes, strict=True)
    ):
        warnings.warn(
            f"{array.name} names its axes {_names(array)}, and is read as data.axes={axes} all the same. "
            "Set data.axes=null to read it by the names.",
            stacklevel=1,
        )
    return axes


def infer_order(array: Array, channels: int, dimensions: int) -> str:
    """The one order that fits the names of the axes and this many `channels`.

    Axes without a known name are in a usual order: n, t, then space, with c on either side of it.
    """
    shape, named = array.shape, _named_letters(array, dimensions)
    orders = _usual_orders(shape, named, channels, dimensions)
    described = f"{array.name} has the shape {shape}" + (f" along {_names(array)}" if any(named) else "")
    if len(orders) > 1:
        raise InputError(f"{described}, which is ambiguous. Set data.axes={' or data.axes='.join(orders)}.")
    if not orders:
        raise InputError(
            f"{described}, which is no usual layout of {channels} channel(s) in {dimensions}D. Correct "
            f"task.inputs and task.dimensions, or name the axes, as in data.axes=tc{space_of(dimensions)}."
        )
    return orders[0]


def descending_axes(array: Array, order: str) -> str:
    """The letters of the axes along which the file's coordinates fall."""
    return "".join(
        letter
        for letter, axis in zip(order, array.axes, strict=False)
        if letter in "tzyx"
        and axis.points is not None
        and len(axis.points) > 1
        and (axis.points[1:] < axis.points[:-1]).all()
    )


def _names(array: Array) -> str:
    return f"({', '.join(axis.name or '?' for axis in array.axes)})"


def _named_letters(array: Array, dimensions: int) -> list[str]:
    """For each axis the letter that its file gives it, or ""."""
    letters = [axis.letter for axis in array.axes] or [""] * len(array.shape)
    letters = [letter if letters.count(letter) == 1 else "" for letter in letters]
    if dimensions == 3 or "z" not in letters:
        return letters
    space = sorted(letter for letter in letters if letter in ("x", "y", "z"))
    flat = [letter for letter in space if array.shape[letters.index(letter)] == 1]
    if flat:
        letters[letters.index(flat[-1])] = "_"
        space.remove(flat[-1])
    # In a vertical plane, z takes the place of y.
    plane = dict(zip(space, "xy", strict=True)) if len(space) == 2 else {"z": ""} if len(space) == 1 else {}
    return [plane.get(letter, letter) for letter in letters]


def _usual_orders(shape: tuple[int, ...], named: Sequence[str], channels: int, dimensions: int) -> list[str]:
    space, known = space_of(dimensions), {*named} - {"", "_"}

    def completed(usual: list[str]) -> list[str]:
        """The named letters, with the others of each usual order in the gaps between them."""
        orders = []
        for order in usual:
            rest = [letter for letter in order if letter not in known]
            if known <= {*order} and len(rest) == named.count("") and not ("n" in rest and named[0]):
                orders.append("".join(letter or rest.pop(0) for letter in named))
        return list(dict.fromkeys(orders))

    leads = ["", "t", "nt", *(["n"] if "n" in known else [])]
    orders = completed([lead + rest for lead in leads for rest in ("c" + space, space + "c")])
    orders = [order for order in orders if "c" in known or shape[order.index("c")] == channels]
    if not orders and (channels == 1 or all(named)):
        orders = completed([lead + space for lead in leads if lead != "nt" or known & {"n", "t"}])
    for order in tuple(orders) if known.isdisjoint("t" + space) else ():
        if (at := order.find("t" + space)) >= 0:
            *sides, last = shape[at : at + dimensions + 1]
            if len(set(sides)) == 1 and last != sides[0]:  # the equal sides come first, so time may be last
                orders.append(order.replace("t" + space, space + "t"))
    return orders


def names_its_space(array: Array, order: str, dimensions: int) -> bool:
    """Whether the file names the spatial axes of `array`, and `order` agrees."""
    named = _named_letters(array, dimensions)
    return all(named[order.index(letter)] == letter for letter in space_of(dimensions))


def channels_by_name(names: Sequence[str], chosen: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """The channels `chosen` for fields of `sizes`, corrected where their `names` show a vector's components.

    >>> channels_by_name(["p", "v10", "u10"], range(3), [2, 1])
    [2, 1, 0]
    """
    families = [list(family.values()) for family in direction_families(names, _DIRECTIONS)]
    ends = list(accumulate(sizes))
    fields = [list(chosen[end - size : end]) for size, end in zip(sizes, ends, strict=True)]
    vectors = {i: field for i, field in enumerate(fields) if len(field) > 1}
    right = {
        i: field
        for i, field in vectors.items()
        if any(field == [c for c in f if c in field] for f in families)
    }
    for i in sorted(vectors.keys() - right.keys()):
        free = [[c for c in family if all(c not in field for field in right.values())] for family in families]
        options = [list(option) for family in free for option in combinations(family, sizes[i])]
        if options := [option for option in options if {*option} & {*chosen}]:
            right[i] = max(options, key=lambda option: len({*option} & {*fields[i]}))
    if all(right[i] == fields[i] for i in right):
        return list(chosen)
    rest = (c for c in chosen if all(c not in field for field in right.values()))
    return [c for i, field in enumerate(fields) for c in right.get(i) or [next(rest, c) for c in field]]


def warn_if_misoriented(series: Series, name: str, fields: Sequence[str]) -> None:
    """Warn of a vector field that is nearly free of divergence only once its components are rearranged.

    No shape tells `[x, y]` from `[y, x]`, and the wrong choice makes every equivariant network rotate
    the vectors the wrong way.
    """
    frames, _, *space = series.shape
    if min(space) < 6:
        return
    dimensions, middle = len(space), [slice(max(0, size // 2 - 32), size // 2 + 32) for size in space]
    frame = series[(slice(frames // 2, frames // 2 + 1), slice(None), *middle)][0].double()
    inner = (slice(None),) * 2 + (slice(1, -1),) * dimensions
    parts = frame.split([dimensions if kind == "vector" else 1 for kind in fields])
    for field in (part for part in parts if len(part) > 1):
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
