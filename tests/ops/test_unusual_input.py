"""Input that has a documented result or a clear error. torch's own sampler crashes on some of it."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from equidyn import ops

from .cases import CASES, MODES, PADDING_MODES, Convolution, Sampler, assert_all_close, derivatives, every_op

both_floats = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def sampler_options(padding_modes):
    for mode, padding_mode, align_corners in itertools.product(MODES, padding_modes, [False, True]):
        yield {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}


def samplers(padding_modes):
    for size, channels in [((3, 4), 1), ((2, 3, 4), 3), ((40, 50), 2)]:  # the last is read in place
        for options in sampler_options(padding_modes):
            yield Sampler(size, (*[1] * (len(size) - 1), 5), batch=1, channels=channels, options=options)


def with_first_x(case, value, device, dtype):
    """The output, and the gradients of its sum, when the first point's x is `value`."""
    input, grid = case.tensors(device, dtype)
    grid.view(-1)[0] = value
    output = case.ours(input.requires_grad_(), grid.requires_grad_())
    by_input, by_grid = torch.autograd.grad(output.sum(), (input, grid))
    return output.flatten(2)[0], by_input, by_grid.flatten(0, -2)


@both_floats
@pytest.mark.parametrize(
    ("value", "padding_modes"),
    [(math.nan, PADDING_MODES), (math.inf, PADDING_MODES[2:]), (-math.inf, PADDING_MODES[2:])],
)
def test_a_coordinate_without_a_place_gives_nan_at_its_own_point_only(device, dtype, value, padding_modes):
    """https://github.com/pytorch/pytorch/issues/24823"""
    for case in samplers(padding_modes):
        output, by_input, by_grid = with_first_x(case, value, device, dtype)
        input, grid = case.tensors(device, dtype)
        others = case.ours(input.requires_grad_(), grid[..., 1:, :])
        assert output[:, 0].isnan().all()
        assert by_grid[1:].isfinite().all()
        assert by_grid[0].isnan().all() or case.options["mode"] == "nearest"
        assert_all_close(
            [output[:, 1:], by_input], [others.flatten(2)[0], *torch.autograd.grad(others.sum(), input)], 1e-6
        )


@both_floats
@pytest.mark.parametrize("sign", [1, -1])
def test_infinite_and_huge_coordinates_read_zero_or_the_edge(device, dtype, sign):
    for case in samplers(["zeros", "border"]):
        expected = with_first_x(case, sign * 9.0, device, dtype)
        assert expected[0][:, 0].any() == (case.options["padding_mode"] == "border")
        for value in (2.0**31, 1e20, torch.finfo(dtype).max, math.inf):
            assert_all_close(with_first_x(case, sign * value, device, dtype), expected, 0)


@both_floats
def test_huge_coordinates_that_wrap_still_read_the_image(device, dtype):
    for case, value in itertools.product(samplers(PADDING_MODES[2:]), (3e9, -1e20, torch.finfo(dtype).max)):
        output, by_input, by_grid = with_first_x(case, value, device, dtype)
        assert output.isfinite().all() and by_grid.isfinite().all()
        assert by_input.sum().item() == pytest.approx(output.numel(), rel=1e-5)


def test_the_twin_treats_such_coordinates_as_the_kernels_do(device):
    for size, options in itertools.product([(3, 4), (1, 1)], sampler_options(PADDING_MODES)):
        case = Sampler(size, options=options)
        input, grid = case.tensors(device)
        grid.view(-1)[[0, 3, 4]] = grid.new_tensor([math.nan, math.inf, -math.inf])
        torch.testing.assert_close(case.ours(input, grid), case.twin(input, grid), equal_nan=True)


