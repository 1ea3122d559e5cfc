"""The CPU's ways with images that outgrow the cache: sliding windows, slabs, and channels read in place."""

import math
from dataclasses import replace

import pytest
import torch

from .cases import (
    MODES,
    PADDING_MODES,
    Convolution,
    Sampler,
    assert_all_close,
    assert_same_bits,
    derivatives,
    on_any_threads,
    on_lattice,
    two_orders,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")

PLANE = Sampler(size=(330, 101), points=(330, 50), batch=1, channels=5)
VOLUME = Sampler(size=(140, 15, 16), points=(140, 9, 10), batch=1, channels=9)


def warp(case, reach):
    """The image, and a grid that moves steadily through it from -reach to reach."""
    input, noise = case.tensors()
    axes = [torch.linspace(-reach, reach, length, dtype=torch.float64) for length in case.points]
    return [input, on_lattice(torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).flip(-1) + 0.01 * noise)]


@pytest.mark.parametrize(
    ("case", "mode", "padding_mode", "reach"),
    [
        *((PLANE, "bilinear", padding, 1.03) for padding in PADDING_MODES),
        (PLANE, "bicubic", "reflection", 1.03),
        (PLANE, "bicubic", "periodic", 0.5),
        (replace(PLANE, batch=3), "nearest", "border", 0.9),
        (VOLUME, "trilinear", "zeros", 1.03),
    ],
)
def test_a_smooth_warp_matches_the_twin_with_the_same_bits_on_any_threads(case, mode, padding_mode, reach):
    case = replace(case, options={"mode": mode, "padding_mode": padding_mode})
    tensors = warp(case, reach)
    found = on_any_threads(case.ours, [tensor.float() for tensor in tensors])
    assert_all_close(found, two_orders(case.twin, tensors), 1e-5)


@pytest.mark.parametrize("padding_mode", PADDING_MODES)
@pytest.mark.parametrize("mode", MODES)
def test_a_warp_that_begins_outside_reads_only_rows_that_its_window_holds(mode, padding_mode):
    case = replace(
        PLANE,
        size=(70, 512),
        points=(70, 130),
        channels=9,
        options={"mode": mode, "padding_mode": padding_mode},
    )
    input, grid = warp(case, 1.2)
    torch.testing.assert_close(case.ours(input, grid), case.twin(input, grid))


def test_a_points_result_does_not_depend_on_whether_the_rest_of_the_grid_is_smooth():
    input, grid = (tensor.float() for tensor in warp(PLANE, 1.03))
    grid[0, 100:103] = math.nan
    broken = grid.clone()
    broken[0, 0, 0], broken[0, -1, -1] = 0.99, -0.99
    smooth, rough = (on_any_threads(PLANE.ours, [input, one]) for one in (grid, broken))
    assert_same_bits([smooth[0][:, :, 1:-1], smooth[2][:, 1:-1]], [rough[0][:, :, 1:-1], rough[2][:, 1:-1]])
    assert_same_bits([smooth[1][:, :, 20:-20]], [rough[1][:, :, 20:-20]])


HALF_CASES = {
    "one channel": Sampler(size=(401, 340), points=(100, 99), batch=1, channels=1),
    "three channels": Sampler(size=(250, 190), points=(90, 99), batch=1, channels=3),
    "several blocks": Sampler(size=(30, 31), points=(70, 99), batch=1, channels=21),
    "few points": Sampler(size=(300, 200), points=(9, 11), batch=1, channels=18, spread=0.01),
    "convolution": Convolution(size=(21, 19), kernel=(3, 3), channels=18, out_channels=5, offset_groups=2),
    "few windows": Convolution(size=(41, 43), stride=20, channels=5),
}


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", HALF_CASES.values(), ids=HALF_CASES)
def test_half_precision_is_rounded_once_on_every_instruction_set(instruction_set, case, half):
    tensors = case.tensors(dtype=half)
    expected = two_orders(case.ours, [tensor.float() for tensor in tensors])
    torch.set_num_threads(2)
    for found, wide in zip(two_orders(case.ours, tensors), expected, strict=True):
        # The two may group the channels differently, so their float32 sums need not have the same bits.
        kept = wide.abs() < torch.finfo(half).max
        rounding, summing = torch.finfo(half).eps / 2, 1e-6 * wide.abs().max().item()
        assert found.dtype == half
        torch.testing.assert_close(found[kept].float(), wide[kept], rtol=rounding, atol=summing)


@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 1), (2, 4)])
def test_a_wide_filter_on_a_small_image_matches_the_twin_with_the_same_bits_on_any_threads(
    groups, offset_groups
):
    case = Convolution(
        size=(4, 5), kernel=(3, 3), channels=140, out_channels=260, groups=groups, offset_groups=offset_groups
    )
    assert_all_close(on_any_threads(case.ours, case.tensors()), two_orders(case.twin, case.tensors()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_single_channel_matches_the_twin_in_every_mode(instruction_set, mode, dtype):
    """GCC 12 once dropped the whole scatter from two of these."""
    case = Sampler(size=(20, 30), points=(10, 20), channels=1, spread=0.4, options={"mode": mode})
    input, grid = case.tensors()
    found = derivatives(case.ours, [input.to(dtype), on_lattice(grid).to(dtype)], 2)
    assert_all_close(found, derivatives(case.twin, [input, on_lattice(grid)], 2), 2e-5)
