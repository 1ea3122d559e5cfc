"""Train force fields on ethanol, and measure their equivariance, curvature and gradient noise.

    python experiments/ethanol/train.py train.xyz test_MD.xyz [--pilots]

Finished runs are skipped, and one that was stopped starts again.
"""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import ase.io
import lightning
import numpy as np
import torch
from networks import Equivariant, Perceptron, Plain
from scipy.spatial.transform import Rotation
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

import equidyn
from equidyn import probes

Batch = tuple[Tensor, Tensor]  # positions in Å, and forces in eV/Å


@dataclass(frozen=True)
class Arm:
    network: Callable[[Tensor], nn.Module]
    augment: bool
    lr: float
    pilot_rates: tuple[float, ...] = ()


ARMS = {
    "augmented": Arm(Plain, True, 3e-3, (1e-3, 3e-3, 1e-2)),
    "e3nn": Arm(Equivariant, False, 3e-2, (1e-2, 3e-2, 1e-1)),
    "unaugmented": Arm(Plain, False, 3e-3),
    "perceptron": Arm(Perceptron, True, 3e-3, (3e-3, 1e-2, 3e-2)),
}
SEEDS = range(5)
BATCH_SIZE = 16
STEPS, COOLDOWN = 10_000, 1_000  # at a constant rate, and then while it falls linearly to zero
PILOT_SEED, PILOT_STEPS = 100, 1_500
HELD_OUT_AT = [0, 1, 3, 10, 30, 100, 200, 300, 500, *range(1_000, STEPS + COOLDOWN + 1, 1_000)]
CURVATURE_AT = [0, 10, 100, 300, 1_000, 3_000, STEPS]

ROTATIONS = equidyn.PointSymmetry("so3", "position", "vector", index=None, permutations=False)


@dataclass(frozen=True)
class Molecules:
    species: Tensor  # of each atom, numbered from 0
    examples: list[Batch]


def read(file: Path) -> Molecules:
    frames = ase.io.read(file, ":", format="extxyz")
    if len({tuple(frame.numbers) for frame in frames}) != 1:
        raise ValueError(f"{file} must hold geometries of one molecule, with its atoms in one order.")
    species = torch.tensor(np.unique(frames[0].numbers, return_inverse=True)[1])
    pairs = [(torch.tensor(f.positions).float(), torch.tensor(f.get_forces()).float()) for f in frames]
    return Molecules(species, pairs)


def collate_rotated(examples: list[Batch]) -> Batch:
    """Turns each molecule and its forces by a uniformly random rotation of its own."""
    positions, forces = default_collate(examples)
    matrices = torch.tensor(Rotation.random(len(examples)).as_matrix()).float()
    return positions @ matrices.mT, forces @ matrices.mT


class ForceField(lightning.LightningModule):
    def __init__(self, network: nn.Module, lr: float, steps: int) -> None:
        super().__init__()
        self.network, self.lr, self.steps = network, lr, steps

    def forward(self, positions: Tensor) -> Tensor:
        return self.network(positions)

    def loss(self, batch: Batch) -> Tensor:
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch: Batch) -> Tensor:
        return self.loss(batch)

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.Adam(self.parameters(), self.lr, fused=True)
        rate = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(1, 1 - (t - self.steps) / COOLDOWN))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": rate, "interval": "step"}}


def held_out_callback(examples: list[Batch], seed: int, at_steps: list[int]) -> equidyn.ProbeCallback:
    symmetry = [
        probes.Equivariance(symmetry=ROTATIONS, samples=2, seed=seed),
        probes.NonEquivariantLoss(symmetry=ROTATIONS, samples=4, seed=seed),
    ]
    batches = list(DataLoader(examples, 20))
    return equidyn.ProbeCallback(symmetry, ForceField.loss, at_steps=at_steps, batches=batches)


