"""The eigensolver's peak memory at 100 million dimensions. It needs 11 GB, and Linux."""

import argparse
import resource
import time

import torch
from diagonal import Diagonal

from equidyn import top_eigenpairs


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dimension", type=int, default=10**8)
    values = torch.empty(parser.parse_args().dimension).uniform_(-0.01, 0.01)
    values[:12] = torch.tensor([10, 10, 7, 5, 4, 3, 2, 1.5, 1, 0.7, 0.5, -1])
    before, began = peak_bytes(), time.perf_counter()
    top = top_eigenpairs(Diagonal(values), 5)
    seconds, taken = time.perf_counter() - began, peak_bytes() - before
    error = (top.values / values[:5] - 1).abs().max()
    print(f"converged {top.converged}, error {error:.0e}, {top.matvecs} matvecs, {seconds:.0f} s")
    print(f"peak {taken / 1e9:.1f} GB, or {taken / values.nbytes:.1f} vectors")


if __name__ == "__main__":
    main()
