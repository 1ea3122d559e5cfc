import gzip
import struct
import sys

import numpy as np
import pytest
import torch
import yaml
from filelock import FileLock
from hypothesis import settings
from torch import nn

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")

MODELS = ("cnn", "steerable", "relaxed_steerable", "group", "relaxed_group", "deformable")
TINY = (
    "data.resolution=12",
    "model.width=8",
    "model.depth=3",
    "trainer.max_steps=6",
    "trainer.val_check_interval=4",
    "trainer.log_every_n_steps=2",
    "trainer.enable_progress_bar=false",
    "trainer.accelerator=cpu",
    "callbacks.every_n_steps=4",
    "callbacks.examples=8",
    "callbacks.gradient_noise.examples=12",
    "callbacks.tracked.examples=2",
    "callbacks.tracked.audit_factor=2",
    "callbacks.update.examples=2",
)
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


@pytest.fixture(autouse=True)
def _seeded_and_isolated():
    torch.manual_seed(0)
    yield
    if torch.are_deterministic_algorithms_enabled():  # a Trainer turns this on for the process
        torch.use_deterministic_algorithms(False)


@pytest.fixture(params=MODELS)
def model_name(request):
    return request.param


@pytest.fixture(scope="session")
def shared_dir(tmp_path_factory, worker_id):
    """One folder for all of xdist's workers, for what is slow to make."""
    own = tmp_path_factory.getbasetemp()
    return own if worker_id == "master" else own.parent


@pytest.fixture(scope="session")
def data_dir(shared_dir):
    (folder := shared_dir / "data").mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def tiny(data_dir):
    """The arguments of a run that takes about a second."""
    return [*TINY, f"data_dir={data_dir}"]


@pytest.fixture(scope="session")
def run(tiny, tmp_path_factory):
    """Train a tiny run with these further arguments, and return its folder."""
    from equidyn.config.compose import resolve_config
    from equidyn.training import train

    def run(*overrides):
        return train(resolve_config([*tiny, f"run_dir={tmp_path_factory.mktemp('run')}", *overrides]))

    return run


@pytest.fixture(scope="session")
def two_runs(run, shared_dir):
    solvers = ("batch_spectra", "gauss_newton", "filter", "filter_scaled", "split", "irreps")
    cheap = [f"{name}.{setting}" for name in solvers for setting in ("k=1", "max_matvecs=4", "examples=4")]
    cheap += [
        "density.steps=4",
        "density.vectors=2",
        "trace.matvecs=8",
        "landscape.points=3",
        "lie.examples=4",
        "tracked_stability.examples=2",
        "tracked_filter.examples=2",
        "attribution.examples=2",
        "attribution.directions=1",
        "hessian_noise.examples=12",
        "noise_spectrum.examples=12",
    ]
    runs = [["model=cnn"], ["model=relaxed_group", "callbacks=all", *(f"callbacks.{s}" for s in cheap)]]
    folders = [shared_dir / "two_runs" / f"run{i}" for i in range(2)]
    with FileLock(shared_dir / "two_runs.lock"):
        for folder, overrides in zip(folders, runs, strict=True):
            if not folder.exists():
                run(*overrides, f"run_dir={folder}")
    return folders


@pytest.fixture(scope="session")
def own_code(tmp_path_factory):
    """The name of a module with a user's probe, lazy data set and network."""
    folder = tmp_path_factory.mktemp("code")
    (folder / "users_own.py").write_text(OWN_CODE)
    sys.path.insert(0, str(folder))
    yield "users_own"
    sys.path.remove(str(folder))


@pytest.fixture(scope="session")
def network():
    """Build the network of these command-line arguments."""
    from equidyn.config.compose import resolve_config
    from equidyn.models import build_network

    def network(*overrides):
        config = resolve_config(overrides)
        return build_network(config["model"], config["task"])

    return network


@pytest.fixture(scope="session")
def small_network():
    """Build a forecaster with one hidden layer of 4 channels. It is quicker than `network`, without Hydra."""
    from equidyn import config
    from equidyn.config.compose import config_dir
    from equidyn.models import build_network

    def read(name):
        return yaml.safe_load((config_dir() / f"{name}.yaml").read_text("utf-8"))

    defaults = config.defaults("model") | {"match": "width", "width": 4, "depth": 2}
    del defaults["init"]  # as in configs that were stored without it

    def small_network(name, **settings):
        return build_network(defaults | read(f"model/{name}") | settings, read("data/smoke")["task"])

    return small_network


@pytest.fixture(scope="session")
def write_idx():
    """Write a small set of four IDX files, and return its arrays by file name."""

    def write_idx(folder, zipped=True, size=12):
        random = np.random.default_rng(0)
        arrays = {}
        for split, count in (("train", 40), ("t10k", 10)):
            arrays[f"{split}-images-idx3-ubyte"] = random.integers(
                256, size=(count, size, size), dtype=np.uint8
            )
            arrays[f"{split}-labels-idx1-ubyte"] = random.integers(10, size=count, dtype=np.uint8)
        folder.mkdir(parents=True, exist_ok=True)
        for name, array in arrays.items():
            content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
            (folder / (name + ".gz" * zipped)).write_bytes(gzip.compress(content) if zipped else content)
        return arrays

    return write_idx


@pytest.fixture(scope="session")
def flat_loss():
    """`loss_fn(model, batch)` as a pure function of a flat vector, and the model's own vector.

    The oracles differentiate this, so they share no code with Objective.
    """

    def flat_loss(model, loss_fn, batch):
        named = {name: p for name, p in model.named_parameters() if p.requires_grad}

        def loss(flat):
            parts = flat.split([p.numel() for p in named.values()])
            weights = {name: part.view(p.shape) for (name, p), part in zip(named.items(), parts, strict=True)}
            return loss_fn(lambda *inputs: torch.func.functional_call(model, weights, inputs), batch)

        return loss, torch.cat([p.detach().flatten() for p in named.values()])

    return flat_loss


@pytest.fixture(scope="session")
def mse():
    return lambda model, batch: (model(batch[0]) - batch[1]).square().mean()


@pytest.fixture
def mlp():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).double()


@pytest.fixture
def examples():
    """24 inputs and targets for `mlp`."""
    return torch.randn(24, 3, dtype=torch.float64), torch.randn(24, 2, dtype=torch.float64) + 1


@pytest.fixture(scope="session")
def split():
    """Cut `(inputs, targets)` into batches of one size, or of a list of sizes."""
    return lambda examples, sizes: list(zip(examples[0].split(sizes), examples[1].split(sizes), strict=True))
