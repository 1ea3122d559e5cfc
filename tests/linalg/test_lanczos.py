import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from equidyn import InputError, MeasurementError, bottom_eigenpairs, top_eigenpairs


def with_spectrum(values, seed=0):
    values = torch.as_tensor(values, dtype=torch.float64)
    draw = torch.randn(len(values), len(values), generator=torch.Generator().manual_seed(seed))
    basis = torch.linalg.qr(draw.double()).Q
    return basis * values @ basis.T


@given(st.lists(st.integers(-6, 6), min_size=1, max_size=90), st.integers(1, 7), st.integers(0, 999))
def test_both_ends_of_any_spectrum_are_found_with_their_multiplicities(spectrum, k, seed):
    matrix, k = with_spectrum(spectrum, seed), min(k, len(spectrum))
    for solve, descending in ((top_eigenpairs, True), (bottom_eigenpairs, False)):
        found = solve(matrix, k, tol=1e-9, seed=seed)
        assert found.converged
        assert found.values.tolist() == pytest.approx(sorted(spectrum, reverse=descending)[:k], abs=1e-8)
        torch.testing.assert_close(found.vectors.T @ found.vectors, torch.eye(k, dtype=torch.float64))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("top", [[10, 10, 10, 7, 5], [10, 10, 10, 10, 10], [10, 9, 8, 7, 3.15]])
def test_no_start_gives_a_wrong_set_at_the_default_tolerance(top, dtype):
    matrix = with_spectrum([*top, 3, 2, -40, *torch.linspace(-1, 1.5, 150)]).to(dtype)
    for seed in range(40):
        found = top_eigenpairs(matrix, seed=seed)
        assert found.converged
        assert found.values.tolist() == pytest.approx(top, rel=1e-3)


@pytest.mark.parametrize("budget", [10, 100, 2000])
def test_residuals_are_true_before_and_after_restarts(budget):
    matrix = with_spectrum(torch.linspace(0, 1, 300))
    found = top_eigenpairs(matrix, k=3, tol=1e-8, max_matvecs=budget)
    true = (matrix @ found.vectors - found.vectors * found.values).norm(dim=0)
    torch.testing.assert_close(found.residuals, true, rtol=1e-6, atol=1e-12)
    assert found.converged == (budget == 2000)
    assert found.matvecs < budget + 3


def test_a_low_rank_operator_converges_on_its_zeros():
    found = top_eigenpairs(with_spectrum([4, 2, *[0] * 200]).float(), k=5)
    assert found.converged
    assert found.values.tolist() == pytest.approx([4, 2, 0, 0, 0], abs=1e-5)


def test_the_solver_leaves_the_global_generator_alone():
    matrix, state = with_spectrum(range(20)), torch.get_rng_state()
    top_eigenpairs(matrix)
    assert torch.equal(torch.get_rng_state(), state)


def test_operators_that_have_no_answer_are_refused():
    with pytest.raises(InputError, match="from 1 to 3"):
        top_eigenpairs(torch.eye(3), k=4)
    with pytest.raises(MeasurementError, match="not symmetric"):
        top_eigenpairs(torch.randn(30, 30))
    with pytest.raises(MeasurementError, match="not finite"):
        top_eigenpairs(torch.full((9, 9), torch.nan))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_outliers_of_a_shifted_identity_are_not_missed(dtype):
    diagonal = torch.tensor([5.0, -2.0, *[1.0] * 300_000], dtype=dtype)

    class Diagonal:
        shape, dtype, device = (len(diagonal),) * 2, diagonal.dtype, diagonal.device

        def __matmul__(self, vectors):
            return diagonal[:, None] * vectors

    for solve, expected in ((top_eigenpairs, 5), (bottom_eigenpairs, -2)):
        found = solve(Diagonal(), k=1)
        assert found.converged
        assert found.values.item() == pytest.approx(expected, rel=1e-4)
