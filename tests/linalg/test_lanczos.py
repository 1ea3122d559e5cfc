import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from equidyn import InputError, MeasurementError, bottom_eigenpairs, top_eigenpairs
from equidyn.linalg import _lanczos


def above_a_bulk(*top, dtype=torch.float32):
    decay = 1 / torch.arange(1, 100)
    return torch.cat([torch.tensor(top), 1.5 * decay, -decay]).to(dtype)


@settings(max_examples=15)
@given(st.lists(st.integers(-6, 6), min_size=1, max_size=90), st.integers(1, 7), st.integers(0, 999))
def test_both_ends_of_any_spectrum_are_found_with_their_multiplicities(with_spectrum, spectrum, k, seed):
    matrix, k = with_spectrum(spectrum, seed), min(k, len(spectrum))
    for solve, descending in ((top_eigenpairs, True), (bottom_eigenpairs, False)):
        found = solve(matrix, k, tol=1e-9, seed=seed)
        assert found.converged
        assert found.values.tolist() == pytest.approx(sorted(spectrum, reverse=descending)[:k], abs=1e-8)
        torch.testing.assert_close(found.vectors.T @ found.vectors, torch.eye(k, dtype=torch.float64))


@pytest.mark.parametrize(
    "top",
    [
        [10, 10, 10, 7, 5, 3, 2, -40],
        [10, 10, 10, 10, 10, 10, 3],
        [10, 9, 8, 7, 3.15, 3, 2],
        [10, 9.97, 9.94, 9.91, 9.88, 9.85, 5],
        [10, 8, 5.1, 5.1, 5.1, 5, 5, 4],
    ],
)
def test_no_start_gives_a_wrong_set_at_the_default_tolerance(diagonal, top):
    for seed in range(25):
        values, start = above_a_bulk(*top, dtype=[torch.float32, torch.float64][seed % 2]), None
        if seed >= 15:  # exact eigenvectors, but one of the top five is not among them
            start = torch.eye(len(values))[:, [i for i in range(6) if i != seed % 5]]
        found = top_eigenpairs(diagonal(values), seed=seed, start=start)
        assert found.converged
        assert found.values.tolist() == pytest.approx(top[:5], rel=1e-3)


def test_a_new_vector_that_displaces_its_twin_hides_nothing_above_it(diagonal):
    values = above_a_bulk(5.1, 5, 5, 4)
    for seed in range(30):
        found = top_eigenpairs(diagonal(values), k=1, seed=seed, start=torch.eye(len(values))[1])
        assert found.values.item() == pytest.approx(5.1, rel=1e-3)


def test_a_warm_start_draws_other_random_vectors_than_the_solve_that_it_came_from(diagonal, monkeypatch):
    seeds, draw = [], _lanczos.Krylov.add_random
    monkeypatch.setattr(
        _lanczos.Krylov, "add_random", lambda self, g: (seeds.append(g.initial_seed()), draw(self, g))[1]
    )
    operator, start = diagonal(above_a_bulk(9, 5, 3)), None
    for _ in range(3):
        start = top_eigenpairs(operator, 2, start=start).vectors
        operator.values[3] += 0.3
    assert len(set(seeds)) == 3


def test_tracking_takes_fewer_products_than_starting_cold(diagonal):
    operator = diagonal(torch.cat([above_a_bulk(10, 8, 6.5, 5, 4, 3.2, 2.5), torch.zeros(5000)]))
    cold = top_eigenpairs(operator)
    assert cold.matvecs == operator.products <= 22
    warm = top_eigenpairs(operator, start=cold.next_start())
    still = top_eigenpairs(operator, start=warm.next_start())
    # The random search for a missed pair varies by a product or two, so either warm solve may be the shorter.
    assert max(warm.matvecs, still.matvecs) <= 17 < cold.matvecs
    assert [found.next_start().shape[1] for found in (cold, warm, still)] == [1, 5, 5]
    torch.testing.assert_close(still.values, operator.values[:5], rtol=1e-4, atol=0)


@pytest.mark.parametrize("start", [torch.zeros(6), torch.ones(6, 9), torch.eye(6).flip(1), torch.ones(6, 0)])
def test_a_useless_start_does_no_harm(start):
    found = top_eigenpairs(torch.diag(torch.arange(6.0)), 2, start=start)
    assert found.converged
    assert found.values.tolist() == pytest.approx([5, 4], rel=1e-3)


@pytest.mark.parametrize("budget", [10, 100, 2000])
def test_residuals_are_true_before_and_after_restarts(with_spectrum, budget):
    matrix = with_spectrum(torch.linspace(0, 1, 300))
    found = top_eigenpairs(matrix, k=3, tol=1e-8, max_matvecs=budget)
    true = (matrix @ found.vectors - found.vectors * found.values).norm(dim=0)
    torch.testing.assert_close(found.residuals, true, rtol=1e-6, atol=1e-12)
    assert found.converged == (budget == 2000)
    assert found.matvecs <= budget


