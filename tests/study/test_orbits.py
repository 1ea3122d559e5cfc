"""The control of experiments/ladder/orbits.yaml measures the study's own examples, under every rotation."""

from pathlib import Path

import pytest

from equidyn import load_runs
from equidyn.sweep import compose_runs, read_grid
from equidyn.training import train

ROOT = Path(__file__).parents[2]
SMALL = ["model.width=4", "data.resolution=16", "trainer.max_steps=1", "seed=0"]


def test_at_equivariant_weights_orbits_uncouple_the_irreps_and_change_only_e(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    sweep = [str(ROOT / "experiments/ladder/orbits.yaml"), "model=cnn", "data.level=9", "data.keeps=c2"]
    (_, config), *_ = compose_runs(read_grid([*sweep, *SMALL], []))
    on_orbits = config["callbacks"]["orbits"]
    on_orbits |= {"examples": 4, "tol": 1e-3, "max_matvecs": 200, "at_steps": [0]}
    config["callbacks"]["irreps"]["enabled"] = False
    config["callbacks"]["early"] = on_orbits | {"_target_": "equidyn.probes.IrrepSpectrum"}
    train(config)
    found = load_runs("runs").query("step == 0").set_index("metric")["value"]
    assert found["orbits/irreps/coupling"] < 1e-4 < 0.1 < found["irreps/coupling"]
    for metric in ("A/eig_1", "B/eig_1", "B/eig_min"):
        assert found[f"orbits/irreps/{metric}"] == pytest.approx(found[f"irreps/{metric}"], rel=1e-2)
    assert found["orbits/irreps/E/eig_1"] < 0.9 * found["irreps/E/eig_1"]
