"""Turn TF32 off for a while."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


@contextmanager
def full_float32() -> Iterator[None]:
    """TF32, the default of cuDNN's convolutions, keeps three digits: too few for differences of losses."""
    on: Any = torch.backends
    switches = (on.cudnn.conv, on.cudnn.rnn, on.cuda.matmul, on.mkldnn.conv, on.mkldnn.matmul)
    with ExitStack() as stack:
        for switch in switches:
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        # The two older switches must agree with these. Reading one raises if it already does not.
        with suppress(RuntimeError):
            stack.callback(setattr, on.cudnn, "allow_tf32", on.cudnn.allow_tf32)
            on.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
