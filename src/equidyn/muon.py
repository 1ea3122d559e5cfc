"""Muon for a whole network: torch's Muon on its filters, as matrices, and torch's AdamW on the rest."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim

from equidyn.errors import InputError

Layout = Callable[[Tensor], Tensor]
"""From a tensor of a weight's shape to a view of it, as `[matrices, outputs, *inputs]`."""

_MUON_SETTINGS = ("lr", "weight_decay", "momentum", "nesterov", "ns_steps", "adjust_lr_fn")
_ADAMW_SETTINGS = ("lr", "weight_decay", "betas", "eps")


class Muon(optim.Optimizer):
    """`torch.optim.Muon` for the filters and linear maps of `model`, and `torch.optim.AdamW` for the rest.

    Muon replaces a matrix's momentum U S V^T by about U V^T. A filter counts as a matrix with a row for each
    output, and a column for each input and tap. Filters that share a tensor, such as the banks of a relaxed
    layer or the groups of a grouped convolution, are a matrix each.

    The matrices are those of equidyn's convolutions, and of torch's linear, convolution and attention layers.
    Biases, norms, embeddings, mixing weights, offsets, depthwise filters, complex weights and all that other
    modules hold go to AdamW. A module of your own joins with a method `weight_matrices(tensor)`, which views
    a tensor of the shape of its `weight` as `[matrices, outputs, *inputs]`.

    Args:
        model: The network, whose layers tell a matrix from other weights.
        lr: The learning rate.
        weight_decay: Decoupled, and applied to all weights.
        momentum, nesterov, ns_steps: As for `torch.optim.Muon`.
        adjust_lr_fn: As there. The default scales Muon's steps to about the size of AdamW's, so that one rate
            serves both.
        adamw_lr: The learning rate of the other weights, if it is not `lr`.
        betas, eps: As for `torch.optim.AdamW`.

    Examples:
        >>> model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.GroupNorm(2, 8))
        >>> optimizer = Muon(model, lr=3e-3)
        >>> [(group["use_muon"], len(group["params"])) for group in optimizer.param_groups]
        [(True, 1), (False, 3)]
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        adjust_lr_fn: str = "match_rms_adamw",
        adamw_lr: float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError("Muon finds the filters by their layers. Pass the model, not its parameters.")
        self._layouts = _layouts(model)
        if not self._layouts:
            raise InputError(
                "Muon finds no filter or linear map in this model. Use AdamW, or give its layers a method "
                "weight_matrices."
            )
        groups: list[dict[str, Any]] = [{"params": list(self._layouts), "use_muon": True}]
        if others := [p for p in model.parameters() if p not in self._layouts]:
            groups.append({"params": others, "lr": lr if adamw_lr is None else adamw_lr})
        shared = {"lr": lr, "weight_decay": weight_decay, "use_muon": False}
        muon = {
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(groups, {**shared, **muon, "betas": tuple(betas), "eps": eps})
        for group in self.param_groups:  # torch checks the settings
            _optimizer_for(group, [torch.zeros(1, 1)])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_layouts": self._layouts}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, after calling `closure` if there is one. Returns its loss."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if not (weights := [p for p in group["params"] if p.grad is not None]):
                continue
            if group["use_muon"]:
                self._step_matrices(group, weights)
            else:
                adamw = _optimizer_for(group, weights)
                adamw.state = self.state
                adamw.step()
        return loss

    def _step_matrices(self, group: dict[str, Any], weights: list[Any]) -> None:
        """torch's Muon steps copies, since a transposed filter cannot be viewed as a matrix."""
        views, states = [], {}
        for weight in weights:
            layout, state = self._layouts[weight], self.state[weight]
            gradients = layout(weight.grad).flatten(2)
            if not state:
                state["momentum_buffer"] = gradients.new_zeros(gradients.shape)
            for view, gradient, buffer in zip(
                layout(weight), gradients, state["momentum_buffer"], strict=True
            ):
                matrix = view.flatten(1).clone()
                matrix.grad = gradient
                views.append(view)
                states[matrix] = {"momentum_buffer": buffer}
        muon = _optimizer_for(group, list(states))
        muon.state.update(states)
        muon.step()
        for view, matrix in zip(views, states, strict=True):
            view.copy_(matrix.view(view.shape))


def _optimizer_for(group: dict[str, Any], weights: list[Tensor]) -> optim.Optimizer:
    """Made for one step, so that schedulers and checkpoints have only our groups and state to deal with."""
    if group["use_muon"]:
        return optim.Muon(weights, **{name: group[name] for name in _MUON_SETTINGS})
    return optim.AdamW(weights, **{name: group[name] for name in _ADAMW_SETTINGS})


def _layouts(model: nn.Module) -> dict[Tensor, Layout]:
    found: dict[Tensor, Layout] = {}
    embeddings = {m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight not in embeddings and not weight.is_complex() and (layout := _layout(module, name)):
                found.setdefault(weight, layout)
    return found


def _layout(module: Any, name: str) -> Layout | None:
    """None for a weight that is no matrix."""
    if isinstance(module, nn.MultiheadAttention) and name.endswith("_proj_weight"):
        return partial(_split, count=3 if name == "in_proj_weight" else 1)
    if name != "weight":
        return None
    if hasattr(module, "weight_matrices"):
        return None if module.weight_matrices(module.weight) is None else module.weight_matrices
    if isinstance(module, nn.Linear):
        return partial(_split, count=1)
    if isinstance(module, nn.modules.conv._ConvNd) and not 1 < module.groups == module.in_channels:
        return partial(_split, count=module.groups, transposed=module.transposed)
    return None


def _split(weight: Tensor, count: int, transposed: bool = False) -> Tensor:
    matrices = weight.unflatten(0, (count, -1))
    return matrices.transpose(1, 2) if transposed else matrices
