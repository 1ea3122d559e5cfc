import json
import math
import sys
from importlib.util import find_spec

import pytest

from equidyn.cli import main
from equidyn.config.compose import resolve_config
from equidyn.runs import metric_differences


@pytest.fixture
def refused(capsys, tmp_path, monkeypatch):
    """Run the command, check that it fails briefly and makes no run, and return the message."""
    monkeypatch.chdir(tmp_path)

    def refused(*arguments):
        assert main([str(argument) for argument in arguments]) == 2
        message = capsys.readouterr().err.partition("error: ")[2]
        assert 0 < len(message.splitlines()) <= 3
        assert not (tmp_path / "runs").exists()
        return message

    return refused


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("experiment=smok", "Did you mean 'smoke'? Choose from: "),
        ("model=steerabel", "Did you mean 'steerable'?"),
        ("modle=cnn", "Unknown key 'modle'. Did you mean 'model'?"),
        ("model.widht=8", "Did you mean 'model.width'?"),
        ("+model.widht=8", "Did you mean 'model.width'?"),
        ("lr=0.1", "Did you mean 'optimizer.lr'?"),
        ("trainer.max_step=8", "Did you mean 'max_steps'?"),
        ("data.levle=1", "Did you mean 'level'?"),
        ("callbacks.hesian.k=1", "Did you mean 'callbacks.hessian.k'?"),
        ("callbacks.hessian.toll=0.1", "Did you mean 'tol'?"),
        ("callbacks.hessian.every_n_step=1", "Did you mean 'every_n_steps'?"),
        ("callbacks.hessian=null", "callbacks.hessian.enabled"),
        ("callbacks.hessian.enabled=no", "true or false"),
        ("callbacks.hessian.k=0", "In callbacks.hessian: k is 0"),
        ("callbacks.loss=penalty", "needs a relaxed model"),
        ("callbacks=none callbacks.hessian.kk=3", "Did you mean 'k'?"),
        ("model.name=group", "Set model=... instead"),
        ("model.layer.kernel_size=5", "Set model.kernel_size=... instead"),
        ("model.layer._target_=equidyn.models.GroupConv", "Add model.name="),
        ("trainer.val_check_interval=0", "a number above 0"),
        ("trainer.num_sanity_val_steps=abc", "whole number"),
        ("trainer.check_val_every_n_epoch=1 trainer.val_check_interval=50", "exceeds an epoch's 15"),
        ("smoke", "Write key=value"),
        ("seed=0,1", "Give each key one value, or add -m"),
        ("hydra/launcher=submitit_slurm", "Add -m"),  # Hydra would train on the login node
        ("ckpt_path=last.ckpt", "resume=true"),
        ("data=turbulence data.frames=5", "Set task.frames=... instead"),
        ("data=fields", "Add experiment=custom"),
        ("task.name=classify", "Set experiment=... instead"),
        ("seed=(", "Cannot read the value"),
        ("seed=one", "seed is 'one'"),
        ("data.level=10", "from 0 to 9"),
        ("optimizer.lr=-1", "above 0"),
        ("model.group=c5", "Choose from: c4, d4"),
        ("model.pool_after=1", "Set it to a list"),
        ("model=group model.match=width model.width=6", "multiple of 4"),
        ("trainer.max_steps=0", "at least 1"),
        ("trainer.precision=12", "Lightning refuses"),
    ],
)
def test_a_mistake_gets_its_cause_and_fix(refused, tiny, arguments, message):
    assert message in refused("train", *tiny, *arguments.split())


def test_missing_and_damaged_data_files_are_named(refused, tmp_path, write_idx):
    arguments = ("train", "experiment=mnist", "data.fallback=null", f"data_dir={tmp_path}")
    assert "train-images-idx3-ubyte is missing" in refused(*arguments)
    write_idx(tmp_path)
    assert "Set task.classes=10" in refused(*arguments, "task.classes=5")
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(b"\x1f\x8b")
    assert "train-labels-idx1-ubyte.gz is damaged" in refused(*arguments)


def test_a_folder_that_holds_a_run_is_left_alone(refused, tiny, run):
    folder = run("callbacks=none", "trainer.max_steps=1")

    def contents():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    before = contents()
    assert "already holds a run" in refused("train", *tiny, f"run_dir={folder}")
    assert contents() == before


def test_without_escnn_a_steerable_model_says_how_to_get_it(refused, tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "escnn", None)
    unseen = "model.kernel_size=11"  # a basis that this process has computed before needs no escnn
    assert "pip install --no-deps escnn" in refused("train", *tiny, "model=steerable", unseen)


def test_paths_are_taken_as_typed_and_the_table_ends_the_output(tiny, tmp_path, capsys):
    folder = tmp_path / "my runs (é)" / "epoch=1,${x}"
    assert main(["train", *tiny, f"run_dir={folder}", "callbacks=none"]) == 0
    assert main(["report", str(folder.parent), "--out", str(tmp_path / "report")]) == 0
    output = capsys.readouterr().out
    assert output.count("test/rmse") == 2
    assert output.splitlines()[-1] == f"Report: {tmp_path / 'report' / 'report.html'}"


def test_each_run_without_a_run_dir_gets_a_fresh_folder(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert main(["train", *tiny, "callbacks=none", "trainer.max_steps=1", "run_dir=null"]) == 0
    assert len(list(tmp_path.glob("runs/*-quick-cnn*/metrics.jsonl"))) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


def test_a_typed_length_replaces_the_experiments_own():
    trainer = resolve_config(["trainer.max_epochs=500", "trainer.gradient_clip_val=1e-3"])["trainer"]
    assert (trainer["max_epochs"], trainer["max_steps"], trainer["gradient_clip_val"]) == (500, -1, 0.001)


def test_info_names_versions_kernels_and_extras(capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    steerable = "available" if find_spec("escnn") else "The steerable models need escnn"
    assert all(line in output for line in ("  torch: 2.", "kernels\n  ", f"steerable models: {steerable}"))


def test_a_repeated_run_gives_the_stored_metrics_and_a_changed_record_shows(run, tmp_path, capsys):
    stored = run("callbacks=none", "callbacks.gradient_noise.enabled=true", "seed=3", "model.dropout=0.1")
    assert main(["train", "--repeat", str(stored), f"run_dir={tmp_path / 'again'}"]) == 0
    assert "metrics are exactly those of" in capsys.readouterr().out

    rows = [json.loads(line) for line in (stored / "metrics.jsonl").read_text().splitlines()]
    rows[-1]["test/rmse"] *= 1.25
    rows[-1]["test/dropped"] = rows[-1].pop("test/mae")
    (stored / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    found = {name: size for name, size in metric_differences(stored, tmp_path / "again").items() if size}
    assert found == {"test/rmse": pytest.approx(0.2), "test/dropped": math.inf}
    assert main(["train", "--repeat", str(stored), f"run_dir={tmp_path / 'once more'}"]) == 0
    said = capsys.readouterr().out
    assert "test/rmse: 0.2" in said and "Only the repeat has 1 more, such as test/mae" in said


def test_only_the_same_run_is_repeated(refused, run, tmp_path):
    stored = str(run("callbacks=none"))
    assert "another seed" in refused("train", "--repeat", stored, "seed=1")
    assert "no run to repeat" in refused("train", "--repeat", str(tmp_path))
    assert "Leave out -m" in refused("train", "-m", "--repeat", stored)
    assert "already holds a run" in refused("train", "--repeat", stored, f"run_dir={stored}")
