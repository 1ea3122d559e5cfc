"""The study's figures and tables, against the stored files read without equidyn."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

from equidyn import InputError, load_runs, study
from equidyn.runs import find_runs
from equidyn.study._catalogue import FIGURES, TABLES

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
SMOKE = EXPERIMENTS / "generalisation" / "results.zip" / "smoke"


def matching(folder, *patterns):
    runs = find_runs([folder])
    return [run for pattern in patterns for run in runs if Path(run).match(pattern)]


def stored(pattern, metric):
    """Each seed's last value."""
    files = [run / "metrics.jsonl" for run in matching(SMOKE, f"{pattern},seed=*")]
    rows = [[json.loads(line) for line in file.read_bytes().splitlines()] for file in files]
    return np.array([[row[metric] for row in run if metric in row][-1] for run in rows])


@pytest.fixture(scope="module")
def runs():
    return load_runs(matching(SMOKE, "cnn,level=0,seed=*", "group,level=0,seed=*"))


def heading(figure):
    return " ".join(figure.get_suptitle().split())


def test_a_point_is_the_seeds_mean_with_students_interval(runs):
    figure = study.figure("smoke_test", runs)
    seeds, interval, mean = (line.get_ydata() for line in figure.axes[0].lines[3:6])
    values = stored("group,level=0", "test/rmse")
    assert list(seeds) == list(values)
    assert mean == pytest.approx(values.mean())
    assert interval == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    assert "scale=laptop: smoke on 24² cells" in heading(figure)
    assert "360 steps. 5 seeds." in heading(figure)


def test_a_curve_on_a_logarithmic_axis_is_the_geometric_mean(runs):
    line = study.figure("smoke_validation", runs).axes[0].lines[0]
    assert line.get_xdata().tolist() == list(range(0, 361, 45))
    assert line.get_ydata()[-1] == pytest.approx(stats.gmean(stored("cnn,level=0", "val/rmse")))


def test_a_table_gives_the_paired_ratio(runs):
    ratio = stats.gmean(stored("group,level=0", "test/rmse") / stored("cnn,level=0", "test/rmse"))
    assert float(study.table("smoke", runs)["group"][0].split()[0]) == pytest.approx(ratio, rel=5e-3)


def test_a_diverged_run_is_left_out_and_counted(runs):
    lost = runs["run"].str.endswith("group,level=0,seed=2")
    figure = study.figure(
        "smoke_test", runs.assign(diverged=lost, status=np.where(lost, "failed", "finished"))
    )
    assert list(figure.axes[0].lines[3].get_ydata()) == list(
        np.delete(stored("group,level=0", "test/rmse"), 2)
    )
    assert "4 to 5 seeds. Runs left out: 1 diverged." in heading(figure)


def test_a_model_whose_runs_all_diverged_is_counted(runs):
    lost = runs["model"] == "group"
    broken = runs.assign(diverged=lost, status=np.where(lost, "failed", "finished"))
    broken = broken[~lost | (broken["step"] < 100)]
    assert heading(study.figure("smoke_test", broken)).count("Runs left out: 5 diverged.") == 1


@pytest.mark.parametrize(
    ("question", "name"), [("flatness", "early_spectra"), ("symmetry_breaking", "breaking_prediction")]
)
def test_a_sweep_that_is_under_way_can_be_drawn(question, name):
    runs = load_runs(matching(EXPERIMENTS / question, "relaxed_*,level=0,seed=[01]"))
    runs = runs.assign(status=np.where(runs["model"] == "relaxed_group", "running", "finished"))
    assert "2 seeds. Runs left out: 2 unfinished." in heading(study.figure(name, runs))


def test_the_heading_explains_a_gap_from_a_null(runs):
    null = (runs["seed"] == 1) & (runs["step"] == 360) & (runs["metric"] == "val/rmse")
    assert "missing" not in heading(study.figure("smoke_validation", runs))
    assert "missing" in heading(study.figure("smoke_validation", runs.assign(value=runs["value"].mask(null))))


