"""Checks and layouts are cached. No call may get what an earlier, nearly equal one left behind."""

import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from equidyn import ops
from equidyn.ops import _convolution, _library, _plan, _sampler
from equidyn.ops._layout import Layout

from .cases import (
    CASES,
    MODES,
    PADDING_MODES,
    Convolution,
    Sampler,
    assert_all_close,
    assert_same_bits,
    derivatives,
    normal,
    on_lattice,
)

CACHES = (_plan.plan_for, _sampler._checked_plan, _convolution._checked_plan)
NAMES = ["bilinear", "trilinear", "deform2d", "deform3d"]
each_op = pytest.mark.parametrize("case", [CASES[name] for name in NAMES], ids=NAMES)


def forget_plans():
    for cache in CACHES:
        cache.cache_clear()


def restrided(tensor):
    """The same shape and values: with gaps, shifted, and with each pair of neighbouring axes swapped."""
    yield torch.stack([tensor, -tensor], -1)[..., 0]
    yield torch.stack([-tensor, tensor])[1]
    for axis in range(tensor.ndim - 1):
        yield tensor.transpose(axis, axis + 1).contiguous().transpose(axis, axis + 1)


@each_op
def test_each_tensors_strides_are_part_of_the_key(device, case):
    tensors = case.tensors(device)
    expected = derivatives(case.ours, tensors, 1)
    for index, tensor in enumerate(tensors):
        for other in restrided(tensor):
            changed = [*tensors[:index], other, *tensors[index + 1 :]]
            assert_same_bits(derivatives(case.ours, changed, 1), expected)
            assert_same_bits([case.ours(*changed)], expected[:1])


@each_op
def test_the_strides_of_incoming_gradients_are_part_of_the_key(device, case):
    tensors = [tensor.requires_grad_() for tensor in case.tensors(device)]
    output = case.ours(*tensors)
    slope = torch.autograd.grad(output, tensors[1], output.detach(), create_graph=True)[0]
    for value in (output, slope):
        incoming = normal(*value.shape, seed=5).to(device)
        expected = torch.autograd.grad(value, tensors[:2], incoming, retain_graph=True)
        for other in restrided(incoming):
            assert_same_bits(torch.autograd.grad(value, tensors[:2], other, retain_graph=True), expected)


@each_op
def test_each_tensors_shape_is_part_of_the_key(case):
    """A slice keeps its strides, so only its shape tells it from the whole."""

    def outcome(tensors):
        try:
            return case.ours(*tensors).tolist()
        except ValueError as error:
            return str(error)

    tensors = case.tensors()
    for index, tensor in enumerate(tensors):
        for axis in range(tensor.ndim):
            cut = [*tensors[:index], tensor.narrow(axis, 0, tensor.shape[axis] - 1), *tensors[index + 1 :]]
            forget_plans()
            expected = outcome(cut)
            forget_plans()
            assert outcome(tensors) != expected
            assert outcome(cut) == expected


def test_each_option_of_the_sampler_is_part_of_the_key(device):
    for mode, padding_mode, align_corners in itertools.product(MODES, PADDING_MODES, [False, True]):
        for cubic_a in (-0.75, -0.5) if mode == "bicubic" else (-0.75,):
            options = {
                "mode": mode,
                "padding_mode": padding_mode,
                "align_corners": align_corners,
                "cubic_a": cubic_a,
            }
            case = Sampler(options=options, spread=1.5)
            assert_all_close([case.ours(*case.tensors(device))], [case.twin(*case.tensors())])
            assert_all_close(
                derivatives(case.ours, case.tensors(device), 1), derivatives(case.twin, case.tensors(), 1)
            )


def test_each_option_of_the_convolution_is_part_of_the_key(device):
    base = Convolution(size=(5, 5), stride=(4, 4))
    changes = [{}, {"stride": (3, 4)}, {"dilation": (1, 2), "padding": (0, 1)}, {"stride": 3}]
    changes += [{"stride": 6, "padding": 1}, {"stride": 6}, {"stride": 6, "dilation": 2}]
    for change in [*changes, {"bias": False}, {"mask": False}]:
        case = replace(base, **change)
        assert_all_close(
            derivatives(case.ours, case.tensors(device), 1), derivatives(case.twin, case.tensors(), 1)
        )


