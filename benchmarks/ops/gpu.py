"""Compares the CUDA kernels with torch's and torchvision's, and prints the results as tables."""

import argparse
import itertools
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

import torch
from memory import peak_bytes
from run import by_op_and_pass, collect, prepare_limit, summary, table
from torch import Tensor
from workloads import CHANNELS, GRIDS, OPS, PASSES, Function, Workload, prepare, seconds

from equidyn import ops
from equidyn.ops import _twins

LARGER = 8  # times the CPU's batch, so that the GPU's work outweighs Python's
# The most that ours should take, over the peer's. Their backward passes add with atomics, in any order.
TIME_GOALS = {"forward": 1.0, "backward": 1.5, "double backward": 0.2}
MEMORY_GOAL = 1.5
TOLERANCE = 1e-3


def plain_torch(workload: Workload) -> Function:
    """The other way to a double backward: indexing, whose bits torch's deterministic algorithms fix."""
    if workload.op != "deformable 2D":
        return _twins.grid_sample
    return lambda input, offset, weight, bias, mask: _twins.deform_conv(
        input, offset, weight, bias, (1, 1), (1, 1), (1, 1), mask
    )


def rival(workload: Workload, which: str) -> tuple[str, Function]:
    """The peer's own kernel, or plain torch where it has none for this pass."""
    if not workload.has_peer(which):
        return "plain torch", plain_torch(workload)
    return "torchvision" if workload.op == "deformable 2D" else "torch", workload.peer()


def deterministically(call: Callable[[], object]) -> None:
    torch.use_deterministic_algorithms(True)
    call()
    torch.use_deterministic_algorithms(False)


def warm_seconds(*calls: Callable[[], object]) -> list[float]:
    """A first call imports modules and loads kernels. `seconds` would take a slow one for the call's time."""
    for call in calls:
        call()
    return seconds(*calls)


def made_on_the_device(workload: Workload, times: int) -> list[Tensor]:
    with torch.device(workload.device):
        return replace(workload, batch=times * (workload.batch or workload.usual_batch)).tensors()


def agreement(workloads: list[Workload]) -> None:
    """A mean, since rounding may put a point on the other side of a kink, where its slope is another."""
    errors: dict[tuple[str, str], list[Tensor]] = {}
    for workload, which in itertools.product(workloads, PASSES):
        tensors = made_on_the_device(workload, 1)
        ours, theirs = (prepare(f, tensors, which)() for f in (workload.ours(), rival(workload, which)[1]))
        for found, expected in zip(ours, theirs, strict=True):
            found, expected = (tensors[0].new_zeros(()) if t is None else t for t in (found, expected))
            error = (found - expected).abs().mean() / expected.abs().mean().clamp(min=1e-30)
            errors.setdefault((workload.op, which), []).append(error)
    worst = {case: torch.stack(values).max().item() for case, values in errors.items()}
    rows = ([op, *(f"{worst[op, which]:.1e}" for which in PASSES)] for op in OPS)
    table("Mean difference from the peer over its mean size, in the worst result", ["", *PASSES], rows)
    if wrong := [" ".join(case) for case, error in worst.items() if not error <= TOLERANCE]:
        sys.exit(f"More than {TOLERANCE} from the peer: {', '.join(wrong)}.")


def goals(workloads: list[Workload], times: int) -> None:
    def verdict(ratios: list[float], goal: float) -> str:
        return f"{goal:g}: {'met' if geometric_mean(ratios) <= goal else 'missed'}"

    rows = []
    for op, which in itertools.product(OPS, PASSES):
        group = [workload for workload in workloads if workload.op == op]
        name, peer = rival(group[0], which)
        batch = times if group[0].has_peer(which) else 1  # plain torch keeps a tensor for every tap
        time_ratios, memory_ratios = [], []
        for workload in group:
            tensors, functions = made_on_the_device(workload, batch), (workload.ours(), peer)
            our_time, their_time = warm_seconds(*(prepare(f, tensors, which) for f in functions))
            our_bytes, their_bytes = (peak_bytes(f, tensors, which) for f in functions)
            time_ratios.append(our_time / their_time)
            memory_ratios.append(our_bytes / their_bytes)
        cells = [summary(time_ratios), verdict(time_ratios, TIME_GOALS[which])]
        cells += [summary(memory_ratios), verdict(memory_ratios, MEMORY_GOAL)]
        rows.append([op, which, name, f"x{batch}", *cells])
    header = ["", "pass", "peer", "batch", "time", "goal", "peak memory", "goal"]
    table("Ours over the peer's: geometric mean (range)", header, rows)


def speed(workloads: list[Workload], times: int) -> None:
    over_peer, over_limit, rows = [], [], []
    for workload in workloads:
        tensors, cells = made_on_the_device(workload, times), []
        for which in PASSES:
            functions = [workload.ours(), *([workload.peer()] if workload.has_peer(which) else [])]
            calls = [prepare(function, tensors, which) for function in functions]
            limit, ours, *peer = warm_seconds(prepare_limit(workload, tensors, which), *calls)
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
        tensors = made_on_the_device(workload, 1)
        ours, theirs = (prepare(f, tensors, which) for f in (workload.ours(), plain_torch(workload)))
        ours_time, their_time = warm_seconds(ours, partial(deterministically, theirs))
        ratios.append((workload, which, their_time / ours_time))
    by_op_and_pass("Batch x1: deterministic plain torch's time over ours", collect(ratios))


def memory(workloads: list[Workload], times: int) -> None:
    ratios = []
    for workload, which in itertools.product(workloads, PASSES):
        if workload.grid == "smooth" and workload.has_peer(which):
            tensors = made_on_the_device(workload, times)
            ours, peer = (peak_bytes(f, tensors, which) for f in (workload.ours(), workload.peer()))
            ratios.append((workload, which, ours / peer))
    by_op_and_pass(f"Batch x{times}: our peak memory over the peer's", collect(ratios))


def main() -> None:
    names = ("agreement", "goals", "large", "small", "deterministic", "memory")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=names, default=names)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses, on less")
    parser.add_argument("--small", action="store_true", help="one tiny case of each operation")
    arguments = parser.parse_args()

    on_gpu = arguments.device == "cuda"
    times = LARGER if on_gpu else 1
    sections = {
        "agreement": agreement,
        "goals": partial(goals, times=times),
        "large": partial(speed, times=times),
        "small": partial(speed, times=1),
        "deterministic": deterministic,
        "memory": partial(memory, times=times),
    }
    cases = itertools.product(OPS, *(([3], GRIDS[:1]) if arguments.small else (CHANNELS, GRIDS)))
    size = {} if on_gpu and not arguments.small else {"batch": 1, "stretch": 0.25}
    workloads = [Workload(*case, device=arguments.device, **size) for case in cases]
    card = torch.cuda.get_device_name() if on_gpu else "on the CPU"
    print(f"torch {torch.__version__}, {ops.build_info()['cuda']}, {card}")
    for name in arguments.sections:
        sections[name](workloads)


if __name__ == "__main__":
    main()
