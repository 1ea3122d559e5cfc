import pytest
import torch

from equidyn import MeasurementError
from equidyn.linalg import estimate_trace

BLOCKS = [slice(None), slice(0, 7), slice(7, None)]


def block_traces(matrix):
    return torch.stack([matrix.diag()[block].sum() for block in BLOCKS])


@pytest.mark.parametrize("spectrum", [[3, 3, 3, -1] * 5, [0] * 20, list(range(48))])
def test_a_small_operator_gets_its_exact_trace(with_spectrum, spectrum):
    matrix = with_spectrum(spectrum)
    trace = estimate_trace(matrix, blocks=BLOCKS)
    torch.testing.assert_close(trace.values, block_traces(matrix))
    assert trace.matvecs == len(spectrum)
    assert not trace.stderrs.any()


def test_standard_errors_cover_the_truth_and_beat_plain_random_signs(with_spectrum):
    matrix = with_spectrum([100, 50, 50, 20, -30, *torch.linspace(-0.5, 1, 95)])
    draws = [estimate_trace(matrix, blocks=BLOCKS, seed=seed) for seed in range(60)]
    errors = torch.stack([draw.values for draw in draws]) - block_traces(matrix)
    scores = errors / torch.stack([draw.stderrs for draw in draws])
    # Student's t with 31 degrees of freedom; the limits are three standard errors of 60 draws.
    assert scores.mean(0).abs().max() < 0.4
    assert (scores.abs() < 1).double().mean(0).tolist() == pytest.approx([0.67] * 3, abs=0.18)
    assert (scores.abs() < 2).double().mean(0).min() > 0.85
    hutchinson = (2 * (matrix - matrix.diag().diag()).square().sum() / 48).sqrt()
    assert errors[:, 0].std() < hutchinson / 5
    torch.testing.assert_close(draws[0].values[0], draws[0].values[1:].sum())


def test_it_takes_the_products_that_it_says(diagonal):
    operator = diagonal(torch.rand(500))
    assert estimate_trace(operator, 20).matvecs == operator.products == 20
    with pytest.raises(MeasurementError, match="not finite"):
        estimate_trace(diagonal(torch.full((500,), torch.inf)))
