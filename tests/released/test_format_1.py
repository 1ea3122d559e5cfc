"""format_1/ is a tiny run as the first release wrote it. Never regenerate it: it must open as it is."""

import json
import shutil
from pathlib import Path

import pytest

from equidyn import load_model, load_runs, plots
from equidyn.cli import main

RUN = Path(__file__).parent / "format_1"


def test_it_loads_whole_and_compares_with_a_new_run(two_runs):
    runs = load_runs(RUN)
    assert set(runs["measurement"]) == {0}
    assert runs.query("metric == 'test/rmse'")["value"].item() == pytest.approx(0.1146, abs=1e-4)
    assert sum(parameter.numel() for parameter in load_model(RUN, "best").parameters()) == 959
    assert list(plots.final_metrics(load_runs(two_runs[0], RUN).assign(fingerprint=""))) == [
        "cnn",
        "relaxed_group",
    ]


def test_measuring_its_checkpoint_gives_what_it_recorded(tmp_path, data_dir):
    copy = shutil.copytree(RUN, tmp_path / "run")
    assert main(["measure", f"ckpt_path={copy}/checkpoints/last.ckpt", f"data_dir={data_dir}"]) == 0
    values = load_runs(copy).query("step == 6").pivot(index="metric", columns="measurement", values="value")
    for metric in ("hessian/eig_1", "sharpness/worst", "noise/trace", "equivariance/error"):
        # The smoke is simulated anew, by a solver whose last digits depend on the processor.
        assert values[1][metric] == pytest.approx(values[0][metric], rel=1e-2), metric


def test_an_interrupted_run_resumes_to_what_the_release_got_without_a_break(tmp_path, monkeypatch):
    """The release stopped this run at step 4 of 6. unbroken.jsonl holds the metrics of the whole run."""
    monkeypatch.chdir(shutil.copytree(RUN.with_name("format_1_interrupted"), tmp_path / "stored"))
    assert main(["train", "resume=true", "run_dir=run"]) == 0
    found = load_runs("run").set_index(["step", "metric"])["value"]
    for line in map(json.loads, Path("unbroken.jsonl").read_text("utf-8").splitlines()):
        for metric in ("train/loss", "test/rmse", "hessian/eig_1", "noise/trace", "equivariance/error"):
            if metric in line:
                assert found[line["step"], metric] == pytest.approx(line[metric], rel=1e-3, abs=1e-5)
    assert (6, "test/rmse") in found
