"""How often value +- 2 stderr holds the truth, over many measuring sets. See docs/uncertainty.md.

Each `_stderr` is checked against the truth that it claims. A value that is biased claims its own mean over
measuring sets; how often the training set's value lay within reach as well is given in brackets.
"""

import argparse
import math
import re
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss, normalize

from equidyn import FieldType, Objective, probes
from equidyn.models import GroupConv
from equidyn.probes import Metrics, Probe

EXAMPLES, RADIUS = 2**14, 0.5
BIASED = re.compile(
    r".*eig(_\d|_min)?(_held_out)?|.*(worst|adaptive|_max|_min|gradient_share|eigenvector_share)"
)
UNKNOWN = re.compile(r"sharpness/batch|hessian_batches/.*")  # means over batches, so their mean is the truth
SCALAR, REGULAR = FieldType("c4", ["scalar"]), FieldType("c4", ["regular"])


@dataclass(frozen=True)
class Problem:
    model: nn.Module
    criterion: Callable[[Tensor, Tensor], Tensor]
    inputs: Tensor
    targets: Tensor
    shape: tuple[int, int]  # of a measuring set: batches, and examples in each

    def loss(self, model: Callable[[Tensor], Tensor], batch: tuple[Tensor, Tensor]) -> Tensor:
        return self.criterion(model(batch[0]), batch[1])

    def draw(self, batches: int, size: int) -> Objective:
        chosen = torch.randperm(EXAMPLES)[: batches * size].split(size)
        examples = [(self.inputs[i], self.targets[i]) for i in chosen]
        optimizer = torch.optim.SGD(self.model.parameters())
        return Objective(self.model, self.loss, examples, population=EXAMPLES, optimizer=optimizer)

    def trained(self, steps: int) -> "Problem":
        optimizer = torch.optim.Adam(self.model.parameters(), 0.02)
        for chosen in torch.randint(EXAMPLES, (steps, 16)):
            optimizer.zero_grad()
            self.loss(self.model, (self.inputs[chosen], self.targets[chosen])).backward()
            optimizer.step()
        return self

    def loss_at(self, point: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        named = dict(self.model.named_parameters())
        parts = point.split([p.numel() for p in named.values()])
        weights = {name: part.view(p.shape) for (name, p), part in zip(named.items(), parts, strict=True)}
        return self.criterion(torch.func.functional_call(self.model, weights, inputs), targets)

    def point(self) -> Tensor:
        return nn.utils.parameters_to_vector(self.model.parameters()).detach()

    def hessian(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return torch.autograd.functional.hessian(lambda w: self.loss_at(w, inputs, targets), self.point())


def regression() -> Problem:
    """One direction carries most of the noise, and it is heavy-tailed."""
    x = torch.randn(EXAMPLES, 10)
    y = x[:, :1] + torch.randn(EXAMPLES, 1)
    x[:, 0] *= 2
    model = nn.Sequential(nn.Linear(10, 1, bias=False))
    nn.init.zeros_(next(model.parameters()))
    return Problem(model, lambda output, y: mse_loss(output, y) / 2, x, y, (16, 32))


def tanh() -> Problem:
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    x = torch.randn(EXAMPLES, 8) * 2 * 0.7 ** torch.arange(8)
    return Problem(model, mse_loss, x, x[:, :1].sin() + 0.3 * torch.randn(EXAMPLES, 1), (8, 32))


def classifier() -> Problem:
    """Trained, so that noise hides the gradient, and measured on as few examples as our runs' defaults."""
    model, x = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3)), torch.randn(EXAMPLES, 6)
    labels = (x[:, :3] + x[:, 3:] * x[:, :1] + torch.randn(EXAMPLES, 3)).argmax(1)
    return Problem(model, cross_entropy, x, labels, (4, 8)).trained(100)


def shift(strict: bool = False) -> Problem:
    layers = (GroupConv(SCALAR, REGULAR), GroupConv(REGULAR, SCALAR))
    first, second = layers if strict else (nn.Conv2d(1, 2, 3, padding=1), nn.Conv2d(2, 1, 3, padding=1))
    x = torch.randn(EXAMPLES, 1, 8, 8) * (1 + torch.rand(EXAMPLES, 1, 1, 1))
    return Problem(nn.Sequential(first, nn.Tanh(), second), mse_loss, x, x.roll(1, -1), (8, 8))


