"""`model.winograd` beside torch's convolution, in the forecasting CNN on four fields of 64x64 cells.

The two alternate, and each keeps its fastest time, in CPU seconds. Errors are against float64.
"""

import copy
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from equidyn.config.compose import resolve_config
from equidyn.models import build_network


def network(width: int, winograd: bool) -> nn.Module:
    config = resolve_config(
        ["experiment=smoke", "model=cnn", f"model.width={width}", f"model.winograd={winograd}"]
    )
    torch.manual_seed(0)
    return build_network(config["model"], config["task"]).layers


def passes(model: nn.Module, x: Tensor) -> list[Callable[[], tuple[Tensor, ...]]]:
    """A gradient, and a Hessian-vector product on a graph that is kept."""
    weights = list(model.parameters())

    def gradient(create_graph: bool = False) -> tuple[Tensor, ...]:
        return torch.autograd.grad((model(x) - x).square().mean(), weights, create_graph=create_graph)

    graph, vector = gradient(create_graph=True), [weight.detach().roll(1) for weight in weights]
    return [gradient, lambda: torch.autograd.grad(graph, weights, vector, retain_graph=True)]


def seconds(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def error(found: tuple[Tensor, ...], exact: tuple[Tensor, ...]) -> float:
    ours, theirs = (torch.cat([part.flatten() for part in parts]) for parts in (found, exact))
    return float((ours - theirs).norm() / theirs.norm())


def compare(width: int) -> None:
    models, x = [network(width, winograd) for winograd in (False, True)], torch.randn(4, 2, 64, 64)
    both, cells = [passes(model, x) for model in models], []
    for pair in zip(*both, strict=True):
        direct, ours = map(min, zip(*([seconds(one) for one in pair] for _ in range(5)), strict=True))
        cells += [f"{1e3 * ours:.0f}", f"{ours / direct:.2f}"]
    exact = passes(copy.deepcopy(models[0]).double(), x.double())[1]()
    cells += [f"{error(product(), exact):.0e}" for _, product in reversed(both)]
    print(f"| {width} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Width | Gradient, ms | Over torch | Product, ms | Over torch | Product's error | torch's |")
    print("|---" * 7 + "|")
    for width in (16, 32, 64, 128):
        compare(width)
