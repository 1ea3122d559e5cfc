import subprocess
import sys

import pytest
import torch

from equidyn.precision import full_float32

backends = torch.backends
LEAVES = (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul)

# In a process of its own, since a switch of cuDNN that has been written to never gets its default back.
FROM_THE_DEFAULTS = """
import torch
from equidyn import Objective

def in_effect():
    seen = []
    for value in ("ieee", "tf32", "none"):
        torch.backends.fp32_precision = value
        seen += [torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision]
    return seen

before = in_effect()
Objective(torch.nn.Linear(1, 1), lambda model, x: model(x).sum(), [torch.ones(1, 1)]).loss()
assert in_effect() == before, (before, in_effect())
"""


def in_effect():
    return [leaf.fp32_precision for leaf in LEAVES]


def test_the_global_switch_reaches_as_far_after_a_measurement_as_before():
    subprocess.run([sys.executable, "-c", FROM_THE_DEFAULTS], check=True)


@pytest.fixture(params=[backends, backends.cudnn, backends.cudnn.conv, backends.cuda.matmul])
def tf32_on(request):
    before, request.param.fp32_precision = request.param.fp32_precision, "tf32"
    yield
    request.param.fp32_precision = before


def test_tf32_is_off_within_the_block_whichever_switch_turned_it_on(tf32_on):
    before = in_effect()
    with full_float32(), full_float32():
        assert in_effect() == ["ieee"] * len(LEAVES)
        assert not backends.cudnn.allow_tf32 and not backends.cuda.matmul.allow_tf32
    assert in_effect() == before


def test_a_loss_that_sets_the_flags_of_cudnn_leaves_training_as_it_was():
    before = in_effect(), backends.cudnn.allow_tf32
    with full_float32(), backends.cudnn.flags(enabled=False):
        pass
    assert (in_effect(), backends.cudnn.allow_tf32) == before
