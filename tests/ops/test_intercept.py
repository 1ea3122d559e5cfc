import pytest
import torch
from torch.nn.functional import grid_sample
from torch.utils.checkpoint import checkpoint

from equidyn import ops

from .cases import (
    CASES,
    VOLUME,
    Convolution,
    Sampler,
    assert_all_close,
    assert_same_bits,
    derivatives,
    import_torchvision,
)

OPTIONS = {"mode": "bicubic", "padding_mode": "reflection", "align_corners": True}
PLANAR, SOLID = Sampler(options=OPTIONS), Sampler(**VOLUME, options=OPTIONS)  # torch has no 3D cubic
SPELLINGS = {
    "functional": (SOLID, lambda input, grid: grid_sample(input, grid, **OPTIONS)),
    "grid_sampler": (SOLID, lambda input, grid: torch.grid_sampler(input, grid, 2, 2, True)),
    "grid_sampler_2d": (PLANAR, lambda input, grid: torch.grid_sampler_2d(input, grid, 2, 2, True)),
    "grid_sampler_3d": (
        SOLID,
        lambda input, grid: torch.grid_sampler_3d(input, grid, 2, 2, align_corners=True),
    ),
    "operator": (SOLID, lambda input, grid: torch.ops.aten.grid_sampler_3d(input, grid, 2, 2, True)),
    "overload": (PLANAR, lambda input, grid: torch.ops.aten.grid_sampler_2d.default(input, grid, 2, 2, True)),
}


def is_ours(output):
    return "Partials" in output.grad_fn.name()


@pytest.mark.parametrize(("case", "call"), SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_of_torchs_sampler_is_rerouted(device, case, call):
    with ops.intercept():
        found = derivatives(call, case.tensors(device), 3)
    assert_same_bits(found, derivatives(case.ours, case.tensors(device), 3))


@pytest.mark.parametrize(("code", "name"), [(0, ("bilinear", "zeros")), (1, ("nearest", "border"))])
def test_torchs_numbers_for_the_modes_keep_their_meaning(code, name):
    tensors = SOLID.tensors()
    with ops.intercept():
        found = torch.grid_sampler_3d(*tensors, code, code, False)
    assert_all_close([found], [grid_sample(*tensors, *name, align_corners=False)])


@pytest.mark.parametrize("extras", [False, True])
def test_torchvisions_convolution_gains_higher_derivatives(device, extras):
    deform_conv2d = import_torchvision().ops.deform_conv2d
    case = Convolution(
        size=(6, 7), stride=(1, 2), padding=(2, 1), dilation=(2, 3), groups=2, bias=extras, mask=extras
    )
    with ops.intercept():
        found = derivatives(lambda *tensors: case.call(deform_conv2d, *tensors), case.tensors(device), 3)
    assert_all_close(found, derivatives(case.twin, case.tensors(), 3))


def test_rerouting_nests_and_ends_with_its_block_even_after_an_error():
    input, grid = CASES["bilinear"].tensors()
    input.requires_grad_()
    with pytest.raises(KeyError), ops.intercept():
        with ops.intercept():
            assert is_ours(grid_sample(input, grid))
        assert is_ours(grid_sample(input, grid))
        raise KeyError
    assert not is_ours(grid_sample(input, grid, align_corners=False))


@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="needs a newer torch")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_model_is_rerouted_when_it_runs_again(device, reentrant):
    tensors = [tensor.requires_grad_() for tensor in SOLID.tensors(device)]
    with ops.intercept():
        checkpoint(SPELLINGS["functional"][1], *tensors, use_reentrant=reentrant).sum().backward()
    assert_same_bits([t.grad for t in tensors], torch.autograd.grad(SOLID.ours(*tensors).sum(), tensors))


def test_transforms_and_compiled_functions_are_rerouted(device):
    call, (input, grid) = SPELLINGS["functional"][1], SOLID.tensors(device)
    torch.compiler.reset()
    with ops.intercept():
        found = [
            torch.func.jacfwd(call, 1)(input, grid),
            torch.compile(call, backend="aot_eager")(input, grid),
        ]
    assert_same_bits(found, [torch.func.jacfwd(SOLID.ours, 1)(input, grid), SOLID.ours(input, grid)])


def test_torchvisions_operator_is_rerouted_by_its_name_and_argument_order():
    """Runs where torchvision does not import, on an operator declared as torchvision declares its own."""
    library = torch.library.Library("torchvision", "FRAGMENT")
    if not hasattr(torch.ops.torchvision, "deform_conv2d"):
        tensors = ", ".join(f"Tensor {name}" for name in ("input", "weight", "offset", "mask", "bias"))
        window = [f"{name}_{axis}" for name in ("stride", "pad", "dilation") for axis in "hw"]
        names = [*window, "groups", "offset_groups"]
        integers = ", ".join(f"SymInt {name}" for name in names)
        library.define(f"deform_conv2d({tensors}, {integers}, bool use_mask) -> Tensor")
    input, weight, bias = torch.randn(1, 2, 8, 9), torch.randn(3, 2, 2, 2), torch.randn(3)
    expected = torch.nn.functional.conv2d(input, weight / 2, bias, (1, 2), (2, 1), (2, 3))
    offset, mask = torch.zeros(1, 8, *expected.shape[2:]), torch.full((1, 4, *expected.shape[2:]), 0.5)
    with ops.intercept():
        found = torch.ops.torchvision.deform_conv2d(
            input, weight, offset, mask, bias, 1, 2, 2, 1, 2, 3, 1, 1, True
        )
    torch.testing.assert_close(found, expected)
