"""Frames of the smoke set."""

from collections.abc import Mapping, Sequence

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from equidyn.errors import InputError
from equidyn.plots._style import RC

_BOX = 64


def smoke(plumes: Mapping[str, np.ndarray], frames: Sequence[int] = (0, 12, 25, 37, 49)) -> Figure:
    """The speed and the streamlines of each plume, a row each. A plume is `[frame, (x, y), y, x]`."""
    for name, plume in plumes.items():
        if plume.ndim != 4 or plume.shape[1] != 2 or len(plume) <= max(frames):
            raise InputError(
                f"The plume {name!r} has the shape {plume.shape}. Pass (frame, 2, y, x), "
                f"with over {max(frames)} frames."
            )
    shown = {name: np.asarray(plume, float)[list(frames)] for name, plume in plumes.items()}
    fastest = max(np.linalg.norm(plume, axis=1).max() for plume in shown.values())
    with mpl.rc_context(RC | {"axes.grid": False}):
        figure = Figure((7, 1.22 * len(shown) + 0.75), layout="constrained")
        grid = figure.subplots(len(shown), len(frames), sharex=True, sharey=True, squeeze=False)
        for row, (name, plume) in zip(grid, shown.items(), strict=True):
            y, x = ((np.arange(side) + 0.5) * _BOX / side for side in plume.shape[2:])
            for axes, velocity in zip(row, plume, strict=True):
                speed = np.linalg.norm(velocity, axis=0)
                image = axes.imshow(speed, origin="lower", extent=(0, _BOX, 0, _BOX), vmin=0, vmax=fastest)
                axes.streamplot(x, y, *velocity, density=0.45, color="white", linewidth=0.35, arrowsize=0.4)
                axes.set(xlim=(0, _BOX), ylim=(0, _BOX), xticks=[0, 32, 64], yticks=[0, 32, 64])
            row[0].set_ylabel(f"{name}\ny")
        for top, bottom, frame in zip(grid[0], grid[-1], frames, strict=True):
            top.set_title(f"Frame {frame}")
            bottom.set_xlabel("x")
        figure.colorbar(image, ax=grid, label="Speed", shrink=0.8, aspect=30)
        sides = " \N{MULTIPLICATION SIGN} ".join(map(str, plume.shape[2:]))
        figure.suptitle(
            f"Smoke plumes in a box of side {_BOX}, simulated on {sides} cells",
            x=0.008,
            ha="left",
            fontsize=RC["font.size"],
        )
    return figure
