"""Derivatives are those of the loss, or are refused. The oracle is differences of the loss alone."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from equidyn import Hessian, MeasurementError, Objective, probes

pytestmark = pytest.mark.filterwarnings("error:The check of autograd", "ignore:.*weight_norm")


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class ForgetfulExp(torch.autograd.Function):
    """Its backward uses a tensor that has no graph, so the second derivative lacks a term."""

    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.exp()
        return x.exp()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope


class DetachedInEvalMode(nn.Module):
    def forward(self, x):
        return x * (x if self.training else x.detach())


def around(middle):
    return nn.Sequential(nn.Linear(3, 4), middle, nn.Tanh(), nn.Linear(4, 3))


@pytest.fixture
def batch():
    return torch.randn(6, 3), torch.randn(6, 3)


def force_loss(model, batch):
    positions = batch[0].requires_grad_()
    (slope,) = torch.autograd.grad(model(positions).square().sum(), positions, create_graph=True)
    return (slope + batch[1]).square().mean()


def assert_curvature_is_right(model, loss_fn, batch):
    model, batch = model.double(), tuple(part.double() for part in batch)
    state = copy.deepcopy(model.state_dict())
    point = nn.utils.parameters_to_vector(model.parameters()).detach()
    u, v = nn.functional.normalize(torch.randn(2, len(point), dtype=torch.float64), dim=1)
    product = Hessian(Objective(model, loss_fn, [batch])) @ v
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)

    def loss(a, b):
        model.load_state_dict(state)
        nn.utils.vector_to_parameters(point + 1e-4 * (a * u + b * v), model.parameters())
        return loss_fn(model, [part.clone() for part in batch]).item()

    expected = (loss(1, 1) - loss(1, -1) - loss(-1, 1) + loss(-1, -1)) / 4e-8
    assert (u @ product).item() == pytest.approx(expected, abs=1e-5 * product.norm().item())


@pytest.mark.parametrize(
    "reparametrise",
    [
        nn.utils.weight_norm,
        lambda layer: parametrizations.weight_norm(layer, dim=1),
        nn.utils.spectral_norm,
        parametrizations.spectral_norm,
    ],
)
def test_reparametrised_layers_have_the_curvature_of_their_loss(reparametrise, mse, batch):
    shared = reparametrise(nn.Linear(4, 4))
    assert_curvature_is_right(around(nn.Sequential(shared, nn.Tanh(), shared)), mse, batch)


@pytest.mark.parametrize(
    "layer",
    [
        nn.LayerNorm(4),
        nn.BatchNorm1d(4),
        nn.GroupNorm(1, 4),
        nn.Sequential(nn.Unflatten(1, (1, 4)), nn.InstanceNorm1d(1, affine=True), nn.Flatten()),
        nn.Hardsigmoid(),
        Apply(lambda x: torch.cdist(x, x)[:, :4]),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_loss_on_forces_has_the_right_third_derivatives(layer, batch):
    assert_curvature_is_right(around(layer), force_loss, batch)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + (x.round() - x).detach(),
        lambda x: x / x.std().detach(),
        lambda x: x + 1e-3 * x.detach().square(),
        lambda x: x + torch.no_grad()(torch.sin)(x),
    ],
    ids=["straight-through", "detached scale", "a thousandth", "no_grad branch"],
)
@pytest.mark.parametrize("probe", [probes.GradientNoise(), probes.Sharpness(), probes.HessianTrace()])
def test_a_dropped_gradient_is_refused_and_its_layer_named(function, probe, mse, batch):
    with pytest.raises(MeasurementError, match=r"gradient is not that of the loss.*layer '1' \(Apply\)"):
        probe(Objective(around(Apply(function)), mse, [batch] * 3))


def test_a_dropped_second_derivative_leaves_the_gradient_and_finite_differences(mse, batch):
    model = around(Apply(ForgetfulExp.apply))
    objective, vector = Objective(model, mse, [batch]), torch.randn(31)
    with pytest.raises(MeasurementError, match=r"second derivative.*layer '1'.*finite_difference=True"):
        Hessian(objective) @ vector
    product = Hessian(objective, finite_difference=True) @ vector
    model[1].function = torch.exp
    torch.testing.assert_close(
        product, Hessian(objective) @ vector, rtol=0, atol=1e-3 * product.norm().item()
    )


def test_a_fault_behind_a_last_layer_of_zeros_is_found(mse, batch):
    model = around(Apply(lambda x: x * x.detach()))
    nn.init.zeros_(model[-1].weight)
    with pytest.raises(MeasurementError, match="layer '1'"):
        Objective(model, mse, [batch]).loss_and_gradient()


def test_a_fault_in_the_loss_is_placed_there(batch):
    def loss_fn(model, batch):
        return (model(batch[0]) - model(batch[1]).detach()).square().mean()

    with pytest.raises(MeasurementError, match=r"in loss_fn.*'3\.bias'.*check_derivatives=False"):
        Objective(around(nn.Identity()), loss_fn, [batch]).loss_and_gradient()
    model = around(nn.Identity())
    gradient = Objective(model, loss_fn, [batch], check_derivatives=False).loss_and_gradient()[1]
    expected = torch.autograd.grad(loss_fn(model, batch), list(model.parameters()))
    torch.testing.assert_close(gradient, torch.cat([part.flatten() for part in expected]))


def test_each_mode_and_each_view_has_its_own_verdict(mse, batch):
    objective = Objective(around(DetachedInEvalMode()), mse, [batch])
    objective.loss_and_gradient()
    with objective.measuring("eval"):
        objective.restricted("3").loss_and_gradient()
        with pytest.raises(MeasurementError, match="DetachedInEvalMode"):
            objective.loss_and_gradient()


def test_the_check_runs_once_and_again_when_the_graph_changes(mse, batch):
    wide_passes, model = [], around(Apply(lambda x: x * x))
    model.register_forward_hook(lambda _, __, output: wide_passes.append(output.dtype == torch.float64))
    objective, unchecked = (Objective(model, mse, [batch] * 2, check_derivatives=on) for on in (True, False))
    for _ in range(3):
        assert torch.equal(objective.loss_and_gradient()[1], unchecked.loss_and_gradient()[1])
    assert sum(wide_passes) == 3
    assert objective.passes == pytest.approx(unchecked.passes)
    model[1].function = lambda x: x * x.detach()
    with pytest.raises(MeasurementError, match="layer '1'"):
        objective.loss_and_gradient()


def test_a_branch_that_only_one_batch_takes_is_checked(mse, batch):
    model = around(Apply(lambda x: x * (x if len(x) > 2 else x.detach())))
    with pytest.raises(MeasurementError, match="layer '1'"):
        Objective(model, mse, [batch, (batch[0][:2], batch[1][:2])]).loss_and_gradient()


def test_a_model_that_cannot_run_in_float64_is_measured_with_a_warning(mse, batch):
    def only_float32(x):
        if x.dtype != torch.float32:
            raise TypeError("no such kernel")
        return x

    objective = Objective(around(Apply(only_float32)), mse, [batch])
    with pytest.warns(UserWarning, match="was skipped.*no such kernel"):
        assert objective.loss_and_gradient()[1].any()
    objective.loss_and_gradient()  # only once
    assert (objective.model[0].weight.dtype, torch.get_default_dtype()) == (torch.float32, torch.float32)


CONSTANT = torch.linspace(0, 1, 16).view(4, 4)
HARMLESS = {
    "relu": nn.ReLU(inplace=True),
    "max pooling": Apply(lambda x: nn.functional.max_pool1d(x.relu()[:, None], 3, 1, 1)[:, 0]),
    "sorting": Apply(lambda x: x.sort().values),
    "casts": Apply(lambda x: x.float().to(torch.float32).type(torch.FloatTensor)),
    "a float32 constant": Apply(lambda x: x @ CONSTANT),
    "a shifted softmax": Apply(lambda x: (x - x.max().detach()).softmax(1)),
    "dropout": nn.Dropout(),
    "batch norm": nn.BatchNorm1d(4),
}


@given(
    st.sampled_from(list(HARMLESS)),
    st.integers(0, 1000),
    st.sampled_from([0, 1e-6, 1, 30]),
    st.sampled_from([1e-4, 1, 1e4]),
)
def test_kinks_casts_and_scales_raise_no_false_alarm(name, seed, weight_scale, loss_scale):
    torch.manual_seed(seed)
    model = around(HARMLESS[name])
    model[0].weight.data *= weight_scale

    def loss_fn(model, x):
        return loss_scale * (model(x).square().mean() + model[0].weight.abs().mean())

    assert (
        Hessian(Objective(model, loss_fn, [torch.randn(5, 3)])) @ torch.ones(8 * (name == "batch norm") + 31)
    ).any()


def test_an_embeddings_padding_row_is_a_constant():
    model = nn.Sequential(nn.Embedding(4, 3, padding_idx=0), nn.Linear(3, 1))
    objective = Objective(model, lambda model, x: model(x).tanh().mean(), [torch.tensor([0, 1, 2, 0])])
    product = Hessian(objective) @ torch.ones(16)
    assert product[3:].any()
    assert not product[:3].any()


def test_hooks_on_parameters_neither_change_the_gradient_nor_run(mse, batch):
    model, calls = around(nn.Identity()), []
    expected = Objective(model, mse, [batch]).loss_and_gradient()[1]
    model[0].weight.register_hook(lambda gradient: calls.append(1) or gradient.clamp(-1e-3, 1e-3))
    assert torch.equal(Objective(model, mse, [batch]).loss_and_gradient()[1], expected)
    mse(model, batch).backward()
    assert calls == [1]


def test_a_large_batch_is_checked_on_its_first_examples(monkeypatch):
    monkeypatch.setattr("equidyn.objective._derivative_check._GRAPH_BYTES", 2**15)
    sizes, model = set(), nn.Sequential(nn.Linear(1, 256), Apply(lambda x: x * x.detach()))
    model.register_forward_hook(lambda _, __, y: sizes.add((y.dtype, len(y))))
    with pytest.raises(MeasurementError, match="gradient is not"):
        Objective(model, lambda model, x: model(x).mean(), [torch.randn(64, 1)]).loss_and_gradient()
    assert max(size for dtype, size in sizes if dtype == torch.float64) <= 32


@pytest.mark.parametrize(
    "weighted",
    [lambda weight, term: weight * term, lambda weight, term: term * torch.tensor([weight, weight])],
)
@pytest.mark.parametrize("start", [0.0, 1e-9])
def test_a_term_whose_weight_is_warmed_up_is_checked_once_it_counts(weighted, start, mse, batch):
    weights = [start]

    def loss_fn(model, batch):
        return (
            mse(model, batch)
            + weighted(weights[-1], model(batch[0]).detach().square().mean() * model[0].bias[0]).sum()
        )

    objective = Objective(around(nn.Identity()), loss_fn, [batch])
    objective.loss_and_gradient()
    weights.append(0.5)
    with pytest.raises(MeasurementError, match="gradient is not"):
        objective.loss_and_gradient()


def test_a_refusal_ends_with_its_cause(mse, batch):
    class ScaledByItsFirstBatch(nn.Module):
        scale = None

        def forward(self, x):
            self.scale = self.scale or x.std().item()
            return x / self.scale

    objective = Objective(around(ScaledByItsFirstBatch()), mse, [batch])
    with pytest.raises(MeasurementError, match="ScaledByItsFirstBatch"):
        objective.loss_and_gradient()
    objective.model(batch[0])
    assert objective.loss_and_gradient()[1].any()


def test_forces_from_torch_func_through_layer_norm_are_right(batch):
    def loss_fn(model, batch):
        return (torch.func.grad(lambda x: model(x).square().sum())(batch[0]) + batch[1]).square().mean()

    assert_curvature_is_right(around(nn.LayerNorm(4)), loss_fn, batch)


@pytest.mark.parametrize("reparametrise", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_is_right_under_activation_checkpointing(reparametrise, batch):
    def loss_fn(model, batch):
        return (checkpoint(model, batch[0], use_reentrant=False) - batch[1]).square().mean()

    assert_curvature_is_right(around(reparametrise(nn.Linear(4, 4))), loss_fn, batch)


def test_a_padding_row_that_a_tied_head_trains_has_the_derivatives_of_the_loss():
    model = nn.Sequential(nn.Embedding(4, 3, padding_idx=0), nn.Linear(3, 4, bias=False))
    model[1].weight = nn.init.normal_(model[0].weight)
    assert_curvature_is_right(model, lambda m, b: m(b[0].long()).sin().mean(), (torch.tensor([0, 1, 2, 0]),))


def test_what_a_pass_does_in_place_to_its_module_is_undone(mse, batch):
    class Untidy(nn.Linear):
        def forward(self, x):
            self.weight.data = self.weight.data.clamp(-9, 9)
            self.seen.add_(len(x))
            self.log.append(x)
            return super().forward(x) + self.cache.setdefault(len(x), torch.zeros_like(x))

    model = Untidy(3, 3)
    model.seen, model.log, model.cache = torch.zeros(()), [], {}
    address, weights = model.weight.data_ptr(), model.weight.detach().clone()
    probes.Sharpness(ascent_steps=1)(Objective(model, mse, [batch]))
    assert (model.seen.item(), model.log, model.cache, model.weight.data_ptr()) == (0, [], {}, address)
    assert torch.equal(model.weight, weights)
