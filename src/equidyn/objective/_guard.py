"""The one context in which a model is safe to measure, with every workaround for other libraries."""

import copy
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrizations
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from equidyn.errors import MeasurementError
from equidyn.objective._randomness import Generators, forked_randomness
from equidyn.precision import full_float32

_CONTAINERS = (list, dict, set, deque, OrderedDict, defaultdict)
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
_LARGEST_STATE = 2**24  # bytes; a larger tensor outside the buffers is data, and too costly to copy


@dataclass(frozen=True)
class Guard:
    """An open `guarded` block."""

    mode: str
    generators: Generators
    _measured: "_ModuleState"
    _parameters: list[nn.Parameter]

    def rewind(self, seed: int) -> None:
        """Before each pass, this makes the loss a fixed function of the weights, dropout masks and all."""
        self._measured.put_back(copy_buffers=True)
        self.generators.seed(seed)

    @contextmanager
    def running(self) -> Iterator[None]:
        """A block for one pass of the loss, which may call `backward()` and so write to `.grad`."""
        gradients = [parameter.grad for parameter in self._parameters]
        for parameter in self._parameters:
            parameter.grad = None
        try:
            yield
        finally:
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                parameter.grad = gradient


@contextmanager
def guarded(model: nn.Module, mode: str, intercept: bool = False) -> Iterator[Guard]:
    """Put `model` in `mode`, with plain twice-differentiable arithmetic, and undo everything on leaving."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        _use_plain_arithmetic(stack, model)
        _checkpoint_without_reentry(stack)
        stack.enter_context(plain_reparametrisations())
        if intercept:
            from equidyn import ops  # only now, since it loads the compiled kernels

            stack.enter_context(ops.intercept())
        generators = stack.enter_context(forked_randomness(model.modules(), depth=1))
        original = _ModuleState(model)
        stack.callback(original.put_back, copy_buffers=False)
        parameters = [parameter for parameter in model.parameters() if not is_lazy(parameter)]
        for parameter in parameters:
            _suspend_hooks(stack, parameter)
            stack.callback(_restore_weight, parameter, parameter.data, parameter.detach().clone())
        for module in model.modules():
            _preserve_contents(stack, module)

        original.put_back(copy_buffers=True)
        # A model that is being trained keeps its flags: the optimiser sees frozen parts as frozen.
        if mode == "eval" or not model.training:
            model.train(mode == "train")
        for module in filter(_caches_its_filter, model.modules()):
            module.training = True
        _keep_to_this_rank(model)
        _keep_lazy(model)
        yield Guard(mode, generators, _ModuleState(model), parameters)


def _restore_weight(parameter: nn.Parameter, memory: Tensor, values: Tensor) -> None:
    """Through .data, so that a graph that awaits its backward pass stays valid."""
    memory.copy_(values)
    if parameter.layout == torch.strided and parameter.data_ptr() != memory.data_ptr():
        parameter.data = memory  # the forward pass gave it other memory, as a max-norm constraint does


def _preserve_contents(stack: ExitStack, module: nn.Module) -> None:
    """Undo what a pass does in place to a module's own lists, dicts and tensors, such as a metric's state."""
    for name, value in vars(module).items():
        if type(value) in _CONTAINERS and (name == "_parameters" or name not in _TORCH_ATTRIBUTES):
            stack.callback(_refill, value, copy.copy(value))
        elif type(value) is Tensor and value.layout == torch.strided and value.nbytes <= _LARGEST_STATE:
            is_state = not value.requires_grad and not value.is_inference()
            if is_state:
                stack.callback(_restore_if_written, value, value._version, value.clone())


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(contents)


def _restore_if_written(tensor: Tensor, version: int, values: Tensor) -> None:
    if tensor._version != version:
        tensor.data.copy_(values)
    if tensor.requires_grad:  # a loss was added to it
        tensor.detach_()


def _suspend_hooks(stack: ExitStack, parameter: nn.Parameter) -> None:
    """Hooks that clip or mask a gradient, or take an optimiser's step, are no part of the loss."""
    for hooks in filter(None, (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)):
        stack.callback(hooks.update, dict(hooks))
        hooks.clear()


