"""The Hessian, the Gauss-Newton matrix and the gradient covariance, as matrix-free operators."""

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from equidyn.errors import InputError, MeasurementError, check_choice, check_integer, check_number
from equidyn.linalg import inner, length
from equidyn.objective import (
    BatchProduct,
    MatrixProducts,
    Objective,
    Parts,
    RetainedGradient,
    pull_back,
    retained_bytes,
)

T = TypeVar("T")


class Curvature(ABC, Generic[T]):
    """A symmetric matrix over an objective's flat parameters, at the model's current weights."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        point = objective.point()
        self.shape = (len(point), len(point))
        self.dtype, self.device = point.dtype, point.device
        self._prepared: T | None = None

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """`objective.measuring()` for matrix-vector products between which the weights do not move."""
        outer = self._prepared
        with self.objective.measuring():
            self._prepared = outer or self._prepare()
            try:
                yield
            finally:
                self._prepared = outer

    def __matmul__(self, vectors: Tensor) -> Tensor:
        return self._apply(self._multiply, vectors)

    def _apply(self, multiply: Callable[[T, Tensor], Tensor], vectors: Tensor) -> Tensor:
        if vectors.ndim not in (1, 2) or len(vectors) != self.shape[0]:
            raise InputError(
                f"The vector has shape {tuple(vectors.shape)}. Expected ({self.shape[0]},) or "
                f"({self.shape[0]}, columns): the trainable parameters, flat, in model.parameters() order."
            )
        with self.measuring():
            assert self._prepared is not None
            rows = vectors.detach().to(self.device, self.dtype).reshape(len(vectors), -1).T
            return multiply(self._prepared, rows).T.reshape(vectors.shape)

    @abstractmethod
    def _prepare(self) -> T:
        """What the matrix-vector products of one `measuring()` block share."""

    @abstractmethod
    def _multiply(self, prepared: T, rows: Tensor) -> Tensor: ...


class MeanOverBatches(Curvature[MatrixProducts]):
    """A matrix that is the mean of one matrix a batch, with these `weights`."""

    @property
    def weights(self) -> list[float]:
        """Each batch's share of the mean."""
        return self.objective.weights

    def batch_products(self, index: int, vectors: Tensor) -> Tensor:
        """As `@`, for one batch's own matrix."""
        check_integer("The index of a batch", index, least=0, most=len(self.weights) - 1)
        return self._apply(lambda multiply, rows: multiply({index: 1.0}, rows), vectors)

    def divide(self, work: Callable[[int], Tensor], total: Tensor, vector: Tensor) -> list[Tensor]:
        """`Objective.divide` for a solver's `work` that reads `vector` and adds to `total`."""
        return self.objective.divide(work, sums=[total], inputs=vector)

    def _multiply(self, prepared: MatrixProducts, rows: Tensor) -> Tensor:
        return prepared(dict(enumerate(self.weights)), rows)


class Hessian(MeanOverBatches):
    """An objective's Hessian at the current weights, by double backward (Pearlmutter 1994).

    It is never formed. `hessian @ v` takes a flat `[n]` vector, or an `[n, columns]` block, whose columns
    share each batch's graph. The Hessian-vector products of one solve, or of one `objective.measuring()`
    block, share the graphs that fit in `cache_bytes`.

    Args:
        finite_difference: For a loss with no second derivative in autograd. The product with a unit
            vector v is then (g(w + h v) - g(w - h v)) / 2h, for the gradient g.
        step: That h. By default (eps max(||w||, 1))^(1/3) / 4, for the precision eps of the weights,
            which balances rounding against the third derivative.

    Examples:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> batches = [torch.tensor([[3.0, 0.0], [0.0, 1.0]])]
        >>> Hessian(Objective(model, lambda model, x: model(x).square().mean(), batches)) @ torch.ones(2)
        tensor([9., 1.])
    """

    def __init__(
        self, objective: Objective, finite_difference: bool = False, *, step: float | None = None
    ) -> None:
        super().__init__(objective)
        if step is not None:
            check_number("step", step)
            if not finite_difference:
                raise InputError(
                    "The exact Hessian takes no step. Pass finite_difference=True, or leave it out."
                )
        self.finite_difference, self.step = finite_difference, step

    def _prepare(self) -> MatrixProducts:
        return self._differences if self.finite_difference else self.objective.hessian_products()

    def _differences(self, shares: Mapping[int, float], rows: Tensor) -> Tensor:
        part = self.objective.on_batches(shares)  # it weights them as `shares` does
        rounding = torch.finfo(self.dtype).eps * max(length(part.point()), 1)
        step = self.step or rounding ** (1 / 3) / 4
        products = torch.zeros(rows.shape, dtype=self.dtype, device=self.device)
        for product, row in zip(products, rows, strict=True):
            if size := length(row):
                for sign in (1, -1):
                    with part.displaced(row * (sign * step / size)):
                        product.add_(part.loss_and_gradient()[1], alpha=sign)
                product.mul_(size / (2 * step))
        return products


_CHOOSE = "Pass outputs=<the module whose output goes into the criterion>, such as the last linear layer."


