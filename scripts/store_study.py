"""Pack the study's runs into experiments/<question>/results.zip, without their checkpoints.

    python scripts/store_study.py

Run it from the top of the checkout, after the sweeps. A run that several questions share goes to the first.
"""

import json
import shutil
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from equidyn.data import smoke_plumes
from equidyn.models import read_checkpoint
from equidyn.runs import pack_runs
from equidyn.sweep import compose_runs, plan_jobs, read_grid

EXPERIMENTS = Path("experiments")
QUESTIONS = ("rates", "generalisation", "penalty", "spectra_3d", "flatness", "symmetry_breaking")
DRAWN = "spectra_3d", Path("turbulence_width/relaxed_group,seed=0")  # in figure 1


def short_name(config: dict[str, Any], question: str) -> Path:
    shown = {
        "level": config["data"].get("level"),
        "augment": config["augment"] or None,
        "batch": config["batch_size"] if config["batch_size"] > 100 else None,
        "fraction": config["train_fraction"] if config["train_fraction"] < 1 else None,
        "alpha": config["model"]["alpha"] if question == "penalty" else None,
        "lr": config["optimizer"]["lr"] if question == "rates" else None,
        "seed": config["seed"],
    }
    parts = [f"{key}={value}".lower() for key, value in shown.items() if value is not None]
    return Path(config["experiment"].removeprefix("study_"), ",".join([config["model"]["name"], *parts]))


def store(run: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for name in ("config.yaml", "metrics.jsonl"):
        shutil.copyfile(run / name, target / name)
    for file in run.glob("nulls.jsonl"):
        shutil.copyfile(file, target / file.name)
    # On one line, since an indented list of examples takes a line for each.
    (target / "meta.json").write_text(json.dumps(json.loads((run / "meta.json").read_text())) + "\n")


def store_weights(run: Path) -> None:
    content = read_checkpoint(run / "checkpoints" / "last.ckpt")
    kept = {key: content[key] for key in ("format", "config", "state_dict", "global_step", "epoch")}
    torch.save(kept, EXPERIMENTS / "spectra_3d/relaxed_group.ckpt")


def store_plumes(data_dir: Path, resolution: int = 24) -> None:
    """For figure 2: the upward plume, which all levels share, and the last one of levels 0 and 9."""
    plumes: dict[str, Any] = {}
    for level in (0, 9):
        smoke_plumes(data_dir, level, resolution)
        velocity = np.load(data_dir / "smoke" / f"level{level}_{resolution}x{resolution}_v1.npz")["velocity"]
        plumes |= {f"Level {level}, plume {i}": velocity[i] for i in ((0, 3) if level == 0 else (3,))}
    np.savez_compressed(EXPERIMENTS / "penalty/plumes.npz", **plumes)


def main() -> None:
    warnings.simplefilter("ignore")  # each sweep would point out the others' runs
    seen: set[Path] = set()
    for question in QUESTIONS:
        grid = read_grid([str(EXPERIMENTS / question / "sweep.yaml")], [])
        jobs = [job for job in plan_jobs(compose_runs(grid), grid.folder) if job.folder not in seen]
        ended = [job for job in jobs if job.is_final()]
        pack = EXPERIMENTS / question / "results.zip"
        with TemporaryDirectory() as scratch:
            if pack.exists():  # a stored run stays until it has been trained again
                shutil.unpack_archive(pack, scratch)
            for job in ended:
                store(job.folder, scratch / (name := short_name(job.config, question)))
                if (question, name) == DRAWN:
                    store_weights(job.folder)
            if ended:
                shutil.move(pack_runs(scratch, Path(scratch, "results.zip")).path, pack)
        seen |= {job.folder for job in jobs}
        print(f"{question}: stored {len(ended)} of {len(jobs)} runs")
    store_plumes(Path("data"))


if __name__ == "__main__":
    main()
