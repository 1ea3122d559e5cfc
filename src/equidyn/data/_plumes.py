"""Rising smoke plumes, simulated with PhiFlow."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm import trange

_BOX = 64
_INFLOW = {"x": 32, "y": 5, "radius": 5}


def simulate_plumes(buoyancies: Sequence[float], resolution: int, steps: int) -> Tensor:
    """Velocities `[plume, step, (x, y), y, x]` at cell centres, of plumes that rise along +y in a closed box.

    The box is 64 units wide at any resolution. All plumes run as one batch.
    """
    from phi import flow
    from phi.torch import TORCH

    with TORCH, warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", module=r"phiml\.|torch\.jit"
        )  # torch's notes on sparse tensors and tracing
        buoyancy = flow.tensor(torch.tensor(buoyancies, dtype=torch.float32), flow.batch("plume"))
        grid = {"bounds": flow.Box(x=_BOX, y=_BOX), "x": resolution, "y": resolution}
        smoke = flow.CenteredGrid(0 * buoyancy, flow.ZERO_GRADIENT, **grid)
        velocity = flow.StaggeredGrid(0 * buoyancy, 0, **grid)
        inflow = flow.resample(flow.Sphere(**_INFLOW), to=smoke, soft=True)

        @flow.jit_compile
        def advance(smoke: Any, velocity: Any) -> tuple[Any, Any]:
            smoke = flow.advect.mac_cormack(smoke, velocity, dt=1) + inflow
            lift = flow.resample(smoke * buoyancy * flow.vec(x=0, y=1), to=velocity)
            velocity = flow.advect.semi_lagrangian(velocity, velocity, dt=0.5) + lift
            # PhiFlow's default treatment of the pressure's free constant makes the solve diverge.
            solve = flow.Solve("CG", 1e-5, 1e-6, rank_deficiency=0, max_iterations=100 * resolution)
            return smoke, flow.fluid.make_incompressible(velocity, (), solve)[0]

        frames = []
        for _ in trange(steps, desc="Simulating smoke", unit="step", mininterval=1):
            smoke, velocity = advance(smoke, velocity)
            # Staggered components sit on different faces, so they would not turn into each other.
            frames.append(velocity.at_centers().values.native("plume,vector,y,x"))
    return torch.stack(frames, dim=1)
