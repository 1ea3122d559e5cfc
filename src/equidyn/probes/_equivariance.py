"""The equivariance error on the measuring set."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from equidyn.errors import InputError
from equidyn.objective import Objective
from equidyn.probes._metrics import Metrics
from equidyn.symmetry import FieldType, equivariance_error


@dataclass(frozen=True)
class Equivariance:
    """`equivariance/error`, its `_stderr` and its `_relative`; see `equidyn.equivariance_error`.

    The model runs in eval mode whatever the objective's mode, since a dropout mask has no symmetry.

    Args:
        in_type, out_type: How the model's input and output transform. They default to the model's
            attributes of these names.
        input_fn: Takes the model's input out of a batch. By default it is the batch, or its first item.
    """

    in_type: FieldType | None = None
    out_type: FieldType | None = None
    input_fn: Callable[[Any], Tensor] | None = None

    def __call__(self, objective: Objective) -> Metrics:
        with objective.measuring("eval"):
            inputs = ((self.input_fn or _first_item)(batch) for batch in objective.batches)
            error = equivariance_error(objective.model, inputs, self.in_type, self.out_type)
        return {
            "equivariance/error": error.absolute,
            "equivariance/error_stderr": error.stderr,
            "equivariance/error_relative": error.relative,
        }


def _first_item(batch: Any) -> Tensor:
    item = batch[0] if isinstance(batch, tuple | list) else batch
    if not isinstance(item, Tensor):
        raise InputError("It is unclear which part of a batch is the input. Pass input_fn=lambda batch: ...")
    return item
