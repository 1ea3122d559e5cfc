import math

import pytest
import torch
from torch import nn

from equidyn import InputError, Objective, probes
from equidyn.probes.uncertainty import student_quantile


def objective_of(function, weights):
    model = nn.ParameterList([torch.tensor(weights, dtype=torch.float64)])
    return Objective(model, lambda model, _: function(model[0]), [torch.zeros(1)])


def test_random_directions_are_unit_vectors():
    metrics = probes.Sharpness()(objective_of(lambda w: w.square().sum() / 2, [0.0] * 50))
    assert metrics["sharpness/random"] == pytest.approx((0.1**2 + 0.4**2 + 0.7**2 + 1) / 8)
    assert metrics["sharpness/random_stderr"] == pytest.approx(0, abs=1e-12)


def test_pairing_cancels_the_gradient():
    objective = objective_of(lambda w: w.square().sum() / 2, [3.0, -4.0, 5.0])
    assert probes.Sharpness(distances=[0.5], paired=True)(objective)["sharpness/random"] == pytest.approx(
        0.125
    )


def test_random_sharpness_of_a_slope_meets_its_expectation():
    # On the unit sphere in three dimensions a coordinate is uniform on [-1, 1].
    metrics = probes.Sharpness(directions=400, distances=[1.0])(objective_of(lambda w: w[0], [0.0] * 3))
    assert metrics["sharpness/random_stderr"] == pytest.approx(1 / math.sqrt(12 * 400), rel=0.1)
    assert abs(metrics["sharpness/random"] - 0.5) < 3 * metrics["sharpness/random_stderr"]


def test_worst_case_sharpness_at_a_stationary_point():
    metrics = probes.Sharpness(radius=0.1)(objective_of(lambda w: w.square().sum() / 2, [0.0]))
    assert metrics["sharpness/worst"] == pytest.approx(0.005)
    assert metrics["sharpness/adaptive"] == 0


def test_the_ascent_leaves_the_gradient_for_a_sharper_direction():
    def loss(w):
        return 0.01 * w[0] + 50 * w[1] ** 2

    worst = probes.Sharpness(radius=0.1)(objective_of(loss, [0.0] * 20))["sharpness/worst"]
    assert worst == pytest.approx(0.5 + 0.01**2 / 200, rel=1e-5)


def test_the_higher_of_two_opposite_peaks_is_found():
    objective = objective_of(lambda w: (0.1 * w + w**2 - 0.5 * w**3).sum(), [0.0])
    assert probes.Sharpness(radius=1.0)(objective)["sharpness/worst"] == pytest.approx(1.4)


@pytest.mark.parametrize("seed", range(5))
def test_both_maxima_match_a_search_of_the_circle(seed):
    torch.manual_seed(seed)
    matrix, slope = torch.randn(2, 2, dtype=torch.float64), torch.randn(2, dtype=torch.float64)
    point = torch.tensor([2.0, -0.5], dtype=torch.float64)

    def loss(w):
        return (w @ matrix).square().sum(-1) + w @ slope

    angles = torch.linspace(0, 2 * math.pi, 20001, dtype=torch.float64)
    circle = torch.stack([angles.cos(), angles.sin()], dim=1)
    metrics = probes.Sharpness(radius=0.7, adaptive_radius=0.4)(objective_of(loss, point.tolist()))
    for name, axes in (("worst", 0.7), ("adaptive", 0.4 * point.abs())):
        rise = (loss(point + axes * circle).max() - loss(point)).item()
        assert metrics[f"sharpness/{name}"] == pytest.approx(rise, rel=1e-4)


def test_directions_are_unrelated_to_weights_drawn_with_the_same_seed():
    torch.manual_seed(0)
    weights = torch.randn(10_000)
    along_weights = objective_of(lambda w: w @ (weights / weights.norm()).double(), [0.0] * 10_000)
    assert probes.Sharpness(directions=1, distances=[1.0])(along_weights)["sharpness/random"] < 0.04


def test_the_worst_rise_has_the_standard_error_of_the_batches_rises():
    model, x = nn.Linear(1, 1, bias=False).double(), torch.rand(8, 1, dtype=torch.float64)
    metrics = probes.Sharpness(radius=0.5)(Objective(model, lambda m, x: m(x).mean(), x.split(1)))
    assert metrics["sharpness/worst"] == pytest.approx(0.5 * x.mean().item())
    assert metrics["sharpness/worst_stderr"] == pytest.approx(
        0.5 * x.std().item() / math.sqrt(8) * student_quantile(7) / 2
    )


def test_half_precision_weights_are_refused():
    objective = Objective(nn.Linear(1, 1).bfloat16(), lambda m, x: m(x).mean(), [torch.ones(1, 1).bfloat16()])
    with pytest.raises(InputError, match="Use float32"):
        probes.Sharpness()(objective)
