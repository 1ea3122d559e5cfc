import pytest
import torch
import yaml
from torch.optim import lr_scheduler as peers

from equidyn import InputError, load_model, load_runs
from equidyn.config import defaults
from equidyn.training import check
from equidyn.training._optimizers import RateByStep, build_optimizer, learning_rate

from .attempts import configured

ONLY_TRAIN = ("callbacks=none", "trainer.num_sanity_val_steps=0")


def rates(make_scheduler, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.3)
    scheduler, found = make_scheduler(optimizer), []
    for _ in range(steps):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return found


@pytest.mark.parametrize(
    ("settings", "peer"),
    [
        ({"schedule": "cosine"}, lambda o: peers.CosineAnnealingLR(o, 20)),
        ({"schedule": "constant"}, lambda o: peers.ConstantLR(o, 1.0)),
        ({"schedule": "linear"}, lambda o: peers.LinearLR(o, 1.0, 0.0, 20)),
        ({"schedule": "exponential", "decay_every_n_epochs": 2}, lambda o: peers.StepLR(o, 6, 0.9)),
        (
            {"schedule": "cosine", "warmup_steps": 4},
            lambda o: peers.SequentialLR(
                o, [peers.LinearLR(o, 0.25, 1.0, 3), peers.CosineAnnealingLR(o, 16)], [4]
            ),
        ),
    ],
)
def test_schedules_are_torchs(settings, peer):
    ours = defaults("optimizer") | {"lr": 0.3, **settings}
    found = rates(
        lambda optimizer: RateByStep(optimizer, lambda step: learning_rate(ours, step, 20, 3), 0.3), 20
    )
    assert found == pytest.approx(rates(peer, 20), rel=1e-12)


@pytest.mark.parametrize(
    ("name", "momentum", "expected"),
    [
        ("sgd", None, 2 - 0.1 * (3 + 0.5 * 2)),
        ("adam", None, 2 - 0.1),  # a first step has the length of the rate, whatever the decay adds
        ("adamw", 0.5, 2 * (1 - 0.1 * 0.5) - 0.1),
    ],
)
def test_the_first_step_has_its_closed_form(name, momentum, expected):
    weight = torch.nn.Parameter(torch.tensor(2.0, dtype=torch.float64))
    weight.grad = torch.tensor(3.0, dtype=torch.float64)
    settings = {"name": name, "lr": 0.1, "weight_decay": 0.5, "momentum": momentum}
    build_optimizer(settings, torch.nn.ParameterList([weight])).step()
    assert weight.item() == pytest.approx(expected)


@pytest.mark.parametrize("bad", [{"name": "adm"}, {"momentum": 1}, {"decay": 1.1}, {"warmup_steps": -1}])
def test_impossible_settings_are_refused(bad):
    with pytest.raises(InputError, match=f"optimizer.{next(iter(bad))}"):
        check(configured(None, {f"optimizer.{key}": value for key, value in bad.items()}))


@pytest.mark.parametrize(
    ("setting", "missing"),
    [
        ("optimizer.decay=0.95", "optimizer.schedule=exponential"),
        ("optimizer.decay_every_n_epochs=2", "optimizer.schedule=exponential"),
        ("early_stopping.min_delta=0.01", "early_stopping.patience=3"),
    ],
)
def test_a_setting_that_needs_another_is_not_ignored_in_silence(recwarn, setting, missing):
    changes = [{key: yaml.safe_load(value)} for key, value in (one.split("=") for one in (setting, missing))]
    check(configured(None, changes[0] | changes[1]))
    assert not [warning for warning in recwarn if "early_stopping" in str(warning) or "decay" in str(warning)]
    with pytest.warns(UserWarning, match=missing.partition("=")[0]):
        check(configured(None, changes[0]))


def test_the_rate_decays_once_an_epoch_also_under_accumulation(run):
    options = ("optimizer.name=sgd", "optimizer.momentum=0.8", "optimizer.schedule=exponential")
    length = ("batch_size=25", "trainer.accumulate_grad_batches=2", "trainer.max_steps=7")  # 3 steps an epoch
    folder = run(*ONLY_TRAIN, *options, *length, "optimizer.lr=0.01", "checkpoint_every_n_steps=1")
    files = [folder / "checkpoints" / f"step_{step}.ckpt" for step in range(7)]
    groups = [torch.load(file, weights_only=True)["optimizer_states"][0]["param_groups"][0] for file in files]
    assert [group["lr"] for group in groups] == pytest.approx([0.01] * 3 + [0.009] * 3 + [0.0081])
    assert groups[0]["momentum"] == 0.8


def test_early_stopping_waits_its_patience_and_tests_the_best_weights(run):
    options = (*ONLY_TRAIN, "optimizer.lr=0.2", "optimizer.schedule=constant", "trainer.val_check_interval=2")
    folder = run(*options, "trainer.max_steps=200", "early_stopping.patience=2")
    stopped = load_runs(folder).pivot(index="step", columns="metric", values="value")
    best, last = stopped["val/loss"].idxmin(), stopped.index[-1]
    assert last == best + 4 < 200
    assert stopped["early_stopping/best_step"][last] == best

    short = run(*options, f"trainer.max_steps={best}")
    assert stopped["test/rmse"][last] == load_runs(short).query("metric == 'test/rmse'")["value"].item()
    weights = [
        next(load_model(*which).parameters()) for which in ([short], [folder, "best"], [folder, "last"])
    ]
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], weights[2])
