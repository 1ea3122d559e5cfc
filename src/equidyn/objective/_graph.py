"""Autograd graphs: keeping one for Hessian-vector products, its size, and nodes that drop derivatives."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from equidyn.errors import MeasurementError
from equidyn.objective._parameters import as_real, dense

Parts = Sequence[Tensor | None]
"""One tensor for each of some others. None stands for zeros."""


BatchProduct = Callable[[Parts], Parts]
"""One batch's matrix, applied to a vector that is cut into the shapes of the parameters."""

Builder = Callable[[Callable[[], Tensor], Sequence[Tensor]], tuple[BatchProduct, int]]
"""From a batch's forward pass and the parameters, to its `BatchProduct` and the bytes that this holds."""


def build_hessian(forward: Callable[[], Tensor], parameters: Sequence[Tensor]) -> tuple[BatchProduct, int]:
    """The `Builder` of the Hessian. Each Hessian-vector product is one backward pass (Pearlmutter 1994)."""
    gradient = RetainedGradient([forward()], parameters)
    parts = gradient.parts
    return lambda vector: pull_back(parts, parameters, vector), retained_bytes(gradient)


class RetainedGradient:
    """The gradient of `outputs` by `inputs`, as `parts` that keep their graph.

    `seeds` weights the outputs, unless there is one scalar.
    """

    def __init__(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Tensor] | None = None
    ) -> None:
        custom = custom_nodes(nodes_of(outputs))
        refuse_hidden_parameters(custom)
        if custom and seeds is None:
            # once_differentiable leaves its mark only where the incoming gradient is tracked.
            seeds = [torch.ones_like(outputs[0], requires_grad=True)]
        hooks = [node.register_hook(partial(refuse_opaque_backward, node.name())) for node in custom]
        try:
            with refusing_missing_derivatives():
                parts = torch.autograd.grad(outputs, inputs, seeds, create_graph=True, allow_unused=True)
        finally:
            for hook in hooks:
                hook.remove()
        self.parts: Parts = [dense(p) if p is not None and p.requires_grad else None for p in parts]
        self.used = [part is not None for part in parts]
        self.nodes = nodes_of(part for part in self.parts if part is not None)
        if any(node.name() == "torch::autograd::Error" for node in self.nodes):
            raise MeasurementError(
                "The loss passes through a function marked once_differentiable, whose curvature autograd "
                f"would drop. {NO_SECOND_DERIVATIVE}"
            )


def retained_bytes(*gradients: RetainedGradient, others: Sequence[Tensor] = ()) -> int:
    """The memory that keeping these gradients, and the graphs of `others`, takes."""
    nodes = nodes_of(others).union(*(gradient.nodes for gradient in gradients))
    parts = [part for gradient in gradients for part in gradient.parts if part is not None]
    return graph_bytes(nodes, [*parts, *others])


def pull_back(outputs: Parts, inputs: Sequence[Tensor], vectors: Parts) -> Parts:
    """The transposed Jacobian of `outputs` by `inputs`, times `vectors`. The graph stays."""
    pairs = [(o, v) for o, v in zip(outputs, vectors, strict=True) if o is not None and v is not None]
    if not pairs:
        return [None] * len(inputs)
    tracked, seeds = zip(*pairs, strict=True)
    with refusing_missing_derivatives():
        return torch.autograd.grad(tracked, inputs, seeds, retain_graph=True, allow_unused=True)


def add_parts(totals: Sequence[Tensor], parts: Parts, weight: float) -> None:
    pairs = [
        (total, as_real(part.detach())) for total, part in zip(totals, parts, strict=True) if part is not None
    ]
    if pairs:
        torch._foreach_add_(*zip(*pairs, strict=True), alpha=weight)


NO_SECOND_DERIVATIVE = (
    "Pass finite_difference=True, or give it a differentiable backward. "
    "For grid_sample and deform_conv2d, pass intercept=True to the objective."
)
UNKEEPABLE = sys.maxsize
"""The size of a value that must be used at once, whatever the cache's limit."""
_NODE_BYTES = 512  # about what a node and the headers of its tensors take


def nodes_of(tensors: Iterable[Tensor]) -> set[Any]:
    """All nodes of these tensors' autograd graphs."""
    return nodes_from(tensor.grad_fn for tensor in tensors)


def nodes_from(roots: Iterable[Any], follow: Callable[[Any], bool] | None = None) -> set[Any]:
    """These autograd nodes and all that they depend on, or only through nodes for which `follow` is true."""
    pending, seen = list(roots), set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if follow is None or follow(node):
                pending += [parent for parent, _ in node.next_functions]
    return seen


def custom_nodes(nodes: Iterable[Any]) -> list[Any]:
    """The nodes whose backward is someone's Python code."""
    return [node for node in nodes if isinstance(node, BackwardCFunction)]


def refuse_hidden_parameters(nodes: Iterable[Any]) -> None:
    """The guard replaces torch's own reentrant checkpointing, but other libraries have theirs."""
    if any(node.name() == "CheckpointFunctionBackward" for node in custom_nodes(nodes)):
        raise MeasurementError(
            "The model uses a reentrant activation checkpointing of its own, which hides parameters from "
            "autograd.grad. Use torch.utils.checkpoint, or turn checkpointing off."
        )


def refuse_opaque_backward(name: str, results: Sequence[Tensor | None], incoming: Sequence[Any]) -> None:
    """A hook for a custom node. Its results are linear in what comes in, so they must have a graph too."""
    tracked = any(gradient is not None and gradient.requires_grad for gradient in incoming)
    if tracked and any(r is not None and not r.requires_grad and r.any() for r in results):
        raise MeasurementError(
            f"{name} computes outside autograd, so its curvature would be dropped. {NO_SECOND_DERIVATIVE}"
        )


@contextmanager
def refusing_missing_derivatives() -> Iterator[None]:
    """Turns torch's errors about a backward pass that it cannot differentiate into a refusal with a fix."""
    try:
        yield
    except RuntimeError as error:
        if not re.search("derivative for|support automatic differentiation", str(error)):
            raise
        raise MeasurementError(
            f"An operation in the loss has no second derivative: {error}. {NO_SECOND_DERIVATIVE}"
        ) from error


def graph_bytes(nodes: set[Any], results: Iterable[Tensor]) -> int:
    """The memory that keeping `results` and their `nodes` takes, beside that of the weights.

    It is `UNKEEPABLE` if a hook supplies a saved tensor. Activation checkpointing does, by running modules
    again, and by then they would hold the attributes and buffers that another batch left.
    """
    tensors, weights = list(results), []
    for node in nodes:
        for name in _saved_names(node.__class__):
            saved = getattr(node, name)
            for one in filter(None, saved if isinstance(saved, tuple | list) else [saved]):
                if one.unpack_hook is not None:
                    return UNKEEPABLE
                tensors.append(one.data)
        if isinstance(node, BackwardCFunction):
            tensors += vars(node).values()
        elif isinstance(leaf := getattr(node, "variable", None), torch.nn.Parameter):
            weights.append(leaf)
    shared = _storages(weights)
    own = sum(size for address, size in _storages(tensors).items() if address not in shared)
    return own + _NODE_BYTES * len(nodes)


@cache
def _saved_names(kind: Any) -> list[str]:
    # The raw form does not unpack, which under checkpointing would run the model again.
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _storages(candidates: Iterable[object]) -> dict[int, int]:
    strided = (t for t in candidates if isinstance(t, Tensor) and t.layout == torch.strided)
    storages = (t.untyped_storage() for t in strided if not t._is_zerotensor())
    return {storage._cdata: storage.nbytes() for storage in storages}
