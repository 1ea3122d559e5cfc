"""Ways to get a Hessian's top 5 eigenvalues, each as its library's documentation has it.

A solver is made once for a run, and called with each snapshot in turn. It returns the values and the
number of Hessian-vector products that they took.
"""

from collections.abc import Callable, Sequence
from functools import partial
from unittest.mock import patch

import hessian_eigenthings
import numpy as np
import pyhessian
import torch
from curvlinops import HessianLinearOperator
from problems import Problem
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import nn

from equidyn import probes

K = 5
Solver = Callable[[nn.Module], tuple[Sequence[float], int]]


def ours(problem: Problem, tracking: bool) -> Solver:
    """The whole probe, standard errors included."""
    kept = probes.HessianSpectrum()

    def solve(model: nn.Module) -> tuple[Sequence[float], int]:
        metrics = (kept if tracking else probes.HessianSpectrum())(problem.objective(model))
        return [metrics[f"hessian/eig_{i + 1}"] for i in range(K)], metrics["hessian/matvecs"]

    return solve


def power_iteration(problem: Problem) -> Solver:
    """PyHessian keeps its graph if it is given one batch, and builds it for every product otherwise."""
    data = {"data": problem.batches[0]} if len(problem.batches) == 1 else {"dataloader": problem.batches}

    def solve(model: nn.Module) -> tuple[Sequence[float], int]:
        hessian = pyhessian.hessian(model, problem.criterion, cuda=False, **data)
        with patch("torch.autograd.grad", wraps=torch.autograd.grad) as grad:
            values = hessian.eigenvalues(top_n=K)[0]
        return values, grad.call_count // len(problem.batches)

    return solve


def arpack(problem: Problem, tracking: bool = False, **settings: float) -> Solver:
    start = None

    def solve(model: nn.Module) -> tuple[Sequence[float], int]:
        nonlocal start
        parameters, matvecs = list(model.parameters()), 0
        hessian = HessianLinearOperator(
            model, problem.criterion, parameters, problem.batches, check_deterministic=False
        ).to_scipy(np.float32)

        def counted(vector: np.ndarray) -> np.ndarray:
            nonlocal matvecs
            matvecs += 1
            return hessian @ vector

        operator = LinearOperator(hessian.shape, counted, dtype=np.float32)
        values, vectors = eigsh(operator, K, which="LA", v0=start, rng=0, **settings)
        start = vectors.sum(1) if tracking else None
        return values.tolist(), matvecs

    return solve


def lanczos(problem: Problem, **settings: int) -> Solver:
    def solve(model: nn.Module) -> tuple[Sequence[float], int]:
        hessian = hessian_eigenthings.HessianOperator(model, problem.batches, problem.loss)
        found = hessian_eigenthings.lanczos(hessian, k=K, which="LA", seed=0, **settings)
        return found.eigenvalues.tolist(), found.iterations

    return solve


BASELINE = "PyHessian"
SOLVERS: dict[str, Callable[[Problem], Solver]] = {
    "equidyn, cold": partial(ours, tracking=False),
    "equidyn, tracking": partial(ours, tracking=True),
    BASELINE: power_iteration,
    "curvlinops, eigsh, tol=1e-2": partial(arpack, tol=1e-2),
    "curvlinops, eigsh, tol=1e-2, tracking": partial(arpack, tol=1e-2, tracking=True),
    "hessian-eigenthings": lanczos,
    **{f"hessian-eigenthings, max_iter={n}": partial(lanczos, max_iter=n) for n in (15, 20, 25)},
}
