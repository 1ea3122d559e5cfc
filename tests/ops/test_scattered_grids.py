"""The CPU sorts a scattered grid over a large image."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from .cases import (
    MODES,
    PADDING_MODES,
    Sampler,
    assert_all_close,
    assert_same_bits,
    normal,
    on_any_threads,
    on_lattice,
    two_orders,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")

PLANE = Sampler(size=(256, 2048), points=(7, 4801), batch=1, channels=3)
VOLUME = Sampler(size=(300, 31, 57), points=(3, 5, 1201), batch=1, channels=4)


def exact_tensors(case):
    input, grid = case.tensors()
    return [input.float().double(), on_lattice(grid)]


@pytest.mark.parametrize(
    "case",
    [
        replace(PLANE, spread=2, options={"padding_mode": "border"}),
        VOLUME,
        replace(PLANE, points=(1, 9001), options={"mode": "bicubic", "align_corners": True}),
        replace(PLANE, size=(256, 4096), points=(1, 2**16 + 5), channels=1),
    ],
    ids=["plane", "volume", "cubic", "one channel's gradient"],
)
def test_it_matches_the_twin_with_the_same_bits_on_any_threads(case):
    tensors = exact_tensors(case)
    found = on_any_threads(case.ours, [tensor.float() for tensor in tensors])
    assert_all_close(found, two_orders(case.twin, tensors), 1e-5)


def test_the_inputs_gradient_is_summed_in_the_order_of_the_nearest_rows(instruction_set):
    """Nothing else shows that the points were sorted."""
    case = replace(PLANE, points=(1, 40_000), spread=0.4)
    input, grid = (tensor.float() for tensor in exact_tensors(case))
    grid[..., 0] /= 256  # so that many points add to each pixel
    cotangent = normal(1, 3, *case.points, seed=2).float()
    order = (grid[0, 0, :, 1] * 128 + 127.5).round().clamp(0, 255).argsort(stable=True)

    def gradient(points):
        tensors = [input.requires_grad_(), grid[:, :, points].requires_grad_()]
        return torch.autograd.grad(case.ours(*tensors), tensors, cotangent[..., points])[0]

    assert_same_bits([gradient(slice(None))], [gradient(order)])
    assert not torch.equal(gradient(order.flip(0)), gradient(order))


def test_an_images_results_do_not_depend_on_the_other_grids_of_its_batch():
    case = replace(VOLUME, batch=4)
    input, grid = case.tensors(dtype=torch.float32)
    grid[1] = grid[1].view(-1, 3).sort(0).values.view_as(grid[1])
    grid[0, 0, 0, :4, 2] = torch.tensor([math.nan, math.inf, -math.inf, 1e30])
    cotangent = normal(4, 4, *case.points, seed=2).float()

    def results(images):
        tensors = [tensor[images].requires_grad_() for tensor in (input, grid)]
        output = case.ours(*tensors)
        return [output.detach(), *torch.autograd.grad(output, tensors, cotangent[images])]

    alone = [torch.cat(parts) for parts in zip(*(results([n]) for n in range(4)), strict=True)]
    torch.set_num_threads(2)
    together = results(slice(None))
    assert_same_bits(together, alone)
    assert together[0].isnan().sum() == case.channels and not together[0][0, :, 0, 0, 1:4].any()


@pytest.mark.parametrize("grid_type", [torch.float32, torch.bfloat16], ids=str)
def test_half_precision_is_rounded_once(grid_type):
    case = replace(VOLUME, channels=7)
    input, grid = case.tensors()
    tensors = [input.bfloat16(), grid.to(grid_type)]
    expected = two_orders(case.ours, [tensor.float() for tensor in tensors])
    for found, wide in zip(two_orders(case.ours, tensors), expected, strict=True):
        rounding, summing = torch.finfo(found.dtype).eps / 2, 1e-6 * wide.abs().max().item()
        torch.testing.assert_close(found.float(), wide, rtol=rounding, atol=summing)


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(
    rows=st.integers(32, 700),
    channels=st.integers(4, 9),
    mode=st.sampled_from(MODES[:2]),
    padding_mode=st.sampled_from(PADDING_MODES),
    strided=st.booleans(),
)
def test_any_shape_option_and_layout_matches_the_twin(rows, channels, mode, padding_mode, strided):
    options = {"mode": mode, "padding_mode": padding_mode}
    points = 2**16 if mode == "nearest" else 2**14
    case = Sampler((rows, 2**18 // rows + 1), (1, points + 2 * rows), 1, channels, options)
    input, grid = case.tensors()

    def ours(input, grid):
        if not strided:
            return case.ours(input, grid)
        output = case.ours(input, grid.movedim(-1, 0).contiguous().movedim(0, -1))
        output.register_hook(lambda g: g if g is None else g.contiguous(memory_format=torch.channels_last))
        return output

    assert_all_close(two_orders(ours, [input, grid]), two_orders(case.twin, [input, grid]))
