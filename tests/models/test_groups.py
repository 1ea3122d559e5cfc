"""Strict networks under every group, in 2D and 3D."""

import pytest
import torch

from equidyn import FieldType, InputError, assert_equivariant, ops
from equidyn.models import GroupConv, SteerableConv
from equidyn.models._group import Separable
from equidyn.models._steerable import steerable_basis
from equidyn.symmetry import named_group, positions

CUBIC = ("octahedral", "full_octahedral", "icosahedral")


def train(model, x):
    """A few large steps towards noise, which has no symmetry."""
    optimizer, target = torch.optim.Adam(model.parameters(), 0.05), torch.randn_like(model(x))
    for _ in range(3):
        optimizer.zero_grad()
        (model(x) - target).square().mean().backward()
        optimizer.step()
    return model


@pytest.mark.parametrize(
    ("name", "group"),
    [*(("group", group) for group in CUBIC), *(("steerable", group) for group in CUBIC[:2])],
)
def test_trained_3d_networks_keep_every_grid_symmetry(build, grid_error, name, group):
    model = train(build(name, group, norm="batch"), torch.randn(2, 9, 2, 2, 2))
    for training in (True, False):
        assert grid_error(model.train(training), torch.randn(2, 9, 1, 2, 3)) < 1e-5


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize(("size", "factor"), [((2, 2, 2), 4), ((3, 3, 3), 2), ((1, 2, 3), 3)])
def test_so_does_the_default_norm_at_any_size_and_factor(build, shake, grid_error, size, factor, periodic):
    model = shake(build("group", depth=4, width=48, task_keys={"factor": factor, "periodic": periodic}))
    x = torch.randn(1, 9, *size)
    assert grid_error(model, x) < 1e-5
    assert_equivariant(model.baseline, x, model.in_type, model.out_type, tol=1e-6)


@pytest.mark.parametrize("task", ["forecast", "classify"])
def test_so_do_the_other_heads_with_mixed_fields(build, shake, task):
    pooling = {"pool_after": [1]} if task == "classify" else {"separable": False}
    model = shake(
        build("group", task=task, task_keys={"inputs": ["vector", "scalar"], "frames": 2}, **pooling)
    )
    x = torch.randn(2, 8, 3, 4, 5) + 1
    model.calibrate(x, torch.randn(2, 1, 4, 3, 4, 5))
    assert_equivariant(model, x, tol=1e-5)


@pytest.mark.parametrize(
    ("name", "group"), [("group", "c8"), ("group", "c16"), ("steerable", "c8"), ("group", "icosahedral")]
)
def test_resampling_leaves_the_grids_subgroup_exact_in_any_dtype(build, shake, grid_error, name, group):
    model = shake(build(name, group, "forecast", separable=False)).double()
    x = torch.randn(1, model.in_type.size, *(4, 3, 2)[: model.in_type.group.dim], dtype=torch.float64)
    assert grid_error(model, x) < 1e-13


@pytest.mark.parametrize("name", ["relaxed_group", "relaxed_steerable"])
def test_relaxed_3d_networks_start_strict_and_need_not_stay_so(build, shake, grid_error, name):
    model, x = build(name), torch.randn(1, 9, 2, 2, 2)
    assert grid_error(model, x) < 1e-5
    assert model.penalty("l1") == 0
    assert grid_error(shake(model), x, [1]) > 0.05
    assert model.penalty("l1") > 0.1


@pytest.mark.parametrize("group", ["c8", "c16", "icosahedral"])
@pytest.mark.parametrize(
    ("kinds", "separable"),
    [
        (("vector", "regular"), False),
        (("regular", "regular"), False),
        (("regular", "regular"), True),
        (("regular", "vector"), False),
        (("regular", "vector"), True),
    ],
)
def test_a_resampled_layer_is_exact_on_quadratic_fields_under_the_whole_group(group, kinds, separable):
    source, target = (FieldType(group, [kind]) for kind in kinds)
    layer = (
        Separable(GroupConv, source, target, 3).multiplied_out() if separable else GroupConv(source, target)
    )
    filter, dim = layer.dense_filter().detach().double(), source.group.dim
    coefficients = torch.randn(source.size, dim + 1, dim + 1, dtype=torch.float64)

    def response(g):
        """At the centre, to the field rotated in closed form."""
        points = positions(filter) @ source.group.matrix(g)
        points = torch.cat([points, torch.ones_like(points[..., :1])], dim=-1)
        field = torch.einsum("...i,cij,...j->...c", points, coefficients, points).flatten(0, -2)
        return torch.einsum("ocp,pc->o", filter.flatten(2), source.transform(field, g))[None]

    for g in range(1, len(source.group), 7):
        torch.testing.assert_close(response(g), target.transform(response(0), g), atol=2e-5, rtol=0)


def test_a_wide_smooth_filter_is_rotated_as_the_function_it_samples():
    layer = GroupConv(FieldType("c8", ["scalar"]), FieldType("c8", ["regular"]), kernel_size=15)
    points = positions(layer.weight)

    def blob(g):
        return (-(points @ named_group("c8").matrix(g) - torch.tensor([2, 1])).square().sum(-1) / 8).exp()

    layer.weight.data = blob(0).float()[None, None]
    for g, rotated in enumerate(layer.dense_filter()[:, 0]):
        assert (rotated - blob(g)).norm() < 0.04 * blob(g).norm()


def test_only_filters_that_leave_the_grid_pass_through_the_sampler(build, monkeypatch):
    calls, sample = [], ops.grid_sample
    monkeypatch.setattr(ops, "grid_sample", lambda x, grid: calls.append(x) or sample(x, grid))
    build("group", "full_octahedral")(torch.randn(1, 9, 1, 1, 1))
    assert not calls
    build("group", "icosahedral")(torch.randn(1, 9, 1, 1, 1))
    assert [(x.ndim, x.requires_grad) for x in calls] == [(5, True)] * 3


def test_the_factored_3d_basis_spans_what_escnns_own_does():
    source, target = FieldType("octahedral", ["regular"]), FieldType("octahedral", ["vector"])
    layer, theirs = SteerableConv(source, target), steerable_basis(source.group, "regular", "vector", 3)
    ours = []
    for unit in torch.eye(layer.weight.numel()):
        layer.weight.data = unit.view_as(layer.weight)
        ours.append(layer.dense_filter().detach())
    ranks = [
        torch.linalg.matrix_rank(torch.stack(b).flatten(1), rtol=1e-4)
        for b in (ours, [*theirs], [*ours, *theirs])
    ]
    assert ranks == [30, 30, 30]


def test_a_group_of_the_wrong_dimension_is_refused(build):
    with pytest.raises(InputError, match=r"c4 acts in 2D.*octahedral, full_octahedral, icosahedral"):
        build("cnn", "c4", task_keys={"dimensions": 3})
    with pytest.raises(InputError, match=r"octahedral acts in 3D.*c4, d4, c8, c16"):
        build("group", task_keys={"dimensions": 2})
