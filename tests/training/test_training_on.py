"""Making a run longer, and starting one from stored weights."""

import re
import shutil
import signal
from pathlib import Path

import pytest
import torch

from equidyn import InputError, RunLogger, load_model, load_runs, plots
from equidyn.cli import main
from equidyn.config.compose import resolve_config
from equidyn.runs import read_settings
from equidyn.sweep import plan_jobs
from equidyn.training import find_checkpoints, train

from .attempts import STEP, assert_same_run, at_batch, checkpoint, configured, contents, meta, send, trap

RELEASED = Path(__file__).parents[1] / "released"
NO_PROBES = {f"callbacks.{name}.enabled": False for name in ("hessian", "gradient_noise", "norms")}
CONSTANT = NO_PROBES | {"optimizer.schedule": "constant"}
PLATEAU = {"_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau", "patience": 0, "threshold": 0.9}


@pytest.mark.parametrize(
    ("changes", "key", "lengths"),
    [
        ({"optimizer.schedule": "exponential", "checkpoints_per_decade": 3}, "max_steps", [1, 5, 6]),
        (NO_PROBES | {"scheduler": PLATEAU, "early_stopping.patience": 9}, "max_steps", [3, 6]),
        (CONSTANT | {"trainer.max_steps": -1}, "max_epochs", [1, 2]),
    ],
)
def test_a_run_made_longer_is_the_run_that_was_as_long_from_the_start(changes, key, lengths, tmp_path):
    unbroken = train(configured(tmp_path / "unbroken", changes | {f"trainer.{key}": lengths[-1]}))
    for length in lengths:
        folder = train(configured(tmp_path / "run", changes | {f"trainer.{key}": length}))
    assert_same_run(folder, unbroken)
    assert [entry["from"][key] for entry in meta(folder)["lengthened"]] == lengths[:-1]
    assert read_settings(folder)[0]["trainer"] == read_settings(unbroken)[0]["trainer"]
    assert "test/loss" in (folder / "set_aside" / "lines.txt").read_text()
    assert find_checkpoints(folder).run_dir == folder
    if "checkpoints_per_decade" in changes:
        assert {file.stem for file in folder.glob("checkpoints/step_*")} == {
            f"step_{n}" for n in (0, 1, 2, 5)
        }


def test_the_last_validation_of_the_shorter_run_leaves_no_best_checkpoint(tmp_path):
    folder = train(configured(tmp_path, CONSTANT | {"trainer.max_steps": 3}))
    assert checkpoint(folder, "best")["global_step"] == 3
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        trap(STEP, send(signal.SIGTERM), at_batch(5), patch.setattr)
        train(configured(tmp_path, CONSTANT))
    assert checkpoint(folder, "best")["global_step"] == 1
    assert (checkpoint(folder)["global_step"], meta(folder)["status"]) == (3, "interrupted")


def test_a_run_that_stopped_early_takes_no_further_step(tmp_path):
    stopping = CONSTANT | {"early_stopping.patience": 1, "early_stopping.min_delta": 100.0}
    lines = (train(configured(tmp_path, stopping)) / "metrics.jsonl").read_text()
    with pytest.warns(UserWarning, match="stopped early, at step 3.*init_from"):
        train(configured(tmp_path, stopping | {"trainer.max_steps": 20}))
    assert (tmp_path / "metrics.jsonl").read_text() == lines
    assert set(load_runs(tmp_path)["trainer.max_steps"]) == {20}


def test_without_its_checkpoint_from_before_the_end_a_run_repeats_steps(tmp_path):
    changes = CONSTANT | {"checkpoint_every_n_steps": 2}
    folder = train(configured(tmp_path / "run", changes | {"trainer.max_steps": 4}))
    shutil.rmtree(folder / "checkpoints" / "before_end")  # as the release wrote it
    with pytest.warns(UserWarning, match="goes on from step 2"):
        train(configured(folder, changes))
    assert_same_run(folder, train(configured(tmp_path / "unbroken", changes)))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    changes = NO_PROBES | {"trainer.max_steps": 2, "trainer.precision": "64-true"}
    return train(configured(tmp_path_factory.mktemp("source"), changes))


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (["trainer.max_steps=4"], "With optimizer.schedule=cosine the rate falls to 0"),
        (["trainer.max_steps=1"], "can only be raised, from trainer.max_steps=2"),
        (["trainer.max_epochs=9"], "can only be raised, from trainer.max_steps=2"),
        (["optimizer.lr=0.5"], "as it is: optimizer.lr was 0.003 and is now 0.5. To go on"),
        (["model=group", "batch_size=4"], "as it is: model.name was cnn and is now group. To go on"),
    ],
)
def test_a_refusal_names_what_was_typed_and_points_to_init_from(source, typed, message, capsys):
    before = contents(source)
    assert main(["train", f"run_dir={source}", "resume=true", "trust=true", *typed]) == 2
    error = capsys.readouterr().err
    assert message in error and f"init_from={source}" in error
    assert contents(source) == before


