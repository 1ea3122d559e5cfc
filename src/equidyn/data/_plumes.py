"""Rising smoke plumes, simulated with PhiFlow."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import trange

from equidyn.errors import InputError
from equidyn.memory import check_fits

_BOX = 64


class Inflow(NamedTuple):
    x: float = 32
    y: float = 5
    radius: float = 5


def check_plumes_fit(count: int, resolution: int, steps: int) -> None:
    # Up to three copies of the frames, and the solver's own arrays.
    check_fits(count * (24 * steps + 400) * resolution**2, f"data.resolution={resolution}", "Lower it.")


def simulate_plumes(
    buoyancies: Sequence[float],
    resolution: int,
    steps: int,
    inflows: Sequence[Inflow] | None = None,
    dt: float = 0.5,
    right_half: float = 1,
    direct: bool = True,
) -> Tensor:
    """Velocities `[plume, step, (x, y), y, x]` at cell centres, of plumes that rise along +y in a closed box.

    The box is 64 units wide at any resolution. All plumes run as one batch, from one inflow each or all
    from the usual one. `dt` is the velocity's time step, and buoyancy is `right_half` times as strong
    where x > 32. Pressure is found by a cosine transform if `direct`, and else by conjugate gradients, which
    are slower and stall on strong plumes.
    """
    from phi import flow
    from phi.torch import TORCH

    with TORCH, warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", module=r"phiml\.|torch\.jit"
        )  # torch's notes on sparse tensors and tracing

        def each(values: Sequence[float]) -> Any:
            return flow.tensor(torch.tensor(values, dtype=torch.float32), flow.batch("plume"))

        buoyancy = each(buoyancies)
        grid = {"bounds": flow.Box(x=_BOX, y=_BOX), "x": resolution, "y": resolution}
        smoke = flow.CenteredGrid(0 * buoyancy, flow.ZERO_GRADIENT, **grid)
        velocity = flow.StaggeredGrid(0 * buoyancy, 0, **grid)
        x, y, radius = map(each, zip(*inflows, strict=True)) if inflows else Inflow()
        inflow = flow.resample(flow.Sphere(x=x, y=y, radius=radius), to=smoke, soft=True)
        if right_half != 1:
            buoyancy = buoyancy * flow.math.where(smoke.points.vector["x"] > _BOX / 2, right_half, 1.0)

        def project(velocity: Any) -> Any:
            if not direct:
                # PhiFlow's default treatment of the pressure's free constant makes the solve diverge.
                solve = flow.Solve("CG", 1e-5, 1e-6, rank_deficiency=0, max_iterations=100 * resolution)
                return flow.fluid.make_incompressible(velocity, (), solve)[0]
            divergence = flow.field.divergence(velocity).values.native("plume,x,y")
            values = flow.wrap(_pressure(divergence, resolution), flow.batch("plume"), flow.spatial("x,y"))
            pressure = flow.CenteredGrid(values, flow.ZERO_GRADIENT, **grid)
            return velocity - flow.field.spatial_gradient(pressure, velocity.boundary, at="face")

        @flow.jit_compile
        def advance(smoke: Any, velocity: Any) -> tuple[Any, Any]:
            smoke = flow.advect.mac_cormack(smoke, velocity, dt=1) + inflow
            lift = flow.resample(smoke * buoyancy * flow.vec(x=0, y=1), to=velocity)
            velocity = flow.advect.semi_lagrangian(velocity, velocity, dt=dt) + lift
            return smoke, project(velocity)

        frames = []
        for _ in trange(steps, desc="Simulating smoke", unit="step", mininterval=1):
            smoke, velocity = advance(smoke, velocity)
            # Staggered components sit on different faces, so they would not turn into each other.
            frames.append(velocity.at_centers().values.native("plume,vector,y,x"))
    if not (plumes := torch.stack(frames, dim=1)).isfinite().all():
        raise InputError(f"The smoke simulation blew up at data.resolution={resolution}. Choose another.")
    return plumes


def _pressure(divergence: Tensor, resolution: int) -> Tensor:
    """Solves the five-point Poisson equation between walls, whose eigenvectors are cosines."""
    cells = torch.arange(resolution, dtype=torch.float64, device=divergence.device)
    angles = math.pi / resolution * cells
    cosines = torch.nn.functional.normalize((angles[:, None] * (cells + 0.5)).cos(), dim=1)
    along_one = (2 * angles.cos() - 2) * (resolution / _BOX) ** 2
    eigenvalues = along_one[:, None] + along_one
    inverse = torch.where(eigenvalues < 0, 1 / eigenvalues, 0)  # the constant is free
    return (cosines.T @ (inverse * (cosines @ divergence.double() @ cosines.T)) @ cosines).float()
