import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from equidyn import load_runs, plots
from equidyn.cli import main

CHEAP = ["callbacks=none", "callbacks.gradient_noise.enabled=true"]


@pytest.fixture(scope="module")
def original(run):
    probes = [f"callbacks.{name}.enabled=true" for name in ("hessian", "gradient_noise", "stability")]
    return run("model=group", "checkpoint_every_n_steps=4", "callbacks=none", *probes)


@pytest.fixture
def folder(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(original, tmp_path / "epoch=1 é")


def measure(path, *arguments):
    return main(["measure", f"ckpt_path={path}", *arguments])


def test_every_checkpoint_gives_what_training_measured_and_nothing_is_lost(folder, capsys):
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert measure(folder) == 0
    assert all(path.read_bytes().startswith(content) for path, content in before.items())
    assert "step 4" in capsys.readouterr().out

    runs = load_runs(folder)
    for metric, tolerance in (("noise/trace", 1e-6), ("hessian/eig_1", 1e-3), ("stability/ratio", 1e-3)):
        during, after = (runs.query(f"metric == {metric!r} and measurement == {n}") for n in (0, 1))
        assert after[["step", "epoch"]].to_numpy().tolist() == [[0, 0], [4, 0], [6, 0]]
        assert list(after["value"]) == pytest.approx(list(during["value"]), rel=tolerance, nan_ok=True)
    assert list(plots.final_metrics(runs)) == ["group"]
    record = json.loads((folder / "measurements" / "1.json").read_text())
    assert record["measuring_sets"] == json.loads(before[folder / "meta.json"])["measuring_sets"]


def test_a_new_probe_joins_the_run_and_other_settings_get_a_line_of_their_own(folder):
    last = folder / "checkpoints" / "last.ckpt"
    assert measure(last, "callbacks=none", "callbacks.trace.enabled=true") == 0
    assert measure(last, *CHEAP, "batch_size=1") == 0
    runs = load_runs(folder)
    assert set(runs.query("metric == 'hessian/trace'")["step"]) == {6}
    table = plots.final_metrics(runs)
    assert list(table) == ["group, callbacks.batch_size=null", "group, callbacks.batch_size=1"]
    assert [cell == "-" for cell in table.loc["hessian/trace"]] == [False, True]
    lines = plots.noise(runs).axes[1].lines
    assert [list(line.get_xdata()) for line in lines] == [[0, 4, 6], [6]]


@pytest.mark.parametrize("typed", ["r/epoch=1-step=8.ckpt", "a,b/[é] ${x}/last:v3"])
def test_a_path_is_taken_as_typed_and_each_checkpoint_is_read_once(folder, typed, monkeypatch):
    Path(typed).parent.mkdir(parents=True)
    shutil.copy(folder / "checkpoints" / "step_4.ckpt", typed)
    read, load = [], torch.load
    monkeypatch.setattr(torch, "load", lambda path, **options: read.append(path) or load(path, **options))
    assert measure(typed, *CHEAP) == 0
    assert read == [Path(typed)]
    runs = load_runs("runs")  # a loose checkpoint gets a run of its own
    assert set(runs["step"]) == {4} and set(runs["model"]) == {"group"}
    assert set(load_runs(folder)["measurement"]) == {0}


def test_users_files_may_move_and_other_data_is_noticed_even_for_a_loose_checkpoint(
    tiny, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    np.save("flow.npy", flow := np.random.default_rng(0).normal(size=(20, 2, 4, 4)))
    own = ["experiment=custom", "data=fields", "data.path=flow.npy", "run_dir=run", *CHEAP]
    assert main(["train", *(key for key in tiny if not key.startswith("data.")), *own]) == 0
    Path("flow.npy").rename("moved, é.npy")
    np.save("flow.npy", 2 * flow)
    assert measure("run/checkpoints/last.ckpt", "data.path=moved, é.npy") == 0
    during, after = load_runs("run").query("metric == 'noise/trace' and step == 6")["value"]
    assert after == pytest.approx(during, rel=1e-6) and "to the bit" not in capsys.readouterr().err
    assert measure(shutil.copy("run/checkpoints/last.ckpt", "loose.ckpt")) == 0
    assert "The data in flow.npy is not, to the bit" in capsys.readouterr().err


def test_an_unfinished_last_line_is_set_aside(folder):
    rows = len(load_runs(folder))
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "ep')
    assert measure(folder / "checkpoints" / "last.ckpt", *CHEAP) == 0
    assert (folder / "metrics.jsonl.unfinished").read_text() == '{"step": 7, "ep\n'
    assert len(load_runs(folder).query("measurement == 0")) == rows


def test_a_failed_probe_is_recorded_and_fails_the_command(folder):
    assert measure(folder / "checkpoints" / "last.ckpt", "callbacks.hessian.k=1000") == 1
    assert {"failed/HessianSpectrum", "noise/trace"} <= set(
        load_runs(folder).query("measurement == 1").metric
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model=cnn"], "The checkpoint fixes the model"),
        (["data.path=flow.npy"], "has no data.path"),
        (["callbacks=none"], "No probe is enabled"),
        (["callbacks.hesian.k=3"], "Did you mean 'callbacks.hessian.k'?"),
        (["batch_size=0"], "batch_size is 0"),
        (["ckpt_path=nowhere"], "does not exist"),
        (["trainer.accelerator=cpu", "trainer.devices=2"], "measure uses one device"),
        (["ckpt_path=.", "run_dir=new"], "is a folder of runs"),
        (["hydra.launcher.n_jobs=2"], "is for a folder of runs"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(folder, capsys, arguments, message):
    assert measure(folder, *arguments) == 2
    assert message in capsys.readouterr().err
    assert not (folder / "measurements").exists()


def test_a_checkpoint_that_names_foreign_code_needs_trust(folder, tmp_path, capsys):
    content = torch.load(folder / "checkpoints" / "last.ckpt")
    content["config"]["callbacks"]["hessian"]["_target_"] = "someones_module.Probe"
    torch.save(content, tmp_path / "foreign.ckpt")
    assert measure("foreign.ckpt") == 2
    assert "add trust=true" in capsys.readouterr().err
