"""Cheaper graphs for the gradients of the operations on which torch's second derivative wastes most.

The gradients keep their values and their first derivatives. Higher derivatives are not kept.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from equidyn.objective._graph import nodes_of

Gradients = tuple[Tensor | None, ...]

_SETTINGS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


@contextmanager
def regrafting(loss: Tensor) -> Iterator[None]:
    """A block in which the gradient of `loss`, taken with `create_graph`, gets the cheaper graph."""
    hooks = {"ConvolutionBackward0": _convolution, "GeluBackward0": _gelu}
    with ExitStack() as stack:
        for node in nodes_of([loss]):
            if hook := hooks.get(node.name()):
                stack.enter_context(node.register_hook(hook))
        yield


def _maker(gradients: Gradients, name: str) -> Any:
    """The node of this name that made all the gradients; None if a hook of the user's has changed one.

    Saved tensors are read from it, since under checkpointing the forward node gives its own only once.
    """
    parts = {i: part for i, part in enumerate(gradients) if part is not None}
    node = next((part.grad_fn for part in parts.values()), None)
    untouched = all(part.grad_fn is node and part.output_nr == i for i, part in parts.items())
    return node if node is not None and node.name() == name and untouched else None


def _gelu(gradients: Gradients, _: Gradients) -> Gradients | None:
    """Keep g f''(x) in place of g, where torch works it out again for each product."""
    node = _maker(gradients, "GeluBackwardBackward0")
    if node is None or node._saved_approximate != "none":
        return None
    g, x = node._saved_grad_output, node._saved_self
    fixed = x.detach()
    square = fixed.square()
    curvature = g.detach() * ((2 - square) * (-square / 2).exp() / math.sqrt(2 * math.pi))
    return (_GeluGradient.apply(g, x, curvature, gradients),)


class _GeluGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, g: Tensor, x: Tensor, curvature: Tensor, values: tuple[Tensor]) -> Tensor:
        ctx.save_for_backward(x, curvature)
        ctx.set_materialize_grads(False)
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, u: Tensor | None) -> Gradients:
        if u is None:
            return (None,) * 4
        x, curvature = ctx.saved_tensors
        return torch.ops.aten.gelu_backward.default(u, x), u * curvature, None, None


def _convolution(gradients: Gradients, _: Gradients) -> Gradients | None:
    """Torch convolves by whole images, one group at a time, and differentiates even by the data."""
    node = _maker(gradients, "ConvolutionBackwardBackward0")
    if node is None:
        return None
    settings = [getattr(node, f"_saved_{name}") for name in _SETTINGS]
    g, x, w = node._saved_grad_output, node._saved_input, node._saved_weight
    return _ConvolutionGradients.apply(g, x, w, settings, gradients)


class _ConvolutionGradients(torch.autograd.Function):
    """The gradients of y = conv(x, w) + b by (x, w, b), for the gradient g by y.

    They are bilinear, so the kernels of a training step give the derivatives of their product with (u, v, c):

        by g:        conv(u, w) + conv(x, v) + c
        by x and w:  the gradients of conv(u, v) by u and v, for the same g
    """

    @staticmethod
    def forward(ctx: Any, g: Tensor, x: Tensor, w: Tensor, settings: list[Any], values: Gradients) -> Any:
        ctx.save_for_backward(g, x, w)
        ctx.settings = settings
        ctx.set_materialize_grads(False)
        return tuple(None if value is None else value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, u: Tensor | None, v: Tensor | None, c: Tensor | None) -> Gradients:
        (g, x, w), (needs_g, needs_x, needs_w, *_) = ctx.saved_tensors, ctx.needs_input_grad
        by_g = by_x = by_w = None
        if needs_g:
            if v is not None:
                by_g = torch.convolution(x, v, c, *ctx.settings)
            elif c is not None:
                by_g = c.reshape(-1, *[1] * (g.ndim - 2)).expand_as(g)
            if u is not None:
                term = torch.convolution(u, w, None, *ctx.settings)
                by_g = term if by_g is None else term.add_(by_g)
        wanted = [needs_x and v is not None, needs_w and u is not None, False]
        if any(wanted):  # x or w stands in for a missing vector, of which only the shape counts
            by_x, by_w, _ = torch.ops.aten.convolution_backward.default(
                g, x if u is None else u, w if v is None else v, None, *ctx.settings, wanted
            )
        # Some kernels return more than they are asked for.
        return by_g, by_x if wanted[0] else None, by_w if wanted[1] else None, None, None
