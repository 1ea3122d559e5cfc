"""Add the study's ended runs to its packs in experiments/, without their checkpoints.

    python scripts/store_study.py

Run it from the top of the checkout. A stored run stays until it has been trained again, so the sweeps can be
run a seed at a time, and on several machines.
"""

import json
import shutil
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from equidyn.data.smoke import simulate_plumes
from equidyn.runs import pack_runs, read_settings

EXPERIMENTS, RUNS = Path("experiments"), Path("runs")
PACKS = {  # by the folder of a sweep
    "ladder": "ladder/width{width}.zip",
    "ladder-orbits": "ladder/orbits.zip",
    "ladder-rates": "ladder/rates.zip",
    "ladder-same-rate": "ladder/same_rate.zip",
    "turbulence": "turbulence/width{width}.zip",
    "turbulence-rates": "turbulence/rates.zip",
}


def short_name(config: dict[str, Any]) -> str:
    shown = {
        "width": config["model"]["width"],
        "level": config["data"].get("level"),
        "keeps": "c2" if config["data"].get("keeps") == "c2" else None,
        "augment": config["augment"] or None,
        "alpha": config["model"]["alpha"] or None,
        "lr": config["optimizer"]["lr"],
        "seed": config["seed"],
    }
    parts = [f"{key}={value}".lower() for key, value in shown.items() if value is not None]
    return ",".join([config["model"]["name"], *parts])


def store(run: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for file in (run / "config.yaml", run / "metrics.jsonl", *run.glob("nulls.jsonl")):
        shutil.copyfile(file, target / file.name)
    # On one line, since an indented list of examples takes a line for each.
    (target / "meta.json").write_text(json.dumps(json.loads((run / "meta.json").read_text())) + "\n")


def store_smoke(file: Path) -> None:
    """For figure 2: the density in every tenth frame of the weakest and the strongest plume."""
    buoyancies, frames = [0.01, 0.145], np.arange(10, 61, 10)
    density = simulate_plumes(buoyancies, 64, 60, with_smoke=True)[:, frames - 1, 2]
    np.savez_compressed(file, buoyancies=buoyancies, frames=frames, density=density.half().numpy())


def main() -> None:
    if not (smoke := EXPERIMENTS / "ladder/smoke.npz").exists():
        store_smoke(smoke)
    ended: dict[Path, dict[str, Path]] = defaultdict(dict)
    for folder, pattern in PACKS.items():
        for file in RUNS.glob(f"{folder}/*/meta.json"):
            config, meta = read_settings(file.parent)
            if meta["status"] in ("finished", "diverged"):
                ended[EXPERIMENTS / pattern.format(**config["model"])][short_name(config)] = file.parent
    for pack, runs in ended.items():
        with TemporaryDirectory() as scratch:
            if pack.exists():
                shutil.unpack_archive(pack, scratch)
            for name, run in runs.items():
                store(run, Path(scratch, name))
            shutil.move(pack_runs(scratch, Path(scratch, pack.name)).path, pack)
        print(f"{pack}: stored {len(runs)} runs")


if __name__ == "__main__":
    main()
