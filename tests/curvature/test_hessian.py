import pytest
import torch
from torch import nn

from equidyn import Hessian, InputError, MeasurementError, Objective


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


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**2

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


class NumpySquare(Square):
    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(2 * ctx.saved_tensors[0].detach().numpy() * gradient.detach().numpy())


@pytest.mark.parametrize(
    ("loss", "message", "curvature"),
    [
        (lambda w: Square.apply(w) ** 2 + w**2, "once_differentiable", 14),
        (lambda w: Square.apply(w) + w**2, "once_differentiable", 4),
        (lambda w: NumpySquare.apply(w) ** 2 + w**2, "NumpySquareBackward computes outside autograd", 14),
        (lambda w: torch.pdist(torch.cat([w, -w])) ** 3, "no second derivative", 48),
    ],
)
def test_finite_differences_serve_where_autograd_is_refused(loss, message, curvature):
    model = nn.ParameterList([torch.ones(1, 1, dtype=torch.float64)])
    objective = Objective(model, lambda model, _: loss(model[0]).sum(), [torch.ones(1)])
    with pytest.raises(MeasurementError, match=f"{message}.*finite_difference=True"):
        Hessian(objective) @ torch.ones(1)
    assert (Hessian(objective, finite_difference=True) @ torch.ones(1)).item() == pytest.approx(curvature)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-3)])
def test_finite_differences_match_the_dense_hessian(mlp, mse, examples, split, flat_loss, dtype, tolerance):
    dense = torch.autograd.functional.hessian(*flat_loss(mlp, mse, examples))
    batches = split([part.to(dtype) for part in examples], [17, 7])
    hessian = Hessian(Objective(mlp.to(dtype), mse, batches), finite_difference=True)
    vectors = torch.randn(32, 3, dtype=torch.float64) * torch.tensor([1e-6, 0, 1e6])
    for products in (
        hessian @ vectors,
        sum(w * hessian.batch_products(i, vectors) for i, w in enumerate(hessian.weights)),
    ):
        assert ((products - dense @ vectors).norm(dim=0) <= tolerance * (dense @ vectors).norm(dim=0)).all()


def test_intercept_gives_a_sampler_its_curvature():
    model = nn.ParameterList([torch.rand(1, 1, 3, 3, 3).double(), torch.rand(1, 2, 1, 1, 3).double()])

    def loss_fn(model, _):
        return nn.functional.grid_sample(*model, padding_mode="border", align_corners=True).square().sum()

    ours, torchs = (Objective(model, loss_fn, [torch.ones(1)], intercept=flag) for flag in (True, False))
    vector = torch.randn(33)
    torch.testing.assert_close(Hessian(ours) @ vector, Hessian(torchs, finite_difference=True) @ vector)
    with ours.measuring():
        assert "GridSampler" not in nn.functional.grid_sample(*model, align_corners=True).grad_fn.name()


def test_sparse_gradients_have_their_curvature():
    tables = [nn.Embedding(3, 2, sparse=sparse, _weight=torch.ones(3, 2)) for sparse in (True, False)]
    objectives = [
        Objective(t, lambda m, ids: m(ids).pow(3).mean(), [torch.tensor([0, 2, 2])]) for t in tables
    ]
    torch.testing.assert_close(*(Hessian(objective) @ torch.eye(6) for objective in objectives))
