import itertools
from functools import partial

import pytest
import torch
from torch.autograd import grad, gradcheck, gradgradcheck

from equidyn import ops

from .cases import (
    MODES,
    PADDING_MODES,
    VOLUME,
    Convolution,
    Sampler,
    assert_all_close,
    derivatives,
    every_op,
    normal,
)


def intercepted(input, grid):
    with ops.intercept():
        return torch.grid_sampler_3d(input, grid, 0, 0, True)


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize(
    "sample", [partial(ops.grid_sample, align_corners=True), intercepted], ids=["ours", "intercepted"]
)
def test_a_scaled_volume_has_a_second_derivative_through_the_3d_sampler(device, sample, power):
    """The smallest case of https://github.com/dgcnz/dl2/issues/78."""
    volume, grid = normal(1, 3, 2, 2, 2, seed=0), normal(1, 3, 2, 2, 3, seed=1).tanh()
    x = torch.tensor(1.5, dtype=torch.float64, device=device, requires_grad=True)

    output = sample(x * volume.to(device), grid.to(device))
    (first,) = grad((output**power).sum(), x, create_graph=True)
    (second,) = grad(first, x, materialize_grads=True)

    sampled = torch.nn.functional.grid_sample(volume, grid, align_corners=True)
    assert second.item() == pytest.approx(0 if power == 1 else 2 * sampled.square().sum().item(), abs=1e-12)


@every_op
def test_three_orders_match_finite_differences_and_repeat_exactly(device, case):
    """Atomic adds fail this, as in https://github.com/CharlesShang/DCNv2/issues/16."""
    tensors = [tensor.requires_grad_() for tensor in case.tensors(device)]

    def gradient(*tensors):
        return grad(case.ours(*tensors).sin().sum(), tensors, create_graph=True)

    assert gradcheck(case.ours, tensors, nondet_tol=0, check_undefined_grad=True)
    assert gradgradcheck(case.ours, tensors, nondet_tol=0, check_undefined_grad=True, fast_mode=True)
    assert gradgradcheck(gradient, tensors, nondet_tol=0, check_undefined_grad=True, fast_mode=True)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding_mode", PADDING_MODES)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [{}, VOLUME], ids=["2d", "3d"])
def test_every_sampler_option_matches_the_twin_to_third_order(
    device, shape, mode, padding_mode, align_corners
):
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    case = Sampler(**shape, batch=4, options=options, spread=1.2)
    assert_all_close(
        derivatives(case.ours, case.tensors(device), 3), derivatives(case.twin, case.tensors(), 3)
    )


@pytest.mark.parametrize(
    "case",
    [Sampler(options={"mode": "bicubic"}), Convolution(batch=1, bias=False)],
    ids=["bicubic", "deform2d"],
)
def test_fifth_derivatives_match_the_twin(device, case):
    found, expected = (
        derivatives(case.ours, case.tensors(device), 5),
        derivatives(case.twin, case.tensors(), 5),
    )
    assert_all_close(found, expected, 1e-9)


@every_op
def test_any_subset_of_the_inputs_may_require_gradients(device, case):
    """https://github.com/pytorch/pytorch/issues/4812"""
    tensors = case.tensors()
    for count in range(1, len(tensors) + 1):
        for subset in itertools.combinations(range(len(tensors)), count):
            found = derivatives(case.ours, case.tensors(device), 3, subset)
            assert_all_close(found, derivatives(case.twin, tensors, 3, subset))
    assert not case.ours(*case.tensors(device)).requires_grad


@every_op
def test_any_one_gradient_may_be_differentiated_while_the_others_get_no_cotangent(device, case):
    def gradient(function, index, *tensors):
        return grad(function(*tensors).sin().sum(), tensors, create_graph=True)[index]

    for index in range(len(case.tensors())):
        found = derivatives(partial(gradient, case.ours, index), case.tensors(device), 2)
        assert_all_close(found, derivatives(partial(gradient, case.twin, index), case.tensors(), 2))


@every_op
def test_a_gradient_without_storage_counts_as_zero(device, case):
    """An L1 term's second derivative is one: https://github.com/pytorch/pytorch/issues/69855"""

    def l1(function, *tensors):
        return function(*tensors).abs().sum()

    found = derivatives(partial(l1, case.ours), case.tensors(device), 3)
    assert_all_close(found, derivatives(partial(l1, case.twin), case.tensors(), 3))

    tensors = [tensor.requires_grad_() for tensor in case.tensors(device)]
    output = case.ours(*tensors)
    nothing = torch._efficientzerotensor(output.shape, dtype=output.dtype, device=device)
    assert not any(gradient.any() for gradient in grad(output, tensors, nothing))
