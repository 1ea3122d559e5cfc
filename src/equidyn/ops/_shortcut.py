"""When a call may skip torch's dispatcher, which costs as much as sampling some ten thousand points."""

import operator
from functools import reduce

import torch
from torch._C import DispatchKey, DispatchKeySet

from equidyn.ops._form import Operands

# The keys that do nothing to our operator below autograd. Any other means that someone wants to see the call.
_IDLE = (
    "CPU",
    "CUDA",
    "AutogradCPU",
    "AutogradCUDA",
    "AutocastCPU",
    "AutocastCUDA",
    "ADInplaceOrView",
    "BackendSelect",
)
_WATCHING = ~reduce(operator.or_, (DispatchKeySet(getattr(DispatchKey, name)).raw_repr() for name in _IDLE))
_ORDINARY = (torch.Tensor, torch.nn.Parameter)


def is_open(operands: Operands) -> bool:
    """Whether the dispatcher, below autograd, would do nothing but hand these tensors to the kernel."""
    if (
        torch.compiler.is_compiling()
        or torch._C._has_torch_function(operands)
        or torch.autograd._profiler_enabled()
    ):
        return False
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for operand in operands:
        if operand is not None:
            if type(operand) not in _ORDINARY:
                return False
            keys |= torch._C._dispatch_keys(operand).raw_repr()
    return not keys & _WATCHING
