"""Forced turbulence in a periodic cube, for super-resolution."""

from pathlib import Path

import torch
from torch import Tensor
from tqdm import trange

from equidyn.data._cache import cached_velocity
from equidyn.data._navier_stokes import NavierStokes, one_thread
from equidyn.data._splits import Splits
from equidyn.data._staged import Load, staged
from equidyn.data._windows import (
    Refinements,
    check_fractions,
    check_grid,
    check_patches,
    check_refinement,
    three_ranges,
)
from equidyn.errors import InputError, check_integer, check_number
from equidyn.memory import check_fits
from equidyn.seeds import private_generator

POWER = 0.1
INTERVAL = 0.3
_SPIN_UP = 25  # intervals


@staged
def turbulence(
    data_dir: Path,
    resolution: int = 32,
    length: int = 50,
    anisotropy: float = 0.0,
    seed: int = 0,
    patch: int | None = 16,
    stride: int | None = 4,
    val_fraction: float = 0.15,
    test_fraction: float = 0.15,
    frames: int = 3,
    factor: int = 4,
    periodic: bool = False,
) -> Load:
    """`length` frames of `resolution`^3 velocities, split in time.

    Training patches lie `stride` cells apart, and the others side by side. With `patch=None` an example is
    the whole cube.
    """
    check_integer("data.resolution", resolution, least=8)
    if resolution % 2:
        raise InputError(f"data.resolution is {resolution}. Set it to an even number.")
    check_integer("data.length", length)
    check_integer("data.seed", seed, least=0)
    check_number("data.anisotropy", anisotropy, zero=True, below=1)
    check_fractions(val_fraction, test_fraction)
    check_refinement(frames, factor)
    check_patches(patch, stride, periodic)
    check_grid((resolution,) * 3, patch, factor)
    train, val, test = three_ranges(length, val_fraction, test_fraction)
    if min(len(train), len(val), len(test)) < frames:
        raise InputError(
            f"data.length={length} splits into {len(train)}, {len(val)} and {len(test)} frames, and an "
            f"example needs task.frames={frames}. Raise data.length, or change data.val_fraction and "
            "data.test_fraction."
        )
    # The frames, a quarter more to check them, and the solver's own arrays.
    check_fits(
        (15 * length + 600) * resolution**3, f"data.resolution={resolution}", "Lower it, or data.length."
    )

    def load() -> Splits:
        name = f"{resolution}cubed_{length}frames_anisotropy{float(anisotropy)}_seed{seed}_v1.npz"
        velocity = cached_velocity(
            data_dir / "turbulence" / name,
            (length, 3, resolution, resolution, resolution),
            lambda: {"velocity": simulate_turbulence(resolution, length, anisotropy, seed).numpy()},
        )
        variances = torch.stack([velocity[t].double().square().mean((1, 2, 3)) for t in train]).mean(0)
        return Splits(
            Refinements([(velocity, train)], frames, factor, patch, stride),
            Refinements([(velocity, val)], frames, factor, patch),
            Refinements([(velocity, test)], frames, factor, patch),
            {"energy_shares": (variances / variances.sum()).tolist()},
        )

    return load


def forced_flow(resolution: int, anisotropy: float, dtype: torch.dtype = torch.float32) -> NavierStokes:
    """The viscosity puts the Kolmogorov length (viscosity^3 / power)^(1/4) at 1 / k_max."""
    shares = (1 - anisotropy, 1 - anisotropy, 1 + 2 * anisotropy)
    viscosity = (POWER * (2 / resolution) ** 4) ** (1 / 3)
    return NavierStokes(resolution, viscosity, [POWER * share / 3 for share in shares], dtype)


@one_thread()
def random_start(flow: NavierStokes, seed: int) -> Tensor:
    """Random phases, under a spectrum that is close to the developed flow's."""
    generator = private_generator(seed, "turbulence")
    state = flow.state(torch.randn(3, *[flow.size] * 3, generator=generator, device="cpu").to(flow.k))
    k = flow.k2.sqrt()
    state = state * (k > 0) * k.clamp(min=2) ** (-11 / 6) * (-2 * k / flow.size).exp()
    return state * (0.4 / flow.energies(state).sum()).sqrt()


def simulate_turbulence(resolution: int, length: int, anisotropy: float, seed: int) -> Tensor:
    """Velocities `[frame, (x, y, z), z, y, x]`, `INTERVAL` apart, once the flow has forgotten its start."""
    flow = forced_flow(resolution, anisotropy)
    state = random_start(flow, seed)
    frames = flow.k.new_empty(length, 3, *[resolution] * 3)
    for frame in trange(-_SPIN_UP, length, desc="Simulating turbulence", unit="frame", mininterval=1):
        state = flow.advance(state, INTERVAL)
        if frame >= 0:
            frames[frame] = flow.velocity(state)
    return frames
