"""Noticing a loss that is piecewise linear in the network's output."""

import re
import warnings
from collections.abc import Iterator
from typing import Any

from equidyn.objective import Objective

_KINK = re.compile(r"(Abs|L1Loss|Relu|Clamp(Min|Max)?|Maximum|Minimum|Multi(label)?MarginLoss)Backward")
_LINEAR = re.compile(
    r"(Mean|Sum|Nansum|Add|Sub|Rsub|Neg|Stack|Cat|(Unsafe)?View|Reshape\w*|(Uns|S)queeze|Select|Slice|Index\w*"
    r"|Clone|ToCopy|Expand|Permute|Transpose|Where|Masked(Fill|Select))Backward"
)
_USES_DATA = re.compile(r"(Mul|Dot|(Add|B|Addb|Baddb)?[Mm][mv]|Linear|Convolution|Embedding)Backward")


def warn_about_kinks(objective: Objective) -> None:
    """Warn if a term of the loss is an absolute value or a hinge. An L1 penalty on weights does not count."""
    with objective.measuring():
        loss = objective.loss_with_graph(0)
        kinks = filter(_is_kink, _descend(loss.grad_fn, only_linear=True))
        found = any(_USES_DATA.match(n.name()) for kink in kinks for n in _descend(kink, only_linear=False))
    if found:
        warnings.warn(
            "The loss has kinks, as an L1 or hinge loss does, and derivatives see no curvature there. These "
            "measurements leave out the loss's own curvature, which is usually most of it. Use a smooth loss "
            "(MSE or Huber), or measure Sharpness, which needs no second derivative.",
            stacklevel=1,
        )


def _descend(root: Any, only_linear: bool) -> Iterator[Any]:
    pending, seen = [root], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            if not only_linear or _is_linear(node):
                pending += [parent for parent, _ in node.next_functions]


def _is_linear(node: Any) -> bool:
    tracked = [parent is not None for parent, _ in node.next_functions]
    if node.name().startswith("MulBackward"):
        return sum(tracked) == 1
    if node.name().startswith("DivBackward"):
        return not any(tracked[1:])
    return bool(_LINEAR.match(node.name()))


def _is_kink(node: Any) -> bool:
    if "NormBackward" in node.name():
        return getattr(node, "_saved_ord", None) == 1 or getattr(node, "_saved_p", None) == 1
    return bool(_KINK.match(node.name()))
