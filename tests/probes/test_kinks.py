import warnings

import pytest
import torch
from torch.nn import functional

from equidyn import Objective, probes


def measure(loss_fn):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
    probes.HessianSpectrum(k=1)(Objective(model, loss_fn, [torch.randn(9, 3)]))


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda m, x: functional.l1_loss(m(x), x[:, :2]),
        lambda m, x: torch.stack([m(x).abs().sum(), m(-x).square().sum()]).sum() * 0.5 / len(x),
        lambda m, x: torch.linalg.vector_norm(m(x), 1, dim=1).mean(),
        lambda m, x: (1 - m(x)).clamp(min=0).mean(),
    ],
)
def test_a_loss_with_kinks_is_warned_about(loss_fn):
    with pytest.warns(UserWarning, match="loss has kinks"):
        measure(loss_fn)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda m, x: functional.smooth_l1_loss(m(x), x[:, :2]),
        lambda m, x: functional.cross_entropy(m(x), x[:, 0].gt(0).long()),
        lambda m, x: m(x).abs().square().mean(),
        lambda m, x: m(x).square().mean() + 0.1 * m[0].weight.diff().abs().mean(),
    ],
)
def test_a_smooth_loss_is_not_even_with_relus_or_an_l1_penalty(loss_fn):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        measure(loss_fn)
