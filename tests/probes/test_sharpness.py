import math

import pytest
import torch
from torch import nn

from equidyn import InputError, Monitor, Objective, probes
from equidyn.probes.protocol import ProbeInfo
from equidyn.probes.uncertainty import student_quantile

WARM = {"kinds": ["worst"], "warm_start": True}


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


def test_each_kind_alone_has_the_value_that_it_has_beside_the_others(mlp, mse, examples, split):
    objective, settings = Objective(mlp, mse, split(examples, 8)), {"directions": 2, "ascent_steps": 2}
    found = [probes.Sharpness(kinds=[k], **settings)(objective) for k in ("random", "worst", "adaptive")]
    assert found[0] | found[1] | found[2] == probes.Sharpness(**settings)(objective)
    assert list(found[1]) == ["sharpness/worst", "sharpness/worst_stderr"]


def test_a_warm_start_follows_a_peak_that_turns_and_changes_sides():
    angles = torch.linspace(0, 2 * math.pi, 20001, dtype=torch.float64)
    circle, probe = torch.stack([angles.cos(), angles.sin()], 1), probes.Sharpness(radius=1, **WARM)
    for step in range(6):
        axis = circle[600 * step]

        def loss(w, axis=axis, sign=(-1) ** step):
            return (w @ axis) ** 2 + 0.2 * w.square().sum(-1) + 0.3 * sign * (w @ axis) + 0.1 * w[..., 0]

        objective = objective_of(loss, [0.0, 0.0])
        assert probe(objective)["sharpness/worst"] == pytest.approx(loss(circle).max().item(), rel=0.01)
        assert objective.passes < 6 if step else objective.passes > 20


def test_warm_values_along_a_run_match_a_long_cold_ascent_and_resume_exactly(mlp, mse, examples, split):
    objective, optimizer = Objective(mlp, mse, split(examples, 12)), torch.optim.Adam(mlp.parameters(), 0.02)
    warm = probes.Sharpness(radius=0.3, **WARM)
    assert warm(objective) == probes.Sharpness(radius=0.3, kinds=["worst"])(objective)
    for _ in range(3):
        for _ in range(10):
            optimizer.zero_grad()
            mse(mlp, examples).backward()
            optimizer.step()
        resumed = probes.Sharpness(radius=0.3, **WARM)
        resumed.load_state_dict(warm.state_dict())
        cold = probes.Sharpness(radius=0.3, kinds=["worst"], ascent_steps=25)(objective)["sharpness/worst"]
        assert (found := warm(objective)) == resumed(objective)
        assert found["sharpness/worst"] == pytest.approx(cold, rel=0.02)
    other = objective_of(lambda w: w.square().sum(), [0.0])  # of another size, so it starts cold
    assert warm(other)["sharpness/worst"] == pytest.approx(0.09)


def test_the_other_kinds_can_wait_for_the_last_step(mlp, mse, examples):
    objective, settings = Objective(mlp, mse, [examples]), {"directions": 2, "ascent_steps": 2}
    whole = probes.Sharpness(**settings)(objective)
    worst = {name: value for name, value in whole.items() if "worst" in name}

    def monitor():
        return Monitor(objective, [probes.Sharpness(worst_only_between=True, **settings)], every_n_steps=1)

    first, resumed = monitor(), monitor()
    assert [first.step(0), first.step(1)] == [whole, worst]
    resumed.load_state_dict(first.state_dict())
    assert worst | resumed.step(1, last=True) == whole
    assert [first.step(2, last=True), first.step(0)] == [whole, whole]  # the second begins another run
    assert not ProbeInfo(probes.Sharpness()).finishes


@pytest.mark.parametrize(
    "settings", [{"kinds": "worst"}, {"kinds": []}, {"kinds": ["wrost"]}, {"warm_start": "no"}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(InputError, match=r"kinds is|Did you mean 'worst'|true or false"):
        probes.Sharpness(**settings)
