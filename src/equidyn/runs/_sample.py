"""sample.npz: what a run's model predicts for one test example, beside the truth."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from equidyn.errors import InputError, first_line
from equidyn.files import replacing

SAMPLE = "sample.npz"
_MAX_CHANNELS, _MAX_SIDE = 4, 128


@dataclass(frozen=True)
class Sample:
    """Planes of a true and a predicted field.

    Attributes:
        planes: Arrays `[2, channels, rows, columns]` of the truth and the prediction, by the axis across
            which they are cut: "z" for a 2D field, and "z", "y" and "x" through the middle of a 3D one.
        channels: Their names.
        shape: The whole field's `(z,) y, x`.
        description: Of the example.
        step: Of the weights.
    """

    planes: dict[str, np.ndarray]
    channels: list[str]
    shape: tuple[int, ...]
    description: str
    step: int

    @classmethod
    def of(
        cls, truth: np.ndarray, prediction: np.ndarray, channels: Sequence[str], description: str, step: int
    ) -> Self:
        """From fields `[channels, (z,) y, x]`. It keeps 4 channels, and evenly spaced cells, 128 a side."""
        pair, shape = np.stack([truth[:_MAX_CHANNELS], prediction[:_MAX_CHANNELS]]), truth.shape[1:]
        planes = {"z": pair}
        if len(shape) == 3:
            planes = {name: pair.take(shape[i] // 2, axis=2 + i) for i, name in enumerate("zyx")}
        stride = -(-max(shape) // _MAX_SIDE)
        planes = {name: plane[..., ::stride, ::stride] for name, plane in planes.items()}
        return cls(planes, list(channels[:_MAX_CHANNELS]), shape, description, step)

    def write(self, folder: Path) -> None:
        facts = {
            "channels": self.channels,
            "shape": self.shape,
            "description": self.description,
            "step": self.step,
        }
        with replacing(folder / SAMPLE) as scratch, scratch.open("wb") as file:
            np.savez_compressed(file, **self.planes, **facts)  # type: ignore[arg-type]

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises InputError if the file is missing or damaged."""
        try:
            with (folder / SAMPLE).open("rb") as file, np.load(file, allow_pickle=False) as stored:
                planes = {name: stored[name] for name in "zyx" if name == "z" or name in stored}
                facts = stored["channels"].tolist(), tuple(stored["shape"].tolist())
                return cls(planes, *facts, str(stored["description"]), int(stored["step"]))
        except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"Cannot read {folder / SAMPLE}: {first_line(error)}. Delete it, and write it again with "
                "equidyn report --predict."
            ) from None
