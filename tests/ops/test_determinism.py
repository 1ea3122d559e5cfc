from dataclasses import replace

import pytest
import torch

from .cases import Convolution, Sampler, assert_same_bits, every_op, normal

# Large enough that seven threads all get work, and that images are both shared and taken whole.
PLANE = {"size": (150, 131), "points": (181, 190)}
VOLUME = {"size": (31, 29, 33), "points": (33, 31, 35)}
LARGE = {
    "nearest": Sampler(**PLANE, batch=1, channels=3, options={"mode": "nearest"}),
    "bilinear": Sampler(**PLANE, batch=3, channels=1),
    "one plane": Sampler(**PLANE, batch=1, channels=1),
    "bicubic": Sampler(
        **PLANE, batch=1, channels=5, options={"mode": "bicubic", "padding_mode": "reflection"}
    ),
    "trilinear": Sampler(**VOLUME, batch=1, channels=19, options={"padding_mode": "periodic"}),
    "tricubic": Sampler(
        **VOLUME, batch=1, channels=2, options={"mode": "tricubic", "padding_mode": "border"}
    ),
    "few points": Sampler(size=(400, 400), points=(40, 50), batch=1, channels=2, spread=0.05),
    "deform2d": Convolution(size=(41, 37), kernel=(3, 3), batch=1, channels=18, out_channels=7, spread=2),
    "deform2d, batch": Convolution(
        size=(28, 28), kernel=(3, 3), batch=9, channels=6, groups=2, offset_groups=3
    ),
    "deform3d": Convolution(size=(11, 12, 13), kernel=(2, 3, 2), batch=3, channels=4, padding=1, spread=5),
}


def three_orders(case, device, dtype):
    """Uses no torch reduction, since those change their bits with the thread count."""
    tensors = [tensor.requires_grad_() for tensor in case.tensors(device, dtype)]
    found = level = [case.ours(*tensors)]
    for _ in range(3):
        level = [value for value in level if value.requires_grad]
        probes = [normal(*value.shape, seed=i).to(value) for i, value in enumerate(level)]
        level = torch.autograd.grad(level, tensors, probes, create_graph=True, materialize_grads=True)
        found = [*found, *level]
    return [value.detach() for value in found]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("case", LARGE.values(), ids=LARGE)
def test_cpu_results_and_derivatives_keep_their_bits_between_runs_and_thread_counts(case, dtype):
    expected = three_orders(case, "cpu", dtype)
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        assert_same_bits(three_orders(case, "cpu", dtype), expected)


@every_op
def test_results_and_derivatives_keep_their_bits_when_many_points_share_few_pixels(device, case):
    """Where threads would collide. The emulated back end runs its threads in another order each time."""
    if isinstance(case, Sampler):
        case = replace(case, channels=5, points=(*case.points[:-1], 300 if device.type == "cpu" else 30000))
    else:
        case = replace(case, channels=5, padding=3, spread=3)
    assert_same_bits(three_orders(case, device, torch.float32), three_orders(case, device, torch.float32))
