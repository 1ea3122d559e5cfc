"""The measuring set stays fixed, and its examples are counted, whatever a batch is."""

from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from equidyn import InputError, Objective, probes


@dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor


class Delegating:
    """copy.copy and pickle recurse without end on this common class."""

    def __init__(self, x):
        self.fields = {"x": x}

    def __getattr__(self, name):
        return self.fields[name] if name in self.fields else object.__getattribute__(self, name)


class Attributes(dict):
    x = property(lambda self: self["x"])


def cyclic(x):
    batch = SimpleNamespace(x=x)
    batch.itself = batch
    return batch


KINDS = {
    "frozen dataclass with slots": (Frozen, lambda batch: batch.x),
    "delegating": (Delegating, lambda batch: batch.x),
    "dict subclass": (lambda x: Attributes(x=x), lambda batch: batch.x),
    "UserDict": (lambda x: UserDict(x=x), lambda batch: batch["x"]),
    "cyclic": (cyclic, lambda batch: batch.itself.x),
    "nested": (lambda x: OrderedDict(a=namedtuple("Pair", "b c")(Frozen(x), "text")), lambda b: b["a"].b.x),
    "array": (lambda x: SimpleNamespace(x=x, y=x.numpy().copy()), lambda batch: torch.from_numpy(batch.y)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_pass_that_changes_its_batch_changes_neither_the_set_nor_the_users_batch(kind):
    (make, read), model, x = KINDS[kind], nn.Linear(2, 1), torch.randn(5, 2)
    batch = make(x.clone())
    objective = Objective(model, lambda model, batch: model(read(batch).mul_(2)).square().mean(), [batch])
    assert objective.loss() == objective.loss() == model(2 * x).square().mean().item()
    assert torch.equal(read(batch), x)
    assert objective.sizes == [5]


def test_what_a_batch_only_points_to_is_shared():
    model, marker = nn.Linear(2, 1), object()

    def loss_fn(_, batch):
        assert batch.marker is marker
        return batch.model(batch.x).mean()

    batch = SimpleNamespace(x=torch.ones(3, 2), model=model, marker=marker)
    assert Objective(model, loss_fn, [batch]).loss_and_gradient()[1].tolist() == [1, 1, 1]


def test_batches_of_torch_geometric_stay_fixed_and_count_graphs():
    data = pytest.importorskip("torch_geometric.data")

    def graph(nodes):
        own = data.HeteroData()
        own["atom"].x = torch.randn(nodes, 2)
        return own

    def loss_fn(model, batch):
        batch["atom"].x = model(batch["atom"].x)
        return batch["atom"].x.square().mean()

    batches = [data.Batch.from_data_list([graph(n) for n in sizes]) for sizes in ([3, 4], [2, 2, 5])]
    objective = Objective(nn.Linear(2, 2), loss_fn, batches)
    assert (
        objective.batch_losses() == objective.batch_losses() == [loss_fn(objective.model, b) for b in batches]
    )
    assert objective.sizes == [2, 3]
    plain = data.Batch.from_data_list([data.Data(x=torch.ones(4, 2))] * 3)
    for batch in (plain, (plain, torch.ones(3)), plain.to_dict()):
        assert Objective(objective.model, loss_fn, [batch]).sizes == [3]


GRAPH = torch.tensor([0, 0, 0, 1, 1, 2])


@pytest.mark.parametrize(
    "make", [lambda x: (x, x + 1, GRAPH), lambda x: SimpleNamespace(x=x, graph_id=GRAPH.int())]
)
def test_rows_that_may_be_nodes_are_not_counted_as_examples(make):
    batches = [make(torch.randn(6, 2)) for _ in range(3)]
    objective = Objective(nn.Linear(2, 1), lambda model, _: model.weight.square().sum(), batches)
    with pytest.raises(InputError, match=r"nodes of graphs. Pass sizes"):
        probes.GradientNoise()(objective)


def test_sorted_labels_are_not_taken_for_graphs():
    assert Objective(nn.Linear(2, 1), None, [(torch.randn(6, 2), GRAPH)] * 2).sizes == [6, 6]
