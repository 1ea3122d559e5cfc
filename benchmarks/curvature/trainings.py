"""Training runs on which `TrackedSpectrum` is scored. Each is stored, so that solvers can replay it."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW
from torch.utils.data import default_collate

from equidyn import FieldType, Objective, probes
from equidyn.config import defaults
from equidyn.data import smoke_plumes
from equidyn.models import build_network

STEPS, INTERVAL, SEED = 2000, 50, 2
STORE = Path("build/tracking")

Batch = tuple[Tensor, Tensor]


@dataclass
class Training:
    """A model with its data and optimiser. The measuring set is a random batch of `examples`.

    Attributes:
        batch_size: None trains on the measuring set itself, by full-batch steps.
        orbit: Adds its transformed copies to each batch.
        tracked: The arguments of `TrackedSpectrum`.
    """

    model: nn.Module
    criterion: nn.Module
    data: Batch
    make_optimizer: Callable[..., torch.optim.Optimizer]
    examples: int
    batch_size: int | None
    orbit: Callable[[Batch], Batch] | None = None
    tracked: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.optimizer = self.make_optimizer(self.model.parameters())
        self.batch = self.draw(self.examples)
        self.objective = Objective(self.model, self.loss, [self.batch], optimizer=self.optimizer)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.criterion(model(batch[0]), batch[1])

    def draw(self, size: int) -> Batch:
        chosen = torch.randperm(len(self.data[0]))[:size]
        batch = self.data[0][chosen], self.data[1][chosen]
        return self.orbit(batch) if self.orbit else batch

    def train(self) -> list[dict[str, Any]]:
        """The state and the converged top eigenvalue, every `INTERVAL` steps."""
        points = []
        for step in range(1, STEPS + 1):
            batch = self.draw(self.batch_size) if self.batch_size else self.batch
            self.loss(self.model, batch).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            if step % INTERVAL == 0:
                state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
                points.append({"step": step, "top": self.solve(), **copy.deepcopy(state)})
        return points

    def solve(self) -> float:
        """A full solve from a random start, which knows nothing of the points before."""
        if self.tracked.get("preconditioned"):
            probe, name = probes.Stability(tol=1e-3), "stability/eig"
        elif coordinates := self.tracked.get("coordinates"):
            probe = probes.FilterSpectrum(k=1, tol=1e-3, scaled=coordinates == "filter_scaled")
            name = f"{coordinates}/eig_1"
        else:
            probe, name = probes.HessianSpectrum(k=1, tol=1e-3), "hessian/eig_1"
        metrics = probe(self.objective)
        assert metrics[f"{name.split('/')[0]}/converged"]
        return metrics[name]

    def restore(self, point: dict[str, Any]) -> None:
        self.model.load_state_dict(point["model"])
        self.optimizer.load_state_dict(point["optimizer"])

    def replay(self, points: list[dict[str, Any]]) -> Iterator[float]:
        """Restores each point in turn, and gives its converged top eigenvalue."""
        for point in points:
            self.restore(point)
            yield point["top"]


def stored(name: str, seed: int) -> tuple[Training, list[dict[str, Any]]]:
    """The run and its points. It is trained if `STORE` does not hold it yet."""
    torch.manual_seed(1000 * seed + list(TRAININGS).index(name))
    training, path = TRAININGS[name](), STORE / f"{name}-{seed}.pt"
    if not path.exists():
        STORE.mkdir(parents=True, exist_ok=True)
        torch.save(training.train(), path)
    return training, torch.load(path)


def smoke(level: int) -> Batch:
    """Velocities of 16x16 cells and their change to the next frame, each with a root mean square of 1."""
    now, after = default_collate(list(smoke_plumes(STORE, level=level, resolution=16).train))
    change = after[:, 0] - now
    return now / now.square().mean().sqrt(), change / change.square().mean().sqrt()


def digits(one_hot: bool = False) -> Batch:
    data = load_digits()
    images, labels = torch.tensor(data.images).float()[:, None], torch.tensor(data.target)
    return (images - images.mean()) / images.std(), torch.eye(10)[labels] if one_hot else labels


def orbits(in_type: FieldType, out_type: FieldType | None, batch: Batch) -> Batch:
    """Without an `out_type` the targets are labels."""
    elements = in_type.group.grid_elements
    inputs = [in_type.transform(batch[0], g) for g in elements]
    targets = [out_type.transform(batch[1], g) if out_type else batch[1] for g in elements]
    return torch.cat(inputs), torch.cat(targets)


def forecaster(layer: str, **model: Any) -> nn.Module:
    section = defaults("model") | {"layer": {"_target_": f"equidyn.models.{layer}"}, "match": "width"}
    return build_network(section | {"width": 12, "depth": 4} | model, FORECAST).layers


def classifier(layer: str, **model: Any) -> nn.Module:
    section = defaults("model") | {"layer": {"_target_": f"equidyn.models.{layer}"}, "match": "width"}
    return build_network(section | {"width": 16, "depth": 3} | model, CLASSIFY)


def mlp(activation: type[nn.Module]) -> nn.Module:
    hidden = [nn.Linear(64, 64), activation(), nn.Linear(64, 64), activation()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, 10))


class Logits(nn.Module):
    """A model of the transformers library, with the classes on the second axis of its output."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).logits.movedim(-1, 1)


