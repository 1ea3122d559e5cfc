"""What is stored in experiments/ is what its sweeps and notebooks make."""

import re
import warnings
from pathlib import Path

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient

from equidyn import load_runs
from equidyn.cli import main
from equidyn.config.identity import completed
from equidyn.runs import is_incidental, read_settings
from equidyn.runs import metric_differences as differences
from equidyn.sweep import compose_runs, read_grid

EXPERIMENTS = Path(__file__).parents[1] / "experiments"
SWEEPS = sorted(EXPERIMENTS.glob("*/sweep.yaml"))
NOTEBOOKS = sorted(EXPERIMENTS.glob("**/*.ipynb"))


def identity(config):
    return frozenset((k, v) for k, v in completed(config).items() if v is not None and not is_incidental(k))


def configs_of(*arguments):
    grid = read_grid(list(map(str, arguments)), [])
    return [config for _, config in compose_runs(grid)]


@pytest.fixture(scope="module")
def stored():
    return {meta.parent: read_settings(meta.parent) for meta in EXPERIMENTS.glob("*/results/**/meta.json")}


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
    run = EXPERIMENTS / "generalisation/results/smoke/cnn,level=0,seed=0"
    assert main(["train", "--repeat", str(run), f"run_dir={tmp_path}", f"data_dir={data_dir}"]) == 0
    found = differences(run, tmp_path)
    assert max(found[name] for name in ("val/rmse", "test/rmse", "best/equivariance/error_relative")) < 1e-3


@pytest.fixture(scope="module")
def kernel():
    """One for all notebooks, which so import the libraries once."""
    manager = KernelManager()
    manager.start_kernel()
    yield manager
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.parent.name)
def test_a_notebook_makes_the_stored_files_and_its_note_shows_them(path, kernel, tmp_path):
    for results in EXPERIMENTS.glob("*/results"):
        (tmp_path / results.parent.name).mkdir()
        (tmp_path / results.parent.name / "results").symlink_to(results)
    (folder := tmp_path / path.parent.relative_to(EXPERIMENTS)).mkdir(exist_ok=True)
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"%reset -f\n%cd {str(folder)!r}"))
    client = NotebookClient(notebook, km=kernel)
    client.execute()
    client.kc.stop_channels()

    def made(root):
        return sorted(
            f.relative_to(root).as_posix() for kind in ("figures", "tables") for f in root.glob(f"{kind}/*")
        )

    assert made(folder) == made(path.parent) != []
    note = (path.parent / "README.md").read_text("utf-8")
    assert set(re.findall(r"figures/\w+\.png", note)) >= {
        name for name in made(folder) if name.endswith(".png")
    }
    for table in folder.glob("tables/*.md"):
        assert table.read_text("utf-8") == (path.parent / "tables" / table.name).read_text("utf-8")
        assert table.read_text("utf-8") in note
