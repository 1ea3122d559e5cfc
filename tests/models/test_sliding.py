"""The convolution with derivatives of our own, against torch's on a field that torch has padded."""

import pytest
import torch
from torch.nn import functional

from equidyn.models._functional import convolve, wrap

CASES = [  # space, filter, groups, periodic
    ((3, 4, 2), (4, 1, 3, 3, 3), 4, False),
    ((3, 4, 2), (4, 1, 3, 3, 3), 4, True),
    ((1, 3, 2), (4, 1, 5, 5, 5), 4, False),
    ((3, 2, 4), (3, 4, 3, 3, 3), 1, True),
    ((3, 2, 4), (3, 4, 1, 1, 1), 1, True),
    ((5, 4), (4, 1, 3, 3), 4, False),
    ((5, 4), (6, 2, 5, 5), 2, True),
]


def reference(x, filter, bias, groups, periodic):
    padded = functional.pad(
        x, [filter.shape[-1] // 2] * 2 * (x.ndim - 2), "circular" if periodic else "constant"
    )
    return (functional.conv2d if x.ndim == 4 else functional.conv3d)(padded, filter, bias, groups=groups)


@pytest.mark.parametrize(("dtype", "tol"), [(torch.float64, 1e-12), (torch.float32, 2e-5)])
@pytest.mark.parametrize(("space", "shape", "groups", "periodic"), CASES)
def test_three_orders_of_derivatives_are_torchs(space, shape, groups, periodic, dtype, tol):
    inputs = [torch.randn(size, dtype=torch.float64) for size in ((2, 4, *space), shape, shape[:1])]

    def orders(function, dtype):
        leaves = [one.to(dtype, copy=True).requires_grad_() for one in inputs]
        values = [function(*leaves, groups, periodic)]
        found = list(values)
        for _ in range(3):
            values = torch.autograd.grad(sum(v.square().mean() for v in values), leaves, create_graph=True)
            found += values
        return found

    for ours, theirs in zip(orders(convolve, dtype), orders(reference, torch.float64), strict=True):
        assert (ours - theirs).norm() <= tol * theirs.norm()


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("periodic", [False, True])
def test_forward_mode_and_vmap_give_the_same_hessian(outer, inner, periodic):
    x, filter = torch.randn(2, 2, 2, 2, 3).double(), torch.randn(2, 1, 3, 3, 3).double()

    def hessian(function):
        def loss(t):
            return function(x + t[0] * x.sin(), filter + t[1] * filter.cos(), None, 2, periodic).pow(3).sum()

        return outer(inner(loss))(torch.zeros(2).double())

    torch.testing.assert_close(hessian(convolve), hessian(reference))


def test_a_field_smaller_than_the_filter_wraps_several_times():
    x = torch.randn(2, 3, 1, 2)
    assert torch.equal(wrap(x, 4), x.repeat(1, 1, 9, 5))


def test_autocast_rounds_the_convolution_and_keeps_the_filters_gradient_whole():
    x, filter = torch.randn(2, 4, 3, 3, 3), torch.randn(4, 1, 3, 3, 3, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = convolve(x, filter, None, 4, True)
    ours, theirs = (
        torch.autograd.grad(v.square().sum(), filter)[0] for v in (y, reference(x, filter, None, 4, True))
    )
    assert y.dtype == torch.bfloat16
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
