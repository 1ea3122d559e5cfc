"""Groups, their action on fields, and the check that a function respects it."""

from equidyn.symmetry._check import EquivarianceGap, assert_equivariant, equivariance_error
from equidyn.symmetry._fields import FieldType, FilterLayer
from equidyn.symmetry._groups import Group, named_group

__all__ = [
    "EquivarianceGap",
    "FieldType",
    "FilterLayer",
    "Group",
    "assert_equivariant",
    "equivariance_error",
    "named_group",
]
