import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from equidyn import FieldType, InputError
from equidyn.symmetry import named_group, rotation


@given(
    st.sampled_from(["c4", "d4", "c8", "octahedral", "full_octahedral", "icosahedral"]),
    st.lists(st.sampled_from(["scalar", "vector", "regular"]), min_size=1, max_size=4),
    st.tuples(st.integers(1, 5), st.integers(1, 5), st.integers(1, 5)),
    st.data(),
)
def test_transforms_compose_as_the_group_does(group, fields, size, data):
    field_type = FieldType(group, fields)
    g, h = (data.draw(st.sampled_from(field_type.group.grid_elements)) for _ in range(2))
    x = torch.randn(2, field_type.size, *size[: field_type.group.dim])
    twice = field_type.transform(field_type.transform(x, h), g)
    assert torch.equal(twice, field_type.transform(x, field_type.group.product(g, h)))
    assert torch.equal(field_type.transform(field_type.transform(x, g), field_type.group.inverse(g)), x)


def test_a_rotation_by_90_degrees_takes_the_x_axis_to_the_y_axis():
    arrow = torch.zeros(1, 2, 3, 3)
    arrow[0, 0, 1, 2] = 1  # right of the centre, pointing along x
    rotated = FieldType("c4", ["vector"]).transform(arrow, 1)
    assert rotated.nonzero().tolist() == [[0, 1, 2, 1]]
    assert rotated.sum() == 1


@pytest.mark.parametrize("g", range(8))
def test_the_gradient_of_a_scalar_field_transforms_as_a_vector(g):
    def gradient(field):
        along_y, along_x = torch.gradient(field, dim=(2, 3))
        return torch.cat([along_x, along_y], dim=1)

    field = torch.randn(2, 1, 5, 6, dtype=torch.float64)
    rotated_first = gradient(FieldType("d4", ["scalar"]).transform(field, g))
    torch.testing.assert_close(rotated_first, FieldType("d4", ["vector"]).transform(gradient(field), g))


def test_bad_types_and_shapes_are_named():
    with pytest.raises(InputError, match="Did you mean 'vector'"):
        FieldType("c4", ["vectors"])
    with pytest.raises(InputError, match="Choose from: c4, d4"):
        FieldType("c5", ["vector"])
    with pytest.raises(InputError, match=r"shape \(1, 3, 4, 4\) does not fit fields with 2 channels"):
        FieldType("c4", ["vector"]).transform(torch.zeros(1, 3, 4, 4), 1)


@pytest.mark.parametrize(
    ("name", "order", "on_grid", "reflections"),
    [
        ("c4", 4, 4, 0),
        ("d4", 8, 8, 4),
        ("c8", 8, 4, 0),
        ("c16", 16, 4, 0),
        ("octahedral", 24, 24, 0),
        ("full_octahedral", 48, 48, 24),
        ("icosahedral", 60, 12, 0),
    ],
)
def test_the_groups_are_closed_and_have_their_orders(name, order, on_grid, reflections):
    group = named_group(name)
    matrices = torch.tensor(group.matrices, dtype=torch.float64)
    assert (len(group), len(group.grid_elements), (matrices.det() < 0).sum()) == (order, on_grid, reflections)
    assert torch.equal(matrices[0], torch.eye(group.dim).double())
    torch.testing.assert_close(matrices @ matrices.mT, matrices[:1].expand_as(matrices), atol=1e-14, rtol=0)
    products = (matrices[:, None] @ matrices).flatten(0, 1)
    matches = (products[:, None] - matrices).abs().amax((2, 3)) < 1e-14
    assert (matches.sum(1) == 1).all()


def test_the_order_of_elements_that_checkpoints_rely_on_is_kept():
    rotations = (((1, 0), (0, 1)), ((0, -1), (1, 0)), ((-1, 0), (0, -1)), ((0, 1), (-1, 0)))
    flips = (((-1, 0), (0, 1)), ((0, -1), (-1, 0)), ((1, 0), (0, -1)), ((0, 1), (1, 0)))
    assert (named_group("c4").matrices, named_group("d4").matrices) == (rotations, rotations + flips)


@pytest.mark.parametrize(
    ("name", "size"),
    [("c8", (9, 9)), ("c16", (10, 13)), ("icosahedral", (8, 9, 10)), ("full_octahedral", (8, 8, 8))],
)
def test_a_quadratic_vector_field_rotates_as_its_formula_says(name, size):
    vectors = FieldType(name, ["vector"])
    dim = vectors.group.dim
    linear, quadratic = torch.randn(dim, dim).double(), torch.randn(dim, dim, dim).double()

    def points(shape):
        axes = [torch.arange(n).double() - (n - 1) / 2 for n in shape]
        return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).flip(-1)

    def field(p):
        return p @ linear + torch.einsum("...i,...j,ijk->...k", p, p, quadratic)

    for g in range(len(vectors.group)):
        rotated = vectors.transform(field(points(size)).movedim(-1, 0)[None], g)[0].movedim(0, -1)
        p, matrix = points(rotated.shape[:-1]), vectors.group.matrix(g)
        inside = p.norm(dim=-1) <= (min(size) - 3) / 2
        expected = field(p @ matrix) @ matrix.T
        torch.testing.assert_close(rotated[inside], expected[inside], atol=1e-11, rtol=0)


def test_between_its_elements_a_regular_field_rotates_as_a_band_limited_function_of_orientation():
    orientations = torch.arange(8).double() * math.tau / 8

    def samples(shift):
        return (1 + (orientations - shift).sin() + (3 * (orientations - shift) + 1).cos())[None]

    rotated = FieldType("c8", ["regular"]).action.apply(samples(0), rotation([0.3]))
    torch.testing.assert_close(rotated, samples(0.3), atol=1e-13, rtol=0)
