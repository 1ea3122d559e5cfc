"""Block Lanczos with full reorthogonalisation and thick restarts (Golub and Underwood; Wu and Simon)."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from equidyn.errors import InputError, MeasurementError, check_integer, check_number
from equidyn.seeds import private_generator

_SMALLEST_BLOCK = 2
_FEWEST_BLOCKS = 3
_BLOCKS_BEFORE_RESTART = 12


class Operator(Protocol):
    """A symmetric matrix known by its products with `[n, columns]` tensors. A dense tensor is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def device(self) -> torch.device: ...
    def __matmul__(self, vectors: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Eigenpairs:
    """`values` `[k]`, outermost first; unit `vectors` `[n, k]`, one a column; `residuals` `[k]`.

    A residual is ||A v - value v||: a true eigenvalue lies at most that far from the value.
    """

    values: Tensor
    vectors: Tensor
    residuals: Tensor
    converged: bool
    matvecs: int


def top_eigenpairs(
    operator: Operator, k: int = 5, tol: float = 1e-2, *, max_matvecs: int | None = None, seed: int = 0
) -> Eigenpairs:
    """The k algebraically largest eigenvalues, repeated ones as often as they occur, and their vectors.

    The result is `converged` when each residual is at most `tol` times its eigenvalue's magnitude (or
    is down to rounding), and one spare pair below them has settled too: a small residual shows that a
    value is an eigenvalue, but not that it is among the largest. The solver gives up once it has used
    `max_matvecs` products (default 100 (k + 1)). Global random generators are left alone.

    >>> top_eigenpairs(torch.diag(torch.tensor([3.0, 1.0, 3.0, -9.0])), k=2).values.round()
    tensor([3., 3.])
    """
    return _outer_eigenpairs(operator, k, tol, max_matvecs, seed, sign=1)


def bottom_eigenpairs(
    operator: Operator, k: int = 5, tol: float = 1e-2, *, max_matvecs: int | None = None, seed: int = 0
) -> Eigenpairs:
    """The k algebraically smallest eigenvalues, lowest first. Otherwise as `top_eigenpairs`."""
    return _outer_eigenpairs(operator, k, tol, max_matvecs, seed, sign=-1)


@torch.no_grad()
def _outer_eigenpairs(
    operator: Operator, k: int, tol: float, max_matvecs: int | None, seed: int, sign: int
) -> Eigenpairs:
    n = operator.shape[0]
    if tuple(operator.shape) != (n, n):
        raise InputError(f"The operator has shape {tuple(operator.shape)}. Pass a square one.")
    if operator.dtype not in (torch.float32, torch.float64):
        raise InputError(f"{operator.dtype} is too coarse for eigenvalues. Convert to float32 or float64.")
    check_integer(f"k (for an operator of dimension {n})", k, most=n)
    check_number("tol", tol, below=1)
    if max_matvecs is None:
        max_matvecs = 100 * (k + 1)
    check_integer("max_matvecs", max_matvecs, least=k)

    # A block of b random vectors sees at most b copies of an eigenvalue, and all k may be copies.
    block = min(max(k, _SMALLEST_BLOCK), n)
    wanted = min(k + 1, n)
    with torch.autocast(operator.device.type, enabled=False):
        krylov = _Krylov(operator, block, seed)
        while True:
            krylov.extend()
            values, rotation, residuals = krylov.ritz(sign)
            scale = values[:wanted].abs()
            scale[k:] = scale[k:].clamp(min=scale[k - 1])
            # On a spectrum like 5, 1, 1, ..., 1 a random vector is nearly an eigenvector already. So
            # measure residuals against the spread of the values too, and always take a few steps.
            limits = (tol * scale.clamp(max=(values[0] - values[-1]).abs())).clamp(min=krylov.rounding())
            explored = krylov.matvecs >= min(_FEWEST_BLOCKS * block, n)
            converged = explored and bool((residuals[:wanted] <= limits).all())
            if converged or krylov.matvecs >= max_matvecs:
                break
            if krylov.is_full():
                keep = _BLOCKS_BEFORE_RESTART * block // 2
                krylov.restart(values[:keep], rotation[:, :keep])
        vectors = krylov.combine(rotation[:, :k]).T
    return Eigenpairs(values[:k].to(vectors), vectors, residuals[:k].to(vectors), converged, krylov.matvecs)


class _Krylov:
    """An orthonormal basis Q, one vector a row, whose first `done` rows have met the operator.

    Their images lie in the span of the first `size` rows: `A Q[:done].T = Q[:size].T T[:size, :done]`.
    So T alone gives the Ritz values (its square part) and their residuals (the rows below).
    """

    def __init__(self, operator: Operator, block: int, seed: int) -> None:
        self.operator, self.block = operator, block
        self.n = operator.shape[0]
        capacity = min(self.n, (_BLOCKS_BEFORE_RESTART + 1) * block)
        self.basis = torch.empty(capacity, self.n, dtype=operator.dtype, device=operator.device)
        self.projection = torch.zeros(capacity, capacity, dtype=torch.float64, device="cpu")
        self.generator = private_generator(seed, "Lanczos")
        self.done = self.size = self.matvecs = 0
        self.norm = 0.0
        for _ in range(block):
            self._append_random()

    def rounding(self) -> float:
        """The residual that rounding in the products alone may leave."""
        return 50 * torch.finfo(self.basis.dtype).eps * self.norm

    def is_full(self) -> bool:
        return min(self.size + self.block, self.n) > len(self.basis)

    def extend(self) -> None:
        """Apply the operator to the newest block, and make the next block of what is new in the images."""
        images = (self.operator @ self.basis[self.done : self.size].T).T
        if not images.isfinite().all():
            raise MeasurementError("A product with the operator is not finite. Has training diverged?")
        self.matvecs += len(images)
        self.norm = max(self.norm, images.norm(dim=1).max().item())
        for image in images:
            rest, coefficients, independent = self._orthogonalise(image)
            self.projection[: self.size, self.done] = coefficients
            if self.size < self.n and independent:
                self.projection[self.size, self.done] = rest.norm().item()
                self._append(rest)
            elif self.size < self.n:  # an invariant subspace: look outside it
                self._append_random()
            self.done += 1

    def ritz(self, sign: int) -> tuple[Tensor, Tensor, Tensor]:
        """Ritz values from the outermost inwards, their coordinates in the basis, and their residuals."""
        square = self.projection[: self.done, : self.done]
        if (square - square.T).abs().max() > 1e-2 * self.norm:
            raise MeasurementError(
                "The operator is not symmetric, or changes from one product to the next. "
                "For a Hessian, make the loss a fixed function of the weights and the batch."
            )
        values, rotation = torch.linalg.eigh((square + square.T) / 2)
        if sign > 0:
            values, rotation = values.flip(0), rotation.flip(1)
        # Using all of T, not just the rows below, counts noise in the products as residual too.
        misfit = self.projection[: self.size, : self.done] @ rotation
        misfit[: self.done] -= rotation * values
        return values, rotation, misfit.norm(dim=0)

    def combine(self, rotation: Tensor) -> Tensor:
        return rotation.T.to(self.basis) @ self.basis[: self.done]

    def restart(self, values: Tensor, rotation: Tensor) -> None:
        """Shrink the basis to these Ritz vectors and the newest block."""
        keep, pending = len(values), self.size - self.done
        coupling = self.projection[self.done : self.size, : self.done] @ rotation
        self.basis[:keep] = self.combine(rotation)
        self.basis[keep : keep + pending] = self.basis[self.done : self.size].clone()
        self.projection.zero_()
        self.projection[:keep, :keep] = torch.diag(values)
        self.projection[keep : keep + pending, :keep] = coupling
        self.done, self.size = keep, keep + pending

    def _orthogonalise(self, vector: Tensor) -> tuple[Tensor, Tensor, bool]:
        """The part of `vector` outside the basis, the coefficients of the rest, and whether it has one.

        Two passes suffice; if the second still halves the vector, only rounding was left (Kahan).
        """
        basis = self.basis[: self.size]
        first = basis @ vector
        once = vector - first @ basis
        second = basis @ once
        twice = once - second @ basis
        return twice, (first + second).cpu().double(), bool(twice.norm() > once.norm() / 2)

    def _append(self, vector: Tensor) -> None:
        self.basis[self.size] = vector / vector.norm()
        self.size += 1

    def _append_random(self) -> None:
        draw = torch.randn(self.n, generator=self.generator, dtype=self.basis.dtype, device="cpu")
        self._append(self._orthogonalise(draw.to(self.basis.device))[0])
