"""`equidyn measure` on a folder of runs."""

import json
import shutil

import pytest

from equidyn import load_runs
from equidyn.cli import main
from equidyn.runs import Measurement, read_settings
from equidyn.training import measure_remaining

PROBES = ["callbacks.hessian.enabled=true", "callbacks.hessian.k=1", "callbacks.hessian.max_matvecs=4"]


@pytest.fixture(scope="module")
def original(run):
    return run("callbacks=none", "model.width=4", "trainer.max_steps=3", "checkpoints_per_decade=3")


def measured(folder):
    rows = load_runs(folder).query("measurement > 0 and metric == 'hessian/eig_1'")
    return rows[["measurement", "step", "value", "status"]].to_numpy().tolist()


def test_each_run_is_measured_once_and_one_that_fails_stops_no_other(original, tmp_path, capsys):
    for name in ("a", "deeper/b", "damaged", "bare"):
        shutil.copytree(original, tmp_path / name)
    (tmp_path / "damaged" / "checkpoints" / "step_1.ckpt").write_bytes(b"cut short")
    shutil.rmtree(tmp_path / "bare" / "checkpoints")
    command = ["measure", f"ckpt_path={tmp_path}", "callbacks=none", *PROBES, "hydra.launcher.n_jobs=2"]
    assert main(command) == 1
    out, err = capsys.readouterr()
    assert "Measured 8 more checkpoints" in out and "step_1.ckpt is damaged" in out
    assert "Running 2 at a time" in err and "bare has no checkpoints" in err

    shutil.copy(original / "checkpoints" / "step_1.ckpt", tmp_path / "damaged" / "checkpoints")
    assert main(command) == 0
    assert "Measured 4 more checkpoints" in capsys.readouterr().out
    assert [row[:2] for row in measured(tmp_path / "a")] == [[1, 0], [1, 1], [1, 2], [1, 3]]
    assert measured(tmp_path / "a") == measured(tmp_path / "deeper") == measured(tmp_path / "damaged")


def test_a_measurement_that_was_cut_short_ends_as_the_unbroken_one(original, tmp_path, monkeypatch):
    unbroken, folder = (shutil.copytree(original, tmp_path / name) for name in ("unbroken", "run"))
    config = read_settings(original)[0]
    config["callbacks"]["hessian"] |= {"enabled": True, "k": 1, "max_matvecs": 4}
    measure_remaining(unbroken, config, trust=False)

    def append(self, step, *line, append=Measurement.append):
        if step == 2:
            raise KeyboardInterrupt
        append(self, step, *line)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Measurement, "append", append)
        measure_remaining(folder, config, trust=False)
    assert measure_remaining(folder, config, trust=False)[0] == 2
    assert measured(folder) == measured(unbroken)
    assert list(json.loads((folder / "measurements" / "1.json").read_text())["checkpoints"]) == list("0123")

    config["callbacks"]["seed"] = 1  # other settings are another measurement
    assert measure_remaining(folder, config, trust=False) == (4, [2])


def test_a_measurement_from_before_a_shared_key_is_not_made_again(original, tmp_path):
    folder, config = shutil.copytree(original, tmp_path / "run"), read_settings(original)[0]
    config["callbacks"]["hessian"] |= {"enabled": True, "k": 1, "max_matvecs": 4}
    assert measure_remaining(folder, config, trust=False) == (4, [1])
    record = json.loads((file := folder / "measurements" / "1.json").read_text())
    del record["callbacks"]["cache_bytes"], record["callbacks"]["augment"]
    file.write_text(json.dumps(record))
    assert measure_remaining(folder, config, trust=False) == (0, [1])
