import random

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset

from equidyn import FieldType, Objective, ProbeCallback, probes
from equidyn.callbacks import draw_objective

SCALAR = FieldType("c4", ["scalar"])


class Jittered(Dataset):
    """Augments with each of the three global generators, and with four of its own."""

    def __init__(self):
        self.images = torch.randn(24, 1, 5, 5)
        self.own = {
            "torch": torch.Generator(),
            "others": [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)],
        }

    def __len__(self):
        return len(self.images)

    def __getitem__(self, i):
        shift = torch.rand(()) + torch.rand((), generator=self.own["torch"])
        shift += sum(float(source.random()) for source in (random, np.random, *self.own["others"]))
        return self.images[i] + shift, self.images[i]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Tanh(), nn.Dropout(0.3), nn.Conv2d(3, 1, 1)
        )
        self.history = []

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()

    def training_step(self, batch):
        optimizer_state = [v for state in self.optimizers().state.values() for v in state.values()]
        gradients = [p.grad for p in self.parameters() if p.grad is not None]
        tensors = [*batch, *self.state_dict().values(), *gradients, *optimizer_state, torch.get_rng_state()]
        self.history.append([[t.tolist() for t in tensors], [m.training for m in self.modules()]])
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Recorder(Logger):
    name = version = "recorder"

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))

    def steps(self, metric):
        return [step for step, metrics in self.rows if metric in metrics]


def loss_probe(objective):
    return {"loss": objective.loss(), "missing": None}


def fit(callbacks, loader=None, model_class=Model, ckpt_path=None, **options):
    lightning.seed_everything(0, verbose=False)
    model = model_class()
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_steps": 7, "accelerator": "cpu", **quiet, **options}
    trainer = lightning.Trainer(callbacks=callbacks, logger=Recorder(), **options)
    trainer.fit(model, loader() if loader else DataLoader(Jittered(), 4, shuffle=True), ckpt_path=ckpt_path)
    return model, trainer


@pytest.mark.parametrize(
    ("loader_options", "trainer_options"),
    [
        ({}, {}),
        ({"generator": True}, {"accumulate_grad_batches": 2}),
        ({"num_workers": 1, "persistent_workers": True}, {"precision": "bf16-mixed"}),
    ],
)
def test_training_is_bit_identical_at_every_step(loader_options, trainer_options):
    def loader():
        generator = torch.Generator().manual_seed(1) if "generator" in loader_options else None
        return DataLoader(Jittered(), 4, shuffle=True, **loader_options | {"generator": generator})

    every_probe = [
        probes.HessianSpectrum(k=2),
        probes.Sharpness(),
        probes.GradientNoise(),
        probes.Equivariance(SCALAR, SCALAR),
    ]
    callback = ProbeCallback(every_probe, loss_fn=Model.loss, every_n_steps=3, examples=12)
    measured, trainer = fit([callback], loader, **trainer_options)
    assert measured.history == fit([], loader, **trainer_options)[0].history
    for metric in ("hessian/eig_2", "sharpness/worst", "noise/trace", "equivariance/error"):
        assert trainer.logger.steps(metric) == [0, 3, 6, 7]
        assert trainer.callback_metrics[metric] > 0


def test_the_logged_value_is_that_of_the_weights_at_its_step():
    batch = (torch.randn(4, 1, 5, 5), torch.randn(4, 1, 5, 5))
    model, trainer = fit([ProbeCallback([loss_probe], Model.loss, batches=[batch], mode="eval")])
    step, metrics = trainer.logger.rows[-1]
    assert (step, metrics["loss"]) == (7, model.eval().loss(batch).item())
    assert trainer.callback_metrics["missing"].isnan()


def test_two_optimisers_skip_no_due_step():
    class TwoOptimisers(Model):
        automatic_optimization = False

        def training_step(self, batch):
            self.manual_backward(self.loss(batch))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), 0.01) for part in (self.net[:2], self.net[2:])]

    _, trainer = fit([ProbeCallback([loss_probe], Model.loss, 3)], model_class=TwoOptimisers, max_steps=10)
    assert trainer.logger.steps("loss") == [0, 4, 6, 10]


