"""Many smoke plumes at one level of symmetry, of which whole simulations are held out."""

from collections.abc import Sequence

import torch
from torch import Tensor

from equidyn.data._cache import cached_velocity
from equidyn.data._splits import Load, Splits, staged
from equidyn.data._windows import ForecastWindows
from equidyn.data.smoke import (
    DROPPED,
    FRAMES,
    VELOCITY,
    Inflow,
    check_plumes_fit,
    level_buoyancy,
    simulate_plumes,
)
from equidyn.errors import InputError, check_choice, check_integer
from equidyn.files import Location, as_path
from equidyn.seeds import private_generator

_TRAIN, _VAL, _TEST = 16, 4, 16  # simulations; each split has as many in every direction
_ROLLOUTS = 4  # of a held-out simulation
_LEAST_INFLOW, _GREATEST_INFLOW = Inflow(20, 6, 4), Inflow(44, 12, 6)
# For the subgroup that the forcing keeps: how many times `level` is added to each direction's buoyancy.
_STEPS = {"c1": (0, 1, 2, 3), "c2": (0, 3, 0, 3)}


@staged
def smoke_ensemble(
    data_dir: Location,
    level: int = 0,
    keeps: str = "c1",
    resolution: int = 32,
    rollout: int = 6,
    train_rollout: int = 1,
    seed: int = 0,
) -> Load:
    """The plumes of `smoke_plumes` from random inflows: 16 to train on, 4 to validate and 16 to test.

    Simulation i has direction i mod 4, and an inflow of its own. So at level 0 the distribution is symmetric,
    and the sample is not. All splits cover the same times. Arguments that are not listed, and the shapes, are
    those of `smoke_plumes`.

    Args:
        keeps: The symmetry that is left above level 0. With `c1`, direction j has the buoyancy
            `0.005 * (2 + j * level)`. With `c2`, opposite directions are alike: 0 and 2 have the weakest of
            those buoyancies, and 1 and 3 the strongest.
        seed: Draws the inflows, which are the same at every level.
    """
    data_dir = as_path(data_dir)
    check_integer("data.level", level, least=0, most=9)
    check_choice("data.keeps", keeps, _STEPS)
    if keeps != "c1" and not level:
        raise InputError(f"Level 0 keeps every rotation. For data.keeps={keeps}, raise data.level.")
    check_integer("data.resolution", resolution, least=8)
    check_integer("data.rollout", rollout, most=(FRAMES - 1) // _ROLLOUTS)
    check_integer("data.train_rollout", train_rollout, most=FRAMES - 1)
    check_integer("data.seed", seed, least=0)
    count = _TRAIN + _VAL + _TEST
    check_plumes_fit(count, resolution, DROPPED + FRAMES)

    def load() -> Splits:
        buoyancies = [level_buoyancy(level, _STEPS[keeps][i % 4]) for i in range(count)]
        velocity = cached_velocity(
            data_dir / "smoke" / f"ensemble{seed}_level{level}_{keeps}_{resolution}x{resolution}_v1.npz",
            (count, FRAMES, 2, resolution, resolution),
            lambda: {"velocity": _simulate(buoyancies, resolution, seed).numpy()},
        )
        train, val, test = velocity.split([_TRAIN, _VAL, _TEST])
        return Splits(
            ForecastWindows([(plume, range(1, FRAMES)) for plume in train], 1, train_rollout),
            _rollouts(val, rollout),
            _rollouts(test, rollout),
        )

    return load


def _simulate(buoyancies: Sequence[float], resolution: int, seed: int) -> Tensor:
    """`[simulation, frame, (x, y), y, x]`."""
    least, greatest = torch.tensor([_LEAST_INFLOW, _GREATEST_INFLOW], dtype=torch.float32, device="cpu")
    draws = torch.rand(len(buoyancies), 3, generator=private_generator(seed, "inflows"), device="cpu")
    inflows = [Inflow(*row) for row in least.lerp(greatest, draws).tolist()]
    upward = simulate_plumes(buoyancies, resolution, DROPPED + FRAMES, inflows)[:, DROPPED:]
    return torch.stack([VELOCITY.transform(plume, i % 4) for i, plume in enumerate(upward)])


def _rollouts(plumes: Tensor, steps: int) -> ForecastWindows:
    """Evenly spaced from the first frame to the last, so no two share a target."""
    starts = [1 + i * (FRAMES - 1 - steps) // (_ROLLOUTS - 1) for i in range(_ROLLOUTS)]
    return ForecastWindows([(plume, range(at, at + steps)) for at in starts for plume in plumes], 1, steps)