def _keep_lazy(model: nn.Module) -> None:
    """A pass would initialise a lazy layer from the objective's seed, and training would start there."""
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():  # type: ignore[misc]
            vars(module)["initialize_parameters"] = partial(_refuse_lazy, name)


def _refuse_lazy(name: str, /, *_: Any, **__: Any) -> None:
    raise MeasurementError(f"The lazy layer {name!r} has no weights yet. Run the model on one batch first.")


def _keep_to_this_rank(model: nn.Module) -> None:
    """These modules wait in each pass for the other ranks, which measure other batches or none."""
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            vars(module)["forward"] = partial(_run_wrapped, module)
        elif isinstance(module, nn.SyncBatchNorm):
            vars(module)["forward"] = partial(nn.modules.batchnorm._BatchNorm.forward, module)


def _run_wrapped(wrapper: nn.parallel.DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
    if wrapper.device_ids:
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(wrapper.device), (args, kwargs))
    return wrapper.module(*args, **kwargs)


def _use_plain_arithmetic(stack: ExitStack, model: nn.Module) -> None:
    for device_type in {"cpu"} | {p.device.type for p in model.parameters()}:
        # A loss that turns autocast back on inherits this setting. Its cache would ignore moved weights.
        stack.enter_context(torch.autocast(device_type, enabled=False, cache_enabled=False))
    stack.enter_context(full_float32())
    # Fused attention, cuDNN's recurrent layers and compiled graphs have no second derivative.
    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
    # Without gradients a Transformer takes a path of its own, with other outputs at padded positions.
    stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)
    recurrent = (module for module in model.modules() if isinstance(module, nn.RNNBase))
    if any(parameter.is_cuda for module in recurrent for parameter in module.parameters()):
        stack.enter_context(_replaced((torch.backends.cudnn, "enabled", False)))
    if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and importing it takes seconds
        stack.enter_context(torch.compiler.set_stance("force_eager"))


def _checkpoint_without_reentry(stack: ExitStack) -> None:
    """Reentrant checkpointing hides parameters from `autograd.grad`. The other kind is the same function."""

    def apply(function: Callable[..., Any], preserve_rng_state: bool, *inputs: Any) -> Any:
        return checkpoint(function, *inputs, use_reentrant=False)

    if "apply" not in vars(CheckpointFunction):  # or an outer block has replaced it
        CheckpointFunction.apply = staticmethod(apply)  # type: ignore[method-assign]
        stack.callback(delattr, CheckpointFunction, "apply")


class _ModuleState:
    """Each module's attributes, train flag and buffers. They go together: a cache has a buffer and a size."""

    def __init__(self, model: nn.Module) -> None:
        self._saved = [(m, dict(vars(m)), m.training, dict(m._buffers.items())) for m in model.modules()]

    def put_back(self, copy_buffers: bool) -> None:
        """With `copy_buffers` the model gets copies to update. Buffers that were shared stay shared."""
        buffers = {id(b): b for *_, named in self._saved for b in named.values() if b is not None}
        if copy_buffers:
            buffers = {key: b if is_lazy(b) else b.detach().clone() for key, b in buffers.items()}
        for module, attributes, training, named in self._saved:
            vars(module).clear()
            vars(module).update(attributes)
            if module.training != training:  # TorchScript keeps the flag elsewhere
                module.training = training
            for name in set(module._buffers.keys()) - named.keys():
                del module._buffers[name]
            for name, buffer in named.items():
                module._buffers[name] = buffers.get(id(buffer))


def _caches_its_filter(module: nn.Module) -> bool:
    """Whether this is an escnn or e2cnn layer, which in eval mode ignores its weights for a stored filter."""
    libraries = {cls.__module__.partition(".")[0] for cls in type(module).__mro__}
    return bool(libraries & {"escnn", "e2cnn"}) and hasattr(module, "expand_parameters")


# Written-out forms of those of torch's operations whose derivatives are wrong or missing.
_fused_batch_norm, _fused_embedding = torch.batch_norm, torch.embedding


