"""The Lie derivative of a model's output, attributed to its layers."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from equidyn.errors import InputError, MeasurementError, check_integer, check_number
from equidyn.nulls import explained
from equidyn.objective import Objective, copy_batch
from equidyn.probes.layers import (
    LayerTypes,
    check_layer_types,
    has_action,
    named_modules,
    own_types,
    typed_layers,
)
from equidyn.probes.protocol import MemoryUse, Metrics, Pass, divisible
from equidyn.probes.symmetry._equivariance import first_item
from equidyn.probes.uncertainty import log_stderr, normal_stderr, too_few
from equidyn.seeds import private_generator
from equidyn.symmetry import (
    MOTIONS,
    Attribution,
    Declared,
    FieldMap,
    Jacobian,
    LieTerms,
    Tokens,
    check_given,
    check_motions,
    declared_types,
    in_form_for,
)

_MAX_RESIDUAL = 0.05  # float32 differences across kinks leave a few percent


@dataclass(frozen=True)
class LieAttribution:
    """Each layer's term in the Lie derivative D of the output (Gruver et al. 2023).

    A layer's term is its own Lie derivative, carried to the output by the Jacobian of all that follows. The
    terms add up to D. A layer is one call of an innermost module, or an operation between modules, such as
    `block.add()`. The model runs in eval mode, on inputs `[batch, channels, (z,) y, x]`.

    Under `attribution/<motion>/` it gives `total`, the mean of ||D|| as `LieDerivative` has it, and for each
    layer:

    - `<layer>/share`: the mean of <term, D> / ||D||, divided by `total`. The shares are signed, and add up
      to 1 - `residual`. They are None where D is at the level of rounding.
    - `<layer>/norm`: the mean of ||term||. Norms do not add, since terms can cancel.
    - `<layer>/depth`: its place in the order of calls, from 1.

    `total`, `share` and `norm` have a `_stderr` over the examples.

    Args:
        in_type: How the model's input transforms, as for `LieDerivative`: `"scalar"` for images.
        out_type: The same for the output: `"invariant"` for logits.
        input_fn: Takes the model's input out of a batch. By default it is the batch, or its first item.
        forward_fn: `forward_fn(model, x)` gives the output tensor. By default that is `model(x)`, or its
            `logits` if it is an object or dict that has them.
        motions: Any of `"rotation"`, `"translation"` and `"scale"`.
        token_grid: The `(rows, columns)` of a transformer's patches, or a list with those of each stage.
        prefix_tokens: The number of tokens before the patches, such as class and register tokens.
        suffix_tokens: The number after them.
        types: `(in_type, out_type)` by module name or glob, for layers that carry none. Without any, an
            activation has the type of its layer's input if it has as many channels, and else holds scalars.
        directions: The random directions of the output along which norms are estimated, at one backward pass
            each. Norms are exact if the output has no more entries. 0 leaves norms out.
        margin: The output's pixels next to the border that are left out.
        stride: The model's input pixels to one output pixel, if it takes only one size of input.
        finite_difference: Take D by central differences, as for `LieDerivative`.
        seed: Fixes the directions.

    Examples:
        Pointwise linear layers commute with every motion, so the 3x3 convolution has it all:

        >>> model = nn.Sequential(nn.Conv2d(1, 4, 1), nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 1, 1))
        >>> metrics = LieAttribution("scalar", "scalar").measure(model, torch.randn(2, 1, 8, 8))
        >>> [round(abs(metrics[f"attribution/rotation/{layer}/share"]), 3) for layer in range(3)]
        [0.0, 1.0, 0.0]
    """

    in_type: Declared = None
    out_type: Declared = None
    input_fn: Callable[[Any], Tensor] | None = None
    _: KW_ONLY
    forward_fn: Callable[[Any, Tensor], Tensor] | None = None
    motions: Sequence[str] = MOTIONS
    token_grid: Sequence[int] | Sequence[Sequence[int]] | None = None
    prefix_tokens: int = 0
    suffix_tokens: int = 0
    types: LayerTypes | None = None
    directions: int = 16
    margin: int = 0
    stride: float | None = None
    finite_difference: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        check_given(self.in_type, self.out_type)
        check_motions(self.motions)
        for name in ("prefix_tokens", "suffix_tokens", "directions", "margin", "seed"):
            check_integer(name, getattr(self, name), least=0)
        if self.types is not None:
            check_layer_types("types", self.types)
        if self.stride is not None:
            check_number("stride", self.stride)
        self._tokens()

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        # Beside the graph: a copy of each activation, and its rate under each generator.
        copies: list[Pass] = ["loss"] * (1 + 2 * len(self.motions))
        return MemoryUse("gradient", vectors=0, other_passes=tuple(copies), model_only=True)

    def measure(self, model: nn.Module, inputs: Tensor | Iterable[Any]) -> Metrics:
        """The metrics of a model on one batch of `inputs` or several, without an objective or a loss."""
        batches = [inputs] if isinstance(inputs, Tensor | Mapping) else inputs
        return self(Objective(model, _no_loss, batches))

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        model, motions = objective.model, list(dict.fromkeys(self.motions))
        run = partial(self.forward_fn or _logits, model)
        types = declared_types(model, self.in_type, self.out_type)
        attribution: Attribution | None = None

        def measure(index: int) -> tuple[dict[str, LieTerms], bool]:
            nonlocal attribution
            x = (self.input_fn or first_item)(copy_batch(objective.batches[index]))
            if attribution is None:
                jacobian = Jacobian(
                    FieldMap(run, types, None, x), self.finite_difference, objective.in_float64
                )
                layers = named_modules(model), self._layer_types(model), self._tokens()
                attribution = Attribution(jacobian, *layers, motions, self.margin, self.stride)
            before = attribution.passes
            terms = attribution.terms(x, self.directions, private_generator(self.seed, f"directions {index}"))
            objective.count(attribution.passes - before)
            return terms, attribution.jacobian.finite_difference

        with objective.measuring("eval"), torch.no_grad():
            by_batch = objective.divide(measure)
        metrics: Metrics = {}
        for motion in motions:
            found = _summary([terms[motion] for terms, _ in by_batch])
            metrics |= {f"attribution/{motion}/{name}": value for name, value in found.items()}
        metrics["attribution/finite_difference"] = int(any(used for _, used in by_batch))
        rounding = "The Lie derivative is at the level of rounding."
        return explained(
            metrics, {"*_stderr": too_few(2, "examples"), "*/share": rounding, "*/residual": rounding}
        )

    def _layer_types(self, model: nn.Module) -> dict[str, Sequence[Declared]]:
        modules = named_modules(model).items()
        own = {name: pair for name, module in modules if has_action(module) and (pair := own_types(module))}
        return own | (typed_layers(model, self.types) if self.types else {})

    def _tokens(self) -> Tokens | None:
        given: Any = self.token_grid
        grids = [given] if _is_grid(given) else given
        if given is None and not self.prefix_tokens and not self.suffix_tokens:
            return None
        if isinstance(grids, str) or not isinstance(grids, Sequence) or not all(map(_is_grid, grids)):
            raise InputError(
                f"token_grid is {given!r}. Set it to the patches' (rows, columns), such as (14, 14), "
                "or to a list of those."
            )
        return Tokens(tuple(map(tuple, grids)), self.prefix_tokens, self.suffix_tokens)


def _is_grid(sizes: object) -> bool:
    return (
        isinstance(sizes, Sequence) and len(sizes) in (2, 3) and all(type(n) is int and n > 0 for n in sizes)
    )


def _no_loss(model: nn.Module, batch: Any) -> Tensor:
    raise MeasurementError("This objective has only inputs, and no loss.")


def _logits(model: nn.Module, x: Tensor) -> Any:
    output = model(in_form_for(model, x))
    return output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)


def _summary(batches: Sequence[LieTerms]) -> Metrics:
    """Means over all examples. A layer that some batches do not run has no term in those."""
    layers = list(dict.fromkeys(layer for terms in batches for layer in terms.layers))

    def by_layer(rows_of: Callable[[LieTerms], Any]) -> Tensor:
        parts = [terms.total.new_zeros(len(layers), len(terms.total)) for terms in batches]
        for part, terms in zip(parts, batches, strict=True):
            part[[layers.index(layer) for layer in terms.layers]] = rows_of(terms)
        return torch.cat(parts, dim=1)

    totals, projections = torch.cat([terms.total for terms in batches]), by_layer(lambda t: t.projections)
    if not totals.isfinite().all() or not projections.isfinite().all():
        raise MeasurementError("The output or its derivative is not finite. Has training diverged?")
    total, rounding = totals.mean().item(), torch.cat([terms.rounding for terms in batches]).mean().item()
    unexplained = totals - projections.sum(0)
    if (gap := unexplained.abs().mean().item()) > _MAX_RESIDUAL * total + rounding:
        raise MeasurementError(
            f"The layers' terms miss the Lie derivative of {total:.3g} by {gap:.3g}. Either the backward "
            "pass is not the model's derivative, as after a detach, or the examples of a batch interact."
        )
    has_shares, freedom = total > rounding, len(totals) - 1
    norms = None if batches[0].norms is None else by_layer(lambda terms: terms.norms)

    def error(values: Tensor) -> float | None:
        return values.std().item() / math.sqrt(len(values)) if freedom else None

    def size(name: str, values: Tensor) -> Metrics:
        mean, plain = values.mean().item(), error(values)
        return {name: mean, f"{name}_stderr": plain and log_stderr(mean, plain, freedom)}

    metrics = size("total", totals) | {"residual": unexplained.mean().item() / total if has_shares else None}
    for row, layer in enumerate(layers):
        share = stderr = None
        if has_shares:
            share = projections[row].mean().item() / total
            stderr = normal_stderr(error((projections[row] - share * totals) / total), freedom)
        metrics |= {f"{layer}/depth": row + 1, f"{layer}/share": share, f"{layer}/share_stderr": stderr}
        if norms is not None:
            metrics |= size(f"{layer}/norm", norms[row])
    return metrics
