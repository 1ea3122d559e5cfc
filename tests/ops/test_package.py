import doctest
import subprocess
import sys

import pytest

from equidyn import ops
from equidyn.ops import _convolution, _intercept, _sampler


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


@pytest.mark.parametrize("module", [_sampler, _convolution, _intercept])
def test_the_examples_in_the_docstrings_run(module):
    failed, attempted = doctest.testmod(module)
    assert attempted > 0 and failed == 0
