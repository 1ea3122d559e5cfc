"""`grid_sample` against torch, and against closed forms where torch has no such option."""

import itertools
from functools import partial

import pytest
import torch
from torch.autograd import grad
from torch.nn import functional

from equidyn import ops

from .cases import MODES, PADDING_MODES, Sampler, assert_all_close, derivatives, normal

both_corners = pytest.mark.parametrize("align_corners", [False, True])
torch_paddings = pytest.mark.parametrize("padding_mode", PADDING_MODES[:3])
torch_modes = pytest.mark.parametrize(
    ("dims", "mode"), [(2, "nearest"), (2, "bilinear"), (2, "bicubic"), (3, "nearest"), (3, "bilinear")]
)


def assert_matches_torch(device, tensors, options, tolerance=1e-11):
    found = derivatives(partial(ops.grid_sample, **options), [tensor.to(device) for tensor in tensors], 1)
    assert_all_close(found, derivatives(partial(functional.grid_sample, **options), tensors, 1), tolerance)


def normalised(pixels, size, align_corners):
    """From (..., axis) in pixels to a grid."""
    size = torch.tensor(size, dtype=pixels.dtype)
    return (2 * pixels / (size - 1) - 1 if align_corners else (2 * pixels + 1) / size - 1).flip(-1)


@both_corners
@torch_paddings
@torch_modes
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-11)], ids=str)
def test_values_and_gradients_match_torch(device, dtype, tolerance, dims, mode, padding_mode, align_corners):
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    for size, channels in [((5, 6, 7), 1), ((1, 4, 1), 3), ((2, 1, 3), 18)]:
        case = Sampler(size=size[-dims:], points=(3, 9, 11)[-dims:], channels=channels, spread=1.3)
        assert_matches_torch(device, case.tensors(dtype=dtype), options, tolerance)


@both_corners
@torch_paddings
@torch_modes
def test_pixel_centres_edges_and_borders_match_torch(device, dims, mode, padding_mode, align_corners):
    size = ((3, 5, 3) if align_corners else (2, 4, 2))[-dims:]  # so that every coordinate is exact
    halves = [torch.arange(-4 * length, 6 * length + 1, dtype=torch.float64) / 2 for length in size]
    grid = normalised(torch.stack(torch.meshgrid(*halves, indexing="ij"), -1), size, align_corners)
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    assert_matches_torch(device, [normal(1, 2, *size, seed=0), grid[None]], options)


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="torch rounds coordinates differently on other processors",
)
@both_corners
@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_rounded_identity_grids_fall_on_the_same_side_of_each_kink_as_in_torch(
    device, dtype, dims, align_corners
):
    for length in range(2, 24):
        shape = [1, 1, *[2] * (dims - 1), length]
        grid = functional.affine_grid(torch.eye(dims, dims + 1, dtype=dtype)[None], shape, align_corners)
        assert_matches_torch(
            device, [normal(*shape, seed=length).to(dtype), grid], {"align_corners": align_corners}, 1e-5
        )


@pytest.mark.parametrize(("padding_mode", "slopes"), [("zeros", [2, 4, -7]), ("border", [0, 4, 0])])
def test_the_gradient_at_a_border_is_one_sided(device, padding_mode, slopes):
    """https://github.com/pytorch/pytorch/issues/23925"""
    row = torch.tensor([[[[1.0, 3.0, 7.0]]]], device=device)
    grid = torch.tensor([[[[-1.0, 0.0], [0.0, 0.0], [1.0, 0.0]]]], device=device, requires_grad=True)
    (gradient,) = grad(ops.grid_sample(row, grid, "bilinear", padding_mode, True).sum(), grid)
    assert gradient[0, 0, :, 0].tolist() == slopes


@both_corners
@torch_paddings
def test_tricubic_on_a_product_of_a_line_and_a_plane_is_the_product_of_torchs_bicubics(
    device, padding_mode, align_corners
):
    options = {"mode": "bicubic", "padding_mode": padding_mode, "align_corners": align_corners}

    def ours(line, plane, grid):
        return ops.grid_sample(line[..., None] * plane[:, :, None], grid[:, None], **options)[:, :, 0]

    def product(line, plane, grid):
        along_z = torch.stack([torch.zeros_like(grid[..., 2]), grid[..., 2]], -1)
        return functional.grid_sample(line, along_z, **options) * functional.grid_sample(
            plane, grid[..., :2], **options
        )

    tensors = [normal(2, 3, 5, 1, seed=0), normal(2, 3, 4, 6, seed=1), normal(2, 7, 9, 3, seed=2)]
    assert_all_close(derivatives(ours, [t.to(device) for t in tensors], 1), derivatives(product, tensors, 1))


@pytest.mark.parametrize(("cubic_a", "slope"), [(-0.75, 1.5), (-0.5, 1.0)])
def test_the_slope_of_a_unit_ramp_at_a_pixel_centre_is_minus_twice_a(device, cubic_a, slope):
    ramp = torch.arange(9.0, device=device).view(1, 1, 1, 9)
    grid = torch.zeros(1, 1, 1, 2, device=device, requires_grad=True)
    (gradient,) = grad(ops.grid_sample(ramp, grid, "bicubic", align_corners=True, cubic_a=cubic_a), grid)
    assert gradient[0, 0, 0, 0].item() / 4 == slope


@pytest.mark.parametrize("dims", [2, 3])
def test_the_cubic_with_a_of_minus_a_half_reproduces_a_quadratic_and_its_derivatives(device, dims):
    matrix, vector = normal(dims, dims, seed=0), normal(dims, seed=1)

    def quadratic(grid):
        return ((grid @ matrix + vector) * grid).sum(-1)[:, None]

    shape = [1, 1, *(7, 8, 9)[-dims:]]
    image = quadratic(functional.affine_grid(torch.eye(dims, dims + 1).double()[None], shape, True)).to(
        device
    )
    inside = 0.6 * normal(1, *[3] * dims, dims, seed=2).tanh()
    ours = partial(ops.grid_sample, image, mode="bicubic", align_corners=True, cubic_a=-0.5)
    assert_all_close(derivatives(ours, [inside.to(device)], 3), derivatives(quadratic, [inside], 3), 1e-10)


@both_corners
@torch_modes
def test_periodic_padding_equals_torch_on_a_tiled_image(device, dims, mode, align_corners):
    size = (2, 3, 4)[-dims:]
    pixels = 3 * normal(2, *[5] * dims, dims, seed=1).clamp(-1.3, 1.3) + 0.01

    def ours(image, pixels):
        return ops.grid_sample(
            image.to(device),
            normalised(pixels, size, align_corners).to(device),
            mode,
            "periodic",
            align_corners,
        )

    def tiled(image, pixels):
        grid = normalised(pixels + 4 * torch.tensor(size), [9 * length for length in size], align_corners)
        return functional.grid_sample(image.repeat(1, 1, *[9] * dims), grid, mode, "zeros", align_corners)

    tensors = [normal(2, 2, *size, seed=0), pixels]
    assert_all_close(derivatives(ours, tensors, 1), derivatives(tiled, tensors, 1))


@pytest.mark.parametrize("dims", [2, 3])
def test_every_option_keeps_a_one_pixel_image_constant(device, dims):
    image, grid = (
        torch.full((1, 1, *[1] * dims), 3.0, device=device),
        5 * normal(1, *[4] * dims, dims, seed=0),
    )
    for options in itertools.product(MODES, PADDING_MODES[1:], [False, True]):
        found = ops.grid_sample(image, grid.to(image), *options)
        torch.testing.assert_close(found, torch.full_like(found, 3.0))
