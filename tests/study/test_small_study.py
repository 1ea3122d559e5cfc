"""The small study's stored runs are what its sweeps make, and `equidyn.study` draws them."""

import warnings
from pathlib import Path

import numpy as np
import pytest

from equidyn import load_runs, study
from equidyn.cli import main
from equidyn.runs import find_runs, read_settings
from equidyn.runs import metric_differences as differences
from equidyn.study._catalogue import FIGURES, TABLES
from equidyn.sweep import compose_runs, read_grid

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
QUESTIONS = ("dynamics", "flatness", "generalisation", "penalty", "rates", "spectra_3d", "symmetry_breaking")
SWEEPS = [EXPERIMENTS / question / "sweep.yaml" for question in QUESTIONS]
STUDY_PACKS = [pack for sweep in SWEEPS for pack in sweep.parent.glob("results.zip")]


def configs_of(*arguments):
    grid = read_grid(list(map(str, arguments)), [])
    return [config for _, config in compose_runs(grid)]


@pytest.fixture(scope="module")
def stored():
    return {Path(run): read_settings(run) for run in find_runs(STUDY_PACKS)}


def test_the_stored_runs_are_those_of_the_sweeps_each_once(stored, identity, tmp_path):
    (tmp_path / "all.yaml").write_text(f"grids: {list(map(str, SWEEPS))}")
    found = [identity(config) for config, _ in stored.values()]
    assert len(found) == len(set(found))
    assert set(found) == set(map(identity, configs_of(tmp_path / "all.yaml")))
    assert {meta["status"] for _, meta in stored.values()} == {"finished"}


def test_every_run_has_the_rate_that_validated_best(stored):
    def setting(config):
        return config["experiment"], config["model"]["name"], config["augment"], config["batch_size"]

    losses = load_runs(EXPERIMENTS / "rates").query("metric == 'val/loss' and step > 0")
    best = {
        setting(c): c["optimizer"]["lr"]
        for c in (stored[Path(run)][0] for run in losses.sort_values("value", ascending=False)["run"])
    }
    for folder, (config, _) in stored.items():
        if EXPERIMENTS / "rates" not in folder.parents:
            assert config["optimizer"]["lr"] == best[setting(config)], folder


def test_runs_that_are_compared_have_one_measuring_set(stored):
    sets = {}
    for config, meta in stored.values():
        for probe, drawn in meta["measuring_sets"].items():
            examples = config["callbacks"][probe].get("examples", config["callbacks"]["examples"])
            key = config["experiment"], config["train_fraction"], probe, examples
            assert sets.setdefault(key, drawn) == drawn


def test_the_papers_scale_takes_none_of_the_laptops_sizes_or_rates(tmp_path):
    (tmp_path / "all.yaml").write_text(f"grids: {[str(s) for s in SWEEPS if s.parent.name != 'rates']}")
    with warnings.catch_warnings(action="ignore"):  # that the scale replaces the experiments' sizes
        configs = configs_of(tmp_path / "all.yaml", "scale=paper", "seed=0", "model=relaxed_group")
    assert {config["optimizer"]["lr"] for config in configs} == {1e-3}
    assert {config["data"]["resolution"] for config in configs} == {64}
    assert {config["model"]["parameters"] for config in configs} == {128_000, 500_000, 600_000}
    assert {config["trainer"]["max_steps"] for config in configs} == {-1}


def test_a_stored_run_repeats_within_the_stated_tolerance(data_dir, tmp_path):
    run = EXPERIMENTS / "generalisation/results.zip/smoke/cnn,level=0,seed=0"
    assert main(["train", "--repeat", str(run), f"run_dir={tmp_path}", f"data_dir={data_dir}"]) == 0
    found = differences(run, tmp_path)
    assert max(found[name] for name in ("val/rmse", "test/rmse", "best/equivariance/error_relative")) < 1e-3


def test_every_figure_and_table_can_be_made_and_the_claims_stay_as_they_were(tmp_path):
    runs = load_runs([pack for pack in STUDY_PACKS if pack.parent.name != "rates"])
    for name in FIGURES:
        assert any(axes.lines or axes.patches for axes in study.figure(name, runs).axes), name
    for name in TABLES:
        assert len(study.save(study.table(name, runs), tmp_path / name)), name
    assert (tmp_path / "claims.md").read_bytes() == Path(__file__).with_name("claims.md").read_bytes()


def test_smoke_is_drawn_as_its_speed_and_saved_as_png_and_pdf(tmp_path):
    velocity = np.ones((1, 2, 4, 4)) * np.reshape([3, 4], (2, 1, 1))
    figure = study.save(study.smoke({"flow": velocity}, [0]), tmp_path / "flow")
    assert np.asarray(figure.axes[0].images[0].get_array()) == pytest.approx(5)
    assert (tmp_path / "flow.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "flow.pdf").read_bytes().startswith(b"%PDF")
