import itertools
import statistics

import pytest
import torch
from torch import nn

from equidyn import InputError, Objective, probes
from equidyn.probes.uncertainty import degrees_of_freedom, log_stderr, sqrt_stderr

noise = probes.GradientNoise()


def mean_output(model, x):
    """With a linear model, an example's gradient is the example."""
    return model(x).mean()


def noise_of(batches, **options):
    model = nn.Linear(batches[0].shape[1], 1, bias=False).double()
    return noise(Objective(model, mean_output, batches, **options))


def test_over_all_ways_to_batch_the_terms_average_to_the_per_example_ones():
    x = torch.randn(5, 3, dtype=torch.float64)
    draws = [noise_of(x[list(order)].split([2, 2, 1])) for order in itertools.permutations(range(5))]
    trace = x.var(0).sum().item()
    assert statistics.fmean(d["noise/trace"] for d in draws) == pytest.approx(trace, rel=1e-12)
    grad_sq = x.mean(0).square().sum().item() - trace / 5
    assert statistics.fmean(d["noise/grad_sq"] for d in draws) == pytest.approx(grad_sq, rel=1e-12)


def test_with_a_population_the_gradient_is_that_of_the_training_set():
    x = torch.randn(7, 3, dtype=torch.float64)
    draws = [noise_of(x[list(part)].split(1), population=7) for part in itertools.combinations(range(7), 4)]
    full = x.mean(0).square().sum().item()
    assert statistics.fmean(d["noise/grad_sq"] for d in draws) == pytest.approx(full, rel=1e-12)
    whole = noise_of(x.split(2), population=7)
    assert (whole["noise/grad_sq"], whole["noise/grad_sq_stderr"]) == (pytest.approx(full), 0)


@pytest.mark.parametrize("weight_fn", [None, lambda x: x.abs().sum()])
def test_standard_errors_are_the_jackknife_done_by_hand(weight_fn):
    batches = list(torch.randn(15, 4, dtype=torch.float64).add(1).split([1, 2, 3, 4, 5]))
    metrics = noise_of(batches, weight_fn=weight_fn)
    weights = [float(len(batch) if weight_fn is None else weight_fn(batch)) for batch in batches]
    freedom = degrees_of_freedom([weight / sum(weights) for weight in weights])
    for name, stated in (("noise/grad_sq", sqrt_stderr), ("noise/trace", log_stderr)):
        left_out = [noise_of(batches[:i] + batches[i + 1 :], weight_fn=weight_fn)[name] for i in range(5)]
        error = (4 * statistics.pvariance(left_out)) ** 0.5
        assert metrics[f"{name}_stderr"] == pytest.approx(stated(metrics[name], error, freedom))


def test_two_standard_errors_cover_the_truth_when_one_direction_carries_the_noise():
    spread = torch.tensor([4.0, 1, 1, 1], dtype=torch.float64)
    truth = {"noise/grad_sq": 64.0, "noise/trace": 19.0, "noise/scale": 19 / 64}
    draws = [noise_of((spread * torch.randn(32, 4) + 4).split(4)) for _ in range(600)]
    for name, value in truth.items():
        covered = statistics.fmean(abs(d[name] - value) < 2 * d[f"{name}_stderr"] for d in draws)
        assert 0.92 < covered < 0.98, name


def test_a_gradient_lost_in_noise_gives_a_bound_and_no_scale():
    x = torch.randn(32, 8, dtype=torch.float64)
    metrics = noise_of((x - x.mean(0)).split(4))
    assert metrics["noise/scale"] is None
    expected = metrics["noise/trace"] / (2 * metrics["noise/grad_sq_stderr"])
    assert metrics["noise/scale_lower_bound"] == pytest.approx(expected)


def test_gradients_beyond_the_cache_give_the_same_result():
    batches = torch.randn(12, 4, dtype=torch.float64).split(2)
    assert noise_of(batches, cache_bytes=70) == noise_of(batches)


def test_one_batch_is_refused():
    with pytest.raises(InputError, match="Split the measuring set"):
        noise_of([torch.ones(4, 2)])
