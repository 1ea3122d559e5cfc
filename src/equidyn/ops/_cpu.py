"""The CPU back end."""

from collections.abc import Mapping

import torch
from torch import Tensor

from equidyn.ops._build import extension
from equidyn.ops._form import Operands, Options
from equidyn.ops._problem import Problem


def solve(
    options: Options, operands: Operands, results: Mapping[int, Tensor], instruction_set: int = 0
) -> None:
    """Fills `results`. `instruction_set` indexes `extension.instruction_sets()`, widest first."""
    problem = Problem(options, operands, results)
    extension.solve_on_cpu(problem.native, torch.get_num_threads(), instruction_set)
