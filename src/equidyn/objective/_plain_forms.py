"""Written-out forms of those of torch's operations whose derivatives are wrong or missing."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.nn.utils.spectral_norm import SpectralNorm

_fused_batch_norm = torch.batch_norm


@contextmanager
def plain_reparametrisations() -> Iterator[None]:
    """Weight norm, whose fused second derivative is wrong, and spectral norm, whose iteration is hidden."""
    with _replaced(
        (torch, "_weight_norm", _weight_norm),
        (sys.modules["torch.nn.utils.weight_norm"], "_weight_norm", _weight_norm),
        (parametrizations._SpectralNorm, "_power_method", _power_method),
        (SpectralNorm, "compute_weight", _spectrally_normalised),
    ):
        yield


@contextmanager
def plain_operations() -> Iterator[None]:
    """Operations that fail only in some losses, and whose plain forms cost more.

    The fused normalisations have a wrong third derivative, which the Hessian of a loss on forces needs.
    The others have no second derivative.
    """
    with _replaced(
        (torch, "layer_norm", _layer_norm),
        (torch, "batch_norm", _batch_norm),
        (torch, "instance_norm", _instance_norm),
        (torch, "group_norm", _group_norm),
        (torch, "cdist", _cdist),
        (functional, "hardsigmoid", _hardsigmoid),
    ):
        yield


@contextmanager
def _replaced(*replacements: tuple[object, str, object]) -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, plain in replacements:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, plain)
        yield


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _power_method(self: Any, matrix: Tensor, iterations: int) -> None:
    for _ in range(iterations):
        self._u = functional.normalize(matrix @ self._v, dim=0, eps=self.eps)
        self._v = functional.normalize(matrix.mH @ self._u, dim=0, eps=self.eps)


def _spectrally_normalised(self: SpectralNorm, module: nn.Module, do_power_iteration: bool) -> Tensor:
    weight, u, v = (getattr(module, f"{self.name}_{part}") for part in ("orig", "u", "v"))
    matrix = self.reshape_weight_to_matrix(weight)
    for _ in range(self.n_power_iterations if do_power_iteration else 0):
        v = functional.normalize(matrix.mT @ u, dim=0, eps=self.eps)
        u = functional.normalize(matrix @ v, dim=0, eps=self.eps)
    setattr(module, f"{self.name}_u", u)
    setattr(module, f"{self.name}_v", v)
    return weight / (u @ matrix @ v)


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
