import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy

from equidyn import Hessian, Objective, probes
from equidyn.config.compose import resolve_config
from equidyn.training._probes import plan_probes
from equidyn.training._tasks import build_task


@given(st.lists(st.integers(1, 4), min_size=2, max_size=5))
def test_merged_batches_have_the_loss_and_derivatives_of_all_examples(flat_loss, sizes):
    torch.manual_seed(0)
    model, classes = nn.Linear(2, 3).double(), torch.tensor([1.0, 9.0, 3.0], dtype=torch.float64)
    x, y = torch.randn(sum(sizes), 2, dtype=torch.float64), torch.randint(3, (sum(sizes),))

    def loss_fn(model, batch):
        return cross_entropy(model(batch["x"]), batch["y"], classes)

    batches = [{"x": a, "y": b} for a, b in zip(x.split(sizes), y.split(sizes), strict=True)]
    objective = Objective(
        model, loss_fn, batches, weight_fn=lambda b: classes[b["y"]].sum(), merge_batches=True
    )
    loss, point = flat_loss(model, loss_fn, {"x": x, "y": y})
    with objective.measuring():
        merged = objective.merged()
        assert (merged.sizes, objective.passes) == ([sum(sizes)], 0)
        assert merged.loss() == pytest.approx(loss(point).item())
        for view in (objective, merged):  # in one block, where they share a cache
            torch.testing.assert_close(
                Hessian(view) @ point, torch.autograd.functional.hvp(loss, point, point)[1]
            )


def test_probes_give_the_same_values_and_errors_in_fewer_calls(mlp, mse, examples, split):
    def measure(merge_batches):
        calls = []
        objective = Objective(
            mlp, lambda m, b: calls.append(1) or mse(m, b), split(examples, 6), merge_batches=merge_batches
        )
        found = probes.Sharpness(directions=2, ascent_steps=4)(objective) | probes.LossLandscape(points=5)(
            objective
        )
        return found | {"passes": objective.passes}, len(calls)

    (plain, many), (merged, few) = measure(False), measure(True)
    assert merged == pytest.approx(plain, rel=1e-10) and few < many / 2


def contrastive(model, x):
    return cross_entropy(model(x) @ model(x).T, torch.arange(len(x)))


@pytest.mark.parametrize(
    ("layer", "loss_fn", "settings"),
    [
        (nn.Identity(), None, {"merge_batches": False}),
        (nn.Dropout(1e-9), None, {}),  # too rare to change the loss
        (nn.BatchNorm1d(3), None, {}),
        (nn.Identity(), contrastive, {}),
        (nn.Identity(), lambda model, x: model(x).square().mean().sqrt(), {}),
        (nn.Identity(), None, {"cache_bytes": 0}),
    ],
)
def test_batches_stay_apart_where_joining_would_change_a_value_or_take_memory(layer, loss_fn, settings):
    model, batches = nn.Sequential(nn.Linear(2, 3), layer), torch.randn(3, 4, 2).unbind()
    loss_fn = loss_fn or (lambda model, x: model(x).square().mean())
    objective = Objective(model, loss_fn, batches, **{"merge_batches": True, **settings})
    assert objective.merged() is objective


def test_dropout_that_is_switched_on_later_keeps_the_batches_apart():
    model = nn.Sequential(nn.Linear(2, 3), nn.Dropout().eval())
    objective = Objective(model, lambda m, x: m(x).mean(), torch.randn(3, 4, 2).unbind(), merge_batches=True)
    assert objective.merged().sizes == [12]
    model.train()
    assert objective.merged() is objective


def test_only_neighbours_of_one_shape_are_joined_and_only_while_the_graph_is_small():
    def sizes(*lengths, **settings):
        batches = [torch.randn(2, length, 1) for length in lengths]
        return (
            Objective(nn.Linear(1, 1), lambda m, x: m(x).mean(), batches, merge_batches=True, **settings)
            .merged()
            .sizes
        )

    assert sizes(3, 3, 5, 5, 5, 3) == [4, 6, 2]
    assert sizes(*[10_000] * 5, cache_bytes=200_000) == [4, 4, 2]  # a batch's graph holds its 80,000 bytes


def test_a_run_merges_only_the_batches_that_it_has_cut_for_a_network_of_its_own(network, own_code):
    def merges(*overrides):
        config = resolve_config([f"callbacks.sharpness.{key}" for key in overrides if "model" not in key])
        config["model"] |= {"_target_": f"{own_code}.Net"} if "own model" in overrides else {}
        plans = plan_probes(config["callbacks"], build_task(small, config))
        return [plan.name for plan in plans if plan.merge_batches]

    small = network("model.width=4", "model.depth=2")
    assert merges() == merges("every_n_steps=5", "merge_batches=true") == ["sharpness"]
    assert merges("batch_size=2") == merges("merge_batches=false") == merges("own model") == []
