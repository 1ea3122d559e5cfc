"""The smoke plumes of Wang, Walters and Yu (2022), whose symmetry is broken by the forcing.

They are simulated with PhiFlow, or read from the files that the reference study published. A published file
holds `[time, (x, y), y, x]`, by the study's generator
(github.com/dgcnz/relaxed-equivariance-dynamics, src/data/components/generate_smoke_plume_data.py).
"""

import math
import warnings
import zipfile
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import TensorDataset
from tqdm import trange

from equidyn.data._cache import cached_velocity, download
from equidyn.data._splits import Load, Splits, staged
from equidyn.data._windows import ForecastWindows
from equidyn.data.files import files_in, only_part
from equidyn.errors import InputError, check_choice, check_integer
from equidyn.files import Location, as_path
from equidyn.memory import check_fits
from equidyn.symmetry import FieldType

DROPPED, FRAMES = 10, 50
_VAL_START, _TEST_START = 30, 40


@staged
def smoke_plumes(
    data_dir: Location,
    level: int = 0,
    resolution: int = 32,
    rollout: int = 6,
    train_rollout: int = 1,
    source: str = "simulated",
    mirror: str | None = None,
) -> Load:
    """Four smoke plumes, 90 degrees apart, whose symmetry is broken to a chosen degree.

    Plume j has the buoyancy `0.005 * (2 + j * level)`, as in Wang, Walters and Yu (2022), "Approximately
    Equivariant Networks for Imperfectly Symmetric Dynamics". The 50 frames are split 30/10/10 in time, by
    target: an input may be the last frame of the split before.

    Args:
        data_dir: Where the simulation or the download is cached.
        level: From 0, which is exactly equivariant to 90-degree rotations, to 9.
        resolution: The cells along a side.
        rollout: The target frames of a validation or test example.
        train_rollout: The target frames of a training example.
        source: `simulated` with PhiFlow, or the reference study's `published` files.
        mirror: A URL to download the published files from.

    Returns:
        Velocities: inputs `[2, y, x]` and targets `[steps, 2, y, x]`. `facts["equivariance_error"]` is the
        mean absolute difference between two plumes that are rotated to point the same way.
    """
    data_dir = as_path(data_dir)
    check_integer("data.level", level, least=0, most=9)
    check_integer("data.resolution", resolution, least=8)
    check_integer("data.rollout", rollout, most=FRAMES - _TEST_START)
    check_integer("data.train_rollout", train_rollout, most=_VAL_START - 1)
    check_source(source, resolution)
    check_plumes_fit(4, resolution, DROPPED + FRAMES)

    def load() -> Splits:
        facts = {}
        if source == "simulated":
            velocity = cached_velocity(
                data_dir / "smoke" / f"level{level}_{resolution}x{resolution}_v1.npz",
                (4, FRAMES, 2, resolution, resolution),
                lambda: _generate(level, resolution),
            )
        else:
            velocity, facts["source"] = _published(data_dir, level, resolution, mirror)
        return Splits(
            _windows(velocity, 1, _VAL_START, train_rollout),
            _windows(velocity, _VAL_START, _TEST_START, rollout),
            _windows(velocity, _TEST_START, FRAMES, rollout),
            {"equivariance_error": data_equivariance_error(velocity), **facts},
        )

    return load


def data_equivariance_error(velocity: Tensor) -> float:
    """The mean absolute difference between two directions once rotated back, over all six pairs."""
    upward = [VELOCITY.transform(plume, VELOCITY.group.inverse(j)) for j, plume in enumerate(velocity)]
    return torch.stack([(a - b).double().abs().mean() for a, b in combinations(upward, 2)]).mean().item()


def level_buoyancy(level: int, direction: int) -> float:
    return 0.005 * (2 + direction * level)


