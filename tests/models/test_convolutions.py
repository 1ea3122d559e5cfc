import copy
import pickle

import pytest
import torch

from equidyn import FieldType
from equidyn.models import (
    DeformableConv,
    GroupConv,
    PlainConv,
    RelaxedGroupConv,
    RelaxedSteerableConv,
    SteerableConv,
    import_escnn,
)
from equidyn.symmetry import FilterLayer

LAYERS = [PlainConv, DeformableConv, GroupConv, RelaxedGroupConv, SteerableConv, RelaxedSteerableConv]


def fields(kind, count=1):
    return FieldType("c4", [kind] * count)


@pytest.mark.parametrize("layer_class", LAYERS)
def test_every_layer_starts_as_a_plain_convolution_with_he_variance(layer_class):
    layer = layer_class(fields("regular", 16), fields("regular", 16)).double()
    x = torch.randn(2, 64, 5, 6, dtype=torch.float64)
    assert isinstance(layer, FilterLayer)
    torch.testing.assert_close(layer(x), torch.nn.functional.conv2d(x, layer.dense_filter(), padding=1))
    assert layer.dense_filter().square().mean().item() == pytest.approx(2 / (64 * 9), rel=0.06)


@pytest.mark.parametrize(
    ("layer_class", "dimensions"),
    [(GroupConv, 36), (SteerableConv, 24), (RelaxedSteerableConv, 132)],
)
def test_the_dimensions_spanned_between_two_regular_fields(layer_class, dimensions):
    layer = layer_class(fields("regular"), fields("regular")).double()
    rows = [
        torch.autograd.grad(entry, layer.weight, retain_graph=True)[0].flatten()
        for entry in layer.dense_filter().flatten()
    ]
    assert torch.linalg.matrix_rank(torch.stack(rows), atol=1e-5) == dimensions


def test_group_convolution_is_the_textbook_sum():
    layer, x = GroupConv(fields("regular", 2), fields("regular", 3)), torch.randn(1, 8, 6, 6)
    psi = layer.weight.view(3, 2, 4, 3, 3)
    # With y down the rows, a rotation from x towards y is clockwise, which is rot90's negative sense.
    rotated = [psi.roll(h, dims=2).rot90(-h, (3, 4)).flatten(1, 2) for h in range(4)]
    expected = torch.stack([torch.nn.functional.conv2d(x, f, padding=1) for f in rotated], dim=2)
    torch.testing.assert_close(layer(x), expected.flatten(1, 2))


def test_a_relaxed_group_filter_mixes_its_banks_per_element():
    layer, strict = (
        RelaxedGroupConv(fields("vector"), fields("regular", 2)),
        GroupConv(fields("vector"), fields("regular", 2)),
    )
    layer.mixing.data.normal_()
    expected = 0
    for bank, mixing in zip(layer.weight, layer.mixing, strict=True):
        strict.weight.data = bank
        expected = expected + strict.dense_filter() * mixing.repeat(2).view(8, 1, 1, 1)
    torch.testing.assert_close(layer.dense_filter(), expected)


@pytest.mark.parametrize(
    ("source", "target"), [("vector", "regular"), ("regular", "regular"), ("regular", "vector")]
)
def test_a_steerable_layer_is_escnns_with_the_same_weights(source, target):
    escnn = import_escnn()
    space = escnn.gspaces.rot2dOnR2(4)
    kinds = {"vector": space.irrep(1), "regular": space.regular_repr}
    in_type, out_type = (
        escnn.nn.FieldType(space, [kinds[source]] * 2),
        escnn.nn.FieldType(space, [kinds[target]] * 3),
    )
    theirs, ours = (
        escnn.nn.R2Conv(in_type, out_type, 3, padding=1),
        SteerableConv(fields(source, 2), fields(target, 3)),
    )
    ours.weight.data = theirs.weights.data.view(ours.weight.shape)
    x = torch.randn(2, in_type.size, 6, 7)
    torch.testing.assert_close(ours(x), theirs(in_type(x.flip(2))).tensor.flip(2))  # their y points up


def test_steerable_layers_share_nothing_and_cache_nothing():
    first, second = (SteerableConv(fields("vector"), fields("regular")).eval() for _ in range(2))
    first.double()
    x = torch.randn(1, 2, 4, 4)
    before = pickle.loads(pickle.dumps(copy.deepcopy(second)))(x)
    second.weight.data *= 2
    torch.testing.assert_close(second(x), 2 * before)


def test_biases_are_shared_within_a_field_and_absent_on_vectors():
    layer = PlainConv(fields("scalar"), FieldType("c4", ["scalar", "vector", "regular"]))
    layer.bias.data = torch.tensor([1.0, 2.0])
    assert layer.dense_bias().tolist() == [1, 0, 0, 2, 2, 2, 2]
