"""Deformable convolution against plain convolution, torch's sampler and, where it imports, torchvision."""

import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn import functional

from equidyn import ops

from .cases import Convolution, assert_all_close, derivatives, import_torchvision, normal

PLANAR = {
    "plain": Convolution(
        size=(6, 7), kernel=(3, 3), padding=1, channels=3, out_channels=4, bias=False, mask=False
    ),
    "every option": Convolution(
        size=(9, 11),
        kernel=(3, 2),
        stride=(2, 1),
        padding=(1, 2),
        dilation=(2, 3),
        channels=6,
        out_channels=4,
        groups=2,
        offset_groups=3,
        spread=2,
    ),
    "depthwise": Convolution(
        size=(5, 5), kernel=(1, 3), channels=4, out_channels=8, groups=4, offset_groups=2
    ),
    "wide": Convolution(size=(10, 9), kernel=(3, 3), channels=37, out_channels=21, padding=1),
    "sparse": Convolution(size=(40, 40), kernel=(2, 2), stride=13, channels=5),
}
SOLID = {
    "3d": Convolution(
        size=(5, 6, 7),
        kernel=(2, 3, 2),
        stride=(1, 2, 1),
        padding=(0, 1, 2),
        dilation=(2, 1, 3),
        channels=4,
        out_channels=6,
        groups=2,
        offset_groups=2,
    ),
}
every_shape = pytest.mark.parametrize("case", (PLANAR | SOLID).values(), ids=PLANAR | SOLID)


def plain_convolution(case, input, weight, bias=None):
    convolve = functional.conv2d if len(case.size) == 2 else functional.conv3d
    return convolve(input, weight, bias, *case.window, case.groups)