def test_two_callbacks_resume_from_a_checkpoint_without_repeating_a_step(tmp_path):
    def callbacks():
        return [
            ProbeCallback([loss_probe], Model.loss, 3, mode=mode, prefix=f"{mode}/")
            for mode in ("train", "eval")
        ]

    fit(callbacks(), max_steps=6)[1].save_checkpoint(tmp_path / "six.ckpt")
    _, trainer = fit(callbacks(), max_steps=10, ckpt_path=tmp_path / "six.ckpt")
    assert trainer.logger.steps("train/loss") == trainer.logger.steps("eval/loss") == [9, 10]


def test_the_measuring_set_holds_only_examples_that_are_trained_on():
    images = torch.randn(24, 1, 5, 5)
    callback = ProbeCallback(
        [lambda objective: {"population": objective.population}], Model.loss, mode="eval"
    )
    _, trainer = fit(
        [callback],
        lambda: DataLoader(TensorDataset(images, images), 4, sampler=SubsetRandomSampler(range(10, 20))),
    )
    assert sorted(i for batch in callback.indices for i in batch) == list(range(10, 20))
    assert trainer.callback_metrics["population"] == 10


class Linear(Model):
    """An example's gradient is the example, times its dropout mask."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.net = nn.Sequential(nn.Dropout(dropout), nn.Linear(50, 1, bias=False))

    def loss(self, batch):
        return self(batch[0]).mean()


def test_the_gradient_of_a_small_training_set_is_unbiased_under_dropout():
    x = torch.randn(12, 50) + 0.3
    callbacks = [
        ProbeCallback([probes.GradientNoise()], Linear.loss, seed=7 * i, prefix=f"{i}/") for i in range(200)
    ]
    _, trainer = fit(callbacks, lambda: DataLoader(TensorDataset(x), 2), lambda: Linear(0.5), max_steps=1)
    estimates = torch.stack([trainer.callback_metrics[f"{i}/noise/grad_sq"] for i in range(200)])
    truth = x.mean(0).square().sum()
    assert abs(estimates.mean() - truth) < 3 * estimates.std() / 200**0.5 < 0.1 * truth


def test_time_first_batches_count_their_examples_not_their_time_steps():
    x = torch.randn(16, 9, 50)

    def trace(collate):
        callback = ProbeCallback([probes.GradientNoise()], Linear.loss)
        _, trainer = fit([callback], lambda: DataLoader(x, 4, collate_fn=collate), Linear, max_steps=1)
        return trainer.callback_metrics["noise/trace"].item()

    assert trace(lambda rows: [torch.stack(rows, 1)]) == pytest.approx(
        trace(lambda rows: [torch.stack(rows)])
    )


def test_a_loader_with_its_own_batch_sampler_is_measured_on_its_batches():
    own = [[0, 1, 2], [3, 4], [5, 6, 7, 8]]
    callback = ProbeCallback([loss_probe], Model.loss)
    fit([callback], lambda: DataLoader(Jittered(), batch_sampler=own))
    assert callback.indices and all(batch in own for batch in callback.indices)


def test_batches_pass_through_the_modules_transfer_hooks():
    class Hooked(Model):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return [part + 1 for part in batch]

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [part * 3 for part in batch]

    zeros = TensorDataset(torch.zeros(8, 1, 5, 5), torch.zeros(8, 1, 5, 5))
    callback = ProbeCallback([lambda objective: {"seen": objective.batches[0][0].mean()}], Model.loss)
    assert fit([callback], lambda: DataLoader(zeros, 4), Hooked)[1].callback_metrics["seen"] == 3


def test_epochs_count_when_they_are_cut_short_and_the_optimiser_is_the_trainers():
    callback = ProbeCallback(
        [probes.Stability(), probes.LayerNorms()], Model.loss, every_n_epochs=2, examples=4
    )
    _, trainer = fit([callback], max_steps=9, limit_train_batches=4, accumulate_grad_batches=2)
    assert trainer.logger.steps("stability/eig") == [0, 4, 8, 9]
    assert trainer.callback_metrics["stability/threshold"] == pytest.approx(38 / 0.01)
    assert [row["norms/update_steps"] for _, row in trainer.logger.rows[1:]] == [1, 1, 1]


def test_a_budget_counts_the_examples_of_every_accumulated_batch():
    def costly(objective):
        objective.count(16)
        return {"cost": 16}

    callback = ProbeCallback([costly], Model.loss, budget=0.5, batch_size=1)
    # Twelve steps of two batches of 4 earn 48 passes.
    assert fit([callback], max_steps=12, accumulate_grad_batches=2)[1].logger.steps("cost") == [0, 6, 12]


def test_a_checkpoint_carries_the_warm_start(tmp_path):
    first, second = probes.HessianSpectrum(k=1), probes.HessianSpectrum(k=1)
    fit([ProbeCallback([first], Model.loss, examples=4)], max_steps=2)[1].save_checkpoint(tmp_path / "a.ckpt")
    restored = []

    def before(objective):
        restored.append(second.state_dict())
        return second(objective)

    before.__name__, before.load_state_dict = "HessianSpectrum", second.load_state_dict
    torch.load(tmp_path / "a.ckpt", weights_only=True)
    fit([ProbeCallback([before], Model.loss, examples=4)], max_steps=3, ckpt_path=tmp_path / "a.ckpt")
    assert first.state_dict()["starts"]
    torch.testing.assert_close(restored[0], first.state_dict(), rtol=0, atol=0)


class Fixed(Model):
    """Every batch trains alike, so that a resumed run needs no state of the loader's."""

    def training_step(self, batch):
        return sum((p - 1).square().sum() for p in self.parameters())


