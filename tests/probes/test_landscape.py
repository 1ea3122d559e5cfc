import math

import pytest
import torch
from torch import nn

from equidyn import InputError, Objective, probes


def test_eigenvector_slices_follow_the_dense_eigenvectors_uphill(mlp, mse, examples, flat_loss):
    loss, point = flat_loss(mlp, mse, examples)
    axes = torch.linalg.eigh(torch.autograd.functional.hessian(loss, point))[1].T.flip(0)[:2]
    axes *= (axes @ torch.func.grad(loss)(point)).sign()[:, None]
    objective, steps = Objective(mlp, mse, [examples]), [-0.5, 0.0, 0.5]
    line, plane = (probes.LossLandscape("eigenvector", d, 3, 0.5, tol=1e-9)(objective) for d in (1, 2))
    for i, s in enumerate(steps):
        assert line[f"landscape/eigenvector_{i}"] == pytest.approx(loss(point + s * axes[0]).item())
        for j, t in enumerate(steps):
            expected = loss(point + s * axes[0] + t * axes[1]).item()
            assert plane[f"landscape/eigenvector2d_{i}_{j}"] == pytest.approx(expected)
    assert (plane["landscape/eigenvector2d_converged"], plane["landscape/eigenvector2d_radius"]) == (1, 0.5)
    assert not line.keys() & plane.keys()


def test_each_filter_moves_by_its_own_norm_and_biases_stay():
    model = nn.Conv2d(2, 3, 3).double()
    weight, bias = model.weight.detach().clone(), model.bias.detach().clone()

    def distance(model, _):
        return (model.weight[1] - weight[1]).square().sum() + (model.bias - bias).square().sum()

    metrics = probes.LossLandscape(points=5, radius=2)(Objective(model, distance, [torch.ones(1)]))
    expected = [s**2 * weight[1].square().sum().item() for s in range(-2, 3)]
    assert [metrics[f"landscape/filter_{i}"] for i in range(5)] == pytest.approx(expected)


def test_rescaling_a_relu_network_leaves_its_filter_plane_as_it_was(mse, examples):
    model = nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 2)).double()
    probe, objective = probes.LossLandscape(dimensions=2, points=3), Objective(model, mse, [examples])
    before = probe(objective)
    for parameter, factor in zip(model.parameters(), (10, 10, 0.1, 1), strict=True):
        parameter.data *= factor
    assert probe(objective) == pytest.approx(before)
    assert len(set(before.values())) == 10


@pytest.mark.parametrize("name", ["cnn", "group", "relaxed_group", "relaxed_steerable"])
def test_one_function_has_one_plane_however_its_filters_are_parametrised(small_network, name, mse):
    model = nn.Sequential(small_network(name).layers, nn.Linear(4, 4)).double()
    twin = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.SiLU(), nn.Conv2d(4, 2, 3, padding=1, bias=False))
    twin[0].bias.data.zero_()
    for plain, layer in zip(twin.double()[::2], (model[0].conv1, model[0].conv2), strict=True):
        plain.weight.data = layer.dense_filter().detach().contiguous()
    probe, batches = probes.LossLandscape(dimensions=2, points=3), [torch.randn(2, 3, 2, 4, 4).double()]
    found = probe(Objective(model, mse, batches))
    assert found == pytest.approx(probe(Objective(nn.Sequential(twin, model[1]), mse, batches)), rel=1e-10)
    assert len(set(found.values())) == 10


def test_a_loss_that_is_not_finite_far_away_is_none():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    objective = Objective(model, lambda m, x: m(x).log().sum(), [torch.ones(1, 1)])
    metrics = probes.LossLandscape(points=3, radius=2)(objective)
    assert {metrics["landscape/filter_0"], metrics["landscape/filter_2"]} == {
        None,
        torch.tensor(math.log(3)).item(),
    }


def test_a_model_without_filters_is_refused():
    objective = Objective(nn.LayerNorm(2), lambda m, x: m(x).square().mean(), [torch.randn(2, 2)])
    with pytest.raises(InputError, match="directions='eigenvector'"):
        probes.LossLandscape()(objective)
