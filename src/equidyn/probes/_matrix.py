"""The choice of a curvature matrix, which the probes on spectra share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from equidyn.curvature import GaussNewton, Hessian
from equidyn.errors import InputError, check_choice
from equidyn.objective import Objective
from equidyn.probes._kinks import warn_about_kinks


@dataclass(frozen=True, kw_only=True)
class OfMatrix:
    """The base of a probe that measures one curvature matrix.

    Args:
        matrix: `"hessian"` or `"gauss_newton"`. The metrics' names start with it.
        parameters: Names or globs of the parameters or modules to measure; by default all. The names
            then start with, for `["conv1", "*.bias"]`, `hessian_of_conv1_bias`.
        outputs: Where Gauss-Newton splits the loss; see `equidyn.GaussNewton`.
        finite_difference: Take Hessian products by differences of gradients; see `equidyn.Hessian`.
        name: Another start for the names.
    """

    matrix: str = "hessian"
    parameters: str | Sequence[str] | None = None
    outputs: nn.Module | str | None = None
    finite_difference: bool = False
    name: str | None = None

    def __post_init__(self) -> None:
        check_choice("matrix", self.matrix, ("hessian", "gauss_newton"))
        if self.matrix == "hessian" and self.outputs is not None:
            raise InputError("The Hessian has no outputs. Pass matrix='gauss_newton', or leave them out.")
        if self.matrix != "hessian" and self.finite_difference:
            raise InputError("Finite differences give only the Hessian. Leave out one of the two settings.")
        if self.parameters is not None and not (
            isinstance(self.parameters, Sequence)
            and self.parameters
            and all(isinstance(pattern, str) for pattern in self.parameters)
        ):
            raise InputError(f"parameters is {self.parameters!r}. Pass names or globs, such as ['conv1'].")
        if self.name is not None and not re.fullmatch(r"[\w.-]+", str(self.name)):
            raise InputError(f"name is {self.name!r}. Use letters, digits, '_', '.' and '-'.")

    @property
    def _area(self) -> str:
        if self.name is not None or self.parameters is None:
            return self.name or self.matrix
        patterns = self.parameters if isinstance(self.parameters, str) else " ".join(self.parameters)
        return "_".join([self.matrix, "of", *re.findall(r"\w+(?:\.\w+)*", patterns)])

    def _view(self, objective: Objective) -> Objective:
        """The objective over the chosen parameters, once it has been checked for kinks."""
        view = objective if self.parameters is None else objective.restricted(self.parameters)
        warn_about_kinks(objective)
        return view

    def _operator(self, view: Objective) -> Hessian | GaussNewton:
        if self.matrix == "hessian":
            return Hessian(view, self.finite_difference)
        return GaussNewton(view, self.outputs)
