"""Times equidyn.ops beside torch and torchvision, and prints the tables of docs/performance.md."""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import geometric_mean

import torch
from memory import peak_bytes
from workloads import CHANNELS, GRIDS, OPS, PASSES, Workload, prepare, seconds

from equidyn import ops


@dataclass(frozen=True)
class Timing:
    workload: Workload
    which: str
    threads: int
    ours: float
    peer: float | None
    limit: float


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)


def summary(values: list[float] | None) -> str:
    return f"{geometric_mean(values):.2f} ({min(values):.2f} to {max(values):.2f})" if values else "-"


def by_op_and_pass(title: str, values: dict[tuple[str, str], list[float]]) -> None:
    rows = ([op, *(summary(values.get((op, which))) for which in PASSES)] for op in OPS)
    table(f"{title}: geometric mean (range)", ["", *PASSES], rows)


def collect(pairs: Iterable[tuple[Workload, str, float]]) -> dict[tuple[str, str], list[float]]:
    values: dict[tuple[str, str], list[float]] = {}
    for workload, which, value in pairs:
        values.setdefault((workload.op, which), []).append(value)
    return values


def prepare_limit(workload: Workload, tensors: list[torch.Tensor], which: str) -> Callable[[], object]:
    """A plain convolution's same pass, or a copy that moves as many bytes as the sampler reads and writes."""
    if workload.op == "deformable 2D":
        input, _, weight, bias, _ = tensors
        return prepare(workload.plain_convolution(), [input, weight, bias], which)
    image, grid = (tensor.numel() for tensor in tensors)
    moved = {
        "forward": 2 * image + grid,
        "backward": 3 * image + 2 * grid,
        "double backward": 5 * image + 3 * grid,
    }
    source = torch.ones(moved[which] // 2, device=workload.device)
    target = source.clone()
    return lambda: target.copy_(source)


def speed(workloads: list[Workload], thread_counts: Sequence[int]) -> None:
    timings = []
    for workload in workloads:
        print(workload, file=sys.stderr)
        tensors = workload.tensors()
        for threads, which in itertools.product(thread_counts, PASSES):
            torch.set_num_threads(threads)
            functions = [workload.ours(), *([workload.peer()] if workload.has_peer(which) else [])]
            calls = [prepare(function, tensors, which) for function in functions]
            limit, ours, *peer = seconds(prepare_limit(workload, tensors, which), *calls)
            timings.append(Timing(workload, which, threads, ours, peer[0] if peer else None, limit))

    by_op_and_pass(
        "The peer's time over ours",
        collect((t.workload, t.which, t.peer / t.ours) for t in timings if t.peer),
    )
    by_op_and_pass(
        "Our time over the limit's", collect((t.workload, t.which, t.ours / t.limit) for t in timings)
    )
    cases = [timings[i : i + len(PASSES)] for i in range(0, len(timings), len(PASSES))]
    by_op_and_pass(
        "Our time over our backward pass's",
        collect((t.workload, t.which, t.ours / case[1].ours) for case in cases for t in case[::2]),
    )

    def row(case: list[Timing]) -> list[object]:
        workload = case[0].workload
        cells = [f"{1e3 * t.ours:.2f} / " + (f"{1e3 * t.peer:.2f}" if t.peer else "-") for t in case]
        return [workload.op, workload.channels, workload.grid, case[0].threads, *cells]

    table("Milliseconds, ours / the peer's", ["", "channels", "grid", "threads", *PASSES], map(row, cases))


def on_threads(count: int, call: Callable[[], object]) -> None:
    torch.set_num_threads(count)
    call()


def second_thread(call: Callable[[], object]) -> float:
    alone, together = seconds(partial(on_threads, 1, call), partial(on_threads, 2, call))
    return alone / together


def threads(workloads: list[Workload]) -> None:
    ratios, controls = [], []
    angles = torch.rand(2**18)
    for workload in workloads:
        tensors = workload.as_one_image().tensors()
        ratios += [(workload, p, second_thread(prepare(workload.ours(), tensors, p))) for p in PASSES]
        controls.append(second_thread(partial(torch.sinh, angles, out=torch.empty_like(angles))))
    by_op_and_pass("Speed-up from a second thread at batch size 1", collect(ratios))
    print(f"\nFor torch.sinh, whose threads share nothing: {summary(controls)}")


def stretched(workloads: list[Workload]) -> Iterable[tuple[Workload, str, list[list[torch.Tensor]]]]:
    for workload in workloads:
        if workload.channels in (3, 16):
            sizes = [replace(workload, batch=1, stretch=stretch).tensors() for stretch in (1, 10)]
            yield from ((workload, which, sizes) for which in PASSES)


def growth(workloads: list[Workload]) -> None:
    torch.set_num_threads(1)
    ratios, controls = [], []
    for workload, which, sizes in stretched(workloads):
        small, large = seconds(*(prepare(workload.ours(), tensors, which) for tensors in sizes))
        ratios.append((workload, which, large / small))
        if which == "forward" and workload.op != "deformable 2D":
            small, large = seconds(*(tensors[0].clone for tensors in sizes))
            controls.append(large / small)
    by_op_and_pass("Time at ten times the size, over time at one", collect(ratios))
    print(f"\nFor a clone of the samplers' input: {summary(controls)}")


def memory(workloads: list[Workload]) -> None:
    torch.set_num_threads(2)
    ratios = []
    for workload, which in itertools.product(workloads, PASSES):
        if workload.grid == "smooth" and workload.has_peer(which):
            tensors = workload.tensors()
            ours, peer = (
                peak_bytes(function, tensors, which) for function in (workload.ours(), workload.peer())
            )
            ratios.append((workload, which, ours / peer))
    by_op_and_pass("Our peak memory over the peer's", collect(ratios))

    ratios = []
    for workload, which, sizes in stretched([one for one in workloads if one.grid == "smooth"]):
        small, large = (peak_bytes(workload.ours(), tensors, which) for tensors in sizes)
        ratios.append((workload, which, large / small))
    by_op_and_pass("Peak memory at ten times the size, over that at one", collect(ratios))


def main() -> None:
    sections = ("speed", "threads", "growth", "memory")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--sections", nargs="+", choices=sections, default=sections)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS)
    parser.add_argument("--channels", nargs="+", type=int, default=CHANNELS)
    arguments = parser.parse_args()

    on_cpu = arguments.device == "cpu"
    cases = itertools.product(arguments.ops, arguments.channels, GRIDS)
    workloads = [Workload(*case, device=arguments.device) for case in cases]
    print(f"torch {torch.__version__}, {ops.build_info()}", "" if on_cpu else torch.cuda.get_device_name())
    if not all(workload.has_peer("forward") for workload in workloads):
        print("torchvision does not import, so the convolution has no peer.")
    # torch imports modules on first use, which must not count as time or memory.
    prepare(workloads[0].ours(), workloads[0].tensors(), PASSES[-1])()
    if "speed" in arguments.sections:
        speed(workloads, (1, 2) if on_cpu else (1,))
    if "threads" in arguments.sections and on_cpu:
        threads(workloads)
    if "growth" in arguments.sections:
        growth(workloads)
    if "memory" in arguments.sections:
        memory(workloads)


if __name__ == "__main__":
    main()
