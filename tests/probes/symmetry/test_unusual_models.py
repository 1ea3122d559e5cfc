"""Models that call autograd, batches that are objects, and complex weights."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from equidyn import FieldType, InputError, Objective, equivariance_error, probes

TYPES = {"conv": ("vector", "regular")}


class Force(nn.Module):
    """The gradient of an energy by the input: by autograd in one of its usual forms, or written out."""

    def __init__(self, how):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.how = nn.Conv2d(2, 4, 3, padding=1).double(), how

    def forward(self, x):
        if self.how == "by hand":
            return nn.functional.conv_transpose2d(self.conv(x).cos(), self.conv.weight, padding=1)
        if self.how == "marks its input":
            x = x.requires_grad_()
        return torch.autograd.grad(self.conv(x).sin().sum(), x, create_graph=True)[0]


def force_loss(model, x):
    return (model(x.requires_grad_()) - x.detach()).square().mean()


@pytest.mark.parametrize("how", ["marks its input", "leaves that to the loss"])
@pytest.mark.parametrize(
    "probe",
    [
        probes.Equivariance("vector", "vector", layers=TYPES),
        probes.RotationEquivariance("vector", "vector", angles=1),
        probes.LieDerivative("vector", "vector", motions=["rotation"]),
        probes.NonEquivariantLoss("vector", "vector"),
    ],
    ids=type,
)
def test_a_force_by_autograd_measures_as_its_formula_does(probe, how):
    batches = list(torch.randn(2, 2, 2, 6, 6, dtype=torch.float64))
    found, expected = (probe(Objective(Force(way), force_loss, batches)) for way in (how, "by hand"))
    assert found == pytest.approx(expected, rel=1e-7, abs=1e-12)


def test_the_public_check_takes_a_force_by_autograd():
    x = torch.randn(2, 2, 5, 5, dtype=torch.float64)
    found, expected = (
        equivariance_error(Force(how), x, "vector", "vector") for how in ("autograd", "by hand")
    )
    assert found.absolute == pytest.approx(expected.absolute)


def test_a_force_by_autograd_has_its_dense_spectrum_in_filter_coordinates():
    model, x = Force("marks its input"), torch.randn(2, 2, 4, 4, dtype=torch.float64)

    def by_filter(weight):
        hidden = nn.functional.conv2d(x, weight, model.conv.bias, padding=1).cos()
        return (nn.functional.conv_transpose2d(hidden, weight, padding=1) - x).square().mean()

    weight = model.conv.weight.detach()
    top = torch.linalg.eigvalsh(torch.autograd.functional.hessian(by_filter, weight).view(72, 72))[-1].item()
    objective = Objective(model, force_loss, [x])
    assert probes.FilterSpectrum(k=1, tol=1e-6)(objective)["filter/eig_1"] == pytest.approx(top, rel=1e-6)
    split = probes.SymmetrySplit(k=1, tol=1e-4, types=TYPES)(objective)
    assert top / 2 < max(split["split/equivariant_max"], split["split/breaking_max"]) <= top


def test_a_residual_of_a_pde_differentiates_the_averaged_predictor():
    net, points = (
        nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)).double(),
        torch.randn(6, 2).double(),
    )

    def eikonal(u, p):
        slope = torch.autograd.grad(u(p.requires_grad_()).sum(), p, create_graph=True)[0]
        return (slope.norm(dim=1) - 1).square().mean()

    def averaged(p):
        quarter = torch.stack([-p[:, 1], p[:, 0]], 1)
        return (net(p) + net(quarter) + net(-p) + net(-quarter)) / 4

    probe = probes.NonEquivariantLoss(FieldType("c4", ["vector"]), "invariant")
    found = probe(Objective(net, eikonal, [points]))["equivariance/averaged_loss"]
    assert found == pytest.approx(eikonal(averaged, points.clone()).item(), rel=1e-12)


@dataclass
class Sample:
    field: torch.Tensor
    gain: torch.Tensor


class Consuming(nn.Conv2d):
    """Changes what it is given."""

    def forward(self, x, sample=None):
        if sample is None:
            return super().forward(x.mul_(2)) * 3
        sample.gain = sample.gain * 3
        return super().forward(x.mul_(2)) * sample.gain.view(-1, 1, 1, 1)


def test_a_dataclass_that_is_changed_measures_as_a_tensor_does():
    model, fields = Consuming(2, 2, 3, padding=1).double(), torch.randn(2, 2, 2, 6, 6).double()
    samples = [Sample(x.clone(), torch.ones(2).double()) for x in fields]
    objects = Objective(model, lambda model, s: model(s.field, s).square().mean(), samples)
    tensors = Objective(model, lambda model, x: model(x).square().mean(), list(fields))

    def take(sample):
        field, sample.field = sample.field, None
        return field

    for kind in (probes.Equivariance, probes.RotationEquivariance, probes.LieDerivative):
        assert kind("vector", "vector", take)(objects) == kind("vector", "vector")(tensors)
    for make in (lambda: probes.NonEquivariantLoss("vector", "vector"), lambda: probes.FilterSpectrum(k=1)):
        assert make()(objects) == pytest.approx(make()(tensors))


def test_a_complex_output_counts_both_its_parts(measure):
    conv, x = nn.Conv2d(1, 1, 3, padding=1, dtype=torch.complex128), torch.randn(3, 1, 7, 7).double()

    def as_complex(x):
        return conv(x + 0j)

    def as_pairs(x):
        return torch.cat([as_complex(x).real, as_complex(x).imag], 1)

    for kind in (probes.Equivariance, probes.RotationEquivariance, probes.LieDerivative):
        found, expected = (measure(kind("scalar", "scalar"), f, x) for f in (as_complex, as_pairs))
        assert found == pytest.approx(expected, rel=1e-9)


def test_a_complex_filter_has_the_spectrum_of_its_pairs_of_reals_and_no_split():
    model = nn.Sequential(nn.Conv2d(1, 1, 3, dtype=torch.complex128))
    x = torch.randn(3, 1, 5, 5, dtype=torch.complex128)

    def by_pairs(pairs):
        y = nn.functional.conv2d(x, torch.view_as_complex(pairs), model[0].bias)
        return y.abs().pow(4).mean()

    dense = torch.autograd.functional.hessian(by_pairs, torch.view_as_real(model[0].weight.detach()))
    objective = Objective(model, lambda model, x: model(x).abs().pow(4).mean(), [x])
    top = torch.linalg.eigvalsh(dense.view(18, 18))[-1].item()
    assert probes.FilterSpectrum(k=1, tol=1e-6)(objective)["filter/eig_1"] == pytest.approx(top, rel=1e-6)
    with pytest.raises(InputError, match="'0' has a complex filter"):
        probes.SymmetrySplit(types={"0": ("scalar", "scalar")})(objective)
