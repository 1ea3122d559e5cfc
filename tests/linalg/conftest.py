import pytest
import torch


class Diagonal:
    """A diagonal matrix that counts its products."""

    def __init__(self, values):
        self.values, self.products = values, 0
        self.shape, self.dtype, self.device = (len(values),) * 2, values.dtype, values.device

    def __matmul__(self, vectors):
        self.products += vectors.shape[1]
        return self.values[:, None] * vectors


@pytest.fixture(scope="session")
def diagonal():
    return Diagonal


@pytest.fixture(scope="session")
def with_spectrum():
    """A dense float64 matrix with these eigenvalues."""

    def with_spectrum(values, seed=0):
        values = torch.as_tensor(values, dtype=torch.float64)
        draw = torch.randn(len(values), len(values), generator=torch.Generator().manual_seed(seed))
        basis = torch.linalg.qr(draw.double()).Q
        return basis * values @ basis.T

    return with_spectrum
