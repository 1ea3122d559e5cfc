"""The Lie derivative of a model's output as a sum over its layers (Gruver et al. 2023).

Let L a be the rate at which a motion changes an activation a. A layer b = h(a_1, a_2, ...) has the Lie
derivative sum_i J_i L a_i - L b, and its term is that, carried to the output y by dy/db. Each L a is added
by the layers that take a and subtracted by the one that makes it, so on any graph the terms add up to
J L x - L y.

One backward pass from a direction u of the output gives <u, term> for all layers at once: it is the sum of
<gradient, L a> over what enters the layer, minus that over what leaves it.
"""

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from equidyn.errors import InputError, MeasurementError
from equidyn.symmetry._declared import Declared, declared_action
from equidyn.symmetry._equivariance import as_reals, check_real, norms
from equidyn.symmetry._fields import Action, Undefined, box
from equidyn.symmetry._layouts import Layout, Layouts, Tokens
from equidyn.symmetry._lie import Jacobian, output_stride, rates
from equidyn.symmetry._trace import Activation, Crossing, Layer, Recorder, Trace

_MAX_ROUNDING = 30  # what a deep network accumulates, in units of one operation's rounding error
_DIFFERENCE_ERROR = 1e-9  # of a central difference in float64
_MAX_NAMED_OPERATIONS = 4


@dataclass(frozen=True)
class LieTerms:
    """The terms of one batch's Lie derivative D under one motion; float64, on the CPU.

    Attributes:
        layers: Their names, in the order of their calls.
        projections: `[layers, examples]`: `<term, D> / ||D||`. They add up to `total`.
        norms: `[layers, examples]`: `||term||`. None without directions.
        total: `[examples]`: `||D||`.
        rounding: `[examples]`: the `total` that rounding alone could cause.
    """

    layers: list[str]
    projections: Tensor
    norms: Tensor | None
    total: Tensor
    rounding: Tensor


