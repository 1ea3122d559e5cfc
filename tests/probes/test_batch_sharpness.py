import statistics

import pytest
import torch
from torch import nn

from equidyn import InputError, Objective, probes
from equidyn.probes.uncertainty import student_quantile


def test_under_accumulation_it_is_taken_at_the_optimisers_batch(mlp, mse, examples, split, flat_loss):
    values = []
    for batch in split(examples, 6):
        loss, point = flat_loss(mlp, mse, batch)
        gradient, dense = torch.func.grad(loss)(point), torch.autograd.functional.hessian(loss, point)
        values.append((gradient @ dense @ gradient / (gradient @ gradient)).item())
    expected = {
        "sharpness/batch": statistics.fmean(values),
        "sharpness/batch_stderr": statistics.stdev(values) / 2 * student_quantile(3) / 2,
        "sharpness/batch_size": 6,
    }
    pieces = [*split(examples, 2), split(examples, 2)[0]]  # the last fills no step
    for metrics in (
        probes.BatchSharpness()(Objective(mlp, mse, split(examples, 6))),
        probes.BatchSharpness()(Objective(mlp, mse, pieces, accumulate=3)),
        probes.BatchSharpness(batch_size=6)(Objective(mlp, mse, pieces)),
    ):
        assert metrics == pytest.approx(expected, rel=1e-11)


@pytest.mark.parametrize(("sizes", "accumulate"), [([11, 11, 2], 1), ([7, 7, 7, 3], 2)])
def test_a_short_last_batch_is_no_minibatch_and_fills_none(mlp, mse, examples, split, sizes, accumulate):
    batches, probe = split(examples, sizes), probes.BatchSharpness()
    expected = probe(Objective(mlp, mse, batches[:2], accumulate=accumulate))
    assert probe(Objective(mlp, mse, batches, accumulate=accumulate)) == pytest.approx(expected, abs=1e-12)


def test_a_zero_gradient_has_no_direction():
    objective = Objective(nn.Linear(1, 1, bias=False), lambda m, x: m(x).square().mean(), [torch.zeros(2, 1)])
    assert probes.BatchSharpness()(objective)["sharpness/batch"] is None


def test_a_set_that_cannot_make_the_optimisers_batch_is_refused(mlp, mse, examples, split):
    with pytest.raises(InputError, match="at least 5"):
        probes.BatchSharpness()(Objective(mlp, mse, split(examples, 6), accumulate=5))
    with pytest.raises(InputError, match="divides it"):
        probes.BatchSharpness(batch_size=9)(Objective(mlp, mse, split(examples, 6)))