def denoising(strict: bool = False) -> Problem:
    """Smooth fields with log-normal amplitudes, and noise that is stronger on one side."""
    clean = nn.functional.avg_pool2d(torch.randn(EXAMPLES, 1, 8, 8), 3, 1)
    clean *= 3 * (0.4 * torch.randn(EXAMPLES, 1, 1, 1)).exp()
    x = clean + torch.randn_like(clean) * torch.linspace(0, 1, 6)
    return Problem(shift(strict).model, mse_loss, x, clean, (4, 8)).trained(10)


def dense_truths(problem: Problem) -> dict[str, float]:
    """The training set's values, by dense algebra that shares no code with the probes."""
    point, x, y = problem.point(), problem.inputs, problem.targets
    gradients = torch.vmap(torch.func.grad(problem.loss_at), (None, 0, 0))(point, x[:, None], y[:, None])
    mean, covariance, hessian = gradients.mean(0), gradients.T.cov(), problem.hessian(x, y)
    values: dict[str, Tensor] = {"hessian/trace": hessian.trace()}
    for prefix, metric in (("noise/", torch.eye(len(mean))), ("noise/hessian_", hessian)):
        grad_sq, trace = mean @ metric @ mean, (metric @ covariance).trace()
        values |= {f"{prefix}grad_sq": grad_sq, f"{prefix}trace": trace, f"{prefix}scale": trace / grad_sq}
    values["noise/eig_1"] = values["noise/eig_1_held_out"] = torch.linalg.eigvalsh(covariance)[-1]
    spectrum = torch.linalg.eigvalsh(hessian)
    values |= {"hessian/eig_1": spectrum[-1], "stability/eig": spectrum[-1], "hessian/eig_2": spectrum[-2]}
    return {name: value.item() for name, value in values.items()}


def worst_rise(problem: Problem) -> float:
    point, x, y = problem.point(), problem.inputs, problem.targets
    slope, rises = torch.func.grad(problem.loss_at), []
    for sign in (1, -1):
        move = sign * RADIUS * normalize(slope(point, x, y), dim=0)
        for _ in range(20):
            move = RADIUS * normalize(slope(point + move, x, y), dim=0)
            rises.append(problem.loss_at(point + move, x, y) - problem.loss_at(point, x, y))
    return max(rises).item()


Draws = dict[str, list[tuple[float, float, float | None]]]
"""For each metric: its values, their `_stderr` (infinite for a lower bound), and the truth if known."""


def over_sets(problem: Problem, chosen: Callable[[int], list[Probe]], truths: Metrics, sets: int) -> Draws:
    draws: Draws = defaultdict(list)
    for seed in range(sets):
        objective = problem.draw(*problem.shape)
        with objective.measuring():
            metrics = {name: value for probe in chosen(seed) for name, value in probe(objective).items()}
        for name, value in metrics.items():
            if value is not None and (stderr := metrics.get(f"{name}_stderr")) is not None:
                draws[name].append((value, stderr, truths.get(name)))
            elif value is not None and name.endswith("_lower_bound"):  # it stands in for the scale
                draws[scale := name.removesuffix("_lower_bound")].append((value, math.inf, truths[scale]))
    return draws


def noise(problem: Problem, sets: int) -> Draws:
    chosen: list[Probe] = [probes.GradientNoise(), probes.HessianNoise(), probes.NoiseSpectrum(k=1)]
    return over_sets(problem, lambda _: chosen, {**dense_truths(problem)}, sets)


def curvature(problem: Problem, sets: int) -> Draws:
    def chosen(seed: int) -> list[Probe]:
        return [
            probes.HessianSpectrum(k=2, seed=seed),
            probes.Stability(seed=seed),
            probes.HessianTrace(24, seed),
            probes.BatchSpectra(k=1),
            probes.BatchSharpness(),
            probes.Sharpness(directions=1, distances=[1.0], radius=RADIUS, ascent_steps=4, seed=seed),
        ]

    return over_sets(problem, chosen, {**dense_truths(problem), "sharpness/worst": worst_rise(problem)}, sets)


