"""`check` builds no Trainer, and agrees with one."""

import random
from functools import wraps

import numpy as np
import pytest
import torch
from lightning import Trainer

from equidyn import InputError, load_runs
from equidyn.probes.protocol import MemoryUse
from equidyn.training import check, find_checkpoints, measure, train
from equidyn.training._trainer import devices_of, expected_devices

from .attempts import configured, meta

# For each key, values that Lightning takes and values that it refuses.
SETTINGS = {
    "accelerator": ["cpu", "auto", "gpu", "cuda", "cpus", None],
    "devices": [1, 2, "2", "auto", -1, 0, [0], "two", None, 1.5],
    "num_nodes": [1, 2, None],
    "strategy": ["auto", "DDP", "ddp_find_unused_parameters_true", "single_device", "fsdp", "dpp", None],
    "precision": [
        None,
        16,
        32,
        "64",
        "bf16",
        "bf16-mixed",
        "16-true",
        "64-true",
        12,
        "32-mixed",
        "BF16",
        32.0,
    ],
    "gradient_clip_algorithm": [None, "norm", "Value", "values", 1],
    "profiler": [None, "simple", "Advanced", "simpel"],
    "max_time": [None, "00:01:00:00", {"hours": 1}, "an hour", {"hour": 1}],
    "max_steps": [3, None],
    "val_check_interval": [3, 0.5, 3.0],
    "limit_train_batches": [2, 2.0, 0.5, 2.5],
    "limit_test_batches": [None, 0, 1.5],
    "limit_predict_batches": [None, 1, 1.5, -1],
    "overfit_batches": [0, 2, None, 1.5],
    "fast_dev_run": [False, True, 2, -1],
    "reload_dataloaders_every_n_epochs": [0, 1, -1, 0.5],
    "deterministic": [True, "warn"],
}


def accepted(action, *refusals):
    try:
        return action() or True
    except refusals:
        return None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("key", SETTINGS)
def test_a_check_refuses_what_a_trainer_refuses_and_finds_its_devices(key, monkeypatch):
    for value in SETTINGS[key]:
        config = configured(None, {"trainer.max_epochs": 1, f"trainer.{key}": value})
        trainer = accepted(lambda config=config: Trainer(**config["trainer"], logger=False), Exception)
        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "__init__", wraps(Trainer.__init__)(lambda *_, **__: pytest.fail("built")))
            assert bool(accepted(lambda config=config: check(config), InputError)) == bool(trainer), value
        if trainer:
            assert expected_devices(config["trainer"]) == devices_of(trainer), value


def test_a_check_leaves_the_global_generators_alone():
    before = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    check(configured(None, {"seed": 123}))
    assert (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()) == before


def test_synchronised_batch_norm_passes_for_another_machines_gpus():
    changes = {"trainer.accelerator": "cuda", "trainer.num_nodes": 2, "trainer.sync_batchnorm": True}
    check(configured(None, changes), elsewhere=True)


class Declaring:
    """A user's probe, which declares what built-in ones do."""

    needs_optimizer = True

    def __init__(self, vectors=0, refuses=False, batch=0):
        self.vectors, self.refuses, self.batch = vectors, refuses, batch

    def check_model(self, model):
        if self.refuses:
            raise InputError("It needs a transformer.")

    def at_optimizer_batch(self, examples):
        return Declaring(self.vectors, batch=examples)

    def memory_use(self, batches):
        return MemoryUse("gradient", self.vectors)

    def __call__(self, objective):
        return {"own/batch": self.batch}


def test_a_users_probe_declares_what_ours_do(tmp_path):
    def config(**section):
        changes = {"trainer.max_steps": 1, "early_stopping.patience": 1}
        changes |= {f"callbacks.{name}.enabled": False for name in ("hessian", "gradient_noise", "norms")}
        own = {"_target_": f"{__name__}.Declaring"}
        return configured(tmp_path, changes | {"callbacks.own": own, "callbacks.other": own | section})

    with pytest.raises(InputError, match=r"In callbacks\.other: It needs a transformer"):
        check(config(refuses=True))
    with pytest.raises(InputError, match="needs the optimiser"):
        check(config(at_best=True))
    with pytest.warns(UserWarning, match=r"callbacks\.other is left out"):
        train(config(vectors=10**12))
    assert list(meta(tmp_path)["left_out_probes"]) == ["other"]
    assert set(load_runs(tmp_path).query("metric == 'own/batch'")["value"]) == {4 * 2}


class Spectral(torch.nn.Module):
    """Its first weight is complex."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.full((2, 1, 1), 0.1 + 0.2j))
        self.mix = torch.nn.Conv2d(2, 2, 1)

    def forward(self, x):
        return torch.fft.irfft2(self.gain * torch.fft.rfft2(self.mix(x)))


def test_complex_weights_are_measured_on_real_inputs_and_never_cast_to_half(tmp_path):
    changes = {"model._target_": f"{__name__}.Spectral", "trainer.max_steps": 1, "data.jitter": 0}
    with pytest.raises(InputError, match=r"drop the imaginary part of .*gain"):
        check(configured(None, changes | {"trainer.precision": "bf16-true"}))
    saved = find_checkpoints(train(configured(tmp_path, changes)) / "checkpoints" / "last.ckpt")
    measure(saved, configured(None, changes), trust=True)
    during, after = load_runs(tmp_path).query("metric == 'noise/trace' and step == 1")["value"]
    assert after == pytest.approx(during) and during > 0


def test_a_fast_development_run_is_recorded(tmp_path):
    train(configured(tmp_path, {"trainer.fast_dev_run": True}))
    assert {"train/loss", "test/loss"} <= set(load_runs(tmp_path)["metric"])
