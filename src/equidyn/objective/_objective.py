"""The function that every probe measures."""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from equidyn.errors import InputError, MeasurementError, check_choice, check_integer, check_number
from equidyn.objective import _parameters
from equidyn.objective._batches import (
    UNCLEAR_SIZE,
    WeightFn,
    fixed_batches,
    sizes_and_weights,
    standard_error,
)
from equidyn.objective._derivative_check import SelfCheck
from equidyn.objective._evaluator import Evaluator, Identity, LossFn, read_finite
from equidyn.objective._graph import nodes_of, refuse_hidden_parameters
from equidyn.objective._products import hessian_sweep
from equidyn.precision import in_float64

T = TypeVar("T")

DEFAULT_CACHE_BYTES = 2**30


class Objective:
    """The mean loss of `model` over the examples in `batches`, at the model's current weights.

    Evaluating it changes nothing: not the weights, `.grad`, buffers, train flags or random generators.
    Flat vectors hold the trainable parameters in `model.parameters()` order, a complex one as pairs of reals.

    Args:
        loss_fn: `loss_fn(model, batch)` gives the mean loss of one batch.
        batches: The measuring set: tensors, or any containers or objects that hold them. It is read once,
            here, and kept in memory.
        mode: `"train"` measures what the optimiser sees: batch statistics, and dropout masks that are
            fixed per batch. `"eval"` makes the examples independent.
        weight_fn: The denominator of a batch's mean, where it is not the number of examples (class
            weights, masked tokens).
        sizes: The number of examples in each batch, where that is not the length of its tensors' first
            axis, as with time-first sequences.
        population: The size of the training set, if the examples were drawn from it without replacement.
            Estimates then refer to that set; otherwise, to the distribution behind the examples.
        seed: Fixes the dropout masks, and the order of a shuffling loader.
        intercept: Run the model's `grid_sample` and `deform_conv2d` through `equidyn.ops`.
        optimizer: The optimiser that trains the model, for the probes that need it. It is only read.
        accumulate: The number of batches whose gradients make one optimiser step.
        cache_bytes: The most memory that graphs and gradients may take between products.
        context: Makes a context manager that each pass of the loss runs in.
        check_derivatives: Compare autograd's derivatives with finite differences in float64 before they are
            first used, and again when the structure of the loss's graph changes. If they differ, refuse.

    >>> line = nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.ones_(line.weight)
    >>> Objective(line, lambda model, x: model(x).square().mean(), [torch.tensor([[1.0], [3.0]])]).loss()
    5.0
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        batches: Iterable[Any],
        *,
        mode: str = "train",
        weight_fn: WeightFn | None = None,
        sizes: Sequence[int] | None = None,
        population: int | None = None,
        seed: int = 0,
        intercept: bool = False,
        optimizer: torch.optim.Optimizer | None = None,
        accumulate: int = 1,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        context: Callable[[], AbstractContextManager[Any]] | None = None,
        check_derivatives: bool = True,
    ) -> None:
        check_choice("mode", mode, ("train", "eval"))
        check_integer("accumulate", accumulate)
        check_integer("cache_bytes", cache_bytes, least=0)
        self.optimizer, self.accumulate, self.cache_bytes = optimizer, accumulate, cache_bytes
        self.intercept, self.check_derivatives = intercept, check_derivatives
        self.step: int | None = None  # the optimiser steps so far, where a Monitor knows them
        self.model, self.loss_fn, self.mode, self.seed = model, loss_fn, mode, seed
        self.batches = fixed_batches(batches, seed)
        self.known_sizes, self.weights = sizes_and_weights(self.batches, sizes, weight_fn)
        self._evaluator, self._identity, self._self_check = Evaluator(context), Identity(), SelfCheck()
        self._substitutes: dict[str, nn.Parameter] | None = None
        self._names: set[str] | None = None
        self._numbers = list(range(len(self.batches)))  # a batch keeps its dropout masks in every view
        self.population = population
        if population is not None:
            check_integer("population", population, least=sum(self.sizes))
            if not self.has_fixed_examples():
                raise InputError(
                    "population needs each example to have one fixed loss, and this loss has dropout or "
                    "batch statistics. Leave population out, and draw each batch independently."
                )

    @property
    def parameters(self) -> list[nn.Parameter]:
        return list(self.named_parameters().values())

    @property
    def layers(self) -> dict[str, slice]:
        """Where each module's own parameters lie in a flat vector. A tied one counts for its first owner."""
        return _parameters.layer_slices(self.named_parameters())

    @property
    def sizes(self) -> list[int]:
        """The number of examples in each batch."""
        if self.known_sizes is None:
            raise InputError(UNCLEAR_SIZE)
        return self.known_sizes

    @property
    def _sizes(self) -> list[int] | None:
        return self.known_sizes

    @property
    def sampled_fraction(self) -> float:
        """The share of the population that the measuring set holds; 0 without a population."""
        return sum(self.sizes) / self.population if self.population else 0.0

    @property
    def passes(self) -> float:
        """The work so far, with that of all views. One example's forward and backward pass is 1."""
        return self._evaluator.passes

    def count(self, passes: float, batch: int | None = None) -> None:
        """Add to `passes`. With the index of a `batch`, add that much for each of its examples."""
        check_number("passes", passes, zero=True)
        self._evaluator.passes += passes * (
            1 if batch is None or self.known_sizes is None else self.known_sizes[batch]
        )

    def restricted(self, patterns: str | Sequence[str]) -> "Objective":
        """A view over the parameters that match: names of parameters or modules, or globs of them."""
        view = copy.copy(self)
        view._names = _parameters.matching(self._every(aliases=True), self.named_parameters(), patterns)
        return view

    def layer(self, name: str) -> "Objective":
        """A view over one entry of `layers`. Unlike `restricted`, it leaves out the module's children."""
        check_choice("layer", name, self.layers)
        view = copy.copy(self)
        view._names = {other for other in self.named_parameters() if _parameters.layer_of(other) == name}
        return view

    def on_batches(self, indices: Iterable[int]) -> "Objective":
        """A view that is the mean over the examples of these batches alone."""
        chosen = list(indices)
        for index in chosen:
            check_integer("The index of a batch", index, least=0, most=len(self.batches) - 1)
        if not chosen or len(set(chosen)) < len(chosen):
            raise InputError(f"The batch indices are {chosen}. Name at least one batch, and none twice.")
        view, total = copy.copy(self), sum(self.weights[i] for i in chosen)
        view.batches, view._numbers = [self.batches[i] for i in chosen], [self._numbers[i] for i in chosen]
        view.weights = [self.weights[i] / total for i in chosen]
        view.known_sizes = self.known_sizes and [self.known_sizes[i] for i in chosen]
        return view

    def substituted(
        self, loss_fn: LossFn, parameters: Mapping[str, nn.Parameter] | None = None
    ) -> "Objective":
        """A view with another loss, as a function of the same parameters or of `parameters` that it uses."""
        view = copy.copy(self)
        view.loss_fn, view._identity = loss_fn, Identity()
        if parameters is not None:
            view._substitutes, view._names = dict(parameters), None
        return view

    def has_fixed_examples(self) -> bool:
        """Whether the loss draws no random numbers and uses no batch statistics."""
        with self.measuring():
            draws = self._evaluator.draws_numbers(self.model, self.loss_fn, self.batches[0], self.seed)
            norms = [m for m in self.model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
            return not draws and not any(norm.training or norm.running_mean is None for norm in norms)

    def mean(self, values: Sequence[float]) -> float:
        """The mean of one value a batch, weighted by `weights`."""
        return sum(weight * value for weight, value in zip(self.weights, values, strict=True))

    def standard_error(self, values: Sequence[float]) -> float | None:
        """The standard error of the weighted mean of one value a batch; None for a single batch."""
        error = standard_error(self.weights, values)
        return None if error is None else error * math.sqrt(1 - self.sampled_fraction)

    def point(self) -> Tensor:
        """A flat copy of the current weights."""
        return _parameters.flatten([p.detach() for p in self.parameters])

    @contextmanager
    def measuring(self, mode: str | None = None) -> Iterator[None]:
        """A block in which the model may be run and its weights changed; all is restored on leaving.

        The other methods enter it themselves. Wrapping many calls in one block saves that cost, and lets
        products share their graphs.
        """
        mode = mode or self._evaluator.mode or self.mode
        check_choice("mode", mode, ("train", "eval"))
        with self._evaluator.measuring(self.model, mode, self.seed, self.intercept):
            yield

    @contextmanager
    def displaced(self, delta: Tensor) -> Iterator[None]:
        """A block in which the weights are moved by the flat vector `delta`."""
        with self.measuring():
            start, parameters = self.point(), self.parameters
            self._evaluator.cache.clear()
            try:
                _parameters.assign(parameters, start + delta)
                yield
            finally:
                _parameters.assign(parameters, start)  # subtracting delta would leave rounding behind
                self._evaluator.cache.clear()

    @contextmanager
    def in_float64(self) -> Iterator[Callable[[Tensor], Tensor]]:
        """A `measuring()` block in which the model runs on float64 copies of its weights and buffers.

        It gives the function from a parameter to its copy. Other tensors are converted where they are used.
        """
        evaluator = self._evaluator
        with self.measuring():
            evaluator.rewind(self.seed)
            with (
                in_float64(self.model, (self._substitutes or {}).values()) as wide,
                evaluator.measuring(self.model, evaluator.mode or self.mode, self.seed, False, afresh=True),
            ):
                yield wide

    def forward_only(self, call: Callable[[], T]) -> T:
        """`call()`, which runs the model, without a graph unless the model itself calls autograd."""
        if not self._evaluator.needs_gradients:
            try:
                with torch.no_grad():
                    return call()
            except RuntimeError as error:
                if "grad" not in str(error) or isinstance(error, MeasurementError):
                    raise
        with torch.enable_grad():
            result = call()
        self._evaluator.needs_gradients = True
        return result

    def batch_losses(self) -> list[float]:
        with self.measuring():
            return self._read(self.divide(self._unread_loss))

    def loss(self) -> float:
        return sum(weight * loss for weight, loss in zip(self.weights, self.batch_losses(), strict=True))

    def loss_and_gradient(self) -> tuple[float, Tensor]:
        with self.measuring():
            gradient = torch.zeros_like(self.point())

            def add(index: int) -> Tensor:
                loss, own = self._differentiate(index, is_read_by_caller=True)
                gradient.add_(own, alpha=self.weights[index])
                return loss

            losses = self._read(self.divide(add, sums=[gradient]))
        return sum(weight * loss for weight, loss in zip(self.weights, losses, strict=True)), gradient

    def batch_gradient(self, index: int) -> Tensor:
        """The flat gradient of one batch's mean loss."""
        with self.measuring():
            return self._differentiate(index)[1]

    def batch_hessian_products(self, index: int, vectors: Tensor) -> Tensor:
        """The Hessian of one batch's mean loss times each row of `vectors`, on one shared graph."""
        with self.measuring():
            return hessian_sweep(self)({index: 1.0}, vectors.detach().to(self.point()))

    def divide(
        self,
        work: Callable[[Any], T],
        items: Iterable[Any] | None = None,
        *,
        sums: Sequence[Tensor] = (),
        given: object = None,
    ) -> list[T]:
        """`work` on each of `items`, by default the batches' indices. Where ranks measure together, each
        takes some and all get all results, which must therefore be small, and on the CPU.

        `work` adds what is large to `sums`, which start at zero, and leaves no other trace. `given` holds the
        tensors that it reads besides the weights; the ranks check that they agree on them.
        """
        chosen = list(range(len(self.batches)) if items is None else items)
        if (team := self._evaluator.team) is None:
            with self._evaluator.reading_together():
                return [work(item) for item in chosen]
        weights = self._all_weights()
        return team.divide(work, chosen, sums, [chosen, self._numbers, self._evaluator.mode, weights, given])

    def loss_with_graph(self, index: int) -> Tensor:
        """One batch's loss with its graph, inside `measuring()`."""
        with torch.enable_grad():
            loss = self._batch_loss(index)
        if not loss.requires_grad:
            raise MeasurementError(
                "The loss does not depend on the model's parameters. "
                "In loss_fn, call the model that is passed in, and do not detach the result."
            )
        return loss

    def cached(self, kind: Hashable, build: Callable[[int], tuple[T, int]]) -> Callable[[int], T]:
        """`build`, which gives a batch's value and its bytes, with as many values kept as fit.

        Use it inside one `measuring()` block, and only while the weights stay where they are.
        """
        cache = self._evaluator.cache
        cache.forget_if_moved()
        family = (
            kind,
            self._evaluator.mode,
            self._identity,
            id(self.loss_fn),
            self.seed,
            frozenset(self.named_parameters()),
        )
        keys = [(family, number) for number in self._numbers]
        sweep = set(keys)

        return lambda i: cache.get(keys[i], lambda: build(i), self._all_weights, sweep, self.cache_bytes)

    def _every(self, aliases: bool = False) -> _parameters.Named:
        if self._substitutes is not None:
            return self._substitutes.items()
        return self.model.named_parameters(remove_duplicate=not aliases)

    def _all_weights(self) -> list[nn.Parameter]:
        """All that the loss may depend on, measured or not."""
        own = [parameter for parameter in self.model.parameters() if not is_lazy(parameter)]
        return [*own, *(self._substitutes or {}).values()]

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return _parameters.trainable(self._every(), self._names)

    def _differentiate(self, index: int, is_read_by_caller: bool = False) -> tuple[Tensor, Tensor]:
        def differentiate(forward: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
            with self._evaluator.reading_later(is_checked_elsewhere=is_read_by_caller):
                loss = forward()
            refuse_hidden_parameters(nodes_of([loss]))
            self.count(2 / 3, index)
            parts = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
            return loss.detach().clone(), _parameters.flatten(parts)

        return self._self_check.differentiate(self, index, 1, differentiate)

    def _read(self, losses: list[Tensor]) -> list[float]:
        """One loss a batch, which must be finite."""
        return read_finite(list(zip(self._numbers, losses, strict=True)))

    def _unread_loss(self, index: int) -> Tensor:
        with self._evaluator.reading_later(is_checked_elsewhere=True):
            return self._batch_loss(index).detach().clone()

    def _loss_of(self, batch: Any, number: int) -> Tensor:
        """The loss of any batch, uncounted, with the dropout masks of the batch with this `number`."""
        return self._evaluator.loss(self.model, self.loss_fn, batch, self.seed, number, twice=False)

    def _batch_loss(self, index: int) -> Tensor:
        self.count(1 / 3, index)
        batch, number, twice = (
            self.batches[index],
            self._numbers[index],
            not self._identity.is_known_to_repeat,
        )
        loss = self._evaluator.loss(self.model, self.loss_fn, batch, self.seed, number, twice)
        self._identity.is_known_to_repeat = True
        return loss
