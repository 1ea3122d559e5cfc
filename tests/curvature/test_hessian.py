import pytest
import torch
from torch import nn

from equidyn import Hessian, InputError, Objective


def test_products_match_the_dense_hessian_with_uneven_batches(mlp, mse, examples, split, flat_loss):
    dense = torch.autograd.functional.hessian(*flat_loss(mlp, mse, examples))
    hessian = Hessian(Objective(mlp, mse, split(examples, [17, 6, 1])))
    vector = torch.randn(32, dtype=torch.float64)
    torch.testing.assert_close(hessian @ vector, dense @ vector, rtol=0, atol=1e-13)
    torch.testing.assert_close(hessian @ torch.eye(32), dense, rtol=0, atol=1e-13)


def test_frozen_parameters_are_left_out_and_unused_ones_are_flat(mlp, mse, examples, flat_loss):
    mlp[0].bias.requires_grad_(False)
    mlp.unused = nn.Parameter(torch.ones(2, dtype=torch.float64))
    dense = torch.autograd.functional.hessian(*flat_loss(mlp, mse, examples))
    torch.testing.assert_close(Hessian(Objective(mlp, mse, [examples])) @ torch.eye(29), dense)


def test_it_follows_the_weights_as_they_change():
    model = nn.Linear(1, 1, bias=False)
    hessian = Hessian(Objective(model, lambda m, x: m(x).pow(4).mean(), [torch.ones(1, 1)]))
    for weight in (1.0, 2.0):
        nn.init.constant_(model.weight, weight)
        assert (hessian @ torch.ones(1)).item() == 12 * weight**2


def test_a_linear_loss_has_no_curvature():
    hessian = Hessian(Objective(nn.Linear(2, 1), lambda m, x: m(x).mean(), [torch.randn(4, 2)]))
    assert (hessian @ torch.ones(3)).tolist() == [0, 0, 0]


def test_a_vector_of_the_wrong_length_is_refused(mlp, mse, examples):
    with pytest.raises(InputError, match=r"Expected \(32,\)"):
        Hessian(Objective(mlp, mse, [examples])) @ torch.ones(31)
