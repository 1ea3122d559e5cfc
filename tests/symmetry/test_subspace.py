import pytest
import torch

from equidyn import FieldType, InputError
from equidyn.symmetry import FilterSplit


def split_of(filter, in_type, out_type, groups=1):
    return FilterSplit(filter, in_type.action, out_type.action, in_type.group, groups)


@pytest.mark.parametrize(
    ("group", "inputs", "outputs", "kernel", "groups"),
    [
        ("c4", ["regular"], ["regular"], 3, 1),
        ("d4", ["vector", "scalar"], ["scalar", "regular", "vector"], 3, 1),
        ("c8", ["vector"], ["regular"], 2, 1),
        ("c4", ["regular"] * 2, ["regular"] * 2, 3, 8),
        ("d4", ["vector"] * 2, ["regular"] * 2, 1, 2),
        ("full_octahedral", ["vector"], ["vector", "scalar"], 3, 1),
        ("icosahedral", ["scalar"], ["regular"], 3, 1),
    ],
)
def test_the_equivariant_part_is_the_filter_of_the_group_averaged_convolution(
    group, inputs, outputs, kernel, groups
):
    source, target = FieldType(group, inputs), FieldType(group, outputs)
    dim, elements = source.group.dim, source.group.grid_elements
    filter = torch.randn(target.size, source.size // groups, *[kernel] * dim, dtype=torch.float64)
    x = torch.randn(3, source.size, *[5] * dim, dtype=torch.float64)

    def convolve(x, filter):
        return (torch.conv2d if dim == 2 else torch.conv3d)(x, filter, groups=groups)

    split = split_of(filter, source, target, groups)
    equivariant, breaking = split.parts(filter)
    rotated = [
        target.transform(convolve(source.transform(x, g), filter), source.group.inverse(g)) for g in elements
    ]
    projected = split.filter(equivariant, 0 * breaking).view(filter.shape)
    torch.testing.assert_close(convolve(x, projected), sum(rotated) / len(elements), atol=1e-12, rtol=0)
    torch.testing.assert_close(split.filter(equivariant, breaking), filter.flatten(), atol=1e-13, rtol=0)
    assert torch.cat([equivariant, breaking]).norm().item() == pytest.approx(filter.norm().item(), rel=1e-13)


def test_filters_that_the_group_does_not_keep_are_refused():
    scalar, regular = FieldType("c4", ["scalar"] * 4), FieldType("c4", ["regular"])
    with pytest.raises(InputError, match="square"):
        split_of(torch.zeros(4, 4, 1, 3), scalar, scalar)
    with pytest.raises(InputError, match="grouped convolution"):
        split_of(torch.zeros(4, 1, 3, 3), scalar, regular, groups=4)