class Attribution:
    """Splits the Lie derivatives of `jacobian.f` among the layers of a model.

    Args:
        jacobian: Of the function that runs the model.
        modules: The model's modules by name.
        types: `(in_type, out_type)` for some of those names.
        tokens: The declared grids. None refuses a model with tokens.
        motions: Of `"rotation"`, `"translation"` and `"scale"`.
        margin: As in `lie_gaps`.
        stride: As in `lie_gaps`.
    """

    def __init__(
        self,
        jacobian: Jacobian,
        modules: Mapping[str, nn.Module],
        types: Mapping[str, Sequence[Declared]],
        tokens: Tokens | None,
        motions: Sequence[str],
        margin: int,
        stride: float | None,
    ) -> None:
        self.jacobian, self._f, self._recorder = jacobian, jacobian.f, partial(Recorder, modules, types)
        self._tokens, self._motions, self._margin, self._stride = tokens, motions, margin, stride
        self._layouts: dict[torch.Size, Layouts] = {}
        self._passes = 0.0

    @property
    def passes(self) -> float:
        """The work so far, as `Objective.passes` counts it. A backward pass to the input is a third."""
        return self._passes + self._f.examples / 3

    def terms(self, x: Tensor, directions: int, generator: torch.Generator) -> dict[str, LieTerms]:
        """By motion. A term's part across D is measured along so many `directions` of the output."""
        f = self._f
        check_real(x)
        if not f.source.has_pixels(x):
            raise InputError(
                f"Inputs of shape {tuple(x.shape)} have no pixels. Layers are followed only on grids; "
                "use LieDerivative(layers=...)."
            )
        y = f(x).detach()
        if y.is_complex():
            raise InputError("The output is complex. Give its real and imaginary channels in forward_fn.")
        trace = self._recorder(keeps_values=True).run(f.f, x)
        if trace is None:
            raise MeasurementError(
                "Autograd finds no path from the input to the output, so the layers cannot be followed. "
                "Run the model without torch.no_grad() and detach."
            )
        layouts = self._layouts_of(trace)
        input_rates = self._rates(f.source, x, 1)
        hidden = self._hidden_rates(trace, layouts) | {trace.input: torch.cat(input_rates)}
        output_rates = self._rates(f.target, y, self._output_stride(trace, layouts.get(trace.output)))
        fluxes = _Fluxes(trace, layouts, hidden, torch.cat(output_rates))
        del hidden

        kept = box(y, 1 + self._margin) if f.target.has_pixels(y) else None
        norms(y, kept)  # refuses a margin that leaves no pixel
        mask = torch.ones_like(y[0]) if kept is None else kept.to(y).expand_as(y[0])
        derivatives = torch.stack(
            [mask * (self.jacobian.product(x, v).to(y) - w) for v, w in zip(*fluxes.ends, strict=True)]
        )
        sizes = _lengths(derivatives)
        units = derivatives / sizes.clamp(min=torch.finfo(y.dtype).tiny).view(
            *sizes.shape, *[1] * (y.ndim - 1)
        )

        with fluxes.watching():
            passes = [fluxes.along(unit) for unit in units]
            along = torch.stack([terms[:, k] for k, (terms, _) in enumerate(passes)], dim=1)
            across, count = torch.zeros_like(along), 0
            for u in _directions(mask, len(y), directions, generator):
                across += (fluxes.along(u)[0] - _dots(units, u) * along).square()
                count += 1
        self._passes += (1 + len(units) + count) * len(x) / 3

        eps = max(torch.finfo(y.dtype).eps, _DIFFERENCE_ERROR * self.jacobian.finite_difference)
        slopes = _lengths(torch.stack([gradient for _, gradient in passes]))
        moved_x, moved_y = map(_lengths, fluxes.ends)
        reach = 1 if kept is None else max(kept.shape)  # differences of y are multiplied by up to this
        rounding = eps * (_MAX_ROUNDING * (slopes * moved_x + moved_y) + reach * _lengths(y[None]))

        found, counts = {}, [len(rate) for rate in input_rates]
        parts = (as_reals(t).split(counts, dim=-2) for t in (along, across, sizes, rounding))
        for motion, along, across, sizes, rounding in zip(self._motions, *parts, strict=True):
            total = sizes.norm(dim=0)
            projections = (along * sizes).sum(1) / total.where(total > 0, 1)
            lengths = (along.square() + across).sum(1).sqrt() if directions else None
            found[motion] = LieTerms(fluxes.names, projections, lengths, total, rounding.norm(dim=0))
        return found

    def _rates(self, action: Action, fields: Tensor, stride: float) -> list[Tensor]:
        """For each motion, `[generators, *fields.shape]`."""
        return [torch.stack(list(rates(action, fields, motion, stride))) for motion in self._motions]

    def _output_stride(self, trace: Trace, layout: Layout | None) -> float:
        if "translation" not in self._motions or not self._f.target.has_pixels(trace.y):
            return 1
        known = layout.stride if layout and layout.axes else None
        return self._stride or known or output_stride(self._f, trace.x.detach(), trace.y)

    def _layouts_of(self, trace: Trace) -> dict[Activation, Layout]:
        x, tokens = trace.x.detach(), self._tokens or Tokens()
        if x.shape[1:] not in self._layouts:
            _check_grids(tokens, x)
            self._layouts[x.shape[1:]] = Layouts(self._f.f, partial(self._recorder, False), x, tokens)
        layouts = self._layouts[x.shape[1:]]
        found = layouts.of(trace) | {trace.input: Layout(0, tuple(range(2, x.ndim)), tuple(x.shape[2:]))}
        made = [(layer, a) for layer in trace.layers if layer.is_module for a in layer.outputs]
        sequences = [(layer, a) for layer, a in made if layouts.may_hold_tokens(a) and a is not trace.output]
        unclear = [(layer, a) for layer, a in sequences if a not in found]
        if 2 * len(unclear) > len(sequences) and (self._tokens is None or tokens.grids):
            layer, activation = unclear[0]
            raise InputError(
                f"The layer {layer.module} gives tokens of shape {_shape(activation)}, which fit no declared "
                "grid. Declare it with the number of class and register tokens, as in token_grid=(14, 14), "
                "prefix_tokens=1 for 197 tokens. If they have no grid, pass token_grid=[]."
            )
        return found

    def _hidden_rates(self, trace: Trace, layouts: Mapping[Activation, Layout]) -> dict[Activation, Tensor]:
        """`[generators, examples, channels, *grid]`, for the activations on which all motions are defined."""
        fields = {a: layout.as_fields(a.value) for a, layout in layouts.items() if a.value is not None}
        actions = {a: declared_action(a.declared, self._f.group) for a in fields if a.declared is not None}
        actions[trace.input] = self._f.source
        if self._f.target.blocks:
            actions[trace.output] = self._f.target

        channels = {activation: values.shape[1] for activation, values in fields.items()}

        def inherit(heirs: Sequence[Activation], sources: Sequence[Activation]) -> None:
            for heir in filter(fields.__contains__, heirs):
                for source in sources:
                    if source in actions and channels.get(source) == channels[heir]:
                        actions.setdefault(heir, actions[source])

        for layer in trace.layers:
            inherit(layer.outputs, layer.inputs)
        for layer in reversed(trace.layers):
            inherit([] if layer.has_weights else layer.inputs, layer.outputs)

        found, scalars = {}, declared_action("scalar", self._f.group)
        for activation, values in fields.items():
            if activation not in (trace.input, trace.output):
                with suppress(Undefined):
                    action, stride = actions.get(activation, scalars), layouts[activation].stride
                    found[activation] = torch.cat(self._rates(action, values.contiguous(), stride))
        return found


