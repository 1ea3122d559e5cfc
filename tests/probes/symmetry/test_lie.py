import math

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable

from equidyn import InputError, MeasurementError, ops, probes


def coordinates(size, step=1.0):
    """`[dim, (z,) y, x]`: x, y, ... from the centre."""
    axes = [step * (torch.arange(n, dtype=torch.float64) - (n - 1) / 2) for n in size]
    return torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1])


def inner_norm(field):
    return field[(..., *[slice(1, -1)] * (field.ndim - 1))].norm().item()


@pytest.mark.parametrize("sizes", [[(24, 24), (48, 48)], [(25, 31), (50, 62)]])
def test_a_round_vortex_has_no_lie_derivative_to_second_order(measure, sizes):
    def vortex(x):
        p = coordinates(x.shape[2:], step=8 / x.shape[2])
        return (torch.stack([-p[1], p[0]]) * (-p.square().sum(0) / 2).exp())[None]

    inputs = [torch.zeros(1, 1, *size, dtype=torch.float64) for size in sizes]
    coarse, fine = (measure(probes.LieDerivative("scalar", "vector"), vortex, x) for x in inputs)
    assert math.log2(coarse["lie_relative"] / fine["lie_relative"]) == pytest.approx(2, abs=0.05)
    assert fine["lie_relative"] < 0.02
    assert fine["lie_floor"] == pytest.approx(fine["lie"], rel=0.03)
    as_scalars = measure(probes.LieDerivative("scalar", "scalar"), vortex, inputs[1])
    assert as_scalars["lie_relative"] == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize("size", [(6, 9), (5, 6, 7)])
@pytest.mark.parametrize("finite_difference", [False, True])
def test_it_is_the_derivative_of_the_moved_map_on_fields_where_differences_are_exact(
    measure, size, finite_difference
):
    dim = len(size)
    grid = coordinates(size).movedim(0, -1)
    flow, mix, shift = (
        torch.randn(dim, dim).double(),
        torch.randn(dim, dim).double(),
        torch.randn(dim).double(),
    )

    def field(p):
        return p @ flow + shift

    def f(v, p):
        return (v @ mix) * v + p * p[..., :1]

    def rate(generator, turns):
        """By autograd through the formulas, for a generator in homogeneous coordinates. No grid is used."""

        def conjugated(t):
            motion = torch.matrix_exp(t * generator)
            rho = motion[:dim, :dim] if turns else torch.eye(dim).double()
            return f(field(grid) @ rho.T, grid @ motion[:dim, :dim].T + motion[:dim, dim]) @ rho

        return torch.autograd.functional.jvp(
            conjugated, torch.tensor(0.0).double(), torch.tensor(1.0).double()
        )[1]

    unit = torch.eye(dim + 1).double()
    generators = {
        "lie": [unit[i].outer(unit[j]) - unit[j].outer(unit[i]) for i in range(dim) for j in range(i)],
        "lie_translation": [unit[i].outer(unit[dim]) for i in range(dim)],
        "lie_scale": [unit - unit[dim].diag()],
    }
    found = measure(
        probes.LieDerivative("vector", "vector", finite_difference=finite_difference),
        lambda v: f(v.movedim(1, -1), grid).movedim(-1, 1),
        field(grid).movedim(-1, 0)[None],
    )
    assert found["lie_finite_difference"] == finite_difference
    for name, own in generators.items():
        expected = math.hypot(*(inner_norm(rate(one, name == "lie").movedim(-1, 0)) for one in own))
        assert found[name] == pytest.approx(expected, rel=1e-8)
        assert found[f"{name}_floor"] < 1e-8 * expected


def test_an_invariant_output_has_its_closed_form(measure):
    # On the ramp x + 2 y, read at (x, y) = (2, -1).
    ramp = (coordinates((7, 7)) * torch.tensor([1.0, 2.0]).view(2, 1, 1)).sum(0)[None, None] + 10
    found = measure(probes.LieDerivative("scalar", "invariant"), lambda x: x[:, 0, 2, 5], ramp)
    assert [found[name] for name in ("lie", "lie_translation", "lie_scale")] == pytest.approx([5, 5**0.5, 0])
    assert found["lie_relative"] == pytest.approx(0.5)


def test_a_translation_moves_a_coarser_or_finer_output_by_its_own_pixels(measure):
    x, probe = coordinates((12, 12)).square()[None], probes.LieDerivative("scalar", "scalar", margin=1)
    for resize in (nn.AvgPool2d(2), nn.AvgPool2d(7, stride=1), nn.AvgPool2d(3, stride=2)):
        assert measure(probe, resize.forward, x)["lie_translation_relative"] < 1e-12
    ramp, wide = coordinates((12, 12))[None], probes.LieDerivative("scalar", "scalar", margin=2)
    assert (
        measure(wide, nn.Upsample(scale_factor=2, mode="bilinear").forward, ramp)["lie_translation"] < 1e-12
    )

    def fixed_size(x):
        return x.view(1, 2, 6, 2, 6, 2).mean((3, 5))

    with pytest.raises(InputError, match="Pass stride"):
        measure(probe, fixed_size, x)
    assert (
        measure(probes.LieDerivative("scalar", "scalar", stride=2), fixed_size, x)["lie_translation"] < 1e-10
    )


