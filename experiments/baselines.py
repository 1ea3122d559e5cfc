"""Score the study's trivial baselines, on the test set of each data set and seed that a stored run has.

    python experiments/baselines.py

It adds the missing rows to baselines.csv. Run it from the top of the checkout, on the machine that trained.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from verdicts import tidy

import equidyn
from equidyn.data import Splits, smoke_ensemble, turbulence

FOLDER = Path(__file__).parent
SMOKE_SIZES = (3, 5, 11)  # the last is the networks' receptive field
FACTOR = 4


def neighbourhoods(fields: Tensor, size: int) -> Tensor:
    """`[batch, (z,) y, x, channels * taps]` in float64. The border's values continue beyond it."""
    dim = fields.ndim - 2
    fields = nn.functional.pad(fields.double(), [size // 2] * 2 * dim, mode="replicate")
    for axis in range(2, 2 + dim):
        fields = fields.unfold(axis, size, 1)
    return fields.movedim(1, 1 + dim).flatten(1 + dim)


def fit_stencil(pairs: Iterator[tuple[Tensor, Tensor]], size: int) -> Tensor:
    """The least-squares map from a pixel's neighbourhood to its target channels."""
    gram, moments = torch.zeros(()), torch.zeros(())
    for inputs, targets in pairs:
        rows = neighbourhoods(inputs, size).flatten(0, -2)
        gram = gram + rows.T @ rows
        moments = moments + rows.T @ targets.double().movedim(1, -1).flatten(0, -2)
    return torch.linalg.pinv(gram, hermitian=True) @ moments


def apply_stencil(stencil: Tensor, fields: Tensor, size: int) -> Tensor:
    return (neighbourhoods(fields, size) @ stencil).movedim(-1, 1)


def smoke_errors(splits: Splits) -> dict[str, float]:
    """The RMSE of a rollout. The stencil has the size that validates best."""

    def rmse(examples: object, stencil: Tensor | None, size: int = 0) -> float:
        squares = []
        for frame, targets in DataLoader(examples):
            for target in targets.unbind(1):
                frame = frame if stencil is None else apply_stencil(stencil, frame, size)
                squares.append((frame - target).square().mean().item())
        return math.sqrt(sum(squares) / len(squares))

    fitted = [(fit_stencil(((x, y[:, 0]) for x, y in DataLoader(splits.train)), n), n) for n in SMOKE_SIZES]
    best = min(fitted, key=lambda pair: rmse(splits.val, *pair))
    return {"persistence": rmse(splits.test, None), "stencil": rmse(splits.test, *best)}


def by_block(fine: Tensor) -> Tensor:
    """A coarse grid, whose channels are the fine cells of each block."""
    for axis in (2, 3, 4):
        fine = fine.unfold(axis, FACTOR, FACTOR)
    return fine.movedim(1, 4).flatten(4).movedim(-1, 1)


def turbulence_errors(splits: Splits) -> dict[str, float]:
    """The MAE of trilinear interpolation, and of a 3x3x3 stencil on the three coarse frames."""
    stencil = fit_stencil(((x, by_block(y)) for x, y in DataLoader(splits.train, 64)), 3)
    coarse, fine = next(iter(DataLoader(splits.test, len(splits.test))))
    interpolated = nn.functional.interpolate(coarse[:, 3:6], scale_factor=FACTOR, mode="trilinear")
    return {
        "interpolation": (interpolated - fine).abs().mean().item(),
        "stencil": (apply_stencil(stencil, coarse, 3) - by_block(fine)).abs().mean().item(),
    }


def errors(task: str, data: str, seed: int) -> dict[str, float]:
    if task == "turbulence":
        return turbulence_errors(turbulence("data", frames=3, factor=FACTOR))
    level, _, keeps = data.removeprefix("level ").partition(", ")
    return smoke_errors(smoke_ensemble("data", int(level), keeps.lower() or "c1", resolution=64, seed=seed))


def main() -> None:
    file, keys = FOLDER / "baselines.csv", ["task", "data", "seed"]
    rows = pd.read_csv(file).to_dict("records") if file.exists() else []
    runs = tidy(equidyn.load_runs(sorted(FOLDER.glob("*/width*.zip"))))
    known = {tuple(row[key] for key in keys) for row in rows}
    for case in sorted(set(runs[keys].itertuples(index=False, name=None)) - known):
        for baseline, error in errors(*case).items():
            rows.append(dict(zip(keys, case, strict=True)) | {"baseline": baseline, "error": error})
        pd.DataFrame(rows).sort_values([*keys, "baseline"]).to_csv(file, index=False, float_format="%.6g")


if __name__ == "__main__":
    main()
