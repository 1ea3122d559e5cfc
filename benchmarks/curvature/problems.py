"""Three networks, each with a measuring set and the weights of a training run, every 50 Adam steps."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from equidyn import FieldType, Objective
from equidyn.models import GroupConv

INTERVAL = 50


@dataclass(frozen=True)
class Problem:
    name: str
    criterion: nn.Module
    batches: list[tuple[Tensor, Tensor]]
    snapshots: list[nn.Module]

    def loss(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self.criterion(model(batch[0]), batch[1])

    def objective(self, model: nn.Module) -> Objective:
        return Objective(model, self.loss, self.batches)


def mlp(count: int, batches: int) -> Problem:
    torch.manual_seed(0)
    layers = [nn.Flatten(), nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 10)]
    return _classifier("MLP", nn.Sequential(*layers), 512, count, batches)


def cnn(count: int, batches: int) -> Problem:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()),
        *(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(512, 10)),
    )
    return _classifier("CNN", model, 128, count, batches)


def equivariant(count: int, batches: int) -> Problem:
    """A C4 network learns a step of Burgers' equation. It is measured as a plain CNN, on whole orbits."""
    torch.manual_seed(0)
    vector, hidden = FieldType("c4", ["vector"]), FieldType("c4", ["regular"] * 4)
    layers = [GroupConv(vector, hidden), GroupConv(hidden, hidden), GroupConv(hidden, vector)]
    model = nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2])
    flow = 4 * nn.functional.avg_pool2d(torch.randn(512, 2, 16, 16), 5, stride=1)
    along_y, along_x = torch.gradient(flow, dim=(2, 3))
    after = flow - (flow[:, :1] * along_x + flow[:, 1:] * along_y) / 2

    def dense(model: nn.Module) -> nn.Module:
        plain = copy.deepcopy(model)
        for i in (0, 2, 4):
            weight, bias = model[i].dense_filter().detach(), model[i].dense_bias()
            plain[i] = nn.Conv2d(weight.shape[1], len(weight), 3, padding=1)
            plain[i].weight.data.copy_(weight)
            plain[i].bias.data.copy_(0 if bias is None else bias.detach())
        return plain

    orbits = [torch.cat([vector.transform(part[:8], g) for g in range(4)]) for part in (flow, after)]
    snapshots = _train(model, nn.MSELoss(), flow, after, count, dense)
    return Problem("C4", nn.MSELoss(), _cut(*orbits, batches), snapshots)


def _classifier(name: str, model: nn.Module, examples: int, count: int, batches: int) -> Problem:
    digits = load_digits()
    images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    snapshots = _train(model, nn.CrossEntropyLoss(), images, labels, count, copy.deepcopy)
    return Problem(
        name, nn.CrossEntropyLoss(), _cut(images[:examples], labels[:examples], batches), snapshots
    )


def _cut(inputs: Tensor, targets: Tensor, batches: int) -> list[tuple[Tensor, Tensor]]:
    return list(zip(inputs.chunk(batches), targets.chunk(batches), strict=True))


def _train(
    model: nn.Module,
    criterion: nn.Module,
    inputs: Tensor,
    targets: Tensor,
    count: int,
    snapshot: Callable[[nn.Module], nn.Module],
) -> list[nn.Module]:
    optimizer, snapshots = torch.optim.Adam(model.parameters(), lr=1e-3), []
    for _ in range(count):
        for _ in range(INTERVAL):
            chosen = torch.randint(len(inputs), (32,))
            optimizer.zero_grad()
            criterion(model(inputs[chosen]), targets[chosen]).backward()
            optimizer.step()
        optimizer.zero_grad()
        snapshots.append(snapshot(model))
    return snapshots


PROBLEMS = (mlp, cnn, equivariant)
