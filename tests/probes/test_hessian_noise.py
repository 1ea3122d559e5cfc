import itertools
import statistics

import pytest
import torch
from torch import nn

from equidyn import InputError, Objective, probes
from equidyn.probes.noise import _estimates
from equidyn.probes.uncertainty import degrees_of_freedom, log_stderr, sqrt_stderr

TERMS = ("noise/hessian_grad_sq", "noise/hessian_trace")


def regression(batches, **options):
    """At zero weights, an example (x, y) has the gradient -y x and the Hessian x x^T."""
    model = nn.ParameterList([torch.zeros(batches[0].shape[1] - 1, dtype=torch.float64)])
    return Objective(model, lambda m, b: (b[:, 1:] @ m[0] - b[:, 0]).square().mean() / 2, batches, **options)


def table_of(groups):
    gradients = torch.stack([-(group[:, :1] * group[:, 1:]).mean(0) for group in groups])
    return torch.stack(
        [(group[:, 1:] @ gradients.T).T @ (group[:, 1:] @ gradients.T) / len(group) for group in groups]
    )


def estimate(groups, population):
    sizes = [len(group) for group in groups]
    return _estimates(table_of(groups), [size / sum(sizes) for size in sizes], sizes, population)


def test_over_all_draws_the_terms_average_to_those_of_the_training_set():
    data = torch.randn(6, 3, dtype=torch.float64) + 0.3
    gradients, hessian = -data[:, :1] * data[:, 1:], data[:, 1:].T @ data[:, 1:] / 6
    truth = torch.stack(
        [gradients.mean(0) @ hessian @ gradients.mean(0), (hessian @ gradients.T.cov()).trace()]
    )
    orders = [list(order) for order in itertools.permutations(range(6), 4) if order[0] < order[1]]
    draws = [estimate(data[order].split([2, 1, 1]), 6)[0] for order in orders]
    torch.testing.assert_close(torch.stack(draws).mean(0), truth, rtol=1e-11, atol=0)

    draws = [estimate(data[list(order)].split(1), None)[0] for order in itertools.product(range(6), repeat=3)]
    torch.testing.assert_close(
        torch.stack(draws).mean(0), truth * truth.new_tensor([1, 5 / 6]), rtol=1e-11, atol=0
    )


def test_the_probe_deals_batches_into_groups_and_takes_the_jackknife():
    batches = (torch.randn(30, 4, dtype=torch.float64) + 1).split([2, 3] * 6)
    groups = [torch.cat(batches[i::5]) for i in range(5)]
    objective = regression(batches)
    metrics = probes.HessianNoise(groups=5)(objective)
    assert objective.passes == pytest.approx(30 * (2 + 2 * 5), abs=1)
    freedom = degrees_of_freedom([len(group) / 30 for group in groups])
    for i, (name, stated) in enumerate(zip(TERMS, (sqrt_stderr, log_stderr), strict=True)):
        left_out = [estimate(groups[:j] + groups[j + 1 :], None)[0][i].item() for j in range(5)]
        assert metrics[name] == pytest.approx(estimate(groups, None)[0][i].item())
        error = (4 * statistics.pvariance(left_out)) ** 0.5
        assert metrics[f"{name}_stderr"] == pytest.approx(stated(metrics[name], error, freedom))


def test_two_standard_errors_cover_the_truth():
    # With x ~ N(0, I) in 4 dimensions and y = x_1 + N(0, 1): H = I, ||G||^2 = 1, and tr Sigma = 9.
    covered = []
    for _ in range(300):
        data = torch.randn(2048, 5, dtype=torch.float64)
        data[:, 0] += data[:, 1]
        whole, left_out = estimate(data.chunk(8), None)
        (grad_sq, trace), errors = whole.tolist(), (7 * left_out.var(1, correction=0)).sqrt().tolist()
        stderrs = torch.tensor([sqrt_stderr(grad_sq, errors[0], 7), log_stderr(trace, errors[1], 7)])
        covered.append((whole - torch.tensor([1, 9])).abs() < 2 * stderrs)
    for share in torch.stack(covered).double().mean(0):
        assert 0.92 < share < 0.985


def test_negative_curvature_gives_no_scale():
    objective = regression((torch.randn(64, 3, dtype=torch.float64) + 2).split(8))
    convex = probes.HessianNoise()(objective)
    assert convex["noise/hessian_scale"] == pytest.approx(convex[TERMS[1]] / convex[TERMS[0]])
    concave = probes.HessianNoise()(objective.substituted(lambda m, b: -objective.loss_fn(m, b)))
    assert concave[TERMS[0]] == pytest.approx(-convex[TERMS[0]])
    assert (concave["noise/hessian_scale"], concave["noise/hessian_scale_lower_bound"]) == (None, None)


def test_two_batches_are_refused():
    with pytest.raises(InputError, match="Split the measuring set"):
        probes.HessianNoise()(regression(torch.ones(4, 2, dtype=torch.float64).split(2)))
