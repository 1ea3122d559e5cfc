"""Ways to follow a Hessian's top eigenvalue through a run, and the settings that are tried for each.

A tracker is made once for a run, from the converged top two vectors `[n, 2]` of its first point. Each call
measures the current weights, and returns the value and the number of Hessian-vector products that it took.
"""

import copy
from collections.abc import Callable
from unittest.mock import patch

import hessian_eigenthings
import numpy as np
import pyhessian
import torch
from curvlinops import HessianLinearOperator
from scipy.linalg import eigh_tridiagonal
from scipy.sparse.linalg import LinearOperator, eigsh, lobpcg
from torch import Tensor, nn
from trainings import Training

from equidyn import probes

Tracker = Callable[[], tuple[float, int]]


def ours(training: Training, start: Tensor) -> Tracker:
    """The whole probe, at its defaults. It finds its own start, with a full solve."""
    probe = probes.TrackedSpectrum(audits=False)
    probe(training.objective)

    def measure() -> tuple[float, int]:
        metrics = probe(training.objective)
        return metrics["tracked/eig_1"], metrics["tracked/matvecs"]

    return measure


def pyhessian_power(training: Training, start: Tensor, tol: float) -> Tracker:
    """PyHessian takes no start. It changes the model's mode and gradients, so it gets a copy."""
    model = copy.deepcopy(training.model)

    def measure() -> tuple[float, int]:
        model.load_state_dict(training.model.state_dict())
        model.zero_grad()
        hessian = pyhessian.hessian(model, training.criterion, data=training.batch, cuda=False)
        with patch("torch.autograd.grad", wraps=torch.autograd.grad) as grad:
            return hessian.eigenvalues(tol=tol)[0][0], grad.call_count

    return measure


class Swish(nn.Module):
    """SiLU written out. curvlinops needs a forward derivative of its backward, which torch's own lacks."""

    def forward(self, x: Tensor) -> Tensor:
        return x * x.sigmoid()


class Counted(LinearOperator):
    """curvlinops' Hessian for SciPy's solvers, without its optional check that the products repeat."""

    def __init__(self, training: Training) -> None:
        layers = [Swish() if isinstance(layer, nn.SiLU) else layer for layer in training.model]
        model, batches = nn.Sequential(*layers), [training.batch]
        self.hessian = HessianLinearOperator(
            model, training.criterion, list(model.parameters()), batches, check_deterministic=False
        ).to_scipy(np.float32)
        self.matvecs = 0
        super().__init__(np.float32, self.hessian.shape)

    def _matmat(self, vectors: np.ndarray) -> np.ndarray:
        self.matvecs += vectors.shape[1]
        return self.hessian @ vectors


def curvlinops_eigsh(training: Training, start: Tensor, ncv: int, tol: float) -> Tracker:
    hessian, vectors = Counted(training), start.numpy()

    def measure() -> tuple[float, int]:
        nonlocal vectors
        hessian.matvecs = 0
        values, vectors = eigsh(hessian, 1, which="LA", v0=vectors[:, 0].copy(), ncv=ncv, tol=tol, rng=0)
        return values.item(), hessian.matvecs

    return measure


def curvlinops_lobpcg(training: Training, start: Tensor, block: int, tol: float) -> Tracker:
    """LOBPCG's tolerance is absolute, so `tol` is scaled by the last value."""
    hessian, vectors = Counted(training), start[:, :block].numpy().copy()
    value = (vectors.T @ (hessian @ vectors)).max()

    def measure() -> tuple[float, int]:
        nonlocal value, vectors
        hessian.matvecs = 0
        values, vectors = lobpcg(hessian, vectors, tol=tol * abs(value))
        value = values.max().item()
        return value, hessian.matvecs

    return measure


def eigenthings_hessian(training: Training) -> hessian_eigenthings.HessianOperator:
    return hessian_eigenthings.HessianOperator(training.model, [training.batch], training.loss)


def eigenthings_lanczos(training: Training, start: Tensor, max_iter: int) -> Tracker:
    """`lanczos` takes no start."""
    hessian = eigenthings_hessian(training)

    def measure() -> tuple[float, int]:
        found = hessian_eigenthings.lanczos(hessian, k=1, max_iter=max_iter, which="LA", seed=0)
        return found.eigenvalues.item(), found.iterations

    return measure


def eigenthings_power(training: Training, start: Tensor, tol: float, max_iter: int) -> Tracker:
    hessian, vector = eigenthings_hessian(training), start[:, 0]

    def measure() -> tuple[float, int]:
        nonlocal vector
        value, vector, _, matvecs, _ = hessian_eigenthings.power_iteration_one(
            hessian, init=vector, tol=tol, max_iter=max_iter
        )
        return value, matvecs

    return measure


def eigenthings_tridiagonal(training: Training, start: Tensor, max_iter: int) -> Tracker:
    """The library's Lanczos kernel takes a start, and leaves the Ritz pair to its caller."""
    hessian, vector = eigenthings_hessian(training), start[:, 0]

    def measure() -> tuple[float, int]:
        nonlocal vector
        chain = hessian_eigenthings.lanczos_tridiagonal(hessian, vector, max_iter)
        values, rotation = eigh_tridiagonal(chain.alphas.numpy(), chain.betas.numpy())
        vector = torch.tensor(rotation[:, -1]) @ torch.stack(chain.basis)
        return values[-1].item(), chain.iterations

    return measure


OURS = "equidyn"
_RESIDUALS = (0.2, 0.1, 0.05, 0.03, 0.01)
TRACKERS: dict[str, tuple[Callable[..., Tracker], list[dict[str, float]]]] = {
    OURS: (ours, [{}]),
    "PyHessian": (pyhessian_power, [{"tol": tol} for tol in (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5)]),
    "curvlinops eigsh": (
        curvlinops_eigsh,
        [{"ncv": ncv, "tol": tol} for ncv in (2, 3, 4, 6, 8) for tol in _RESIDUALS],
    ),
    "curvlinops lobpcg": (
        curvlinops_lobpcg,
        [{"block": block, "tol": tol} for block in (1, 2) for tol in _RESIDUALS],
    ),
    "hessian-eigenthings lanczos": (eigenthings_lanczos, [{"max_iter": n} for n in range(3, 31)]),
    "hessian-eigenthings power_iteration_one": (
        eigenthings_power,
        [{"tol": tol, "max_iter": 100} for tol in _RESIDUALS]
        + [{"tol": 0, "max_iter": n} for n in range(2, 13)],
    ),
    "hessian-eigenthings lanczos_tridiagonal": (
        eigenthings_tridiagonal,
        [{"max_iter": n} for n in range(2, 21)],
    ),
}
