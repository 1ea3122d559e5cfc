import signal
from importlib import import_module

import pytest
import torch
from torch.utils.data import default_collate

from equidyn import load_model, load_runs
from equidyn.training import train

from .attempts import (
    STEP,
    TEST_STEP,
    Attempt,
    assert_same_run,
    at_batch,
    configured,
    finish,
    launch,
    send,
    trap,
)

NO_PROBES = {f"callbacks.{name}.enabled": False for name in ("hessian", "gradient_noise", "norms")}


def curves(folder):
    return load_runs(folder).pivot(index="step", columns="metric", values="value")


@pytest.mark.parametrize("devices", [1, 2])
def test_each_example_counts_once_with_a_users_lazy_data_and_module(own_code, tmp_path, devices):
    changes = {
        "data": {"_target_": f"{own_code}.waves"},
        "task.frames": 2,
        "model._target_": f"{own_code}.Net",
        "model.hidden": 3,
        "batch_size": 3,
        "trainer.max_steps": 2,
        "trainer.devices": devices,
    }
    config = configured(tmp_path, NO_PROBES | changes)
    if devices == 1:
        train(config)
    else:  # 5, 7 and 1 examples: one rank ends on a batch of padding alone, and has nothing else of the last
        statuses, reports = launch(config)
        assert statuses == [0, 0], reports

    network, found = load_model(tmp_path, trust=True), curves(tmp_path).iloc[-1]
    splits = import_module(own_code).waves(data_dir=None)
    for name, split in (
        ("val", splits.val),
        ("test", splits.test),
        ("test_domain", splits.more_tests["domain"]),
    ):
        inputs, targets = default_collate([split[i] for i in range(len(split))])
        with torch.no_grad():
            first = network(inputs)
            errors = torch.stack([first, network(torch.cat([inputs[:, 2:], first], 1))], 1) - targets
        assert found[f"{name}/rmse"] == pytest.approx(errors.square().mean().sqrt().item(), rel=1e-5)
        assert found[f"{name}/mae"] == pytest.approx(errors.abs().mean().item(), rel=1e-5)


def test_augmentation_decay_and_early_stopping_resume_bit_for_bit(tmp_path):
    changes = NO_PROBES | {
        "callbacks.mine": {"_target_": "equidyn.probes.Sharpness", "directions": 1, "ascent_steps": 1},
        "augment": True,
        "optimizer.schedule": "exponential",
        "early_stopping.patience": 2,
        "early_stopping.min_delta": 100,
        "trainer.max_steps": 50,
        "trainer.log_every_n_steps": 4,
    }
    unbroken, config = train(configured(tmp_path / "a", changes)), configured(tmp_path / "b", changes)
    assert curves(unbroken)["val/loss"].dropna().index.tolist() == [0, 1, 3, 5]

    for stop in (
        lambda: trap(STEP, send(signal.SIGTERM), at_batch(4)),  # between two training scores
        lambda: trap(STEP, send(signal.SIGTERM), at_batch(7)),  # with its patience half used
        lambda: trap(TEST_STEP, send(signal.SIGKILL)),  # having stopped
    ):
        assert Attempt(config, stop).wait() in (128 + signal.SIGTERM, -signal.SIGKILL)
    finish(config)
    assert_same_run(tmp_path / "b", unbroken)
