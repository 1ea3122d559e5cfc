"""The function that every probe measures."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from equidyn.errors import InputError, MeasurementError, check_choice, check_integer
from equidyn.objective._batches import copy_batch, count_examples, fixed_batches
from equidyn.objective._graph import refuse_hidden_derivatives
from equidyn.objective._guard import Guard, guarded

LossFn = Callable[[Any, Any], Tensor]
WeightFn = Callable[[Any], float | Tensor]

_UNCLEAR_SIZE = (
    "A batch's tensors share no first axis, so its number of examples is unclear. "
    "Pass sizes=[...], one number a batch."
)


class Objective:
    """The mean loss of `model` over the examples in `batches`, at the model's current weights.

    Evaluating it changes nothing: not the weights, `.grad`, buffers, train flags or random generators.
    Flat vectors hold the trainable parameters in `model.parameters()` order.

    Args:
        loss_fn: `loss_fn(model, batch)` gives the mean loss of one batch.
        batches: The measuring set: tensors, tuples or dicts. It is read once, here, and kept in memory.
        mode: `"train"` measures what the optimiser sees: batch statistics, and dropout masks that are
            fixed per batch. `"eval"` makes the examples independent.
        weight_fn: The denominator of a batch's mean, where it is not the number of examples (class
            weights, masked tokens).
        sizes: The number of examples in each batch, where that is not the length of its tensors' first
            axis, as with time-first sequences.
        population: The size of the training set, if the examples were drawn from it without replacement.
            Estimates then refer to that set; otherwise, to the distribution behind the examples.
        seed: Fixes the dropout masks, and the order of a shuffling loader.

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
    ) -> None:
        check_choice("mode", mode, ("train", "eval"))
        self.model, self.loss_fn, self.mode, self.seed = model, loss_fn, mode, seed
        self.batches = fixed_batches(batches, seed)
        self._sizes, self.weights = _sizes_and_weights(self.batches, sizes, weight_fn)
        self._guard: Guard | None = None
        self._is_known_to_repeat = False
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
        trainable = [p for p in self.model.parameters() if p.requires_grad]
        if not trainable:
            raise InputError("The model has no trainable parameters. Set requires_grad on those to measure.")
        for dtype in {p.dtype for p in trainable} - {torch.float32, torch.float64}:
            raise InputError(f"Weights in {dtype} cannot be measured. Use float32, with mixed precision.")
        return trainable

    @property
    def sizes(self) -> list[int]:
        """The number of examples in each batch."""
        if self._sizes is None:
            raise InputError(_UNCLEAR_SIZE)
        return self._sizes

    @property
    def sampled_fraction(self) -> float:
        """The share of the population that the measuring set holds; 0 without a population."""
        return sum(self.sizes) / self.population if self.population else 0.0

    def has_fixed_examples(self) -> bool:
        """Whether the loss draws no random numbers and uses no batch statistics."""
        with self.measuring(), torch.no_grad():
            assert self._guard is not None
            self._guard.rewind(self.seed)
            before = self._guard.generators.states()
            self.loss_fn(self.model, copy_batch(self.batches[0]))
            norms = [m for m in self.model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
            coupled = any(norm.training or norm.running_mean is None for norm in norms)
            return not coupled and self._guard.generators.states() == before

    def standard_error(self, values: Sequence[float]) -> float | None:
        """The standard error of the weighted mean of one value a batch; None for a single batch."""
        if len(values) < 2:
            return None
        pairs = list(zip(self.weights, values, strict=True))
        mean = sum(weight * value for weight, value in pairs)
        scatter = sum((weight * (value - mean)) ** 2 / (1 - weight) for weight, value in pairs)
        return math.sqrt(scatter * (1 - self.sampled_fraction))

    def point(self) -> Tensor:
        """A flat copy of the current weights."""
        return _flatten([p.detach() for p in self.parameters])

    @contextmanager
    def measuring(self, mode: str | None = None) -> Iterator[None]:
        """A block in which the model may be run and its weights changed; all is restored on leaving.

        The other methods enter it themselves. Wrapping many calls in one block saves that cost.
        """
        outer = self._guard
        if outer is not None and mode in (None, outer.mode):
            yield
            return
        mode = mode or self.mode
        check_choice("mode", mode, ("train", "eval"))
        with guarded(self.model, mode) as guard:
            self._guard = guard
            try:
                guard.rewind(self.seed)
                yield
            finally:
                self._guard = outer

    @contextmanager
    def displaced(self, delta: Tensor) -> Iterator[None]:
        """A block in which the weights are moved by the flat vector `delta`."""
        with self.measuring():
            start = self.point()
            try:
                self._assign(start + delta)
                yield
            finally:
                self._assign(start)  # subtracting delta would leave rounding behind

    def batch_losses(self) -> list[float]:
        with self.measuring(), torch.no_grad():
            return [self._batch_loss(i).item() for i in range(len(self.batches))]

    def loss(self) -> float:
        return sum(weight * loss for weight, loss in zip(self.weights, self.batch_losses(), strict=True))

    def loss_and_gradient(self) -> tuple[float, Tensor]:
        loss, gradient = 0.0, torch.zeros_like(self.point())
        with self.measuring():
            for i, weight in enumerate(self.weights):
                batch_loss, parts = self._differentiate(i, create_graph=False)
                loss += weight * batch_loss
                gradient.add_(_flatten(parts), alpha=weight)
        return loss, gradient

    def batch_gradient(self, index: int) -> Tensor:
        """The flat gradient of one batch's mean loss."""
        with self.measuring():
            return _flatten(self._differentiate(index, create_graph=False)[1])

    def batch_hessian_products(self, index: int, vectors: Tensor) -> Tensor:
        """The Hessian of one batch's mean loss times each row of `vectors`, on one shared graph."""
        with self.measuring(), torch.enable_grad():
            parts = self._differentiate(index, create_graph=True)[1]
            refuse_hidden_derivatives(parts)
            gradient, parameters = _flatten(parts), self.parameters
            products = torch.zeros(vectors.shape, dtype=gradient.dtype, device=gradient.device)
            if gradient.requires_grad:  # or else the loss is linear in the weights
                for product, vector in zip(products, vectors, strict=True):
                    columns = torch.autograd.grad(
                        gradient, parameters, vector.clone(), retain_graph=True, materialize_grads=True
                    )
                    product.copy_(_flatten(columns).detach())
            return products

    def _differentiate(self, index: int, create_graph: bool) -> tuple[float, Sequence[Tensor]]:
        with torch.enable_grad():
            loss = self._batch_loss(index)
            if not loss.requires_grad:
                raise MeasurementError(
                    "The loss does not depend on the model's parameters. "
                    "In loss_fn, call the model that is passed in, and do not detach the result."
                )
            refuse_hidden_derivatives([loss])
            return loss.item(), torch.autograd.grad(
                loss, self.parameters, create_graph=create_graph, materialize_grads=True
            )

    def _batch_loss(self, index: int) -> Tensor:
        loss = self._forward(index)
        if not self._is_known_to_repeat:
            first, second = loss.item(), self._forward(index).item()
            if not math.isclose(first, second, rel_tol=100 * torch.finfo(loss.dtype).eps):
                raise MeasurementError(
                    f"Two passes over one batch gave the losses {first!r} and {second!r}. Draw random "
                    "numbers from the global generators of torch, NumPy or Python; keep state in buffers."
                )
            self._is_known_to_repeat = True
        return loss

    def _forward(self, index: int) -> Tensor:
        assert self._guard is not None, "only inside measuring()"
        self._guard.rewind(self.seed + index)
        loss = self.loss_fn(self.model, copy_batch(self.batches[index]))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise InputError(f"loss_fn returned {got}. Return the batch's mean loss as a one-element tensor.")
        if not loss.isfinite():
            raise MeasurementError(
                f"The loss of measuring batch {index} is {loss.item()}. Has training diverged?"
            )
        return loss.reshape(())

    def _assign(self, point: Tensor) -> None:
        parameters = self.parameters
        for parameter, values in zip(parameters, point.split([p.numel() for p in parameters]), strict=True):
            parameter.data.copy_(values.view(parameter.shape))


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([(tensor.to_dense() if tensor.is_sparse else tensor).reshape(-1) for tensor in tensors])


def _sizes_and_weights(
    batches: list[Any], sizes: Sequence[int] | None, weight_fn: WeightFn | None
) -> tuple[list[int] | None, list[float]]:
    """Each batch's number of examples, if that is clear, and its share of the objective."""
    counts = [count_examples(batch) for batch in batches] if sizes is None else list(sizes)
    if len(counts) != len(batches):
        raise InputError(f"There are {len(counts)} sizes for {len(batches)} batches. Give one a batch.")
    known = [count for count in counts if count is not None]
    if weight_fn is None and len(known) < len(batches):
        raise InputError(_UNCLEAR_SIZE)
    for count in known:
        check_integer("The size of a batch", count)
    weights = [float(w) for w in (known if weight_fn is None else map(weight_fn, batches))]
    for i, weight in enumerate(weights):
        if not 0 < weight < math.inf:
            raise InputError(f"Batch {i} has the weight {weight}. Leave out batches that count for nothing.")
    total = sum(weights)
    return known if len(known) == len(batches) else None, [weight / total for weight in weights]
