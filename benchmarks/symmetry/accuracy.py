"""The figures of docs/symmetry.md: how well the floors hold."""

import torch
from torch import Tensor, nn

from equidyn import Objective, probes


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


if __name__ == "__main__":
    torch.manual_seed(0)
    floors()
