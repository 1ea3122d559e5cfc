import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from equidyn import GaussNewton, GradientCovariance, Hessian, Objective, probes


class LiveBytes(TorchDispatchMode):
    """Follows the storage of every result, those that only autograd holds included."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    def now(self):
        self.sizes = {storage: size for storage, size in self.sizes.items() if not storage.expired()}
        return sum(self.sizes.values())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        for result in tree_leaves(results):
            if isinstance(result, torch.Tensor) and result.nbytes > 1000 and not func.is_view:
                self.sizes[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
                self.peak = max(self.peak, self.now())
        return results


def wide_objective(batches, **options):
    model = nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 2))
    return Objective(model, lambda m, x: m(x).square().mean(), list(torch.randn(batches, 64, 32)), **options)


def twice(matrix):
    def run(objective):
        operator = matrix(objective)
        with objective.measuring():
            for _ in range(2):
                operator @ torch.ones(operator.shape[0])

    return run


USERS = {
    "Hessian": twice(Hessian),
    "GaussNewton": twice(GaussNewton),
    "GradientCovariance": twice(GradientCovariance),
    "GradientNoise": probes.GradientNoise(),
    "NoiseSpectrum": probes.NoiseSpectrum(k=1),
    "HessianNoise": probes.HessianNoise(groups=3),
}


@pytest.mark.parametrize("name", USERS)
def test_more_batches_take_no_more_memory_than_the_cache(name):
    limit = 500_000 if name in ("Hessian", "GaussNewton", "HessianNoise") else 150_000

    def peak(batches, cache_bytes):
        objective = wide_objective(batches, cache_bytes=cache_bytes, check_derivatives=False)
        with LiveBytes() as live:
            USERS[name](objective)
        return live.peak

    uncached, weights = peak(6, 0), 4 * 8962
    assert uncached < peak(12, limit) <= uncached + limit + weights


def test_products_reuse_the_graphs_that_fit_and_give_the_same_bits():
    objective, vector, costs, products = wide_objective(4), torch.randn(8962), [], []
    for objective.cache_bytes in (0, 450_000, 2**30):
        with objective.measuring():
            Hessian(objective) @ vector
            before = objective.passes
            products.append(Hessian(objective) @ vector)
            costs.append(round((objective.passes - before) / 64))
    assert costs == [12, 10, 8]
    assert torch.equal(products[0], products[1])
    assert torch.equal(products[0], products[2])


def test_a_view_makes_room_for_its_own_graphs():
    objective = wide_objective(4, cache_bytes=450_000)
    last, vector = Hessian(objective.on_batches([3])), torch.ones(8962)
    with objective.measuring():
        Hessian(objective) @ vector
        before = objective.passes
        last @ vector, last @ vector
    assert objective.passes - before == pytest.approx(64 * (3 + 2))


def test_a_kept_graph_is_not_used_at_other_weights_or_in_another_mode():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Dropout(1.0))
    nn.init.ones_(model[0].weight)
    objective = Objective(model, lambda m, x: m(x).pow(4).mean(), [torch.ones(1, 1)], mode="eval")

    def curvature():
        return (Hessian(objective) @ torch.ones(1)).item()

    with objective.measuring():
        assert curvature() == 12
        with (hessian := Hessian(objective)).measuring(), objective.displaced(torch.ones(1)):
            assert (hessian @ torch.ones(1)).item() == 48
        assert curvature() == 12
        model[0].weight.data.fill_(3)
        assert curvature() == 108
        with objective.measuring("train"):
            assert curvature() == 0


class Conditioned(nn.Sequential):
    """The block reads an attribute that each batch sets."""

    reentrant = None

    def block(self, x):
        return (self[1](x) * self.condition).tanh()

    def forward(self, x):
        x, self.condition = self[0](x), x
        if self.reentrant is None:
            return self.block(x)
        return checkpoint(self.block, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("matrix", [Hessian, GaussNewton])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_not_recomputed_with_what_another_batch_left(matrix, reentrant):
    model = Conditioned(nn.Linear(2, 2), nn.Linear(2, 2)).double()
    objective = Objective(model, lambda m, x: m(x).square().mean(), list(torch.randn(3, 4, 2).double()))
    vector = torch.randn(12).double()
    expected = matrix(objective) @ vector
    model.reentrant = reentrant
    with objective.measuring():
        for _ in range(2):
            torch.testing.assert_close(matrix(objective) @ vector, expected)
