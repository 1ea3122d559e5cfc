import pytest
import torch

from equidyn import MeasurementError
from equidyn.linalg import spectral_density


def smoothed(values, density):
    return (
        torch.distributions.Normal(values.double(), density.width)
        .log_prob(density.grid[:, None])
        .exp()
        .mean(1)
    )


def test_the_density_is_the_smoothed_spectrum_within_its_standard_errors(diagonal):
    values = torch.cat([torch.randn(3000) * 0.3, 2 + 6 * torch.rand(900), torch.full((100,), -3.0)])
    density = spectral_density(diagonal(values), steps=40, vectors=16, points=40)
    truth = smoothed(values, density)
    assert density.converged
    assert density.values.sum() * density.width == pytest.approx(1, abs=1e-4)
    assert (density.values - truth).abs().sum() * density.width < 0.02
    scores = ((density.values - truth) / density.stderrs)[truth > 1e-3]
    assert 0.5 < scores.square().mean().sqrt() < 1.6


def test_too_few_steps_are_marked(diagonal):
    assert not spectral_density(diagonal(torch.rand(1000)), steps=8).converged


@pytest.mark.parametrize("value", [0.0, 2.0, 1e-25])
def test_a_single_eigenvalue_takes_one_product_a_vector(diagonal, value):
    operator = diagonal(torch.full((50,), value))
    density = spectral_density(operator)
    torch.testing.assert_close(density.values, smoothed(operator.values, density), rtol=0.1, atol=1e-9)
    assert density.matvecs == operator.products == 4


def test_an_operator_of_low_rank_has_the_rest_of_its_mass_at_zero(with_spectrum):
    density = spectral_density(with_spectrum([4, 2, 1e-4, *[0] * 297]).float())
    assert density.converged
    assert density.values[density.grid < 1].sum() * density.width == pytest.approx(298 / 300, abs=0.01)


def test_an_operator_that_is_not_symmetric_is_refused():
    with pytest.raises(MeasurementError, match="not symmetric"):
        spectral_density(torch.randn(30, 30))
