"""Losses that call autograd, and complex weights, measure as their plain real twins do in every probe."""

import pytest
import torch
from torch import nn

from equidyn import MeasurementError, Objective, probes

pytestmark = pytest.mark.filterwarnings("error:The check of autograd")


def measure_all(model, loss_fn, batches):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    objective = Objective(model, loss_fn, batches, optimizer=optimizer)
    gradients = iter(objective.loss_and_gradient()[1].split([p.nbytes // 8 for p in model.parameters()]))
    for parameter in model.parameters():
        parameter.grad = next(gradients).clone().view(parameter.dtype).view(parameter.shape)
    optimizer.step()
    chosen = [
        probes.HessianSpectrum(k=1, tol=1e-8, gradient_share=True, layers=True),
        probes.HessianSpectrum(k=1, tol=1e-8, matrix="gauss_newton"),
        probes.HessianTrace(matvecs=4),
        probes.SpectralDensity(steps=3, vectors=2, points=10),
        probes.BatchSpectra(k=1, tol=1e-8),
        probes.Stability(tol=1e-8),
        probes.Sharpness(directions=1, ascent_steps=2),
        probes.BatchSharpness(),
        probes.LossLandscape(points=2),
        probes.LayerNorms(),
        probes.GradientNoise(),
        probes.HessianNoise(),
        probes.NoiseSpectrum(k=1),
    ]
    return {name: value for probe in chosen for name, value in probe(objective).items()}


class Potential(nn.Module):
    """Gives the slope of an energy, found in one of four ways."""

    def __init__(self, way):
        super().__init__()
        torch.manual_seed(1)
        self.way, self.layer = way, nn.Linear(2, 3, dtype=torch.float64)

    def energy(self, x):
        return self.layer(x).sin().sum()

    def forward(self, x):
        if self.way == "by hand":
            return self.layer(x).cos() @ self.layer.weight
        if self.way == "torch.func":
            return torch.func.grad(self.energy)(x)
        if self.way == "backward":
            self.energy(x).backward(create_graph=True)
            return x.grad
        return torch.autograd.grad(self.energy(x), x, create_graph=True)[0]


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("way", ["autograd.grad", "torch.func", "backward"])
def test_a_model_that_differentiates_its_marked_input_measures_as_its_closed_form(way, mse):
    batches = [(x.clone().requires_grad_(), x.sin()) for x in torch.randn(3, 4, 2, dtype=torch.float64)]
    model = Potential(way)
    Objective(model, mse, batches).loss()
    assert model.layer.weight.grad is batches[0][0].grad is None
    assert measure_all(model, mse, batches) == pytest.approx(measure_all(Potential("by hand"), mse, batches))


def test_forces_without_a_graph_are_refused():
    def loss_fn(model, x):
        energy = model.energy(x.requires_grad_())
        return energy + torch.autograd.grad(energy, x, retain_graph=True)[0].square().mean()

    with pytest.raises(MeasurementError, match="create_graph=False"):
        Objective(Potential(None), loss_fn, [torch.randn(4, 2, dtype=torch.float64)]).loss_and_gradient()


class Fourier(nn.Module):
    """A parameter of odd length comes first, so the pairs start at an odd place in a flat vector."""

    def __init__(self, is_complex, ending):
        super().__init__()
        torch.manual_seed(1)
        pairs, self.ending = torch.randn(2, 3, 2, dtype=torch.float64), ending
        self.gain = nn.Parameter(torch.ones(1, dtype=torch.float64))
        self.modes = nn.Parameter(torch.view_as_complex(pairs) if is_complex else pairs)

    def forward(self, x):
        modes = self.modes if self.modes.is_complex() else torch.view_as_complex(self.modes)
        return self.ending(torch.fft.rfft(self.gain * x) * modes.conj())


@pytest.mark.parametrize("ending", [lambda z: torch.fft.irfft(z).tanh(), lambda z: z * z])
def test_complex_weights_measure_as_pairs_of_reals(ending):
    batches = list(torch.randn(3, 4, 2, 4, dtype=torch.float64))

    def loss_fn(model, x):
        return (model(x) - 1).abs().square().mean()

    as_complex, as_pairs = (measure_all(Fourier(kind, ending), loss_fn, batches) for kind in (True, False))
    assert as_complex == pytest.approx(as_pairs)


def test_a_lazy_layer_is_never_initialised_by_a_measurement(mse):
    model = nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(1))
    with pytest.raises(MeasurementError, match="lazy layer '1'"):
        Objective(model, mse, [(torch.ones(1, 2), torch.ones(1, 1))]).loss()
    assert model[1].has_uninitialized_params()


def test_an_unused_lazy_layer_is_left_out(mse):
    model, batches = nn.Linear(2, 1), [(torch.randn(3, 2), torch.ones(3, 1))]
    expected = probes.HessianSpectrum(k=1)(Objective(model, mse, batches))
    model.spare = nn.LazyBatchNorm1d()
    assert probes.HessianSpectrum(k=1)(Objective(model, mse, batches)) == expected
