"""Forward mode, torch.func, torch.compile and torch's other modes."""

import itertools
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.utils._python_dispatch import TorchDispatchMode

from equidyn import ops

from .cases import CASES, assert_all_close, assert_same_bits, derivatives, every_op, normal

one_of_each = pytest.mark.parametrize(
    "case", [CASES["tricubic"], CASES["deform2d"]], ids=["sampler", "convolution"]
)


def along_two_directions(function, tensors):
    """A scalar function of two numbers, each of which moves every tensor."""
    moves = [0.1 * normal(*tensor.shape, 2, seed=50 + i).to(tensor) for i, tensor in enumerate(tensors)]
    return lambda z: function(*(t + move @ z for t, move in zip(tensors, moves, strict=True))).sin().sum()


@every_op
def test_all_eight_third_order_mixes_of_forward_and_reverse_mode_agree_with_the_twin(device, case):
    z = normal(2, seed=9)
    expected = jacrev(jacrev(jacrev(along_two_directions(case.twin, case.tensors()))))(z)
    assert expected.abs().max() > 1e-4
    for a, b, c in itertools.product([jacfwd, jacrev], repeat=3):
        found = a(b(c(along_two_directions(case.ours, case.tensors(device)))))(z.to(device))
        assert_all_close([found], [expected])


@every_op
def test_a_tangent_on_any_one_input_reaches_the_output(device, case):
    def tangent(function, tensors, index):
        with forward_ad.dual_level():
            tensors[index] = forward_ad.make_dual(tensors[index], tensors[index].cos())
            return forward_ad.unpack_dual(function(*tensors)).tangent

    for index in range(len(case.tensors())):
        assert_all_close(
            [tangent(case.ours, case.tensors(device), index)], [tangent(case.twin, case.tensors(), index)]
        )


@every_op
def test_dual_tensors_pass_through_the_backward_pass(device, case):
    tensors = [tensor.requires_grad_() for tensor in case.tensors(device)]
    assert torch.autograd.gradgradcheck(
        case.ours, tensors, check_fwd_over_rev=True, fast_mode=True, nondet_tol=0
    )


@every_op
def test_grad_jvp_and_hessian_match_the_twin(device, case):
    def results(function, tensors):
        everything = tuple(range(len(tensors)))

        def loss(*tensors):
            return function(*tensors).sin().sum()

        blocks = [block for row in hessian(loss, everything)(*tensors) for block in row]
        return [*grad(loss, everything)(*tensors), *jvp(function, (*tensors,), (*tensors,)), *blocks]

    assert_all_close(results(case.ours, case.tensors(device)), results(case.twin, case.tensors()))


@every_op
def test_vmap_over_any_subset_of_the_inputs_equals_a_loop(device, case):
    draws = [case.tensors(device, seed=10 * i) for i in range(3)]
    everything = tuple(range(len(draws[0])))

    def value_and_gradients(*tensors):
        return case.ours(*tensors), *grad(lambda *t: case.ours(*t).sin().sum(), everything)(*tensors)

    for dims in itertools.product([None, -1], repeat=len(everything)):
        if -1 not in dims:
            continue
        rows = [[draw[i] if dim else draws[0][i] for i, dim in enumerate(dims)] for draw in draws]
        mapped = [
            torch.stack(c, -1) if dim else c[0] for c, dim in zip(zip(*rows, strict=True), dims, strict=True)
        ]
        looped = zip(*(value_and_gradients(*row) for row in rows), strict=True)
        assert_all_close(vmap(value_and_gradients, dims)(*mapped), [torch.stack(column) for column in looped])


@one_of_each
@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_vectorised_hessians_of_torch_autograd_match_the_twin(device, case, strategy):
    def result(function, tensors):
        scalar, z = along_two_directions(function, tensors), normal(2, seed=9).to(tensors[0])
        return [
            torch.autograd.functional.hessian(scalar, z, vectorize=True, outer_jacobian_strategy=strategy)
        ]

    assert_all_close(result(case.ours, case.tensors(device)), result(case.twin, case.tensors()))


@one_of_each
def test_batched_gradients_can_be_differentiated_again(device, case):
    def batched_gradient(function, *tensors):
        output = function(*tensors)
        cotangents = normal(3, *output.shape, seed=7).to(output)
        gradients = torch.autograd.grad(output, tensors, cotangents, create_graph=True, is_grads_batched=True)
        return torch.cat([gradient.flatten() for gradient in gradients]) + output.sum()

    found = derivatives(partial(batched_gradient, case.ours), case.tensors(device), 2)
    assert_all_close(found, derivatives(partial(batched_gradient, case.twin), case.tensors(), 2))


