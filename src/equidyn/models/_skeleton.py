"""The stack of layers that all models share."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import Tensor, nn

from equidyn.errors import InputError, check_choice, check_integer, check_number
from equidyn.models._convolution import Convolution
from equidyn.symmetry import FieldType

_ACTIVATIONS = {"silu": nn.SiLU, "gelu": nn.GELU, "tanh": nn.Tanh, "relu": nn.ReLU}


def skeleton(
    convolution: Callable[[FieldType, FieldType], Convolution],
    types: Sequence[FieldType],
    *,
    activation: str,
    norm: str,
    dropout: float,
    pool_after: Sequence[int],
) -> nn.Sequential:
    """Convolutions through `types`. Norm, activation, dropout and pooling follow all but the last."""
    check_choice("model.activation", activation, _ACTIVATIONS)
    check_choice("model.norm", norm, ("none", "batch"))
    check_number("model.dropout", dropout, zero=True, below=1)
    depth = len(types) - 1
    for number in pool_after:
        check_integer(f"With model.depth={depth}, an entry of model.pool_after", number, most=depth - 1)

    layers = nn.Sequential()
    for number, (in_type, out_type) in enumerate(pairwise(types), start=1):
        layers.add_module(f"conv{number}", convolution(in_type, out_type))
        if number == depth:
            break
        if norm == "batch":
            layers.add_module(f"norm{number}", FieldBatchNorm(len(out_type.fields)))
        layers.add_module(f"activation{number}", _ACTIVATIONS[activation]())
        if dropout:
            layers.add_module(f"dropout{number}", nn.Dropout(dropout))
        if number in pool_after:
            layers.add_module(f"pool{number}", CentredPool())
    return layers


class FieldBatchNorm(nn.BatchNorm2d):
    """Batch norm with one mean, variance, scale and shift per scalar or regular field."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.reshape(len(x), self.num_features, -1, x.shape[-1])).view(x.shape)


class CentredPool(nn.Module):
    """Halves an axis by means of 2 pixels, or of 3 if its length is odd. That commutes with turns."""

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[-2:]
        if min(height, width) < 2:
            raise InputError(f"A {height}x{width} map is too small to pool. Shorten model.pool_after.")
        return nn.functional.avg_pool2d(x, (2 + height % 2, 2 + width % 2), stride=2)