class GaussNewton(MeanOverBatches):
    """J^T H J, for the Jacobian J of a module's output and the loss's Hessian H by that output.

    It is the Hessian without the network's own curvature, and is positive semi-definite if the criterion
    is convex (Schraudolph 2002). `@` works as for `Hessian`.

    Args:
        outputs: The module at whose output the loss is split, or its name; by default the model. If it
            is called several times, as in a rollout, all of its outputs count. What reaches the loss by
            another way, such as a penalty on the weights, adds nothing.
    """

    def __init__(self, objective: Objective, outputs: nn.Module | str | None = None) -> None:
        super().__init__(objective)
        if isinstance(outputs, str):
            modules = objective.model.named_modules(remove_duplicate=False)
            named = {name.replace("_orig_mod.", ""): module for name, module in modules}
            check_choice("module", outputs, named)
            outputs = named[outputs]
        if not isinstance(outputs, nn.Module | None):
            raise InputError(f"outputs is {outputs!r}. Pass a module of the model, or its name.")
        self.outputs = objective.model if outputs is None else outputs

    def _prepare(self) -> MatrixProducts:
        return self.objective.matrix_products(("Gauss-Newton", self.outputs), self._build, 4 / 3)

    def _build(self, forward: Callable[[], Tensor], parameters: Sequence[Tensor]) -> tuple[BatchProduct, int]:
        gate, outputs, name = _Gate(), list[Tensor](), type(self.outputs).__name__
        insert = partial(gate.insert, outputs)
        with self.outputs.register_forward_hook(lambda _, __, output: tree_map(insert, output)):
            loss = forward()
        if not outputs:
            raise InputError(
                f"loss_fn did not call {name}, or it gave no tensor that depends on the weights. {_CHOOSE}"
            )
        slope = RetainedGradient([loss], outputs)
        ends = [output for output, part in zip(outputs, slope.parts, strict=True) if part is not None]
        slopes = [part for part in slope.parts if part is not None]
        # Any vector would do but a constant one, which softmax ignores.
        ramps = [torch.arange(s.numel(), device=s.device).cos().to(s).view(s.shape) for s in slopes]
        curvatures = [part for part in pull_back(slopes, ends, ramps) if part is not None]
        if not curvatures:
            raise MeasurementError(
                f"The loss is linear in the output of {name}, so the Gauss-Newton "
                f"matrix would be zero. Does that module apply the criterion itself? {_CHOOSE}"
            )
        if not any(part.any() for part in curvatures):
            warnings.warn(
                "The Gauss-Newton matrix of a batch is zero, since the loss has no curvature by the "
                f"output of {name}. So it is with an L1 loss, or with log_softmax in that module.",
                stacklevel=2,
            )
        # J^T u is linear in u, so its derivative by u gives J v without forward mode.
        gate.is_open = True
        dummies = [torch.zeros_like(end, requires_grad=True) for end in ends]
        transposed = RetainedGradient(ends, parameters, dummies)
        pulled = transposed.parts

        def product(vector: Parts) -> Parts:
            tangents = pull_back(pulled, dummies, vector)
            gate.is_open = False
            curved = pull_back(slopes, ends, tangents)
            gate.is_open = True
            return pull_back(ends, parameters, curved)

        return product, retained_bytes(slope, transposed, others=ends)


class _Gate:
    """While it is closed, no gradient passes the outputs, so derivatives by one hold the later ones fixed."""

    is_open = False

    def insert(self, found: list[Tensor], leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            found.append(_Gated.apply(leaf, self))
            return found[-1].clone()  # the caller may change it in place
        if isinstance(getattr(leaf, "tensor", None), Tensor):  # escnn wraps its tensors
            leaf = copy.copy(leaf)
            leaf.tensor = self.insert(found, leaf.tensor)
        return leaf


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gate: _Gate) -> Tensor:
        ctx.gate = gate
        ctx.set_materialize_grads(False)
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient if ctx.gate.is_open else None, None


class GradientCovariance(Curvature[Callable[[int], Tensor]]):
    """sum_i b_i (g_i - g) (g_i - g)^T / (m - 1), for m batches of b_i examples with gradients g_i and mean g.

    It is unbiased for the covariance of one example's gradient, and its trace is `noise/trace`. Its rank
    is below m, so its top eigenvalues are biased upwards: use many small batches. `@` works as for
    `Hessian`, and caches the batches' gradients.
    """

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        sizes = effective_sizes(objective.weights, objective.sizes)
        self._factors = (sizes / (len(sizes) - 1)).tolist()

    def _prepare(self) -> Callable[[int], Tensor]:
        return self.objective.cached_gradients()

    def _multiply(self, prepared: Callable[[int], Tensor], rows: Tensor) -> Tensor:
        # One loop over the batches, about the first gradient instead of the mean, and then a correction.
        origin = rows.new_zeros(self.shape[0])
        mean, weighted = torch.zeros_like(origin), torch.zeros_like(origin)
        products = rows.new_zeros(rows.shape)

        def start(i: int) -> None:
            origin.copy_(prepared(i))

        def add(i: int) -> None:
            if i:  # the first batch stays in the list, so that each rank keeps to the same ones
                offset = prepared(i) - origin
                mean.add_(offset, alpha=self.objective.weights[i])
                weighted.add_(offset, alpha=self._factors[i])
                products.addr_(inner(rows, offset).to(rows), offset, alpha=self._factors[i])

        self.objective.divide(start, [0], sums=[origin])
        self.objective.divide(add, sums=[mean, weighted, products], inputs=rows)
        products.addr_(inner(rows, mean).to(rows), sum(self._factors) * mean - weighted)
        return products.addr_(inner(rows, weighted).to(rows), mean, alpha=-1)


def effective_sizes(weights: Sequence[float], sizes: Sequence[int]) -> Tensor:
    """How many times smaller the covariance of each batch's gradient is than that of one example's.

    That is N^2 a^2 / b, for a batch with b of the N examples and the share a of the objective. It is b
    unless a weight_fn says otherwise.
    """
    if len(sizes) < 2:
        raise InputError("Gradient noise compares batches. Split the measuring set into 3 or more.")
    shares, counts = torch.tensor([weights, sizes], dtype=torch.float64, device="cpu")
    return (counts.sum() * shares) ** 2 / counts
