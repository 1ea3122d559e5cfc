"""The step that UpdateCurvature measures under a Trainer is the one that was taken."""

import copy
import math

import pytest
import torch
from lightning import Callback
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

from equidyn import ProbeCallback, probes


def measuring(**schedule):
    return ProbeCallback([probes.UpdateCurvature()], lambda module, batch: module.loss(batch), **schedule)


class Path(Callback):
    """The network after each step."""

    def on_train_start(self, trainer, module):
        self.networks = {0: copy.deepcopy(module.net)}

    def on_train_batch_end(self, trainer, module, *_):
        self.networks.setdefault(trainer.global_step, copy.deepcopy(module.net))


def two_optimisers(regression):
    class Module(regression):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            weights, biases = ([getattr(self.net[i], name) for i in (0, 2)] for name in ("weight", "bias"))
            return [torch.optim.Muon(weights, 0.05), torch.optim.Adam(biases, 0.05)]

    return Module


def validated_on_other_weights(regression):
    """As with a schedule-free optimiser, they stay until the next batch."""

    class Module(regression):
        trained = None

        def validation_step(self, batch):
            self.trained = copy.deepcopy(self.state_dict())
            self.net[0].weight.data /= 2

        def on_train_batch_start(self, *_):
            if self.trained:
                self.load_state_dict(self.trained)
            self.trained = None

        def val_dataloader(self):
            return DataLoader(TensorDataset(torch.ones(1)))

    return Module


@pytest.mark.parametrize(
    ("module", "schedule", "options", "steps"),
    [
        (lambda plain: plain, {"every_n_steps": 3}, {}, [3, 6, 8]),
        (lambda plain: plain, {"per_decade": 3}, {"accumulate_grad_batches": 3}, [1, 2, 4]),
        (lambda plain: plain, {"budget": 1.5}, {"precision": "bf16-mixed"}, [1, 8]),
        (two_optimisers, {"every_n_steps": 5}, {}, [6, 10, 16]),
        (validated_on_other_weights, {"every_n_epochs": 1}, {}, [4, 8]),
    ],
)
def test_the_values_are_those_of_the_last_step(
    train_unchanged, regression, pairs, flat_loss, mse, module, schedule, options, steps
):
    path = Path()
    trainer = train_unchanged([path, measuring(**schedule)], module(regression), **options)
    (first, at_start), *curve = trainer.logger.curve("update/curvature")
    assert first == 0 and math.isnan(at_start) and [step for step, _ in curve] == steps
    for step, curvature in curve:
        before = path.networks[max(earlier for earlier in path.networks if earlier < step)]
        loss, start = flat_loss(before, mse, pairs)
        update = parameters_to_vector(path.networks[step].parameters()).detach() - start
        wanted = update @ torch.autograd.functional.hessian(loss, start) @ update / (update @ update)
        assert curvature == pytest.approx(wanted.item(), rel=0.01, abs=0.01**2)  # the cubic's own error


def test_the_first_step_after_a_resume_has_the_values_of_an_unbroken_run(train, tmp_path):
    whole = train([measuring(every_n_steps=1)])
    train([measuring(every_n_steps=1)], max_epochs=1).save_checkpoint(tmp_path / "a.ckpt")
    resumed = train([measuring(every_n_steps=1)], fit={"ckpt_path": tmp_path / "a.ckpt"})
    for name in ("update/curvature", "update/slope"):
        assert resumed.logger.curve(name) == whole.logger.curve(name)[5:]