class _Fluxes:
    """The inner products of a direction of the output with every layer's term.

    Layers that pass on an activation without a rate count as one, since nothing says how to split their term.

    Attributes:
        names: Of the layers, in the order of their calls.
        ends: The rates of the input and of the output, each `[generators, examples, ...]`.
    """

    def __init__(
        self,
        trace: Trace,
        layouts: Mapping[Activation, Layout],
        rates: Mapping[Activation, Tensor],
        output_rates: Tensor,
    ) -> None:
        groups = _joined(
            trace, [crossing for crossing in trace.crossings if crossing.activation not in rates]
        )
        self.names, self.ends = _names(groups[1:]), (rates[trace.input], output_rates)
        self._trace, self._layouts, self._rates = trace, layouts, rates
        self._rows = {layer: row for row, group in enumerate(groups) for layer in group}
        self._last = next(self._rows[layer] for layer in trace.layers if trace.output in layer.outputs)
        self._sums = output_rates.new_zeros(len(groups), *output_rates.shape[:2])

    def watching(self) -> ExitStack:
        """The block in which `along` works."""
        hooks = ExitStack()
        for crossing in self._trace.crossings:
            if self._rows[crossing.producer] != self._rows[crossing.consumer]:
                hooks.enter_context(crossing.node.register_hook(partial(self._add, crossing)))
        return hooks

    def along(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """`<u, term>` as `[layers, generators, examples]`, and the gradient of `<u, y>` by the input."""
        self._sums = torch.zeros_like(self._sums)
        self._sums[self._last] -= _dots(self.ends[1], u)
        (gradient,) = torch.autograd.grad(self._trace.y, self._trace.x, u, retain_graph=True)
        return self._sums[1:], gradient

    def _add(self, crossing: Crossing, gradients: Sequence[Tensor | None], _: object) -> None:
        if (gradient := gradients[crossing.index]) is not None:
            activation = crossing.activation
            flux = _dots(self._rates[activation], self._layouts[activation].as_fields(gradient))
            self._sums[self._rows[crossing.consumer]] += flux
            self._sums[self._rows[crossing.producer]] -= flux


def _joined(trace: Trace, unclear: Sequence[Crossing]) -> list[list[Layer]]:
    """The layers in groups that these crossings connect, in the order in which the groups end."""
    group_of = {layer: {layer} for layer in trace.layers}
    for crossing in unclear:
        both = group_of[crossing.producer] | group_of[crossing.consumer]
        group_of |= dict.fromkeys(both, both)
    groups: dict[int, list[Layer]] = {}
    for layer in trace.layers:
        key = id(group_of[layer])
        groups[key] = [*groups.pop(key, []), layer]
    shared: dict[str, Activation] = {}
    for crossing in unclear:
        layers = _working(groups[id(group_of[crossing.producer])])
        if len(layers) > 1 and any(end.is_module for end in (crossing.producer, crossing.consumer)):
            shared.setdefault(_name(layers), crossing.activation)
    if shared:
        (name, activation), *others = shared.items()
        warnings.warn(
            f"The layers {name} share one term{f', as do {len(others)} more groups' if others else ''}, "
            f"since it is unclear how a tensor of shape {_shape(activation)} among them moves. A map needs 4 "
            "pixels a side, and under rotation fields that can rotate by any angle. Declare tokens, and the "
            "maps of a model of fixed size, in token_grid.",
            stacklevel=1,
        )
    return list(groups.values())


def _working(group: Sequence[Layer]) -> Sequence[Layer]:
    return [layer for layer in group if not layer.only_rearranges] or group


def _name(group: Sequence[Layer]) -> str:
    """`block.conv` for a module, `block.add()` for operations of `block` itself, and else `first..last`."""
    first, *_ = layers = _working(group)
    operations = list(dict.fromkeys(name for layer in layers for name in layer.operations))
    if len(layers) == 1 and first.is_module:
        return first.module
    is_own_code = not any(layer.is_module or layer.module != first.module for layer in layers)
    if is_own_code and len(operations) <= _MAX_NAMED_OPERATIONS:
        return f"{first.module}.{'+'.join(operations)}()".removeprefix(".")
    return f"{_name(layers[:1])}..{_name(layers[-1:])}"


def _names(groups: Sequence[Sequence[Layer]]) -> list[str]:
    """A name that comes again gets `#2`, and so on."""
    names, counts = [], Counter[str]()
    for name in map(_name, groups):
        counts[name] += 1
        names.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
    return names


def _shape(activation: Activation) -> tuple[int, ...] | str:
    return "unknown" if activation.value is None else tuple(activation.value.shape)


def _check_grids(tokens: Tokens, x: Tensor) -> None:
    size = tuple(x.shape[2:])
    for grid in tokens.grids:
        # Overlap and padding change all axes alike, and each may leave over less than one more step.
        steps = (size[0] / grid[0], *range(1, math.ceil(size[0] / grid[0]) + 1))
        if len(grid) != len(size) or not any(
            all(abs(n - size[0] - (g - grid[0]) * step) < step for n, g in zip(size, grid, strict=True))
            for step in steps
        ):
            raise InputError(
                f"The token grid {grid} does not have the proportions of inputs of {size} pixels. "
                "Give its sizes in the order of the input's axes, as in (rows, columns)."
            )


def _dots(stacked: Tensor, batch: Tensor) -> Tensor:
    """`[generators, examples]`, from `[generators, examples, ...]` and `[examples, ...]`."""
    rows = stacked.reshape(*stacked.shape[:2], -1).transpose(0, 1)
    return (rows @ batch.reshape(len(batch), -1, 1))[..., 0].T


def _lengths(stacked: Tensor) -> Tensor:
    """`[generators, examples]`."""
    return stacked.reshape(*stacked.shape[:2], -1).square().sum(2).sqrt()


def _directions(mask: Tensor, examples: int, count: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Directions u in `mask`, for which sum <u, v>^2 estimates ||v||^2. A basis, if `count` allows."""
    places = mask.flatten().cpu().nonzero()[:, 0]
    for i in range(min(count, len(places))):
        u = torch.zeros(examples, mask.numel(), dtype=mask.dtype, device="cpu")
        if count >= len(places):
            u[:, places[i]] = 1
        else:
            signs = 2 * torch.randint(2, (examples, len(places)), generator=generator, device="cpu") - 1
            u[:, places] = signs.to(u) / count**0.5
        yield u.view(examples, *mask.shape).to(mask.device)