def random_vectors(problem: Problem, sets: int) -> Draws:
    """The errors that are about one fixed measuring set, over the seeds of the probes."""
    objective, point = problem.draw(1, 64), problem.point()
    x, y = objective.batches[0]
    spectrum = torch.linalg.eigvalsh(problem.hessian(x, y))
    losses = torch.vmap(problem.loss_at, (0, None, None))(
        point + normalize(torch.randn(2**13, len(point))), x, y
    )
    change = (losses - problem.loss_at(point, x, y)).abs().mean().item()
    draws: Draws = defaultdict(list)
    for seed in range(sets):
        with objective.measuring():
            found: dict = probes.Sharpness(distances=[1.0], ascent_steps=1, seed=seed)(objective)
            found |= probes.HessianTrace(24, seed)(objective)
            found |= probes.SpectralDensity(steps=24, points=24, seed=seed)(objective)
        draws["sharpness/random"].append(
            (found["sharpness/random"], found["sharpness/random_stderr"], change)
        )
        if stderr := found["hessian/trace_solver_stderr"]:
            draws["hessian/trace_solver"].append((found["hessian/trace"], stderr, spectrum.sum().item()))
        grid = torch.linspace(found["hessian_density/low"], found["hessian_density/high"], 24)
        kernels = torch.distributions.Normal(spectrum, found["hessian_density/width"])
        density = kernels.log_prob(grid[:, None]).exp().mean(1)
        for i in (density > 1e-3 * density.max()).nonzero()[:, 0].tolist():
            name = f"hessian_density/value_{i}"
            draws["hessian_density/value"].append((found[name], found[f"{name}_stderr"], density[i].item()))
    return draws


def against_the_whole(problem: Problem, chosen: Callable[[int], list[Probe]], size: int, sets: int) -> Draws:
    """The truth is what the probes give on the whole training set, in batches of `size`."""
    whole = problem.draw(EXAMPLES // size, size)
    truths = {name: value for probe in chosen(sets) for name, value in probe(whole).items()}
    return over_sets(problem, chosen, truths, sets)


def equivariance(problem: Problem, sets: int) -> Draws:
    def chosen(seed: int) -> list[Probe]:
        return [
            probes.Equivariance("scalar", "scalar"),
            probes.RotationEquivariance("scalar", "scalar", angles=1, seed=seed),
            probes.LieDerivative("scalar", "scalar", motions=["rotation"]),
            probes.NonEquivariantLoss("scalar", "scalar"),
        ]

    return against_the_whole(problem, chosen, 512, sets)


def shares(problem: Problem, sets: int) -> Draws:
    return against_the_whole(
        problem, lambda _: [probes.SymmetrySplit(curvature=False, layers=False)], 8, sets
    )


def split(problem: Problem, sets: int) -> Draws:
    draws = over_sets(problem, lambda seed: [probes.SymmetrySplit(k=2, layers=False, seed=seed)], {}, sets)
    return {name: rows for name, rows in draws.items() if not re.search("gradient|noise", name)}


def cell(name: str, rows: list[tuple[float, float, float | None]]) -> str:
    def covered(truth: float | None = None) -> str:
        truths = [own if truth is None else truth for _, _, own in rows]
        hits = [
            value <= true if stderr == math.inf else abs(value - true) <= 2 * stderr
            for (value, stderr, _), true in zip(rows, truths, strict=True)
            if true is not None
        ]
        return f"{statistics.fmean(hits):.0%}" if hits else ""

    if not (BIASED.fullmatch(name) or UNKNOWN.fullmatch(name)):
        return covered()
    return f"{covered(statistics.fmean(value for value, _, _ in rows))} ({covered()})".removesuffix(" ()")


def main() -> None:
    dense = {make.__name__: make for make in (regression, tanh, classifier)}
    plain: dict[str, Callable[[], Problem]] = {"shift": shift, "denoising": denoising}
    strict = {"shift": lambda: shift(True), "denoising": lambda: denoising(True)}
    checks = {
        noise: dense,
        curvature: dense,
        random_vectors: dense,
        equivariance: plain,
        shares: strict,
        split: strict,
    }
    names = [check.__name__ for check in checks]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", nargs="+", choices=names, default=names)
    parser.add_argument("--sets", type=int, default=200)
    parser.add_argument("--shape", type=int, nargs=2, help="the batches and their size, for every problem")
    arguments = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("error", UserWarning)

    for check, problems in checks.items():
        if check.__name__ not in arguments.checks:
            continue
        table: dict[str, dict[str, str]] = defaultdict(dict)
        for label, make in problems.items():
            torch.manual_seed(0)
            problem = make()
            problem = replace(problem, shape=arguments.shape or problem.shape)
            for name, rows in check(problem, arguments.sets).items():
                few = f" of {len(rows)}" if len(rows) < arguments.sets else ""
                table[name][label] = cell(name, rows) + few
        print(f"\n| Metric | {' | '.join(problems)} |\n{'|---' * (len(problems) + 1)}|")
        for name, cells in table.items():
            print(f"| `{name}` | {' | '.join(cells.get(label, '') for label in problems)} |", flush=True)


if __name__ == "__main__":
    main()