@both_floats
@pytest.mark.parametrize("case", [CASES["deform2d"], CASES["deform3d"]], ids=["2d", "3d"])
def test_a_nan_offset_spoils_its_own_point_and_a_huge_one_reads_zero(device, dtype, case):
    def tensors(value):
        input, offset, *rest = case.tensors(device, dtype)
        offset.view(-1)[0] = value
        return [input, offset, *rest]

    spoilt = case.ours(*tensors(math.nan)).isnan().flatten(2)
    assert spoilt[0, :, 0].all() and spoilt.sum() == case.out_channels
    for value in (math.inf, -math.inf, 2.0**31, -1e30):
        assert_all_close(derivatives(case.ours, tensors(value), 3), derivatives(case.ours, tensors(99), 3), 0)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_pixel_that_is_not_finite_does_not_leak_into_the_padding(device, channels):
    image = torch.full((1, channels, 2, 2), math.nan, device=device)
    outside = torch.tensor([[[[-9.0, 0.0], [9.0, 0.0], [0.0, 9.0], [0.0, -9.0]]]], device=device)
    for mode in MODES:
        assert not ops.grid_sample(image, outside, mode).any()


@pytest.mark.parametrize(
    "case",
    [
        Sampler(batch=0),
        Sampler(channels=0),
        Sampler(points=(0, 3)),
        replace(CASES["tricubic"], batch=0),
        Convolution(batch=0),
        replace(CASES["deform3d"], batch=0),
    ],
)
def test_empty_tensors_give_empty_results_and_zero_derivatives(device, case):
    output, *found = derivatives(case.ours, case.tensors(device), 3)
    assert output.shape == (case.batch, case.channels, *case.points)
    assert [value.shape for value in found] == [tensor.shape for tensor in case.tensors()] * 3
    assert not any(value.any() for value in found)


def zeros(*shape, **keywords):
    return torch.zeros(shape, **keywords)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": zeros(2, 3, 4)}, ValueError, r"input must be \(N, C, H, W\)"),
        ({"input": zeros(2, 3, 0, 5)}, ValueError, "empty spatial axis"),
        ({"input": zeros(1).expand(2, 3, 1, 2**24 + 1)}, ValueError, "use float64"),
        ({"input": zeros(2, 3, 4, 5, dtype=torch.int64)}, TypeError, "Convert it to float16"),
        ({"input": zeros(2, 3, 4, 5).to_sparse()}, TypeError, "dense tensor"),
        ({"grid": [[0.0, 0.0]]}, TypeError, "grid must be a tensor"),
        ({"grid": zeros(1, 6, 7, 2)}, ValueError, r"grid must be \(2, H_out, W_out, 2\)"),
        ({"grid": zeros(2, 6, 7, 3)}, ValueError, r"grid must be \(2, H_out, W_out, 2\)"),
        ({"grid": zeros(2, 1, 6, 7, 2)}, ValueError, r"grid must be \(2, H_out, W_out, 2\)"),
        ({"grid": zeros(2, 6, 7, 2).double()}, TypeError, r"grid.to\(torch.float32\)"),
        ({"grid": zeros(2, 6, 7, 2).half()}, TypeError, r"grid.to\(torch.float32\)"),
        ({"grid": zeros(2, 6, 7, 2, device="meta")}, ValueError, "grid is on meta but input is on cpu"),
        ({"mode": "linear"}, ValueError, "'nearest', 'bilinear', 'bicubic'"),
        ({"mode": "tricubic"}, ValueError, "in 2D, mode must be"),
        ({"padding_mode": "circular"}, ValueError, "'periodic'"),
        ({"cubic_a": math.nan}, ValueError, "finite number"),
    ],
)
def test_the_sampler_names_what_is_wrong(changes, error, message):
    with pytest.raises(error, match=message):
        ops.grid_sample(**{"input": zeros(2, 3, 4, 5), "grid": zeros(2, 6, 7, 2)} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": zeros(4, 5, 6)}, ValueError, r"input must be \(N, C, H, W\)"),
        ({"input": zeros(2, 0, 5, 6)}, ValueError, "with C > 0"),
        ({"input": zeros(2, 4, 2, 6)}, ValueError, "spans 3 pixels, but the padded input has only 2"),
        ({"offset": zeros(2, 9, 3, 4)}, ValueError, r"offset must have shape \(2, 18, 3, 4\)"),
        ({"offset": zeros(2, 20, 3, 4)}, ValueError, r"offset must have shape \(2, 18, 3, 4\)"),
        ({"offset": zeros(2, 54, 3, 4)}, ValueError, "groups that divide the input's 4 channels"),
        ({"offset": zeros(2, 18, 5, 6)}, ValueError, r"offset must have shape \(2, 18, 3, 4\)"),
        ({"offset": zeros(1, 18, 3, 4)}, ValueError, r"offset must have shape \(2, 18, 3, 4\)"),
        ({"offset": zeros(18)}, ValueError, r"offset must have shape \(2, 18, 3, 4\)"),
        ({"mask": zeros(2, 18, 3, 4)}, ValueError, r"mask must have shape \(2, 9, 3, 4\)"),
        ({"weight": zeros(6, 3, 3, 3)}, ValueError, r"\(C_out, 4 / groups"),
        ({"weight": zeros(5, 2, 3, 3)}, ValueError, "dividing both 4 and C_out"),
        ({"weight": zeros(6, 4, 0, 3)}, ValueError, "not empty"),
        ({"weight": zeros(6, 4, 3, 3).double()}, TypeError, r"weight.to\(torch.float32\)"),
        ({"bias": zeros(4)}, ValueError, r"bias must have shape \(6,\)"),
        ({"bias": zeros(6, device="meta")}, ValueError, "bias is on meta"),
        ({"stride": 0}, ValueError, "stride must be one integer or 2"),
        ({"padding": -1}, ValueError, "padding must be one integer or 2"),
        ({"padding": "same"}, ValueError, "padding must be one integer or 2"),
        ({"dilation": (1, 1, 1)}, ValueError, "dilation must be one integer or 2"),
        ({"dilation": 1.5}, ValueError, "dilation must be one integer or 2"),
    ],
)
def test_the_convolution_names_what_is_wrong(changes, error, message):
    """Wrong offsets once passed in silence: https://github.com/pytorch/vision/issues/1640"""
    valid = {"input": zeros(2, 4, 5, 6), "offset": zeros(2, 18, 3, 4), "weight": zeros(6, 4, 3, 3)}
    with pytest.raises(error, match=message):
        ops.deform_conv2d(**valid | changes)


