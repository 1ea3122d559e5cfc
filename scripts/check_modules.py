"""Check Hessian-vector products on torch's own samples of its modules. Needs the package expecttest.

For each sample, in train and in eval mode, u^T H v is compared with a mixed second difference of the loss in
float64, which uses no autograd. The sample's inputs count as parameters, so modules without weights are
covered too. Each sample must be right or refused; the exit status is 1 if one is wrong.
"""

import argparse
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import equidyn

TOLERANCE = 1e-4
# A second difference has rounding of 1e-16 / step^2. A long step may cross a kink, so two must agree.
STEPS = (1e-2, 1e-3, 1e-4, 3e-5, 1e-5, 3e-6)


class Sample(nn.Module):
    """A module with those of its inputs that torch differentiates by as parameters."""

    def __init__(self, module: nn.Module, inputs: Any) -> None:
        super().__init__()
        self.module = module
        self.leaves, self.structure = tree_flatten((inputs.args, inputs.kwargs))
        self.places = [i for i, leaf in enumerate(self.leaves) if getattr(leaf, "requires_grad", False)]
        self.inputs = nn.ParameterList(self.leaves[i].detach().clone() for i in self.places)
        self.leaves = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]

    def forward(self) -> Tensor:
        leaves = list(self.leaves)
        for place, parameter in zip(self.places, self.inputs, strict=True):
            leaves[place] = parameter.clone()
        args, kwargs = tree_unflatten(leaves, self.structure)
        torch.manual_seed(0)  # the same dropout masks in the objective and in its oracle
        outputs = [y for y in tree_leaves(self.module(*args, **kwargs)) if isinstance(y, Tensor)]
        flat = torch.cat([y.flatten() for y in outputs if y.is_floating_point()])
        return (flat + torch.arange(len(flat))).sin().sum()


def samples(names: list[str] | None) -> Iterator[tuple[str, Sample, str]]:
    for info in module_db:
        if (names and info.name not in names) or torch.float64 not in info.dtypes:
            continue
        for mode in ("train", "eval"):
            torch.manual_seed(0)
            options = {"device": "cpu", "dtype": torch.float64, "requires_grad": True}
            for entry in info.module_inputs_func(info, **options, training=mode == "train"):
                if entry.forward_input is None:
                    continue
                made = entry.constructor_input
                module = info.module_cls(*made.args, **made.kwargs).double().train(mode == "train")
                sample = Sample(module, entry.forward_input).train(mode == "train")
                with torch.no_grad():
                    sample()  # gives lazy modules their weights
                    for parameter in sample.parameters():  # off the kinks that they may start on
                        parameter.mul_(1 + 1e-3 * torch.randn_like(parameter))
                if sum(parameter.numel() for parameter in sample.parameters()):
                    yield info.name, sample, mode


def second_difference(sample: Sample, u: Tensor, v: Tensor, step: float) -> float:
    named = dict(sample.named_parameters())
    point = torch.cat([parameter.detach().flatten() for parameter in named.values()])

    def loss(a: int, b: int) -> float:
        # Tracked, as in training. Otherwise a Transformer takes a path with other outputs at padded places.
        moved = (point + step * (a * u + b * v)).requires_grad_()
        parts = moved.split([p.numel() for p in named.values()])
        weights = {name: part.view(p.shape) for (name, p), part in zip(named.items(), parts, strict=True)}
        buffers = {name: buffer.clone() for name, buffer in sample.named_buffers()}
        return torch.func.functional_call(sample, weights | buffers).item()

    return (loss(1, 1) - loss(1, -1) - loss(-1, 1) + loss(-1, -1)) / (4 * step**2)


def verdict(sample: Sample, mode: str) -> str:
    objective = equidyn.Objective(sample, lambda model, _: model(), [torch.zeros(1)], mode=mode)
    torch.manual_seed(1)
    u, v = nn.functional.normalize(torch.randn(2, len(objective.point()), dtype=torch.float64), dim=1)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            product = equidyn.Hessian(objective) @ v
    except equidyn.MeasurementError:
        return "refused" if sample().isfinite() else "refused, as the sample's own output is not finite"
    unchecked = any("was skipped" in str(warning.message) for warning in caught)
    # u^T H v is about this large, unless it is small by chance.
    scale = max(abs((u @ product).item()), product.norm().item() / len(v) ** 0.5, 1e-3)
    differences = []
    for step in STEPS:
        differences.append(second_difference(sample, u, v, step))
        if abs(differences[-1] - (u @ product).item()) <= TOLERANCE * scale:
            return "right, with the self-check skipped" if unchecked else "right"
    settled = any(abs(a - b) <= TOLERANCE * scale for a, b in pairwise(differences))
    return "WRONG" if settled else "UNDECIDED: the differences do not settle"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", help="such as nn.LSTM; by default all")
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for name, sample, mode in samples(parser.parse_args().modules):
        try:
            found[verdict(sample, mode)][name] += 1
        except RuntimeError as error:
            found[f"FAILED with {str(error)[:80]!r}"][name] += 1
    print(f"torch {torch.__version__}: {len(set().union(*found.values()))} modules")
    for outcome, counts in found.items():
        listed = "" if outcome == "right" else ": " + ", ".join(f"{name} {n}" for name, n in counts.items())
        print(f"{counts.total():5} {outcome}{listed}")
    return int(any(outcome.startswith(("WRONG", "UNDECIDED", "FAILED")) for outcome in found))


if __name__ == "__main__":
    sys.exit(main())