def plain_reparametrisations() -> AbstractContextManager[None]:
    """Weight norm, whose fused second derivative is wrong, and spectral norm, whose iteration is hidden."""
    return _replaced(
        (torch, "_weight_norm", _weight_norm),
        (sys.modules["torch.nn.utils.weight_norm"], "_weight_norm", _weight_norm),
        (parametrizations._SpectralNorm, "forward", _spectral_norm_forward),
        (SpectralNorm, "compute_weight", _spectral_norm_weight),
    )


def plain_operations() -> AbstractContextManager[None]:
    """Operations that fail only in some losses, and whose plain forms cost more.

    The fused normalisations have a wrong third derivative, which the Hessian of a loss on forces needs.
    An embedding may drop part of its gradient, and the others have no second derivative.
    """
    return _replaced(
        (torch, "layer_norm", _layer_norm),
        (torch, "batch_norm", _batch_norm),
        (torch, "instance_norm", _instance_norm),
        (torch, "group_norm", _group_norm),
        (torch, "embedding", _embedding),
        (torch, "cdist", _cdist),
        (functional, "hardsigmoid", _hardsigmoid),
    )


@contextmanager
def _replaced(*replacements: tuple[object, str, object]) -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, plain in replacements:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, plain)
        yield


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _spectral_norm_forward(self: Any, weight: Tensor) -> Tensor:
    if weight.ndim == 1:
        return functional.normalize(weight, dim=0, eps=self.eps)
    matrix, u, v = self._reshape_weight_to_matrix(weight), self._u, self._v
    for _ in range(self.n_power_iterations if self.training else 0):
        u = functional.normalize(matrix @ v, dim=0, eps=self.eps)
        v = functional.normalize(matrix.mH @ u, dim=0, eps=self.eps)
    _store(self, _u=u, _v=v)
    return weight / torch.vdot(u, matrix @ v)


def _spectral_norm_weight(self: SpectralNorm, module: nn.Module, do_power_iteration: bool) -> Tensor:
    weight, u, v = (getattr(module, f"{self.name}_{part}") for part in ("orig", "u", "v"))
    matrix = self.reshape_weight_to_matrix(weight)
    for _ in range(self.n_power_iterations if do_power_iteration else 0):
        v = functional.normalize(matrix.mT @ u, dim=0, eps=self.eps)
        u = functional.normalize(matrix @ v, dim=0, eps=self.eps)
    _store(module, **{f"{self.name}_u": u, f"{self.name}_v": v})
    return weight / torch.dot(u, matrix @ v)


def _store(module: nn.Module, **vectors: Tensor) -> None:
    """For the layer's next call in this pass, unless activation checkpointing will repeat this one."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        module._buffers.update(vectors)


def _embedding(weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    """Without `padding_idx` and `scale_grad_by_freq`, which change only the gradient."""
    return _fused_embedding(weight, indices)


def _standardised(x: Tensor, axes: list[int], eps: float) -> Tensor:
    centred = x - x.mean(axes, keepdim=True)
    return centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


def _by_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return _affine(x, weight, bias, [-1] + [1] * (x.ndim - 2))


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    axes = list(range(-len(normalized_shape), 0))
    return _affine(_standardised(input, axes, eps), weight, bias, normalized_shape)


def _batch_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> Tensor:
    fused = _fused_batch_norm(input, weight, bias, *settings)  # it updates the running statistics
    _, _, training, _, eps, _ = settings
    if not training:
        return fused
    return _by_channel(_standardised(input, [0, *range(2, input.ndim)], eps), weight, bias)


def _instance_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> Tensor:
    _, _, uses_input, _, eps, _ = settings
    if not uses_input:
        return _fused_batch_norm(input, weight, bias, *settings)
    return _by_channel(_standardised(input, list(range(2, input.ndim)), eps), weight, bias)


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    groups = _standardised(input.reshape(len(input), num_groups, -1), [2], eps)
    return _by_channel(groups.view(input.shape), weight, bias)


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    gaps = x1[..., :, None, :] - x2[..., None, :, :]
    apart = gaps.ne(0).any(-1)  # a norm's second derivative is NaN at zero, as from a point to itself
    return torch.linalg.vector_norm(gaps.where(apart[..., None], 1), p, dim=-1) * apart


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    result = (input / 6 + 0.5).clamp(0, 1)
    return input.copy_(result) if inplace else result
