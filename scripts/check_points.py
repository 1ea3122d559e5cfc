"""Train other people's equivariant models through the callback, and print their errors in float64.

    python scripts/check_points.py {e3nn,nequip,mace,egnn}

Each needs its package: e3nn, nequip, mace-torch or egnn-pytorch. MACE pins an older e3nn, so give it an
environment of its own. The exit status is 1 unless training is bit-identical with and without the probes, and
every error is under 1e-10. As a control, the forces are also declared as pseudovectors.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.metadata import version
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from equidyn import PointSymmetry, ProbeCallback, probes

TOLERANCE, CUTOFF, STEPS = 1e-10, 2.5, 6

Batch = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """A model as its package builds it, and how it is called on `crystals`."""

    package: str
    build: Callable[[], nn.Module]
    predict: Callable[[nn.Module, Batch], dict[str, Tensor]]
    symmetry: PointSymmetry
    layers: Any = True


def crystals(sizes: list[int]) -> Batch:
    """Atoms of two species in skewed periodic cells, with the edges to their neighbours and their images."""
    index = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    cell = 3 * torch.eye(3) + 0.3 * torch.randn(len(sizes), 3, 3)
    pos = torch.einsum("nk,nkj->nj", torch.rand(len(index), 3), cell[index])
    images = torch.cartesian_prod(*[torch.tensor([-1.0, 0.0, 1.0])] * 3)
    gaps = (pos[None] - pos[:, None])[:, :, None] + (images @ cell)[index, None]
    lengths = gaps.norm(dim=-1)
    start, end, image = (
        ((lengths > 0) & (lengths < CUTOFF) & (index[:, None] == index)[..., None]).nonzero().T
    )
    return {
        "pos": pos,
        "cell": cell,
        "species": torch.randint(2, index.shape),
        "batch": index,
        "edge_index": torch.stack([start, end]),
        "images": images[image],
        "energy": torch.randn(len(sizes)),
        "forces": torch.randn_like(pos),
    }


def shifts(batch: Batch) -> Tensor:
    return torch.einsum("ek,ekj->ej", batch["images"], batch["cell"][batch["batch"][batch["edge_index"][0]]])


def one_hot(batch: Batch) -> Tensor:
    return nn.functional.one_hot(batch["species"], 2).to(batch["pos"])


INPUTS = {"pos": "position", "cell": "cell"}
OUTPUTS = {"energy": "invariant", "forces": "vector"}
WITH_STRESS = PointSymmetry("e3", INPUTS, OUTPUTS | {"stress": "tensor"})


def e3nn() -> Case:
    """Its message-passing network gives the atoms' energies. The forces are taken outside it."""
    o3 = import_module("e3nn.o3")
    networks = import_module("e3nn.nn.models.v2106.gate_points_message_passing")
    hidden = "4x0e + 2x0o + 2x1o + 2x1e + 2x2e"

    def build() -> nn.Module:
        return networks.MessagePassing(["2x0e", hidden, hidden, "0e"], "0e", "0e + 1o + 2e", [4, 8], 10.0)

    def predict(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        pos, (start, end) = batch["pos"].requires_grad_(), batch["edge_index"]
        gaps = pos[end] - pos[start] + shifts(batch)
        radial = (gaps.norm(dim=1, keepdim=True) - torch.linspace(0, CUTOFF, 4)).square().neg().exp()
        harmonics = o3.spherical_harmonics([0, 1, 2], gaps, normalize=True)
        return outputs(
            model, batch, (one_hot(batch), pos.new_ones(len(pos), 1), start, end, harmonics, radial)
        )

    def outputs(model: nn.Module, batch: Batch, arguments: tuple[Tensor, ...]) -> dict[str, Tensor]:
        atoms = model(*arguments)[:, 0]
        (slope,) = torch.autograd.grad(atoms.sum(), batch["pos"], create_graph=True)
        return {
            "energy": torch.zeros_like(batch["energy"]).index_add(0, batch["batch"], atoms),
            "forces": -slope,
        }

    return Case("e3nn", build, predict, PointSymmetry("e3", INPUTS, OUTPUTS))


def nequip() -> Case:
    import_module("nequip.utils.global_state").set_global_state()

    def build() -> nn.Module:
        return import_module("nequip.model").NequIPGNNModel(
            seed=0,
            model_dtype="float64",
            type_names=["H", "C"],
            r_max=CUTOFF,
            num_layers=3,
            l_max=2,
            num_features=2,
            radial_mlp_width=8,
            avg_num_neighbors=10.0,
        )

    def predict(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        data = {key: batch[key] for key in ("pos", "cell", "batch", "edge_index")}
        data |= {"atom_types": batch["species"], "edge_cell_shift": batch["images"]}
        out = model(data | {"num_atoms": batch["batch"].bincount()})
        return {"energy": out["total_energy"][:, 0], "forces": out["forces"], "stress": out["stress"]}

    return Case("nequip", build, predict, WITH_STRESS)


def mace() -> Case:
    modules, o3 = import_module("mace.modules"), import_module("e3nn.o3")

    def build() -> nn.Module:
        return modules.ScaleShiftMACE(
            atomic_inter_scale=1.0,
            atomic_inter_shift=0.0,
            r_max=CUTOFF,
            num_bessel=4,
            num_polynomial_cutoff=5,
            max_ell=2,
            interaction_cls=modules.RealAgnosticResidualInteractionBlock,
            interaction_cls_first=modules.RealAgnosticInteractionBlock,
            num_interactions=2,
            num_elements=2,
            hidden_irreps=o3.Irreps("4x0e + 4x1o"),
            MLP_irreps=o3.Irreps("4x0e"),
            atomic_energies=torch.tensor([-1.0, -3.0]).numpy(),
            avg_num_neighbors=10.0,
            atomic_numbers=[1, 6],
            correlation=2,
            gate=nn.functional.silu,
            radial_MLP=[8],
        )

    def predict(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        data = {"positions": batch["pos"], "cell": batch["cell"].view(-1, 3), "node_attrs": one_hot(batch)}
        data |= {"shifts": shifts(batch), "unit_shifts": batch["images"], "edge_index": batch["edge_index"]}
        data |= {
            "batch": batch["batch"],
            "ptr": nn.functional.pad(batch["batch"].bincount().cumsum(0), (1, 0)),
        }
        return model(data, training=model.training, compute_stress=True)

    return Case("mace-torch", build, predict, WITH_STRESS)


def egnn() -> Case:
    """It takes dense batches, and moves the atoms."""

    def build() -> nn.Module:
        network = import_module("egnn_pytorch").EGNN_Network(num_tokens=2, dim=8, depth=2)
        for weight in network.parameters():  # its own start is so small that it hardly moves them
            nn.init.normal_(weight, std=0.2)
        return network

    def predict(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        features, moved = model(batch["species"], batch["pos"])
        return {"energy": features.sum((1, 2)), "forces": moved - batch["pos"], "moved": moved}

    symmetry = PointSymmetry("e3", {"pos": "position"}, OUTPUTS | {"moved": "position"}, index=None)
    layers = {"net.layers.?.1": ({"coors": "position"}, {"feats": "invariant", "coors": "position"})}
    return Case("egnn-pytorch", build, predict, symmetry, layers)


def dense(batch: Batch) -> Batch:
    count = len(batch["energy"])
    return {key: batch[key].unflatten(0, (count, -1)) for key in ("pos", "species", "forces")} | {
        "energy": batch["energy"]
    }


class Fit(lightning.LightningModule):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.net, self.predict = case.build(), case.predict

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.predict(self.net, batch)

    def training_step(self, batch: Batch, _: int) -> Tensor:
        return loss_fn(self, batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.03)


def loss_fn(module: nn.Module, batch: Batch) -> Tensor:
    out = module(batch)
    return torch.stack([(out[key] - batch[key]).square().mean() for key in OUTPUTS]).sum()


def train(case: Case, *callbacks: lightning.Callback) -> tuple[list[Tensor], dict[str, Tensor]]:
    torch.manual_seed(0)
    is_dense = case.symmetry.index is None
    batches = [dense(crystals([5, 5])) if is_dense else crystals([3 + i, 5]) for i in range(4)]
    loader: Any = DataLoader(batches, shuffle=True, collate_fn=lambda items: items[0])  # type: ignore[arg-type]
    module = Fit(case)
    trainer = lightning.Trainer(
        max_steps=STEPS,
        accelerator="cpu",
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, loader)
    return [*module.state_dict().values(), torch.get_rng_state()], dict(trainer.callback_metrics)


def main() -> int:
    cases = {case.__name__: case for case in (e3nn, nequip, mace, egnn)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=cases)
    torch.set_default_dtype(torch.float64)
    case = cases[parser.parse_args().model]()
    chosen: list[probes.Probe] = [
        probes.Equivariance(symmetry=case.symmetry, layers=case.layers, samples=2),
        probes.LieDerivative(symmetry=case.symmetry),
        probes.NonEquivariantLoss(symmetry=case.symmetry, samples=2),
    ]
    wrong = replace(case.symmetry, outputs={"forces": "pseudovector"}, permutations=False)
    chosen.append(probes.Equivariance(symmetry=wrong, samples=1, name="control"))
    plain, _ = train(case)
    measured, metrics = train(case, ProbeCallback(chosen, loss_fn, examples=2))
    found = {name.removeprefix("equivariance/"): abs(float(value)) for name, value in metrics.items()}
    names = ["error", *(f"{part}_error" for part in ("rotation", "reflection", "translation", "permutation"))]
    errors = {name: found[name] for name in (*names, "lie", "lie_translation", "loss", "loss_on_orbits")}
    errors["forces/error_relative"] = found["forces/error_relative"]
    layers = [v for n, v in found.items() if n.startswith("net.") and n.endswith("/error")]
    errors[f"worst of {len(layers)} layers"] = torch.tensor(layers).max().item()  # NaN if any is null
    is_identical = all(map(torch.equal, plain, measured))
    print(f"{case.package} {version(case.package)}: training is bit-identical: {is_identical}")
    for name, value in errors.items():
        print(f"  {name:24} {value:.1e}")
    control = found["reflection_control_relative"]
    print(f"  {'control, relative':24} {control:.1e}")
    return int(not (is_identical and control > 1 and all(error < TOLERANCE for error in errors.values())))


if __name__ == "__main__":
    sys.exit(main())
