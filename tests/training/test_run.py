import json
from pathlib import Path

import pytest
import torch
import yaml

from equidyn import MeasurementError, load_model, load_runs
from equidyn.config.compose import resolve_config
from equidyn.data import smoke_plumes
from equidyn.training import train

from .attempts import STEP, at_batch, checkpoint, configured, contents, meta, trap

FASHION = Path("/usr/share/datasets/fashion-mnist")
PROBED = ("hessian/eig_5", "sharpness/random", "noise/trace", "equivariance/error")
# Every probe goes through all its code, in fewer rounds.
BRIEF = tuple(
    f"callbacks.{setting}"
    for setting in (
        "hessian.max_matvecs=12",
        "sharpness.directions=2",
        "sharpness.distances=[0.1]",
        "sharpness.ascent_steps=2",
    )
)


def series(folder, metric):
    runs = load_runs(folder)
    return runs[runs["metric"] == metric].set_index("step")["value"]


def test_callbacks_leave_the_weights_bit_identical(run, model_name):
    noisy = (f"model={model_name}", "model.norm=batch", "model.dropout=0.2", "batch_size=32")
    measured, plain = run(*noisy, *BRIEF), run(*noisy, "callbacks=none")
    for key in ("state_dict", "optimizer_states"):
        ours, theirs = (checkpoint(folder)[key] for folder in (measured, plain))
        if key == "optimizer_states":
            ours, theirs = ours[0]["state"], theirs[0]["state"]
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    for metric in PROBED:
        assert series(measured, metric).dropna().index.tolist() == [0, 4, 6]
        assert series(plain, metric).empty


def test_a_seed_repeats_its_metrics_though_making_the_data_draws_random_numbers(run, monkeypatch):
    options = ("model=deformable", "model.dropout=0.2", *BRIEF)
    first, other = (run(*options, f"seed={seed}") / "metrics.jsonl" for seed in (1, 2))
    drawn = []
    trap("equidyn.data.smoke_plumes", lambda: drawn.append(torch.rand(3)), patch=monkeypatch.setattr)
    second = run(*options, "seed=1") / "metrics.jsonl"
    assert drawn
    assert first.read_text() == second.read_text() != other.read_text()


def test_the_saved_config_repeats_the_run(two_runs, tmp_path):
    config = yaml.safe_load((two_runs[0] / "config.yaml").read_text())
    again = train(config | {"run_dir": str(tmp_path)})
    assert (again / "metrics.jsonl").read_text() == (two_runs[0] / "metrics.jsonl").read_text()


def test_the_folder_records_the_run(two_runs, data_dir):
    metas = [json.loads((folder / "meta.json").read_text()) for folder in two_runs]
    assert (metas[0]["format"], metas[0]["status"]) == (1, "finished")
    assert metas[0]["versions"]["torch"] == torch.__version__
    assert metas[0]["data"]["fingerprint"] == smoke_plumes(data_dir, resolution=12).fingerprint()
    assert metas[0]["data"]["equivariance_error"] == 0
    assert metas[0]["measuring_sets"].items() <= metas[1]["measuring_sets"].items()
    assert [len(batch) for batch in metas[0]["measuring_sets"]["hessian"]["indices"]] == [2, 2, 2, 2]
    assert series(two_runs[0], "train/loss").index.tolist() == [2, 4, 6]
    assert series(two_runs[0], "val/loss").index.tolist() == [0, 4, 6]
    assert series(two_runs[1], "hessian/eig_min").index.tolist() == [0, 4, 6]


def test_the_measured_loss_is_the_trained_one(run):
    # With the whole training set as one batch, step n + 1 is taken on the loss measured at step n.
    whole = (
        "batch_size=116",
        "callbacks.examples=116",
        "callbacks.batch_size=50",
        "callbacks.every_n_steps=1",
    )
    options = (
        "model=relaxed_group",
        "model.alpha=10",
        "data.level=9",
        "callbacks=none",
        "trainer.log_every_n_steps=1",
        "trainer.max_steps=3",
        *whole,
    )
    probe = "callbacks.mine._target_=my_probes.Loss"
    total, task, penalty = (
        run(*options, probe, f"callbacks.loss={part}") for part in ("total", "task", "penalty")
    )
    measured = series(total, "mine/loss").tolist()
    assert measured[:-1] == pytest.approx(series(total, "train/loss").tolist(), rel=1e-5)
    assert measured == pytest.approx(
        (series(task, "mine/loss") + series(penalty, "mine/loss")).tolist(), rel=1e-5
    )
    assert series(penalty, "mine/loss").iloc[-1] > 1e-4