def _generate(level: int, resolution: int) -> dict[str, Any]:
    """`[direction, frame, (x, y), y, x]`. Equal buoyancies share a simulation, so level 0 is exact."""
    buoyancies = [level_buoyancy(level, j) for j in range(4)]
    distinct = sorted(set(buoyancies))
    # Stored runs have the fingerprint of the iterative solve.
    plumes = simulate_plumes(distinct, resolution, DROPPED + FRAMES, direct=False)[:, DROPPED:]
    velocity = torch.stack(
        [VELOCITY.transform(plumes[distinct.index(b)], j) for j, b in enumerate(buoyancies)]
    )
    return {"velocity": velocity.numpy(), "equivariance_error": data_equivariance_error(velocity)}


def _published(data_dir: Path, level: int, resolution: int, mirror: str | None) -> tuple[Tensor, str]:
    names = [f"E_{level}/raw_data_{j}.pt" for j in range(4)]
    plumes, place = read_published(data_dir, "equivariance_test.zip", names, FRAMES, mirror)
    upward = [
        upright(plume, plumes[0], f"{name} in {place}") for plume, name in zip(plumes, names, strict=True)
    ]
    rotated = [
        VELOCITY.transform(coarsened(at_centres(plume), resolution), j) for j, plume in enumerate(upward)
    ]
    return torch.stack(rotated), str(place)


def _windows(velocity: Tensor, start: int, stop: int, steps: int) -> TensorDataset:
    """Every run of `steps` target frames in [start, stop), with the frame before it as the input."""
    clips = torch.cat([velocity[:, t - 1 : t + steps] for t in range(start, stop - steps + 1)])
    return TensorDataset(clips[:, 0].contiguous(), clips[:, 1:].contiguous())


Name = tuple[int, ...]
"""The numbers in the name of a published file."""

# The simulations that the study trains on, and those of its domain test.
_HELD_OUT: dict[str, list[Name]] = {
    "rotation": [(k, (k - 1) % 4) for k in (5, 6, 10, 13, 14, 15, 18, 20, 21, 24)],
    "translation": [
        (8, 25),
        (16, 10),
        (16, 25),
        (24, 5),
        (24, 20),
        (24, 25),
        (32, 5),
        (32, 20),
        (40, 10),
        (40, 20),
    ],
    "scale": [(i,) for i in (5, 6, 16, 17, 21, 22, 23, 30, 32, 33)],
}
_SIMULATIONS: dict[str, list[Name]] = {
    "rotation": [(k, (k - 1) % 4) for k in range(1, 37) if k != 32],  # the study uses that one nowhere
    "translation": [(x, y) for x in range(8, 64, 8) for y in range(5, 30, 5)],
    "scale": [(i,) for i in range(38)],
}
# Where its training, validation and future targets start, and where the future and the domain targets end.
_LENGTH, _BOUNDARIES = 310, (12, 172, 212, 281, 131)


