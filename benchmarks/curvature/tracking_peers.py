"""The cost of one curve of the top eigenvalue, beside three peers. For docs/probe-performance.md."""

import argparse
import csv
import json
import math
import time
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from result_files import write_csv
from trackers import OURS, TRACKERS, Tracker
from tracking_accuracy import WITHIN, summary
from trainings import SEED, Training, stored

from equidyn import Hessian, top_eigenpairs

RESULTS = Path(__file__).parents[1] / "results" / "tracking_peers.csv"

Setting = dict[str, float]


class Replay:
    """A stored run. Its first point gives every tracker its start, and counts for none."""

    def __init__(self, training: Training, points: list[dict[str, Any]]) -> None:
        self.training, (self.first, *self.points) = training, points
        training.restore(self.first)
        self.start = top_eigenpairs(Hessian(training.objective), 2).vectors

    def tracker(self, name: str, setting: Setting) -> Tracker:
        self.training.restore(self.first)
        return TRACKERS[name][0](self.training, self.start.clone(), **setting)

    def best_setting(self, name: str) -> Setting:
        """The one with the fewest products of those that get 95% of the points right, or else the last."""
        settings = TRACKERS[name][1]
        best, fewest = settings[-1], math.inf
        for setting in settings:
            measure, misses, total = self.tracker(name, setting), 0, 0
            for index, top in enumerate(self.training.replay(self.points)):
                torch.manual_seed(index)
                value, matvecs = measure()
                misses, total = misses + (abs(value / top - 1) > WITHIN), total + matvecs
                if misses > 0.05 * len(self.points) or total >= fewest:
                    break
            else:
                best, fewest = setting, total
                if len(setting) == 1:  # such settings come in the order of their cost
                    break
        return best

    def race(self, settings: dict[str, Setting]) -> list[dict[str, str]]:
        """A row for each tracker. They take turns at every point."""
        trackers = {name: self.tracker(name, setting) for name, setting in settings.items()}
        records = defaultdict(list)
        for top in self.training.replay(self.points):
            for name, measure in trackers.items():
                torch.manual_seed(len(records[name]))
                began = time.perf_counter()
                value, matvecs = measure()
                records[name].append((abs(value / top - 1), matvecs, time.perf_counter() - began))
        rows, ours = [], np.mean(records[OURS], axis=0)[2]
        for name, record in records.items():
            errors, matvecs, seconds = np.array(record).T
            row = {"solver": name, "setting": json.dumps(settings[name]), **summary(errors, matvecs)}
            rows.append(row | {"ms": f"{1000 * seconds.mean():.1f}", "cost": f"{seconds.mean() / ours:.1f}"})
        return rows


def stored_settings(run: str) -> dict[str, Setting]:
    with RESULTS.open(encoding="utf-8") as file:
        return {
            row["solver"]: json.loads(row["setting"]) for row in csv.DictReader(file) if row["run"] == run
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--search", action="store_true", help=f"find the settings anew, not in {RESULTS.name}"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Using backward")  # PyHessian's backward(create_graph=True)
    warnings.filterwarnings("ignore", "Exited")  # LOBPCG, when it stops short of its tolerance
    rows = []
    for run in ("cnn", "relu", "edge-mlp"):
        replay = Replay(*stored(run, SEED))
        settings = {n: replay.best_setting(n) for n in TRACKERS} if arguments.search else stored_settings(run)
        for row in replay.race(settings):
            rows.append({"run": run} | row)
            print(*rows[-1].values(), sep=" | ", flush=True)
    write_csv(RESULTS, rows)


if __name__ == "__main__":
    main()
