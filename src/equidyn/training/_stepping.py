"""How an optimiser wants to be driven, beyond one `step(closure)` for each batch."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, optim

TRAINING_WEIGHTS = "training_weights"
"""A checkpoint's key for the weights that an averaging optimiser steps. Its `state_dict` has the average."""


@dataclass(frozen=True)
class Stepping:
    """What a trial has shown of an optimiser. The defaults hold for those that `optimizer.name` chooses.

    Attributes:
        needs_gradient_first: Its `step` reads the gradients without calling the closure for them.
        repeats_closure: It evaluates the loss several times in a step, as L-BFGS does.
        state_bytes: The size of its state, if that was measured.
    """

    needs_gradient_first: bool = False
    repeats_closure: bool = False
    state_bytes: int | None = None

    def prepare(self, optimizer: Any) -> None:
        """Make a new optimiser ready for `step(closure=...)`."""
        if self.needs_gradient_first:
            optimizer.register_step_pre_hook(_call_closure_first)
        if is_averaging(optimizer):
            optimizer.train()


def _call_closure_first(optimizer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if closure := kwargs.get("closure"):  # under a gradient scaler, Lightning has called it
        closure()
    return args, kwargs if "closure" in inspect.signature(type(optimizer).step).parameters else {}


def is_averaging(optimizer: object) -> bool:
    """Whether its `eval()` swaps in other weights until `train()`, as with the schedule-free optimisers."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def parameters_of(module: nn.Module) -> dict[str, Tensor]:
    """Copies, under their keys in the state dict."""
    return {name: p.detach().clone() for name, p in module.named_parameters(remove_duplicate=False)}


@torch.no_grad()
def set_parameters(module: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Copy back what `parameters_of` gave."""
    for name, parameter in module.named_parameters():
        parameter.copy_(values[name])


def averaged_parameters(module: nn.Module, optimizer: optim.Optimizer) -> dict[str, Tensor]:
    """The weights that an averaging optimiser offers for evaluation. `module` keeps its own, to the bit.

    `train()` undoes `eval()` only up to rounding, so a run would depend on when it was validated or saved.
    """
    trained = parameters_of(module)
    optimizer.eval()  # type: ignore[attr-defined]
    averaged = parameters_of(module)
    optimizer.train()  # type: ignore[attr-defined]
    set_parameters(module, trained)
    return averaged
