"""Finding the nodes of an autograd graph that would drop derivatives without an error."""

from collections.abc import Iterable

from torch import Tensor

from equidyn.errors import MeasurementError

_SILENT_NODES = {
    "torch::autograd::Error": (
        "The loss passes through a function marked once_differentiable, whose curvature autograd would "
        "drop. Give it a differentiable backward, or use the op of the same name in equidyn.ops."
    ),
    "CheckpointFunctionBackward": (
        "The model uses reentrant activation checkpointing, which hides parameters from autograd.grad. "
        "Call checkpoint(..., use_reentrant=False)."
    ),
}


def refuse_hidden_derivatives(tensors: Iterable[Tensor]) -> None:
    pending = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if node.name() in _SILENT_NODES:
            raise MeasurementError(_SILENT_NODES[node.name()])
        pending += [parent for parent, _ in node.next_functions]
