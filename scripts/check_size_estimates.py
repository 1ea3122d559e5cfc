"""The size check's estimate for each probe against the peak of the resident memory, on the CPU. Linux only.

Both leave out the first measurement's check of derivatives.
Run it with MALLOC_MMAP_THRESHOLD_=65536, so that glibc gives freed tensors back to the system.
"""

import argparse
import re
import warnings
from pathlib import Path

import torch

from equidyn import Objective
from equidyn.config.compose import resolve_config
from equidyn.models import build_network
from equidyn.training._memory import MemoryBudget, PassTracer
from equidyn.training._probes import plan_probes
from equidyn.training._tasks import build_task

FRAMES: list[tuple[int, ...]] = [(2, 64, 64), (1, 2, 64, 64)]
CUBES: list[tuple[int, ...]] = [(9, 6, 6, 6), (3, 24, 24, 24)]
CASES = {
    "cnn": ("model=cnn model.width=32", FRAMES),
    "deformable": ("model=deformable model.width=16", FRAMES),
    "relaxed_group, batch norm": ("model=relaxed_group model.width=16 model.norm=batch", FRAMES),
    "3D cnn": ("experiment=turbulence model=cnn model.parameters=20000 model.depth=6", CUBES),
    "3D group, batch norm": (
        "experiment=turbulence model=group model.depth=6 model.parameters=1500 model.norm=batch "
        "task.periodic=true batch_size=2",
        CUBES,
    ),
}
# Few products and steps: the peak comes with the first.
PROBES = """
    callbacks.hessian.k=1 callbacks.hessian.max_matvecs=2 callbacks.gauss_newton.enabled=true
    callbacks.gauss_newton.k=1 callbacks.gauss_newton.max_matvecs=2 callbacks.sharpness.directions=1
    callbacks.sharpness.distances=[0.1] callbacks.sharpness.ascent_steps=1
"""


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def compare(name: str) -> None:
    overrides, shapes = CASES[name]
    config = resolve_config([*overrides.split(), *PROBES.split()])
    size = config["batch_size"]
    for section in (config["callbacks"], config["callbacks"]["gradient_noise"]):
        section |= {"batch_size": size, "examples": 3 * size}
    task = build_task(build_network(config["model"], config["task"]), config)
    pair = [torch.randn(2, *shape) for shape in shapes]
    budget = MemoryBudget(PassTracer(task, pair, torch.device("cpu"), torch.float32), 1000)
    dim = task.in_type.group.dim
    halved = [(*shape[:-dim], *(side // 2 for side in shape[-dim:])) for shape in shapes]
    for plan in plan_probes(config["callbacks"], task):
        estimate = budget.estimate(plan)
        for sized in (halved, shapes):  # a smaller run first, which loads the libraries' code
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before = resident("VmRSS")
            batches = [[torch.randn(size, *shape) for shape in sized] for _ in range(3)]
            plan.probe(Objective(task, plan.loss_fn, batches, check_derivatives=False))
            peak = resident("VmHWM") - before
            del batches
        print(
            f"| {name} | {plan.name} | {estimate / 2**20:.0f} | {peak / 2**20:.0f} | {estimate / peak:.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    warnings.simplefilter("ignore")
    print("| Model | Probe | Estimate, MiB | Measured, MiB | Ratio |\n|---|---|---|---|---|")
    for name in parser.parse_args().cases:
        compare(name)


if __name__ == "__main__":
    main()
