"""Times equidyn.ops beside torch and torchvision, and prints the tables of docs/performance.md.

With --out, each section that times something also writes its cases to ops_<section>.csv.
"""

import argparse
import csv
import itertools
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import torch
from memory import peak_bytes, recycle_pages
from workloads import CHANNELS, GRIDS, OPS, PASSES, Workload, prepare, seconds

from equidyn import ops

Row = dict[str, object]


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


def case_columns(workload: Workload) -> Row:
    return {"op": workload.op, "channels": workload.channels, "grid": workload.grid}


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


def speed(workloads: list[Workload]) -> list[Row]:
    cases: list[list[Timing]] = []
    for workload in workloads:
        print(workload, file=sys.stderr)
        by_threads: dict[int, list[Timing]] = {1: [], 2: []}
        for which in PASSES:
            tensors = workload.affordable(which).tensors()
            functions = [workload.ours(), *([workload.peer()] if workload.has_peer(which) else [])]
            calls = [
                prepare_limit(workload, tensors, which),
                *(prepare(f, tensors, which) for f in functions),
            ]
            for threads, case in by_threads.items():
                torch.set_num_threads(threads)
                limit, ours, *peer = seconds(*calls)
                case.append(Timing(workload, which, threads, ours, peer[0] if peer else None, limit))
        cases += by_threads.values()
    timings = [timing for case in cases for timing in case]

    by_op_and_pass(
        "The peer's time over ours",
        collect((t.workload, t.which, t.peer / t.ours) for t in timings if t.peer),
    )
    by_op_and_pass(
        "Our time over the lower bound's", collect((t.workload, t.which, t.ours / t.limit) for t in timings)
    )
    ratios = [last.ours / middle.ours for _, middle, last in cases if last.workload.op == "deformable 2D"]
    print(f"\nThe convolution's double backward over its backward pass: {summary(ratios)}")

    return [
        case_columns(t.workload)
        | {"threads": t.threads, "pass": t.which, "ours_ms": f"{1e3 * t.ours:.2f}"}
        | {"peer_ms": f"{1e3 * t.peer:.2f}" if t.peer else ""}
        for t in timings
    ]


def small(workloads: list[Workload]) -> list[Row]:
    """The 3D sampler's forward pass on smooth grids of 24³ to 44³, on one thread."""
    torch.set_num_threads(1)
    chosen = [one for one in workloads if (one.op, one.grid) == ("3D sampler", "smooth")]
    rows, ratios = [], []
    for workload, side in itertools.product(chosen, (24, 32, 44)):
        tensors = replace(workload, side=side).tensors()
        ours, peer = seconds(*(prepare(f, tensors, "forward") for f in (workload.ours(), workload.peer())))
        ratios.append(peer / ours)
        times = {"ours_ms": f"{1e3 * ours:.2f}", "peer_ms": f"{1e3 * peer:.2f}"}
        rows.append(case_columns(workload) | {"side": side} | times)
    print(f"\nThe peer's time over ours on small smooth 3D grids, forward: {summary(ratios)}")
    return rows


def on_threads(count: int, call: Callable[[], object], at_least: float = 0.01) -> float:
    """The median time of the calls that begin within `at_least` seconds."""
    torch.set_num_threads(count)
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < at_least:
        call()
        marks.append(time.perf_counter())
    return median(b - a for a, b in itertools.pairwise(marks))


def threads(workloads: list[Workload], rounds: int = 4) -> list[Row]:
    """The speed-up from a second thread, as the median over pairs of calls on one thread and on two.

    Two virtual cores may share one real core at any moment. So each case is timed in several rounds, minutes
    apart, and independent matrix multiplications in between show what the machine can gain.
    """
    matrices = torch.rand(8, 96, 96)
    multiply = partial(torch.bmm, matrices, matrices, out=torch.empty_like(matrices))
    gains: dict[tuple[Workload, str], list[float]] = defaultdict(list)
    control = []

    def gain(call: Callable[[], object], at_least: float = 0.01) -> float:
        def warm(count: int) -> float:  # the first call wakes the thread, and maps its scratch memory
            on_threads(count, call, at_least=1e-9)
            return on_threads(count, call, at_least)

        return warm(1) / warm(2)

    for _, workload in itertools.product(range(rounds), workloads):
        tensors = workload.as_one_image().tensors()
        for which in PASSES:
            call = prepare(workload.ours(), tensors, which)
            count, until = 0, time.perf_counter() + 0.4
            while (count := count + 1) <= 2 or time.perf_counter() < until:
                gains[workload, which].append(gain(call))
                control.append(gain(multiply, 0.003))

    medians = [(*case, median(found)) for case, found in gains.items()]
    by_op_and_pass("Speed-up from a second thread at batch size 1", collect(medians))
    print(f"\nThe matrix multiplications gained {median(control):.2f}.")
    return [case_columns(one) | {"pass": which, "speed_up": f"{value:.2f}"} for one, which, value in medians]


def time_ratios(calls: Sequence[Callable[[], object]], flush: Callable[[], object] | None) -> list[str]:
    """Each later call's time over the first's. Without `flush`, a quick call repeats, and so runs warm."""

    def timed(call: Callable[[], object]) -> float:
        if flush is None:
            return on_threads(1, call)
        flush()
        return on_threads(1, call, at_least=1e-9)

    rounds: list[list[float]] = []
    until = time.perf_counter() + 0.6
    while len(rounds) < 3 or time.perf_counter() < until:
        rounds.append([timed(call) for call in calls])
    first, *larger = map(median, zip(*rounds, strict=True))
    return [f"{taken / first:.1f}" for taken in larger]


