"""format_1/ is a tiny run as the first release wrote it. Never regenerate it: it must open as it is."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from equidyn import load_model, load_runs, plots
from equidyn.cli import main
from equidyn.config.compose import resolve_config
from equidyn.sweep._job import plan_jobs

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
    assert not values.index.str.startswith(("tracked/", "update/")).any()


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


# What started the interrupted run. Today's defaults add probes to it.
COMMAND = shlex.split(
    "experiment=custom data=fields data.path=waves.npy data.axes=tcyx model=relaxed_group model.match=width "
    "task.inputs=[scalar] model.width=4 model.depth=2 batch_size=4 optimizer.lr=3e-3 trainer.max_steps=6 "
    "trainer.log_every_n_steps=2 trainer.val_check_interval=3 callbacks.every_n_steps=3 callbacks.examples=8 "
    "callbacks.hessian.k=1 callbacks.sharpness.enabled=false callbacks.gradient_noise.examples=12"
)


def test_its_own_command_still_names_an_interrupted_run_alone_and_in_a_sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RUN.with_name("format_1_interrupted"), tmp_path / "stored"))
    (job,) = plan_jobs([("other", resolve_config(COMMAND))], Path())
    assert job.folder.name == "run"
    assert main(["train", *COMMAND, "resume=true", "run_dir=run", "callbacks.tracked.enabled=true"]) == 2
    assert main(["train", *COMMAND, "resume=true", "run_dir=run"]) == 0
    assert not load_runs("run")["metric"].str.startswith("tracked").any()
