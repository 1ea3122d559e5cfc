"""How often the truth lies within one and two stated standard errors, against dense float64 Hessians."""

import argparse
from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from equidyn import Objective, probes

POPULATION = 20_000


def mse(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return (model(batch[0]) - batch[1]).square().mean()


def dense_hessian(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    parameters = list(model.parameters())
    gradient = parameters_to_vector(torch.autograd.grad(mse(model, batch), parameters, create_graph=True))
    rows = (torch.autograd.grad(entry, parameters, retain_graph=True) for entry in gradient)
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first draw")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    inputs = torch.randn(POPULATION, 8) * 2 * 0.7 ** torch.arange(8)
    targets = inputs[:, :1].sin() + 0.3 * torch.randn(POPULATION, 1)
    hessian = dense_hessian(model, (inputs, targets))
    values = torch.linalg.eigvalsh(hessian).flip(0)
    whole = {"hessian/trace": hessian.trace(), "hessian/0/trace": hessian.diag()[:144].sum()}
    whole |= {f"hessian/eig_{i + 1}": values[i] for i in range(3)}
    fixed = inputs[:64], targets[:64]
    fixed_trace = dense_hessian(model, fixed).trace()

    scores = defaultdict(list)
    for seed in range(arguments.first, arguments.first + arguments.draws):
        chosen = torch.randint(POPULATION, (8, 32), generator=torch.Generator().manual_seed(seed))
        objective = Objective(model, mse, [(inputs[batch], targets[batch]) for batch in chosen])
        trace = probes.HessianTrace(seed=seed, layers=True)
        metrics = probes.HessianSpectrum(k=3, seed=seed)(objective) | trace(objective)
        for name, truth in whole.items():
            scores[f"`{name}`, 8 batches of 32"].append((metrics[name] - truth) / metrics[f"{name}_stderr"])
        metrics = trace(Objective(model, mse, [fixed]))
        error = metrics["hessian/trace"] - fixed_trace
        scores["`hessian/trace`, one fixed batch"].append(error / metrics["hessian/trace_stderr"])

    print("| Estimate | Within 1 | Within 2 | Mean error, in standard errors |\n" + "|---" * 4 + "|")
    for name, rows in scores.items():
        score = torch.stack(rows)
        one, two = ((score.abs() < width).double().mean() for width in (1, 2))
        print(f"| {name} | {one:.1%} | {two:.1%} | {score.mean():.2f} |")


if __name__ == "__main__":
    main()
