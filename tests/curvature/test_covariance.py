import pytest
import torch

from equidyn import GradientCovariance, InputError, Objective, probes


def test_single_examples_give_the_sample_covariance(mlp, mse, examples, split, flat_loss):
    batches = split(examples, 1)
    gradients = torch.stack(
        [torch.func.grad(loss)(w) for loss, w in (flat_loss(mlp, mse, b) for b in batches)]
    )
    for cache_bytes in (0, 1000, 2**20):
        covariance = GradientCovariance(Objective(mlp, mse, batches, cache_bytes=cache_bytes))
        torch.testing.assert_close(covariance @ torch.eye(32), gradients.T.cov(), rtol=0, atol=1e-13)


@pytest.mark.parametrize("weight_fn", [None, lambda batch: batch[0].abs().sum()])
def test_its_trace_is_the_noise_trace(mlp, mse, examples, split, weight_fn):
    objective = Objective(mlp, mse, split(examples, [10, 7, 4, 3]), weight_fn=weight_fn)
    trace = (GradientCovariance(objective) @ torch.eye(32)).trace().item()
    assert trace == pytest.approx(probes.GradientNoise()(objective)["noise/trace"], rel=1e-12)


def test_one_batch_is_refused(mlp, mse, examples):
    with pytest.raises(InputError, match="Split the measuring set"):
        GradientCovariance(Objective(mlp, mse, [examples]))
