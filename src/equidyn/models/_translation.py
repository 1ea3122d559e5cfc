"""Convolution with relaxed translation equivariance (Wang, Walters and Yu 2022)."""

import math

from torch import Tensor

from equidyn.errors import check_integer
from equidyn.models._banks import equal_mixing, neighbour_differences, set_mixture
from equidyn.models._convolution import Convolution, Layer, PlainConv
from equidyn.models._resizing import resize
from equidyn.symmetry import FieldType


class RelaxedTranslationConv(Layer):
    """y(p) = sum_l w_l(p) (psi_l * x)(p), over `banks` plain convolutions psi_l.

    The weights w (`mixing`) lie on `grid` cells an axis, which cover the field whatever its size, and are
    interpolated linearly between them. They start equal, which gives `PlainConv`. By default there are 64
    cells in all: 8 an axis in 3D would take all of a small network's parameters.
    """

    hidden_field = "scalar"

    def __init__(
        self,
        in_type: FieldType,
        out_type: FieldType,
        kernel_size: int = 3,
        banks: int = 3,
        grid: int | None = None,
    ) -> None:
        super().__init__(in_type, out_type)
        if grid is None:
            grid = 8 if in_type.group.dim == 2 else 4
        check_integer("grid", grid, least=2)
        self.cells = (grid,) * in_type.group.dim
        self.mixing = equal_mixing(banks, math.prod(self.cells))  # flat, or probes would take it for a filter
        self.banks = PlainConv(in_type, FieldType(out_type.group, out_type.fields * banks), kernel_size)

    def forward(self, x: Tensor) -> Tensor:
        mixing = resize(self.mixing.view(1, -1, *self.cells), x.shape[2:])[0]
        return (self.banks(x).unflatten(1, (len(mixing), -1)) * mixing[:, None]).sum(1)

    def differences(self) -> Tensor:
        return neighbour_differences(self.mixing.view(-1, *self.cells), len(self.cells))

    def start_from(self, strict: Convolution) -> None:
        """Only the mixture is equivariant, so no group acts on the banks' channels."""
        set_mixture(self.banks.weight.unflatten(0, (len(self.mixing), -1)), strict.dense_filter())
