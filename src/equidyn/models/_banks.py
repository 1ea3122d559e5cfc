"""Filter banks with mixing weights, which all relaxed group convolutions share (Wang, Walters, Yu 2022)."""

import torch
from torch import Tensor, nn

from equidyn.errors import check_integer


def equal_mixing(banks: int, elements: int) -> nn.Parameter:
    """`[banks, elements]`. Independent banks that are mixed so have the variance of one."""
    check_integer("banks", banks)
    return nn.Parameter(torch.full((banks, elements), banks**-0.5))


def set_mixture(banks: Tensor, target: Tensor) -> None:
    """Shift the banks until their `equal_mixing` is `target`. Banks that started equal would act as one."""
    banks.add_(target * len(banks) ** -0.5 - banks.mean(0))


def pair_differences(mixing: Tensor) -> Tensor:
    """w_l(g) - w_l(h) for every bank and every pair of distinct elements."""
    return torch.stack([mixing - mixing.roll(shift, dims=1) for shift in range(1, mixing.shape[1])])


def neighbour_differences(values: Tensor, dim: int) -> Tensor:
    """Between neighbours along each of the last `dim` axes."""
    return torch.cat([values.diff(dim=axis).flatten() for axis in range(-dim, 0)])
