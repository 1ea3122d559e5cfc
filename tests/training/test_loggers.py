import json
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from equidyn import load_runs


def eigenvalues(folder):
    return load_runs(folder).query("metric == 'hessian/eig_1'").set_index("step")["value"].to_dict()


def test_wandb_without_a_key_mirrors_each_run_offline(run, tmp_path, monkeypatch, capsys):
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_MODE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in [run("logger=wandb", f"seed={seed}") for seed in (0, 1)]:
        (record,) = folder.glob("wandb/offline-run-*/*.wandb")
        command = [sys.executable, "-m", "wandb", "leet", "history", record, "--keys", "hessian/eig_1"]
        history = json.loads(subprocess.check_output(command, text=True))
        assert history["axes"]["hessian/eig_1"] == "trainer/global_step"
        rows = history["rows"]
        mirrored = {
            row["trainer/global_step"]: row["hessian/eig_1"] for row in rows if "hessian/eig_1" in row
        }
        assert mirrored == eigenvalues(folder)
    assert "W&B logs offline" in capsys.readouterr().err


def test_tensorboard_mirrors_the_folder(run):
    folder = run("logger=tensorboard")
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("hessian/eig_1")
    assert {event.step: event.value for event in events} == pytest.approx(eigenvalues(folder))
