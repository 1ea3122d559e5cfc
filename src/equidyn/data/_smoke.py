"""The varying-equivariance smoke set (Wang, Walters and Yu 2022)."""

import zipfile
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from torch.utils.data import TensorDataset

from equidyn.data._plumes import simulate_plumes
from equidyn.data._splits import Splits
from equidyn.errors import InputError, check_integer
from equidyn.files import replacing
from equidyn.symmetry import FieldType

_VELOCITY = FieldType("c4", ["vector"])
_DROPPED, _FRAMES = 10, 50
_VAL_START, _TEST_START = 30, 40


def smoke_plumes(
    data_dir: Path, level: int = 0, resolution: int = 32, rollout: int = 6, train_rollout: int = 1
) -> Splits:
    """Four plumes, a quarter turn apart; direction j has the buoyancy 0.005 (2 + j * level).

    The 50 frames are split 30/10/10 in time, by target: an input may be the last frame of the split
    before. An example has `train_rollout` target frames in training, and `rollout` otherwise.
    """
    check_integer("data.level", level, least=0, most=9)
    check_integer("data.resolution", resolution, least=8)
    check_integer("data.rollout", rollout, most=_FRAMES - _TEST_START)
    check_integer("data.train_rollout", train_rollout, most=_VAL_START - 1)
    velocity = _cached(
        data_dir / "smoke" / f"level{level}_{resolution}x{resolution}_v1.npz", level, resolution
    )
    return Splits(
        _windows(velocity, 1, _VAL_START, train_rollout),
        _windows(velocity, _VAL_START, _TEST_START, rollout),
        _windows(velocity, _TEST_START, _FRAMES, rollout),
        {"equivariance_error": data_equivariance_error(velocity)},
    )


def data_equivariance_error(velocity: Tensor) -> float:
    """The mean absolute difference between two directions once turned back, over all six pairs."""
    upward = [_VELOCITY.transform(plume, _VELOCITY.group.inverse(j)) for j, plume in enumerate(velocity)]
    return torch.stack([(a - b).double().abs().mean() for a, b in combinations(upward, 2)]).mean().item()


def _generate(level: int, resolution: int) -> Tensor:
    """`[direction, frame, (x, y), y, x]`. Equal buoyancies share a simulation, so level 0 is exact."""
    buoyancies = [0.005 * (2 + j * level) for j in range(4)]
    distinct = sorted(set(buoyancies))
    plumes = simulate_plumes(distinct, resolution, _DROPPED + _FRAMES)[:, _DROPPED:]
    if not plumes.isfinite().all():
        raise InputError(f"The smoke simulation blew up at data.resolution={resolution}. Choose another.")
    return torch.stack([_VELOCITY.transform(plumes[distinct.index(b)], j) for j, b in enumerate(buoyancies)])


def _cached(path: Path, level: int, resolution: int) -> Tensor:
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():  # or another process made it while this one waited
                    velocity = _generate(level, resolution)
                    with replacing(path) as scratch, scratch.open("wb") as file:
                        error = data_equivariance_error(velocity)
                        np.savez(file, velocity=velocity.numpy(), equivariance_error=error)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Choose another data_dir.") from None
    try:
        with zipfile.ZipFile(path) as archive, archive.open("velocity.npy") as member:  # checks the CRC
            array = np.lib.format.read_array(member, allow_pickle=False)
        if array.shape != (4, _FRAMES, 2, resolution, resolution) or not np.isfinite(array).all():
            raise ValueError(f"it holds no finite array of the right shape, but {array.shape}")
    except Exception as error:  # zipfile and NumPy have many types for a broken file
        raise InputError(f"{path} is damaged ({error}). Delete it, and it will be simulated again.") from None
    return torch.from_numpy(array.astype(np.float32))


def _windows(velocity: Tensor, start: int, stop: int, steps: int) -> TensorDataset:
    """Every run of `steps` target frames in [start, stop), with the frame before it as the input."""
    clips = torch.cat([velocity[:, t - 1 : t + steps] for t in range(start, stop - steps + 1)])
    return TensorDataset(clips[:, 0].contiguous(), clips[:, 1:].contiguous())
