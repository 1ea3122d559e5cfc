import math
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from equidyn import InputError, load_runs, plots


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_the_overview_draws_the_recorded_values(two_runs):
    runs = load_runs(two_runs)
    figure = plots.overview(runs)
    assert legend(figure)[:2] == ["cnn", "relaxed_group"]
    assert all(axes.get_xlabel() and axes.get_ylabel() for axes in figure.axes)
    expected = runs.query("model == 'cnn' and metric == 'hessian/eig_1'")[["step", "value"]]
    (panel,) = (axes for axes in figure.axes if axes.get_title("left").endswith("Top Hessian eigenvalue"))
    assert panel.lines[0].get_xydata().tolist() == expected.to_numpy().tolist()


def test_doubtful_values_are_marked_in_figures_and_the_table(made_up):
    good = {"hessian/eig_1": 3.0, "hessian/converged": 1, "noise/scale": 2.0, "sharpness/worst": 1.0}
    bad = {
        "hessian/eig_1": 4.0,
        "hessian/converged": 0,
        "noise/scale": math.nan,
        "noise/scale_lower_bound": 50.0,
    }
    runs = made_up(({}, {0: good, 9: bad | {"failed/Sharpness": 1}}))
    figure = plots.overview(runs)
    assert legend(figure) == ["cnn", "lower bound", "not converged"]
    assert figure.axes[0].lines[1].get_xydata().tolist() == [[9, 4]]
    assert plots.final_metrics(runs)["cnn"].to_dict() == {
        "status": "finished",
        "step": "9",
        "hessian/eig_1": "4 (not converged)",
        "sharpness/worst": "1 (step 0)",
        "noise/scale": "> 50",
        "failed/Sharpness": "1 times",
    }


def test_runs_are_named_by_what_differs_and_a_model_keeps_its_colour(made_up):
    rows = {0: {"val/loss": 1.0}}
    runs = made_up(({"lr": 0.1}, rows), ({"lr": 0.1, "seed": 1}, rows), ({"lr": 0.2}, rows))
    figure = plots.loss(runs)
    assert legend(figure) == ["cnn, lr=0.1 (n=2)", "cnn, lr=0.2 (n=1)", "single seeds"]
    assert len({line.get_color() for line in figure.axes[0].lines}) == 1
    assert list(plots.final_metrics(runs)) == ["cnn, lr=0.1, seed=0", "cnn, lr=0.1, seed=1", "cnn, lr=0.2"]


def test_a_negative_value_is_never_lost_on_a_log_axis(made_up):
    runs = made_up(({}, {0: {"noise/grad_sq": 100.0}, 1: {"noise/grad_sq": 1.0}, 2: {"noise/grad_sq": -1.0}}))
    assert plots.noise(runs).axes[0].get_ylim()[0] < -1


def test_the_report_replaces_only_a_report(two_runs, made_up, tmp_path):
    out = tmp_path / "report"
    rows = load_runs(two_runs[0]).query("metric == 'noise/scale'").drop(columns="task.name")  # no predictions
    page = plots.write_report(rows, out).read_text()
    assert len(list(out.glob("*.png"))) == len(list(out.glob("*.pdf"))) == page.count('.pdf">PDF<') == 2

    odd = made_up(*(({"note": note}, {0: {"test/loss": 1.0}}) for note in ("<b>$x^$", "plain")))
    assert "&lt;b&gt;" in plots.write_report(odd, out).read_text()
    assert not (out / "noise.png").exists()
    (out / "report.html").write_text("my own page")
    with pytest.raises(InputError, match="is not from a report"):
        plots.write_report(odd, out)


def test_the_notebook_runs_and_shows_its_figures(two_runs, tmp_path):
    for folder in two_runs:
        shutil.copytree(folder, tmp_path / "runs" / folder.name)
    (tmp_path / "notebooks").mkdir()
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks" / "compare_models.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path / "notebooks"}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 5


def test_runs_on_different_data_are_never_labelled_alike(made_up):
    rows = {0: {"val/loss": 1.0}}
    runs = made_up(
        ({"experiment": "quick", "data": {"level": 0}, "data_dir": "a", "lr": 1}, rows),
        ({"experiment": "smoke", "data": {"level": 9}, "data_dir": "b", "lr": 2}, rows),
    )
    assert legend(plots.loss(runs)) == [
        "cnn, experiment=quick, data.level=0",
        "cnn, experiment=smoke, data.level=9",
    ]
    runs = runs.assign(experiment="mnist", lr=1, fingerprint=["1" * 64, "2" * 64], **{"data.level": 0})
    assert legend(plots.loss(runs)) == ["cnn, data_dir=a", "cnn, data_dir=b"]
    assert legend(plots.loss(runs.assign(data_dir="a"))) == [
        "cnn, fingerprint=11111111",
        "cnn, fingerprint=22222222",
    ]
