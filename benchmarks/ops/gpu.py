"""Times the CUDA kernels beside torch and torchvision, and prints the results as tables."""

import argparse
import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from memory import peak_bytes
from run import by_op_and_pass, collect, prepare_limit, table
from torch import Tensor
from workloads import CHANNELS, GRIDS, OPS, PASSES, Function, Workload, prepare, seconds

from equidyn import ops
from equidyn.ops import _twins

LARGER = 8  # times the CPU's batch, so that the GPU's work outweighs Python's


def plain_torch(workload: Workload) -> Function:
    """The other way to fixed bits and a double backward: indexing, under torch's deterministic algorithms."""
    if workload.op != "deformable 2D":
        return _twins.grid_sample
    return lambda input, offset, weight, bias, mask: _twins.deform_conv(
        input, offset, weight, bias, (1, 1), (1, 1), (1, 1), mask
    )


def deterministically(call: Callable[[], object]) -> None:
    torch.use_deterministic_algorithms(True)
    call()
    torch.use_deterministic_algorithms(False)


def made_on_the_gpu(workload: Workload, times: int) -> list[Tensor]:
    with torch.device("cuda"):
        return replace(workload, batch=times * workload.usual_batch).tensors()


def speed(workloads: list[Workload], times: int) -> None:
    over_peer, over_limit, rows = [], [], []
    for workload in workloads:
        tensors, cells = made_on_the_gpu(workload, times), []
        for which in PASSES:
            functions = [workload.ours(), *([workload.peer()] if workload.has_peer(which) else [])]
            calls = [prepare(function, tensors, which) for function in functions]
            limit, ours, *peer = seconds(prepare_limit(workload, tensors, which), *calls)
            over_limit.append((workload, which, ours / limit))
            over_peer += [(workload, which, time / ours) for time in peer]
            cells.append(" / ".join(f"{1e3 * time:.2f}" for time in (ours, *peer)))
        rows.append([workload.op, workload.channels, workload.grid, *cells])
    by_op_and_pass(f"Batch x{times}: the peer's time over ours", collect(over_peer))
    by_op_and_pass(f"Batch x{times}: our time over the limit's", collect(over_limit))
    table(f"Batch x{times}: milliseconds, ours / the peer's", ["", "channels", "grid", *PASSES], rows)


def deterministic(workloads: list[Workload]) -> None:
    ratios = []
    for workload, which in itertools.product(workloads, PASSES):
        tensors = made_on_the_gpu(workload, 1)
        ours, theirs = (prepare(f, tensors, which) for f in (workload.ours(), plain_torch(workload)))
        ours_time, their_time = seconds(ours, partial(deterministically, theirs))
        ratios.append((workload, which, their_time / ours_time))
    by_op_and_pass("Batch x1: deterministic plain torch's time over ours", collect(ratios))


def memory(workloads: list[Workload]) -> None:
    ratios = []
    for workload, which in itertools.product(workloads, PASSES):
        if workload.grid == "smooth" and workload.has_peer(which):
            tensors = made_on_the_gpu(workload, LARGER)
            ours, peer = (peak_bytes(f, tensors, which) for f in (workload.ours(), workload.peer()))
            ratios.append((workload, which, ours / peer))
    by_op_and_pass(f"Batch x{LARGER}: our peak memory over the peer's", collect(ratios))


def main() -> None:
    sections = {
        "large": partial(speed, times=LARGER),
        "small": partial(speed, times=1),
        "deterministic": deterministic,
        "memory": memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=sections, default=list(sections))
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {ops.build_info()['cuda']}, {torch.cuda.get_device_name()}")
    workloads = [Workload(*case, device="cuda") for case in itertools.product(OPS, CHANNELS, GRIDS)]
    for name in arguments.sections:
        sections[name](workloads)


if __name__ == "__main__":
    main()
