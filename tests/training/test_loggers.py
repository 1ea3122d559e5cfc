import math

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from equidyn import InputError, load_runs
from equidyn.runs import RunFolder
from equidyn.training import check
from equidyn.training._loggers import TensorBoardMirror, build_mirror, histograms

from .attempts import configured

ONE_PROBE = ("callbacks=none", "callbacks.hessian.enabled=true", "callbacks.hessian.k=2")


def events(folder):
    return EventAccumulator(str(folder / "tensorboard"), {"histograms": 0}).Reload()


def test_tensorboard_mirrors_the_folder_and_a_mirror_that_fails_changes_nothing(run, monkeypatch):
    folder = run("logger=tensorboard", "logger.figures=false", *ONE_PROBE)
    recorded, mirrored = load_runs(folder), events(folder)
    for metric, rows in recorded.groupby("metric"):
        found = {event.step: event.value for event in mirrored.Scalars(metric)}
        assert found == pytest.approx(dict(zip(rows["step"], rows["value"], strict=True)), nan_ok=True)
    assert [event.step for event in mirrored.Histograms("hessian/spectrum")] == [0, 4, 6]

    monkeypatch.setattr(TensorBoardMirror, "_write", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="TensorBoard has failed, and the run goes on") as caught:
        again = load_runs(run("logger=tensorboard", *ONE_PROBE))
    assert sum("TensorBoard" in str(warning.message) for warning in caught) == 1
    assert again["value"].equals(recorded["value"]) and set(again["status"]) == {"finished"}


def test_tensorboard_has_each_step_once_after_a_resume(tmp_path):
    folder = RunFolder(tmp_path, {"model": {"name": "cnn"}}, {})
    folder.append(0, 0, {"sharpness/worst": 5.0})  # as if the killed process had never flushed it
    for steps in ({1: 4.0, 2: -1.0}, {2: 3.0, 3: 2.0}):
        mirror = build_mirror({"name": "tensorboard", "figures": True}, tmp_path)
        mirror.open({})
        for step, value in steps.items():
            mirror.log_metrics({"sharpness/worst": value}, step)
            if value > 0:  # the other is after the checkpoint, and is taken back
                folder.append(step, 0, {"sharpness/worst": value})
        mirror.close(succeeded=3 in steps)
    found = events(tmp_path)
    assert [(e.step, e.value) for e in found.Scalars("sharpness/worst")] == [(0, 5), (1, 4), (2, 3), (3, 2)]
    assert found.Tags()["images"] == ["figures/overview", "figures/sharpness"]


def test_spectra_become_histograms_with_the_right_mass():
    places = np.linspace(-8, 8, 1001)
    density = {f"h_density/value_{i}": math.exp(-x * x / 2) / math.tau**0.5 for i, x in enumerate(places)}
    others = {"h/eig_1": 3.0, "h/eig_2": 1.0, "h/eig_3": math.nan, "h/eig_1_stderr": 99.0, "h/a/eig_1": 9.0}
    found = histograms(density | others | {"h_density/low": -8.0, "h_density/high": 8.0})
    weights, edges = found["h_density/spectrum"]
    assert len(weights) == 512 and weights.sum() == pytest.approx(1)
    assert weights @ ((edges[:-1] + edges[1:]) / 2) ** 2 == pytest.approx(1, rel=1e-2)
    weights, edges = found["h/spectrum"]
    assert (len(found), weights.sum(), edges[0], edges[-1]) == (2, 2, 1, 3)


@pytest.mark.parametrize("settings", [{"project": "team/project"}, {"project": "p", "timeout": 0}])
def test_what_wandb_would_refuse_is_refused_before_the_run(settings):
    with pytest.raises(InputError, match=r"logger\.(project|timeout)"):
        check(configured(None, {"logger": {"name": "wandb", **settings}}))
