"""Any tensor may have any strides: https://github.com/pytorch/pytorch/issues/32705"""

import math
from dataclasses import replace

import pytest
import torch

from equidyn import ops

from .cases import assert_all_close, derivatives, every_op, normal


def permuted(tensor):
    backwards = list(reversed(range(tensor.ndim)))
    return tensor.permute(backwards).contiguous().permute(backwards)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.ndim > 1 else tensor


def sliced(tensor):
    return torch.stack([torch.full_like(tensor, math.nan), tensor], -1)[..., 1]


def cropped(tensor):
    return torch.nn.functional.pad(tensor, (1, 2), value=math.nan)[..., 1:-2]


def expanded(tensor):
    return tensor[:1, ..., :1].expand(tensor.shape) if tensor.ndim > 1 else tensor[:1].expand(tensor.shape)


def negated_view(tensor):
    return torch._neg_view(-tensor)


def three_orders(function, tensors, arrange):
    """`arrange` is applied to every input, and to every incoming gradient at every order."""
    tensors = [arrange(tensor).detach().requires_grad_() for tensor in tensors]
    found = level = [function(*tensors)]
    for _ in range(3):
        live = [(i, value) for i, value in enumerate(level) if value.requires_grad]
        probes = [arrange(normal(*value.shape, seed=i).to(value)) for i, value in live]
        level = torch.autograd.grad(
            [v for _, v in live], tensors, probes, create_graph=True, materialize_grads=True
        )
        found = [*found, *level]
    return found


@every_op
@pytest.mark.parametrize("layout", [permuted, channels_last, sliced, cropped, expanded, negated_view])
def test_strides_change_no_result_and_no_derivative(device, case, layout):
    case = replace(case, channels=4)
    expected = three_orders(
        case.twin, case.tensors(), lambda tensor: layout(tensor).resolve_neg().contiguous()
    )
    assert_all_close(three_orders(case.ours, case.tensors(device), layout), expected)


@every_op
def test_gradients_come_back_through_pad_and_permute(device, case):
    def through(tensor):
        return torch.nn.functional.pad(tensor.transpose(0, -1), (1, 2))[..., 1:-2].transpose(0, -1)

    found = derivatives(case.ours, case.tensors(device), 3, through=through)
    assert_all_close(found, derivatives(case.twin, case.tensors(), 3))


def test_a_few_points_read_the_far_end_of_an_image_of_over_two_billion_elements(device):
    """https://github.com/pytorch/pytorch/issues/41656. Only the pages that are written take up memory."""
    try:
        volume = torch.empty(1, 1, 2**11 + 1, 2**10 + 1, 2**10 + 1, device=device)
    except RuntimeError:
        pytest.skip("cannot reserve 9 GB of address space")
    volume[0, 0, -2:, -2:, -2:] = torch.arange(8.0).view(2, 2, 2)
    grid = torch.tensor([1 - 2.0**-10, 1 - 2.0**-10, 1 - 2.0**-11], device=device).view(1, 1, 1, 1, 3)

    sample = ops.grid_sample(volume, grid.requires_grad_(), align_corners=True)
    assert sample.item() == 3.5
    assert torch.autograd.grad(sample, grid)[0].flatten().tolist() == [1 * 512, 2 * 512, 4 * 1024]

    offset = torch.tensor([2047.5, 1023.5, 1023.5], device=device).view(1, 3, 1, 1, 1)
    assert ops.deform_conv3d(volume, offset, volume.new_ones(1, 1, 1, 1, 1), stride=4096).item() == 3.5


def test_channels_may_lie_over_two_billion_elements_apart(device):
    try:
        storage = torch.empty(2**31 + 64, device=device)
    except RuntimeError:
        pytest.skip("cannot reserve 9 GB of address space")
    image = storage.as_strided((1, 2, 8, 8), (0, 2**31, 8, 1)).copy_(normal(1, 2, 8, 8, seed=0))
    grid = normal(1, 8, 8, 2, seed=1).to(image)
    assert torch.equal(ops.grid_sample(image, grid), ops.grid_sample(image.contiguous(), grid))
