"""Rising smoke plumes: simulated with PhiFlow, or read from the files that the reference study published.

A published file holds `[time, (x, y), y, x]`, by the study's generator
(github.com/dgcnz/relaxed-equivariance-dynamics, src/data/components/generate_smoke_plume_data.py).
"""

import math
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import trange

from equidyn.data._cache import download
from equidyn.data.files import files_in, only_part
from equidyn.errors import InputError, check_choice
from equidyn.memory import check_fits
from equidyn.symmetry import FieldType

_BOX = 64


class Inflow(NamedTuple):
    """The disc at which smoke enters the box."""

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
        # torch's notes on sparse tensors and tracing
        warnings.filterwarnings("ignore", module=r"phiml\.|torch\.jit")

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
            # Staggered components sit on different faces, so they would not rotate into each other.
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


_HUB = "https://huggingface.co/datasets/dl2-g32/smokeplume/resolve/main"
_SIDE = 64
VELOCITY = FieldType("c4", ["vector"])


def check_source(source: str, resolution: int) -> None:
    check_choice("data.source", source, ("simulated", "published"))
    if source == "published" and _SIDE % resolution:
        raise InputError(
            f"The published files are {_SIDE} cells wide. Set data.resolution to a divisor of {_SIDE}."
        )


def read_published(
    data_dir: Path, archive: str, names: Sequence[str], frames: int, mirror: str | None
) -> tuple[list[Tensor], Path]:
    """The first `frames` frames of the files `names` in the hub's `archive`, as stored; and where that is."""
    place = _locate(data_dir, archive, mirror)
    files = files_in([place])
    plumes = []
    for name in names:
        # The generator saves some as data_<n>.pt, which the study's reader opens as raw_data_<n>.pt.
        found = [file for file in files if file.name.match(name) or file.name.match(name.replace("raw_", ""))]
        if len(found) != 1:
            cause = f"has {name} twice, as {found[0].name} and {found[1].name}" if found else f"lacks {name}"
            raise InputError(f"{place} {cause}. Put a whole copy of {archive} there, with each file once.")
        part = only_part(found[0], data_dir, channels=2, dimensions=2)
        if part.size("n") != 1 or part.size("t") < frames or part.space != (_SIDE, _SIDE):
            raise InputError(
                f"{part.array.name} has the shape {part.array.shape}, and this run needs ({frames} or more, "
                f"2, {_SIDE}, {_SIDE}). Use the published file, or read this one with data=fields."
            )
        plumes.append(torch.from_numpy(part.read(slice(frames), [slice(None)] * 2)).contiguous())
    return plumes, place


def at_centres(plume: Tensor) -> Tensor:
    """Cell-centred velocities, if `plume` is staggered as published, and else `plume` itself.

    There each value lies on the lower face of its cell. So the first faces are the wall's and hold zeros,
    which no centred plume does, and the last wall is left out.
    """
    walls = torch.cat([plume[:, 0, :, 0], plume[:, 1, 0, :]])
    if walls.abs().max() > 1e-4 * plume.abs().max():  # the study's rotations leave a little rounding
        return plume
    along_x, along_y = torch.nn.functional.pad(plume, (0, 1, 0, 1)).unbind(1)
    sums = [along_x[:, :-1, :-1] + along_x[:, :-1, 1:], along_y[:, :-1, :-1] + along_y[:, 1:, :-1]]
    return torch.stack(sums, 1) / 2


def upright(plume: Tensor, model: Tensor, name: str) -> Tensor:
    """`plume`, rotated and signed so that it starts like the upward plume `model`.

    The study's generator rotates the pixels one way and the vectors the other. That negates the flow of
    directions 1 and 3, and swaps their places. Comparing undoes this, and is right for files without it too.
    """
    rotated = torch.cat([VELOCITY.transform(plume[:1], rotation) for rotation in range(4)])
    similarity = torch.cosine_similarity(rotated.flatten(1), model[:1].flatten(1))
    rotation = int(similarity.abs().argmax())
    if similarity[rotation].abs() < 0.5:  # the most unequal pair, at level 9, has about 0.8
        raise InputError(f"{name} is no rotated plume like that of direction 0. Use the published files.")
    return similarity[rotation].sign() * VELOCITY.transform(plume, rotation)


def coarsened(plume: Tensor, resolution: int) -> Tensor:
    """A published plume, averaged over blocks down to `resolution` cells a side."""
    return torch.nn.functional.avg_pool2d(plume, _SIDE // resolution)


def _locate(data_dir: Path, archive: str, mirror: str | None) -> Path:
    """The unpacked folder or the zip, at most two folders below `data_dir`; else a download."""
    stem = Path(archive).stem
    if data_dir.resolve().name == stem:
        return data_dir
    for name in (stem, f"{stem}.zip"):
        for depth in range(3):
            if found := sorted(data_dir.glob("*/" * depth + name)):
                return found[0]
    return download(
        f"{(mirror or _HUB).rstrip('/')}/{archive}",
        data_dir / "smoke" / "published" / f"{stem}.zip",
        _check_zip,
        f"Put {stem}.zip, or the folder {stem}, in data_dir; or set data.source=simulated.",
    )


def _check_zip(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            whole = archive.testzip() is None
    except Exception:  # zipfile and zlib have many types for a broken file
        whole = False
    if not whole:
        raise ValueError("what arrived is no whole zip archive")
