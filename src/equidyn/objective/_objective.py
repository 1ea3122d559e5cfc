"""The function that every probe measures."""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from equidyn.errors import InputError, MeasurementError, check_choice, check_integer, check_number
from equidyn.objective._batches import (
    UNCLEAR_SIZE,
    WeightFn,
    fixed_batches,
    sizes_and_weights,
    standard_error,
)
from equidyn.objective._derivative_check import DerivativeCheck
from equidyn.objective._graph import (
    BatchProduct,
    Builder,
    add_parts,
    build_hessian,
    graph_bytes,
    nodes_of,
    refuse_hidden_parameters,
)
from equidyn.objective._loss import Identity, Loss, LossFn, Workspace, read_finite
from equidyn.objective._merging import MERGED_GRAPH_BYTES, joinable_groups, joined
from equidyn.objective._parameters import Selection, as_tensors, assign, flatten, layer_slices, unflatten

T = TypeVar("T")

MatrixProducts = Callable[[Mapping[int, float], Tensor], Tensor]
"""From `{batch index: weight}` and `[rows, n]` vectors, to sum(weight * batch's matrix) times each row."""

DEFAULT_CACHE_BYTES = 2**30
"""The default of an objective's `cache_bytes`: 1 GiB."""


class Objective:
    """The mean loss of `model` over the examples in `batches`, at the model's current weights.

    Evaluating it changes nothing: not the weights, `.grad`, buffers, train flags or random generators.
    Flat vectors hold the trainable parameters in `model.parameters()` order, a complex one as pairs of reals.

    Args:
        model: Any module. It is not copied, so the objective follows it through training.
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
        cache_bytes: The most memory that graphs and gradients may take between matrix-vector products.
        context: Makes a context manager that each pass of the loss runs in.
        check_derivatives: Compare autograd's derivatives with finite differences in float64 before they are
            first used, and again when the structure of the loss's graph changes. If they differ, refuse.
        merge_batches: Says that, but for dropout and batch norm, an example's loss does not depend on the
            batch that it is in. `merged` may then join small batches.

    Attributes:
        weights: Each batch's share of the mean. They add up to 1.
        known_sizes: `sizes`, or None where they are unclear.
        step: The optimiser steps so far, where a `Monitor` knows them.
        step_may_jump: Whether one update of the weights may add several to `step`, as Lightning counts with
            several optimisers. Otherwise a jump means that the monitor has missed updates.

    Examples:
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
        merge_batches: bool = False,
    ) -> None:
        check_choice("mode", mode, ("train", "eval"))
        check_integer("accumulate", accumulate)
        check_integer("cache_bytes", cache_bytes, least=0)
        self.optimizer, self.accumulate, self.cache_bytes = optimizer, accumulate, cache_bytes
        self.intercept, self.check_derivatives = intercept, check_derivatives
        self.step: int | None = None
        self.step_may_jump = False
        self.model, self.loss_fn, self.mode, self.seed = model, loss_fn, mode, seed
        self.batches = fixed_batches(batches, seed)
        self.known_sizes, self.weights = sizes_and_weights(self.batches, sizes, weight_fn)
        self._workspace, self._check = Workspace(context), DerivativeCheck()  # shared with all views
        self._selection, self._identity = Selection(), Identity()
        self._numbers = list(range(len(self.batches)))  # a batch keeps its dropout masks in every view
        self.merge_batches = merge_batches
        self._groups: dict[Hashable, list[list[int]] | None] = {}  # for `merged`; shared with all views
        self.population = population
        if population is not None:
            check_integer("population", population, least=sum(self.sizes))
            if not self.has_fixed_examples():
                raise InputError(
                    "population needs each example to have one fixed loss, and this loss has dropout or "
                    "batch statistics. Leave population out, and draw each batch independently."
                )

    # The parameters and the measuring set.

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """The measured parameters, in the order of a flat vector. A tied one has the first of its names."""
        return self._selection.named(self.model)

    @property
    def parameters(self) -> list[nn.Parameter]:
        """The values of `named_parameters()`."""
        return list(self.named_parameters().values())

    @property
    def layers(self) -> dict[str, slice]:
        """Where each module's own parameters lie in a flat vector. A tied one counts for its first owner."""
        return layer_slices(self.named_parameters())

    def point(self) -> Tensor:
        """A flat `[n]` copy of the current weights."""
        return flatten([p.detach() for p in self.parameters])

    @property
    def sizes(self) -> list[int]:
        """The number of examples in each batch. It raises `InputError` where that is unclear."""
        if self.known_sizes is None:
            raise InputError(UNCLEAR_SIZE)
        return self.known_sizes

    @property
    def sampled_fraction(self) -> float:
        """The share of the population that the measuring set holds; 0 without a population."""
        return sum(self.sizes) / self.population if self.population else 0.0

    def has_fixed_examples(self) -> bool:
        """Whether the loss draws no random numbers and uses no batch statistics."""
        with self.measuring():
            draws = self._loss.draws_random_numbers(self.batches[0])
            norms = [m for m in self.model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
            return not draws and not any(norm.training or norm.running_mean is None for norm in norms)

    def mean(self, values: Sequence[float]) -> float:
        """The mean of one value a batch, weighted by `weights`."""
        return sum(weight * value for weight, value in zip(self.weights, values, strict=True))

    def standard_error(self, values: Sequence[float]) -> float | None:
        """The plain standard error of `mean(values)`; None for a single batch."""
        error = standard_error(self.weights, values)
        return None if error is None else error * math.sqrt(1 - self.sampled_fraction)

    # Views. They share the model, the dropout masks, the cache and the count of work.

    def restricted(self, patterns: str | Sequence[str]) -> "Objective":
        """A view over the parameters that match: names of parameters or modules, or globs of them."""
        view = copy.copy(self)
        view._selection = self._selection.matching(self.model, patterns)
        return view

    def layer(self, name: str) -> "Objective":
        """A view over one entry of `layers`. Unlike `restricted`, it leaves out the module's children."""
        check_choice("layer", name, self.layers)
        view = copy.copy(self)
        view._selection = self._selection.layer(self.model, name)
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
        view.loss_fn, view._identity, view.merge_batches = loss_fn, Identity(), False
        if parameters is not None:
            view._selection = Selection(dict(parameters))
        return view

    def merged(self) -> "Objective":
        """A view of the same function on fewer, larger batches, for work that needs no batch's own value.

        Only the rounding changes. It is the objective itself without `merge_batches`, with dropout or batch
        statistics, if joined batches prove to have another loss, and if they would take much memory.
        """
        if not self.merge_batches or self.known_sizes is None or len(self.batches) == 1:
            return self
        with self.measuring():
            modes = tuple(module.training for module in self.model.modules())
            key = self._identity, id(self.loss_fn), tuple(self._numbers), modes
            if key not in self._groups:
                passes = self.passes
                try:
                    self._groups[key] = self._mergeable_groups()
                finally:  # a resumed run does this again, and must keep to the same schedule
                    self.passes = passes
        return self if (groups := self._groups[key]) is None else self._on_groups(groups)

    def _mergeable_groups(self) -> list[list[int]] | None:
        loss = self._batch_loss(0)
        room = min(MERGED_GRAPH_BYTES, self.cache_bytes) / max(graph_bytes(nodes_of([loss]), [loss]), 1)
        del loss
        groups = joinable_groups(self.batches, self.sizes, int(room * self.sizes[0]))
        if len(groups) == len(self.batches) or not self.has_fixed_examples():
            return None
        losses = self.batch_losses()
        rounding = 100 * torch.finfo(self.point().dtype).eps * self.mean([abs(loss) for loss in losses])
        return groups if abs(self._on_groups(groups).loss() - self.mean(losses)) <= rounding else None

    def _on_groups(self, groups: list[list[int]]) -> "Objective":
        view = self.substituted(self.loss_fn)
        view.batches = [joined([self.batches[i] for i in group]) for group in groups]
        view.weights = [sum(self.weights[i] for i in group) for group in groups]
        view.known_sizes = [sum(self.sizes[i] for i in group) for group in groups]
        view._numbers = [self._numbers[group[0]] for group in groups]
        view._identity.is_known_to_repeat = self._identity.is_known_to_repeat
        return view

    # Blocks in which the model may be changed.

    @contextmanager
    def measuring(self, mode: str | None = None) -> Iterator[None]:
        """A block in which the model may be run and its weights changed; all is restored on leaving.

        The other methods enter it themselves. Wrapping many calls in one block saves that cost, and lets
        Hessian-vector products share their graphs. `mode` takes the place of the objective's own.
        """
        mode = mode or self._workspace.mode or self.mode
        check_choice("mode", mode, ("train", "eval"))
        with self._workspace.measuring(self.model, mode, self.seed, self.intercept):
            yield

    @contextmanager
    def displaced(self, delta: Tensor) -> Iterator[None]:
        """A block in which the weights are moved by the flat vector `delta`."""
        with self.measuring():
            parameters = self.parameters
            start = flatten([p.detach() for p in parameters])
            self._workspace.cache.clear()
            try:
                assign(parameters, start + delta)
                yield
            finally:
                assign(parameters, start)  # subtracting delta would leave rounding behind
                self._workspace.cache.clear()

    @contextmanager
    def in_float64(self) -> Iterator[Callable[[Tensor], Tensor]]:
        """A `measuring()` block in which the model runs on float64 copies of its weights and buffers.

        It gives the function from a parameter to its copy. Other tensors are converted where they are used.
        """
        with self.measuring(), self._loss.in_float64() as wide:
            yield wide

    # The loss and its derivatives.

    def loss(self) -> float:
        """The mean loss over the measuring set."""
        return self.mean(self.batch_losses())

    def batch_losses(self) -> list[float]:
        """Each batch's mean loss."""

        def unread(index: int) -> Tensor:
            with self._workspace.finite.deferred(is_checked_elsewhere=True):
                return self._batch_loss(index).detach().clone()

        with self.measuring():
            return self._read(self.divide(unread))

    def loss_with_graph(self, index: int) -> Tensor:
        """One batch's mean loss as a scalar with its autograd graph. Call it inside `measuring()`.

        Differentiate it with `torch.autograd.grad`. The self-check does not cover such derivatives.
        """
        with torch.enable_grad():
            loss = self._batch_loss(index)
        if not loss.requires_grad:
            raise MeasurementError(
                "The loss does not depend on the model's parameters. "
                "In loss_fn, call the model that is passed in, and do not detach the result."
            )
        return loss

    def loss_and_gradient(self) -> tuple[float, Tensor]:
        """`loss()`, and its flat `[n]` gradient."""
        with self.measuring():
            gradient = torch.zeros_like(self.point())

            def add(index: int) -> Tensor:
                loss, own = self._batch_gradient(index, is_read_by_caller=True)
                gradient.add_(own, alpha=self.weights[index])
                return loss

            return self.mean(self._read(self.divide(add, sums=[gradient]))), gradient

    def batch_gradient(self, index: int) -> Tensor:
        """The flat `[n]` gradient of one batch's mean loss."""
        with self.measuring():
            return self._batch_gradient(index)[1]

    def batch_hessian_products(self, index: int, vectors: Tensor) -> Tensor:
        """The Hessian of one batch's mean loss times each row of `[rows, n]` `vectors`, on one graph."""
        with self.measuring():
            return self.hessian_products()({index: 1.0}, vectors.detach().to(self.point()))

    def hessian_products(self) -> MatrixProducts:
        """`matrix_products` for the Hessian. `equidyn.Hessian` is the easier way to it."""
        return self.matrix_products("Hessian", build_hessian, 2)

    def matrix_products(self, kind: Hashable, builder: Builder, cost: float) -> MatrixProducts:
        """Matrix-vector products with second derivatives of the batches' losses, on cached graphs.

        Use the result inside one `measuring()` block, and only while the weights stay where they are.

        Args:
            kind: The matrix's key in the cache.
            builder: Makes one batch's matrix.
            cost: The `passes` that one matrix-vector product counts for each example.
        """
        parameters, built = self.parameters, set[int]()

        def build(index: int) -> tuple[BatchProduct, int]:
            def compute() -> tuple[BatchProduct, int]:
                with self._workspace.finite.deferred(is_checked_elsewhere=index in built):
                    return builder(partial(self._checked_loss, index, 2), parameters)

            self.count(2 / 3, index)
            result = self._check.run(self._loss, self.batches[index], self._numbers[index], 2, compute)
            built.add(index)
            return result

        product_of = self.cached(kind, build)

        def multiply(shares: Mapping[int, float], rows: Tensor) -> Tensor:
            rows = (rows.clone() if rows.is_inference() else rows).contiguous()
            totals = torch.zeros_like(rows)
            vectors = [as_tensors(row, parameters) for row in rows]
            sums = [unflatten(row, parameters) for row in totals]

            def add(index: int) -> None:  # a graph that was not cached is freed before the next is built
                product = product_of(index)
                self.count(cost * len(rows), index)
                with self._check.operations(self._loss, 2):  # activation checkpointing runs the model again
                    for vector, total in zip(vectors, sums, strict=True):
                        add_parts(total, product(vector), shares[index])

            self.divide(add, shares, sums=[totals], inputs=rows)
            return totals

        return multiply

    # Counting, dividing and caching the work.

    @property
    def passes(self) -> float:
        """The work so far, with that of all views. One example's forward and backward pass is 1."""
        return self._workspace.passes

    @passes.setter
    def passes(self, passes: float) -> None:
        self._workspace.passes = passes

    def count(self, passes: float, batch: int | None = None) -> None:
        """Add to `passes`. With the index of a `batch`, add that much for each of its examples."""
        check_number("passes", passes, zero=True)
        self.passes += passes * (1 if batch is None or self.known_sizes is None else self.known_sizes[batch])

    def divide(
        self,
        work: Callable[[Any], T],
        items: Iterable[Any] | None = None,
        *,
        sums: Sequence[Tensor] = (),
        inputs: object = None,
    ) -> list[T]:
        """`[work(item) for item in items]`, with the items divided among the ranks that measure together.

        Ranks do that for a `divisible` probe in a distributed monitor. Each then calls `work` on some of the
        items, and all get all results. So `work` must leave no trace but its result and its terms of `sums`.

        Args:
            work: Gives something small that can be pickled. Among ranks, tensors in it arrive on the CPU.
            items: By default, the indices of the batches.
            sums: Tensors of zeros to which `work` adds large results in place. They are all-reduced.
            inputs: The tensors that `work` reads besides the weights. The ranks check that these agree.

        Examples:
            >>> batches = [torch.tensor([[3.0]]), torch.tensor([[4.0]])]
            >>> objective = Objective(nn.Linear(1, 1, bias=False), lambda model, x: model(x).mean(), batches)
            >>> objective.divide(lambda index: objective.batch_gradient(index).item())
            [3.0, 4.0]
        """
        chosen, workspace = list(range(len(self.batches)) if items is None else items), self._workspace
        if workspace.divide is None:
            with workspace.finite.batched():
                return [work(item) for item in chosen]
        weights = self._selection.all_weights(self.model)
        return workspace.divide(work, chosen, sums, [chosen, self._numbers, workspace.mode, weights, inputs])

    def cached(self, kind: Hashable, build: Callable[[int], tuple[T, int]]) -> Callable[[int], T]:
        """A function from a batch's index to a value, which caches as many values as fit in `cache_bytes`.

        `build(index)` gives the value and its size in bytes, and `kind` is its key in the cache. Use the
        result inside one `measuring()` block, and only while the weights stay where they are.
        """
        cache, names = self._workspace.cache, frozenset(self.named_parameters())
        cache.forget_if_moved()
        family = kind, self._workspace.mode, self._identity, id(self.loss_fn), self.seed, names
        keys = [(family, number) for number in self._numbers]
        cycle, weights = set(keys), partial(self._selection.all_weights, self.model)
        return lambda i: cache.get(keys[i], partial(build, i), weights, cycle, self.cache_bytes)

    def cached_gradients(self) -> Callable[[int], Tensor]:
        """`batch_gradient`, through `cached`. Do not write to its results."""

        def build(index: int) -> tuple[Tensor, int]:
            gradient = self.batch_gradient(index)
            return gradient, gradient.nbytes

        return self.cached("gradient", build)

    @property
    def _loss(self) -> Loss:
        """Made anew each time, since users may assign to the attributes."""
        return Loss(self._workspace, self.model, self.loss_fn, self._selection, self.seed, self._identity)

    def _batch_loss(self, index: int) -> Tensor:
        self.count(1 / 3, index)
        return self._loss.repeatable(self.batches[index], self._numbers[index])

    def _checked_loss(self, index: int, order: int) -> Tensor:
        loss = self.loss_with_graph(index)
        if self.check_derivatives:
            self._check.inspect(self._loss, loss, self._numbers[index], order)
        return loss

    def _batch_gradient(self, index: int, is_read_by_caller: bool = False) -> tuple[Tensor, Tensor]:
        def compute() -> tuple[Tensor, Tensor]:
            with self._workspace.finite.deferred(is_checked_elsewhere=is_read_by_caller):
                loss = self._checked_loss(index, 1)
            refuse_hidden_parameters(nodes_of([loss]))
            self.count(2 / 3, index)
            parts = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
            return loss.detach().clone(), flatten(parts)

        return self._check.run(self._loss, self.batches[index], self._numbers[index], 1, compute)

    def _read(self, losses: list[Tensor]) -> list[float]:
        """One loss a batch, which must be finite."""
        return read_finite(list(zip(self._numbers, losses, strict=True)))
