"""Groups, their action on fields, and how far a function is from respecting it."""

from equidyn.symmetry._action import Undefined
from equidyn.symmetry._check import assert_equivariant, equivariance_error
from equidyn.symmetry._declared import (
    Declared,
    FieldMap,
    call_on_copy,
    check_declared,
    check_given,
    declared_action,
    declared_group,
    declared_types,
    default_group,
    in_form_for,
    is_field_type,
    plain_tensor,
)
from equidyn.symmetry._fields import FieldType, FilterLayer
from equidyn.symmetry._gaps import (
    EquivarianceGap,
    Gaps,
    averaged,
    group_average,
    group_gaps,
    is_one_example,
    mean_gap,
    motion_gaps,
)
from equidyn.symmetry._groups import Group, exact_tensor, named_group, random_rotations, rotation
from equidyn.symmetry._jacobian import Jacobian
from equidyn.symmetry._lie import lie_gaps
from equidyn.symmetry._rows import rows_interact
from equidyn.symmetry._subspace import FilterSplit

__all__ = [
    "Declared",
    "EquivarianceGap",
    "FieldMap",
    "FieldType",
    "FilterLayer",
    "FilterSplit",
    "Gaps",
    "Group",
    "Jacobian",
    "Undefined",
    "assert_equivariant",
    "averaged",
    "call_on_copy",
    "check_declared",
    "check_given",
    "declared_action",
    "declared_group",
    "declared_types",
    "default_group",
    "equivariance_error",
    "exact_tensor",
    "group_average",
    "group_gaps",
    "in_form_for",
    "is_field_type",
    "is_one_example",
    "lie_gaps",
    "mean_gap",
    "motion_gaps",
    "named_group",
    "plain_tensor",
    "random_rotations",
    "rotation",
    "rows_interact",
]
