"""Inputs without pixels: separate examples, or the points of one cloud."""

import math

import pytest
import torch
from torch import nn

from equidyn import FieldType, InputError, Objective, assert_equivariant, equivariance_error, probes

PLANE, SPACE = FieldType("c4", ["vector"]), FieldType("octahedral", ["vector"])


def to_centre(p):
    return p.mean(0) - p


def one_bond(p):
    """Of all the nodes, the third alone gets a message, from the seventh."""
    return p.index_add(0, torch.tensor([2]), p[6:7])


def attention(p):
    return (p @ p.T).softmax(1) @ p


def inertia(p):
    """Half a turn of any point leaves the tensor of inertia as it is."""
    return p @ (p.T @ p)


@pytest.mark.parametrize("f", [to_centre, one_bond, attention, inertia])
@pytest.mark.parametrize("vector", [PLANE, SPACE])
def test_points_that_interact_are_rotated_together_or_refused(measure, f, vector):
    cloud = torch.randn(9, vector.size, dtype=torch.float64)
    with pytest.raises(InputError, match=r"interact.*List the angles"):
        measure(probes.RotationEquivariance(vector, vector), f, cloud)
    listed = measure(probes.RotationEquivariance(vector, vector, angles=[25, 100]), f, cloud)
    assert listed["rotation_error_centred"] < 1e-13
    assert listed["rotation_error_stderr"] is None  # one cloud is one draw
    assert_equivariant(f, cloud, vector, vector)


def test_frames_of_one_video_are_refused_rotations_of_their_own(measure):
    with pytest.raises(InputError, match="interact"):
        measure(
            probes.RotationEquivariance("scalar", "scalar"), lambda x: x.cumsum(0), torch.randn(3, 1, 8, 8)
        )


def test_the_standard_error_of_clouds_is_over_clouds(measure):
    def f(p):
        return to_centre(p).relu()

    clouds = [size * torch.randn(6, 2, dtype=torch.float64) for size in (1, 2, 5, 9)]
    each = torch.tensor([equivariance_error(f, cloud, PLANE, PLANE).absolute for cloud in clouds])
    assert equivariance_error(f, clouds, PLANE, PLANE).stderr == pytest.approx(
        each.std().item() / 2, rel=1e-6
    )
    assert measure(probes.Equivariance(PLANE, PLANE), f, *clouds)["error_stderr"] > each.std() / 2


class AlwaysDropout(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5, training=True)


@pytest.mark.parametrize(
    "layer", [nn.BatchNorm1d(8), nn.BatchNorm1d(8, track_running_stats=False), nn.Dropout(), AlwaysDropout()]
)
def test_batch_norm_and_dropout_leave_the_rows_separate_examples(measure, layer):
    model, x = nn.Sequential(nn.Linear(2, 8), layer, nn.Tanh(), nn.Linear(8, 2)), torch.randn(10, 2)
    assert measure(probes.RotationEquivariance(PLANE, PLANE, angles=2), model, x)["rotation_error_stderr"] > 0
    assert equivariance_error(model.train(), x, PLANE, PLANE).stderr > 0


def test_batch_statistics_neither_flag_images_nor_hide_a_cloud(measure):
    probe = probes.RotationEquivariance("scalar", "scalar", angles=1)
    model = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2, track_running_stats=False))
    assert measure(probe, model, torch.randn(3, 1, 8, 8))["rotation_error"] > 0
    norm = nn.BatchNorm1d(2, track_running_stats=False)
    with pytest.raises(InputError, match="interact"):
        measure(probes.RotationEquivariance(PLANE, PLANE), lambda p: attention(norm(p)), torch.randn(5, 2))


@pytest.mark.parametrize("finite_difference", [False, True])
def test_the_lie_derivative_of_a_cloud_rotates_it_as_a_whole(measure, finite_difference):
    probe = probes.LieDerivative(PLANE, PLANE, motions=["rotation"], finite_difference=finite_difference)
    cloud, turn = torch.randn(7, 2).double(), torch.tensor([[0.0, 1], [-1, 0]]).double()

    def f(p):
        return attention(p) * p.mean(0)

    rate = torch.func.jvp(f, (cloud,), (cloud @ turn,))[1] - f(cloud) @ turn
    assert measure(probe, f, cloud)["lie"] == pytest.approx(rate.norm(dim=1).mean().item(), rel=1e-7)


@pytest.mark.parametrize("motion", ["translation", "scale"])
@pytest.mark.parametrize("shape", [(5, 2), (5, 2, 1, 1)])
def test_a_motion_of_pixels_is_refused_where_there_are_none(measure, motion, shape):
    with pytest.raises(InputError, match=rf"no pixels.*{motion}.*motions=\['rotation'\]"):
        measure(probes.LieDerivative(PLANE, PLANE, motions=[motion]), torch.sin, torch.randn(shape))


def test_a_layer_without_pixels_has_no_translation(measure):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(2, 2, 1))
    probe = probes.LieDerivative("vector", "vector", layers={"1": ("vector", "vector")})
    found = measure(probe, model, torch.randn(2, 2, 6, 6))
    assert found["1/lie_translation"] is found["1/lie_scale"] is None
    assert found["1/lie"] > 0


def test_types_that_no_rotation_changes_are_refused_everywhere():
    model, x, scalars = nn.Linear(3, 3), torch.randn(4, 3), FieldType("octahedral", ["scalar"] * 3)
    objective = Objective(model, lambda model, x: model(x).square().mean(), [x])
    for kind in (
        probes.Equivariance,
        probes.RotationEquivariance,
        probes.LieDerivative,
        probes.NonEquivariantLoss,
    ):
        with pytest.raises(InputError, match="any model would read 0"):
            kind(scalars, "invariant")(objective)
    with pytest.raises(InputError, match="any model would read 0"):
        assert_equivariant(model, x, scalars, scalars)


@pytest.mark.parametrize("angles", [10_001, [math.pi * k for k in range(10_001)]])
def test_too_many_angles_are_refused(angles):
    with pytest.raises(InputError, match="10000"):
        probes.RotationEquivariance(angles=angles)