@each_op
def test_dtypes_and_the_wanted_gradients_are_part_of_the_key(device, case):
    tensors = [on_lattice(tensor).bfloat16().double() for tensor in case.tensors()]
    tolerances = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}
    for subset in ([0], [1], [0, 1]):
        expected = derivatives(case.twin, tensors, 1, subset)
        for (dtype, tolerance), wide_points in itertools.product(tolerances.items(), [False, True]):
            dtypes = [dtype] * len(tensors)
            if wide_points:
                dtypes[1] = torch.promote_types(dtype, torch.float32)
            cast = [tensor.to(device, one) for tensor, one in zip(tensors, dtypes, strict=True)]
            found = derivatives(case.ours, cast, 1, subset)
            assert [value.dtype for value in found] == [dtype, *(dtypes[i] for i in subset)]
            assert_all_close(found, expected, tolerance)
            assert_same_bits([case.ours(*cast)], found[:1])


def test_autocast_is_part_of_the_key():
    input, grid = CASES["bilinear"].tensors(dtype=torch.bfloat16)
    image, offset, weight, *_ = CASES["deform2d"].tensors(dtype=torch.float32)
    for _ in range(2):
        with torch.autocast("cpu"):
            assert ops.grid_sample(input, grid).dtype == torch.float32
            assert ops.deform_conv2d(image.bfloat16(), offset, weight).dtype == torch.bfloat16
        assert ops.grid_sample(input, grid).dtype == torch.bfloat16
        with pytest.raises(TypeError, match=r"weight is torch\.float32"):
            ops.deform_conv2d(image.bfloat16(), offset, weight)


def test_an_invalid_argument_is_refused_after_an_equal_valid_one():
    input, grid = CASES["bicubic"].tensors()
    ops.grid_sample(input, grid)
    for name, value in {
        "cubic_a": np.float32(-0.75),
        "mode": ["bilinear"],
        "padding_mode": ["zeros"],
    }.items():
        with pytest.raises(ValueError, match=name):
            ops.grid_sample(input, grid, **{name: value})
    tensors = CASES["deform2d"].tensors()[:3]
    for name, valid in {"stride": 1, "padding": 0, "dilation": 1}.items():
        for good, bad in ((valid, float(valid)), ((valid, valid), (valid, float(valid)))):
            ops.deform_conv2d(*tensors, **{name: good})
            with pytest.raises(ValueError, match=name):
                ops.deform_conv2d(*tensors, **{name: bad})
    with pytest.raises(ValueError, match="input must be"):
        ops.deform_conv3d(*tensors)


@pytest.mark.parametrize("context", [nullcontext, torch.no_grad, ops.intercept])
def test_a_missing_tensor_is_named(context):
    for function, case, names in (
        (ops.grid_sample, "bilinear", ["input", "grid"]),
        (ops.deform_conv2d, "deform2d", ["input", "offset", "weight"]),
    ):
        tensors = dict(zip(names, CASES[case].tensors(), strict=False))
        for name in names:
            with context(), pytest.raises(TypeError, match=f"{name} must be a tensor, not NoneType"):
                function(**tensors | {name: None})


def test_arguments_that_change_in_place_are_read_again():
    input, grid = Sampler(size=(3, 3)).tensors()
    aligned = torch.tensor(False)
    for change in (lambda: None, aligned.logical_not_, lambda: input.transpose_(2, 3)):
        change()
        expected = torch.nn.functional.grid_sample(input, grid, align_corners=bool(aligned))
        assert_all_close([ops.grid_sample(input, grid, align_corners=aligned)], [expected])


@each_op
def test_tensors_that_only_look_like_the_last_ones_do_not_get_their_plan(case):
    tensors = case.tensors()
    case.ours(*tensors)
    for index, tensor in enumerate(tensors):
        before, after = tensors[:index], tensors[index + 1 :]
        zero = torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype)
        for special, plain in ((torch._neg_view(tensor), -tensor), (zero, torch.zeros_like(tensor))):
            assert_same_bits([case.ours(*before, special, *after)], [case.ours(*before, plain, *after)])
        with pytest.raises(ValueError, match="Use one device"):
            case.ours(*before, tensor.to("meta"), *after)


