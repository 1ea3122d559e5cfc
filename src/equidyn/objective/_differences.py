"""Comparing autograd's derivatives of a function with its central differences, in float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from equidyn.objective._evaluator import NonFiniteLoss
from equidyn.objective._graph import nodes_of, refuse_hidden_parameters, refusing_missing_derivatives
from equidyn.objective._parameters import as_tensors, assign, flatten, unflatten
from equidyn.objective._retained import RetainedGradient, add_parts, pull_back
from equidyn.precision import is_narrow
from equidyn.seeds import private_generator

# For each try: the step, and the offset from the kinks that weights start on, both as shares of every
# tensor's size; and the least size. A step of 1e-8 of weights of norm 100 is 1e-6 long. Shorter steps cross
# fewer kinks, and longer ones have less rounding. The last tries suit weights whose own scale is tiny.
_TRIES = (
    (1e-8, 1e-2, 0.1),
    (1e-7, 1e-2, 0.1),
    (1e-9, 1e-2, 0.1),
    (1e-6, 1e-3, 0.1),
    (1e-10, 1e-3, 0.1),
    (1e-8, 1e-4, 0.0),
    (1e-7, 1e-4, 0.0),
)
_TOLERANCE = 1e-5
_WORST_RESOLUTION = 1e-3
_ROUNDING = 1e-15


class Inconclusive(Exception):
    """The differences cannot tell whether autograd is right."""


@dataclass(frozen=True)
class Mismatch:
    """The first derivative that is wrong, of `order` 1 or 2, and its `error` relative to its size."""

    order: int
    error: float


@dataclass(frozen=True)
class _Comparison:
    """The `gap` between two values of a derivative of this `size`, and the `noise` of the differences."""

    gap: float
    size: float
    noise: float

    @property
    def differs(self) -> bool:
        return not self.gap <= _TOLERANCE * self.size + 10 * self.noise

    @property
    def is_resolved(self) -> bool:
        return 10 * self.noise <= _WORST_RESOLUTION * self.size or not self.size


def find_mismatch(
    function: Callable[[], Tensor],
    variables: Sequence[Tensor],
    order: int,
    frozen_rows: Sequence[tuple[Tensor, int]] = (),
) -> Mismatch | None:
    """Compare the derivatives of a scalar `function` up to `order`, along random directions.

    The gradient is compared with differences of the function, and the Hessian with differences of the
    gradient. Where the forward and backward differences disagree, a kink lies between or rounding is too
    large, and another point and step are tried. A mismatch must show at two. `frozen_rows` of the
    `variables` count as constants.
    """
    start = flatten([variable.detach() for variable in variables])
    generator = private_generator(0, "derivative check")

    def sizes_from(least: float) -> Tensor:
        sizes = start.clone()
        for variable, size in zip(variables, unflatten(sizes, variables), strict=True):
            size.copy_(size.square().mean().sqrt().clamp(min=least))
            for row in (row for tensor, row in frozen_rows if tensor is variable):
                size[row] = 0
        return sizes

    def draw() -> Tensor:
        return torch.randn(len(start), generator=generator, device="cpu").to(start)

    mismatches = []
    try:
        for step, offset, least in _TRIES:
            sizes = sizes_from(least)
            try:
                found = _compare(
                    function, variables, order, start + offset * sizes * draw(), sizes * draw(), sizes, step
                )
            except NonFiniteLoss:  # the point has left the function's domain
                continue
            if wrong := [Mismatch(n, c.gap / (c.size or 1)) for n, c in enumerate(found, 1) if c.differs]:
                mismatches.append(wrong[0])
                if len(mismatches) == 2:
                    return max(mismatches, key=lambda mismatch: mismatch.error)
            elif sizes.any() and all(comparison.is_resolved for comparison in found):
                return None
    finally:
        assign(variables, start)
    raise Inconclusive("the loss is too rough or too flat for finite differences")


def _compare(
    function: Callable[[], Tensor],
    variables: Sequence[Tensor],
    order: int,
    point: Tensor,
    direction: Tensor,
    sizes: Tensor,
    step: float,
) -> list[_Comparison]:
    def evaluate(t: float) -> Tensor:
        assign(variables, point + t * direction)
        return function()

    def value_and_gradient(t: float) -> tuple[Tensor, Tensor]:
        value = evaluate(t)
        nodes = nodes_of([value])
        refuse_hidden_parameters(nodes)
        if any(is_narrow(output.dtype) for node in nodes for output in node._input_metadata):
            raise Inconclusive("part of the loss stays in a lower precision")
        if not value.requires_grad:
            return value, torch.zeros_like(point)
        with refusing_missing_derivatives():  # where the loss itself holds a derivative
            return value.detach(), flatten(torch.autograd.grad(value, variables, materialize_grads=True))

    def hessian_product() -> Tensor:
        product, value = torch.zeros_like(point), evaluate(0)
        if value.requires_grad:
            retained = RetainedGradient([value], variables)
            parts = pull_back(retained.parts, variables, as_tensors(direction, variables))
            add_parts(unflatten(product, variables), parts, 1.0)
        return product

    def norm(vector: Tensor) -> Tensor:
        return (sizes * vector).norm()

    (before, behind), (value, gradient), (after, ahead) = map(value_and_gradient, (-step, 0, step))
    slope, change = (after - before) / (2 * step), (ahead - behind) / (2 * step)
    # What is left of the second difference, without the curvature, is from rounding or a kink.
    rest = (after - 2 * value + before) / step - step * (change @ direction).nan_to_num()
    size = slope.abs().maximum(norm(gradient.nan_to_num()))
    rows = [(gradient @ direction - slope).abs(), size, rest.abs() / 2 + _ROUNDING * value.abs() / step]
    if order == 2:
        product = hessian_product()
        # A loss without curvature still has a scale: that of its gradient.
        size = norm(change).maximum(norm(product.nan_to_num())).maximum(1e-2 * norm(gradient))
        noise = (norm(ahead - 2 * gradient + behind) / 2 + _ROUNDING * norm(gradient)) / step
        rows += [norm(product - change), size, noise]
    return [_Comparison(*row) for row in torch.stack(rows).view(-1, 3).tolist()]
