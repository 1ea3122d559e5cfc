"""Scores `TrackedSpectrum`, without its audits, against converged solves. For docs/probe-performance.md."""

import argparse
import copy
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from result_files import write_csv
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor
from trainings import SEED, TRAININGS, Training, stored

from equidyn import probes

WITHIN = 0.005
NEAR_THE_EDGE = (0.9, 1.2)


def arpack_top(training: Training) -> float:
    """The tracked matrix's top eigenvalue in float64, with none of equidyn's products or solvers."""
    model = copy.deepcopy(training.model).double()
    leaves = list(model.parameters())
    scales: list[Tensor] = [torch.ones_like(leaf) for leaf in leaves]
    if coordinates := training.tracked.get("coordinates"):
        layers = [layer for layer in model.modules() if hasattr(layer, "dense_filter")]
        leaves = [layer.dense_filter().detach().requires_grad_() for layer in layers]
        for layer, leaf in zip(layers, leaves, strict=True):
            layer.dense_filter = leaf.clone
        units = [leaf.norm().item() if coordinates == "filter_scaled" else 1 for leaf in leaves]
        scales = [torch.full_like(leaf, unit) for leaf, unit in zip(leaves, units, strict=True)]
    elif training.tracked.get("preconditioned"):
        scales = [adam_divisor(training.optimizer, p).rsqrt() for p in training.model.parameters()]

    def flat(parts: Any) -> Tensor:
        return torch.cat([part.flatten() for part in parts])

    batch = tuple(part.double() if part.is_floating_point() else part for part in training.batch)
    gradient = flat(torch.autograd.grad(training.loss(model, batch), leaves, create_graph=True))
    scale = flat(scales)

    def times(vector: np.ndarray) -> np.ndarray:
        product = torch.autograd.grad(gradient, leaves, scale * torch.tensor(vector), retain_graph=True)
        return (scale * flat(product)).numpy()

    operator = LinearOperator((len(scale), len(scale)), times, dtype=np.float64)
    return eigsh(operator, 1, which="LA", tol=1e-5, rng=0)[0].item()


def adam_divisor(optimizer: torch.optim.Optimizer, parameter: Tensor) -> Tensor:
    state = optimizer.state[parameter]
    first, second = (1 - beta ** int(state["step"]) for beta in optimizer.defaults["betas"])
    return first * ((state["exp_avg_sq"].double() / second).sqrt() + optimizer.defaults["eps"])


def regime(training: Training, points: list[dict[str, Any]]) -> str:
    """Evidence that a run is of the kind that its name says."""
    if training.orbit:
        probe = probes.IrrepSpectrum(bottom=False, layers=False)
        couplings = [probe(training.objective)["irreps/coupling"] for _ in training.replay(points[::13])]
        return "coupling at four steps: " + " ".join(f"{coupling:.0e}" for coupling in couplings)
    if training.batch_size is None:
        threshold = probes.Stability()(training.objective)["stability/threshold"]
        ratios = np.array([point["top"] for point in points]) / threshold
        near = np.mean((NEAR_THE_EDGE[0] < ratios) & (ratios < NEAR_THE_EDGE[1]))
        return f"median stability ratio {np.median(ratios):.2f}; {near:.0%} near the edge"
    return ""


def summary(errors: np.ndarray, matvecs: np.ndarray) -> dict[str, str]:
    return {
        "points": str(len(errors)),
        "within_0.5%": f"{np.mean(errors <= WITHIN):.1%}",
        "95th_percentile": f"{np.quantile(errors, 0.95):.2%}",
        "worst": f"{errors.max():.2%}",
        "products": f"{matvecs.mean():.1f}",
    }


def scores(errors: np.ndarray, matvecs: np.ndarray) -> dict[str, str]:
    fell_back = matvecs > probes.TrackedSpectrum().max_matvecs
    return summary(errors, matvecs) | {"full_solves": str(fell_back.sum())}


def track(training: Training, points: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """Each point's relative error and products. The first is left out, since it is a full solve."""
    probe = probes.TrackedSpectrum(audits=False, **training.tracked)
    value, _, _, matvecs, *_ = probe.null_metrics
    measured = [(probe(training.objective), top) for top in training.replay(points)][1:]
    return np.array([(abs(metrics[value] / top - 1), metrics[matvecs]) for metrics, top in measured]).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=TRAININGS, default=list(TRAININGS))
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--out", type=Path, help="a folder to write tracking_accuracy.csv to")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*kink")
    rows, curves = [], []
    for name in arguments.runs:
        training, points = stored(name, arguments.seed)
        errors, matvecs = track(training, points)
        worst = points[1 + errors.argmax()]
        training.restore(worst)
        row = {"run": name, "parameters": len(training.objective.point()), **scores(errors, matvecs)}
        row["reference_against_arpack"] = f"{abs(worst['top'] / arpack_top(training) - 1):.0e}"
        rows.append(row | {"regime": regime(training, points)})
        curves.append((errors, matvecs))
        print(*rows[-1].values(), sep=" | ", flush=True)
    rows.append({"run": "all", **scores(*np.concatenate(curves, axis=1))})
    print(*rows[-1].values(), sep=" | ")
    if arguments.out:
        write_csv(arguments.out / "tracking_accuracy.csv", rows)


if __name__ == "__main__":
    main()
