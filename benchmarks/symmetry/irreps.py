"""The Hessian-vector products that IrrepSpectrum takes, beside a separate solve for each end of each irrep.

Run it with `python benchmarks/symmetry/irreps.py`. With `--large` it measures one network of 600,000 weights.
"""

import resource
import sys
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

import equidyn
from equidyn import FieldType, Objective, probes
from equidyn.models import GroupConv
from equidyn.symmetry import IrrepSplit


def problem(group: str, hidden: Sequence[int], side: int, orbits: bool) -> Objective:
    """A plain network with equivariant filters, on 2 examples' orbits or on as many unrelated ones."""
    torch.manual_seed(0)
    field = FieldType(group, ["scalar"])
    types, layers = [field, *(FieldType(group, ["regular"] * count) for count in hidden), field], []
    for source, target in pairwise(types):
        layer = (nn.Conv2d, nn.Conv3d)[field.group.dim - 2](
            source.size, target.size, 3, padding=1, bias=False
        )
        layer.weight.data = GroupConv(source, target).dense_filter().detach().contiguous()
        layer.in_type, layer.out_type = source, target
        layers += [layer, nn.SiLU()]
    x = torch.randn(2 if orbits else 2 * len(field.group), 1, *[side] * field.group.dim)
    if orbits:
        x = torch.cat([field.transform(x, g) for g in field.group.grid_elements])
    return Objective(
        nn.Sequential(*layers[:-1]), lambda model, x: (model(x) - x.square()).square().mean(), [x]
    )


class Block:
    """One irrep's block of the Hessian."""

    def __init__(self, objective: Objective, irrep: int) -> None:
        self.hessian, self.irrep, layers = equidyn.Hessian(objective), irrep, objective.model[::2]
        self.splits = [
            IrrepSplit(c.weight, c.in_type.action, c.out_type.action, c.in_type.group) for c in layers
        ]
        self.sizes = [split.sizes[irrep] for split in self.splits]
        self.shape, self.measuring = (sum(self.sizes),) * 2, self.hessian.measuring
        self.dtype, self.device = self.hessian.dtype, self.hessian.device

    def __matmul__(self, vectors: torch.Tensor) -> torch.Tensor:
        filters = [
            split.filter(*(part if i == self.irrep else part.new_zeros(n) for i, n in enumerate(split.sizes)))
            for split, part in zip(self.splits, vectors[:, 0].split(self.sizes), strict=True)
        ]
        images = (self.hessian @ torch.cat(filters)).split(list(map(len, filters)))
        return torch.cat([s.parts(x)[self.irrep] for s, x in zip(self.splits, images, strict=True)])[:, None]


def compare(group: str, hidden: Sequence[int], side: int, orbits: bool) -> None:
    objective = problem(group, hidden, side, orbits)
    found, top = (probes.IrrepSpectrum(bottom=bottom)(objective) for bottom in (True, False))
    assert found["irreps/coupling_converged"] and top["irreps/coupling_converged"]
    separate, differences = 0, []
    for i, irrep in enumerate(Block(objective, 0).splits[0].group.irreps):
        for end, solve in (("eig_1", equidyn.top_eigenpairs), ("eig_min", equidyn.bottom_eigenpairs)):
            pairs = solve(Block(objective, i), 1)
            separate += pairs.matvecs
            differences.append(abs(found[f"irreps/{irrep.name}/{end}"] / pairs.values.item() - 1))
    print(
        f"| `{group}` | {len(objective.point()):,} | {'Yes' if orbits else 'No'} | {found['irreps/matvecs']} "
        f"| {top['irreps/matvecs']} | {separate} | {max(differences):.0e} |"
    )


def large() -> None:
    objective = problem("c4", [32] * 5, 6, orbits=True)
    found = probes.IrrepSpectrum()(objective)
    assert found["irreps/coupling_converged"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10  # Linux counts in KiB
    print(f"{len(objective.point()):,} weights: {found['irreps/matvecs']} products, {peak:.0f} MiB")


if __name__ == "__main__":
    if "--large" in sys.argv:
        large()
    else:
        print("| Group | Weights | Whole orbits | Products | Top only | Separate solves | Difference |")
        for case in (("c4", [4, 4], 8), ("d4", [2, 2], 8), ("full_octahedral", [1], 3)):
            for orbits in (True, False):
                compare(*case, orbits)
