"""The generalised Gauss-Newton matrix (Schraudolph 2002)."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from equidyn.curvature._operator import MeanOverBatches
from equidyn.errors import InputError, MeasurementError, check_choice
from equidyn.objective import (
    Objective,
    Parts,
    Product,
    RetainedGradient,
    Sweep,
    prepare_sweep,
    pull_back,
    retained_bytes,
)

_CHOOSE = "Pass outputs=<the module whose output goes into the criterion>, such as the last linear layer."


class GaussNewton(MeanOverBatches):
    """J^T H J, for the Jacobian J of a module's output and the loss's Hessian H by that output.

    It is the Hessian without the network's own curvature, and is positive semi-definite if the criterion
    is convex. Products are as for `Hessian`.

    Args:
        outputs: The module at whose output the loss is split, or its name; by default the model. If it
            is called several times, as in a rollout, all of its outputs count. What reaches the loss by
            another way, such as a penalty on the weights, adds nothing.
    """

    def __init__(self, objective: Objective, outputs: nn.Module | str | None = None) -> None:
        super().__init__(objective)
        if isinstance(outputs, str):
            modules = objective.model.named_modules(remove_duplicate=False)
            named = {name.replace("_orig_mod.", ""): module for name, module in modules}
            check_choice("module", outputs, named)
            outputs = named[outputs]
        if not isinstance(outputs, nn.Module | None):
            raise InputError(f"outputs is {outputs!r}. Pass a module of the model, or its name.")
        self.outputs = objective.model if outputs is None else outputs

    def _prepare(self) -> Sweep:
        return prepare_sweep(self.objective, ("Gauss-Newton", self.outputs), self._build, 4 / 3)

    def _build(self, forward: Callable[[], Tensor], parameters: Sequence[Tensor]) -> tuple[Product, int]:
        gate, outputs, name = _Gate(), list[Tensor](), type(self.outputs).__name__
        insert = partial(gate.insert, outputs)
        with self.outputs.register_forward_hook(lambda _, __, output: tree_map(insert, output)):
            loss = forward()
        if not outputs:
            raise InputError(
                f"loss_fn did not call {name}, or it gave no tensor that depends on the weights. {_CHOOSE}"
            )
        slope = RetainedGradient([loss], outputs)
        ends = [output for output, part in zip(outputs, slope.parts, strict=True) if part is not None]
        slopes = [part for part in slope.parts if part is not None]
        # Any vector would do but a constant one, which softmax ignores.
        ramps = [torch.arange(s.numel(), device=s.device).cos().to(s).view(s.shape) for s in slopes]
        curvatures = [part for part in pull_back(slopes, ends, ramps) if part is not None]
        if not curvatures:
            raise MeasurementError(
                f"The loss is linear in the output of {name}, so the Gauss-Newton "
                f"matrix would be zero. Does that module apply the criterion itself? {_CHOOSE}"
            )
        if not any(part.any() for part in curvatures):
            warnings.warn(
                "The Gauss-Newton matrix of a batch is zero, since the loss has no curvature by the "
                f"output of {name}. So it is with an L1 loss, or with log_softmax in that module.",
                stacklevel=2,
            )
        # J^T u is linear in u, so its derivative by u gives J v without forward mode.
        gate.is_open = True
        dummies = [torch.zeros_like(end, requires_grad=True) for end in ends]
        transposed = RetainedGradient(ends, parameters, dummies)
        pulled = transposed.parts

        def product(vector: Parts) -> Parts:
            tangents = pull_back(pulled, dummies, vector)
            gate.is_open = False
            curved = pull_back(slopes, ends, tangents)
            gate.is_open = True
            return pull_back(ends, parameters, curved)

        return product, retained_bytes(slope, transposed, others=ends)


class _Gate:
    """While it is shut, no gradient passes the outputs, so derivatives by one hold the later ones fixed."""

    is_open = False

    def insert(self, found: list[Tensor], leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            found.append(_Gated.apply(leaf, self))
            return found[-1].clone()  # the caller may change it in place
        if isinstance(getattr(leaf, "tensor", None), Tensor):  # escnn wraps its tensors
            leaf = copy.copy(leaf)
            leaf.tensor = self.insert(found, leaf.tensor)
        return leaf


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gate: _Gate) -> Tensor:
        ctx.gate = gate
        ctx.set_materialize_grads(False)
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient if ctx.gate.is_open else None, None
