"""What only a real GPU can show: races, streams, graphs and sizes."""

import subprocess
import sys

import pytest
import torch

from equidyn import ops

from .cases import Convolution, Sampler, assert_all_close, assert_same_bits, derivatives, every_op

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("backend", ["cuda"]),
]

# Many blocks of threads, and in the wide cases several rounds of channels.
LARGE = {
    "bilinear": Sampler(size=(300, 310), points=(400, 410), channels=21),
    "bicubic": Sampler(
        size=(90, 70), points=(200, 210), channels=3, options={"mode": "bicubic", "padding_mode": "border"}
    ),
    "trilinear": Sampler(
        size=(40, 41, 42), points=(50, 51, 52), channels=19, options={"padding_mode": "periodic"}
    ),
    "tricubic": Sampler(
        size=(3, 3, 3), points=(30, 31, 32), options={"mode": "tricubic", "padding_mode": "reflection"}
    ),
    "deform2d": Convolution(size=(90, 91), kernel=(3, 3), batch=3, channels=20, groups=2, spread=3),
    "deform3d": Convolution(size=(20, 21, 22), kernel=(3, 3, 3), channels=6, offset_groups=2, padding=1),
}


def gradients(case, tensors):
    output = case.ours(*tensors)
    return [output.detach(), *torch.autograd.grad(output, tensors, output.detach())]


@pytest.mark.parametrize("case", LARGE.values(), ids=LARGE)
def test_large_problems_match_the_cpu_and_keep_their_bits(device, case):
    found = derivatives(case.ours, case.tensors(device), 2)
    assert_all_close(found, derivatives(case.ours, case.tensors(), 2))
    for dtype in (torch.float32, torch.float64):
        first, second = (derivatives(case.ours, case.tensors(device, dtype), 2) for _ in range(2))
        assert_same_bits(first, second)


@every_op
def test_work_waits_for_what_came_before_it_on_the_current_stream(device, case):
    values = case.tensors(device)
    expected = gradients(case, [value.clone().requires_grad_() for value in values])
    tensors = [torch.zeros_like(value) for value in values]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on another stream would still see the zeros
        found = gradients(case, [t.copy_(v).requires_grad_() for t, v in zip(tensors, values, strict=True)])
    torch.cuda.synchronize()
    assert_same_bits(found, expected)


@every_op
def test_a_cuda_graph_replays_both_passes_on_new_values(device, case):
    values = [tensor.requires_grad_() for tensor in case.tensors(device, seed=5)]
    expected = gradients(case, values)
    tensors = [tensor.requires_grad_() for tensor in case.tensors(device)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = gradients(case, tensors)
    for tensor, value in zip(tensors, values, strict=True):
        tensor.data.copy_(value)
    graph.replay()
    assert_same_bits(found, expected)


def test_the_gradient_reaches_the_last_voxel_of_over_four_billion(device):
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB on the GPU")
    volume = torch.zeros(1, 1, 1025, 2048, 2048, dtype=torch.bfloat16, device=device, requires_grad=True)
    corner = torch.ones(1, 1, 1, 3, 3, device=device)
    (gradient,) = torch.autograd.grad(ops.grid_sample(volume, corner, align_corners=True).sum(), volume)
    assert gradient[0, 0, -1, -1, -1] == 3
    assert sum(part.count_nonzero() for part in gradient.split(16, dim=2)) == 1


ON_THE_SECOND_GPU = """
import threading, torch
from equidyn import ops

image = torch.randn(1, 1, 4, 4, device="cuda:1", requires_grad=True)
grid = torch.zeros(1, 2, 2, 2, device="cuda:1")
ops.grid_sample(image, grid).sum().backward()
thread = threading.Thread(target=ops.grid_sample, args=(image, grid))
thread.start()
thread.join()
print(torch._C._cuda_hasPrimaryContext(0), torch.cuda.current_device())
"""


def test_work_on_the_second_gpu_makes_no_context_on_the_first(device):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert subprocess.check_output([sys.executable, "-c", ON_THE_SECOND_GPU], text=True) == "False 0\n"
