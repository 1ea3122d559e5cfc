"""Times the top 5 Hessian eigenvalues beside three peers, for docs/probe-performance.md."""

import argparse
import copy
import statistics
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch
from problems import PROBLEMS, Problem
from result_files import write_csv
from solvers import BASELINE, SOLVERS, K
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector


def reference(problem: Problem, model: nn.Module) -> Tensor:
    """Rayleigh-Ritz in float64 on a block Krylov space. It shares no code with any of the solvers."""
    model = copy.deepcopy(model).double()
    parameters = list(model.parameters())
    inputs, targets = (torch.cat(part) for part in zip(*problem.batches, strict=True))
    loss = problem.loss(
        model, (inputs.double(), targets.double() if targets.is_floating_point() else targets)
    )
    gradient = parameters_to_vector(
        part.contiguous() for part in torch.autograd.grad(loss, parameters, create_graph=True)
    )

    def times(vector: Tensor) -> Tensor:
        parts = torch.autograd.grad(gradient, parameters, vector, retain_graph=True)
        return torch.cat([part.flatten() for part in parts])

    basis = images = torch.empty(len(gradient), 0, dtype=torch.float64)
    block = torch.randn(len(gradient), 3, dtype=torch.float64)  # C4 repeats an eigenvalue twice
    while True:
        for _ in range(2):
            block = torch.linalg.qr(block - basis @ (basis.T @ block)).Q
        basis, block = torch.cat([basis, block], 1), torch.stack([times(column) for column in block.T], 1)
        images = torch.cat([images, block], 1)
        values, rotation = torch.linalg.eigh(basis.T @ images)
        values, rotation = values[-K - 1 :], rotation[:, -K - 1 :]
        if (
            len(values) > K
            and ((images @ rotation - basis @ rotation * values).norm(dim=0) < 1e-4 * values).all()
        ):
            return values.flip(0)[:K]


def compare(problem: Problem) -> list[dict[str, object]]:
    """Prints the problem's table, and returns a row for each solver."""
    # Of the peers, only PyHessian works differently on a single batch.
    names = [name for name in SOLVERS if len(problem.batches) > 1 or name.startswith(("equidyn", BASELINE))]
    solvers = {name: SOLVERS[name](problem) for name in names}
    for name, solve in solvers.items():  # this also warms torch up for the others
        if "tracking" in name:
            solve(copy.deepcopy(problem.snapshots[0]))
    records, repeats = defaultdict(list), 0
    for seed, snapshot in enumerate(problem.snapshots[1:]):
        truth = reference(problem, snapshot)
        repeats += bool((truth.diff().abs() < 1e-6 * truth[1:]).any())
        for name, solve in solvers.items():
            model = copy.deepcopy(snapshot)  # PyHessian leaves a graph in .grad
            torch.manual_seed(seed)
            began = time.perf_counter()
            values, matvecs = solve(model)
            seconds = time.perf_counter() - began
            error = (torch.tensor(sorted(values, reverse=True)) / truth - 1).abs().max().item()
            records[name].append((seconds, matvecs, error))

    size, count = sum(p.numel() for p in snapshot.parameters()), len(problem.snapshots) - 1
    print(f"\n### {problem.name}: {size:,} parameters, batches: {len(problem.batches)}, ", end="")
    print(f"a repeat in {repeats} of {count} top fives\n")
    print(f"| Solver | Seconds | Speed against {BASELINE} | Matvecs | Worst error |\n" + "|---" * 5 + "|")
    baseline = statistics.fmean(seconds for seconds, *_ in records[BASELINE])
    results = []
    for name, rows in records.items():
        seconds, matvecs, _ = map(statistics.fmean, zip(*rows, strict=True))
        worst = max(error for *_, error in rows)
        print(
            f"| {name} | {seconds:.2f} | {baseline / seconds:.1f} | {matvecs:.0f} | {worst:.0e} |",
            flush=True,
        )
        results.append(
            {
                "problem": problem.name,
                "batches": len(problem.batches),
                "threads": torch.get_num_threads(),
                "solver": name,
                "seconds": f"{seconds:.2f}",
                "matvecs": f"{matvecs:.0f}",
                "worst_error": f"{worst:.0e}",
            }
        )
    return results


def main() -> None:
    problems = {make.__name__: make for make in PROBLEMS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=problems, default=list(problems))
    parser.add_argument(
        "--batches", type=int, nargs="+", default=[4, 1], help="to cut the measuring set into"
    )
    parser.add_argument("--measurements", type=int, default=4)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--out", type=Path, help="a folder to write eigensolvers.csv to")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    warnings.filterwarnings("ignore", "Using backward")  # PyHessian's backward(create_graph=True)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    results = []
    for batches in arguments.batches:
        for name in arguments.problems:
            results += compare(problems[name](arguments.measurements + 1, batches))
    if arguments.out:
        write_csv(arguments.out / "eigensolvers.csv", results)


if __name__ == "__main__":
    main()