@pytest.fixture(autouse=True)
def _users_own_probe(tmp_path, monkeypatch):
    source = (
        "class Loss:\n    def __call__(self, objective):\n        return {'mine/loss': objective.loss()}\n"
    )
    (tmp_path / "my_probes.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)


def test_last_is_last_and_best_is_best(run):
    options = ("optimizer.lr=0.2", "optimizer.schedule=constant", "trainer.val_check_interval=2")
    folder = run(
        *options,
        "trainer.max_steps=9",
        "trainer.accumulate_grad_batches=2",
        "checkpoint_every_n_steps=4",
        "callbacks=none",
    )
    losses = series(folder, "val/loss").drop(0)
    assert losses.idxmin() != 9, "the run must get worse for this test to mean anything"
    steps = {
        path.stem: checkpoint(folder, path.stem)["global_step"] for path in folder.glob("checkpoints/*.ckpt")
    }
    assert steps == {"last": 9, "best": losses.idxmin(), "step_0": 0, "step_4": 4, "step_8": 8}


def test_epochs_set_the_length_and_double_precision_is_kept(run):
    options = ("trainer.max_steps=-1", "trainer.max_epochs=2", "batch_size=50", "trainer.precision=64-true")
    folder = run(*options, *BRIEF)
    last = load_runs(folder).query("step == 6")
    assert set(last["epoch"]) == {1}
    assert {"train/loss", "val/loss", "test/loss", *PROBED} <= set(last["metric"])
    assert load_model(folder).scale.dtype == torch.float64


def test_a_diverged_run_stops_is_marked_and_is_not_run_again(run, tmp_path):
    options = ("optimizer.lr=1e30", "callbacks=none", f"run_dir={tmp_path}")
    with pytest.raises(MeasurementError, match=r"diverged.*Lower optimizer\.lr"):
        run(*options)
    assert (meta(tmp_path)["status"], meta(tmp_path)["diverged"]) == ("failed", True)
    before = contents(tmp_path)
    with pytest.raises(MeasurementError, match=r"left as it is\. Training diverged"):
        run(*options, "resume=true")
    assert contents(tmp_path) == before


def test_weights_that_are_not_finite_never_replace_a_checkpoint(tmp_path, monkeypatch):
    def spoil_gradients(task, *_):
        if at_batch(4)(task):  # its loss is finite, and a checkpoint is due after its step
            next(task.parameters()).register_hook(lambda gradient: gradient * torch.nan)

    trap(STEP, None, spoil_gradients, monkeypatch.setattr)
    with pytest.raises(MeasurementError, match="a weight is not finite at step 2"):
        train(configured(tmp_path, {"checkpoint_every_n_steps": 1}))
    assert (meta(tmp_path)["diverged"], checkpoint(tmp_path)["global_step"]) == (True, 1)


def test_every_model_learns_to_beat_repeating_the_last_frame(model_name, data_dir, tmp_path):
    options = [f"model={model_name}", "callbacks=none", f"data_dir={data_dir}", f"run_dir={tmp_path / 'run'}"]
    small = ["data.resolution=12", "trainer.max_steps=400", "trainer.val_check_interval=400"]
    small += ["model.width=16", "model.depth=3", "optimizer.lr=1e-2", "trainer.num_sanity_val_steps=0"]
    folder = train(resolve_config(["experiment=smoke", *small, *options]))
    assert series(folder, "test/rmse").item() < 0.8 * series(folder, "test/persistence_rmse").item()


@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_a_short_run_learns_real_fashion_mnist(tmp_path):
    options = [
        "trainer.max_steps=300",
        "trainer.limit_val_batches=1",
        "trainer.limit_test_batches=50",
        "model.width=16",
        "optimizer.lr=1e-2",
        "callbacks=none",
        f"data_dir={FASHION}",
        f"run_dir={tmp_path / 'run'}",
    ]
    assert series(train(resolve_config(["experiment=mnist", *options])), "test/accuracy").item() > 0.75


def test_batch_norm_is_measured_at_the_training_batch_size(run):
    options = ("model.norm=batch", "trainer.max_steps=1", *BRIEF)
    sets = meta(run(*options, "batch_size=10"))["measuring_sets"]
    assert {len(batch) for probe in sets.values() for batch in probe["indices"]} == {10}
    with pytest.warns(UserWarning, match="another function than is trained"):
        run(*options, "callbacks.hessian.batch_size=2")
