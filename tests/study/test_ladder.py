"""The study's stored runs are those of its sweeps, and keep to its rules."""

import re
from pathlib import Path

import nbformat
import pandas as pd
import pytest

from equidyn import load_runs
from equidyn.runs import find_runs, read_settings
from equidyn.sweep import compose_runs, read_grid

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
PACKS = sorted(EXPERIMENTS.glob("*/width*.zip"))


@pytest.fixture(scope="module")
def stored():
    return [read_settings(run) for run in find_runs(PACKS)]


@pytest.fixture(scope="module")
def table(experiment):
    return experiment("verdicts").tidy(load_runs(PACKS))


@pytest.mark.parametrize(
    ("packs", "sweeps"),
    [
        ("ladder/width*.zip", ["ladder/sweep.yaml", "ladder/details.yaml"]),
        ("ladder/same_rate.zip", ["ladder/same_rate.yaml"]),
        ("ladder/orbits.zip", ["ladder/orbits.yaml"]),
        ("ladder/rates.zip", ["ladder/rates.yaml"]),
        ("turbulence/width*.zip", ["turbulence/sweep.yaml"]),
        ("turbulence/rates.zip", ["turbulence/rates.yaml"]),
    ],
)
def test_a_stored_seed_has_each_run_of_its_sweeps_once(packs, sweeps, identity):
    found = [read_settings(run) for run in find_runs(sorted(EXPERIMENTS.glob(packs)))]
    planned = [c for sweep in sweeps for _, c in compose_runs(read_grid([str(EXPERIMENTS / sweep)], []))]
    seeds = {(config["model"]["width"], config["seed"]) for config, _ in found}
    planned = [config for config in planned if (config["model"]["width"], config["seed"]) in seeds]
    assert len(found) == len(planned) > 0
    assert {identity(config) for config, _ in found} == set(map(identity, planned))
    assert {meta["status"] for _, meta in found} == {"finished"}


def test_every_run_has_the_rate_that_validated_best_which_is_at_no_end_of_its_list(stored):
    trials = load_runs(sorted(EXPERIMENTS.glob("*/rates.zip")))
    score = trials["task.name"].astype(str).map({"forecast": "val/rmse", "super_resolve": "val/mae"})
    best = {}
    for setting, rows in trials[trials["metric"] == score].groupby(["experiment", "model.width", "model"]):
        best[setting] = rows.loc[rows["value"].idxmin(), "optimizer.lr"]
        assert rows["optimizer.lr"].min() < best[setting] < rows["optimizer.lr"].max(), setting
    for config, _ in stored:
        setting = config["experiment"], config["model"]["width"], config["model"]["name"]
        assert config["optimizer"]["lr"] == best[setting]


def test_the_models_of_a_seed_share_its_measuring_sets_and_no_other_seed_does(stored):
    """A pair may add batches to the usual twelve."""
    usual, whole = {}, {}
    for config, meta in stored:
        model, seed = config["model"], config["seed"]
        pair = config["experiment"], model["width"], model["name"].removeprefix("relaxed_")
        for probe, drawn in meta["measuring_sets"].items():
            first = drawn | {"indices": drawn["indices"][:12]}
            assert usual.setdefault((config["experiment"], probe), {}).setdefault(seed, first) == first
            assert whole.setdefault((pair, probe, seed), drawn) == drawn
    assert all(len(set(map(str, by_seed.values()))) == len(by_seed) > 1 for by_seed in usual.values())


def test_no_probe_failed_and_the_curves_are_dense(table):
    assert not table["metric"].str.startswith("failed/").any()
    main = table.query("data == 'level 0' and alpha == 0")
    counts = main.pivot_table("value", ["task", "width", "network", "seed"], "metric", "count")
    assert (counts[["tracked/eig_1", "sharpness/worst", "noise/trace"]] >= 30).all(axis=None)


def test_the_verdicts_top_eigenvalues_are_converged_and_known_to_a_fifth(table):
    last = table.query("step == 600").pivot(
        index=["task", "width", "network", "data", "alpha", "seed"], columns="metric"
    )
    for probe in ("hessian", "filter"):
        found = last["value"].dropna(subset=f"{probe}/eig_1")
        assert len(found) and found[f"{probe}/converged"].all()
        assert (found[f"{probe}/eig_1_stderr"] / found[f"{probe}/eig_1"]).max() < 0.2


def test_the_baselines_were_scored_on_the_runs_own_test_sets(table):
    baselines = pd.read_csv(EXPERIMENTS / "baselines.csv")
    logged = {"test/persistence_rmse": "persistence", "test/interpolation_mae": "interpolation"}
    rows = table[table["metric"].isin(logged)]
    both = rows.assign(baseline=rows["metric"].map(logged)).merge(baselines, how="left")
    assert len(both) and both["value"].to_numpy() == pytest.approx(both["error"].to_numpy(), rel=1e-4)


def test_a_diverged_run_leaves_its_arm_without_a_verdict_and_is_not_dropped(experiment):
    verdicts, runs = experiment("verdicts"), load_runs(EXPERIMENTS / "turbulence/width24.zip")
    is_lost = (runs["model"] == "relaxed_group") & (runs["seed"] == 0)
    lost = runs[is_lost & (runs["step"] < 100)].assign(run="lost", seed=99, status="failed", diverged=True)
    baselines = pd.read_csv(EXPERIMENTS / "baselines.csv")
    baselines = pd.concat([baselines, baselines[baselines["seed"] == 0].assign(seed=99)])
    found = verdicts.claims(verdicts.tidy(pd.concat([runs, lost])), baselines)
    assert list(found.loc[found["verdict"] != "no verdict", "measure"]) == ["Bottom eigenvalue, strict"]


def test_the_headlines_quote_the_stored_effects_and_verdicts(experiment, table):
    claims = experiment("verdicts").claims(table, pd.read_csv(EXPERIMENTS / "baselines.csv"))
    on_smoke = claims[claims["task"] == "smoke"]
    widest = on_smoke[on_smoke["width"] == on_smoke["width"].max()]
    summary = nbformat.read(EXPERIMENTS / "study.ipynb", as_version=4).cells[0].source
    for (claim, pair), rows in widest.groupby(["claim", "pair"]):
        cells = re.search(rf"^\| \({claim}\).*", summary, re.MULTILINE)[0].lower().split("|")
        assert all(verdict in cells[2 if pair == "steerable" else 3] for verdict in rows["verdict"])
    for row in widest.query("claim == 'a'").itertuples():
        quoted = f"{row.value:.2f} ({row.low:.2f} to {row.high:.2f})"
        assert quoted in summary and quoted in (EXPERIMENTS.parent / "README.md").read_text("utf-8")


def test_the_folder_is_small():
    assert sum(file.stat().st_size for file in EXPERIMENTS.rglob("*") if file.is_file()) < 25e6
