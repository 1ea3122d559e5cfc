import itertools

import pytest
import torch
from torch.func import jvp, vjp, vmap

from equidyn import ops

from .cases import (
    CASES,
    Convolution,
    Sampler,
    assert_all_close,
    assert_same_bits,
    derivatives,
    every_op,
    normal,
)

halves = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)


@halves
def test_a_thousand_half_precision_samples_of_one_voxel_give_it_a_gradient_of_a_thousand(device, half):
    """https://github.com/pytorch/pytorch/issues/96429"""
    voxel = torch.ones(1, 1, 1, 1, 1, dtype=half, device=device, requires_grad=True)
    ops.grid_sample(voxel, voxel.new_zeros(1, 10, 10, 10, 3)).sum().backward()
    assert voxel.grad.item() == 1000


@halves
@pytest.mark.parametrize("float32_grid", [False, True])
def test_a_large_half_precision_image_gives_torchs_float32_result_rounded_once(device, half, float32_grid):
    image = normal(1, 1, 256, 256, seed=0).to(half)
    grid = normal(1, 20, 20, 2, seed=1).tanh().to(torch.float32 if float32_grid else half)
    found = ops.grid_sample(image.to(device), grid.to(device))
    expected = torch.nn.functional.grid_sample(image.float(), grid.float(), align_corners=False)
    assert found.dtype == half
    torch.testing.assert_close(found.cpu().float(), expected, rtol=torch.finfo(half).eps / 2, atol=1e-6)


@halves
@every_op
def test_half_precision_results_and_gradients_are_the_float32_ones_rounded_once(device, case, half):
    def value_and_gradients(tensors):
        output = case.ours(*[tensor.requires_grad_() for tensor in tensors])
        return [
            output,
            *torch.autograd.grad(output, tensors, normal(*output.shape, seed=5).to(half).to(output)),
        ]

    expected = value_and_gradients([tensor.float() for tensor in case.tensors(device, half)])
    assert_same_bits(value_and_gradients(case.tensors(device, half)), [value.to(half) for value in expected])


@halves
@pytest.mark.parametrize("channels", [1, 4, 16])
def test_every_half_precision_value_is_read_and_rounded_as_torch_does(instruction_set, half, channels):
    def copied(image):
        """Each pixel, read at its centre. The last tile is not full, so it is written one by one."""
        centres = torch.linspace(-1, 1, image.shape[-1])[None, None, :, None] * torch.tensor([1, 0])
        return ops.grid_sample(image, centres, "nearest", align_corners=True)

    def assert_equal(found, expected):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)

    def as_image(values):
        return torch.cat([values, values[: 7 * 16]]).view(1, channels, 1, -1)

    every = as_image(torch.arange(-(2**15), 2**15, dtype=torch.int16).view(half))
    with torch.autocast("cpu"):
        output = copied(every.requires_grad_())
    assert_equal(output, every.float())

    # A float32 cotangent passes straight to the gradient: halfway between neighbours, and just beside that.
    wide = output.detach()
    ties = wide + (wide.roll(-1, -1) - wide) / 2
    for cotangent in (ties, ties.nextafter(wide), ties.nextafter(2 * ties), wide * 1.0006):
        assert_equal(torch.autograd.grad(output, every, cotangent, retain_graph=True)[0], cotangent.to(half))


def pushed(function):
    """The tangent along the tensors themselves, each reversed."""
    return lambda *tensors: jvp(function, tensors, tuple(tensor.flip(-1) for tensor in tensors))[1]


def pulled(function):
    """The gradients, for a cotangent of small integers."""

    def gradients(*tensors):
        outputs, pull = vjp(function, *tensors)
        return pull(tuple((torch.arange(one.numel()) % 5 - 2).view(one.shape).to(one) for one in outputs))

    return gradients


def mapped(function):
    return lambda *tensors: vmap(function)(*(torch.stack([tensor, tensor.flip(0)]) for tensor in tensors))


