"""Groups, their action on fields, and how far a function is from respecting it."""

from equidyn.symmetry._attribution import Attribution as Attribution
from equidyn.symmetry._attribution import LieTerms as LieTerms
from equidyn.symmetry._declared import (
    Declared,
    FieldMap,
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
from equidyn.symmetry._declared import call_on_copy as call_on_copy
from equidyn.symmetry._entries import entries as entries
from equidyn.symmetry._entries import with_entries as with_entries
from equidyn.symmetry._equivariance import (
    EquivarianceGap,
    Gaps,
    assert_equivariant,
    averaged,
    equivariance_error,
    group_average,
    group_gaps,
    mean_gap,
    motion_gaps,
)
from equidyn.symmetry._equivariance import is_one_example as is_one_example
from equidyn.symmetry._equivariance import rows_interact as rows_interact
from equidyn.symmetry._fields import FieldType, FilterLayer, Undefined
from equidyn.symmetry._fields import move_pixels as move_pixels
from equidyn.symmetry._fields import positions as positions
from equidyn.symmetry._graphs import Graphs as Graphs
from equidyn.symmetry._graphs import UnclearRows as UnclearRows
from equidyn.symmetry._groups import Group, exact_tensor, named_group, random_rotations, rotation
from equidyn.symmetry._isotypic import IrrepSplit as IrrepSplit
from equidyn.symmetry._layouts import Tokens as Tokens
from equidyn.symmetry._lie import MOTIONS as MOTIONS
from equidyn.symmetry._lie import Jacobian, lie_gaps
from equidyn.symmetry._lie import check_motions as check_motions
from equidyn.symmetry._point_gaps import PointMap as PointMap
from equidyn.symmetry._point_gaps import per_graph as per_graph
from equidyn.symmetry._point_groups import PointGroup as PointGroup
from equidyn.symmetry._point_groups import point_group as point_group
from equidyn.symmetry._point_kinds import Kind as Kind
from equidyn.symmetry._point_kinds import Motion as Motion
from equidyn.symmetry._points import Points as Points
from equidyn.symmetry._points import PointSymmetry as PointSymmetry
from equidyn.symmetry._points import parse_kinds as parse_kinds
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
    "lie_gaps",
    "mean_gap",
    "motion_gaps",
    "named_group",
    "plain_tensor",
    "random_rotations",
    "rotation",
]
