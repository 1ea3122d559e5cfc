import statistics

import pytest
import torch
from torch import nn

from equidyn import GradientCovariance, InputError, Objective, probes
from equidyn.probes.uncertainty import sqrt_stderr


def objective_of(batches, **options):
    """An example's gradient is the example."""
    model = nn.Linear(batches[0].shape[1], 1, bias=False).double()
    return Objective(model, lambda model, x: model(x).mean(), batches, **options)


@pytest.mark.parametrize("cache_bytes", [0, 600, 2**20])
def test_the_eigenvalues_are_those_of_the_dense_covariance(mlp, mse, examples, split, cache_bytes):
    objective = Objective(mlp, mse, split(examples, [6, 5, 4, 4, 3, 2]), cache_bytes=cache_bytes)
    expected = torch.linalg.eigvalsh(GradientCovariance(objective) @ torch.eye(32)).flip(0)[:5]
    metrics = probes.NoiseSpectrum(k=5)(objective)
    assert [metrics[f"noise/eig_{i}"] for i in range(1, 6)] == pytest.approx(expected.tolist(), rel=1e-9)
    assert metrics["noise/eig_5_held_out"] is None  # five batches span four directions


def test_held_out_values_are_cross_validation_done_by_hand():
    x, values = torch.randn(6, 4, dtype=torch.float64), []
    for i in range(6):
        rest = torch.cat([x[:i], x[i + 1 :]])
        direction = torch.linalg.eigh(rest.T.cov())[1][:, -2]
        values.append(((x[i] - rest.mean(0)) @ direction).item() ** 2 / (1 + 1 / 5))
    metrics = probes.NoiseSpectrum(k=2)(objective_of(x.split(1)))
    assert metrics["noise/eig_2_held_out"] == pytest.approx(statistics.fmean(values))
    without = [objective_of(x.split(1)).on_batches(set(range(6)) - {i}) for i in range(6)]
    left_out = [probes.NoiseSpectrum(k=2)(view)["noise/eig_2_held_out"] for view in without]
    assert metrics["noise/eig_2_held_out_stderr"] == pytest.approx(
        sqrt_stderr(statistics.fmean(values), (5 * statistics.pvariance(left_out)) ** 0.5, 5)
    )


def test_the_truth_lies_between_the_two_estimates():
    spread = torch.ones(200, dtype=torch.float64).index_fill(0, torch.tensor(0), 4)
    draws = [
        probes.NoiseSpectrum(k=1)(objective_of((spread * torch.randn(32, 200)).split(2))) for _ in range(30)
    ]
    above, below = (statistics.fmean(d[f"noise/eig_1{end}"] for d in draws) for end in ("", "_held_out"))
    assert below < 0.8 * 16 < 1.2 * 16 < above


def test_directions_beyond_the_rank_have_no_variance():
    x = torch.randn(9, 1, dtype=torch.float64) * torch.randn(8, dtype=torch.float64)
    metrics = probes.NoiseSpectrum(k=8)(objective_of(x.split(1)))
    assert [metrics["noise/eig_2"], metrics["noise/eig_3_held_out"]] == [0, 0]


def test_more_eigenvalues_than_can_be_had_are_refused():
    with pytest.raises(InputError, match="at most 2 eigenvalues"):
        probes.NoiseSpectrum(k=3)(objective_of(torch.ones(3, 5).split(1)))
    with pytest.raises(InputError, match="for 2 parameters"):
        probes.NoiseSpectrum(k=3)(objective_of(torch.ones(9, 2).split(1)))
