"""Forced turbulence in a periodic cube of side 2 pi, for super-resolution, and its pseudo-spectral solver."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from tqdm import trange

from equidyn.data._cache import cached_velocity
from equidyn.data._splits import Load, Splits, staged
from equidyn.data._windows import (
    SuperResolutionWindows,
    check_fractions,
    check_grid,
    check_patches,
    check_super_resolution,
    split_ranges,
)
from equidyn.errors import InputError, check_integer, check_number
from equidyn.files import Location, as_path
from equidyn.memory import check_fits
from equidyn.seeds import private_generator

POWER = 0.1
INTERVAL = 0.3
_SPIN_UP = 25  # intervals


@staged
def turbulence(
    data_dir: Location,
    resolution: int = 32,
    length: int = 50,
    anisotropy: float = 0.0,
    seed: int = 0,
    patch: int | None = 16,
    stride: int | None = 4,
    val_fraction: float = 0.15,
    test_fraction: float = 0.15,
    frames: int = 3,
    factor: int = 4,
    periodic: bool = False,
) -> Load:
    """Simulated 3D turbulence to super-resolve, split in time.

    The incompressible Navier-Stokes equations are forced at large scales, with the power shared among the
    components x, y and z as `(1 - anisotropy) : (1 - anisotropy) : (1 + 2 * anisotropy)`.

    Args:
        data_dir: Where the simulation is cached.
        resolution: The cells along a side; even.
        length: The number of frames, which are 0.3 time units apart.
        anisotropy: From 0, which is isotropic, to below 1.
        seed: Chooses the initial flow.
        patch: The side of an example in cells, or None for the whole cube.
        stride: The cells between training patches. Other patches lie side by side.
        val_fraction: The share of the frames for validation.
        test_fraction: The share of the frames for testing.
        frames: The input frames of an example; odd.
        factor: Inputs are means over blocks of this side.
        periodic: Whether the network wraps around, which needs `patch=None`.

    Returns:
        Velocities: coarse inputs `[frames * 3, z, y, x]`, and as targets the middle frame `[3, z, y, x]` on
        the fine grid.
    """
    data_dir = as_path(data_dir)
    check_integer("data.resolution", resolution, least=8)
    if resolution % 2:
        raise InputError(f"data.resolution is {resolution}. Set it to an even number.")
    check_integer("data.length", length)
    check_integer("data.seed", seed, least=0)
    check_number("data.anisotropy", anisotropy, zero=True, below=1)
    check_fractions(val_fraction, test_fraction)
    check_super_resolution(frames, factor)
    check_patches(patch, stride, periodic)
    check_grid((resolution,) * 3, patch, factor)
    train, val, test = split_ranges(length, val_fraction, test_fraction)
    if min(len(train), len(val), len(test)) < frames:
        raise InputError(
            f"data.length={length} splits into {len(train)}, {len(val)} and {len(test)} frames, and an "
            f"example needs task.frames={frames}. Raise data.length, or change data.val_fraction and "
            "data.test_fraction."
        )
    # The frames, a quarter more to check them, and the solver's own arrays.
    check_fits(
        (15 * length + 600) * resolution**3, f"data.resolution={resolution}", "Lower it, or data.length."
    )

    def load() -> Splits:
        name = f"{resolution}cubed_{length}frames_anisotropy{float(anisotropy)}_seed{seed}_v1.npz"
        velocity = cached_velocity(
            data_dir / "turbulence" / name,
            (length, 3, resolution, resolution, resolution),
            lambda: {"velocity": simulate_turbulence(resolution, length, anisotropy, seed).numpy()},
        )
        variances = torch.stack([velocity[t].double().square().mean((1, 2, 3)) for t in train]).mean(0)
        return Splits(
            SuperResolutionWindows([(velocity, train)], frames, factor, patch, stride),
            SuperResolutionWindows([(velocity, val)], frames, factor, patch),
            SuperResolutionWindows([(velocity, test)], frames, factor, patch),
            {"energy_shares": (variances / variances.sum()).tolist()},
        )

    return load


_SPACE = (-3, -2, -1)
_FORCED_BELOW = 2.5
_COURANT = 2.0  # of dt * k_max * max|u|; the scheme is stable up to 2.8


@contextmanager
def one_thread() -> Iterator[None]:
    """For the few operations whose rounding depends on the threads. Chaos would make that another flow."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class NavierStokes:
    """du/dt = P(u x curl u + f) + viscosity * laplace u, where P removes the divergence.

    Velocities are `[(x, y, z), z, y, x]` on a grid of `size`^3 points, and a state is their real Fourier
    transform, normalised to amplitudes. It keeps the modes |k| < size / 2. The nonlinear term is dealiased
    by the 3/2 rule, so the stored grid has no empty band of wavenumbers.

    The force feeds the modes 0 < |k| < 2.5 in proportion to their velocity, at the rate that gives
    component i exactly the power `powers[i]`. Time steps are fourth-order Runge-Kutta steps, with viscosity
    in an integrating factor.
    """

    def __init__(
        self,
        size: int,
        viscosity: float,
        powers: Sequence[float] = (0, 0, 0),
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.size, self.viscosity = size, viscosity
        whole = torch.fft.fftfreq(size, dtype=torch.float64, device="cpu").mul(size).round().to(dtype)
        along_z, along_y, along_x = torch.meshgrid(whole, whole, whole[: size // 2 + 1].abs(), indexing="ij")
        self.k = torch.stack([along_x, along_y, along_z])
        self.k2 = self.k.square().sum(0)
        self._kept = self.k2 < (size / 2) ** 2
        self._copies = torch.where(along_x == 0, 1, 2).to(dtype)  # the transform omits the modes -k
        self._direction = self.k / self.k2.clamp(min=1).sqrt()
        self._forced = (slice(None), *((self.k2 > 0) & (self.k2 < _FORCED_BELOW**2)).nonzero().T)
        self._powers = self.k.new_tensor(powers)

    def state(self, velocity: Tensor) -> Tensor:
        """The divergence-free part of `velocity` in the modes that are kept."""
        return self._project(torch.fft.rfftn(velocity, dim=_SPACE, norm="forward"))

    def velocity(self, state: Tensor) -> Tensor:
        with one_thread():
            return torch.fft.irfftn(state, (self.size,) * 3, _SPACE, norm="forward")

    def energies(self, state: Tensor) -> Tensor:
        """What each mode adds to the mean of |u|^2 / 2."""
        return self._copies * state.abs().square().sum(0) / 2

    def advance(self, state: Tensor, duration: float, longest_step: float = math.inf) -> Tensor:
        """The state after `duration`, in steps as long as stability allows."""
        while duration > 0:
            first, speed = self._slope(state)
            if not math.isfinite(speed):
                raise FloatingPointError("the flow blew up")
            steps = max(1, speed * self.size / 2 / _COURANT * duration, duration / longest_step)
            dt = duration / math.ceil(steps)
            decay = (-self.viscosity * dt / 2 * self.k2).exp()
            state, first = decay * state, decay * first
            second, _ = self._slope(state + dt / 2 * first)
            third, _ = self._slope(state + dt / 2 * second)
            fourth, _ = self._slope(decay * (state + dt * third))
            state = decay * (state + dt / 6 * (first + 2 * (second + third))) + dt / 6 * fourth
            duration -= dt
        # Rounding leaves a part that belongs to no real field. No eddy drains it, and the force feeds it.
        return self.state(self.velocity(state))

    def _slope(self, state: Tensor) -> tuple[Tensor, float]:
        """du/dt without viscosity, and the highest speed."""
        velocity, vorticity = self._to_fine_grid(state), self._to_fine_grid(1j * _cross(self.k, state))
        slope = self._from_fine_grid(_cross(velocity, vorticity))
        if self._powers.any():
            large = state[self._forced]
            variances = (self._copies[self._forced[1:]] * large.abs().square()).sum(1)
            slope[self._forced] += (self._powers / variances)[:, None] * large
        return self._project(slope), velocity.square_().sum(0).max().sqrt().item()

    def _project(self, field: Tensor) -> Tensor:
        return self._kept * (field - self._direction * (self._direction * field).sum(0))

    # One axis at a time, so that the rows of zeros are never transformed.
    def _to_fine_grid(self, field: Tensor) -> Tensor:
        half = self.size // 2
        for axis in (-3, -2):
            low, high = field.split(half, axis)
            field = torch.fft.ifft(
                torch.cat([low, torch.zeros_like(low), high], axis), dim=axis, norm="forward"
            )
        return torch.fft.irfft(field, 3 * half, norm="forward")

    def _from_fine_grid(self, field: Tensor) -> Tensor:
        half = self.size // 2
        field = torch.fft.rfft(field, norm="forward")[..., : half + 1]
        for axis in (-2, -3):
            low, _, high = torch.fft.fft(field, dim=axis, norm="forward").split(half, axis)
            field = torch.cat([low, high], axis)
        return field


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return torch.stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)])


