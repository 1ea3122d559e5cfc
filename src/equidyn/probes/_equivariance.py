"""The equivariance error on the measuring set, over a finite group or over all rotations."""

import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from equidyn.errors import InputError, check_integer
from equidyn.objective import Objective
from equidyn.probes._metrics import Metrics
from equidyn.probes._on_inputs import Estimators, OnInputs
from equidyn.seeds import private_generator
from equidyn.symmetry import (
    FieldMap,
    Gaps,
    Undefined,
    averaged,
    exact_tensor,
    group_gaps,
    motion_gaps,
    named_group,
    random_rotations,
    rotation,
    rows_interact,
)

_MOST_ANGLES = 10_000


@dataclass(frozen=True, kw_only=True)
class Equivariance(OnInputs):
    """`equivariance/error`: the mean of ||f(g x) - g f(x)||; see `equidyn.equivariance_error`.

    It has a `_stderr` over inputs, and the `_floor` that interpolation causes. `_centred` divides it by the
    output's spread about its mean, which no offset in the data changes, and `_relative` by the output's norm.
    Both have a standard error and a floor too. `OnInputs` describes the other arguments.

    If the types' own group leaves the grid, `error_on_grid` is the error under the subgroup that keeps it.
    `error` is then None for inputs that are too small to be turned by interpolation.

    Args:
        group: By default that of the field types, or else the rotations of the grid.
        name: Takes the place of `error` in the metrics, so that several groups can be measured together.
    """

    group: str | None = None
    name: str = "error"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group is not None:
            named_group(self.group)
        if not isinstance(self.name, str) or not re.fullmatch(r"\w+", self.name):
            raise InputError(f"name is {self.name!r}. Set it to one word, such as error_c8.")

    def __call__(self, objective: Objective) -> Metrics:
        def estimators(f: FieldMap, is_layer: bool) -> Estimators:
            if self.group or is_layer or f.group.keeps_grid:
                return {(self.name,): lambda x, _: [group_gaps(f, x, self.margin)]}
            return {(self.name, f"{self.name}_on_grid"): lambda x, _: self._with_subgroup(f, x)}

        return self._measure(objective, estimators, named_group(self.group) if self.group else None)

    def _with_subgroup(self, f: FieldMap, x: Tensor) -> list[Gaps | None]:
        matrices = [f.group.matrix(g) for g in f.group.grid_elements]
        on_grid = averaged(motion_gaps(f, x, matrices, self.margin, masked=False))
        try:
            return [group_gaps(f, x, self.margin), on_grid]
        except Undefined as error:
            name = f"equivariance/{self.name}"
            warnings.warn(f"{name} is null; {name}_on_grid is measured. {error}", stacklevel=1)
            return [None, on_grid]


@dataclass(frozen=True, kw_only=True)
class RotationEquivariance(OnInputs):
    """`equivariance/rotation_error`: the mean of ||f(R x) - R f(x)|| over rotations R, with corners masked.

    The suffixes are those of `Equivariance`, and `OnInputs` describes the other arguments.

    Args:
        angles: A count, or a list in degrees. With a count, each example gets that many uniformly random
            rotations of its own, so `_stderr` covers their choice too; rows that interact, such as the
            points of one cloud, are then refused. An angle of a list rotates the whole batch, and also gives
            `equivariance/rotation_error_at_<angle>`.
        axis: In 3D, the `(x, y, z)` about which listed angles turn.
    """

    angles: int | Sequence[float] = 8
    axis: Sequence[float] = (0, 0, 1)
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("seed", self.seed, least=0)
        if not isinstance(self.angles, Sequence):
            check_integer("angles (a count, or a list of degrees)", self.angles, most=_MOST_ANGLES)
        elif len(self.angles) > _MOST_ANGLES:
            raise InputError(f"angles lists {len(self.angles)} angles. List at most {_MOST_ANGLES}.")
        elif not _are_numbers(self.angles) or len(set(self._names())) != len(self.angles):
            raise InputError(f"angles is {self.angles!r}. Set it to a count, or a list of distinct degrees.")
        if not _are_numbers(self.axis) or len(self.axis) != 3 or not any(self.axis):
            raise InputError(f"axis is {self.axis!r}. Set it to a direction (x, y, z), such as [0, 0, 1].")

    def __call__(self, objective: Objective) -> Metrics:
        return self._measure(objective, self._estimators)

    def _estimators(self, f: FieldMap, is_layer: bool) -> Estimators:
        generator, dim = private_generator(self.seed, "rotations"), f.group.dim
        drawn: list[Tensor] = []  # for every example so far, whichever rank measures it

        def estimate(x: Tensor, before: int) -> list[Gaps]:
            if isinstance(self.angles, int):
                _refuse_interacting_rows(f, x, is_first=not before, is_layer=is_layer)
                while len(drawn) < before + len(x):
                    drawn.append(random_rotations(self.angles, dim, generator))
                matrices = list(torch.stack(drawn[before : before + len(x)], dim=1))
                return [averaged(motion_gaps(f, x, matrices, self.margin, masked=True))]
            axis = exact_tensor(self.axis if dim == 3 else [1])
            matrices = [rotation(math.radians(angle) * axis / axis.norm()) for angle in self.angles]
            gaps = motion_gaps(f, x, matrices, self.margin, masked=True)
            return [averaged(gaps), *gaps]

        return {("rotation_error", *self._names()): estimate}

    def _names(self) -> list[str]:
        return [] if isinstance(self.angles, int) else [f"rotation_error_at_{a:g}" for a in self.angles]


def _refuse_interacting_rows(f: FieldMap, x: Tensor, is_first: bool, is_layer: bool) -> None:
    """Fields are checked on the first batch alone. Which points interact depends on the batch."""
    f.source.check(x)
    if (is_first or not f.source.has_pixels(x)) and rows_interact(f, x):
        raise (Undefined if is_layer else InputError)(
            f"The rows of an input of shape {tuple(x.shape)} interact, as the points of one cloud or the "
            "nodes of a graph do, so they cannot have rotations of their own. List the angles, as in "
            "angles=[30, 100], to rotate each batch as a whole."
        )


def _are_numbers(values: object) -> bool:
    if not isinstance(values, Sequence) or not values:
        return False
    return all(isinstance(v, int | float) and not isinstance(v, bool) and math.isfinite(v) for v in values)
