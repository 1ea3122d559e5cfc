"""Counts the wrong sets that the eigensolver calls converged, over many starts on hard spectra."""

import argparse
import statistics

import torch
from diagonal import Diagonal

from equidyn import top_eigenpairs

K, N = 5, 5000
TOPS = {
    "simple": [10, 8, 6.5, 5, 4, 3.2, 2.5],
    "fifth 2% above sixth": [10, 8, 6, 5, 4, 3.92, 3.5],
    "cluster, 0.3% apart": [10, 9.97, 9.94, 9.91, 9.88, 9.85, 9.82, 5],
    "triple": [10, 10, 10, 7, 5, 3, 2],
    "pairs, one cut by k": [10, 10, 7, 7, 5, 5, 4.8, 4.8],
    "triple just above a pair": [10, 8, 5.1, 5.1, 5.1, 5, 5, 4],
    "eightfold": [10] * 8 + [9, 8],
}


def spectrum(top: list[float]) -> torch.Tensor:
    """Outliers above a bulk that decays to zero from both sides, as a Hessian's does."""
    decay = 1 / torch.arange(1, (N - len(top)) // 2 + 1)
    return torch.cat([torch.tensor(top, dtype=torch.float32), 1.8 * decay, -0.5 * decay])


def start(kind: str, values: torch.Tensor, seed: int) -> torch.Tensor | None:
    if kind == "cold":
        return None
    generator = torch.Generator().manual_seed(seed)
    if kind == "warm":
        noise = torch.randn(len(values), K, generator=generator) * 0.1 / N**0.5
        return (torch.eye(len(values), K) + noise).sum(1)
    # Exact eigenvectors from before a crossing: one of the top k then lay in the bulk.
    before = values.clone()
    before[seed % K] = 0
    return top_eigenpairs(Diagonal(before), K, seed=seed).vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=100)
    parser.add_argument("--spectra", type=int, nargs="+", default=range(len(TOPS)))
    arguments = parser.parse_args()
    print("| Spectrum | Start | Converged | Off by over 1e-3 | Worst error | Matvecs |\n" + "|---" * 6 + "|")
    for name, top in [list(TOPS.items())[i] for i in arguments.spectra]:
        values = spectrum(top)
        for kind in ("cold", "warm", "stale"):
            results = [
                top_eigenpairs(Diagonal(values), K, seed=seed, start=start(kind, values, seed))
                for seed in range(arguments.starts)
            ]
            errors = [(r.values / values[:K] - 1).abs().max().item() for r in results if r.converged]
            wrong, matvecs = sum(e > 1e-3 for e in errors), statistics.fmean(r.matvecs for r in results)
            worst = max(errors, default=0)
            print(f"| {name} | {kind} | {len(errors)} | {wrong} | {worst:.0e} | {matvecs:.0f} |", flush=True)


if __name__ == "__main__":
    main()