def forced_flow(resolution: int, anisotropy: float, dtype: torch.dtype = torch.float32) -> NavierStokes:
    """The viscosity puts the Kolmogorov length (viscosity^3 / power)^(1/4) at 1 / k_max."""
    shares = (1 - anisotropy, 1 - anisotropy, 1 + 2 * anisotropy)
    viscosity = (POWER * (2 / resolution) ** 4) ** (1 / 3)
    return NavierStokes(resolution, viscosity, [POWER * share / 3 for share in shares], dtype)


@one_thread()
def random_start(flow: NavierStokes, seed: int) -> Tensor:
    """Random phases, under a spectrum that is close to the developed flow's."""
    generator = private_generator(seed, "turbulence")
    state = flow.state(torch.randn(3, *[flow.size] * 3, generator=generator, device="cpu").to(flow.k))
    k = flow.k2.sqrt()
    state = state * (k > 0) * k.clamp(min=2) ** (-11 / 6) * (-2 * k / flow.size).exp()
    return state * (0.4 / flow.energies(state).sum()).sqrt()


def simulate_turbulence(resolution: int, length: int, anisotropy: float, seed: int) -> Tensor:
    """Velocities `[frame, (x, y, z), z, y, x]`, `INTERVAL` apart, after the spin-up."""
    flow = forced_flow(resolution, anisotropy)
    state = random_start(flow, seed)
    frames = flow.k.new_empty(length, 3, *[resolution] * 3)
    for frame in trange(-_SPIN_UP, length, desc="Simulating turbulence", unit="frame", mininterval=1):
        state = flow.advance(state, INTERVAL)
        if frame >= 0:
            frames[frame] = flow.velocity(state)
    return frames
