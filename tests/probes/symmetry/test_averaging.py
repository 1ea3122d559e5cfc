import pytest
import torch
from torch import nn

from equidyn import FieldType, InputError, Objective, probes
from equidyn.probes.uncertainty import student_quantile


def turn(v, k):
    """Quarter turns of a vector field, from x towards y, written without equidyn."""
    for _ in range(k % 4):
        v = torch.stack([-v[:, 1], v[:, 0]], dim=1).rot90(-1, (2, 3))
    return v


def rollout(model, batch):
    return (model(model(batch[0])) - batch[1]).abs().mean()


@pytest.fixture
def frames():
    return torch.randn(6, 2, 5, 6, dtype=torch.float64), torch.randn(6, 2, 5, 6, dtype=torch.float64)


@pytest.fixture
def model():
    return nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.Dropout(), nn.Tanh()).double()


def test_a_rollout_rolls_out_the_averaged_predictor(model, frames, split):
    objective = Objective(model, rollout, split(frames, 2))
    found = probes.NonEquivariantLoss("vector", "vector")(objective)
    assert model.training
    model.eval()

    def averaged(x):
        return sum(turn(model(turn(x, k)), -k) for k in range(4)) / 4

    gains = torch.stack(
        [rollout(model, batch) - rollout(averaged, batch) for batch in split(frames, 2)]
    ).detach()
    expected = {
        "loss": gains.mean(),
        "loss_stderr": gains.std() / 3**0.5 * student_quantile(2) / 2,
        "loss_relative": gains.mean() / rollout(model, frames),
        "averaged_loss": rollout(averaged, frames),
        "loss_floor": torch.zeros(()),
    }
    for name, value in expected.items():
        assert found[f"equivariance/{name}"] == pytest.approx(value.item(), rel=1e-12)


@pytest.mark.parametrize("shift", [0, -100])
def test_only_a_positive_averaged_loss_has_its_interval_on_a_logarithmic_scale(model, frames, split, shift):
    objective = Objective(model, lambda model, batch: rollout(model, batch) + shift, split(frames, 2))
    probe = probes.NonEquivariantLoss("vector", "vector")
    losses = [probe(objective.on_batches([i]))["equivariance/averaged_loss"] for i in range(3)]
    each = torch.tensor(losses, dtype=torch.float64)
    reach = each.std() / 3**0.5 * student_quantile(2)
    if not shift:
        reach = each.mean() * (reach / each.mean() + each.var() / 6 / each.mean() ** 2).expm1()
    assert probe(objective)["equivariance/averaged_loss_stderr"] == pytest.approx(reach.item() / 2, rel=1e-9)


def test_on_whole_orbits_a_squared_loss_gains_the_predictors_own_variance(model, frames, mse):
    orbits = [tuple(turn(part, k) for part in frames) for k in range(4)]
    found = probes.NonEquivariantLoss("vector", "vector")(Objective(model, mse, orbits))
    predictions = torch.stack([turn(model.eval()(x), -k) for k, (x, _) in enumerate(orbits)])
    assert found["equivariance/loss"] == pytest.approx(
        predictions.var(0, correction=0).mean().item(), rel=1e-12
    )


@pytest.mark.parametrize(("group", "size"), [("c8", (9, 9)), ("icosahedral", (5, 5, 5))])
def test_off_the_grid_a_bias_averages_away_inside_the_ball(group, size):
    model = (nn.Conv2d if len(size) == 2 else nn.Conv3d)(1, len(size), 1).double()
    nn.init.zeros_(model.weight)
    objective = Objective(
        model, lambda model, x: model(x).square().mean(), [torch.randn(2, 1, *size).double()]
    )
    found = probes.NonEquivariantLoss("scalar", "vector", group=group)(objective)
    assert found["equivariance/loss_relative"] == pytest.approx(
        {"c8": 29 / 81, "icosahedral": 7 / 125}[group]
    )
    assert found["equivariance/loss_floor"] < 1e-14


def test_the_predictor_is_found_inside_a_wrapper_or_named(model, frames):
    expected = probes.NonEquivariantLoss("vector", "vector")(Objective(model, rollout, [frames]))
    objective = Objective(
        nn.ModuleDict({"net": model}), lambda m, batch: rollout(m.net.forward, batch), [frames]
    )
    with pytest.raises(InputError, match=r"calls \['net'\].*Pass module="):
        probes.NonEquivariantLoss("vector", "vector")(objective)
    assert probes.NonEquivariantLoss("vector", "vector", module="net")(objective) == expected
    with pytest.raises(InputError, match="never calls"):
        probes.NonEquivariantLoss("vector", "vector", module="")(objective)
    model.in_type = model.out_type = FieldType("c4", ["vector"])
    assert probes.NonEquivariantLoss()(objective) == expected


def test_a_second_field_that_would_not_turn_is_refused(frames):
    class Forced(nn.Conv2d):
        def forward(self, x, force):
            return super().forward(x) + force

    objective = Objective(Forced(2, 2, 1).double(), lambda model, batch: model(*batch).mean(), [frames])
    with pytest.raises(InputError, match="first positional argument"):
        probes.NonEquivariantLoss("vector", "vector")(objective)
