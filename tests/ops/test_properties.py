"""Random shapes, options, layouts and subsets of inputs, against the twins."""

import math

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from .cases import MODES, PADDING_MODES, Convolution, Sampler, assert_all_close, derivatives

seeded = settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def per_axis(dims, low, high):
    return st.tuples(*[st.integers(low, high)] * dims)


@st.composite
def samplers(draw):
    dims = draw(st.sampled_from([2, 3]))
    options = {
        "mode": draw(st.sampled_from(MODES)),
        "padding_mode": draw(st.sampled_from(PADDING_MODES)),
        "align_corners": draw(st.booleans()),
        "cubic_a": draw(st.sampled_from([-0.75, -0.5])),
    }
    return Sampler(
        size=draw(per_axis(dims, 1, 24 if dims == 2 else 9)),
        points=draw(per_axis(dims, 1, 13 if dims == 2 else 5)),
        batch=draw(st.integers(1, 3)),
        channels=draw(st.sampled_from([1, 2, 3, 4, 7, 8, 16, 17, 35])),
        options=options,
        spread=draw(st.sampled_from([0.5, 3.0])),
    )


@st.composite
def convolutions(draw):
    dims = draw(st.sampled_from([2, 3]))
    kernel, dilation = draw(per_axis(dims, 1, 5 - dims)), draw(per_axis(dims, 1, 2))
    padding, room = draw(per_axis(dims, 0, 2)), draw(per_axis(dims, 0, 12 if dims == 2 else 4))
    groups, offset_groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    axes = zip(kernel, dilation, padding, room, strict=True)
    return Convolution(
        size=tuple(max(1, d * (k - 1) + 1 - 2 * p) + extra for k, d, p, extra in axes),
        kernel=kernel,
        batch=draw(st.integers(1, 2)),
        channels=math.lcm(groups, offset_groups) * draw(st.sampled_from([1, 2, 5, 17])),
        out_channels=groups * draw(st.sampled_from([1, 3, 16, 19])),
        stride=draw(per_axis(dims, 1, 5)),
        padding=padding,
        dilation=dilation,
        groups=groups,
        offset_groups=offset_groups,
        bias=draw(st.booleans()),
        mask=draw(st.booleans()),
        spread=draw(st.sampled_from([0.5, 3.0])),
    )


def laid_out(draw, tensor):
    """The same values, with the axes stored in any order and perhaps with gaps."""
    order = draw(st.permutations(range(tensor.ndim)))
    stored = tensor.permute(order).contiguous()
    if draw(st.booleans()):
        stored = torch.stack([torch.full_like(stored, math.nan), stored], dim=-1)[..., 1]
    return stored.permute([order.index(axis) for axis in range(tensor.ndim)])


def check_against_twin(device, case, data):
    tensors = case.tensors(seed=data.draw(st.integers(0, 99)))
    subset = sorted(data.draw(st.sets(st.integers(0, len(tensors) - 1), min_size=1)))
    strided = [laid_out(data.draw, tensor.to(device)) for tensor in tensors]
    assert_all_close(derivatives(case.ours, strided, 2, subset), derivatives(case.twin, tensors, 2, subset))


@seeded
@given(case=samplers(), data=st.data())
def test_any_sampler_matches_its_twin(device, case, data):
    check_against_twin(device, case, data)


@seeded
@given(case=convolutions(), data=st.data())
def test_any_convolution_matches_its_twin(device, case, data):
    check_against_twin(device, case, data)