class Lazy(Dataset):
    def __init__(self):
        self.read = []

    def __len__(self):
        return 1000

    def __getitem__(self, i):
        self.read.append(i)
        return torch.randn(2, 1, 5, 5, generator=torch.Generator().manual_seed(i)).unbind()


class Moving(list):
    """A sampler that serves other examples in each epoch, as a distributed one does."""

    def set_epoch(self, epoch):
        self[:] = range(6 * epoch, 6 * epoch + 6)


def test_a_run_resumed_from_any_checkpoint_measures_as_if_never_stopped(tmp_path):
    class Saver(lightning.Callback):
        def __init__(self):
            self.rows = []

        def save(self, trainer, *_):
            trainer.save_checkpoint(tmp_path / f"{len(self.rows)}.ckpt")
            self.rows.append((trainer.current_epoch, len(trainer.logger.rows)))

        on_train_batch_end = on_train_epoch_end = save

    def run(*others, epoch=0, **options):
        def loader():
            return DataLoader(Lazy(), 2, sampler=Moving(range(6 * epoch, 6 * epoch + 6)))

        solver = probes.HessianSpectrum(k=1, parameters="net.4")
        callbacks = [
            ProbeCallback([solver, loss_probe], Model.loss, budget=8, examples=2),
            ProbeCallback([probes.LayerNorms()], Model.loss, every_n_epochs=1, examples=2),
        ]
        rows = fit([*callbacks, *others], loader, Fixed, max_steps=-1, max_epochs=3, **options)[1].logger.rows
        return [(step, str({**metrics, "epoch": None})) for step, metrics in rows]

    whole = run(saver := Saver())
    assert [step for step, row in whole if "norms/" in row] == [0, 3, 6, 9]
    assert 3 < sum("hessian" in row for _, row in whole) < 10
    for i, (epoch, logged) in enumerate(saver.rows):
        torch.load(tmp_path / f"{i}.ckpt", weights_only=True)
        assert sorted(run(epoch=epoch, ckpt_path=tmp_path / f"{i}.ckpt")) == sorted(whole[logged:]), i


def test_a_lazy_data_set_is_read_only_where_it_is_drawn():
    lazy = Lazy()
    objective, indices = draw_objective(
        DataLoader(lazy, 2, shuffle=True),
        lambda b, sizes: Objective(Model().eval(), Model.loss, b, mode="eval"),
        6,
        None,
        0,
    )
    assert lazy.read == [i for batch in indices for i in batch] and len(lazy.read) == 6
    assert objective.population == 1000


def test_two_callbacks_that_give_one_metric_are_warned_about():
    with pytest.warns(UserWarning, match="Two ProbeCallbacks both give 'loss'"):
        fit([ProbeCallback([loss_probe], Model.loss, n) for n in (2, 3)], max_steps=1)