def gpt2() -> Training:
    """It predicts the middle four rows of a digit, pixel by pixel."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 17, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}
    dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0, attn_implementation="eager")
    pixels = torch.tensor(load_digits().data).long()
    data = pixels[:, 15:47], pixels[:, 16:48]
    return Training(Logits(GPT2LMHeadModel(config)), CROSS_ENTROPY, data, partial(AdamW, lr=1e-3), 8, 8)


def resnet() -> Training:
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"num_channels": 1, "embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    model = ResNetForImageClassification(ResNetConfig(**sizes, layer_type="basic", num_labels=10))
    images, labels = digits()
    data = nn.functional.interpolate(images, scale_factor=2, mode="bilinear"), labels
    optimizer = partial(SGD, lr=0.02, momentum=0.9, weight_decay=5e-4)
    return Training(Logits(model), CROSS_ENTROPY, data, optimizer, 32, 32)


def vit() -> Training:
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    images = {"image_size": 8, "patch_size": 4, "num_channels": 1, "num_labels": 10}
    model = ViTForImageClassification(ViTConfig(**sizes, **images, attn_implementation="eager"))
    return Training(Logits(model), CROSS_ENTROPY, digits(), partial(AdamW, lr=1e-3), 32, 32)


FORECAST = {"name": "forecast", "inputs": ["vector"]}
CLASSIFY = {"name": "classify", "inputs": ["scalar"], "classes": 10}
MSE, CROSS_ENTROPY = nn.MSELoss(), nn.CrossEntropyLoss()
C4_ORBITS = partial(orbits, FieldType("c4", ["vector"]), FieldType("c4", ["vector"]))
C4_LABELLED_ORBITS = partial(orbits, FieldType("c4", ["scalar"]), None)
D4_LABELLED_ORBITS = partial(orbits, FieldType("d4", ["scalar"]), None)
ADAM, MOMENTUM = partial(Adam, lr=2e-3), partial(SGD, momentum=0.9)
PRECONDITIONED = {"preconditioned": True}

TRAININGS: dict[str, Callable[[], Training]] = {
    "cnn": lambda: Training(forecaster("PlainConv"), MSE, smoke(5), ADAM, 8, 8),
    "group": lambda: Training(forecaster("GroupConv", activation="gelu"), MSE, smoke(5), ADAM, 8, 8),
    "orbits-cnn": lambda: Training(
        forecaster("PlainConv", init="equivariant"),
        MSE,
        smoke(5),
        partial(MOMENTUM, lr=5e-3),
        2,
        2,
        C4_ORBITS,
    ),
    "orbits-c4-filter": lambda: Training(
        forecaster("GroupConv"), MSE, smoke(2), ADAM, 2, 2, C4_ORBITS, {"coordinates": "filter"}
    ),
    "orbits-d4-filter": lambda: Training(
        classifier("GroupConv", group="d4"),
        *(CROSS_ENTROPY, digits(), partial(Adam, lr=5e-3), 4, 4, D4_LABELLED_ORBITS),
        tracked={"coordinates": "filter_scaled"},
    ),
    "batch-norm": lambda: Training(
        classifier("PlainConv", norm="batch"), CROSS_ENTROPY, digits(), partial(MOMENTUM, lr=0.05), 32, 32
    ),
    "relu": lambda: Training(mlp(nn.ReLU), CROSS_ENTROPY, digits(), partial(Adam, lr=3e-4), 128, 32),
    "relu-batch-norm": lambda: Training(
        forecaster("PlainConv", activation="relu", norm="batch"), MSE, smoke(2), ADAM, 8, 8
    ),
    "edge-mlp": lambda: Training(mlp(nn.Tanh), MSE, digits(one_hot=True), partial(SGD, lr=1.7), 400, None),
    "edge-cnn": lambda: Training(forecaster("PlainConv"), MSE, smoke(2), partial(SGD, lr=0.05), 8, None),
    "adam-relaxed": lambda: Training(
        forecaster("RelaxedGroupConv"), MSE, smoke(5), ADAM, 8, 8, tracked=PRECONDITIONED
    ),
    "adam-edge": lambda: Training(
        mlp(nn.Tanh), MSE, digits(one_hot=True), ADAM, 512, None, tracked=PRECONDITIONED
    ),
    "gpt2": gpt2,
    "resnet": resnet,
    "vit": vit,
    "orbits-digits": lambda: Training(
        classifier("PlainConv", init="equivariant", activation="gelu"),
        *(CROSS_ENTROPY, digits(), partial(MOMENTUM, lr=0.01), 8, 8, C4_LABELLED_ORBITS),
    ),
    "edge-momentum": lambda: Training(
        mlp(nn.GELU), MSE, digits(one_hot=True), partial(SGD, lr=2.0, momentum=0.5), 512, None
    ),
}
