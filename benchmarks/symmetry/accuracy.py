"""The figures of docs/symmetry.md: how well the floors and the standard errors hold."""

import argparse
import statistics
from collections import defaultdict

import torch
from torch import Tensor, nn

from equidyn import FieldType, Objective, probes
from equidyn.models import GroupConv


class Pointwise(nn.Module):
    """Exactly equivariant, so whatever error is measured comes from the grid."""

    def __init__(self, invariant: bool) -> None:
        super().__init__()
        self.gain, self.invariant = nn.Parameter(torch.ones((), dtype=torch.float64)), invariant

    def forward(self, v: Tensor) -> Tensor:
        energy = (self.gain * v).square().sum(1, keepdim=True)
        return energy.mean((2, 3)) if self.invariant else v * energy.tanh()


def noise(correlation: float, size: int = 64) -> Tensor:
    """Vector fields of unit variance: white noise, blurred by a Gaussian of this width in pixels."""
    k = 2 * torch.pi * torch.fft.fftfreq(size, dtype=torch.float64)
    blur = (-(correlation**2) * (k[:, None] ** 2 + k**2) / 2).exp()
    fields = torch.fft.ifft2(torch.fft.fft2(torch.randn(8, 2, size, size, dtype=torch.float64)) * blur).real
    return fields / fields.std()


def floors() -> None:
    print("| Blur, pixels | Output | Metric | Relative error | Relative floor |\n|---|---|---|---|---|")
    for correlation in (1, 2, 4, 8):
        x = noise(correlation)
        for out_type in ("vector", "invariant"):
            objective = Objective(Pointwise(out_type == "invariant"), lambda model, x: model(x).mean(), [x])
            found = probes.RotationEquivariance("vector", out_type)(objective)
            if out_type == "vector":
                found |= probes.LieDerivative("vector", out_type, motions=["rotation"])(objective)
            for name in (f"equivariance/{name}" for name in ("rotation_error", "lie")):
                if name in found:
                    error, floor = found[f"{name}_relative"], found[f"{name}_floor_relative"]
                    print(f"| {correlation} | {out_type} | {name} | {error:.2g} | {floor:.2g} |")


def coverage(trials: int, batches: int = 8, size: int = 8) -> None:
    """How often the value on a large set lies within two standard errors of that on a small one."""
    scalar, regular = FieldType("c4", ["scalar"]), FieldType("c4", ["regular"])
    strict = nn.Sequential(GroupConv(scalar, regular), nn.Tanh(), GroupConv(regular, scalar))
    plain = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Tanh(), nn.Conv2d(2, 1, 3, padding=1))

    def measure(count: int, size: int, seed: int) -> dict[str, float | None]:
        x = list(torch.randn(count, size, 1, 8, 8) * (1 + torch.rand(count, size, 1, 1, 1)))

        def objective(model: nn.Module) -> Objective:
            return Objective(model, lambda model, x: (model(x) - x.roll(1, -1)).square().mean(), x)

        found = probes.SymmetrySplit(curvature=False, layers=False)(objective(strict))
        for probe in (probes.Equivariance, probes.NonEquivariantLoss):
            found |= probe("scalar", "scalar")(objective(plain))
        whole = Objective(plain, lambda model, x: model(x).mean(), [torch.cat(x)])
        found |= probes.RotationEquivariance("scalar", "scalar", angles=1, seed=seed)(whole)
        return found | probes.LieDerivative("scalar", "scalar", motions=["rotation"])(whole)

    hits: dict[str, list[bool]] = defaultdict(list)
    truth = measure(100, 200, seed=trials)
    for trial in range(trials):
        found = measure(batches, size, trial)
        for name, value in found.items():
            if (stderr := found.get(f"{name}_stderr")) is not None:
                hits[name].append(abs(value - truth[name]) <= 2 * stderr)
    for name, values in hits.items():
        print(f"{name}: {statistics.fmean(values):.0%} of {len(values)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    trials = parser.parse_args().trials
    torch.manual_seed(0)
    floors()
    coverage(trials)