@pytest.mark.parametrize(("key", "value"), [("loss", "l1"), ("model.depth", 3), ("data.resolution", 32)])
def test_models_that_were_trained_in_different_ways_are_not_compared(runs, key, value):
    mixed = runs.assign(**{key: runs[key].astype(object).mask(runs["model"] == "group", value)})
    with pytest.raises(InputError, match=f"group and cnn differ in {key}"):
        study.table("smoke", mixed)


def test_an_augmented_run_is_compared_only_on_the_common_measuring_set():
    runs = load_runs(matching(SMOKE, "*,level=0,seed=0", "cnn,level=0,augment=true,seed=0"))
    turned = runs.assign(**{"callbacks.augment": None})
    study.figure("equivariance_error", runs)
    study.figure("smoke_test", turned)
    with pytest.raises(InputError, match=r"differ in callbacks\.augment"):
        study.figure("equivariance_error", turned)


def test_runs_of_different_settings_are_never_pooled(runs):
    mixed = runs.assign(**{"optimizer.lr": np.where(runs["seed"] == 4, 0.5, runs["optimizer.lr"])})
    with pytest.raises(InputError, match=r"differ in optimizer\.lr"):
        study.figure("smoke_test", mixed)


@pytest.mark.parametrize(("make", "names"), [(study.figure, FIGURES), (study.table, TABLES)])
def test_what_the_runs_cannot_show_is_refused(runs, make, names):
    digits = runs.assign(**{"data._target_": "equidyn.data.mnist"})
    for name in names:
        with pytest.raises(InputError, match="None of these runs"):
            make(name, digits)


def test_bad_names_shapes_and_paths_are_refused(runs, tmp_path):
    with pytest.raises(InputError, match="smoke_test"):
        study.figure("smoke_tests", runs)
    with pytest.raises(InputError, match=r"Pass \(frame, 2, y, x\)"):
        study.smoke({"short": np.ones((3, 2, 8, 8))})
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Cannot write"):
        study.save(study.table("smoke", runs), tmp_path / "file" / "table")


def test_claims_without_runs_get_no_verdict(runs):
    assert set(study.table("claims", runs)["Verdict"].str.strip("*")) == {"not run"}


@pytest.mark.parametrize("depth", [4, 6])
def test_the_architecture_is_that_of_the_model(network, depth):
    model = network("experiment=turbulence", "model.width=5", f"model.depth={depth}")
    axes = study.architecture(model, torch.randn(1, 9, 4, 4, 4)).axes[0]
    names, sides = (
        [label.get_text() for label in axes.get_xticklabels()],
        [bar.get_height() for bar in axes.patches],
    )
    assert sum(name.startswith("PlainConv") for name in names) == depth
    assert names[1] == f"PlainConv 3³ ({9 * 5 * 27 + 5:,})"
    assert (sides[0], sides[2], sides[-1]) == (4, 8, 16)
    assert sum(text.get_text() == "+" for text in axes.texts) == depth - 2


def test_the_study_is_also_found_under_plots():
    import equidyn.plots.study
    from equidyn.plots.study import figure

    assert figure is study.figure
    assert equidyn.plots.study.__all__ == study.__all__
    assert all(getattr(equidyn.plots.study, name) is getattr(study, name) for name in study.__all__)


@pytest.mark.parametrize("examples", [40, 300])
def test_a_batch_is_full_if_it_holds_as_many_examples_as_the_run_recorded(examples):
    runs = load_runs(matching(EXPERIMENTS / "symmetry_breaking", "cnn,level=0,[ab]*,seed=0"))
    runs = runs.assign(train_examples=examples)

    def count_lines(batch_size):
        resized = runs.assign(batch_size=runs["batch_size"].where(runs["augment"], batch_size))
        return len(study.figure("breaking_noise", resized).axes[0].lines)

    assert count_lines(examples) == 2  # the augmented network, and the full-batch control
    assert count_lines(examples - 1) == 1