@halves
@pytest.mark.parametrize("case", [CASES["tricubic"], CASES["deform2d"]], ids=["sampler", "convolution"])
@pytest.mark.parametrize("float32_coordinates", [False, True])
@pytest.mark.parametrize(
    "transforms", [[pushed], [pulled, pulled], [pulled, mapped]], ids=["jvp", "double backward", "vmap"]
)
def test_derivatives_that_are_sums_of_several_terms_are_rounded_once_too(
    device, case, half, float32_coordinates, transforms
):
    def function(*tensors):
        return (case.ours(*tensors),)

    for transform in transforms:
        function = transform(function)
    tensors = case.tensors(device, half)
    if float32_coordinates:
        tensors[1] = case.tensors(device, torch.float32)[1]
    found, expected = function(*tensors), function(*(tensor.float() for tensor in tensors))
    assert found[0].dtype == half
    assert_same_bits(found, [b.to(a.dtype) for a, b in zip(found, expected, strict=True)])


@pytest.mark.parametrize("case", [CASES["tricubic"], CASES["deform2d"]], ids=["sampler", "convolution"])
def test_rounding_drops_no_term_of_a_half_precision_third_derivative_in_any_mix_of_modes(device, case):
    for transforms in itertools.product([pushed, pulled], repeat=3):

        def function(*tensors):
            return (case.ours(*tensors),)

        for transform in transforms:
            function = transform(function)
        tensors = case.tensors(device, torch.float16)
        found = function(*tensors)
        assert {one.dtype for one in found} == {torch.float16}
        assert_all_close(found, function(*(one.double() for one in tensors)), 4 * torch.finfo(torch.half).eps)


@pytest.mark.parametrize("case", [CASES["bilinear"], CASES["deform2d"]], ids=["sampler", "convolution"])
def test_autocast_does_not_lower_the_precision_of_float32_tensors(device, case):
    expected = derivatives(case.ours, case.tensors(device, torch.float32), 2)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        assert_same_bits(derivatives(case.ours, case.tensors(device, torch.float32), 2), expected)


def test_autocast_accepts_mixed_dtypes_and_returns_those_of_torch_and_torchvision(device):
    input, grid = CASES["bilinear"].tensors(device, torch.bfloat16)
    image, offset, *rest = CASES["deform2d"].tensors(device, torch.float32)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        for pair in [(input, grid), (input.float(), grid), (input, grid.float())]:
            expected = torch.nn.functional.grid_sample(*pair, align_corners=False)
            assert ops.grid_sample(*pair).dtype == expected.dtype
        found = CASES["deform2d"].ours(image.bfloat16(), offset.bfloat16(), *rest)
    expected = CASES["deform2d"].ours(image.bfloat16().float(), offset.bfloat16().float(), *rest)
    assert_same_bits([found], [expected.bfloat16()])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-11)], ids=str)
@pytest.mark.parametrize("channels", [1, 3, 7, 21])
def test_every_instruction_set_matches_the_twin(instruction_set, channels, dtype, tolerance):
    torch.set_num_threads(3)
    plane, volume = {"size": (9, 10), "points": (11, 13)}, {"size": (4, 5, 6), "points": (3, 5, 7)}
    for case in [
        Sampler(size=(90, 100), points=(110, 130), batch=1, channels=channels),
        Sampler(**plane, channels=channels, options={"mode": "bicubic"}),
        Sampler(**volume, channels=channels, options={"padding_mode": "periodic"}),
        Sampler(**volume, channels=channels, options={"mode": "nearest", "padding_mode": "reflection"}),
        Convolution(size=(11, 12), kernel=(3, 3), channels=channels, out_channels=channels + 30),
    ]:
        # Coordinates on a binary lattice are exact, so both precisions are on the same side of every kink.
        input, coordinates, *rest = case.tensors()
        tensors = [input, ((coordinates * 512).floor() + 0.5) / 512, *rest]
        found = derivatives(case.ours, [tensor.to(dtype) for tensor in tensors], 2)
        assert_all_close(found, derivatives(case.twin, tensors, 2), tolerance)