@each_op
def test_subclasses_and_modes_see_a_call_that_has_a_plan(case):
    seen = []

    def record(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **(kwargs or {}))

    class Functions(TorchFunctionMode):
        __torch_function__ = record

    class Operators(TorchDispatchMode):
        __torch_dispatch__ = record

    class Subclass(torch.Tensor):
        pass

    tensors = case.tensors()
    expected = case.ours(*tensors)
    for mode in (Functions, Operators):
        for outer, inner in ((mode, nullcontext), (mode, ops.intercept), (ops.intercept, mode)):
            seen.clear()
            with outer(), inner():
                found = case.ours(*tensors)
            assert seen.count(torch.ops.equidyn.partials.default) == 1
            assert_same_bits([found], [expected])
    assert type(case.ours(tensors[0].as_subclass(Subclass), *tensors[1:])) is Subclass


def test_intercept_stays_on_after_our_own_calls_and_their_errors():
    input, grid = (tensor.requires_grad_() for tensor in CASES["bilinear"].tensors())
    with ops.intercept():
        ops.grid_sample(input, grid).sum().backward()
        with pytest.raises(ValueError, match="mode"):
            ops.grid_sample(input, grid, "linear")
        result = torch.nn.functional.grid_sample(input, grid, align_corners=False)
    assert isinstance(result.grad_fn, torch.autograd.function.BackwardCFunction)


@each_op
def test_a_plan_fixes_neither_the_graph_nor_the_threads_nor_the_kernels(case, monkeypatch, remove_kernels):
    tensors, threads = case.tensors(), []
    expected = case.ours(*tensors)
    assert not expected.requires_grad
    for tensor in tensors:
        tensor.requires_grad_()
        assert case.ours(*tensors).requires_grad
        with torch.no_grad():
            assert not case.ours(*tensors).requires_grad
        tensor.requires_grad_(False)

    monkeypatch.setattr(_library.extension, "solve_on_cpu", lambda _, count, __: threads.append(count))
    for count in (3, 1):
        torch.set_num_threads(count)
        case.ours(*tensors)
    assert threads == [3, 1]

    torch.use_deterministic_algorithms(True)
    try:
        assert case.ours(*tensors).isnan().all()  # torch's filling, which that kernel left
    finally:
        torch.use_deterministic_algorithms(False)

    monkeypatch.setitem(_library.SOLVERS, "cpu", lambda _, __, results: results[0].fill_(7))
    assert (case.ours(*tensors) == 7).all()

    remove_kernels()
    with pytest.warns(UserWarning, match="no kernels for cpu"):
        assert_all_close([case.ours(*tensors)], [expected])


@each_op
@pytest.mark.parametrize("context", [nullcontext, ops.intercept])
def test_a_repeated_call_makes_no_plan_and_skips_the_dispatcher(case, context, monkeypatch):
    derivatives(case.ours, case.tensors(), 3)
    misses = [cache.cache_info().misses for cache in CACHES]
    monkeypatch.delattr(_library, "_PARTIALS")
    with context():
        derivatives(case.ours, case.tensors(seed=7), 3)
    assert [cache.cache_info().misses for cache in CACHES] == misses


@pytest.mark.parametrize("case", [Sampler(size=(40, 40), points=(40, 40)), Convolution(size=(20, 20))])
def test_threads_share_a_plan_but_not_their_tensors(case):
    draws = [case.tensors(seed=10 * i) for i in range(4)]
    expected = [case.ours(*tensors) for tensors in draws]
    forget_plans()
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(lambda tensors: case.ours(*tensors), draws * 50)), expected * 50)


def test_the_caches_are_bounded_and_keep_no_tensor_alive():
    forget_plans()
    for length in range(1, _plan.CACHED_PLANS + 10):
        image = torch.ones(1, 1, 1, length)
        sampled = ops.grid_sample(image, torch.zeros(1, 1, 1, 2))
        convolved = ops.deform_conv2d(image, torch.zeros(1, 2, 1, length), torch.ones(1, 1, 1, 1))
    assert [cache.cache_info().currsize for cache in CACHES] == [_plan.CACHED_PLANS] * 3
    references = [weakref.ref(tensor) for tensor in (image, sampled, convolved)]
    del image, sampled, convolved
    assert [reference() for reference in references] == [None] * 3


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 3), st.sampled_from([0, 1, 2, 3, 4, 6, 9])), min_size=1, max_size=4))
def test_axes_merge_exactly_when_their_elements_are_evenly_spaced(axes):
    shape, strides = zip(*axes, strict=True)
    steps = set(torch.arange(100).as_strided(shape, strides).flatten().diff().tolist())
    merged = Layout(shape, strides, torch.float32, torch.device("cpu")).merged_stride(0, len(axes))
    assert merged is None if len(steps) > 1 else merged is not None and steps <= {merged}
