import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from equidyn.errors import MeasurementError
from equidyn.linalg.blocks import block_extremes


def with_spectrum(values):
    basis = torch.linalg.qr(torch.randn(len(values), len(values), dtype=torch.float64)).Q
    return basis * torch.as_tensor(values).double() @ basis.T


@given(st.lists(st.integers(0, 12), min_size=1, max_size=4).filter(any), st.booleans(), st.integers(0, 99))
def test_the_pairs_are_those_of_the_dense_blocks(sizes, coupled, seed):
    torch.manual_seed(seed)
    matrix = with_spectrum(torch.randint(-3, 4, [sum(sizes)]))  # with repeated eigenvalues
    parts = torch.arange(sum(sizes)).split(sizes)
    if not coupled:
        matrix = torch.block_diag(*(matrix[part][:, part] for part in parts))
    found, _ = block_extremes(matrix, sizes, 1e-9, 100, seed=seed)
    for pairs, part in zip(found, parts, strict=True):
        expected = torch.linalg.eigvalsh(matrix[part][:, part])[[-1, 0]].tolist() if len(part) else []
        assert [pair.value for pair in pairs] == pytest.approx(expected, abs=1e-12)
        for pair in pairs:
            assert pair.converged
            outside = (matrix[:, part] @ pair.vector).index_fill(0, part, 0)
            assert pair.leakage == pytest.approx(outside.norm().item(), abs=1e-12)


def test_blocks_share_their_products_only_if_they_do_not_couple():
    matrix = torch.block_diag(*(with_spectrum(torch.randn(30) * scale) for scale in range(1, 6)))
    _, shared = block_extremes(matrix, [30] * 5, 1e-2, 100)
    matrix[0, -1] = matrix[-1, 0] = 1e-9
    _, apart = block_extremes(matrix, [30] * 5, 1e-2, 100)
    assert shared <= 30 + 3 * 5 and apart > 2 * shared


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_crowded_end_is_found_across_restarts_or_is_marked(dtype):
    matrix = torch.cat([torch.tensor([50.0, -1.02]), torch.linspace(-1, 10, 500)]).diag().to(dtype)
    ((top, bottom),), matvecs = block_extremes(matrix, [502], 1e-3, 400)
    assert matvecs > 64 and top.converged and bottom.converged
    assert (top.value, bottom.value) == pytest.approx((50, -1.02), rel=1e-5)
    ((top, bottom),), _ = block_extremes(matrix, [502], 1e-3, 20)
    assert top.converged and not bottom.converged


def test_an_eigenvalue_just_above_a_large_eigenspace_is_not_missed():
    matrix = torch.cat([torch.tensor([1.015]), torch.ones(600), torch.rand(50) / 2]).diag()
    for seed in range(10):  # its share of the start is so small that 1 soon has a residual below tol
        ((top,),), _ = block_extremes(matrix, [651], 1e-2, 100, bottom=False, seed=seed)
        assert top.converged and top.value == pytest.approx(1.015, rel=1e-4)


def test_a_matrix_that_is_not_symmetric_is_refused():
    with pytest.raises(MeasurementError, match="not symmetric"):
        block_extremes(torch.randn(6, 6), [3, 3], 1e-2, 10)