@staged
def smoke_family(
    data_dir: Location,
    symmetry: str,
    resolution: int = 32,
    length: int = 100,
    rollout: int = 6,
    train_rollout: int = 1,
    source: str = "simulated",
    mirror: str | None = None,
    frames: int = 1,
) -> Load:
    """Smoke plumes that differ by a rotation, a translation or a scaling, and in their buoyancy.

    These are the sets of Wang, Walters and Yu (2022). Training, validation and the future test follow each
    other in the same simulations, and `more_tests["domain"]` has the held-out simulations. Arguments that are
    not listed are those of `smoke_plumes`.

    Args:
        symmetry: `rotation`, `translation` or `scale`.
        length: The frames that the splits are spread over. They are the study's at 310, and in proportion.
        frames: The input frames of an example.

    Returns:
        Velocities: inputs `[frames * 2, y, x]` and targets `[steps, 2, y, x]`.
    """
    data_dir = as_path(data_dir)
    check_choice("data.symmetry", symmetry, _SIMULATIONS)
    check_integer("data.resolution", resolution, least=8)
    check_integer("data.length", length, least=8)
    check_integer("task.frames", frames)
    check_source(source, resolution)
    start, val, future, stop, domain_stop = (round(at * length / _LENGTH) for at in _BOUNDARIES)
    start = max(start, frames)
    check_integer("data.rollout", rollout)
    check_integer("data.train_rollout", train_rollout)
    if train_rollout > val - start or rollout > min(future - val, domain_stop - start):
        raise InputError(
            f"data.length={length} and task.frames={frames} leave {max(0, val - start)} target frames for "
            f"data.train_rollout={train_rollout}, and {max(0, min(future - val, domain_stop - start))} for "
            f"data.rollout={rollout}. Raise data.length, or lower the others."
        )
    names = _SIMULATIONS[symmetry]
    check_plumes_fit(len(names), resolution, stop)

    def load() -> Splits:
        facts = {}
        if source == "simulated":
            velocity = cached_velocity(
                data_dir / "smoke" / f"{symmetry}_{resolution}x{resolution}_{stop}frames_v1.npz",
                (len(names), stop, 2, resolution, resolution),
                lambda: {"velocity": _simulate_family(symmetry, resolution, stop).numpy()},
            )
            plumes = list(velocity)
        else:
            files = [f"raw_data_{'_'.join(map(str, name))}.pt" for name in names]
            plumes, place = read_published(data_dir, f"Smoke/{symmetry.title()}.zip", files, stop, mirror)
            facts["source"] = str(place)
            for i, plume in enumerate(plumes):
                # The scale set was interpolated from finer grids, so its values lie on no faces any more.
                plumes[i] = coarsened(plume if symmetry == "scale" else at_centres(plume), resolution)

        def examples(held_out: bool, times: range, steps: int) -> ForecastWindows:
            chosen = [
                p for p, name in zip(plumes, names, strict=True) if (name in _HELD_OUT[symmetry]) == held_out
            ]
            return ForecastWindows([(plume, times) for plume in chosen], frames, steps)

        return Splits(
            examples(False, range(start, val), train_rollout),
            examples(False, range(val, future), rollout),
            examples(False, range(future, stop), rollout),
            facts,
            {"domain": examples(True, range(start, domain_stop), rollout)},
        )

    return load


def _simulate_family(symmetry: str, resolution: int, steps: int) -> Tensor:
    """`[simulation, frame, (x, y), y, x]`."""
    names = _SIMULATIONS[symmetry]
    if symmetry == "rotation":
        upward = simulate_plumes([0.01 * k for k, _ in names], resolution, steps, dt=1)
        return torch.stack(
            [VELOCITY.transform(plume, j) for plume, (_, j) in zip(upward, names, strict=True)]
        )
    if symmetry == "translation":
        inflows = [Inflow(x, y, 5) for x, y in names]
        return simulate_plumes([0.1] * len(names), resolution, steps, inflows, right_half=2)
    # A plume s times as large is the same flow if its buoyancy is s times as strong. The square breaks that.
    scales = [0.4 + 0.04 * i for (i,) in names]
    return simulate_plumes(
        [0.1 * s**2 for s in scales], resolution, steps, [Inflow(32, 5 * s, 5 * s) for s in scales]
    )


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
    with_smoke: bool = False,
) -> Tensor:
    """Velocities `[plume, step, (x, y), y, x]` at cell centres, of plumes that rise along +y in a closed box.

    The box is 64 units wide at any resolution. All plumes run as one batch, from one inflow each or all
    from the usual one. `dt` is the velocity's time step, and buoyancy is `right_half` times as strong
    where x > 32. Pressure is found by a cosine transform if `direct`, and else by conjugate gradients, which
    are slower and stall on strong plumes. `with_smoke` adds the smoke's density as a third channel.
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
            frame = velocity.at_centers().values.native("plume,vector,y,x")
            density = [smoke.values.native("plume,y,x")[:, None]] if with_smoke else []
            frames.append(torch.cat([frame, *density], dim=1))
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
