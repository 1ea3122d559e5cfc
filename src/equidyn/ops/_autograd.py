"""Reverse mode, forward mode and vmap for the partial derivatives of the form, to any order."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import _pop_mode_temporarily

from equidyn.ops import _library
from equidyn.ops._form import (
    BIAS,
    COORDINATES,
    COTANGENT,
    FIRST_DIRECTION,
    INPUT,
    MASK,
    WEIGHT,
    Operands,
    Options,
    Request,
    forward_request,
    partial_dtype,
    partial_shape,
    present,
)
from equidyn.ops._layout import can_lift_mode
from equidyn.ops._plan import Plan


def partials(options: Options, operands: Operands, places: Mapping[int, bool]) -> dict[int, Tensor]:
    """The form's derivatives by the operands at `places`, which may be directions too. Differentiable.

    A place maps to whether its result is to stay in the working dtype.
    """
    results: dict[int, Tensor] = {}
    if wanted := tuple(place for place in places if place < FIRST_DIRECTION):
        request = Request(options, wanted, tuple(place for place in wanted if places[place]))
        results.update(zip(wanted, _apply(request, operands), strict=True))
    # The form is linear in a direction, and its slope there is the gradient by the point without it.
    for pair in range(FIRST_DIRECTION, len(operands), 2):
        if point := {COORDINATES + half: places[pair + half] for half in (0, 1) if pair + half in places}:
            without = partials(options, [*operands[:pair], *operands[pair + 2 :]], point)
            results.update((pair + place - COORDINATES, value) for place, value in without.items())
    return results


def _terms(operands: Operands, along: Mapping[int, Tensor]) -> Iterator[tuple[Operands, set[int]]]:
    """The forms that add up to the form's derivative along `along`, each with the places it leaves out."""

    def replaced(changes: Mapping[int, Tensor | None]) -> tuple[list[Tensor | None], set[int]]:
        return [changes.get(place, operand) for place, operand in enumerate(operands)], set(changes)

    if COTANGENT in along:
        yield replaced({COTANGENT: along[COTANGENT]})
    if INPUT in along:
        yield replaced({INPUT: along[INPUT], BIAS: None})
    if WEIGHT in along or BIAS in along:
        weight = along[WEIGHT] if WEIGHT in along else torch.zeros_like(present(operands[WEIGHT]))
        yield replaced({WEIGHT: weight, BIAS: along.get(BIAS)})
    if COORDINATES in along or MASK in along:
        term, unused = replaced({BIAS: None})
        yield [*term, along.get(COORDINATES), along.get(MASK)], unused
    for pair in range(FIRST_DIRECTION, len(operands), 2):
        if pair in along or pair + 1 in along:
            yield replaced({pair: along.get(pair), pair + 1: along.get(pair + 1)})


def _second_partials(
    options: Options,
    operands: Operands,
    along: Mapping[int, Tensor],
    dtypes: Mapping[int, torch.dtype],
    add: Callable[[Tensor, Tensor], Tensor],
) -> dict[int, Tensor]:
    """The form's Hessian times `along`, at the places in `dtypes`. It is symmetric, so it serves both modes.

    The kernel rounds a result if it is the only term. Any other is left for the caller to round.
    """
    terms = list(_terms(operands, along))
    totals: dict[int, Tensor] = {}
    for term, unused in terms:
        places = {
            place: partial_dtype(term, place) != dtype or sum(place not in other for _, other in terms) > 1
            for place, dtype in dtypes.items()
            if place not in unused
        }
        for place, value in partials(options, term, places).items():
            totals[place] = add(totals[place], value) if place in totals else value
    return totals


def _given(places: Iterable[int], values: Iterable[Tensor | None]) -> dict[int, Tensor]:
    return {place: value for place, value in zip(places, values, strict=True) if value is not None}


def _gradients(
    request: Request, operands: Operands, needs: Sequence[bool], gradients: Operands
) -> list[Tensor | None]:
    if can_lift_mode():
        with _pop_mode_temporarily():
            return _gradients(request, operands, needs, gradients)
    needed = {place: present(operands[place]).dtype for place, is_needed in enumerate(needs) if is_needed}
    along = _given(request.wanted, gradients)
    # The terms are new tensors, so unless a transform is recording, the first can take the sum.
    add = torch.add if _is_recorded((*operands, *gradients)) or _is_legacy_batched(gradients) else Tensor.add_
    totals = _second_partials(request.options, operands, along, needed, add)
    # Autograd rounds each gradient to the dtype of its operand.
    return [totals.get(place) for place in range(len(operands))]


