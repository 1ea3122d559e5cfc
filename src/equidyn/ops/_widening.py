"""For a back end that cannot read or write half precision at some places of the form."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from equidyn.ops._form import Operands, Options


@contextmanager
def widened(
    places: Collection[int], options: Options, operands: Operands, results: Mapping[int, Tensor]
) -> Iterator[tuple[Operands, Mapping[int, Tensor]]]:
    """Operands and results that have the working dtype at `places`. Results are rounded on leaving."""
    wide_operands = [
        one.to(options.dtype) if one is not None and place in places else one
        for place, one in enumerate(operands)
    ]
    stand_ins = {
        place: torch.empty_like(result, dtype=options.dtype)
        for place, result in results.items()
        if place in places and result.dtype != options.dtype
    }
    yield wide_operands, {**results, **stand_ins}
    for place, result in stand_ins.items():
        results[place].copy_(result)
