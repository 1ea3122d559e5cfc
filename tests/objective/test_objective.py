import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from equidyn import Hessian, InputError, MeasurementError, Objective


@pytest.mark.parametrize("sizes", [24, 1, [20, 3, 1]])
def test_loss_and_gradient_are_means_over_examples(mlp, mse, examples, split, flat_loss, sizes):
    loss, point = flat_loss(mlp, mse, examples)
    objective = Objective(mlp, mse, split(examples, sizes))
    assert objective.loss() == pytest.approx(loss(point).item(), rel=1e-12)
    torch.testing.assert_close(objective.loss_and_gradient()[1], torch.func.grad(loss)(point))


def test_class_weights_give_one_objective_however_they_are_batched(mlp, split):
    weights = torch.tensor([1.0, 9.0], dtype=torch.float64)
    examples = torch.randn(4, 3, dtype=torch.float64), torch.tensor([0, 0, 0, 1])

    def loss_fn(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1], weight=weights)

    halves = Objective(mlp, loss_fn, split(examples, 2), weight_fn=lambda batch: weights[batch[1]].sum())
    assert halves.loss() == pytest.approx(loss_fn(mlp, examples).item(), rel=1e-12)


def test_dict_batches_and_in_place_losses_work(mlp, mse, examples, split):
    def loss_fn(model, batch):
        return (model(batch.pop("x")) - batch["y"].mul_(2)).square().mean()

    objective = Objective(mlp, loss_fn, [{"x": x, "y": y / 2} for x, y in split(examples, [20, 4])])
    assert objective.loss() == objective.loss() == pytest.approx(mse(mlp, examples).item())


def test_reading_a_loader_moves_no_generator(mlp, mse, examples):
    own = torch.Generator()
    before = torch.get_rng_state(), own.get_state()
    for generator in (None, own):
        Objective(mlp, mse, DataLoader(TensorDataset(*examples), 5, shuffle=True, generator=generator))
    assert torch.equal(torch.get_rng_state(), before[0])
    assert torch.equal(own.get_state(), before[1])


def test_a_displacement_is_undone_to_the_bit(mlp, mse, examples):
    objective = Objective(mlp.float(), mse, [tuple(part.float() for part in examples)])
    point, loss = objective.point(), objective.loss()
    with objective.measuring():
        with objective.displaced(torch.randn_like(point)):
            assert objective.loss() != loss
        assert torch.equal(objective.point(), point)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_it_works_where_gradients_are_off(mlp, mse, examples, context):
    vector = torch.randn(32, dtype=torch.float64)
    expected = Hessian(Objective(mlp, mse, [examples])) @ vector
    with context():
        batch = tuple(part + 0 for part in examples)
        assert torch.equal(Hessian(Objective(mlp, mse, [batch])) @ (vector + 0), expected)


def test_what_cannot_be_measured_is_refused_with_the_fix(mlp, mse, examples):
    with pytest.raises(InputError, match="empty"):
        Objective(mlp, mse, iter([]))
    with pytest.raises(InputError, match=r"pass \[batch\]"):
        Objective(mlp, mse, examples[0])
    with pytest.raises(InputError, match="Pass sizes="):
        Objective(mlp, mse, [(torch.zeros(7, 4), torch.zeros(4))])
    with pytest.raises(InputError, match="mean loss"):
        Objective(mlp, lambda model, batch: model(batch[0]), [examples]).loss()
    with pytest.raises(MeasurementError, match="is inf"):
        Objective(mlp, lambda model, batch: mse(model, batch) / 0, [examples]).loss()
    calls = itertools.count()
    with pytest.raises(MeasurementError, match="Two passes"):
        Objective(mlp, lambda model, batch: mse(model, batch) + next(calls), [examples]).loss()


def test_one_batch_without_its_list_is_refused(mlp, mse, examples):
    with pytest.raises(InputError, match=r"pass \[batch\]"):
        Objective(mlp, mse, examples)


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(2)])
def test_a_population_is_refused_where_examples_have_no_fixed_loss(mlp, mse, examples, layer):
    model = mlp.append(layer.double())
    assert Objective(model, mse, [examples], population=48, mode="eval").sampled_fraction == 0.5
    with pytest.raises(InputError, match="Leave population out"):
        Objective(model, mse, [examples], population=48)


def test_batch_hessian_products_take_rows_of_any_precision(mlp, mse, examples, flat_loss):
    dense = torch.autograd.functional.hessian(*flat_loss(mlp, mse, examples))
    products = Objective(mlp, mse, [examples]).batch_hessian_products(0, torch.eye(32)[:3])
    torch.testing.assert_close(products, dense[:3])
