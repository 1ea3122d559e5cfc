import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from equidyn import FieldType, InputError


@given(
    st.sampled_from(["c4", "d4"]),
    st.lists(st.sampled_from(["scalar", "vector", "regular"]), min_size=1, max_size=4),
    st.tuples(st.integers(1, 5), st.integers(1, 5)),
    st.data(),
)
def test_transforms_compose_as_the_group_does(group, fields, size, data):
    field_type = FieldType(group, fields)
    g, h = (data.draw(st.integers(0, len(field_type.group) - 1)) for _ in range(2))
    x = torch.randn(2, field_type.size, *size)
    twice = field_type.transform(field_type.transform(x, h), g)
    assert torch.equal(twice, field_type.transform(x, field_type.group.product(g, h)))
    assert torch.equal(field_type.transform(field_type.transform(x, g), field_type.group.inverse(g)), x)


def test_a_quarter_turn_takes_the_x_axis_to_the_y_axis():
    arrow = torch.zeros(1, 2, 3, 3)
    arrow[0, 0, 1, 2] = 1  # right of the centre, pointing along x
    turned = FieldType("c4", ["vector"]).transform(arrow, 1)
    assert turned.nonzero().tolist() == [[0, 1, 2, 1]]
    assert turned.sum() == 1


@pytest.mark.parametrize("g", range(8))
def test_the_gradient_of_a_scalar_field_transforms_as_a_vector(g):
    def gradient(field):
        along_y, along_x = torch.gradient(field, dim=(2, 3))
        return torch.cat([along_x, along_y], dim=1)

    field = torch.randn(2, 1, 5, 6, dtype=torch.float64)
    turned_first = gradient(FieldType("d4", ["scalar"]).transform(field, g))
    torch.testing.assert_close(turned_first, FieldType("d4", ["vector"]).transform(gradient(field), g))


def test_bad_types_and_shapes_are_named():
    with pytest.raises(InputError, match="Did you mean 'vector'"):
        FieldType("c4", ["vectors"])
    with pytest.raises(InputError, match="Choose from: c4, d4"):
        FieldType("c5", ["vector"])
    with pytest.raises(InputError, match=r"shape \(1, 3, 4, 4\) does not fit fields with 2 channels"):
        FieldType("c4", ["vector"]).transform(torch.zeros(1, 3, 4, 4), 1)
