"""The equivariance error of networks under the elements of a group that leave the grid.

Inputs are sums of plane waves, which rotate in closed form, and outputs are compared at the centre. So
nothing is interpolated, and the whole error is the network's. It is the root mean square over 3 random
networks of 3 layers, over that of their outputs.
"""

import math

import torch
import yaml
from torch import Tensor

from equidyn.config import defaults
from equidyn.config.compose import config_dir
from equidyn.models import Network, build_network
from equidyn.symmetry import Group, named_group, positions

WAVELENGTHS = (4, 8, 16)
CASES = {  # by the group that is measured: models, each with its own group
    "c8": [("cnn", "c4"), ("group", "c4"), ("group", "c8"), ("steerable", "c8")],
    "c16": [("group", "c4"), ("group", "c16"), ("steerable", "c16")],
    "icosahedral": [
        ("cnn", "octahedral"),
        ("group", "octahedral"),
        ("group", "icosahedral"),
        ("steerable", "icosahedral"),
    ],
}


def network(name: str, group: Group) -> Network:
    own = yaml.safe_load((config_dir() / f"model/{name}.yaml").read_text("utf-8"))
    width = 32 if group.dim == 2 else len(group)
    model = {"group": group.name, "match": "width", "width": width, "depth": 3, "norm": "none"}
    task = {"name": "forecast", "inputs": ["vector"], "dimensions": group.dim}
    return build_network(defaults("model") | own | model, task)


def squares(model: Network, group: Group, wavelength: float) -> Tensor:
    """The mean squared error, and the mean squared output."""
    dim, examples, waves = group.dim, 16, 8
    points = positions(torch.empty(0, 0, *[7] * dim)).float()  # all that the centre sees
    directions = torch.nn.functional.normalize(torch.randn(examples, waves, dim), dim=-1)
    amplitudes = torch.randn(examples, waves, dim) * (2 / waves) ** 0.5
    phases = math.tau * torch.rand(examples, waves)

    def turned_back(g: int) -> Tensor:
        matrix = group.matrix(g).float()
        angles = torch.einsum("...i,nwi->...nw", points @ matrix, math.tau / wavelength * directions) + phases
        x = torch.einsum("...nw,nwc->nc...", angles.cos(), amplitudes @ matrix.T)
        return model.layers(x)[:, :, *[3] * dim] @ matrix

    y, elements = turned_back(0), [g for g in range(len(group)) if g not in group.grid_elements]
    errors = torch.stack([turned_back(g) - y for g in elements[:: 1 if dim == 2 else 7]])
    return torch.stack([errors.square().mean(), y.square().mean()])


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    print("| Measured under | Model |", " | ".join(f"{n} pixels" for n in WAVELENGTHS), "|")
    print("|---" * (2 + len(WAVELENGTHS)) + "|")
    for measured, models in CASES.items():
        for name, own in models:
            torch.manual_seed(0)
            networks = [network(name, named_group(own)) for _ in range(3)]
            sums = [sum(squares(one, named_group(measured), n) for one in networks) for n in WAVELENGTHS]
            errors = " | ".join(f"{(error / norm).sqrt():.2g}" for error, norm in sums)
            print(f"| `{measured}` | `{name}`, `{own}` | {errors} |", flush=True)
