import io
import statistics

import pytest
import torch

from equidyn import InputError, Objective, probes
from equidyn.probes.uncertainty import degrees_of_freedom, student_quantile


def test_both_ends_match_the_dense_hessian(mlp, mse, examples, split, flat_loss):
    dense = torch.linalg.eigvalsh(torch.autograd.functional.hessian(*flat_loss(mlp, mse, examples)))
    metrics = probes.HessianSpectrum(k=3, tol=1e-8, bottom=True)(Objective(mlp, mse, split(examples, 5)))
    assert [metrics[f"hessian/eig_{i}"] for i in (3, 2, 1)] == pytest.approx(dense[-3:].tolist(), rel=1e-9)
    assert metrics["hessian/eig_min"] == pytest.approx(dense[0].item(), rel=1e-9)
    assert metrics["hessian/converged"] == metrics["hessian/eig_min_converged"] == 1


def test_a_solve_that_ran_out_of_products_is_marked(mlp, mse, examples):
    metrics = probes.HessianSpectrum(k=2, max_matvecs=2)(Objective(mlp, mse, [examples]))
    assert metrics["hessian/converged"] == 0
    assert metrics["hessian/eig_1_residual"] > 0.01 * abs(metrics["hessian/eig_1"])
    assert metrics["hessian/eig_1_stderr"] is None


def test_the_standard_error_is_the_spread_over_measuring_sets():
    model, scales = torch.nn.Linear(2, 1, bias=False), torch.tensor([3.0, 1.0])
    draws = [
        probes.HessianSpectrum(k=1)(
            Objective(
                model, lambda m, x: m(x).square().mean(), (torch.randn(60, 2) * scales).split([5, 10, 15, 30])
            )
        )
        for _ in range(150)
    ]
    claimed = statistics.fmean(draw["hessian/eig_1_stderr"] ** 2 for draw in draws) ** 0.5
    claimed /= student_quantile(degrees_of_freedom([size / 60 for size in (5, 10, 15, 30)])) / 2
    assert claimed == pytest.approx(18 * (2 / 60) ** 0.5, rel=0.12)  # the top eigenvalue is 2 mean(x^2)


@pytest.fixture
def dense(mlp, mse, flat_loss):
    return lambda batch: torch.autograd.functional.hessian(*flat_loss(mlp, mse, batch))


def top(metrics, area, k):
    return [metrics[f"{area}/eig_{i + 1}"] for i in range(k)]


def largest(matrix, k):
    return pytest.approx(torch.linalg.eigvalsh(matrix).flip(0)[:k].tolist(), rel=1e-7)


def test_the_error_over_data_and_the_gradients_share_match_dense_vectors(
    mlp, mse, examples, split, dense, flat_loss
):
    batches = split(examples, 6)
    metrics = probes.HessianSpectrum(k=2, tol=1e-9, gradient_share=True)(Objective(mlp, mse, batches))
    vectors = torch.linalg.eigh(dense(examples)).eigenvectors[:, -2:]
    along = torch.stack([vectors[:, 0] @ dense(batch) @ vectors[:, 0] for batch in batches])
    assert metrics["hessian/eig_2_stderr"] == pytest.approx(along.std().item() / 2 * student_quantile(3) / 2)
    gradient = torch.autograd.functional.jacobian(*flat_loss(mlp, mse, examples))
    share = (gradient @ vectors).square().sum() / gradient.square().sum()
    assert metrics["hessian/gradient_share"] == pytest.approx(share.item())


def test_a_zero_gradient_has_no_share():
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    objective = Objective(model, lambda m, x: m(x).square().mean(), [torch.randn(5, 2)])
    assert probes.HessianSpectrum(k=1, gradient_share=True)(objective)["hessian/gradient_share"] is None


def test_layers_and_subsets_are_diagonal_blocks_under_their_own_names(mlp, mse, examples, dense):
    objective, matrix = Objective(mlp, mse, [examples]), dense(examples)
    metrics = probes.HessianSpectrum(k=1, tol=1e-8, layers=True, layer_k=2)(objective)
    assert top(metrics, "hessian/0", 2) == largest(matrix[:20, :20], 2)
    assert top(metrics, "hessian/2", 2) == largest(matrix[20:, 20:], 2)
    metrics, biases = (
        probes.HessianSpectrum(k=2, tol=1e-8, parameters="*.bias")(objective),
        [*range(15, 20), 30, 31],
    )
    assert top(metrics, "hessian_of_bias", 2) == largest(matrix[biases][:, biases], 2)
    assert {name.split("/")[0] for name in metrics} == {"hessian_of_bias"}