@one_of_each
@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_captures_one_graph_with_the_same_bits(device, case, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(case.ours, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert_same_bits(
        derivatives(compiled, case.tensors(device), 1), derivatives(case.ours, case.tensors(device), 1)
    )


@one_of_each
def test_torch_compile_captures_a_transformed_function(device, case):
    torch.compiler.reset()
    scalar, z = along_two_directions(case.ours, case.tensors(device)), normal(3, 2, seed=9).to(device)
    compiled = torch.compile(vmap(grad(scalar)), backend="aot_eager", fullgraph=True)
    assert_all_close([compiled(z)], [vmap(grad(scalar))(z)])


@one_of_each
def test_a_graph_exported_without_gradients_still_has_every_derivative(device, case):
    class Model(torch.nn.Module):
        def forward(self, *tensors):
            return case.ours(*tensors)

    exported = torch.export.export(Model(), tuple(case.tensors(device))).module()
    assert_all_close(
        derivatives(exported, case.tensors(device), 3), derivatives(case.twin, case.tensors(), 3)
    )


def test_the_operator_passes_torchs_own_checks(device):
    input, offset, weight, bias, mask = (t.requires_grad_() for t in CASES["deform2d"].tensors(device))
    cotangent = CASES["deform2d"].ours(input, offset, weight, bias, mask).detach()
    arguments = (
        cotangent,
        input,
        weight,
        bias,
        offset,
        mask,
        None,
        None,
        [1, 1, 0, 0, 1, 1],
        0.0,
        [0, 1, 2, 3, 4, 5],
    )
    outcomes = torch.library.opcheck(torch.ops.equidyn.partials.default, arguments)
    assert set(outcomes.values()) == {"SUCCESS"}


def test_the_profiler_and_dispatch_modes_see_the_operator():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    seen, tensors = [], CASES["bilinear"].tensors()
    with Recorder():
        ops.grid_sample(*tensors)
    assert seen.count(torch.ops.equidyn.partials.default) == 1
    with torch.autograd.profiler.profile() as profile:
        ops.grid_sample(*tensors)
    assert "equidyn::partials" in {event.name for event in profile.function_events}


@every_op
def test_deterministic_mode_changes_nothing(device, case, monkeypatch):
    """That mode also fills new tensors with NaN, so this finds any element that a kernel leaves unwritten."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    expected = derivatives(case.ours, case.tensors(device), 3)
    torch.use_deterministic_algorithms(True)
    try:
        assert_same_bits(derivatives(case.ours, case.tensors(device), 3), expected)
    finally:
        torch.use_deterministic_algorithms(False)


@every_op
def test_inference_mode_and_meta_tensors_work(device, case):
    expected = case.ours(*case.tensors(device))
    with torch.inference_mode():
        assert torch.equal(case.ours(*case.tensors(device)), expected)
    assert case.ours(*case.tensors("meta")).shape == expected.shape


def test_the_result_may_be_changed_in_place_but_a_saved_input_may_not(device):
    input, grid = (tensor.requires_grad_() for tensor in CASES["bilinear"].tensors(device))
    expected = torch.autograd.grad(ops.grid_sample(input, grid).relu().sum(), grid)
    assert_same_bits(torch.autograd.grad(ops.grid_sample(input, grid).relu_().sum(), grid), expected)

    output = ops.grid_sample(copy := input.clone(), grid)
    copy.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def sample_at(function, image, s):
    return function(image, torch.stack([s * 0.3, s * 0.1]).view(1, 1, 1, 2), mode="bicubic")


def convolve_at(function, image, s):
    offset = torch.stack([s * 0.3, s * 0.1]).view(1, 2, 1, 1).expand(1, 2, 4, 4)
    return function(image, offset, torch.ones_like(image[..., :1, :1]))


@pytest.mark.parametrize(
    ("call", "function"), [(sample_at, ops.grid_sample), (convolve_at, ops.deform_conv2d)]
)
def test_a_float32_scalar_has_the_derivatives_of_a_float64_one_in_every_mix_of_modes(device, call, function):
    # torch gives `s * 0.3` a float64 tangent when s is a float32 scalar.
    image, s = torch.randn(1, 1, 4, 4).to(device), torch.tensor(0.7).to(device)

    def derivative(modes, image, s):
        def loss(s):
            return call(function, image, s).pow(3).sum()

        for mode in modes:
            loss = mode(loss)
        return loss(s).item()

    for order in (1, 2, 3):
        expected = derivative([torch.func.jacrev] * order, image.double(), s.double())
        for modes in itertools.product([torch.func.jacfwd, torch.func.jacrev], repeat=order):
            assert derivative(modes, image, s) == pytest.approx(expected, rel=1e-4)