def through_torchs_sampler(input, offset, weight, bias, stride, padding, dilation, mask):
    size, kernel, dims = torch.tensor(input.shape[2:]), weight.shape[2:], input.ndim - 2
    outputs = torch.stack(torch.meshgrid(*map(torch.arange, offset.shape[2:]), indexing="ij"), -1)
    shifts = offset.unflatten(1, (-1, kernel.numel(), dims)).movedim(3, -1)
    convolve = functional.conv2d if dims == 2 else functional.conv3d
    total = 0 if bias is None else bias.view(-1, *[1] * dims)
    for t, tap in enumerate(itertools.product(*map(range, kernel))):
        origin = (
            outputs * torch.tensor(stride)
            - torch.tensor(padding)
            + torch.tensor(tap) * torch.tensor(dilation)
        )
        samples = []
        for g, channels in enumerate(input.chunk(shifts.shape[1], 1)):
            grid = ((2 * (origin + shifts[:, g, t]) + 1) / size - 1).flip(-1)
            factor = 1 if mask is None else mask[:, g * kernel.numel() + t, None]
            samples.append(factor * functional.grid_sample(channels, grid, align_corners=False))
        pointwise = weight[(..., *tap)].reshape(*weight.shape[:2], *[1] * dims)
        total = total + convolve(torch.cat(samples, 1), pointwise, groups=input.shape[1] // weight.shape[1])
    return total


@every_shape
def test_values_and_gradients_match_a_convolution_built_on_torchs_sampler(device, case):
    expected = derivatives(partial(case.call, through_torchs_sampler), case.tensors(), 1)
    assert_all_close(derivatives(case.ours, case.tensors(device), 1), expected)
    assert_all_close(derivatives(case.ours, case.tensors(device, torch.float32), 1), expected, 1e-5)


@pytest.mark.parametrize("on_kinks", [False, True])
@pytest.mark.parametrize("case", PLANAR.values(), ids=PLANAR)
def test_values_and_gradients_match_torchvision(device, case, on_kinks):
    theirs = partial(case.call, import_torchvision().ops.deform_conv2d)
    tensors = case.tensors()
    if on_kinks:
        tensors[1] = tensors[1].round()
    assert_all_close(
        derivatives(case.ours, [t.to(device) for t in tensors], 1), derivatives(theirs, tensors, 1)
    )


@every_shape
def test_zero_offsets_give_plain_convolution_to_third_order(device, case):
    case = replace(case, mask=False)
    input, offset, *filters = case.tensors(device)

    def ours(input, *filters):
        return case.ours(input, torch.zeros_like(offset), *filters)

    expected = derivatives(partial(plain_convolution, case), [input, *filters], 3)
    assert_all_close(derivatives(ours, [input, *filters], 3), expected)


@pytest.mark.parametrize("dims", [2, 3])
def test_an_identity_filter_returns_its_input(device, dims):
    case = Convolution(size=(4, 5, 6)[-dims:], kernel=(3,) * dims, padding=1, bias=False, mask=False)
    input, offset, weight = case.tensors(device)
    assert torch.equal(case.ours(input, 0 * offset, torch.nn.init.dirac_(weight)), input)


@pytest.mark.parametrize(("dims", "axis"), [(2, 0), (2, 1), (3, 0), (3, 1), (3, 2)])
def test_offsets_count_pixels_in_the_order_of_the_axes(device, dims, axis):
    """Unlike a grid's (x, y): https://github.com/pytorch/vision/issues/3673"""
    case = Convolution(
        size=(3,) * dims, kernel=(1,) * dims, channels=1, out_channels=1, bias=False, mask=False
    )
    input, offset, weight = case.tensors(device)
    offset.zero_()[:, axis] = 1
    found = case.ours(input, offset, torch.ones_like(weight))
    assert torch.equal(found.narrow(2 + axis, 0, 2), input.narrow(2 + axis, 1, 2))


def test_on_a_kink_the_gradient_is_the_slope_towards_the_next_pixel(device):
    row = torch.tensor([[[[1.0, 3.0, 7.0]]]], device=device)
    offset = torch.zeros(1, 2, 1, 3, device=device, requires_grad=True)
    ops.deform_conv2d(row, offset, row.new_ones(1, 1, 1, 1)).sum().backward()
    assert offset.grad[0, :, 0].tolist() == [[-1, -3, -7], [2, 4, -7]]


def test_a_batch_that_takes_several_waves_gives_the_sum_of_its_images_gradients(device):
    case = Convolution(size=(3, 3), kernel=(3, 3), batch=11, channels=64, out_channels=64)
    assert_all_close(
        derivatives(case.ours, case.tensors(device), 1), derivatives(case.twin, case.tensors(), 1)
    )


@pytest.mark.parametrize(
    ("module", "plain"), [(ops.DeformConv2d, torch.nn.Conv2d), (ops.DeformConv3d, torch.nn.Conv3d)]
)
@pytest.mark.parametrize("bias", [False, True])
def test_a_module_starts_and_acts_like_torchs_convolution(device, module, plain, bias):
    def build(kind):
        torch.manual_seed(0)
        return kind(4, 6, 3, stride=2, padding=1, dilation=2, groups=2, bias=bias, dtype=torch.float64).to(
            device
        )

    ours, theirs = build(module), build(plain)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    dims = ours.weight.ndim - 2
    input = normal(2, 4, *[7] * dims, seed=0).to(device)
    offset, mask = (
        input.new_zeros(2, dims * 3**dims, *[3] * dims),
        input.new_full((2, 3**dims, *[3] * dims), 2),
    )
    torch.testing.assert_close(ours(input, offset), theirs(input))
    torch.testing.assert_close(ours(input, offset, mask), theirs(2 * input))


def test_the_module_loads_torchvisions_weights():
    theirs = import_torchvision().ops.DeformConv2d(4, 6, (3, 2), padding=1, groups=2)
    ours = ops.DeformConv2d(4, 6, (3, 2), padding=1, groups=2)
    ours.load_state_dict(theirs.state_dict())
    input, offset = torch.randn(2, 4, 5, 5), torch.randn(2, 12, 5, 6)
    torch.testing.assert_close(ours(input, offset), theirs(input, offset))
