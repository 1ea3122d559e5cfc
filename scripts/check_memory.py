"""The resident size of a process that measures again and again, or with ever more batches. Linux only."""

import argparse
import re
from pathlib import Path

import torch
from torch import nn

import equidyn
from equidyn import probes


def resident(field: str) -> str:
    kilobytes = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    return f"{int(kilobytes) / 1024:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[4])
    parser.add_argument("--measurements", type=int, default=200, help="for each number of batches")
    parser.add_argument("--cache-mib", type=int, default=32)
    arguments = parser.parse_args()

    model = nn.Sequential(nn.Linear(8, 4096), nn.Tanh(), nn.Linear(4096, 1))  # a batch's graph takes 2 MiB
    chosen: list[probes.Probe] = [
        probes.HessianSpectrum(k=1, max_matvecs=3),
        probes.HessianSpectrum(k=1, max_matvecs=3, matrix="gauss_newton"),
        probes.GradientNoise(),
        probes.HessianNoise(groups=4),
        probes.NoiseSpectrum(),
    ]
    for batches in arguments.batches:
        objective = equidyn.Objective(
            model,
            lambda model, x: model(x).square().mean(),
            list(torch.randn(batches, 64, 8)),
            cache_bytes=arguments.cache_mib * 2**20,
        )
        for done in range(1, arguments.measurements + 1):
            chosen[done % len(chosen)](objective)
            if done % 50 == 0 or done == arguments.measurements:
                print(
                    f"{batches} batches, {done} measurements: {resident('VmRSS')}, peak {resident('VmHWM')}"
                )


if __name__ == "__main__":
    main()
