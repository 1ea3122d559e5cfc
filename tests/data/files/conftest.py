from pathlib import Path

import numpy as np
import pytest
import torch

from equidyn.data import fields
from equidyn.data.files import _series


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lazy(monkeypatch):
    """Read even the smallest files on demand, as large ones are read."""
    monkeypatch.setattr(_series, "_KEPT_IN_MEMORY", 0)


@pytest.fixture
def flow():
    """`[time, (x, y), y, x]`, exact in every type, and of another size along each axis."""
    return np.random.default_rng(0).integers(-100, 100, (8, 2, 4, 5)).astype(np.float32)


@pytest.fixture
def frames_of():
    """All frames of one simulation, as the examples of a forecast have them."""

    def frames_of(path, inputs=("vector",), dimensions=2, **settings):
        task = {"name": "forecast", "inputs": inputs, "dimensions": dimensions}
        splits = fields(Path("cache"), path, task, **settings)
        targets = [y for part in (splits.train, splits.val, splits.test) for _, y in part]
        return torch.cat([splits.train[0][0][None], *targets]).numpy()

    return frames_of
