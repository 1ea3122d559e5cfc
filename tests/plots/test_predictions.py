"""A run's stored prediction, and its figure."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from equidyn import InputError, load_model, load_runs, plots
from equidyn.cli import main
from equidyn.runs import Sample, read_settings
from equidyn.training import write_sample
from equidyn.training._data import load_splits

FIELDS = {"task": {"name": "super_resolve"}}


def test_a_run_stores_the_last_frame_of_its_tested_weights_rollout(run):
    folder = run(
        "callbacks=none", "early_stopping.patience=1", "optimizer.lr=0.3", "trainer.val_check_interval=1"
    )
    stored, model = Sample.read(folder), load_model(folder, "best")
    window, truth = load_splits(read_settings(folder)[0]).test[0]
    with torch.no_grad():
        for _ in truth:
            window = torch.cat([window[2:], model(window[None])[0]])
    assert stored.planes["z"] == pytest.approx(np.stack([truth[-1], window[-2:]]), rel=1e-4, abs=1e-5)
    values = load_runs(folder).set_index("metric")
    assert stored.step == values["value"]["early_stopping/best_step"] < values["step"].max()

    (folder / "sample.npz").unlink()
    write_sample(folder, trust=False)
    again = Sample.read(folder)
    assert again.planes["z"] == pytest.approx(stored.planes["z"], abs=1e-5) and again.step == stored.step


def test_a_run_of_the_first_release_gets_its_prediction_on_request(tmp_path, data_dir, capsys, monkeypatch):
    monkeypatch.setattr("equidyn.plots._report.sections", lambda *_: [])  # the other figures take seconds
    folder = shutil.copytree(Path(__file__).parents[1] / "released/format_1", tmp_path / "run")
    command = ["report", str(folder), "--out", str(tmp_path / "out")]
    assert main(command) == 0 and "--predict" in capsys.readouterr().err
    assert main([*command, "--predict", "--data-dir", str(data_dir)]) == 0
    assert Sample.read(folder).shape == (12, 12) and (tmp_path / "out/predictions.pdf").is_file()

    (folder / "sample.npz").unlink()
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace("equidyn.data.smoke_plumes", "theirs.load"))
    with pytest.raises(InputError, match=r"theirs\.load.*add --trust"):
        write_sample(folder, trust=False)


@pytest.mark.parametrize(("axis", "cut"), [("z", np.s_[2]), ("y", np.s_[:, 3]), ("x", np.s_[:, :, 4])])
def test_a_3d_field_is_cut_through_its_middle_beside_the_truth_and_the_difference(
    made_up, tmp_path, axis, cut
):
    runs = made_up(*((FIELDS | {"model": {"name": name}}, {0: {"val/loss": 1.0}}) for name in "ab"))
    truth, *predicted = np.random.default_rng(0).normal(size=(3, 2, 4, 6, 8))
    for i, prediction in enumerate(predicted):
        Sample.of(truth, prediction, ["u", "v"], "An example", 5).write(tmp_path / "runs" / str(i))
    images = [axes.images[0] for axes in plots.predictions(runs, 1, axis).axes[:6]]
    expected = [field[1][cut] for one in predicted for field in (truth, one, one - truth)]
    assert np.array_equal([image.get_array() for image in images], expected)
    assert images[0].get_clim() == images[4].get_clim() and images[2].get_clim() == images[5].get_clim()


def test_a_damaged_sample_is_named_and_the_report_goes_on(made_up, tmp_path):
    runs = made_up((FIELDS, {0: {"test/loss": 1.0}}))
    (tmp_path / "runs/0/sample.npz").write_bytes(b"PK\x03\x04 cut short")
    with pytest.warns(UserWarning, match=r"Cannot read .*sample\.npz"):
        assert plots.write_report(runs, tmp_path / "out").is_file()
