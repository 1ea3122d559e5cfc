"""Noticing a loss that is piecewise linear in the network's output."""

import re
import warnings
from typing import Any

from equidyn.objective import Objective, nodes_from

_KINK = re.compile(r"(Abs|L1Loss|Relu|Clamp(Min|Max)?|Maximum|Minimum|Multi(label)?MarginLoss)Backward")
_LINEAR = re.compile(
    r"(Mean|Sum|Nansum|Add|Sub|Rsub|Neg|Stack|Cat|(Unsafe)?View|Reshape\w*|(Uns|S)queeze|Select|Slice|Index\w*"
    r"|Clone|ToCopy|Expand|Permute|Transpose|Where|Masked(Fill|Select))Backward"
)
_USES_DATA = re.compile(r"(Mul|Dot|(Add|B|Addb|Baddb)?[Mm][mv]|Linear|Convolution|Embedding)Backward")


def warn_about_kinks(objective: Objective) -> None:
    """Warn if a term of the loss is an absolute value or a hinge. An L1 penalty on weights does not count."""
    with objective.measuring():
        terms = nodes_from([objective.loss_with_graph(0).grad_fn], follow=_is_linear)
        found = any(_USES_DATA.match(node.name()) for node in nodes_from(filter(_is_kink, terms)))
    if found:
        warnings.warn(
            "The loss has kinks, as an L1 or hinge loss does, and derivatives see no curvature there. These "
            "measurements leave out the loss's own curvature, which is usually most of it. Use a smooth loss "
            "(MSE or Huber), or measure Sharpness, which needs no second derivative.",
            stacklevel=1,
        )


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
