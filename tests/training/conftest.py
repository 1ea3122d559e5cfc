import sys

import pytest

OWN_CODE = '''
import torch
from torch import nn

from equidyn.data import Splits


class Loss:
    def __call__(self, objective):
        return {"mine/loss": objective.loss()}


class Waves(torch.utils.data.Dataset):
    """Made on demand. The amplitudes differ, so that an example counted twice shows in a mean."""

    def __init__(self, first, count):
        self.first, self.count = first, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(self.first + index)
        frames = (1 + index) * torch.randn(4, 2, 6, 6, generator=generator).cumsum(0)
        return frames[:2].flatten(0, 1), frames[2:]


def waves(data_dir):
    return Splits(Waves(0, 12), Waves(100, 5), Waves(200, 7), more_tests={"domain": Waves(300, 1)})


class Net(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(4, hidden, 3, padding=1), nn.Tanh(), nn.Conv2d(hidden, 2, 1))

    def forward(self, x):
        return self.layers(x)
'''


@pytest.fixture(scope="session")
def own_code(tmp_path_factory):
    """The name of a module with a user's probe, lazy data set and network."""
    folder = tmp_path_factory.mktemp("code")
    (folder / "users_own.py").write_text(OWN_CODE)
    sys.path.insert(0, str(folder))
    yield "users_own"
    sys.path.remove(str(folder))


@pytest.fixture(scope="session")
def task():
    """Build a small task from these command-line arguments."""
    from equidyn.config.compose import resolve_config
    from equidyn.models import build_network
    from equidyn.training._tasks import build_task

    def task(*overrides):
        config = resolve_config(["model.parameters=null", "model.width=4", *overrides])
        return build_task(build_network(config["model"], config["task"]), config)

    return task
