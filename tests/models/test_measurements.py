"""The probes against dense float64 oracles, on a tiny instance of each model."""

import itertools
import statistics

import pytest
import torch

from equidyn import Objective, ops, probes


def deform_conv2d_by_hats(x, offset, weight, bias, padding):
    """Deformable convolution with no kernel of ours: a linear sample is a sum of hat functions."""
    rows, columns = (torch.arange(n, dtype=x.dtype) for n in x.shape[2:])
    out = 0 if bias is None else bias.view(-1, 1, 1)
    for tap, (i, j) in enumerate(itertools.product(range(3), repeat=2)):
        at_y = rows[:, None] + i - padding + offset[:, 2 * tap]
        at_x = columns + j - padding + offset[:, 2 * tap + 1]
        hat_y, hat_x = (
            (1 - (at[..., None] - axis).abs()).relu() for at, axis in ((at_y, rows), (at_x, columns))
        )
        out = out + torch.einsum(
            "nhwy,nhwx,nyxo->nohw", hat_y, hat_x, x.permute(0, 2, 3, 1) @ weight[:, :, i, j].T
        )
    return out


@pytest.fixture
def model(network, model_name):
    model = network(f"model={model_name}", "model.match=width", "model.width=4", "model.depth=2").double()
    for parameter in model.parameters():  # off the sampler's kinks, and off the strict subspace
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


@pytest.fixture
def frames():
    return torch.randn(4, 2, 4, 4, dtype=torch.float64), torch.randn(4, 2, 4, 4, dtype=torch.float64)


def test_the_top_five_eigenvalues_match_the_dense_hessian(model, frames, mse, split, flat_loss, monkeypatch):
    metrics = probes.HessianSpectrum(k=5, tol=1e-6)(Objective(model, mse, split(frames, [3, 1])))
    monkeypatch.setattr(ops, "deform_conv2d", deform_conv2d_by_hats)
    dense = torch.autograd.functional.hessian(*flat_loss(model, mse, frames), vectorize=True)
    expected = torch.linalg.eigvalsh(dense).flip(0)[:5].tolist()
    assert metrics["hessian/converged"] == 1
    assert [metrics[f"hessian/eig_{i}"] for i in range(1, 6)] == pytest.approx(expected, rel=0, abs=1e-8)


def test_the_noise_terms_match_per_example_gradients(model, frames, mse, split, flat_loss, monkeypatch):
    singly = probes.GradientNoise()(Objective(model, mse, split(frames, 1)))
    pairings = [[part[order] for part in frames] for order in ([0, 1, 2, 3], [0, 2, 1, 3], [0, 3, 1, 2])]
    in_pairs = [probes.GradientNoise()(Objective(model, mse, split(pairing, 2))) for pairing in pairings]

    monkeypatch.setattr(ops, "deform_conv2d", deform_conv2d_by_hats)
    gradients = torch.stack(
        [torch.autograd.functional.jacobian(*flat_loss(model, mse, one)) for one in split(frames, 1)]
    )
    gram = gradients @ gradients.T
    expected = {"noise/trace": gradients.var(0).sum(), "noise/grad_sq": (gram.sum() - gram.trace()) / 12}
    for name, value in expected.items():
        assert singly[name] == pytest.approx(value.item(), rel=1e-10)
        assert statistics.fmean(draw[name] for draw in in_pairs) == pytest.approx(value.item(), rel=1e-10)
