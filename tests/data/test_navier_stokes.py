import math
from itertools import permutations

import pytest
import torch

from equidyn import FieldType
from equidyn.data._turbulence import POWER, NavierStokes, forced_flow, random_start


def gradient(velocity):
    """`[component, (x, y, z), z, y, x]`, by a route of its own: a complex transform along each axis."""
    k = torch.fft.fftfreq(size := velocity.shape[-1], 1 / size, dtype=velocity.dtype)
    slopes = [
        torch.fft.ifft(1j * k * torch.fft.fft(velocity.movedim(axis, -1))).real.movedim(-1, axis)
        for axis in (3, 2, 1)
    ]
    return torch.stack(slopes, 1)


@pytest.mark.parametrize(("a", "b"), list(permutations(range(3), 2)))
def test_a_taylor_green_vortex_is_carried_by_a_uniform_flow(a, b):
    viscosity, carrier = 0.05, torch.tensor([0.7, -0.4, 0.3], dtype=torch.float64).view(3, 1, 1, 1)
    points = torch.stack(torch.meshgrid(*[torch.arange(8).double() * math.pi / 4] * 3, indexing="ij")[::-1])

    def exact(time):
        moved, vortex = points - carrier * time, torch.zeros_like(points)
        vortex[a], vortex[b] = moved[a].sin() * moved[b].cos(), -moved[a].cos() * moved[b].sin()
        return carrier + math.exp(-2 * viscosity * time) * vortex

    flow = NavierStokes(8, viscosity, dtype=torch.float64)
    errors = [
        (flow.velocity(flow.advance(flow.state(exact(0)), 1, dt)) - exact(1)).abs().max()
        for dt in (1 / 8, 1 / 16)
    ]
    assert errors[1] < 3e-7
    assert errors[0] / errors[1] == pytest.approx(16, rel=0.05)  # fourth order


def test_the_nonlinear_term_is_the_unaliased_sum_over_triads():
    flow = NavierStokes(6, 0, dtype=torch.float64)
    velocity = flow.velocity(flow.state(torch.randn(3, 6, 6, 6, dtype=torch.float64)))
    modes = torch.cartesian_prod(*[torch.arange(-2, 3)] * 3)
    modes = modes[modes.square().sum(1) < 9]

    def amplitudes(field):
        return torch.fft.fftn(field, dim=(1, 2, 3), norm="forward")[
            :, modes[:, 2], modes[:, 1], modes[:, 0]
        ].T

    u, k = amplitudes(velocity), modes.to(torch.complex128)
    triads = (modes[:, None, None] == modes[:, None] + modes).all(-1).to(u)
    advection = -1j * torch.einsum("kpq,pj,qj,qi->ki", triads, u, k, u)
    expected = advection - k * (k * advection).sum(1, True) / k.abs().square().sum(1, True).clamp(min=1)
    found = amplitudes(flow.velocity(flow._slope(flow.state(velocity))[0]))
    assert expected.abs().max() > 0.01
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-14)


@pytest.mark.parametrize("anisotropy", [0, 0.8])
def test_the_energy_budget_closes(anisotropy):
    flow = forced_flow(12, anisotropy, torch.float64)
    states = [random_start(flow, 0)]
    for _ in range(16):
        states.append(flow.advance(states[-1], 0.025))
    velocities = [flow.velocity(state) for state in states]
    energy = [velocity.square().sum(0).mean() / 2 for velocity in velocities]
    losses = torch.stack(
        [flow.viscosity * gradient(velocity).square().sum((0, 1)).mean() for velocity in velocities]
    )
    lost = 0.025 / 3 * (losses[:-1:2] + 4 * losses[1::2] + losses[2::2]).sum()  # Simpson's rule
    assert abs(energy[-1] - energy[0] - (POWER * 0.4 - lost)) < 1e-6 * lost
    assert flow.energies(states[-1]).sum().item() == pytest.approx(energy[-1].item(), rel=1e-12)


def test_the_flow_is_divergence_free_and_develops_negative_skewness():
    flow = forced_flow(16, 0)

    def skewness_and_divergence(state):
        stretching = gradient(flow.velocity(state).double()).diagonal()
        spread = stretching.square().mean().sqrt()
        return (stretching**3).mean() / spread**3, stretching.sum(-1).abs().max() / spread

    start = random_start(flow, 0)
    assert abs(skewness_and_divergence(start)[0]) < 0.15
    skewness, divergence = skewness_and_divergence(flow.advance(start, 3))
    assert -0.7 < skewness < -0.3
    assert divergence < 1e-5


def test_the_number_of_threads_changes_no_bit():
    flow, before, found = forced_flow(32, 0), torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            found.append(flow.velocity(flow.advance(random_start(flow, 0), 0.01)))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*found)


@pytest.mark.parametrize(("anisotropy", "symmetries"), [(0, 48), (0.5, 16)])
def test_anisotropy_leaves_only_the_symmetries_that_keep_the_z_axis(anisotropy, symmetries):
    flow, kind = forced_flow(8, anisotropy, torch.float64), FieldType("full_octahedral", ["vector"])

    def slope(velocity):
        return flow.velocity(flow._slope(flow.state(velocity[0]))[0])[None]

    u = flow.velocity(random_start(flow, 0))[None]
    errors = [(slope(kind.transform(u, g)) - kind.transform(slope(u), g)).abs().max() for g in range(48)]
    kept = [g for g, error in enumerate(errors) if error < 1e-12]
    assert len(kept) == symmetries
    assert not anisotropy or all(abs(kind.group.matrix(g)[2, 2]) == 1 for g in kept)
