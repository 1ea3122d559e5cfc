import pytest
import torch
from torch import nn
from torch.autograd.functional import hessian, jacobian

from equidyn import GaussNewton, Hessian, InputError, MeasurementError, Objective


def dense_gauss_newton(outputs, criterion, point):
    slopes = jacobian(lambda w: outputs(w).flatten(), point)
    at = outputs(point)
    return slopes.T @ hessian(lambda z: criterion(z.view(at.shape)), at.flatten()) @ slopes


def test_products_match_the_dense_matrix_with_uneven_batches(mlp, examples, split, flat_loss):
    x, y = examples[0], torch.randint(2, (24,))
    outputs, point = flat_loss(mlp, lambda model, x: model(x), x)
    dense = dense_gauss_newton(outputs, lambda z: nn.functional.cross_entropy(z, y), point)
    objective = Objective(
        mlp, lambda m, b: nn.functional.cross_entropy(m(b[0]), b[1]), split((x, y), [17, 7])
    )
    torch.testing.assert_close(GaussNewton(objective) @ torch.eye(32), dense, rtol=0, atol=1e-13)
    by_batch = [GaussNewton(objective).batch_products(i, torch.eye(32)) for i in range(2)]
    torch.testing.assert_close((17 * by_batch[0] + 7 * by_batch[1]) / 24, dense)
    torch.testing.assert_close(GaussNewton(objective.restricted("2")) @ torch.eye(12), dense[20:, 20:])


def test_at_a_perfect_fit_it_is_the_hessian(mlp, mse, examples):
    objective = Objective(mlp, mse, [(examples[0], mlp(examples[0]))])
    torch.testing.assert_close(GaussNewton(objective) @ torch.eye(32), Hessian(objective) @ torch.eye(32))


def test_a_rollout_is_split_at_every_prediction(flat_loss):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()).double(), torch.randn(5, 2, dtype=torch.float64)

    def rollout(model, x):
        first = model(x)
        return torch.stack([first, model(first)])

    outputs, point = flat_loss(model, rollout, x)
    dense = dense_gauss_newton(outputs, lambda z: z.cosh().mean(), point)
    objective = Objective(model, lambda m, x: rollout(m, x).cosh().mean(), [x])
    torch.testing.assert_close(GaussNewton(objective) @ torch.eye(6), dense)


def test_the_split_can_be_at_an_inner_module_whose_output_is_changed_in_place(mlp, mse, examples, flat_loss):
    x, y = examples
    model = nn.Sequential(mlp, nn.ReLU(inplace=True))
    outputs, point = flat_loss(mlp, lambda model, x: model(x), x)
    dense = dense_gauss_newton(outputs, lambda z: (z.relu() - y).square().mean(), point)
    for where in (mlp, "0"):
        torch.testing.assert_close(
            GaussNewton(Objective(model, mse, [examples]), where) @ torch.eye(32), dense
        )


def test_a_split_that_would_give_zero_is_refused(mlp, mse, examples):
    x, y, vector = examples[0], torch.randint(2, (24,)), torch.ones(32)
    with pytest.raises(InputError, match="Pass outputs="):
        GaussNewton(Objective(mlp, lambda m, b: mse(m.forward, b), [examples])) @ vector
    with pytest.raises(InputError, match="Unknown module"):
        GaussNewton(Objective(mlp, mse, [examples]), "head")
    with pytest.raises(MeasurementError, match="linear in the output"):
        GaussNewton(Objective(mlp, lambda m, x: m(x).mean(), [x])) @ vector
    with pytest.warns(UserWarning, match="L1 loss"):
        GaussNewton(Objective(mlp, lambda m, x: m(x).abs().mean(), [x])) @ vector
    model = nn.Sequential(mlp, nn.LogSoftmax(1))
    with pytest.warns(UserWarning, match="log_softmax"):
        GaussNewton(Objective(model, lambda m, b: nn.functional.nll_loss(m(b[0]), b[1]), [(x, y)])) @ vector
