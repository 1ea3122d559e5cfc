"""Running equidyn's own commands for a stage, several cases at a time."""

import json
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from equidyn import cli
from gpu_proof import WORK
from gpu_proof.findings import Check, Finding

HEADLINES = ("hessian/eig_1", "sharpness/worst", "noise/trace", "equivariance/error")
"""One metric of each default probe."""

_THREADS = 4  # for each of the cases that run side by side
_SMALL = {
    "quick": "data.resolution=12 model.width=8 model.depth=3 callbacks.examples=8",
    "turbulence": "data.resolution=8 data.length=12 data.val_fraction=0.25 data.test_fraction=0.25 "
    "data.patch=8 model.parameters=1500 callbacks.examples=2",
}
_SMALL_PROBES = "callbacks.hessian.k=2 callbacks.sharpness.ascent_steps=2 callbacks.gradient_noise.examples=8"


@dataclass(frozen=True)
class Setting:
    """The device under proof, whether the sizes are tiny, and the stage's own empty folder."""

    device: str
    is_small: bool
    folder: Path

    def training_keys(self, experiment: str, run: Path) -> list[str]:
        small = f"{_SMALL[experiment]} {_SMALL_PROBES}".split() if self.is_small else []
        return [
            f"experiment={experiment}",
            f"run_dir={run}",
            f"data_dir={WORK / 'data'}",
            f"trainer.accelerator={self.device}",
            "trainer.enable_progress_bar=false",
            *small,
        ]


def cores() -> int:
    return len(os.sched_getaffinity(0))


def command(*arguments: str) -> None:
    """`equidyn <arguments>`, in this process. Raises unless its exit status is 0."""
    print("$ equidyn", *arguments, flush=True)
    if status := cli.main(arguments):
        raise RuntimeError(f"`equidyn {arguments[0]}` ended with status {status}")


def metrics(run: Path, measurement: int = 0) -> dict[int, dict[str, float | None]]:
    """By step, the values of training or of that later measurement. Unlike `load_runs`, nulls stay None."""
    steps: dict[int, dict[str, float | None]] = {}
    for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
        if line.pop("measurement", 0) == measurement:
            steps.setdefault(line.pop("step"), {}).update(line)
    return steps


def check_device(case: str, record: Path, device: str) -> Check:
    """`record` is a run's meta.json, or the record of a later measurement."""
    name = json.loads(record.read_text())["hardware"]["device"]
    return Check(f"{case}: it ran on {device}", (name == "cpu") == (device == "cpu"), name)


def check_measured(case: str, run: Path, least_steps: int) -> Check:
    """A probe that fails or is switched off does not end a run, so the exit status says nothing of it."""
    steps = metrics(run).values()
    counts = {name: sum(values.get(name) is not None for values in steps) for name in HEADLINES}
    failed = sorted({name for values in steps for name in values if name.startswith("failed/")})
    return Check(
        f"{case}: each default probe measured {least_steps} times or more, and none failed",
        min(counts.values()) >= least_steps and not failed,
        ", ".join([*(f"{name} x {count}" for name, count in counts.items()), *failed]),
    )


Case = Callable[[], list[Finding]]


def in_parallel(cases: Mapping[str, Case]) -> Iterator[Finding]:
    """The findings of each case, in order. These small models leave a GPU mostly idle, so they share it."""
    workers = max(1, min(len(cases), cores() // _THREADS))
    threads = int(os.environ.get("OMP_NUM_THREADS", cores() // workers))
    spawn = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    with ProcessPoolExecutor(workers, spawn, torch.set_num_threads, (threads,)) as pool:
        for name, future in {name: pool.submit(case) for name, case in cases.items()}.items():
            try:
                yield from future.result()
            except Exception as error:
                yield Check.crashed(name, error)