def growth_rows(
    workloads: list[Workload], stretches: Sequence[int], flush: Callable[[], object] | None
) -> list[Row]:
    """The peer is timed where it is quick enough: the samplers, at 3 channels."""
    rows = []
    for workload in workloads:
        sizes = [replace(workload, batch=1, stretch=stretch).tensors() for stretch in (1, *stretches)]
        peer = workload.peer() if workload.channels == 3 and workload.op != "deformable 2D" else None
        for which in PASSES[:2]:
            ours, theirs = (
                time_ratios([prepare(function, tensors, which) for tensors in sizes], flush)
                if function
                else [""] * len(stretches)
                for function in (workload.ours(), peer)
            )
            case = case_columns(workload) | {"cache": "cold" if flush else "warm", "pass": which}
            rows += [
                case | {"size": size, "ours_time_ratio": our_ratio, "peer_time_ratio": peer_ratio}
                for size, our_ratio, peer_ratio in zip(stretches, ours, theirs, strict=True)
            ]
    return rows


def growth(workloads: list[Workload]) -> list[Row]:
    """A small call finds its tensors in the cache and its pages mapped, and a large one does not."""
    chosen = [workload for workload in workloads if workload.channels in (3, 16)]
    rows = growth_rows(chosen, (10,), None)
    recycle_pages()
    rows += growth_rows(chosen, (3, 10), partial(torch.zeros(2**24).add_, 1))

    def span(*case: str) -> str:
        found = [row for row in rows if (row["op"], row["grid"], row["cache"], row["size"]) == (*case, 10)]
        ratios = [float(row["ours_time_ratio"]) for row in found]
        return f"{min(ratios)} to {max(ratios)}" if ratios else "-"

    columns = list(itertools.product(GRIDS, ("warm", "cold")))
    cells = ([op, *(span(op, *column) for column in columns)] for op in OPS)
    table("Time at 10 times the size, over time at 1", ["", *map(", ".join, columns)], cells)
    return rows


def wide_convolution(side: int, dtype: torch.dtype) -> list[torch.Tensor]:
    shapes = [(2, 512, side, side), (2, 18, side, side), (512, 512, 3, 3), (512,), (2, 9, side, side)]
    return [torch.randn(shape).to(dtype) for shape in shapes]


def peer_bytes(workload: Workload, which: str) -> float:
    if workload.op == "2D sampler" and workload.dtype == torch.float16:
        # torch 2.14's own call corrupts the heap at this size, so halve what it takes in float32.
        return peer_bytes(replace(workload, dtype=torch.float32), which) / 2
    return peak_bytes(workload.peer(), workload.tensors(), which)


def memory(workloads: list[Workload]) -> None:
    torch.set_num_threads(2)
    for dtype, passes in ((torch.float32, PASSES), (torch.float16, PASSES[:2])):
        ratios = []
        for first, which in itertools.product(range(0, len(workloads), len(GRIDS)), passes):
            group = [
                replace(one, dtype=dtype).affordable(which) for one in workloads[first : first + len(GRIDS)]
            ]
            if group[0].has_peer(which):
                peer = peer_bytes(group[0], which)  # the same for every grid
                ratios += [(one, which, peak_bytes(one.ours(), one.tensors(), which) / peer) for one in group]
        by_op_and_pass(f"Our peak memory over the peer's, in {dtype}", collect(ratios))

    convolution = Workload("deformable 2D", 512, "random")
    if convolution.has_peer("forward") and any(one.op == convolution.op for one in workloads):
        rows = []
        for side, dtype in ((28, torch.float32), (7, torch.float32), (7, torch.float16)):
            tensors = wide_convolution(side, dtype)
            ours, peer = convolution.ours(), convolution.peer()
            cells = (peak_bytes(ours, tensors, p) / peak_bytes(peer, tensors, p) for p in PASSES[:2])
            rows.append([f"2 x 512 x {side} x {side}", dtype, *(f"{cell:.2f}" for cell in cells)])
        table("The same for wide convolutions of small images", ["input", "dtype", *PASSES[:2]], rows)

    ratios = []
    for workload in workloads:
        if workload.channels == 3:
            sizes = [replace(workload, batch=1, stretch=stretch).tensors() for stretch in (1, 10)]
            for which in PASSES:
                small, large = (peak_bytes(workload.ours(), tensors, which) for tensors in sizes)
                ratios.append((workload, which, large / small))
    by_op_and_pass("Peak memory at ten times the size, over that at one", collect(ratios))


def write_csv(path: Path, rows: list[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def main() -> None:
    # The last two change the allocator for good, so this is also their order.
    sections = {"speed": speed, "small": small, "threads": threads, "growth": growth, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=sections, default=sections)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS)
    parser.add_argument("--channels", nargs="+", type=int, default=CHANNELS)
    parser.add_argument("--out", type=Path, help="a folder for the timings of every case")
    arguments = parser.parse_args()

    workloads = [Workload(*case) for case in itertools.product(arguments.ops, arguments.channels, GRIDS)]
    print(f"torch {torch.__version__}, {ops.build_info()}")
    if not all(workload.has_peer("forward") for workload in workloads):
        print("torchvision does not import, so the convolution has no peer.")
    # torch imports modules on first use, which must not count as time or memory.
    prepare(workloads[0].ours(), workloads[0].tensors(), PASSES[-1])()
    for name, section in sections.items():
        if name in arguments.sections:
            rows = section(workloads)
            if rows and arguments.out:
                write_csv(arguments.out / f"ops_{name}.csv", rows)


if __name__ == "__main__":
    main()
