import lightning
import pytest
import torch
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Curves(Logger):
    name = version = "curves"

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))

    def curve(self, metric):
        return [(step, metrics[metric]) for step, metrics in self.rows if metric in metrics]


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 1))

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.fixture
def regression():
    """A LightningModule class with 11 weights, for `pairs`."""
    return Regression


@pytest.fixture
def pairs():
    generator = torch.Generator().manual_seed(3)
    return torch.randn(16, 3, generator=generator), torch.randn(16, 1, generator=generator)


@pytest.fixture
def train(pairs):
    """Fit a new module for two epochs, by default of four batches of `pairs`, and return the Trainer."""

    def train(callbacks, module=Regression, loader=None, fit=(), **options):
        lightning.seed_everything(0, verbose=False)
        quiet = {f"enable_{part}": False for part in ("checkpointing", "progress_bar", "model_summary")}
        options = {"max_epochs": 2, "accelerator": "cpu", "num_sanity_val_steps": 0, **quiet, **options}
        trainer = lightning.Trainer(callbacks=list(callbacks), logger=Curves(), **options)
        made = loader() if loader else DataLoader(TensorDataset(*pairs), 4)
        trainer.fit(module(), made, **dict(fit))
        return trainer

    return train


@pytest.fixture
def train_unchanged(train):
    """`train`, after checking that the run ends in the same bits without its ProbeCallbacks."""
    from equidyn import ProbeCallback

    def ending(trainer):
        state = trainer.lightning_module.state_dict()
        return {name: value.tolist() for name, value in state.items()}, torch.get_rng_state().tolist()

    def train_unchanged(callbacks, *arguments, **options):
        make = callbacks if callable(callbacks) else lambda: callbacks
        others = [callback for callback in make() if not isinstance(callback, ProbeCallback)]
        expected = ending(train(others, *arguments, **options))
        trainer = train(make(), *arguments, **options)
        assert ending(trainer) == expected
        return trainer

    return train_unchanged


@pytest.fixture
def top_eigenvalue():
    """That of the dense Hessian of `module.loss(batch)`."""

    def top_eigenvalue(module, batch):
        weights = [p for p in module.parameters() if p.requires_grad]

        def gradient(value):
            parts = torch.autograd.grad(value, weights, create_graph=True, materialize_grads=True)
            return torch.cat([part.flatten() for part in parts])

        rows = [gradient(entry) for entry in gradient(module.loss(batch))]
        return pytest.approx(torch.linalg.eigvalsh(torch.stack(rows).double())[-1].item(), rel=1e-3)

    return top_eigenvalue
