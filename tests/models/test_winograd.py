"""Winograd's algorithm, against torch's convolution in float64."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from equidyn import InputError, Objective, probes
from equidyn.config import differences
from equidyn.models._functional import convolve
from equidyn.ops._extension import extension
from equidyn.ops._winograd import transform_in_torch, transform_on_cpu

winograd = partial(convolve, winograd=True)


def reference(x, filter, bias, periodic=False):
    padded = functional.pad(x, [1] * 4, "circular" if periodic else "constant")
    return functional.conv2d(padded, filter, bias)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    batch=st.integers(1, 3),
    channels=st.tuples(st.integers(6, 20), st.integers(6, 20)),
    space=st.tuples(st.integers(1, 13), st.integers(1, 13)),
    periodic=st.booleans(),
    precision=st.sampled_from([(torch.float64, 1e-12), (torch.float32, 2e-5)]),
)
def test_three_orders_of_derivatives_are_torchs(batch, channels, space, periodic, precision):
    torch.manual_seed(0)
    shapes = (batch, channels[1], *space), (*channels, 3, 3), channels[:1]
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]

    def orders(function, dtype):
        leaves = [one.to(dtype, copy=True).requires_grad_() for one in inputs]
        values = [function(*leaves, periodic=periodic)]
        found = list(values)
        for _ in range(3):
            values = torch.autograd.grad(sum(v.square().mean() for v in values), leaves, create_graph=True)
            found += values
        return found

    for ours, theirs in zip(orders(winograd, precision[0]), orders(reference, torch.float64), strict=True):
        assert (ours - theirs).norm() <= precision[1] * theirs.norm()


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
def test_forward_mode_and_vmap_give_the_same_hessian(outer, inner):
    x, filter = torch.randn(2, 8, 5, 6).double(), torch.randn(9, 8, 3, 3).double()

    def hessian(function):
        def loss(t):
            return function(x + t[0] * x.sin(), filter + t[1] * filter.cos(), None).pow(3).sum()

        return outer(inner(loss))(torch.zeros(2).double())

    torch.testing.assert_close(hessian(winograd), hessian(reference))


def test_an_expanded_cotangent_and_an_empty_batch_are_as_in_torch():
    filter = torch.randn(8, 8, 3, 3, dtype=torch.float64, requires_grad=True)
    for x in torch.randn(2, 8, 8, 8).double(), torch.randn(0, 8, 8, 8).double():
        gradients = (torch.autograd.grad(f(x, filter, None).sum(), filter) for f in (winograd, reference))
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("instruction_set", range(len(extension.instruction_sets())))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sides", [(6, 6), (6, 4), (4, 6)])
def test_the_compiled_transform_is_its_twin_on_any_number_of_threads(sides, dtype, instruction_set):
    matrix, before = torch.randn(sides, dtype=dtype), torch.get_num_threads()
    tiles = torch.randn(2, sides[1], 3, sides[1], 150, dtype=dtype).permute(2, 0, 1, 3, 4)[..., 3:]
    found = []
    for threads in (1, 4, before):
        torch.set_num_threads(threads)
        found.append(transform_on_cpu(tiles, matrix, sides[0] == 4, instruction_set))
    torch.testing.assert_close(found[0], transform_in_torch(tiles, matrix, sides[0] == 4), check_stride=True)
    assert torch.equal(*found[:2])


class Operators(TorchDispatchMode, list):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.append(function.name())
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["cnn", "group", "relaxed_group", "steerable", "relaxed_steerable"])
def test_the_key_changes_the_algorithm_and_no_measurement(build, name):
    x, found = torch.randn(2, 2, 2, 9, 9), {}
    for choice in (None, True):
        torch.manual_seed(0)
        network = build(name, "c4", "forecast", width=8, init="steerable", winograd=choice)
        with Operators() as called:
            network(x[0])
        assert ("equidyn::transform_tiles" in called) == bool(choice)
        objective = Objective(network, lambda model, batch: model(batch).square().mean(), list(x))
        found[choice] = [
            probes.HessianSpectrum(k=1, tol=1e-4)(objective)["hessian/eig_1"],
            probes.FilterSpectrum(k=1, tol=1e-4)(objective)["filter/eig_1"],
        ]
    assert found[True] == pytest.approx(found[None], rel=1e-5)


def test_a_strict_network_stays_equivariant(build, shake, grid_error):
    network = shake(build("group", "c4", "forecast", width=64, depth=5, winograd=True))
    assert grid_error(network, torch.randn(1, 2, 14, 14)) < 1e-5


@pytest.mark.parametrize(
    ("name", "group", "keys"),
    [
        ("cnn", "octahedral", {}),
        ("cnn", "c4", {"kernel_size": 5}),
        ("group", "c4", {"separable": True}),
        ("deformable", "c4", {}),
    ],
)
def test_layers_that_it_cannot_compute_are_refused(build, name, group, keys):
    with pytest.raises(InputError, match=r"Set model\.winograd=false"):
        build(name, group, "forecast", winograd=True, **keys)


def test_half_precision_is_refused():
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(InputError, match="rounds too much"):
        winograd(torch.randn(1, 8, 4, 4), torch.randn(8, 8, 3, 3), None)


def test_a_backward_pass_under_autocast_keeps_its_precision():
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((2, 8, 9, 10), (8, 8, 3, 3))]
    loss = winograd(*leaves, None).square().sum()
    usual = torch.autograd.grad(loss, leaves, retain_graph=True)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(torch.autograd.grad(loss, leaves), usual, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("tiles", "matrix"),
    [
        (torch.ones(1, 1, 6, 6, 8).half(), torch.ones(6, 6)),
        (torch.ones(1, 1, 6, 6, 8).double(), torch.ones(6, 6)),
        (torch.ones(1, 1, 6, 6, 8).half(), torch.ones(6, 6).half()),
        (torch.ones(1, 1, 4, 6, 8), torch.ones(6, 6)),
        (torch.ones(1, 1, 4, 4, 8), torch.ones(4, 4)),
    ],
)
def test_the_kernel_gets_no_tensors_that_it_would_misread(tiles, matrix):
    with pytest.raises((TypeError, ValueError), match=r"Use float32|cannot transform"):
        torch.ops.equidyn.transform_tiles(tiles, matrix, False)


def test_the_output_may_be_changed_in_place_and_have_batched_gradients():
    x, filter = torch.randn(1, 8, 5, 3).double(), torch.randn(8, 8, 3, 3).double()
    jacobians = (
        torch.autograd.functional.jacobian(
            lambda *inputs, f=f: f(*inputs, None).relu_().sum((2, 3)), (x, filter), vectorize=True
        )
        for f in (winograd, reference)
    )
    torch.testing.assert_close(*jacobians)


def test_false_is_the_same_run_as_unset(sections):
    unset, off, on = (sections("cnn", "c4", winograd=value) for value in (None, False, True))
    assert not differences(unset, off) and differences(unset, on)


def own_module(winograd, last_gain):
    module = torch.nn.Conv2d(2, 2, 1)
    module.arguments = winograd, last_gain
    return module


def test_an_older_module_keeps_its_own_arguments_of_newer_keys_names(build, monkeypatch):
    monkeypatch.setattr(torch.nn, "own_module", own_module, raising=False)
    network = build("cnn", "c4", "forecast", _target_="torch.nn.own_module", winograd="f4x4", last_gain=0)
    assert network.layers.arguments == ("f4x4", 0)
