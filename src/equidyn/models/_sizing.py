"""Finding the size at which a model has a given number of parameters."""

import warnings
from bisect import bisect_left
from collections.abc import Callable
from functools import cache

import torch
from torch import nn

from equidyn.errors import InputError
from equidyn.models._networks import count_parameters


def nearest_size(build: Callable[[int], nn.Module], budget: int, least: int = 1, warn: bool = True) -> int:
    """The n >= least at which `build(n)`, which grows with n, is nearest to `budget` parameters."""

    @cache
    def count(n: int) -> int:
        with torch.random.fork_rng(devices=[]):
            return count_parameters(build(n))

    most = least
    while count(most) < budget:
        if most > least and count(most) <= count(least):
            raise InputError("The model does not grow with its width. Set model.parameters=null.")
        most *= 2
    above = bisect_left(range(most), budget, lo=max(least, most // 2), key=count)
    size = min(max(above - 1, least), above, key=lambda n: abs(count(n) - budget))
    if warn and abs(count(size) - budget) > 0.1 * budget:
        warnings.warn(
            f"model.parameters is {budget:,}, but the nearest width gives {count(size):,}. "
            "Widths come in whole fields, so a larger budget is met more closely.",
            stacklevel=2,
        )
    return size
