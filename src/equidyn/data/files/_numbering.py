"""Ordering files and keys by the numbers in their names."""

import re
from collections.abc import Sequence
from itertools import pairwise

from equidyn.errors import InputError

_UNSIGNED = re.compile(r"(\d+(?:\.\d+)?)")
_SIGNED = re.compile(r"((?:(?<![^\W_])[-+])?\d+(?:\.\d+)?)")  # no sign directly after a letter or digit


def natural(name: str, signed: bool = True) -> tuple[list[str | float], str]:
    """A key that sorts by the numbers in `name`. A hyphen after a letter or digit is no sign.

    >>> sorted(["t_10", "t_-1", "t_0.5", "t_2", "t_-2"], key=natural)
    ['t_-2', 't_-1', 't_0.5', 't_2', 't_10']
    >>> sorted(["t-10", "t-1", "t-2"], key=natural)
    ['t-1', 't-2', 't-10']
    """
    parts = (_SIGNED if signed else _UNSIGNED).split(name)
    return [float(part) if i % 2 else part for i, part in enumerate(parts)], name


def check_consecutive(names: Sequence[str], signed: bool = True) -> None:
    """Refuse frames, in natural order, whose names do not count up evenly."""
    parts = [natural(name, signed)[0] for name in names]
    for (name, a), (other, b) in pairwise(zip(names, parts, strict=True)):
        if a[::2] != b[::2] or a == b:
            raise InputError(
                f"{name} and {other} would be successive frames, but their names do not count up. "
                "Choose one series with a pattern, such as data.path='flow/velocity_*.npy'."
            )
    counters = [column for column in zip(*parts, strict=True) if len(set(column)) > 1]
    for steps in ([float(b) - float(a) for a, b in pairwise(column)] for column in counters):
        if min(steps) <= 0:
            at = steps.index(min(steps))
            raise InputError(
                f"{names[at]} and {names[at + 1]} may belong to different simulations: the names hold more "
                "than one counter. Give each simulation a folder of its own, with frames that count up."
            )
        if max(steps) > 1.5 * min(steps):  # leaves room for times that were rounded
            at = steps.index(max(steps))
            raise InputError(
                f"Frames are missing between {names[at]} and {names[at + 1]}: elsewhere the numbers are "
                f"{min(steps):g} apart. Add the frames, or renumber them if they are evenly spaced in time."
            )
