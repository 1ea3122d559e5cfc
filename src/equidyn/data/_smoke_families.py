"""Smoke sets whose symmetry is broken by the forcing (Wang, Walters and Yu 2022)."""

from pathlib import Path

import torch
from torch import Tensor

from equidyn.data._cache import cached_velocity
from equidyn.data._plumes import Inflow, check_plumes_fit, simulate_plumes
from equidyn.data._published import VELOCITY, at_centres, check_source, coarsened, read_published
from equidyn.data._splits import Splits
from equidyn.data._staged import Load, staged
from equidyn.data._windows import Forecasts
from equidyn.errors import InputError, check_choice, check_integer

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
_ALL: dict[str, list[Name]] = {
    "rotation": [(k, (k - 1) % 4) for k in range(1, 37) if k != 32],  # the study uses that one nowhere
    "translation": [(x, y) for x in range(8, 64, 8) for y in range(5, 30, 5)],
    "scale": [(i,) for i in range(38)],
}
# Where its training, validation and future targets start, and where the future and the domain targets end.
_LENGTH, _MARKS = 310, (12, 172, 212, 281, 131)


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
    """Plumes that differ by a rotation, a translation or a scaling, and in their buoyancy.

    Training, validation and the future test follow each other in the same simulations, and
    `more_tests["domain"]` has the others. The times are the study's at `length=310`, and in proportion.
    """
    check_choice("data.symmetry", symmetry, _ALL)
    check_integer("data.resolution", resolution, least=8)
    check_integer("data.length", length, least=8)
    check_integer("task.frames", frames)
    check_source(source, resolution)
    start, val, future, stop, domain_stop = (round(mark * length / _LENGTH) for mark in _MARKS)
    start = max(start, frames)
    check_integer("data.rollout", rollout)
    check_integer("data.train_rollout", train_rollout)
    if train_rollout > val - start or rollout > min(future - val, domain_stop - start):
        raise InputError(
            f"data.length={length} and task.frames={frames} leave {max(0, val - start)} target frames for "
            f"data.train_rollout={train_rollout}, and {max(0, min(future - val, domain_stop - start))} for "
            f"data.rollout={rollout}. Raise data.length, or lower the others."
        )
    names = _ALL[symmetry]
    check_plumes_fit(len(names), resolution, stop)

    def load() -> Splits:
        facts = {}
        if source == "simulated":
            velocity = cached_velocity(
                data_dir / "smoke" / f"{symmetry}_{resolution}x{resolution}_{stop}frames_v1.npz",
                (len(names), stop, 2, resolution, resolution),
                lambda: {"velocity": _simulate(symmetry, resolution, stop).numpy()},
            )
            plumes = list(velocity)
        else:
            files = [f"raw_data_{'_'.join(map(str, name))}.pt" for name in names]
            plumes, place = read_published(data_dir, f"Smoke/{symmetry.title()}.zip", files, stop, mirror)
            facts["source"] = str(place)
            for i, plume in enumerate(plumes):
                # The scale set was interpolated from finer grids, so its values lie on no faces any more.
                plumes[i] = coarsened(plume if symmetry == "scale" else at_centres(plume), resolution)

        def examples(held_out: bool, times: range, steps: int) -> Forecasts:
            chosen = [
                p for p, name in zip(plumes, names, strict=True) if (name in _HELD_OUT[symmetry]) == held_out
            ]
            return Forecasts([(plume, times) for plume in chosen], frames, steps)

        return Splits(
            examples(False, range(start, val), train_rollout),
            examples(False, range(val, future), rollout),
            examples(False, range(future, stop), rollout),
            facts,
            {"domain": examples(True, range(start, domain_stop), rollout)},
        )

    return load


def _simulate(symmetry: str, resolution: int, steps: int) -> Tensor:
    """`[simulation, frame, (x, y), y, x]`."""
    names = _ALL[symmetry]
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
