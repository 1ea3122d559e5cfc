"""The simulated turbulence's statistics and energy spectrum, as docs/turbulence.md shows them.

With --peer, also 20 time steps beside fluidsim's, which `pip install "fluidsim[fft]"` provides.
"""

import argparse
import contextlib
import importlib
import io
import math
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from equidyn.data._turbulence import NavierStokes, forced_flow, random_start, simulate_turbulence

CASES = ((32, 50, 0.0), (32, 50, 0.8), (64, 50, 0.0))  # resolution, length, anisotropy


def describe(frames: Tensor, flow: NavierStokes) -> tuple[dict[str, float], Tensor]:
    """Means over the frames: statistics, and the energy E(k) of each shell k = 1, 2, ... that is whole."""
    energies, moments, missed = torch.zeros_like(flow.k2), torch.zeros(2), 0.0
    for frame in frames:
        state = flow.state(frame.double())
        stretching = flow.velocity(1j * flow.k * state)
        energies += flow.energies(state) / len(frames)
        moments += torch.stack([(stretching**power).mean() for power in (2, 3)]) / len(frames)
        coarse = torch.nn.functional.avg_pool3d(frame[None], 4)
        wrapped = torch.nn.functional.pad(coarse, (1,) * 6, "circular")
        smooth = torch.nn.functional.interpolate(wrapped, scale_factor=4, mode="trilinear")
        missed += (
            smooth[0, :, 4:-4, 4:-4, 4:-4] - frame
        ).square().sum().item() / frames.square().sum().item()
    energy, dissipation = energies.sum().item(), 2 * flow.viscosity * (flow.k2 * energies).sum().item()
    statistics = {
        "energy": energy,
        "dissipation": dissipation,
        "Taylor Reynolds number": energy * math.sqrt(20 / 3 / flow.viscosity / dissipation),
        "skewness": (moments[1] / moments[0] ** 1.5).item(),
        "share of z": (frames[:, 2].square().sum() / frames.square().sum()).item(),
        "energy that trilinear upsampling misses": missed,
    }
    shells = torch.bincount(flow.k2.sqrt().round().long().flatten(), energies.flatten())
    return statistics, shells[1 : flow.size // 2]


def draw(path: Path) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(
        xscale="log", yscale="log", xlabel="wavenumber k", ylabel="energy spectrum E(k)"
    )
    for resolution, length, anisotropy in CASES:
        start = time.process_time()
        frames = simulate_turbulence(resolution, length, anisotropy, seed=0)
        seconds = time.process_time() - start
        statistics, spectrum = describe(frames, forced_flow(resolution, anisotropy, torch.float64))
        label = f"resolution {resolution}" + (f", anisotropy {anisotropy}" if anisotropy else "")
        print(f"{label}: {seconds:.0f} s of CPU,", ", ".join(f"{k} {v:.3g}" for k, v in statistics.items()))
        axes.plot(np.arange(1, len(spectrum) + 1), spectrum, ".--" if anisotropy else ".-", label=label)
    k = np.array([1, 32])
    axes.plot(
        k, 1.5 * 0.1 ** (2 / 3) * k ** (-5 / 3), "k:", label=r"Kolmogorov: $1.5\,\epsilon^{2/3} k^{-5/3}$"
    )
    axes.set_xticks([1, 2, 4, 8, 16, 32], ["1", "2", "4", "8", "16", "32"])
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def compare_with_fluidsim(steps: int = 20, dt: float = 0.05) -> None:
    """Unforced, from one start. Its 2/3 rule on 48^3 points keeps the modes that ours keeps."""
    exact, flow = NavierStokes(32, 0.0115, dtype=torch.float64), NavierStokes(32, 0.0115)
    solver = importlib.import_module("fluidsim.solvers.ns3d.solver").Simul
    settings = solver.create_default_params()
    settings.oper.nx = settings.oper.ny = settings.oper.nz = 48
    settings.oper.Lx = settings.oper.Ly = settings.oper.Lz = 2 * math.pi
    settings.oper.truncation_shape, settings.oper.coef_dealiasing = "spherical", 2 / 3 - 1e-9
    settings.nu_2, settings.init_fields.type, settings.output.HAS_TO_SAVE = flow.viscosity, "in_script", False
    settings.time_stepping.USE_CFL, settings.time_stepping.deltat0 = False, dt
    with contextlib.redirect_stdout(io.StringIO()):
        peer = solver(settings)
    state = random_start(exact, 0)
    peer.state.init_statephys_from(
        **dict(zip(("vx", "vy", "vz"), exact._to_fine_grid(state).numpy(), strict=True))
    )
    peer.state.statespect_from_statephys()
    single, theirs, ours = state.to(torch.complex64), 0.0, 0.0
    for _ in range(steps):
        start = time.process_time()
        peer.time_stepping.one_time_step_computation()
        middle = time.process_time()
        single = flow.advance(single, dt)
        theirs, ours = theirs + middle - start, ours + time.process_time() - middle
        state = exact.advance(state, dt)
    error = np.abs(np.array(peer.state.state_phys) - exact._to_fine_grid(state).numpy()).max()
    print(f"fluidsim: difference {error:.1e} in float64; step time, ours over its, {ours / theirs:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", type=Path, default=Path("docs/turbulence_spectrum.png"))
    parser.add_argument("--peer", action="store_true")
    arguments = parser.parse_args()
    if arguments.peer:
        compare_with_fluidsim()
    draw(arguments.figure)
