"""Off the CPU, fields are resized by a matrix for each axis."""

import random

import pytest
import torch
from torch.nn.functional import interpolate

from equidyn.models._functional import resize, resize_by_matrices


def torchs(x, size):
    return interpolate(x, size, mode="bilinear" if x.ndim == 4 else "trilinear", align_corners=False)


@pytest.mark.parametrize("seed", range(20))
def test_the_matrices_give_torchs_values_and_two_derivatives_between_any_sizes(seed):
    draw, dim = random.Random(seed), 2 + seed % 2
    old, new = ([draw.randint(1, 9) for _ in range(dim)] for _ in range(2))
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(2, 3, *old, dtype=torch.float64, generator=generator, requires_grad=True)

    def orders(function):
        y = function(x, new)
        (first,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return y, first, torch.autograd.grad(first.square().sum(), x)[0]

    torch.testing.assert_close(orders(resize_by_matrices), orders(torchs), rtol=1e-11, atol=1e-11)


def test_the_cpu_keeps_torchs_bits():
    x = torch.randn(2, 3, 4, 5, 6)
    assert torch.equal(resize(x, (12, 15, 18)), torchs(x, (12, 15, 18)))


def test_another_device_has_no_interpolation_or_gather_in_its_graph():
    y = resize(torch.empty(2, 3, 4, 4, 4, device="meta", requires_grad=True), (8, 8, 8))
    node, names = y.grad_fn, []
    while node is not None:
        names.append(node.name())
        node = next((parent for parent, _ in node.next_functions if parent is not None), None)
    assert names.count("BmmBackward0") == 3
    assert not any(word in name for name in names for word in ("Upsample", "Index", "Gather"))


def test_mixed_precision_does_not_round_the_matrices():
    x = torch.randn(1, 2, 5, 7)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        mixed, half = resize_by_matrices(x, (15, 21)), resize_by_matrices(x.bfloat16(), (15, 21))
    torch.testing.assert_close(mixed, torchs(x, (15, 21)))
    torch.testing.assert_close(half, torchs(x.bfloat16().float(), (15, 21)).bfloat16())
