"""Probes at listed steps, and on the weights that early stopping tests."""

import json

import pytest
import torch

from equidyn import InputError, load_runs
from equidyn.config.compose import resolve_config
from equidyn.training import check, find_checkpoints, measure, train

NOISE = ("callbacks=none", "callbacks.gradient_noise.enabled=true", "early_stopping.patience=9")
# Steps this long overshoot, so the best weights are not the last.
OVERSHOOTING = ("optimizer.lr=0.3", "optimizer.schedule=constant", "trainer.val_check_interval=1")
AT_BEST = ("callbacks.gradient_noise.at_steps=[2,99]", "callbacks.at_best=true")


def values(folder, metric):
    return load_runs(folder).query("metric == @metric").set_index("step")["value"].to_dict()


@pytest.fixture(scope="module")
def overshot(run):
    return run(*NOISE, *OVERSHOOTING, *AT_BEST)


def test_the_best_weights_measure_as_their_checkpoint_does(overshot, tmp_path):
    assert list(values(overshot, "noise/trace")) == [2]
    best = values(overshot, "early_stopping/best_step")[6]
    assert best < 6
    saved = find_checkpoints(overshot / "checkpoints" / "best.ckpt")
    apart, _ = measure(saved, saved.config | {"run_dir": str(tmp_path / "apart")}, trust=False)
    assert values(overshot, "best/noise/trace") == {6: values(apart, "noise/trace")[best]}


def test_measuring_the_best_weights_leaves_the_last_ones_alone(overshot, run):
    last = [torch.load(f / "checkpoints" / "last.ckpt") for f in (overshot, run(*NOISE, *OVERSHOOTING))]
    torch.testing.assert_close(last[0]["state_dict"], last[1]["state_dict"], rtol=0, atol=0)


def test_a_run_that_was_killed_in_its_test_does_not_measure_the_best_weights_twice(run):
    folder = run(*NOISE, *OVERSHOOTING, *AT_BEST)
    lines, meta = (folder / "metrics.jsonl").read_text(), json.loads((folder / "meta.json").read_text())
    (folder / "meta.json").write_text(json.dumps(meta | {"status": "running"}))
    train(find_checkpoints(folder).config | {"resume": True})
    assert (folder / "metrics.jsonl").read_text() == lines


def test_best_weights_that_are_the_last_get_the_last_values(run):
    folder = run(*NOISE, "callbacks.at_best=true")
    assert values(folder, "early_stopping/best_step") == {6: 6}
    assert values(folder, "best/noise/trace") == {6: values(folder, "noise/trace")[6]}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["callbacks.at_best=true"], "Set early_stopping.patience"),
        ([*NOISE, "callbacks.at_best=1"], "true or false"),
        ([*NOISE, "callbacks.at_best=true", "callbacks.stability.enabled=true"], "needs the optimiser"),
        ([*NOISE, "callbacks.at_best=true", "callbacks.norms.enabled=true"], "steps before"),
        (["callbacks.at_steps=5"], "Set it to a list"),
        (["callbacks.at_steps=[-1]"], "An entry of at_steps"),
    ],
)
def test_what_cannot_be_measured_so_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        check(resolve_config(overrides))