def training_set_callbacks(seed: int) -> list[equidyn.ProbeCallback]:
    """Each draws its examples from the training loader, so they are rotated if training's are."""
    # The points are far apart, so full solves audit about half of them.
    curvature = [probes.TrackedSpectrum(preconditioned=p, audit_share=3, seed=seed) for p in (False, True)]
    noise = [probes.GradientNoise()]
    return [
        equidyn.ProbeCallback(curvature, ForceField.loss, at_steps=CURVATURE_AT, examples=64, seed=seed),
        equidyn.ProbeCallback(noise, ForceField.loss, at_steps=HELD_OUT_AT, examples=512, seed=seed),
    ]


def baselines(training: list[Batch], held_out: list[Batch]) -> dict[str, float]:
    """The held-out losses of predicting no force, and each atom's mean force in the training set."""
    forces, mean = default_collate(held_out)[1], default_collate(training)[1].mean(0)
    return {
        "baseline/zero_forces": forces.square().mean().item(),
        "baseline/mean_forces": (forces - mean).square().mean().item(),
    }


def run(
    out: Path,
    name: str,
    seed: int,
    training: Molecules,
    held_out: list[Batch],
    *,
    steps: int = STEPS,
    cooldown: int = COOLDOWN,
    pilot_rate: float | None = None,
) -> None:
    """Trains one network, unless its folder in `out` holds a finished run."""
    arm = ARMS[name]
    lr = pilot_rate or arm.lr
    folder = out / f"{name},lr={lr},seed={seed}"
    if (meta := folder / "meta.json").exists() and json.loads(meta.read_text())["status"] == "finished":
        return
    started = time.process_time()
    lightning.seed_everything(seed, verbose=False)
    module = ForceField(arm.network(training.species), lr, steps)
    collate = collate_rotated if arm.augment else None
    loader = DataLoader(training.examples, BATCH_SIZE, shuffle=True, drop_last=True, collate_fn=collate)
    if pilot_rate:
        callbacks = [held_out_callback(held_out, seed, list(range(steps - 200, steps + 1, 100)))]
    else:
        callbacks = [held_out_callback(held_out, seed, HELD_OUT_AT), *training_set_callbacks(seed)]
    size = sum(parameter.numel() for parameter in module.parameters())
    config = {"model": name, "seed": seed, "lr": lr, "augment": arm.augment, "parameters": size}
    logger = equidyn.RunLogger(folder, config | {"batch_size": BATCH_SIZE, "steps": steps}, restart=True)
    logger.log_metrics(baselines(training.examples, held_out), step=0)
    lightning.Trainer(
        accelerator="cpu",
        logger=logger,
        callbacks=callbacks,
        max_steps=steps + cooldown,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, loader)
    print(f"{folder} took {time.process_time() - started:.0f} s of CPU time.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("training", type=Path, help="extended XYZ; its last tenth validates the pilots")
    parser.add_argument("held_out", type=Path, help="extended XYZ; each seed is measured on a fifth of it")
    parser.add_argument("--out", type=Path, default=Path("runs/ethanol"))
    parser.add_argument("--pilots", action="store_true", help="try the learning rates instead")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int, choices=SEEDS, default=SEEDS)
    options = parser.parse_args()
    torch.set_num_threads(1)

    molecules, held_out = read(options.training), read(options.held_out).examples
    split = len(molecules.examples) * 9 // 10
    training, validation = (
        Molecules(molecules.species, molecules.examples[:split]),
        molecules.examples[split:],
    )
    if options.pilots:
        for name in options.arms:
            for lr in ARMS[name].pilot_rates:
                short = {"steps": PILOT_STEPS, "cooldown": 0, "pilot_rate": lr}
                run(options.out / "pilots", name, PILOT_SEED, training, validation, **short)
        return
    for seed, name in product(options.seeds, options.arms):
        run(options.out / "seeds", name, seed, training, held_out[seed :: len(SEEDS)])


if __name__ == "__main__":
    main()