def test_gauss_newton_and_finite_differences_match_dense_matrices(mlp, mse, examples, dense, flat_loss):
    objective = Objective(mlp, mse, [examples])
    jacobian = torch.autograd.functional.jacobian(*flat_loss(mlp, lambda m, b: m(b[0]).flatten(), examples))
    metrics = probes.HessianSpectrum(k=3, tol=1e-8, matrix="gauss_newton")(objective)
    assert top(metrics, "gauss_newton", 3) == largest(2 * jacobian.T @ jacobian / len(jacobian), 3)
    metrics = probes.HessianSpectrum(k=2, tol=1e-5, finite_difference=True)(objective)
    assert top(metrics, "hessian", 2) == largest(dense(examples), 2)
    assert metrics["hessian/converged"] == 1


def test_a_saved_warm_start_repeats_the_run_and_does_not_mislead_on_another_model(mse):
    def objective(width):
        layers = torch.nn.Linear(8, width), torch.nn.Tanh(), torch.nn.Linear(width, 3)
        return Objective(torch.nn.Sequential(*layers), mse, [(torch.randn(40, 8), torch.randn(40, 3))])

    first, probe, resumed, file = (
        objective(30),
        probes.HessianSpectrum(),
        probes.HessianSpectrum(),
        io.BytesIO(),
    )
    cold = probe(first)
    torch.save(probe.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    warm = probe(first)
    assert resumed(first) == warm
    assert warm["hessian/matvecs"] < cold["hessian/matvecs"]
    for other in (objective(30), objective(5)):
        fresh = probes.HessianSpectrum(tol=1e-4)(other)
        assert top(probe(other), "hessian", 5) == pytest.approx(top(fresh, "hessian", 5), rel=1e-3)


def test_each_batch_has_the_spectrum_of_its_own_dense_hessian(mlp, mse, examples, split, dense):
    batches = split(examples, 8)
    metrics = probes.BatchSpectra(k=2, tol=1e-8)(Objective(mlp, mse, batches))
    for b, batch in enumerate(batches):
        assert [metrics[f"hessian_batches/eig_{i}_{b}"] for i in (1, 2)] == largest(dense(batch), 2)
    tops = torch.stack([torch.linalg.eigvalsh(dense(batch))[-1] for batch in batches])
    assert metrics["hessian_batches/eig_1_mean"] == pytest.approx(tops.mean().item())
    assert metrics["hessian_batches/eig_1_std"] == pytest.approx(tops.std().item())
    assert metrics["hessian_batches/converged"] == 1


def test_a_short_batch_stays_out_of_the_batches_spectra():
    model, batches = torch.nn.Linear(1, 1, bias=False), [torch.ones(4, 1), torch.full((4, 1), 2.0)]
    objective = Objective(model, lambda m, x: m(x).square().mean(), [*batches, torch.full((1, 1), 9.0)])
    metrics = probes.BatchSpectra(k=1)(objective)
    assert metrics["hessian_batches/eig_1_mean"] == pytest.approx((2 + 8) / 2)  # each is 2 mean(x^2)
    assert metrics["hessian_batches/batch_size"] == 4
    assert "hessian_batches/eig_1_2" not in metrics


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"matrix": "gauss-newton"}, "Did you mean 'gauss_newton'"),
        ({"outputs": "2"}, "has no outputs"),
        ({"matrix": "gauss_newton", "finite_difference": True}, "only the Hessian"),
        ({"parameters": []}, "names or globs"),
        ({"name": "a/b"}, "Use letters"),
        ({"k": 33}, "dimension 32"),
    ],
)
def test_bad_settings_are_refused(mlp, mse, examples, settings, message):
    with pytest.raises(InputError, match=message):
        probes.HessianSpectrum(**settings)(Objective(mlp, mse, [examples]))