def test_small_residuals_alone_do_not_count_as_converged(diagonal):
    values = above_a_bulk(9, 5, 3)
    found = top_eigenpairs(diagonal(values), 1, max_matvecs=2, start=torch.eye(len(values))[1])
    assert found.residuals.item() < 1e-5
    assert not found.converged


def test_the_smallest_basis_finds_repeats_and_keeps_each_batchs_share(with_spectrum, monkeypatch):
    monkeypatch.setattr(_lanczos, "affordable_rows", lambda *_: 0)
    matrix = with_spectrum([1.1] * 4 + torch.linspace(0, 1, 100).tolist())
    noise = with_spectrum(torch.randn(104), seed=1)
    parts = [matrix + 3 * noise, matrix - noise]

    class Mean:
        shape, dtype, device, weights = matrix.shape, matrix.dtype, matrix.device, (0.25, 0.75)

        def batch_products(self, index, vectors):
            return parts[index] @ vectors

    found = top_eigenpairs(Mean(), k=3, tol=1e-4)
    assert found.converged
    assert found.matvecs > 5 * 14  # many times its 14 vectors
    assert found.values.tolist() == pytest.approx([1.1] * 3, rel=1e-5)
    expected = torch.stack([(found.vectors.T @ part @ found.vectors).diag() for part in parts])
    torch.testing.assert_close(found.batch_values, expected)


def test_more_random_vectors_than_the_basis_holds_are_no_trouble(diagonal, monkeypatch):
    monkeypatch.setattr(_lanczos, "affordable_rows", lambda *_: 0)
    false_alarms, is_spent = iter([True] * 20), _lanczos.Witness.is_spent
    monkeypatch.setattr(_lanczos.Witness, "is_spent", lambda *both: next(false_alarms, is_spent(*both)))
    found = top_eigenpairs(diagonal(above_a_bulk(9, 9, 3)), 2)
    assert found.converged
    assert found.values.tolist() == pytest.approx([9, 9], rel=1e-3)


def test_the_basis_has_3k_plus_5_vectors_at_100_million_dimensions(diagonal, monkeypatch):
    def allocate(operator, capacity, sign):
        raise MemoryError(f"{capacity} vectors")

    monkeypatch.setattr(_lanczos, "Krylov", allocate)
    with pytest.raises(MemoryError, match=r"^20 vectors"):
        top_eigenpairs(diagonal(torch.zeros(1).expand(10**8)), k=5)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_scale_of_the_operator_does_not_matter(diagonal, scale):
    found = top_eigenpairs(diagonal(scale * above_a_bulk(9, 9, 3)), 3)
    assert found.converged
    assert (found.values / scale).tolist() == pytest.approx([9, 9, 3], rel=1e-3)


@pytest.mark.parametrize("top", [[4, 2], [0, 0]])
def test_a_low_rank_operator_converges_on_its_zeros(with_spectrum, top):
    found = top_eigenpairs(with_spectrum([*top, *[0] * 200]).float(), k=5)
    assert found.converged
    assert found.values.tolist() == pytest.approx([*top, 0, 0, 0], abs=1e-5)


def test_guesses_in_the_null_space_or_in_plenty_are_no_trouble(with_spectrum):
    matrix = with_spectrum([4, 2, *[0] * 400]).float()
    again = bottom_eigenpairs(matrix, 3, start=bottom_eigenpairs(matrix, 3).vectors)
    assert again.converged
    assert again.values.tolist() == pytest.approx([0, 0, 0], abs=1e-5)
    found = top_eigenpairs(with_spectrum(0.9 ** torch.arange(400)), 1, start=torch.randn(400, 90))
    assert found.values.item() == pytest.approx(1, rel=1e-3)


def test_the_solver_leaves_the_global_generator_alone(with_spectrum):
    matrix, state = with_spectrum(range(20)), torch.get_rng_state()
    top_eigenpairs(matrix)
    assert torch.equal(torch.get_rng_state(), state)


def test_operators_that_have_no_answer_are_refused():
    with pytest.raises(InputError, match="from 1 to 3"):
        top_eigenpairs(torch.eye(3), k=4)
    with pytest.raises(InputError, match=r"start has shape \(2, 3\)"):
        top_eigenpairs(torch.eye(3), k=2, start=torch.ones(2, 3))
    with pytest.raises(InputError, match="start is not finite"):
        top_eigenpairs(torch.eye(3), k=2, start=torch.full((3,), torch.nan))
    with pytest.raises(MeasurementError, match="not symmetric"):
        top_eigenpairs(torch.randn(30, 30))
    with pytest.raises(MeasurementError, match="not finite"):
        top_eigenpairs(torch.full((9, 9), torch.nan))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_outliers_of_a_shifted_identity_are_not_missed(diagonal, dtype):
    operator = diagonal(torch.tensor([5.0, -2.0, *[1.0] * 300_000], dtype=dtype))
    for solve, expected in ((top_eigenpairs, 5), (bottom_eigenpairs, -2)):
        found = solve(operator, k=1)
        assert found.converged
        assert found.values.item() == pytest.approx(expected, rel=1e-4)
