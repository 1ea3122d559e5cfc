import pytest
import torch

from equidyn.models import import_escnn
from equidyn.symmetry import declared_action, declared_group

SPACES = {
    "C8": lambda spaces: spaces.rot2dOnR2(8),
    "D4": lambda spaces: spaces.flipRot2dOnR2(4),
    "SO2": lambda spaces: spaces.rot2dOnR2(-1, maximum_frequency=2),
    "O2": lambda spaces: spaces.flipRot2dOnR2(-1, maximum_frequency=2),
    "SO2 in 3D": lambda spaces: spaces.rot2dOnR3(-1, maximum_frequency=2),
    "SO3": lambda spaces: spaces.rot3dOnR3(maximum_frequency=2),
    "O3": lambda spaces: spaces.flipRot3dOnR3(maximum_frequency=2),
}


@pytest.mark.parametrize("name", SPACES)
def test_escnns_types_transform_as_they_do_in_escnn(name):
    from equidyn.symmetry._declared import _element, _elements

    escnn = import_escnn()
    space = SPACES[name](escnn.gspaces)
    theirs = space.fibergroup
    other = theirs.irreps()[-1] if theirs.continuous else space.regular_repr
    field_type = escnn.nn.FieldType(space, [space.trivial_repr, space.basespace_action, other, other])
    group = declared_group([field_type])
    assert len(group.grid_elements) == {"D4": 8, "O2": 8, "SO3": 24, "O3": 48}.get(name, 4)

    x = torch.randn(2, field_type.size, *[4] * group.dim)
    for g in group.grid_elements:
        element = _element(space, group.matrix(g)) if theirs.continuous else _elements(space)[g]
        ours = declared_action(field_type, group).apply(x, group.matrix(g))
        torch.testing.assert_close(ours, field_type.transform(x, element), atol=1e-5, rtol=0)
