"""The centred errors do not depend on a constant in the data."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from equidyn import FieldType, Objective, assert_equivariant, equivariance_error, probes


class InUnits(nn.Module):
    """A residual network for data about `offset`, which it takes off and puts back."""

    def __init__(self, net, offset, gain=1.0):
        super().__init__()
        self.net, self.offset, self.gain = net, offset, gain

    def forward(self, x):
        return x + self.gain * self.net(x - self.offset)


def plain(channels=1):
    return nn.Sequential(nn.Conv2d(channels, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, channels, 1))


def smooth(*shape):
    coarse = torch.randn(*shape[:2], 3, 3, dtype=torch.float64)
    return nn.functional.interpolate(coarse, size=shape[2:], mode="bicubic")


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.floats(-1e6, 1e6), st.integers(1, 4), st.sampled_from([(4, 4), (3, 5)]))
def test_the_centred_error_is_the_error_over_the_spread_at_any_offset_and_batching(offset, batch, size):
    net, x = plain(2).double().requires_grad_(False), torch.randn(5, 2, *size, dtype=torch.float64)
    y = x + net(x)
    gaps = torch.stack([net(x.rot90(k, (2, 3))).rot90(-k, (2, 3)) - net(x) for k in range(4)])
    spread = (y - y.mean((0, 2, 3), keepdim=True)).flatten(1).norm(dim=1).mean()
    offsets = x.new_tensor([offset, 300]).view(1, 2, 1, 1)
    found = equivariance_error(InUnits(net, offsets), (x + offsets).split(batch), "scalar", "scalar")
    assert found.centred == pytest.approx((gaps.flatten(2).norm(dim=2).mean() / spread).item(), rel=1e-7)


@pytest.mark.parametrize(
    ("probe", "names"),
    [
        (probes.Equivariance("scalar", "scalar"), ["error"]),
        (probes.Equivariance("scalar", "scalar", group="c8"), ["error"]),
        (probes.RotationEquivariance("scalar", "scalar", angles=2), ["rotation_error"]),
        (probes.RotationEquivariance("scalar", "scalar", angles=[30]), ["rotation_error_at_30"]),
        (probes.LieDerivative("scalar", "scalar"), ["lie", "lie_translation", "lie_scale"]),
        (probes.LieDerivative("scalar", "scalar", finite_difference=True), ["lie"]),
    ],
)
def test_a_temperature_has_the_same_centred_errors_in_kelvin_as_in_celsius(measure, probe, names):
    net, x = plain(), smooth(3, 1, 10, 10).float()
    celsius, kelvin = (measure(probe, InUnits(net, zero), x + zero) for zero in (0, 273.15))
    for name in names:
        for suffix in ("centred", "centred_stderr"):
            assert kelvin[f"{name}_{suffix}"] == pytest.approx(celsius[f"{name}_{suffix}"], rel=5e-3)
    assert kelvin[f"{names[0]}_relative"] != pytest.approx(celsius[f"{names[0]}_relative"], rel=0.5)


def test_off_the_grid_the_centred_loss_does_not_depend_on_an_offset():
    net, x, y = plain().double(), smooth(3, 1, 9, 9), smooth(3, 1, 9, 9)

    def measure(offset, group):
        def loss(model, batch):
            return (model(batch[0]) - batch[1]).square().mean()

        objective = Objective(InUnits(net, offset), loss, [(x + offset, y + offset)])
        return probes.NonEquivariantLoss("scalar", "scalar", group=group)(objective)

    for name in ("equivariance/loss_centred", "equivariance/loss_floor_centred"):
        assert measure(1e4, "c8")[name] == pytest.approx(measure(0, "c8")[name], rel=1e-6)
    on_grid = measure(1e4, "c4")
    assert on_grid["equivariance/loss_centred"] == on_grid["equivariance/loss_relative"]


def test_a_mean_wind_does_not_hide_the_error(measure):
    net, x = plain(2).double(), torch.randn(3, 2, 6, 6, dtype=torch.float64)

    def galilean(v):
        return v + net(v - v.mean((2, 3), keepdim=True))

    probe, wind = probes.Equivariance("vector", "vector"), x.new_tensor([800, 0]).view(2, 1, 1)
    calm, windy = measure(probe, galilean, x), measure(probe, galilean, x + wind)
    assert windy["error_centred"] == pytest.approx(calm["error_centred"], rel=1e-9)
    assert windy["error_relative"] < calm["error_relative"] / 100


def test_an_energy_is_centred_over_the_examples(measure):
    # Two of the four rotations move (a, 0) to the y axis, and one to (-a, 0): the error is a.
    x, probe = (
        torch.tensor([[1.0, 0], [3, 0]]).double(),
        probes.Equivariance("vector", "invariant", group="c4"),
    )
    found = measure(probe, lambda p: p[:, 0] - 1e7, *x.split(1))
    assert found["error_centred"] == pytest.approx(2)
    assert measure(probe, lambda p: p[:, 0] - 1e7, x[:1])["error_centred"] is None


def test_the_centred_standard_error_is_the_jackknifes():
    x = torch.rand(80, 2).double() ** 3

    def error(points):
        return equivariance_error(lambda p: p[:, :1] + 50, points, FieldType("c4", ["vector"]), "invariant")

    left_out = [error(torch.cat([x[:i], x[i + 1 :]])).centred for i in range(80)]
    jackknife = torch.tensor(left_out).std(correction=0).item() * math.sqrt(79)
    assert error(x).centred_stderr == pytest.approx(jackknife, rel=0.08)


def test_the_assertion_sees_through_an_offset():
    x = torch.randn(4, 1, 8, 8) + 101325
    for f in (InUnits(plain(), 101325), InUnits(plain(), 101325, gain=0.1)):
        assert equivariance_error(f, x, "scalar", "scalar").relative < 1e-5
        with pytest.raises(AssertionError, match=r"spread about its mean, above 1e-05\.$"):
            assert_equivariant(f, x, "scalar", "scalar")


def test_the_assertion_does_not_take_the_rounding_of_an_offset_for_an_error():
    x, blur = torch.randn(4, 1, 8, 8) + 101325, torch.full((1, 1, 5, 5), 1 / 25)

    def blurred(x):
        for _ in range(3):
            x = nn.functional.conv2d(nn.functional.pad(x, [2] * 4, "circular"), blur)
        return x

    gap = equivariance_error(blurred, x, "scalar", "scalar")
    assert gap.centred > 1e-3
    assert gap.floor_centred > gap.centred / 10
    assert_equivariant(blurred, x, "scalar", "scalar")
