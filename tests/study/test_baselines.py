"""The stencils of experiments/baselines.py, on data that a known linear map made."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from equidyn.data import Splits


@pytest.fixture(scope="module")
def baselines(experiment):
    return experiment("baselines")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_smoke_stencil_finds_a_linear_flow_and_rolls_it_out(baselines):
    step = nn.Conv2d(2, 2, 5, padding=2, padding_mode="replicate", bias=False).requires_grad_(False)
    first = torch.randn(8, 2, 12, 12)
    targets = torch.stack([step(first), step(step(first))], 1)
    held_out = TensorDataset(first[6:], targets[6:])
    errors = baselines.smoke_errors(Splits(TensorDataset(first[:6], targets[:6, :1]), held_out, held_out))
    assert errors["stencil"] < 1e-6
    assert errors["persistence"] == pytest.approx((targets[6:] - first[6:, None]).square().mean().sqrt())


def test_the_turbulence_stencil_contains_trilinear_interpolation(baselines):
    coarse = torch.randn(24, 9, 4, 4, 4)
    fine = nn.functional.interpolate(coarse[:, 3:6], scale_factor=4, mode="trilinear")
    shifted = TensorDataset(coarse[20:], fine[20:] + 0.5)
    errors = baselines.turbulence_errors(Splits(TensorDataset(coarse[:20], fine[:20]), shifted, shifted))
    assert errors == pytest.approx({"interpolation": 0.5, "stencil": 0.5}, abs=1e-5)
