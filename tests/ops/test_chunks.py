"""The CUDA back end cuts its work into chunks."""

from dataclasses import replace

import pytest
import torch

from equidyn.ops import _cuda

from .cases import Convolution, assert_all_close, assert_same_bits, derivatives, every_op

pytestmark = pytest.mark.parametrize("backend", ["emulated", *["cuda"] * torch.cuda.is_available()])


@every_op
@pytest.mark.parametrize("scratch", [1, 5000])
def test_the_size_of_the_chunks_changes_results_by_rounding_at_most(device, case, scratch, monkeypatch):
    case = replace(case, batch=5)
    monkeypatch.setattr(_cuda, "SCRATCH_BYTES", scratch)
    assert_all_close(
        derivatives(case.ours, case.tensors(device), 3), derivatives(case.twin, case.tensors(), 3)
    )


@every_op
def test_a_half_precision_gradient_that_several_chunks_add_to_is_rounded_once(device, case, monkeypatch):
    monkeypatch.setattr(_cuda, "SCRATCH_BYTES", 1)

    def gradients(tensors):
        output = case.ours(*(tensor.requires_grad_() for tensor in tensors))
        return torch.autograd.grad(output, tensors, torch.ones_like(output))

    halves = case.tensors(device, torch.bfloat16)
    expected = [gradient.bfloat16() for gradient in gradients([half.float() for half in halves])]
    assert_same_bits(gradients(halves), expected)


def test_a_larger_batch_makes_more_chunks_and_not_larger_ones(device, monkeypatch):
    monkeypatch.setattr(_cuda, "SCRATCH_BYTES", 20_000)
    make_chunk, sizes = _cuda.extension.Chunk, []

    def recorded(first_image, images, first_point, points):
        sizes.append(images * points)
        return make_chunk(first_image, images, first_point, points)

    monkeypatch.setattr(_cuda.extension, "Chunk", recorded)

    def largest_chunk(batch):
        case = Convolution(batch=batch)
        derivatives(case.ours, case.tensors(device), 1)
        return max(sizes)

    assert largest_chunk(batch=30) == largest_chunk(batch=300)