def test_a_command_that_describes_only_a_part_of_the_run_is_told_so(source, capsys):
    assert main(["train", f"run_dir={source}", "resume=true", "batch_size=4"]) == 2
    error = capsys.readouterr().err
    assert "this command leaves out" in error and "is now" not in error


def test_a_sweep_lengthens_its_runs_only_if_it_says_resume(tmp_path):
    def jobs(*lengths, resume):
        changes = CONSTANT | {"resume": resume}
        return plan_jobs(
            [("a", configured(None, changes | {"trainer.max_steps": n})) for n in lengths], tmp_path
        )

    train(jobs(1, resume=False)[0].config)
    with pytest.warns(UserWarning, match="resume=true makes them longer"):
        assert jobs(2, resume=False)[0].status().state == "not started"
    assert [job.status().state for job in jobs(2, 1, resume=True)] == ["not started", "finished"]
    (job,) = jobs(2, resume=True)
    assert (job.folder.name, job.status().state) == ("a", "to lengthen")
    train(job.config)
    assert (job.status().state, checkpoint(job.folder)["global_step"]) == ("finished", 2)


def test_a_run_starts_from_the_stored_function_and_outlives_its_origin(source, tmp_path):
    file = shutil.copy(source / "checkpoints" / "last.ckpt", tmp_path / "epoch=1-step=8,é.ckpt")
    assert resolve_config([f"init_from={file}"])["init_from"] == str(file)
    changes = {"init_from": str(file), "seed": 1, "checkpoint_every_n_steps": 9, "trainer.max_steps": 2}
    config = configured(tmp_path / "run", NO_PROBES | changes | {"trainer.precision": "64-true"})
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        trap(STEP, send(signal.SIGTERM), patch=patch.setattr)
        train(config)
    file.unlink()
    folder = train(config)
    start = checkpoint(folder, "step_0")
    torch.testing.assert_close(start["state_dict"], checkpoint(source)["state_dict"], rtol=0, atol=0)
    assert not start["optimizer_states"][0]["state"]
    losses = [load_runs(run).query("metric == 'val/loss'")["value"].tolist() for run in (source, folder)]
    assert losses[1][0] == losses[0][-1]
    origin = meta(folder)["init_from"]
    assert (origin["checkpoint"], origin["step"]) == (str(file), 2)
    assert checkpoint(folder)["init_from"] == origin


def test_the_releases_weights_start_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "format_1_interrupted", tmp_path / "stored"))
    config = read_settings(Path("run"))[0] | {"run_dir": "new", "init_from": "run"}
    config |= {"checkpoint_every_n_steps": 9, "callbacks": configured(None, NO_PROBES)["callbacks"]}
    config["trainer"]["max_steps"] = 1
    with pytest.warns(UserWarning, match="status is interrupted"):
        folder = train(config)
    weights = [load_model(*which).state_dict() for which in ([folder, "step_0"], ["run"])]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("path", "changes", "message"),
    [
        ("absent", {}, "does not exist"),
        ("..", {}, "has no checkpoints/last.ckpt"),
        ("meta.json", {}, "is not a checkpoint"),
        ("", {"model.width": 8}, r"conv1.bias is \(4,\) there.*model.width was 4 and is now 8"),
    ],
)
def test_weights_that_cannot_be_used_are_refused_before_a_folder_is_made(
    source, tmp_path, path, changes, message
):
    with pytest.raises(InputError, match=message):
        train(configured(tmp_path / "run", NO_PROBES | changes | {"init_from": str(source / path)}))
    assert not (tmp_path / "run").exists()


def test_a_run_of_a_users_own_training_is_refused_by_name(tmp_path, capsys):
    logger = RunLogger(tmp_path / "own", config={"model": "egnn"})
    logger.log_metrics({"loss": 1.0}, step=0)
    logger.finalize("success")
    for command in ("measure ckpt_path={}", "train init_from={}", "train resume=true run_dir={}"):
        assert main([word.format(tmp_path / "own") for word in command.split()]) == 2
        assert re.search("RunLogger wrote|trained by a program of your own", capsys.readouterr().err)


def test_weights_that_fit_another_function_or_other_data_are_warned_of(source, tmp_path):
    changes = {"init_from": str(source), "model.activation": "tanh", "data.count": 4, "trainer.max_steps": 1}
    with pytest.warns(UserWarning) as said:
        train(configured(tmp_path, NO_PROBES | changes))
    text = " ".join(str(warning.message) for warning in said)
    assert "model.activation was silu and is now tanh" in text and "trained on other data" in text


def test_seeds_that_start_from_seeds_of_one_setting_are_averaged(tmp_path):
    for seed, lr in enumerate([0.01, 0.01, 0.02]):
        short = NO_PROBES | {"trainer.max_steps": 1, "seed": seed}
        first = train(configured(tmp_path / f"first{seed}", short | {"optimizer.lr": lr}))
        train(configured(tmp_path / "then" / str(seed), short | {"init_from": str(first)}))
    means = plots.summary(load_runs(tmp_path / "then")).query("metric == 'test/loss'")
    assert dict(means[["init_from", "n"]].to_numpy()) == {f"{tmp_path}/first*": 2, f"{tmp_path}/first2": 1}
