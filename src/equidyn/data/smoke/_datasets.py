"""The smoke data sets of Wang, Walters and Yu (2022), whose symmetry is broken by the forcing."""

from itertools import combinations
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from equidyn.data._cache import cached_velocity
from equidyn.data._splits import Load, Splits, staged
from equidyn.data._windows import ForecastWindows
from equidyn.data.smoke._plumes import (
    VELOCITY,
    Inflow,
    at_centres,
    check_plumes_fit,
    check_source,
    coarsened,
    read_published,
    simulate_plumes,
    upright,
)
from equidyn.errors import InputError, check_choice, check_integer

_DROPPED, _FRAMES = 10, 50
_VAL_START, _TEST_START = 30, 40


@staged
def smoke_plumes(
    data_dir: Path,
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
    check_integer("data.level", level, least=0, most=9)
    check_integer("data.resolution", resolution, least=8)
    check_integer("data.rollout", rollout, most=_FRAMES - _TEST_START)
    check_integer("data.train_rollout", train_rollout, most=_VAL_START - 1)
    check_source(source, resolution)
    check_plumes_fit(4, resolution, _DROPPED + _FRAMES)

    def load() -> Splits:
        facts = {}
        if source == "simulated":
            velocity = cached_velocity(
                data_dir / "smoke" / f"level{level}_{resolution}x{resolution}_v1.npz",
                (4, _FRAMES, 2, resolution, resolution),
                lambda: _generate(level, resolution),
            )
        else:
            velocity, facts["source"] = _published(data_dir, level, resolution, mirror)
        return Splits(
            _windows(velocity, 1, _VAL_START, train_rollout),
            _windows(velocity, _VAL_START, _TEST_START, rollout),
            _windows(velocity, _TEST_START, _FRAMES, rollout),
            {"equivariance_error": data_equivariance_error(velocity), **facts},
        )

    return load


def data_equivariance_error(velocity: Tensor) -> float:
    """The mean absolute difference between two directions once rotated back, over all six pairs."""
    upward = [VELOCITY.transform(plume, VELOCITY.group.inverse(j)) for j, plume in enumerate(velocity)]
    return torch.stack([(a - b).double().abs().mean() for a, b in combinations(upward, 2)]).mean().item()


def _generate(level: int, resolution: int) -> dict[str, Any]:
    """`[direction, frame, (x, y), y, x]`. Equal buoyancies share a simulation, so level 0 is exact."""
    buoyancies = [0.005 * (2 + j * level) for j in range(4)]
    distinct = sorted(set(buoyancies))
    # Stored runs have the fingerprint of the iterative solve.
    plumes = simulate_plumes(distinct, resolution, _DROPPED + _FRAMES, direct=False)[:, _DROPPED:]
    velocity = torch.stack(
        [VELOCITY.transform(plumes[distinct.index(b)], j) for j, b in enumerate(buoyancies)]
    )
    return {"velocity": velocity.numpy(), "equivariance_error": data_equivariance_error(velocity)}


def _published(data_dir: Path, level: int, resolution: int, mirror: str | None) -> tuple[Tensor, str]:
    names = [f"E_{level}/raw_data_{j}.pt" for j in range(4)]
    plumes, place = read_published(data_dir, "equivariance_test.zip", names, _FRAMES, mirror)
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
    data_dir: Path,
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
