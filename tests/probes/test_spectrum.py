import statistics

import pytest
import torch

from equidyn import Objective, probes


def test_both_ends_match_the_dense_hessian(mlp, mse, examples, split, flat_loss):
    dense = torch.linalg.eigvalsh(torch.autograd.functional.hessian(*flat_loss(mlp, mse, examples)))
    metrics = probes.HessianSpectrum(k=3, tol=1e-8, bottom=True)(Objective(mlp, mse, split(examples, 5)))
    assert [metrics[f"hessian/eig_{i}"] for i in (3, 2, 1)] == pytest.approx(dense[-3:].tolist(), rel=1e-9)
    assert metrics["hessian/eig_min"] == pytest.approx(dense[0].item(), rel=1e-9)
    assert metrics["hessian/converged"] == metrics["hessian/eig_min_converged"] == 1


def test_a_solve_that_ran_out_of_products_is_marked(mlp, mse, examples):
    metrics = probes.HessianSpectrum(k=2, max_matvecs=2)(Objective(mlp, mse, [examples]))
    assert metrics["hessian/converged"] == 0
    assert metrics["hessian/eig_1_residual"] > 0.01 * abs(metrics["hessian/eig_1"])
    assert metrics["hessian/eig_1_stderr"] is None


def test_the_standard_error_is_the_spread_over_measuring_sets():
    model, scales = torch.nn.Linear(2, 1, bias=False), torch.tensor([3.0, 1.0])
    draws = [
        probes.HessianSpectrum(k=1)(
            Objective(
                model, lambda m, x: m(x).square().mean(), (torch.randn(60, 2) * scales).split([5, 10, 15, 30])
            )
        )
        for _ in range(200)
    ]
    claimed = statistics.fmean(draw["hessian/eig_1_stderr"] ** 2 for draw in draws) ** 0.5
    assert claimed == pytest.approx(18 * (2 / 60) ** 0.5, rel=0.12)  # the top eigenvalue is 2 mean(x^2)
