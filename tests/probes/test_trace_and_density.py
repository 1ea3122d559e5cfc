import statistics

import pytest
import torch

from equidyn import Objective, probes
from equidyn.probes.uncertainty import student_quantile


def test_traces_and_their_error_over_data_match_dense_hessians(mlp, mse, examples, split, flat_loss):
    batches = split(examples, 6)
    diagonals = torch.stack(
        [torch.autograd.functional.hessian(*flat_loss(mlp, mse, b)).diag() for b in batches]
    )
    metrics = probes.HessianTrace(layers=True)(Objective(mlp, mse, batches))
    for area, block in {"hessian": slice(None), "hessian/0": slice(20), "hessian/2": slice(20, None)}.items():
        traces = diagonals[:, block].sum(1)
        assert metrics[f"{area}/trace"] == pytest.approx(traces.mean().item())
        assert metrics[f"{area}/trace_stderr"] == pytest.approx(
            traces.std().item() / 2 * student_quantile(3) / 2
        )
        assert metrics[f"{area}/trace_solver_stderr"] == 0


def test_the_error_over_data_leaves_out_the_noise_of_the_random_vectors():
    model, batches = torch.nn.Linear(60, 1, bias=False), [torch.randn(2, 60) * s for s in (0.9, 1, 1.1, 1.2)]
    objective = Objective(model, lambda m, x: m(x).square().mean(), batches)
    traces = torch.stack([batch.square().sum() for batch in batches])
    draws = [probes.HessianTrace(15, seed)(objective) for seed in range(25)]

    def claimed(suffix):
        return statistics.fmean(draw[f"hessian/trace{suffix}"] ** 2 for draw in draws) ** 0.5

    assert claimed("_data_stderr") == pytest.approx(
        traces.std().item() / 2 * student_quantile(3) / 2, rel=0.2
    )
    assert claimed("_stderr") ** 2 == pytest.approx(
        claimed("_data_stderr") ** 2 + claimed("_solver_stderr") ** 2
    )


def test_the_density_matches_the_dense_hessians(mlp, mse, examples, flat_loss):
    values = torch.linalg.eigvalsh(torch.autograd.functional.hessian(*flat_loss(mlp, mse, examples)))
    found = probes.SpectralDensity(steps=16, vectors=20, points=16)(Objective(mlp, mse, [examples]))
    metrics = {name.removeprefix("hessian_density/"): value for name, value in found.items()}
    grid = torch.linspace(metrics["low"], metrics["high"], 16)
    truth = torch.distributions.Normal(values, metrics["width"]).log_prob(grid[:, None]).exp().mean(1)
    for i, expected in enumerate(truth.tolist()):
        assert abs(metrics[f"value_{i}"] - expected) < 3 * metrics[f"value_{i}_stderr"] < 0.3 * truth.max()
    assert metrics["converged"] == 1
