"""Each workaround against a real Trainer: it works, and Lightning still needs it."""

import copy
import inspect
import re
import signal

import pytest
import torch
from lightning import LightningDataModule, LightningModule, Trainer
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers.logger import DummyLogger
from torch.utils.data import DataLoader, RandomSampler

from equidyn import lightning_internals as internals

pytestmark = pytest.mark.filterwarnings("ignore")
BATCHES = DataLoader(torch.arange(4.0), batch_size=1)


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch, index):
        self.seen.append((self.trainer.fit_loop.total_batch_idx, index, batch.item()))
        return self.weight * batch.sum()

    def validation_step(self, batch, index):
        self.log("loss", self.weight.item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def quiet_trainer(*callbacks, **settings):
    defaults = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults |= {"accelerator": "cpu", "max_epochs": 1, "num_sanity_val_steps": 0, "limit_val_batches": 1}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    return Trainer(callbacks=list(callbacks), enable_checkpointing=saves, **defaults | settings)


def public(pattern, *objects):
    """Their public names that match: a new one may make a workaround needless."""
    return {name for one in objects for name in dir(one) if name[0] != "_" and re.search(pattern, name)}


def test_a_fit_replaces_the_handler_of_sigterm_unless_that_is_disabled():
    def keeps_handler(prepare):
        during = []
        trainer = quiet_trainer(
            LambdaCallback(on_train_start=lambda *_: during.append(signal.getsignal(signal.SIGTERM)))
        )
        prepare(trainer)
        trainer.fit(Model(), BATCHES)
        return during == [signal.getsignal(signal.SIGTERM)]

    assert keeps_handler(internals.disable_signal_handlers)
    assert not keeps_handler(lambda trainer: None)
    assert not [name for name in inspect.signature(Trainer).parameters if "sig" in name]


def test_a_checkpoint_from_the_start_of_a_batch_counts_it_twice_unless_it_is_uncounted(tmp_path):
    def save(trainer, module, batch, index):
        if index == 3:
            trainer.save_checkpoint(tmp_path / "saved.ckpt")

    def resumed(checkpoint):
        torch.save(checkpoint, tmp_path / "edited.ckpt")
        quiet_trainer(max_epochs=2).fit(model := Model(), BATCHES, ckpt_path=tmp_path / "edited.ckpt")
        return [position[:2] for position in model.seen]

    quiet_trainer(LambdaCallback(on_train_batch_start=save)).fit(Model(), BATCHES)
    saved = torch.load(tmp_path / "saved.ckpt")
    internals.uncount_coming_batch(edited := copy.deepcopy(saved))
    assert resumed(edited) == [(3, 3), (4, 0), (5, 1), (6, 2), (7, 3)] != resumed(saved)


@pytest.mark.parametrize(("interval", "steps"), [(1.0, [4]), (3, [3]), (0.5, [2, 4])])
def test_a_validation_is_foreseen_after_the_batch_before_it(interval, steps):
    foreseen, validated = [], []
    hooks = LambdaCallback(
        on_train_batch_end=lambda t, *_: (
            internals.validates_after_batch(t) and foreseen.append(t.global_step)
        ),
        on_validation_start=lambda t, _: validated.append(t.global_step),
    )
    trainer = quiet_trainer(hooks, val_check_interval=interval)
    trainer.fit(Model(), BATCHES, BATCHES)
    assert foreseen == validated == steps
    assert not public("(should|will).*val", trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop)


def test_validation_by_the_clock_is_told_from_validation_by_batches():
    timed = quiet_trainer(val_check_interval="00:00:01:00")
    assert internals.validates_by_clock(timed)
    assert not internals.validates_by_clock(quiet_trainer(val_check_interval=2))
    assert not public("val.*(time|interval)", timed)


@pytest.mark.parametrize("interval", [1.0, 2])
@pytest.mark.parametrize("kind", [EarlyStopping, ModelCheckpoint])
def test_a_callback_acts_where_it_is_said_to(kind, interval, tmp_path):
    said, acted = [], []

    class Watched(kind):
        def on_validation_end(self, trainer, module):
            before = self.best_score if kind is EarlyStopping else self.best_model_score
            super().on_validation_end(trainer, module)
            acted.append(before != (self.best_score if kind is EarlyStopping else self.best_model_score))
            said.append(not internals.acts_at_epoch_end(self, trainer))

    callback = Watched(monitor="loss")
    quiet_trainer(callback, val_check_interval=interval, default_root_dir=tmp_path).fit(
        Model(), BATCHES, BATCHES
    )
    assert said == list(map(bool, acted)) == ([True, True] if interval == 2 else [False])
    assert not public("(check|save)_on_train_epoch_end", callback)


def test_a_checkpoint_is_saved_after_the_steps_that_are_said(tmp_path):
    callback = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    quiet_trainer(callback, max_epochs=2).fit(Model(), BATCHES)
    said = [f"step={step}" for step in range(1, 9) if internals.saves_after_step(callback, step)]
    assert said == sorted(path.stem for path in tmp_path.iterdir()) == ["step=3", "step=6"]
    assert not internals.saves_after_step(ModelCheckpoint(), 3)
    assert not public("train_steps", callback)


def test_the_data_modules_batch_hook_is_applied_as_in_training():
    class Doubling(LightningDataModule):
        def train_dataloader(self):
            return BATCHES

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return 2 * batch

    trainer, model = quiet_trainer(), Model()
    trainer.fit(model, datamodule=Doubling())
    assert internals.before_batch_transfer(model, torch.tensor(3.0)) == model.seen[3][2] == 6
    assert model.on_before_batch_transfer(torch.tensor(3.0), 0) == 3, "the public hook would do"


def test_a_sampler_is_found_inside_lightnings_wrapper():
    sampler = RandomSampler(range(4))
    wrapper = DistributedSamplerWrapper(sampler, num_replicas=2, rank=0)
    assert internals.wrapped_sampler(wrapper) is sampler
    assert not public("sampler", wrapper, wrapper.dataset)


def test_a_logger_finds_its_trainer_and_the_step_of_logged_values():
    found, steps = [], []

    class Watching(DummyLogger):
        @property
        def experiment(self):
            found.append(internals.trainer_in_setup())

        def log_metrics(self, metrics, step):
            steps.append((step, internals.logged_step(trainer), trainer.global_step))

    trainer = quiet_trainer(logger=Watching())
    trainer.fit(Model(), BATCHES, BATCHES)
    assert set(found) == {trainer} and internals.trainer_in_setup() is None
    assert trainer not in vars(trainer.logger).values(), "Lightning hands it over itself"
    assert steps == [(3, 3, 4)]