def test_per_layer_it_finds_the_layer_that_is_not_round(measure):
    model = nn.Sequential(
        nn.Conv2d(1, 2, 1), nn.Conv2d(2, 2, 3), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    ).double()
    probe = probes.LieDerivative("scalar", "invariant", layers={"[012]": ("scalar", "scalar")})
    found = measure(probe, model, coordinates((12, 12)).prod(0)[None, None])
    assert found["0/lie"] + found["0/lie_scale"] + found["1/lie_translation"] < 1e-11
    assert found["1/lie_relative"] > 0.01
    assert found["2/lie"] is None  # its output is too small for differences


class _Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


@pytest.mark.parametrize(
    "cube",
    [_Cube.apply, lambda x: x * x.detach() ** 2, lambda x: torch.from_numpy(x.detach().numpy() ** 3)],
    ids=["no forward mode", "partly detached", "NumPy"],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float64, 1e-8)])
def test_ops_that_autograd_cannot_follow_are_differenced_with_a_warning(measure, cube, dtype, tolerance):
    x, probe = torch.randn(4, 2, 8, 8, dtype=dtype).split(2), probes.LieDerivative("vector", "vector")
    with pytest.warns(UserWarning, match="finite differences"):
        found = measure(probe, cube, *x)
    exact = measure(probe, lambda x: x**3, *x)
    assert (found.pop("lie_finite_difference"), exact.pop("lie_finite_difference")) == (1, 0)
    for name in ("lie", "lie_translation", "lie_scale", "lie_floor"):
        assert found[name] == pytest.approx(exact[name], rel=tolerance)


def test_kinks_and_our_kernels_need_no_differences(measure):
    class Deformed(nn.Conv2d):
        def forward(self, x):
            return ops.deform_conv2d(x, x[:, :1].repeat(1, 18, 1, 1), self.weight, padding=1)

    blocks = [part for _ in range(6) for part in (nn.Conv2d(4, 4, 3, padding=1), nn.ReLU(inplace=True))]
    model = nn.Sequential(Deformed(1, 4, 3), *blocks, nn.MaxPool2d(2))
    found = measure(probes.LieDerivative("scalar", "scalar"), model, torch.randn(4, 1, 12, 12))
    assert found["lie_finite_difference"] == 0


def test_models_that_are_random_or_jump_are_refused(measure):
    x = torch.randn(8, 1, 32, 32)
    with pytest.raises(MeasurementError, match="Two passes"):
        measure(probes.LieDerivative("scalar", "scalar"), lambda x: x + torch.randn_like(x), x)
    with pytest.raises(MeasurementError, match="do not settle"):
        measure(probes.LieDerivative("scalar", "scalar", finite_difference=True), torch.round, x)


class _WrongSine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_forward(x)
        return x.sin()

    @staticmethod
    def jvp(ctx, tangent):
        return 0.99 * ctx.saved_tensors[0].cos() * tangent


@pytest.mark.parametrize(
    ("faulty", "plain"),
    [
        (lambda x: x + 0.01 * x.detach().sin(), lambda x: x + 0.01 * x.sin()),
        (lambda x: x / x.detach().std((2, 3), keepdim=True), lambda x: x / x.std((2, 3), keepdim=True)),
        (lambda x: x + (x.tanh() - x).detach(), torch.tanh),
        (_WrongSine.apply, torch.sin),
    ],
    ids=["a small detached branch", "a detached scale", "straight through a tanh", "a wrong custom function"],
)
def test_a_dropped_derivative_is_found_among_kinks(measure, faulty, plain):
    net = nn.Sequential(*[part for _ in range(3) for part in (nn.Conv2d(4, 4, 3, padding=1), nn.ReLU())])
    x, probe = torch.randn(2, 4, 12, 12), probes.LieDerivative("scalar", "scalar")
    with pytest.warns(UserWarning, match="finite differences"):
        found = measure(probe, lambda x: net(faulty(x)), x)
    expected = measure(probe, lambda x: net(plain(x)), x)
    assert expected["lie_finite_difference"] == 0
    for name in ("lie", "lie_translation", "lie_scale"):
        assert found[name] == pytest.approx(expected[name], rel=1e-4)


@pytest.mark.filterwarnings("ignore:The Lie derivative uses finite")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "f",
    [lambda x: x + (x.mul(64).round() / 64 - x).detach(), lambda x: x + (x.sign() - x).detach(), torch.round],
    ids=["quantised, straight through", "a sign, straight through", "rounded"],
)
def test_a_map_that_jumps_is_refused_whatever_autograd_makes_of_it(measure, f, dtype):
    with pytest.raises(MeasurementError, match="straight-through"):
        measure(probes.LieDerivative("scalar", "scalar"), f, torch.randn(2, 1, 8, 8, dtype=dtype))


def test_a_model_that_cannot_run_in_float64_is_measured_with_a_warning(measure):
    def single_only(x):
        if x.element_size() != 4:
            raise TypeError("float32 only")
        return x**3

    x, probe = torch.randn(2, 2, 6, 6), probes.LieDerivative("vector", "vector")
    with pytest.warns(UserWarning, match="check against float64 differences was skipped.*float32 only"):
        assert measure(probe, single_only, x) == measure(probe, lambda x: x**3, x)
