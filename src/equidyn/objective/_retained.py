"""Gradients that keep their graph, so that each product with their Jacobian is one backward pass."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from equidyn.objective import _graph
from equidyn.objective._parameters import as_real, dense

Parts = Sequence[Tensor | None]
"""One tensor for each of some others. None stands for zeros."""


class RetainedGradient:
    """The gradient of `outputs` by `inputs`. `seeds` weights the outputs, unless there is one scalar."""

    def __init__(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Tensor] | None = None
    ) -> None:
        custom = _graph.custom_nodes(_graph.nodes_of(outputs))
        _graph.refuse_hidden_parameters(custom)
        if custom and seeds is None:
            # once_differentiable leaves its mark only where the incoming gradient is tracked.
            seeds = [torch.ones_like(outputs[0], requires_grad=True)]
        hooks = [node.register_hook(partial(_graph.refuse_opaque_backward, node.name())) for node in custom]
        try:
            with _graph.refusing_missing_derivatives():
                parts = torch.autograd.grad(outputs, inputs, seeds, create_graph=True, allow_unused=True)
        finally:
            for hook in hooks:
                hook.remove()
        self.parts: Parts = [dense(p) if p is not None and p.requires_grad else None for p in parts]
        self.used = [part is not None for part in parts]
        self.nodes = _graph.nodes_of(part for part in self.parts if part is not None)
        _graph.refuse_dropped_curvature(self.nodes)


def retained_bytes(*gradients: RetainedGradient, others: Sequence[Tensor] = ()) -> int:
    """The memory that keeping these gradients, and the graphs of `others`, takes."""
    nodes = _graph.nodes_of(others).union(*(gradient.nodes for gradient in gradients))
    parts = [part for gradient in gradients for part in gradient.parts if part is not None]
    return _graph.graph_bytes(nodes, [*parts, *others])


def pull_back(outputs: Parts, inputs: Sequence[Tensor], vectors: Parts) -> Parts:
    """The transposed Jacobian of `outputs` by `inputs`, times `vectors`. The graph stays."""
    pairs = [(o, v) for o, v in zip(outputs, vectors, strict=True) if o is not None and v is not None]
    if not pairs:
        return [None] * len(inputs)
    tracked, seeds = zip(*pairs, strict=True)
    with _graph.refusing_missing_derivatives():
        return torch.autograd.grad(tracked, inputs, seeds, retain_graph=True, allow_unused=True)


def add_parts(totals: Sequence[Tensor], parts: Parts, weight: float) -> None:
    pairs = [
        (total, as_real(part.detach())) for total, part in zip(totals, parts, strict=True) if part is not None
    ]
    if pairs:
        torch._foreach_add_(*zip(*pairs, strict=True), alpha=weight)