class _Partials(torch.autograd.Function):
    @staticmethod
    def forward(request: Request, *operands: Tensor | None) -> tuple[Tensor, ...]:
        with torch._C._AutoDispatchBelowAutograd():
            return _library.call(request, operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.request, *operands = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx.request, ctx.saved_tensors, ctx.needs_input_grad[1:], gradients)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        request, operands = ctx.request, ctx.saved_tensors
        along = _given(range(len(operands)), tangents)
        dtypes = {place: request.dtype(operands, place) for place in request.wanted}
        add = partial(TangentSum.apply, request.options.dtype)
        totals = _second_partials(request.options, operands, along, dtypes, add)

        def tangent(place: int, dtype: torch.dtype) -> Tensor:
            if place not in totals:
                return operands[INPUT].new_zeros(partial_shape(operands, place), dtype=dtype)
            return totals[place] if totals[place].dtype == dtype else TangentSum.apply(dtype, totals[place])

        return tuple(tangent(place, dtype) for place, dtype in dtypes.items())

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], request: Request, *operands: Tensor | None) -> Any:
        size, dims = info.batch_size, in_dims[1:]
        # The mapped axis joins the batch, unless each of its entries has its own filter or filter gradient.
        # Then it joins the channels, as that many more weight groups and offset groups.
        as_groups = any(dims[place] is not None or place in request.wanted for place in (WEIGHT, BIAS))

        def axis(place: int) -> int:
            return 1 if as_groups and place not in (WEIGHT, BIAS) else 0

        folded, lengths = list(operands), {}
        for place, operand in enumerate(operands):
            if operand is not None and (as_groups or place not in (WEIGHT, BIAS)):
                whole = _mapped_first(operand, dims[place], size).movedim(0, axis(place))
                lengths[place] = whole.shape[axis(place) + 1]
                folded[place] = whole.flatten(axis(place), axis(place) + 1)
        lengths[COTANGENT] = lengths[WEIGHT if as_groups else INPUT]

        pairs = zip(request.wanted, _Partials.apply(request, *folded), strict=True)
        results = tuple(result.unflatten(axis(place), (size, lengths[place])) for place, result in pairs)
        return results, tuple(map(axis, request.wanted))


class _ReversePartials(torch.autograd.Function):
    """`_Partials` for reverse mode alone, by a plan if the caller has one.

    Transforms need a `setup_context`, and with one torch inspects the signature of `forward` at every call.
    """

    @staticmethod
    def forward(
        ctx: Any, request: Request, plan: Plan | None, *operands: Tensor | None
    ) -> tuple[Tensor, ...]:
        ctx.request = request
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        if plan is None:
            return _Partials.forward(request, *operands)
        return tuple(_library.execute(plan, operands).values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx.request, ctx.saved_tensors, ctx.needs_input_grad[2:], gradients)


def _mapped_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


class TangentSum(torch.autograd.Function):
    """`apply(dtype, *terms)` adds the terms of a custom `jvp`, and casts the sum.

    A plain sum or cast there would silently drop the tangents of an outer forward mode.
    """

    @staticmethod
    def forward(dtype: torch.dtype, *terms: Tensor) -> Tensor:
        return reduce(torch.add, terms).to(dtype, copy=len(terms) == 1)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.dtype, ctx.count = inputs[0], len(inputs) - 1

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradients * ctx.count

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> Tensor:
        return TangentSum.apply(ctx.dtype, *tangents)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], dtype: torch.dtype, *terms: Tensor) -> Any:
        pairs = zip(terms, in_dims[1:], strict=True)
        return TangentSum.apply(dtype, *(_mapped_first(term, dim, info.batch_size) for term, dim in pairs)), 0


def _is_transformed() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _needs_graph(tensors: Operands) -> bool:
    for one in tensors:
        if one is not None and one.requires_grad:
            return torch.is_grad_enabled()
    return False


def _is_recorded(tensors: Operands) -> bool:
    """Whether reverse mode, forward mode or a transform may be recording what happens to the tensors."""
    return _is_transformed() or _needs_graph(tensors)


def _is_legacy_batched(tensors: Iterable[Tensor | None]) -> bool:
    return any(one is not None and torch._C._functorch.is_legacy_batchedtensor(one) for one in tensors)


def _apply(request: Request, operands: Operands) -> tuple[Tensor, ...]:
    # `is_grads_batched=True` wraps tensors so that a Function silently records no graph. The operator is
    # called once for each entry instead, with the wrappers off.
    if _is_legacy_batched(operands):
        return _library.call(request, operands)
    if _is_transformed():
        return _Partials.apply(request, *operands)
    if _needs_graph(operands):
        return _ReversePartials.apply(request, None, *operands)
    return _Partials.forward(request, *operands)


_library.register_autograd(lambda request, operands: _Partials.apply(request, *operands))


def evaluate(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    coordinates: Tensor,
    mask: Tensor | None,
    integers: tuple[int, ...],
    cubic_a: float,
    wide: bool,
) -> Tensor:
    """The forward pass of either operation, on checked tensors. It has the input's dtype, unless `wide`."""
    request = forward_request(input.dtype, integers, cubic_a, wide)
    return _apply(request, (None, input, weight, bias, coordinates, mask))[0]


def evaluate_by(plan: Plan, operands: Operands) -> Tensor:
    """`evaluate`, for operands whose plain signature has this plan."""
    if forward_ad._current_level >= 0:
        return _Partials.apply(plan.request, *operands)[0]
    if _needs_graph(operands):
        return _ReversePartials.apply(plan.request, plan, *operands)[0]
    return _library.execute(plan, operands)[COTANGENT]
