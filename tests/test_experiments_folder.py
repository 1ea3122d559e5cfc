"""What is stored in experiments/ is what its sweeps and notebooks make."""

import re
import shutil
import warnings
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import nbformat
import pytest

from equidyn import load_runs, study
from equidyn.cli import main
from equidyn.config.identity import in_effect
from equidyn.runs import find_runs, is_incidental, read_settings
from equidyn.runs import metric_differences as differences
from equidyn.sweep import compose_runs, read_grid

EXPERIMENTS = Path(__file__).parents[1] / "experiments"
NEWER = ("ladder", "turbulence")
SWEEPS = sorted(sweep for sweep in EXPERIMENTS.glob("*/sweep.yaml") if sweep.parent.name not in NEWER)
STUDY_PACKS = [pack for sweep in SWEEPS for pack in sweep.parent.glob("results.zip")]
NOTEBOOKS = sorted([*EXPERIMENTS.glob("*.ipynb"), *EXPERIMENTS.glob("*/*.ipynb")])


def identity(config):
    return frozenset((k, v) for k, v in in_effect(config).items() if v is not None and not is_incidental(k))


def configs_of(*arguments):
    grid = read_grid(list(map(str, arguments)), [])
    return [config for _, config in compose_runs(grid)]


@pytest.fixture(scope="module")
def stored():
    return {Path(run): read_settings(run) for run in find_runs(STUDY_PACKS)}


def test_the_stored_runs_are_those_of_the_sweeps_each_once(stored, tmp_path):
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


def test_the_folder_is_small():
    assert sum(file.stat().st_size for file in EXPERIMENTS.rglob("*") if file.is_file()) < 15e6


def test_a_stored_run_repeats_within_the_stated_tolerance(data_dir, tmp_path):
    run = EXPERIMENTS / "generalisation/results.zip/smoke/cnn,level=0,seed=0"
    assert main(["train", "--repeat", str(run), f"run_dir={tmp_path}", f"data_dir={data_dir}"]) == 0
    found = differences(run, tmp_path)
    assert max(found[name] for name in ("val/rmse", "test/rmse", "best/equivariance/error_relative")) < 1e-3


@pytest.fixture(scope="module")
def draw_study():
    spec = spec_from_file_location("draw_study", EXPERIMENTS.parent / "scripts" / "draw_study.py")
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.parent.name)
def test_the_stored_figures_and_tables_are_what_the_notebook_draws(draw_study, notebook):
    assert not any(cell.get("outputs") for cell in nbformat.read(notebook, as_version=4).cells)
    drawn, folder = draw_study.run_notebook(notebook), notebook.parent
    stale = {path.name: why for path, made in drawn.items() if (why := draw_study.why_stale(made, path))}
    assert not stale, "Redraw them with: python scripts/draw_study.py"

    files = [*folder.glob("figures/*"), *folder.glob("tables/*")]
    assert {file.with_suffix("") for file in files} == set(drawn) != set()
    page = (folder / "README.md").read_text("utf-8")
    assert all(f"(figures/{file.name})" in page for file in folder.glob("figures/*.png"))
    assert all(file.read_text("utf-8") in page for file in folder.glob("tables/*.md"))


@pytest.fixture(scope="module")
def turbulence():
    return load_runs(EXPERIMENTS / "generalisation/results.zip/turbulence")


@pytest.fixture
def copied(tmp_path):
    """The path of a copy of a stored figure, without a suffix."""
    shutil.copytree(EXPERIMENTS / "generalisation/figures", tmp_path / "figures")
    return tmp_path / "figures/12_turbulence_validation"


def with_one_value_scaled(runs, metric, factor):
    row = runs.query("metric == @metric and model == 'group'").index[-1]
    return runs.assign(value=runs["value"].mask(runs.index == row, runs["value"] * factor))


def test_one_changed_value_makes_a_figure_and_a_table_stale_but_rounding_does_not(
    draw_study, turbulence, copied
):
    changed = study.figure("turbulence_validation", with_one_value_scaled(turbulence, "val/mae", 1.001))
    assert re.fullmatch(r"it differs in panel \d, .*", draw_study.why_stale(changed, copied))
    rounded = turbulence.assign(value=turbulence["value"] * (1 + 1e-7))
    assert draw_study.why_stale(study.figure("turbulence_validation", rounded), copied) is None
    table = study.table("turbulence", with_one_value_scaled(turbulence, "test/mae", 1.1))
    assert draw_study.why_stale(table, EXPERIMENTS / "generalisation/tables/turbulence") == "its text differs"


@pytest.mark.parametrize(
    "change",
    [
        lambda axes: axes.set_ylabel("RMSE"),
        lambda axes: axes.set_yscale("log"),
        lambda axes: axes.set_xlim(0, 100),
        lambda axes: axes.lines[0].set_color("red"),
        lambda axes: axes.lines[0].set_visible(False),
        lambda axes: axes.lines[1].remove(),
        lambda axes: axes.figure.legends[0].get_texts()[0].set_text("group"),
    ],
    ids=["label", "scale", "limits", "colour", "hidden line", "seed", "legend"],
)
def test_a_change_in_the_drawing_makes_a_figure_stale(draw_study, turbulence, copied, change):
    figure = study.figure("turbulence_validation", turbulence)
    change(figure.axes[0])
    assert draw_study.why_stale(figure, copied).startswith("it differs in")


@pytest.mark.parametrize("suffix", [".png", ".pdf"])
def test_a_replaced_image_is_stale(draw_study, turbulence, copied, suffix):
    figure = study.figure("turbulence_validation", turbulence)
    shutil.copy(copied.with_name(f"11_turbulence_training{suffix}"), copied.with_suffix(suffix))
    assert draw_study.why_stale(figure, copied) == f"its {suffix} file is not the one that was drawn"


def test_the_script_redraws_what_is_stale_and_updates_the_tables_in_the_page(draw_study, tmp_path, capsys):
    def draw(value):
        code = f"""
import numpy as np, pandas as pd
from equidyn import study
study.save(study.smoke({{"flow": np.ones((1, 2, 4, 4))}}, [0]), "figures/flow")
study.save(pd.DataFrame({{"score": [{value}]}}), "tables/score")
"""
        nbformat.write(
            nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)]), tmp_path / "a.ipynb"
        )
        draw_study.main([], tmp_path)
        return re.findall(r"Redrew (\S+):", capsys.readouterr().out)

    assert draw(1) == ["figures/flow", "tables/score"]
    assert (tmp_path / "figures/flow.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "README.md").write_text(f"# Scores\n\n{(tmp_path / 'tables/score.md').read_text()}")
    assert draw(2) == ["tables/score"]
    assert (tmp_path / "README.md").read_text().startswith("# Scores\n\n| score |\n| --- |\n| 2 |\n")
