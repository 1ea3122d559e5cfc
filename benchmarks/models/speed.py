"""A group convolution's training step, beside torch's plain one of the same width and escnn's.

A step is the forward pass, the gradients of the input and the weights, and Adam. The layers alternate, all
on one input, and each keeps its fastest time, in CPU seconds. 3D inputs are channels-last, which suits all.
"""

import argparse
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from equidyn import FieldType
from equidyn.models import GroupConv
from equidyn.models._group import Separable
from equidyn.models._steerable import _SPACES, _using_escnn
from equidyn.symmetry import in_form_for, plain_tensor

CASES = [  # group, fields, batch, size
    ("c4", 4, 2, 16),
    ("c4", 4, 8, 24),
    ("c4", 8, 8, 32),
    ("c4", 32, 8, 64),
    ("d4", 8, 8, 32),
    ("c8", 8, 8, 32),
    ("c16", 4, 8, 32),
    ("octahedral", 2, 4, 16),
    ("full_octahedral", 1, 4, 16),
    ("icosahedral", 1, 4, 16),
]


def escnn_layer(fields: FieldType) -> nn.Module:
    with _using_escnn() as escnn:
        name = fields.group.name
        space = escnn.gspaces.fullOctaOnR3() if name == "full_octahedral" else _SPACES[name](escnn.gspaces)
        own = escnn.nn.FieldType(space, [space.regular_repr] * len(fields.fields))
        kind = escnn.nn.R2Conv if fields.group.dim == 2 else escnn.nn.R3Conv
        layer = kind(own, own, 3, padding=1, initialize=False)
        layer.weights.normal_(std=0.1)
    return layer


def stepper(layer: nn.Module, x: Tensor) -> Callable[[], float]:
    optimizer, gradient = torch.optim.Adam(layer.parameters()), torch.randn_like(x)

    def step() -> float:
        start = time.process_time()
        optimizer.zero_grad()
        plain_tensor(layer(in_form_for(layer, x.detach().requires_grad_()))).backward(gradient)
        optimizer.step()
        return time.process_time() - start

    return step


def compare(group: str, count: int, batch: int, size: int, seconds: float) -> None:
    fields = FieldType(group, ["regular"] * count)
    dim, width = fields.group.dim, fields.size
    x = torch.randn(batch, width, *[size] * dim)
    layers = {"plain": (nn.Conv2d if dim == 2 else nn.Conv3d)(width, width, 3, padding=1)}
    layers |= {"escnn": escnn_layer(fields), "dense": GroupConv(fields, fields)}
    if dim == 3:
        x = x.contiguous(memory_format=torch.channels_last_3d)
        layers["separable"] = Separable(GroupConv, fields, fields, 3)
    steps = {name: stepper(layer, x) for name, layer in layers.items()}
    best, rounds, end = dict.fromkeys(steps, math.inf), 0, time.process_time() + seconds
    while (rounds := rounds + 1) <= 5 or time.process_time() < end:
        best = {name: min(best[name], step()) for name, step in steps.items()}
    for name in list(layers)[2:]:
        ratios = " | ".join(f"{best[name] / best[peer]:.2f}" for peer in ("plain", "escnn"))
        shape = " x ".join(map(str, x.shape))
        print(f"| `{group}`, {name} | {shape} | {1e3 * best[name]:.3g} | {ratios} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help="by default all; escnn takes minutes to build the 3D ones")
    parser.add_argument("--seconds", type=float, default=5, help="of timing, for each case")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| Layer | Input | Step, ms | Over plain | Over escnn |\n|---|---|---|---|---|")
    for case in CASES:
        if not arguments.groups or case[0] in arguments.groups:
            compare(*case, arguments.seconds)
