"""The varying-equivariance smoke set (Wang, Walters and Yu 2022)."""

from itertools import combinations
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from equidyn.data._cache import cached_velocity
from equidyn.data._plumes import check_plumes_fit, simulate_plumes
from equidyn.data._published import VELOCITY, at_centres, check_source, coarsened, read_published, upright
from equidyn.data._splits import Splits
from equidyn.data._staged import Load, staged
from equidyn.errors import check_integer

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
    """Four plumes, a quarter turn apart; direction j has the buoyancy 0.005 (2 + j * level).

    The 50 frames are split 30/10/10 in time, by target: an input may be the last frame of the split
    before. An example has `train_rollout` target frames in training, and `rollout` otherwise.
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
    """The mean absolute difference between two directions once turned back, over all six pairs."""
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
    turned = [
        VELOCITY.transform(coarsened(at_centres(plume), resolution), j) for j, plume in enumerate(upward)
    ]
    return torch.stack(turned), str(place)


def _windows(velocity: Tensor, start: int, stop: int, steps: int) -> TensorDataset:
    """Every run of `steps` target frames in [start, stop), with the frame before it as the input."""
    clips = torch.cat([velocity[:, t - 1 : t + steps] for t in range(start, stop - steps + 1)])
    return TensorDataset(clips[:, 0].contiguous(), clips[:, 1:].contiguous())