def test_a_module_refuses_groups_that_do_not_divide_its_channels():
    with pytest.raises(ValueError, match=r"multiples of groups \(2\)"):
        ops.DeformConv3d(3, 4, 3, groups=2)


@every_op
def test_a_device_without_kernels_gets_the_twin_and_one_warning(case, remove_kernels):
    expected = derivatives(case.ours, case.tensors(), 2)
    remove_kernels()
    with pytest.warns(UserWarning, match="no kernels for cpu") as caught:
        case.ours(*case.tensors())
        assert_all_close(derivatives(case.ours, case.tensors(), 2), expected)
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore")
def test_a_traced_call_refuses_tensors_that_do_not_fit():
    image, grid = torch.randn(2, 4, 8, 8), torch.rand(2, 5, 5, 2)
    offset, weight = torch.zeros(2, 18, 6, 6), torch.randn(3, 4, 3, 3)
    sample = torch.jit.trace(lambda a, b: ops.grid_sample(a, b), (image, grid))
    convolve = torch.jit.trace(lambda a, b, c: ops.deform_conv2d(a, b, c), (image, offset, weight))
    assert torch.equal(sample(image[:1], grid[:1]), ops.grid_sample(image[:1], grid[:1]))
    for call in (
        lambda: sample(image, grid[:1]),
        lambda: sample(image, grid[..., :1]),
        lambda: convolve(image, offset[:, :16], weight),
        lambda: convolve(image, offset[..., :5], weight),
        lambda: convolve(image[:, :3], offset, weight),
    ):
        with pytest.raises(RuntimeError, match="do not fit together"):
            call()
