import pytest
import torch
from torch import nn

from equidyn import Hessian, InputError, Objective


@pytest.mark.parametrize(
    ("patterns", "kept"),
    [("0", range(20)), (["*.bias"], [*range(15, 20), 30, 31]), (["2", "0.bias"], range(15, 32))],
)
def test_a_restricted_view_has_a_block_of_the_hessian(mlp, mse, examples, flat_loss, patterns, kept):
    loss, point = flat_loss(mlp, mse, examples)
    view, kept = Objective(mlp, mse, [examples]).restricted(patterns), list(kept)
    torch.testing.assert_close(view.loss_and_gradient()[1], torch.func.grad(loss)(point)[kept])
    dense = torch.autograd.functional.hessian(loss, point)
    torch.testing.assert_close(Hessian(view) @ torch.eye(len(kept)), dense[kept][:, kept])


def test_layers_tile_the_flat_vector_and_a_tied_weight_answers_to_both_names():
    model = nn.ModuleDict({"a": nn.Linear(2, 2), "a1": nn.Linear(2, 2), "b": nn.MultiheadAttention(2, 1)})
    model.a1.weight = model.a.weight
    model.scale = nn.Parameter(torch.ones(1))
    objective = Objective(model, None, [torch.ones(1)])
    ends = {"scale": (0, 1), "a": (1, 7), "a1": (7, 9), "b": (9, 27), "b.out_proj": (27, 33)}
    assert objective.layers == {name: slice(*pair) for name, pair in ends.items()}
    for name, place in objective.layers.items():
        assert torch.equal(objective.layer(name).point(), objective.point()[place])
    assert [len(objective.restricted(name).point()) for name in ("a", "a1", "b")] == [6, 6, 24]
    with pytest.raises(InputError, match="Did you mean 'scale'"):
        objective.restricted("scael")


def test_a_view_of_batches_keeps_their_dropout_masks(mlp, mse, examples, split):
    objective = Objective(mlp.append(nn.Dropout(0.5)), mse, split(examples, [12, 8, 4]))
    losses, view = objective.batch_losses(), objective.on_batches([2, 1])
    assert view.loss() == pytest.approx((losses[2] + 2 * losses[1]) / 3, rel=1e-12)
    assert (view.sizes, view.on_batches([0]).loss()) == ([4, 8], losses[2])
    for indices in ([], [0, 0], [3]):
        with pytest.raises(InputError, match="ind"):
            objective.on_batches(indices)


def test_passes_count_the_work_of_an_objective_and_its_views(mlp, mse, examples, split):
    objective = Objective(mlp, mse, split(examples, [18, 6]))
    objective.loss()
    assert objective.passes == 8
    objective.on_batches([1]).restricted("0").loss_and_gradient()
    objective.count(2)
    assert objective.passes == 16
    with objective.measuring():
        for _ in range(2):
            Hessian(objective) @ torch.ones(32, 3)
    assert objective.passes == 16 + 24 * (1 + 2 * 6)


def test_a_substituted_view_has_its_own_loss_parameters_and_graphs(mlp, mse, examples):
    objective, scale = Objective(mlp, mse, [examples]), nn.Parameter(torch.ones(1, dtype=torch.float64))
    doubled = objective.substituted(lambda model, batch: 2 * mse(model, batch))
    scaled = objective.substituted(lambda model, batch: scale**3 * mse(model, batch), {"outer.scale": scale})
    loss, vector = objective.loss(), torch.ones(32)
    with objective.measuring():
        torch.testing.assert_close(Hessian(doubled) @ vector, 2 * (Hessian(objective) @ vector))
        assert (Hessian(scaled) @ torch.ones(1)).item() == pytest.approx(6 * loss)
        with scaled.displaced(torch.ones(1)):
            assert (Hessian(scaled) @ torch.ones(1)).item() == pytest.approx(12 * loss)
    assert scaled.layers == {"outer": slice(0, 1)}
