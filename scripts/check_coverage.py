"""How often two standard errors cover the truth, over many measuring sets of a linear regression.

At zero weights an example (x, y) has the gradient -y x and the Hessian x x^T, so every true value is a
few lines of dense float64 algebra on the training set.
"""

import argparse

import torch
from torch import Tensor, nn

import equidyn
from equidyn import probes

RADIUS = 0.5
PROBES: dict[str, probes.Probe] = {
    "GradientNoise": probes.GradientNoise(),
    "HessianNoise": probes.HessianNoise(),
    "NoiseSpectrum": probes.NoiseSpectrum(k=1),
    "BatchSharpness": probes.BatchSharpness(),
    "Stability": probes.Stability(),
    "Sharpness": probes.Sharpness(directions=1, distances=[1.0], radius=RADIUS, ascent_steps=2),
}


def true_values(x: Tensor, y: Tensor, batch_size: int) -> dict[str, float]:
    gradients, hessian = -y[:, None] * x, x.T @ x / len(x)
    mean, covariance = gradients.mean(0), gradients.T.cov()
    values: dict[str, Tensor] = {}
    for prefix, metric in (("noise/", torch.eye(len(mean)).to(x)), ("noise/hessian_", hessian)):
        grad_sq, trace = mean @ metric @ mean, (metric @ covariance).trace()
        values |= {f"{prefix}grad_sq": grad_sq, f"{prefix}trace": trace, f"{prefix}scale": trace / grad_sq}
    values["noise/eig_1"] = values["noise/eig_1_held_out"] = torch.linalg.eigvalsh(covariance)[-1]
    values["stability/eig"] = torch.linalg.eigvalsh(hessian)[-1]

    batches = torch.cat([torch.randperm(len(x)).view(-1, batch_size) for _ in range(2**20 // len(x))])
    directions = nn.functional.normalize(gradients[batches].mean(1), dim=1)
    values["sharpness/batch"] = (x[batches] @ directions[..., None]).square().mean()
    move = mean
    for _ in range(100):
        move = RADIUS * nn.functional.normalize(mean + hessian @ move, dim=0)
    values["sharpness/worst"] = mean @ move + move @ hessian @ move / 2
    return {name: value.item() for name, value in values.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--probes", nargs="+", choices=PROBES, default=list(PROBES))
    parser.add_argument("--sets", type=int, default=300)
    parser.add_argument("--batches", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=32, help="a power of 2")
    parser.add_argument("--population", type=int, default=2**16, help="a power of 2")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    x = torch.randn(arguments.population, 10, dtype=torch.float64)
    y = x[:, 0] + torch.randn_like(x[:, 0])
    x[:, 0] *= 2
    truth = true_values(x, y, arguments.batch_size)
    model = nn.ParameterList([torch.zeros_like(x[0])])
    found: dict[str, list[tuple[float, float]]] = {}
    for _ in range(arguments.sets):
        drawn = torch.randperm(len(x)).view(-1, arguments.batch_size)[: arguments.batches]
        objective = equidyn.Objective(
            model,
            lambda model, batch: (batch[0] @ model[0] - batch[1]).square().mean() / 2,
            [(x[indices], y[indices]) for indices in drawn],
            population=len(x),
            optimizer=torch.optim.SGD(model.parameters()),
        )
        for probe in arguments.probes:
            metrics = PROBES[probe](objective)
            for name, true in truth.items():
                value, stderr = metrics.get(name), metrics.get(f"{name}_stderr")
                if value is not None and stderr is not None:
                    found.setdefault(name, []).append((value / true, stderr / true))
    for name, pairs in found.items():
        ratios, errors = torch.tensor(pairs).T
        covered = ((ratios - 1).abs() <= 2 * errors).float().mean()
        print(
            f"{name:24} mean / truth {ratios.mean():.2f}, stated / real scatter "
            f"{errors.square().mean().sqrt() / ratios.std():.2f}, covered {covered:.0%} of {len(pairs)}"
        )


if __name__ == "__main__":
    main()
