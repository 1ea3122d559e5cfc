import subprocess
import sys

import pytest
import torch

from equidyn import ops


def test_using_the_kernels_loads_nothing_that_torch_does_not():
    program = (
        "import sys, torch; before = set(sys.modules); from equidyn import ops; "
        "ops.grid_sample(torch.ones(1, 1, 2, 2), torch.zeros(1, 1, 1, 2)); print(*set(sys.modules) - before)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "equidyn._C" in loaded
    assert {name.split(".")[0] for name in loaded} <= {"equidyn", "torch", *sys.stdlib_module_names}
    assert "torch._dynamo" not in loaded


def test_build_info_names_the_vector_width_the_threading_and_cuda():
    info = ops.build_info()
    assert info["cpu"].endswith("-bit vectors)")
    assert info["threading"] in ("OpenMP", "std::thread")
    assert info["cuda"] == "not built" or info["cuda"].startswith("CUDA ")


@pytest.mark.parametrize(("device_type", "has_kernels"), [("cpu", True), ("mps", False)])
def test_meta_tensors_can_take_the_path_of_another_device(device_type, has_kernels):
    def blank(*shape):
        return torch.empty(shape, device="meta", requires_grad=True)

    assert ops.has_kernels(device_type) == has_kernels
    with ops.meta_as(device_type):
        sampled = ops.grid_sample(blank(1, 2, 4, 4), blank(1, 3, 3, 2))
        convolved = ops.deform_conv2d(blank(1, 2, 4, 4), blank(1, 18, 2, 2), blank(5, 2, 3, 3))
    assert (sampled.shape, convolved.shape) == ((1, 2, 3, 3), (1, 5, 2, 2))
    for result in (sampled, convolved):
        assert isinstance(result.grad_fn, torch.autograd.function.BackwardCFunction) == has_kernels
