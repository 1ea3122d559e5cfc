"""The symmetry probes on models with state, in every context that a user may call them from."""

import pytest
import torch
from torch import nn

from equidyn import Monitor, Objective, probes
from equidyn.models import import_escnn


def all_probes():
    return [
        probes.Equivariance(layers=True),
        probes.RotationEquivariance(angles=1, layers=True),
        probes.LieDerivative(motions=["rotation"], layers=True),
        probes.NonEquivariantLoss(),
        probes.FilterSpectrum(k=1, max_matvecs=2),
        probes.SymmetrySplit(k=1, max_matvecs=2),
        probes.IrrepSpectrum(max_matvecs=2, bottom=False),
    ]


def measure_all(objective):
    with objective.measuring():  # as a Monitor does, so that one probe's leftovers would reach the next
        return {name: value for probe in all_probes() for name, value in probe(objective).items()}


@pytest.fixture
def stateful(small_network):
    def stateful():
        torch.manual_seed(0)
        return small_network("relaxed_group", norm="batch", dropout=0.3)

    return stateful


@pytest.fixture
def batches():
    return [tuple(torch.randn(2, 3, 2, 7, 7)) for _ in range(2)]


def test_training_is_bit_identical(stateful, batches, mse):
    def train(measured):
        model = stateful()
        optimizer = torch.optim.Adam(model.parameters())
        monitor = Monitor(Objective(model, mse, batches), measured, every_n_steps=9)
        for step in range(2):
            loss = mse(model, batches[step])
            assert not any(name.startswith("failed") for name in monitor.step(step))
            loss.backward()
            optimizer.step()
        assert not any(
            {"forward", "dense_filter"} & vars(m).keys() or m._forward_pre_hooks for m in model.modules()
        )
        return [*model.state_dict().values(), *(p.grad for p in model.parameters()), torch.get_rng_state()]

    assert all(map(torch.equal, train(all_probes()), train([lambda objective: {}])))


def test_the_callers_grad_mode_and_autocast_change_nothing(stateful, batches, mse):
    objective = Objective(stateful(), mse, batches)
    expected = measure_all(objective)
    assert expected["equivariance/error_relative"] < 1e-6  # so dropout was off
    with torch.no_grad():
        assert measure_all(objective) == expected
    with torch.inference_mode(), torch.autocast("cpu"):
        assert measure_all(objective) == expected


def test_a_compiled_model_is_measured_as_itself_and_under_its_own_names(stateful, batches, mse):
    model = stateful()
    model.convolutions[0].mixing.data += 0.1 * torch.randn_like(model.convolutions[0].mixing)
    expected = measure_all(Objective(model, mse, batches))
    assert expected["equivariance/layers.conv1/error_relative"] > 0.01
    assert measure_all(Objective(torch.compile(model, backend="aot_eager"), mse, batches)) == expected


def test_the_bias_of_an_escnn_non_linearity_is_not_taken_for_a_filter(batches):
    escnn = import_escnn()
    space = escnn.gspaces.rot2dOnR2(8)
    vector = escnn.nn.FieldType(space, [space.irrep(1)])
    model = escnn.nn.SequentialModule(escnn.nn.R2Conv(vector, vector, 3), escnn.nn.NormNonLinearity(vector))
    assert model[1].log_bias.ndim > 2
    objective = Objective(model, lambda m, batch: m(vector(batch[0])).tensor.square().mean(), batches)
    assert probes.SymmetrySplit(curvature=False)(objective)["split/weight_share"] < 1e-12


def test_an_escnn_model_in_eval_mode_is_measured_by_its_own_types_and_current_weights(batches):
    escnn = import_escnn()
    space = escnn.gspaces.rot2dOnR2(8)
    vector, regular = (escnn.nn.FieldType(space, [kind]) for kind in (space.irrep(1), space.regular_repr))
    model = escnn.nn.SequentialModule(
        escnn.nn.R2Conv(vector, regular, 3, padding=1),
        escnn.nn.InnerBatchNorm(regular),
        escnn.nn.ELU(regular),
        escnn.nn.FieldDropout(regular, 0.3),
        escnn.nn.R2ConvTransposed(regular, vector, 3, padding=1, bias=False),
    ).eval()
    model[0].weights.data *= 2  # which the filter that eval() stored knows nothing of
    state = {name: value.clone() for name, value in model.state_dict().items()}

    def loss_fn(model, batch):
        return (model(vector(batch[0])).tensor - batch[1]).square().mean()

    objective = Objective(model, loss_fn, batches, mode="eval")
    found = measure_all(objective)
    found |= probes.Equivariance(group="c4", name="c4", layers=True)(objective)
    found |= probes.FilterSpectrum(k=1, tol=1e-4)(objective)
    assert not any(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert max(value for name, value in found.items() if name.endswith("c4_relative")) < 1e-6
    assert found["split/weight_share"] < 1e-12
    assert found["equivariance/lie_finite_difference"] == 0

    first, second = nn.Conv2d(2, 8, 3, padding=1), nn.ConvTranspose2d(8, 2, 3, padding=1, bias=False)
    first.weight.data, first.bias.data = (part.detach() for part in model[0].expand_parameters())
    second.weight.data = model[4].expand_parameters()[0].detach().contiguous()
    plain = nn.Sequential(first, nn.BatchNorm2d(8), nn.ELU(), second)
    twin = Objective(plain, lambda m, batch: (m(batch[0]) - batch[1]).square().mean(), batches, mode="eval")
    expected = probes.HessianSpectrum(k=1, tol=1e-4)(twin.restricted(["0.weight", "3.weight"]))
    expected |= probes.LieDerivative(vector, vector, motions=["rotation"])(twin)
    assert probes.LossLandscape(points=3)(objective) == pytest.approx(
        probes.LossLandscape(points=3)(twin), rel=1e-4
    )
    assert found["filter/eig_1"] == pytest.approx(expected["hessian/eig_1"], rel=1e-4)
    assert found["equivariance/lie"] == pytest.approx(expected["equivariance/lie"], rel=1e-4)
