"""Separable layers, and the probes on 3D networks."""

import pytest
import torch

from equidyn import FieldType, Objective, ops, probes
from equidyn.models import GroupConv
from equidyn.models._group import Separable

from ..ops.cases import Sampler


def test_a_separable_layer_is_the_group_convolution_with_the_product_filter():
    source, target = FieldType("octahedral", ["regular"] * 2), FieldType("octahedral", ["regular"])
    layer, dense = Separable(GroupConv, source, target, 3), GroupConv(source, target)
    scalar = FieldType("octahedral", ["scalar"])
    rotated = torch.cat([scalar.transform(layer.spatial.weight, h) for h in range(24)], dim=1)
    dense.weight.data = layer.pointwise.weight * rotated.flatten(0, 1)
    x = torch.randn(2, 48, 3, 4, 5)
    torch.testing.assert_close(layer(x), dense(x))


def test_the_two_factors_together_start_with_he_variance():
    fields = FieldType("octahedral", ["regular"] * 16)
    product = Separable(GroupConv, fields, fields, 3).multiplied_out().weight
    assert product.square().mean().item() == pytest.approx(2 / (384 * 27), rel=0.2)


@pytest.mark.parametrize(
    ("group", "names"),
    [
        ("octahedral", ["cnn", "relaxed_group", "deformable", "relaxed_translation"]),
        ("c8", ["relaxed_group"]),
    ],
)
def test_models_that_start_equivariant_start_as_the_group_network(build, group, names):
    def seeded(name, init):
        torch.manual_seed(2)
        return build(name, group, norm="none", init=init)

    strict = seeded("group", "default")
    x = torch.randn(1, strict.in_type.size, *[2] * strict.in_type.group.dim)
    for name in names:
        torch.testing.assert_close(seeded(name, "equivariant").layers(x), strict.layers(x))


def test_the_hessian_of_an_icosahedral_network_is_the_dense_one(build, shake, mse, flat_loss, monkeypatch):
    model = shake(build("group", "icosahedral", task_keys={"frames": 1}, depth=2)).double()
    batch = torch.randn(1, 3, 1, 1, 2).double(), torch.randn(1, 3, 2, 2, 4).double()
    metrics = probes.HessianSpectrum(k=2, tol=1e-6)(Objective(model, mse, [batch]))

    # The oracle has none of our derivatives: it takes the sampler's torch twin, and a dense filter.
    def multiplied_out(layer, x):
        filter = layer.pointwise.dense_filter() * layer.spatial.dense_filter()[:, 0]
        return torch.nn.functional.conv3d(x, filter, layer.pointwise.dense_bias(), padding=1)

    sampler = Sampler(options={"mode": "bilinear", "padding_mode": "zeros", "align_corners": False})
    monkeypatch.setattr(ops, "grid_sample", sampler.twin)
    monkeypatch.setattr(Separable, "forward", multiplied_out)
    top = torch.linalg.eigvalsh(torch.autograd.functional.hessian(*flat_loss(model, mse, batch))).flip(0)
    assert [metrics["hessian/eig_1"], metrics["hessian/eig_2"]] == pytest.approx(top[:2].tolist(), rel=1e-8)


@pytest.mark.parametrize("group", ["octahedral", "icosahedral"])
def test_the_split_sees_both_factors_and_whole_orbits_break_nothing(build, shake, mse, group):
    model = shake(build("group", group))
    x, y = torch.randn(1, 9, 1, 1, 1), torch.randn(1, 3, 2, 2, 2)
    elements = model.in_type.group.grid_elements
    orbit = [
        torch.cat([t.transform(v, g) for g in elements]) for t, v in ((model.in_type, x), (model.out_type, y))
    ]
    whole, single = (
        probes.SymmetrySplit(curvature=False)(Objective(model, mse, [b])) for b in (orbit, (x, y))
    )
    for factor in ("spatial", "pointwise"):
        name = f"split/layers.block1.conv2.{factor}"
        assert whole[f"{name}/weight_share"] < 1e-10
        assert whole[f"{name}/gradient_share"] < 1e-8
        assert single[f"{name}/gradient_share"] > 0.1


def test_each_factor_has_an_equivariance_error_of_its_own(build, mse):
    model = build("relaxed_group")
    model.layers.conv3.spatial.mixing.data[0, 5] += 1
    objective = Objective(model, mse, [(torch.randn(1, 9, 2, 2, 2), torch.randn(1, 3, 4, 4, 4))])
    metrics = probes.Equivariance(layers=True)(objective)
    assert metrics["equivariance/layers.conv3.spatial/error_relative"] > 0.01
    assert metrics["equivariance/layers.conv3.pointwise/error_relative"] < 1e-5


def test_an_input_too_small_to_interpolate_is_measured_under_the_exact_subgroup(build, shake, mse):
    model, x = shake(build("relaxed_group", "icosahedral", depth=2)), torch.randn(1, 9, 2, 2, 2)
    with pytest.warns(UserWarning, match="equivariance/error is null"):
        metrics = probes.Equivariance()(Objective(model, mse, [(x, torch.randn(1, 3, 4, 4, 4))]))
    source, target = model.in_type, model.out_type
    gaps = [model(source.transform(x, g)) - target.transform(model(x), g) for g in source.group.grid_elements]
    assert metrics["equivariance/error"] is None
    assert metrics["equivariance/error_on_grid"] == pytest.approx(
        sum(g.norm().item() for g in gaps) / 12, rel=1e-4
    )
