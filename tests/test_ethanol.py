"""The ethanol question's script, on made-up molecules, and its stored runs."""

import json
import re
import sys
import zipfile
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from equidyn import load_runs

pytest.importorskip("ase")
pytest.importorskip("e3nn")

FOLDER = Path(__file__).parents[1] / "experiments/ethanol"
SHARE, LOSS = "equivariance/loss_on_orbits_relative", "equivariance/augmented_loss"


@pytest.fixture(scope="module")
def train():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(FOLDER)
        yield import_module("train")
    del sys.modules["train"], sys.modules["networks"]


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what `seed_everything` sets is undone
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    torch.manual_seed(0)
    np.random.seed(0)


def write_molecules(file, formulas):
    """Each atom is on a spring to the centroid."""
    frames = []
    for positions, formula in zip(
        np.random.default_rng(0).normal(size=(len(formulas), 4, 3)), formulas, strict=True
    ):
        forces = positions.mean(0) - positions
        frames.append('4\nProperties=species:S:1:pos:R:3:forces:R:3 pbc="F F F"')
        frames += [
            " ".join(map(str, (a, *x, *f))) for a, x, f in zip(formula, positions, forces, strict=True)
        ]
    file.write_text("\n".join(frames) + "\n")
    return file


@pytest.fixture
def molecules(train, tmp_path):
    return train.read(write_molecules(tmp_path / "springs.xyz", ["COHH"] * 40))


def test_a_file_of_different_molecules_is_refused(train, tmp_path):
    with pytest.raises(ValueError, match="one molecule"):
        train.read(write_molecules(tmp_path / "mixed.xyz", ["COHH", "OCHH"]))


def test_augmentation_turns_each_molecule_with_its_forces_uniformly(train, molecules):
    original = molecules.examples[0][0]
    positions, forces = train.collate_rotated(molecules.examples[:1] * 2000)
    torch.testing.assert_close(forces, positions.mean(1, keepdim=True) - positions)
    matrices = torch.linalg.pinv(original) @ positions
    torch.testing.assert_close(matrices @ matrices.mT, torch.eye(3).expand_as(matrices))
    assert (matrices.det() > 0).all()
    assert matrices.mean(0).abs().max() < 4 / (3 * 2000) ** 0.5  # an entry has the variance 1/3


@pytest.mark.parametrize("arm", ["augmented", "e3nn", "perceptron"])
def test_each_network_has_the_symmetries_that_the_page_says(train, molecules, arm):
    network, x = train.ARMS[arm].network(molecules.species), molecules.examples[0][0][None]
    matrix, swap = torch.tensor(Rotation.random().as_matrix()).float(), [0, 1, 3, 2]

    def keeps(moved, expected):
        return bool((network(moved) - expected).norm() < 1e-4 * expected.norm())

    assert keeps(x + 1, network(x))
    assert keeps(x[:, swap], network(x)[:, swap]) == (arm != "perceptron")
    assert keeps(x @ matrix, network(x) @ matrix) == (arm == "e3nn")


def test_a_run_logs_the_share_that_many_rotations_give_and_is_not_trained_twice(train, molecules, tmp_path):
    arguments = tmp_path / "runs", "perceptron", 0, molecules, molecules.examples
    train.run(*arguments, steps=10, cooldown=0)
    runs = load_runs(tmp_path / "runs")
    first = runs.query("step == 0").set_index("metric")["value"]

    torch.manual_seed(0)
    network = train.Perceptron(molecules.species)
    positions, forces = map(torch.stack, zip(*molecules.examples, strict=True))
    matrices = torch.tensor(Rotation.random(300).as_matrix()).float()
    with torch.no_grad():
        turned_back = torch.stack([network(positions @ matrix) @ matrix.T for matrix in matrices])
    share = turned_back.var(0).mean() / (turned_back - forces).square().mean()
    assert first[SHARE] == pytest.approx(share.item(), rel=0.2)  # from 4 rotations of 40 molecules
    assert first["baseline/zero_forces"] == pytest.approx(forces.square().mean().item())
    assert {"noise/trace", "tracked/eig_1", "tracked/stability_ratio"} <= set(
        runs.dropna(subset="value").metric
    )

    train.run(*arguments, steps=10, cooldown=0)
    assert load_runs(tmp_path / "runs").equals(runs)


def test_the_stored_runs_are_the_scripts_at_the_rates_that_validated_best(train):
    pilots = load_runs(FOLDER / "results.zip/pilots").query("metric == @LOSS and step > 0")
    losses = pilots.groupby(["model", "lr"])["value"].mean()
    assert set(losses.index) == {(name, lr) for name, arm in train.ARMS.items() for lr in arm.pilot_rates}
    best = dict(losses.groupby("model").idxmin().tolist())
    assert {name: arm.lr for name, arm in train.ARMS.items()} == best | {"unaugmented": best["augmented"]}

    runs = load_runs(FOLDER / "results.zip/seeds").query("metric == @SHARE")
    assert set(runs["status"]) == {"finished"}
    for (name, lr), rows in runs.groupby(["model", "lr"]):
        steps = rows.groupby("seed")["step"].agg(list).to_dict()
        seeds = train.SEEDS if name in ("augmented", "e3nn") else range(len(steps))  # controls: the first few
        assert lr == train.ARMS[name].lr
        assert steps == dict.fromkeys(seeds, train.HELD_OUT_AT)


def test_the_pages_headline_is_the_interval_of_the_stored_shares():
    with zipfile.ZipFile(FOLDER / "results.zip") as pack:
        files = [name for name in pack.namelist() if re.match(r"seeds/augmented,.*/metrics.jsonl", name)]
        lines = [json.loads(line) for name in files for line in pack.read(name).splitlines()]
    logs = np.log([line[SHARE] for line in lines if line["step"] == 10_000 and SHARE in line])
    assert len(logs) == 5
    mean, low, high = 100 * np.exp(logs.mean() + np.array([0, -2.7764, 2.7764]) * logs.std(ddof=1) / 5**0.5)
    headline = re.search(r"\*\*(.+?)\*\*", (FOLDER / "README.md").read_text("utf-8"), re.DOTALL)[1]
    assert f"{mean:.0f}% ({low:.0f} to {high:.0f})" in headline
