import pytest
from torch import nn

from equidyn import Objective


@pytest.fixture(scope="session")
def measure():
    """A probe's metrics, without their area, for a model or a plain function on some batches of inputs."""

    def measure(probe, f, *batches):
        model = f if isinstance(f, nn.Module) else nn.Linear(1, 1)
        if model is not f:
            model.forward = f
        metrics = probe(Objective(model, None, list(batches)))
        return {name.removeprefix("equivariance/"): value for name, value in metrics.items()}

    return measure
