"""The one context in which a model is safe to measure, with every workaround for other libraries."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from equidyn.objective._randomness import forked_randomness


@contextmanager
def guarded(model: nn.Module, mode: str) -> Iterator[Callable[[int], None]]:
    """Put `model` in `mode`, with plain twice-differentiable arithmetic, and undo everything on leaving.

    Yields `rewind(seed)`, which resets buffers and seeds the generators. Calling it before each pass
    makes the loss a fixed function of the weights, dropout masks and running statistics included.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        _use_plain_arithmetic(stack, model)
        seed_all = stack.enter_context(forked_randomness(model.modules()))
        reset_buffers = stack.enter_context(_borrowed(model, mode))

        def rewind(seed: int) -> None:
            reset_buffers()
            seed_all(seed)

        yield rewind


def _use_plain_arithmetic(stack: ExitStack, model: nn.Module) -> None:
    for device_type in {"cpu"} | {p.device.type for p in model.parameters()}:
        # A loss that turns autocast back on inherits this setting. Its cache would ignore moved weights.
        stack.enter_context(torch.autocast(device_type, enabled=False, cache_enabled=False))
    # Fused attention, cuDNN's recurrent layers and compiled graphs have no second derivative.
    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
    if any(isinstance(module, nn.RNNBase) for module in model.modules()):
        stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False
    if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and importing it takes seconds
        stack.enter_context(torch.compiler.set_stance("force_eager"))


@contextmanager
def _borrowed(model: nn.Module, mode: str) -> Iterator[Callable[[], None]]:
    """Lend the model out on copies of its buffers; restore its flags, buffers and weights afterwards."""
    modules = list(model.modules())
    flags = [module.training for module in modules]
    buffers = [dict(module._buffers) for module in modules]
    weights = [(p, p.detach().clone()) for p in model.parameters()]
    try:
        _copy_buffers(modules, buffers)
        # A model that is being trained keeps its flags: the optimiser sees frozen parts as frozen.
        if mode == "eval" or not model.training:
            model.train(mode == "train")
        for module in filter(_caches_its_filter, modules):
            module.training = True
        measured = [dict(module._buffers) for module in modules]
        yield lambda: _copy_buffers(modules, measured)
    finally:
        # Parents come first, and through train(), so that modules that override it can undo their work.
        for module, flag in zip(modules, flags, strict=True):
            if module.training != flag:
                module.train(flag)
                module.training = flag
        for module, originals in zip(modules, buffers, strict=True):
            module._buffers.clear()
            module._buffers.update(originals)
        for parameter, saved in weights:
            parameter.data.copy_(saved)  # through .data, so that a graph awaiting backward stays valid


def _copy_buffers(modules: list[nn.Module], buffers: list[dict[str, torch.Tensor | None]]) -> None:
    """Give each module fresh copies of these buffers. Shared ones stay shared."""
    copies = {id(b): b.detach().clone() for named in buffers for b in named.values() if b is not None}
    for module, named in zip(modules, buffers, strict=True):
        module._buffers.update({name: copies[id(b)] for name, b in named.items() if b is not None})


def _caches_its_filter(module: nn.Module) -> bool:
    """Whether this is an escnn or e2cnn layer, which in eval mode ignores its weights for a stored filter."""
    libraries = {cls.__module__.partition(".")[0] for cls in type(module).__mro__}
    return bool(libraries & {"escnn", "e2cnn"}) and hasattr(module, "expand_parameters")
